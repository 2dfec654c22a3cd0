"""References to media that has not been read yet, wherever a dataset keeps it: in files, zip archives or parquet cells.

Archives are read in place and never unpacked.
"""

import os
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL.Image import Image

from topofuse import media
from topofuse.common import files, limits, table_files
from topofuse.common.errors import UserError
from topofuse.media.images import Blob, Frames, Stills, choose, frame_files, is_still, read_timed
from topofuse.media.timing import Clock

IMAGE_COLUMNS = ("image", "image_1", "image_2", "image_3", "image_4")
DIGEST_LENGTH = 12
WEB_ADDRESS = re.compile(r"(?i)\s*(?!file:)[a-z][a-z0-9+.-]+:/")  # a Path keeps one slash of the two; C:/ is a drive

Span = tuple[float, float]  # the start and the end of a stretch of a video, in seconds


def local_path(root: Path, name: str | os.PathLike) -> Path:
    """The path of a media file that a user names. Nothing is ever fetched."""
    name = os.fspath(name)
    if WEB_ADDRESS.match(name):
        raise UserError(f"{name[:200]} is a web address, and media is never fetched; download it, and give its path")
    if name.startswith("file://"):
        name = unquote(name.removeprefix("file://"))
    return root / name.replace("\\", "/")


def _checksum(path: Path) -> int:
    """CRC-32, which a zip archive lists for each of its members, so that unpacking one changes nothing."""
    status = path.stat()
    return _checksum_of_version(path, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=64)
def _checksum_of_version(path: Path, size: int, changed: int) -> int:
    """Thousands of items may lie in one parquet file. `size` and `changed` are only part of the cache's key."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


@lru_cache(maxsize=8)
def _members_of_version(archive: Path, changed: int) -> dict[str, zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(archive) as opened:
            return {info.filename: info for info in opened.infolist()}
    except zipfile.BadZipFile as error:
        raise UserError(f"{archive} is damaged: {error}") from error


def _members(archive: Path) -> dict[str, zipfile.ZipInfo]:
    """The files in a zip archive, by name."""
    return _members_of_version(archive, archive.stat().st_ctime_ns)


@dataclass(frozen=True)
class File:
    """A file or a folder on disk, or a file inside a zip archive."""

    path: Path
    member: str | None = None  # inside the zip archive at `path`

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @classmethod
    def find(cls, root: Path, name: str, archive: str) -> "File":
        """`name` under `root` if the archive has been unpacked there, and else inside the archive."""
        name = name.replace("\\", "/")
        if not (root / name).exists() and (root / archive).is_file():
            return cls(root / archive, name)
        return cls(root / name)

    def exists(self) -> bool:
        """An empty folder does not count."""
        if not self.member and self.path.is_dir():
            return any(not name.startswith(".") for name in os.listdir(self.path))
        return self.stamp() is not None

    def stamp(self) -> object:
        """Its size in bytes, or those of a folder's files, by which a change is noticed. None if it is missing."""
        if self.member:
            info = _members(self.path).get(self.member)
            return info.file_size if info else None
        if self.path.is_dir():
            visible = sorted(name for name in os.listdir(self.path) if not name.startswith("."))
            sizes = [os.stat(os.path.join(self.path, name)).st_size for name in visible]
            return sizes or None
        if self.path.exists():
            return self.path.stat().st_size
        return None

    def checksum(self) -> int:
        return _members(self.path)[self.member].CRC if self.member else _checksum(self.path)

    def source(self) -> Path | Blob:
        """What a decoder can open: the path, or the content of the archive's member."""
        if not self.member:
            return self.path
        try:
            with zipfile.ZipFile(self.path) as opened:
                size = opened.getinfo(self.member).file_size
                limits.check(str(self), size, limits.FILE_BYTES, "bytes", "unpack the archive beside itself")
                with opened.open(self.member) as member:
                    return Blob(member.read(size + 1), str(self))
        except (zipfile.BadZipFile, zlib.error, KeyError) as error:
            raise UserError(f"cannot read {self}: {error}") from error


@dataclass(frozen=True)
class Embedded(File):
    """An image inside the user's table at `path`. Its `member` is its size, its checksum and a digest."""

    name: str = field(default="", compare=False, repr=False)  # as `table_files` gives it

    @classmethod
    def of(cls, table: Path, name: str) -> "Embedded":
        return cls(table, table_files.embedded_digest(name), name)

    def stamp(self) -> object:
        return int(str(self.member).split("-")[0])

    def checksum(self) -> int:
        return int(str(self.member).split("-")[1], 16)

    def source(self) -> Blob:
        return Blob(table_files.embedded_bytes(self.name, self.path), str(self))


