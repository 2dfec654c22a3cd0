"""What a model has trained on, known by the content of its frames, so that no score passes for held out that is not.

A record has, for each folder of scenes, the marks of a few frames of every training clip. It holds no name or path.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from topofuse.common import files
from topofuse.data.scenes import Clip
from topofuse.media.images import frame_files, spaced
from topofuse.media.references import File

Record = dict[str, list[str]]  # a digest of the folder's marks -> those marks

FRAMES = 3  # of a clip: the first, the middle and the last, which another import of its scan is likeliest to have too


def _mark(file: File) -> str:
    return f"{file.stamp()}-{file.checksum():08x}"


def _unmarked(frames: Path) -> list[File]:
    """A frame that has lettered circles drawn on it is also known by the picture beneath."""
    return [File(path) for path in (frames.parent / "unmarked").glob("[!.]*")]


def record_of(clips: Iterable[Clip]) -> Record:
    """For the training clips of one folder."""
    marks = set()
    for clip in clips:
        frames = frame_files(clip.folder) if File(clip.folder).exists() else []
        marks |= {_mark(File(frames[index])) for index in spaced(len(frames), FRAMES)}
        marks.update(map(_mark, _unmarked(clip.folder)))
    return {files.digest(sorted(marks))[:16]: sorted(marks)}


class Seen:
    def __init__(self, record: Record) -> None:
        self.marks = {mark for marks in record.values() for mark in marks}
        self.sizes = {mark.partition("-")[0] for mark in self.marks}
        self.shows = cache(self._shows)

    def _shows(self, media: File) -> bool:
        """Whether an image, or a frame of a folder, was trained on. Only a file of a known size is read."""
        is_folder = not media.member and media.path.is_dir() and media.exists()
        frames = [*map(File, frame_files(media.path)), *_unmarked(media.path)] if is_folder else [media]
        return any(str(frame.stamp()) in self.sizes and _mark(frame) in self.marks for frame in frames)
