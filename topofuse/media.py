"""Images, frame folders and videos as lists of upright RGB frames, and the resize that comes before any encoder."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import ExifTags, Image, ImageOps

from topofuse.errors import UserError

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".avif"}


@dataclass(frozen=True)
class Blob:
    """A file's content, taken from an archive or a table."""

    data: bytes
    name: str

    def __str__(self) -> str:
        return self.name

    def read_bytes(self) -> bytes:
        return self.data


def readable(source: Path | Blob) -> Path | io.BytesIO:
    return io.BytesIO(source.data) if isinstance(source, Blob) else source.resolve()


def spaced(total: int, count: int | None) -> list[int]:
    """Up to `count` evenly spaced indices from 0 to total - 1, truncated. None means all."""
    return np.linspace(0, total - 1, min(total, count or total)).astype(int).tolist()


def frame_files(folder: Path) -> list[Path]:
    """A folder's images in natural order: 2.png comes before 10.png."""
    files = [path for path in folder.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != "."]
    if not files:
        raise UserError(f"{folder} holds no images")
    return sorted(
        sorted(files), key=lambda path: [int(s) if s.isdecimal() else s for s in re.split(r"(\d+)", path.name)]
    )


@contextmanager
def _opened(path: Path | Blob) -> Iterator[Image.Image]:
    try:
        with Image.open(readable(path)) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot read the image {path}: {error}") from error


def open_image(path: Path | Blob) -> Image.Image:
    """The decoded file, upright, in its own colour mode."""
    with _opened(path) as image:
        return ImageOps.exif_transpose(image)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # convert() would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class Frames(Protocol):
    """Something to pick frames from, before any is decoded."""

    rate: float  # frames a second

    def __len__(self) -> int: ...

    def size(self, index: int) -> tuple[int, int]:
        """(width, height) of a frame, upright."""

    def read(self, indices: Sequence[int]) -> list[Image.Image]:
        """The frames at these ascending indices, as upright RGB."""


@dataclass
class Stills:
    files: list[Path]
    rate: float = 1.0

    def __len__(self) -> int:
        return len(self.files)

    def size(self, index: int) -> tuple[int, int]:
        with _opened(self.files[index]) as image:
            sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (image.height, image.width) if sideways else image.size

    def read(self, indices: Sequence[int]) -> list[Image.Image]:
        return [to_rgb(open_image(self.files[index])) for index in indices]


def open_frames(path: Path | Blob) -> Frames:
    if isinstance(path, Path) and not path.exists():
        raise UserError(f"{path} does not exist")
    if isinstance(path, Path) and (path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES):
        return Stills(frame_files(path) if path.is_dir() else [path])
    from topofuse.video import open_video

    return open_video(path)


def load_frames(path: str | Path, count: int | None) -> list[Image.Image]:
    """An image, a frame folder or a video as up to `count` evenly spaced, upright RGB frames. None means all."""
    if count is not None and count < 1:
        raise UserError(f"count must be at least 1, not {count}")
    frames = open_frames(Path(path))
    return frames.read(spaced(len(frames), count))


@dataclass(frozen=True)
class Resize:
    """The view of a sample's images that the vision tower, the geometry encoder and the pooling masks all share.

    Each of the three then only stretches the view to its own grid, which is what keeps them aligned.

    native        the image as it is; the backbone's processor picks the size
    crop:518      SpatialStack's training resize: to this width, at most this height, trimmed to whole tokens
    area:MIN-MAX  as native, with the processor's pixel bounds replaced
    """

    rule: str
    unit: int  # the side of a visual token in pixels, or 1 where the token grid does not follow the image

    @property
    def area(self) -> tuple[int, int] | None:
        match = re.fullmatch(r"area:(\d+)-(\d+)", self.rule)
        return (int(match[1]), int(match[2])) if match else None

    def _plan(self, size: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
        """The size to scale an image to, and the box to keep of that."""
        if not self.rule.startswith("crop:"):
            return size, (0, 0, *size)
        width = max(int(self.rule.removeprefix("crop:")), self.unit)
        height = max(round(size[1] * (width / size[0]) / 14) * 14, self.unit, 14)
        top = max(0, (height - width) // 2)
        return (width, height), (
            0,
            top,
            width // self.unit * self.unit,
            top + min(height, width) // self.unit * self.unit,
        )

    def size(self, size: tuple[int, int]) -> tuple[int, int]:
        """(width, height) of the view of an image of this size."""
        _, (_, top, right, bottom) = self._plan(size)
        return right, bottom - top

    def __call__(
        self, images: Sequence[Image.Image], resample: Image.Resampling = Image.Resampling.BICUBIC
    ) -> list[Image.Image]:
        """Images of other sizes are brought to the first one's."""
        if not images:
            return []
        scaled, box = self._plan(images[0].size)
        return [image.resize(scaled, resample).crop(box) for image in images]
