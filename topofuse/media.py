"""Images, frame folders and videos as lists of upright RGB frames, and the resize that comes before any encoder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from topofuse.errors import UserError

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".avif"}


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


def open_image(path: Path) -> Image.Image:
    """The decoded file, upright, in its own colour mode."""
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot read the image {path}: {error}") from error


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # convert() would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load_frames(path: str | Path, count: int | None) -> list[Image.Image]:
    """An image, a frame folder or a video as up to `count` evenly spaced, upright RGB frames."""
    path = Path(path)
    if count is not None and count < 1:
        raise UserError(f"count must be at least 1, not {count}")
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if not path.is_dir() and path.suffix.lower() not in IMAGE_SUFFIXES:
        from topofuse.video import Video

        video = Video(path)
        return video.read(spaced(len(video), count))
    files = frame_files(path) if path.is_dir() else [path]
    return [to_rgb(open_image(files[index])) for index in spaced(len(files), count)]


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

    def __call__(
        self, images: Sequence[Image.Image], resample: Image.Resampling = Image.Resampling.BICUBIC
    ) -> list[Image.Image]:
        images = [image if image.size == images[0].size else image.resize(images[0].size, resample) for image in images]
        if not images or not self.rule.startswith("crop:"):
            return images
        width = int(self.rule.removeprefix("crop:"))
        height = max(round(images[0].height * width / images[0].width / 14) * 14, self.unit, 14)
        top = max(0, (height - width) // 2)
        right, bottom = (max(side // self.unit, 1) * self.unit for side in (width, min(height, width)))
        return [
            image.resize((max(width, right), height), resample).crop((0, top, right, top + bottom)) for image in images
        ]
