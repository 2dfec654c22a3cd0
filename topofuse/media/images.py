"""Decode image files, still or animated, into upright RGB frames that look as they do in a viewer."""

import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import IO, Protocol

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps

from topofuse.common import limits
from topofuse.common.errors import UserError, warn
from topofuse.media import colours
from topofuse.media.timing import Clock

# Keys of an image's `info`: the file that it was read from, and what topofuse/data/points.py finds beside that file.
SOURCE = "topofuse.source"
POINTS = "topofuse.points"
TIME = "topofuse.time"  # of a frame that has one: its own time and its clip's duration, in seconds

UNREAD_SUFFIXES = {".dng", ".jxl", ".exr"}  # Pillow cannot decode these, or reads only a thumbnail
IMAGE_SUFFIXES = {
    *UNREAD_SUFFIXES,
    ".heic",
    ".heif",
    ".hif",
    ".png",
    ".apng",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".avif",
    ".ppm",
    ".pgm",
    ".jp2",
    ".tga",
}
VIDEO_NAME = re.compile(r"(?i)\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|flv|3gp|m2?ts|ogv)$")
DECIMAL = re.compile(r"(?<!\d)(?<!\d\.)(\d+)\.(\d+)(?!\.?\d)")  # with one point, so not a date such as 2024.1.31
# Pillow may try only these decoders. None of them starts another program.
FORMATS = ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM", "JPEG2000", "TGA", "HEIF"]
HEIF_HEADER = re.compile(rb"(?s)....ftyp(?:he[iv][cxms]|m[is]f1)")
# Words in the names of the files that scanning apps save beside the colour frames.
OTHER_SERIES = re.compile(r"depth|(?<![a-z])(?:conf|confidence|mask|normal|label|seg)s?(?![a-z])")
SRGB = ImageCms.createProfile("sRGB")

Images = list[Image.Image]


def _open_heif(file: IO[bytes], name: str | bytes) -> ImageFile.ImageFile:
    from pi_heif import HeifImageFile  # Only an iPhone's photos need it, and a GPU machine may lack it.

    return HeifImageFile(file, name)


Image.register_open("HEIF", _open_heif, accept=lambda start: HEIF_HEADER.match(start) is not None)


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
    """The source in a form that Pillow and PyAV can open."""
    return io.BytesIO(source.data) if isinstance(source, Blob) else source.resolve()


def spaced(total: int, count: int | None) -> list[int]:
    """Up to `count` evenly spaced indices from 0 to total - 1, rounded down. None means all."""
    count = min(total, count or total)
    return np.linspace(0, total - 1, count).astype(int).tolist()


def _natural_order(path: Path) -> tuple[list[int | str], Path]:
    """A sort key that compares the digits in a name as numbers. The path itself breaks ties."""
    pieces = re.split(r"(\d+)", path.name.lower())
    return [int(piece) if piece.isdecimal() else piece for piece in pieces], path


def _decimal_order(path: Path) -> tuple[list[int | str], Path]:
    """`_natural_order`, with 0.125 ahead of 0.25. Fractions of one length compare as whole numbers do."""
    padded = DECIMAL.sub(lambda number: f"{number[1]}.{number[2]:0<32}", path.name)
    return _natural_order(path.with_name(padded))[0], path


def _named_by_decimals(files: Sequence[Path]) -> bool:
    """Digits after a point may also count, as in 1.9 and 1.10. Only a count or a padded fraction ends in a 0."""
    fractions = {fraction for path in files for _, fraction in DECIMAL.findall(path.name)}
    return bool(fractions) and not any(fraction.endswith("0") and fraction[0] != "0" for fraction in fractions)


def frame_files(folder: Path) -> list[Path]:
    """A folder's images in natural order: 2.png comes before 10.png."""
    return list(_frames_among(folder, tuple(os.listdir(folder))))


@lru_cache(maxsize=16)
def _frames_among(folder: Path, names: tuple[str, ...]) -> list[Path]:
    """Sorting and checking thousands of names costs far more than listing them, and many rows name one folder."""
    visible = [folder / name for name in names if not name.startswith(".")]
    files = [path for path in visible if path.suffix.lower() in IMAGE_SUFFIXES]
    videos = sorted(path.name for path in visible if VIDEO_NAME.search(path.name))
    if videos:
        named = ", ".join(videos[:3]) + (f" and {len(videos) - 3} more" if len(videos) > 3 else "")
        problem = "holds videos beside its images" if files else "holds no images, only videos"
        raise UserError(f"{folder} {problem}: {named}. Name one video, or give the frames a folder of their own")
    if not files:
        raise UserError(f"{folder} holds no images")
    files.sort(key=_decimal_order if _named_by_decimals(files) else _natural_order)

    # 0.jpg and 0.png cannot be frames of one clip, and nor can 0.png and 0_depth.png.
    for a, b in pairwise(files):
        if a.stem == b.stem or OTHER_SERIES.findall(a.name.lower()) != OTHER_SERIES.findall(b.name.lower()):
            raise UserError(
                f"{folder} mixes series such as {a.name} and {b.name}; give the frames a folder of their own"
            )
    return files


