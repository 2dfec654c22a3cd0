"""Chosen frames of a video file. Only they are kept in memory, and the stated length is not trusted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import av
from av.video.reformatter import VideoReformatter
from PIL import Image

from topofuse.errors import UserError
from topofuse.media import Blob, readable


class Video:
    def __init__(self, path: Path | Blob) -> None:
        """Count the frames by walking the packets, which decodes nothing."""
        self.path = path
        self._size: tuple[int, int] | None = None
        with self._open() as (container, stream):
            self.rate = float(stream.average_rate or stream.guessed_rate or 1)
            self.length = sum(1 for packet in container.demux(stream) if packet.size and not packet.is_discard)
        if not self.length:
            raise UserError(f"the video {path} has no frames")

    def __len__(self) -> int:
        return self.length

    def size(self, index: int) -> tuple[int, int]:
        self._size = self._size or self.read([0])[0].size
        return self._size

    @contextmanager
    def _open(self) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
        try:
            with av.open(readable(self.path), "r", metadata_errors="replace") as container:
                if not container.streams.video:
                    raise UserError(f"{self.path} has no video stream")
                yield container, container.streams.video[0]
        except av.FFmpegError as error:
            raise UserError(f"cannot read the video {self.path}: {error.strerror}") from error

    def read(self, indices: Sequence[int]) -> list[Image.Image]:
        """The frames at these ascending indices, upright."""
        # Our own converter: PyAV's shared one keeps threads, and would hang in a loader worker forked after its use.
        frames, wanted, converter = [], set(indices), VideoReformatter()
        with self._open() as (container, stream):
            for index, frame in enumerate(container.decode(stream)):
                if index in wanted:
                    rgb = converter.reformat(frame, format="rgb24")
                    frames.append(rgb.to_image().rotate(frame.rotation, expand=True))
                if len(frames) == len(wanted):
                    return frames
        raise UserError(f"the video {self.path} is damaged: it lists {self.length} frames, and not all of them decode")


@lru_cache(maxsize=4096)
def _open_version(path: Path, size: int, modified: int) -> Video:
    return Video(path)


def open_video(path: Path | Blob) -> Video:
    """Many rows name one video, and its frames are counted once."""
    if isinstance(path, Blob):
        return Video(path)
    status = path.stat()
    return _open_version(path.resolve(), status.st_size, status.st_mtime_ns)
