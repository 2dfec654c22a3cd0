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

from topofuse import cli, limits
from topofuse.errors import UserError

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
        cli.warn(f"an image's colour profile is unusable, so it is read as sRGB, as viewers do: {error}")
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


def open_frames(path: Path | Blob) -> Frames:
    if isinstance(path, Path) and not path.exists():
        raise UserError(f"{path} does not exist")
    if isinstance(path, Path) and path.is_dir():
        return Stills(frame_files(path))
    if isinstance(path, Path) and path.suffix.lower() in IMAGE_SUFFIXES:
        return Stills([path]) if is_still(path) else Animation(path)
    from topofuse.video import open_video

    return open_video(path)


def load_frames(path: str | Path, count: int | None) -> Images:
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

    def __call__(self, images: Sequence[Image.Image], resample: Image.Resampling = Image.Resampling.BICUBIC) -> Images:
        """Images of other sizes are brought to the first one's."""
        if not images:
            return []
        scaled, box = self._plan(images[0].size)
        limits.check_image(f"after --resize {self.rule}, an image", scaled)
        limits.check_sample("the resized sample", len(images), len(images) * box[2] * (box[3] - box[1]))
        return [image.resize(scaled, resample).crop(box) for image in images]