@contextmanager
def _opened(path: Path | Blob) -> Iterator[Image.Image]:
    """Open an image without decoding it. A failure, here or inside the block, becomes a UserError that names it."""
    suffix = Path(str(path)).suffix.lower()
    if suffix in UNREAD_SUFFIXES:
        raise UserError(f"cannot read the image {path}: {suffix} is not supported; export it as JPEG or PNG")
    try:
        with Image.open(readable(path), formats=FORMATS) as image:
            limits.check_image("it", image.size)
            yield image
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} has more pixels than the limit of {limits.IMAGE_PIXELS:,}; scale it down") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise UserError(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from error


def _codes(image: Image.Image, source: Path | Blob) -> colours.Codes | None:
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source.data) as file:
        return colours.declared(image, file)


def _size(path: Path | Blob) -> tuple[int, int]:
    """The upright (width, height). Pixels are decoded only where the format stores its orientation after them."""
    with _opened(path) as image:
        if image.format == "TIFF":  # Pillow already gives a TIFF's size upright
            return image.size
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation in (5, 6, 7, 8):  # these four are stored on their side
            return image.height, image.width
        return image.size


def _upright(image: Image.Image, codes: colours.Codes | None) -> Image.Image:
    """Decode an image, turn it as its EXIF orientation says, and note its colours' codes for `to_rgb`."""
    image.load()
    if codes:
        image.info[colours.CODES] = codes
    # Have Pillow parse the tags, and then drop their raw forms. Otherwise it would write the tags again after the
    # turn, and fail on any that a camera gave a wrong type.
    image.getexif()
    image.info.pop("exif", None)
    image.info.pop("Raw profile type exif", None)
    return ImageOps.exif_transpose(image)


def open_images(paths: Sequence[Path | Blob], then: Callable[[Image.Image], Image.Image] = lambda x: x) -> Images:
    """The decoded files, upright and in their own colour modes unless `then` changes that."""
    # Check the limits from the files' headers, before anything is decoded.
    what = f"the sample with {paths[0] if paths else None}"
    limits.check_sample(what, len(paths))
    pixels = 0
    for path in paths:
        with _opened(path) as image:
            pixels += image.width * image.height
    limits.check_sample(what, len(paths), pixels)

    images = []
    for path in paths:
        with _opened(path) as image:
            images.append(then(_upright(image, _codes(image, path))))
    return images


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale one channel of 16 or 32 bits down to 8. Pillow's convert() would clip it to white instead."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values, from {values.min():g} to {values.max():g}, are not shades from 0 to {white}")
    shades = np.round(values * (255 / white))
    transparent = values == image.info.get("transparency", -1)
    shades[transparent] = 255
    return Image.fromarray(shades.astype(np.uint8))