class Stretch:
    """The frames of a video that appear within a span, as if they had been cut out of it."""

    def __init__(self, whole: Frames, span: Span) -> None:
        if not whole.clock:
            raise UserError("a start or an end needs a video whose frames have times, and these have none")
        edges = whole.clock.edges
        start, end = span
        if start >= edges[-1]:
            raise UserError(f"the stretch starts at {start:g} seconds, and the video ends at {edges[-1]:g}")
        first, stop = np.searchsorted(edges[:-1], [start - 1e-6, end - 1e-6]).tolist()  # times are rounded
        if first == stop:  # one frame is on screen all through it
            first = max(first - 1, 0)
            stop = first + 1
        self.whole = whole
        self.indices = range(first, stop)
        self.rate = whole.rate if whole.clock.is_constant else (stop - first) / float(edges[stop] - edges[first])
        self.clock: Clock | None = Clock(edges[first : stop + 1] - edges[first], whole.clock.is_constant)

    def __len__(self) -> int:
        return len(self.indices)

    def size(self, index: int) -> tuple[int, int]:
        return self.whole.size(self.indices[index])

    def read(self, indices: Sequence[int]) -> list[Image]:
        return self.whole.read([self.indices[index] for index in indices])


def open_clip(sources: Sequence[Path | Blob], span: Span | None = None) -> Frames:
    """One video or folder, or a list of frames, with nothing decoded yet."""
    whole = media.open_frames(sources[0]) if len(sources) == 1 else Stills(sources)
    return Stretch(whole, span) if span else whole


@lru_cache(maxsize=2)
def _image_group(path: Path, group: int) -> pa.Table:
    """The image columns of one row group. It is cached because parquet is read a whole group at a time."""
    file = pq.ParquetFile(path)
    columns = [name for name in IMAGE_COLUMNS if name in file.schema_arrow.names]
    return file.read_row_group(group, columns)


def _images_in_row(file: File, group: int, index: int) -> list[Blob]:
    """The encoded images in one row of a parquet file."""
    try:
        (row,) = _image_group(file.path, group).slice(index, 1).to_pylist()
    except pa.ArrowException as error:
        raise UserError(f"{file} is damaged: {error}") from error

    # A column holds one image or a list of them. An image is its bytes, or a record that has them under "bytes".
    blobs = []
    for value in row.values():
        images = value if isinstance(value, list) else [value]
        for image in images:
            if image:
                data = image["bytes"] if isinstance(image, dict) else image
                blobs.append(Blob(data, f"in {file}"))
    if not blobs:
        raise UserError(f"its row in {file} holds no image")
    return blobs


@dataclass(frozen=True)
class Media:
    """One clip, which may be a list of frames and from which frames are picked, or some images, which are all used."""

    files: tuple[File, ...] = ()
    clip: bool = False
    cell: tuple[int, int] | None = None  # the row group and row of the one parquet file that holds the images
    span: Span | None = None  # of a clip, if not all of it is meant

    def missing(self) -> list[File]:
        return [file for file in self.files if not file.exists()]

    def stamp(self) -> str:
        """A digest of the files' names and sizes, which is all that some stored predictions have."""
        return files.digest([(Path(str(file)).name, file.stamp()) for file in self.files])[:8]

    def digest(self) -> str:
        """A short digest of the content: of every file, and of every frame of a folder."""
        parts = list(self.files)
        if self.clip and parts[0].path.is_dir():
            parts = [File(path) for path in frame_files(parts[0].path)]
        return files.digest([file.checksum() for file in parts], self.cell or self.span)[:DIGEST_LENGTH]

    def open(self) -> Frames:
        """With nothing decoded yet."""
        if self.cell:
            group, index = self.cell
            return Stills(_images_in_row(self.files[0], group, index))
        sources = [file.source() for file in self.files]
        return open_clip(sources, self.span) if self.clip else Stills(sources)

    def load(self, frames: int | None) -> list[Image]:
        """All the images, or up to `frames` evenly spaced frames of the clip. None means all of its frames."""
        opened = self.open()
        return read_timed(opened, choose(opened, frames if self.is_sampled else None))

    @property
    def is_sampled(self) -> bool:
        """A parquet cell's images are all shown, even if they are a clip's."""
        return self.clip and not self.cell


def user_media(paths: Sequence[Path]) -> Media:
    """The media that a user names. Several paths are images, and one is an image, a frame folder or a video."""
    is_clip = len(paths) == 1 and not is_still(paths[0])
    return Media(tuple(File(path) for path in paths), clip=is_clip)
