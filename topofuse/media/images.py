"""Images, frame folders and videos as lists of upright RGB frames, and the resize that comes before any encoder."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from topofuse.common import limits
from topofuse.common.errors import UserError, warn

UNREAD_SUFFIXES = {".heic", ".heif", ".dng", ".jxl", ".exr"}  # Pillow cannot decode these, or reads only a thumbnail
IMAGE_SUFFIXES = UNREAD_SUFFIXES | {
    ".png", ".apng", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".ppm", ".pgm",
    ".jp2", ".tga",
}  # fmt: skip
FORMATS = ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM", "JPEG2000", "TGA"]  # none starts a program
OTHER_SERIES = re.compile(r"depth|(?<![a-z])(?:conf|confidence|mask|normal|label|seg)s?(?![a-z])")  # of scanning apps
SRGB = ImageCms.createProfile("sRGB")

Images = list[Image.Image]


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
    files.sort(key=lambda p: ([int(s) if s.isdecimal() else s for s in re.split(r"(\d+)", p.name.lower())], p))
    for a, b in pairwise(files):
        if a.stem == b.stem or OTHER_SERIES.findall(a.name.lower()) != OTHER_SERIES.findall(b.name.lower()):
            raise UserError(
                f"{folder} mixes series such as {a.name} and {b.name}; give the frames a folder of their own"
            )
    return files


@contextmanager
def _opened(path: Path | Blob) -> Iterator[Image.Image]:
    if (suffix := Path(str(path)).suffix.lower()) in UNREAD_SUFFIXES:
        raise UserError(f"cannot read the image {path}: {suffix} is not supported; export it as JPEG or PNG")
    try:
        with Image.open(readable(path), formats=FORMATS) as image:
            limits.check_image("it", image.size)
            yield image
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} has more pixels than the limit of {limits.IMAGE_PIXELS:,}; scale it down") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UserError(f"cannot read the image {path}: {error}") from error


def _size(path: Path | Blob) -> tuple[int, int]:
    """Upright. The pixels are not decoded, except where the format keeps its orientation behind them."""
    with _opened(path) as image:
        sideways = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if sideways else image.size


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    image.getexif()
    image.info.pop("exif", None)  # or Pillow writes the tags again, and fails on any that a camera gave a wrong type
    image.info.pop("Raw profile type exif", None)
    return ImageOps.exif_transpose(image)


def open_images(paths: Sequence[Path | Blob], then: Callable[[Image.Image], Image.Image] = lambda x: x) -> Images:
    """The decoded files, upright and in their own colour modes unless `then` changes that."""
    what, pixels, images = f"the sample with {paths[0] if paths else None}", 0, []
    limits.check_sample(what, len(paths))
    for path in paths:
        with _opened(path) as image:
            pixels += image.width * image.height
    limits.check_sample(what, len(paths), pixels)
    for path in paths:
        with _opened(path) as image:
            images.append(then(_upright(image)))
    return images


def _eight_bits(image: Image.Image) -> Image.Image:
    """Of one channel with 16 or 32 bits, which convert() would clip to white."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values, from {values.min():g} to {values.max():g}, are not shades from 0 to {white}")
    shades = np.where(values == image.info.get("transparency", -1), 255, np.round(values * (255 / white)))
    return Image.fromarray(shades.astype(np.uint8))


def _in_srgb(image: Image.Image, embedded: bytes) -> Image.Image:
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
        if "srgb" in ImageCms.getProfileDescription(profile).lower():
            return image
        own = image.convert({"GRAY": "L", "CMYK": "CMYK"}.get(profile.profile.xcolor_space.strip(), "RGB"))
        return ImageCms.profileToProfile(own, profile, SRGB, outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError) as error:
        warn(f"an image's colour profile is unusable, so it is read as sRGB, as viewers do: {error}")
        return image


def to_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it on a white page."""
    if image.mode[0] in "IF":
        return _eight_bits(image).convert("RGB")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    profile, image = image.info.get("icc_profile"), image.convert("RGBA") if alpha else image
    image = (_in_srgb(image, profile) if profile else image).convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


class Frames(Protocol):
    """Something to pick frames from, before any is decoded."""

    rate: float  # frames a second

    def __len__(self) -> int: ...

    def size(self, index: int) -> tuple[int, int]:
        """(width, height) of a frame, upright."""

    def read(self, indices: Sequence[int]) -> Images:
        """The frames at these ascending indices, as upright RGB."""


@dataclass
class Stills:
    files: Sequence[Path | Blob]
    rate: float = 1.0

    def __len__(self) -> int:
        return len(self.files)

    def size(self, index: int) -> tuple[int, int]:
        return _size(self.files[index])

    def read(self, indices: Sequence[int]) -> Images:
        return open_images([self.files[index] for index in indices], to_rgb)


class Animation:
    """A GIF, WebP, PNG or AVIF that moves, or a TIFF of several pages."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _opened(path) as image:
            self.length, milliseconds = getattr(image, "n_frames", 1), 0
            for index in range(self.length):  # a screen recorder holds a frame for as long as nothing moves
                image.seek(index)
                limits.check_image("a page", image.size)
                image.load()
                milliseconds += image.info.get("duration", 1000) or 100  # as browsers take a delay of zero
        self.rate = 1000 * self.length / milliseconds

    def __len__(self) -> int:
        return self.length

    def size(self, index: int) -> tuple[int, int]:
        return _size(self.path)

    def read(self, indices: Sequence[int]) -> Images:
        frames, pixels = [], 0
        with _opened(self.path) as image:
            limits.check_sample("it", len(indices), len(indices) * image.width * image.height)
            for index in indices:
                image.seek(index)
                limits.check_sample("it", len(indices), pixels := pixels + image.width * image.height)
                frames.append(to_rgb(_upright(image)))
        return frames


def is_still(path: Path) -> bool:
    """Whether this is one image. A file that cannot be read is taken for one, and reported when it is used."""
    if path.suffix.lower() not in IMAGE_SUFFIXES or path.is_dir():
        return False
    with suppress(UserError), _opened(path) as image:
        photo = image.format == "MPO"  # whose further frames are a depth or gain map
        return photo or not getattr(image, "is_animated", False)
    return True
