"""A benchmark's questions, and their media wherever the hub puts it: in files, in zip archives or in parquet cells.

Archives are read in place and never unpacked.
"""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL.Image import Image

from topofuse import folders, limits, media, records
from topofuse.errors import UserError
from topofuse.records import Json

IMAGE_COLUMNS = ("image", "image_1", "image_2", "image_3", "image_4")


@lru_cache(maxsize=8)
def _members(archive: Path) -> dict[str, int]:
    try:
        with zipfile.ZipFile(archive) as opened:
            return {info.filename: info.file_size for info in opened.infolist()}
    except zipfile.BadZipFile as error:
        raise UserError(f"{archive} is damaged: {error}") from error


@dataclass(frozen=True)
class File:
    path: Path
    member: str | None = None  # inside the zip archive at `path`

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @classmethod
    def find(cls, root: Path, name: str, archive: str) -> "File":
        """`name` under `root` if the archive has been unpacked there, and else inside the archive."""
        name = name.replace("\\", "/")
        return (
            cls(root / archive, name) if not (root / name).exists() and (root / archive).is_file() else cls(root / name)
        )

    def stamp(self) -> object:
        """Sizes in bytes, to notice a change; None if it is missing."""
        if self.member:
            return _members(self.path).get(self.member)
        if self.path.is_dir():
            return [path.stat().st_size for path in sorted(self.path.glob("[!.]*"))] or None
        return self.path.stat().st_size if self.path.exists() else None

    def source(self) -> Path | media.Blob:
        if not self.member:
            return self.path
        try:
            with zipfile.ZipFile(self.path) as opened:
                size = opened.getinfo(self.member).file_size
                limits.check(str(self), size, limits.FILE_BYTES, "bytes", "unpack the archive beside itself")
                with opened.open(self.member) as member:
                    return media.Blob(member.read(size + 1), str(self))
        except (zipfile.BadZipFile, zlib.error, KeyError) as error:
            raise UserError(f"cannot read {self}: {error}") from error


@lru_cache(maxsize=2)
def _image_group(path: Path, group: int) -> pa.Table:
    file = pq.ParquetFile(path)
    return file.read_row_group(group, [name for name in IMAGE_COLUMNS if name in file.schema_arrow.names])


@dataclass(frozen=True)
class Media:
    """One clip, from which frames are picked, or some images, which are all used."""

    files: tuple[File, ...] = ()
    clip: bool = False
    cell: tuple[int, int] | None = None  # the row group and row of the one parquet file that holds the images

    def missing(self) -> list[File]:
        return [file for file in self.files if file.stamp() is None]

    def stamp(self) -> str:
        return folders.digest([(Path(str(file)).name, file.stamp()) for file in self.files])[:8]

    def load(self, frames: int | None) -> list[Image]:
        if self.cell:
            try:
                (row,) = _image_group(self.files[0].path, self.cell[0]).slice(self.cell[1], 1).to_pylist()
            except pa.ArrowException as error:
                raise UserError(f"{self.files[0]} is damaged: {error}") from error
            cells = [cell for value in row.values() for cell in (value if isinstance(value, list) else [value]) if cell]
            blobs = [media.Blob(c["bytes"] if isinstance(c, dict) else c, f"in {self.files[0]}") for c in cells]
            if not blobs:
                raise UserError(f"its row in {self.files[0]} holds no image")
            return media.Stills(blobs).read(range(len(blobs)))
        if self.clip:
            clip = media.open_frames(self.files[0].source())
            return clip.read(media.spaced(len(clip), frames))
        return media.Stills([file.source() for file in self.files]).read(range(len(self.files)))


@dataclass(frozen=True)
class Item:
    id: str
    task: str
    scene: str  # what the intervals resample
    prompt: str
    answer: str
    media: Media
    options: tuple[str, ...] = ()  # the text of A, B, ... in a multiple-choice question
    labels: tuple[str, ...] = ()  # groups besides the task that the benchmark's averages use


class Row:
    """A row of a benchmark file. What is missing or of the wrong kind is reported with its place."""

    def __init__(self, where: str, values: Json, images: Media | None = None) -> None:
        self.where, self.values, self.images = where, values, images

    def text(self, key: str, default: str | None = None) -> str:
        value = self.values.get(key)
        value = default if value in (None, "") else value
        if not isinstance(value, str | int | float):
            raise UserError(f"{self.where}: {key!r} is missing, or is not text or a number")
        return str(value)

    def id(self, key: str = "id", default: str | None = None) -> str:
        self.text(key, default)
        return records.as_id(default if self.values.get(key) in (None, "") else self.values[key])

    def texts(self, key: str) -> tuple[str, ...]:
        """A list, which may be absent or a single value."""
        values: Any = self.values.get(key)
        values = values if isinstance(values, list) else [] if values in (None, "") else [values]
        return tuple(Row(self.where, {key: value}).text(key) for value in values)


def read_rows(paths: Sequence[Path]) -> Iterator[Row]:
    """The rows of JSON, JSON Lines and parquet files. A parquet row's images are left in the file until needed."""
    for path in paths:
        if path.suffix != ".parquet":
            yield from (Row(f"{path}:{n}", values) for n, values in records.read_table(path))
            continue
        try:
            file, n = pq.ParquetFile(path), 0
            columns = [name for name in file.schema_arrow.names if name not in IMAGE_COLUMNS]
            for group in range(file.num_row_groups):
                for index, values in enumerate(file.read_row_group(group, columns).to_pylist()):
                    n += 1
                    yield Row(f"{path}:{n}", values, Media((File(path),), cell=(group, index)))
        except pa.ArrowException as error:
            raise UserError(f"{path} is not a readable parquet file: {error}") from error
