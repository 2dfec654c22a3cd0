import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL.Image import Image

from topofuse import media
from topofuse.common import files, limits
from topofuse.common.errors import UserError
from topofuse.media.images import Blob, Stills, is_still, spaced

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

    def source(self) -> Path | Blob:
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
        return files.digest([(Path(str(file)).name, file.stamp()) for file in self.files])[:8]

    def load(self, frames: int | None) -> list[Image]:
        if self.cell:
            try:
                (row,) = _image_group(self.files[0].path, self.cell[0]).slice(self.cell[1], 1).to_pylist()
            except pa.ArrowException as error:
                raise UserError(f"{self.files[0]} is damaged: {error}") from error
            cells = [cell for value in row.values() for cell in (value if isinstance(value, list) else [value]) if cell]
            blobs = [Blob(c["bytes"] if isinstance(c, dict) else c, f"in {self.files[0]}") for c in cells]
            if not blobs:
                raise UserError(f"its row in {self.files[0]} holds no image")
            return Stills(blobs).read(range(len(blobs)))
        if self.clip:
            clip = media.open_frames(self.files[0].source())
            return clip.read(spaced(len(clip), frames))
        return Stills([file.source() for file in self.files]).read(range(len(self.files)))


def user_media(paths: Sequence[Path]) -> Media:
    """Several paths are images. One is an image, a frame folder or a video."""
    return Media(tuple(map(File, paths)), clip=len(paths) == 1 and not is_still(paths[0]))