def _in_srgb(image: Image.Image, embedded: bytes) -> Image.Image:
    """Convert an image from its embedded colour profile to sRGB."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
        if "srgb" in ImageCms.getProfileDescription(profile).lower():
            return image
        colour_space = profile.profile.xcolor_space.strip()
        mode = {"GRAY": "L", "CMYK": "CMYK"}.get(colour_space, "RGB")
        return ImageCms.profileToProfile(image.convert(mode), profile, SRGB, outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError) as error:
        warn(f"an image's colour profile is unusable, so it is read as sRGB, as viewers do: {error}")
        return image


def to_rgb(image: Image.Image) -> Image.Image:
    """The image in 8-bit sRGB, as a viewer shows it on a white page."""
    if image.mode.startswith(("I", "F")):  # one channel of wide integers, or of floats
        return _eight_bits(image).convert("RGB")

    profile = image.info.get("icc_profile")
    codes = image.info.get(colours.CODES)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    # Beside HDR's codes a profile is only a fallback.
    if codes and codes.need_converting and (not profile or codes.transfer in colours.HDR):
        image = colours.in_srgb(image, codes)
    elif profile:
        image = _in_srgb(image, profile)
    image = image.convert("RGB")
    image.info.pop(colours.CODES, None)
    if alpha is None:
        return image
    page = Image.new("RGB", image.size, "white")
    return Image.composite(image, page, alpha)


def as_shown(image: Image.Image) -> Image.Image:
    """An image that a program has opened itself, as its file would have been read. The image is left as it is."""
    limits.check_image("an image", image.size)
    name = getattr(image, "filename", None)
    source = Path(os.fsdecode(name)) if name and os.path.isfile(name) else Blob(b"", "an image")
    try:
        return to_rgb(_upright(image.copy(), _codes(image, source)))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read an image: {error}") from error


class Frames(Protocol):
    """Something to pick frames from, before any is decoded."""

    rate: float  # frames a second, on average
    clock: Clock | None  # None where the frames have no times

    def __len__(self) -> int: ...

    def size(self, index: int) -> tuple[int, int]:
        """(width, height) of a frame, upright."""

    def read(self, indices: Sequence[int]) -> Images:
        """The frames at these ascending indices, as upright RGB."""


@dataclass
class Stills:
    """Frames that are each an image file."""

    files: Sequence[Path | Blob]
    rate: float = 1.0
    clock: Clock | None = None

    def __len__(self) -> int:
        return len(self.files)

    def size(self, index: int) -> tuple[int, int]:
        return _size(self.files[index])

    def read(self, indices: Sequence[int]) -> Images:
        sources = [self.files[index] for index in indices]
        images = open_images(sources, to_rgb)
        for image, source in zip(images, sources, strict=True):
            if isinstance(source, Path):
                image.info[SOURCE] = source
        return images


class Animation:
    """A GIF, WebP, PNG or AVIF that moves, or a TIFF of several pages."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _opened(path) as image:
            self.length = getattr(image, "n_frames", 1)
            # Every frame's delay is read, since a screen recorder holds a frame for as long as nothing moves.
            delays = []  # in milliseconds
            for index in range(self.length):
                image.seek(index)
                limits.check_image("a page", image.size)
                image.load()
                delays.append(image.info.get("duration", 1000) or 100)  # browsers take a delay of zero as 100 ms
            moves = "duration" in image.info  # a TIFF's pages have no times
        self.rate = 1000 * self.length / sum(delays)
        edges = np.cumsum([0, *delays]) / 1000
        self.clock = Clock.from_stamps(edges[:-1], edges[-1], self.rate) if moves else None

    def __len__(self) -> int:
        return self.length

    def size(self, index: int) -> tuple[int, int]:
        return _size(self.path)

    def read(self, indices: Sequence[int]) -> Images:
        frames = []
        pixels = 0
        with _opened(self.path) as image:
            limits.check_sample("it", len(indices), len(indices) * image.width * image.height)
            codes = _codes(image, self.path)
            for index in indices:
                image.seek(index)
                pixels += image.width * image.height  # a later page may be larger than the first
                limits.check_sample("it", len(indices), pixels)
                frames.append(to_rgb(_upright(image, codes)))
        return frames


def choose(frames: Frames, count: int | None, span: range | None = None) -> list[int]:
    """The indices of up to `count` frames, evenly spaced in time over the clip or a span of it. None means all."""
    span = span or range(len(frames))
    if frames.clock and not frames.clock.is_constant and count and count < len(span):
        return frames.clock.evenly(span, count)
    return [span[index] for index in spaced(len(span), count)]


def read_timed(frames: Frames, indices: Sequence[int], span: range | None = None) -> Images:
    """The frames that `choose` has picked, each with its TIME if the clip has times."""
    if not frames.clock:
        return frames.read(indices)
    span = span or range(len(frames))
    edges = frames.clock.edges
    duration = float(edges[span.stop] - edges[span.start])
    different = sorted(set(indices))
    decoded = dict(zip(different, frames.read(different), strict=True))
    limits.check_sample(
        "the clip", len(indices), sum(decoded[index].width * decoded[index].height for index in indices)
    )

    images: Images = []
    for index in indices:
        image = decoded[index]
        if images and indices[len(images) - 1] == index:  # a held frame; a mark may be painted on just one copy
            image = image.copy()
        image.info[TIME] = (float(edges[index]), duration)
        images.append(image)
    return images


def is_still(path: Path) -> bool:
    """Whether this is one image. A file that cannot be read is taken for one, and reported when it is used."""
    if path.suffix.lower() not in IMAGE_SUFFIXES or path.is_dir():
        return False
    with suppress(UserError), _opened(path) as image:
        if image.format in ("MPO", "HEIF"):  # a photo, whose further frames are a depth map, a gain map or a burst
            return True
        return not getattr(image, "is_animated", False)
    return True
