"""The resize that comes before any encoder. Its result is called a view.

The vision tower, the geometry encoder and the pooling masks share one view of each image. Each of them then only
stretches it to its own grid, which is what keeps them aligned. The rules:

    native        the image as it is; the backbone's processor picks the size
    fit:518       the whole image, with this longer side, in whole tokens
    crop:518      SpatialStack's training resize: to this width, at most this height, trimmed to whole tokens
    area:MIN-MAX  as native, with the processor's pixel bounds replaced
    stock         as native, but a processor that cuts still images into tiles may do so
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from topofuse.common import limits
from topofuse.common.errors import UserError

STOCK = "stock"
SIDE = re.compile(r"(fit|crop):(\d+)")
AREA = re.compile(r"area:(\d+)-(\d+)")
HEIGHT_STEP = 14  # SpatialStack scales an image to a height that is a whole number of VGGT's patches

Size = tuple[int, int]  # width and height
Rectangle = tuple[int, int, int, int]  # left, top, right and bottom


def check_rule(rule: str) -> str:
    side = SIDE.fullmatch(str(rule))
    area = AREA.fullmatch(str(rule))
    if (
        rule in ("native", STOCK)
        or (side and 28 <= int(side[2]) <= 4096)
        or (area and 0 < int(area[1]) <= int(area[2]))
    ):
        return rule
    rules = "native, stock, fit:SIDE or crop:WIDTH (28 to 4096), or area:MIN-MAX"
    raise UserError(f"--resize must be {rules}, not {rule!r}")


def common_size(sizes: Sequence[Size]) -> Size:
    """The least size that holds each of these."""
    return max(width for width, _ in sizes), max(height for _, height in sizes)


def padded(image: Image.Image, size: Size, resample: Image.Resampling, fill: int | tuple[int, ...]) -> Image.Image:
    """The image in its own shape, as large as `size` allows, in the middle of a canvas of that size."""
    if image.size == size:
        return image
    scale = min(size[0] / image.width, size[1] / image.height)
    width = round(image.width * scale)
    height = round(image.height * scale)
    canvas = Image.new(image.mode, size, fill)
    canvas.paste(image.resize((width, height), resample), ((size[0] - width) // 2, (size[1] - height) // 2))
    canvas.info = dict(image.info)
    return canvas


@dataclass(frozen=True)
class Resize:
    rule: str
    unit: int  # the side of a visual token in pixels, or 1 where the token grid does not follow the image

    @property
    def area(self) -> tuple[int, int] | None:
        """The least and the most pixels of an image, if the rule sets them."""
        match = AREA.fullmatch(self.rule)
        return (int(match[1]), int(match[2])) if match else None

    @property
    def scales(self) -> bool:
        """Whether it changes an image ahead of the processor."""
        return SIDE.fullmatch(self.rule) is not None

    def _scale_and_crop(self, size: Size) -> tuple[Size, Rectangle]:
        """The size to scale an image to, and the rectangle to keep of that."""
        match = SIDE.fullmatch(self.rule)
        if not match:
            return size, (0, 0, *size)
        side = max(int(match[2]), self.unit)
        if match[1] == "fit":
            tokens = side // self.unit  # along the longer side
            width, height = (max(round(length * tokens / max(size)), 1) * self.unit for length in size)
            return (width, height), (0, 0, width, height)

        width = side
        height = round(size[1] * (width / size[0]) / HEIGHT_STEP) * HEIGHT_STEP
        height = max(height, self.unit, HEIGHT_STEP)

        # A tall image keeps its middle. Then the right and bottom edges are trimmed to whole tokens.
        top = max(0, (height - width) // 2)
        kept_width = width // self.unit * self.unit
        kept_height = min(height, width) // self.unit * self.unit
        return (width, height), (0, top, kept_width, top + kept_height)

    def size(self, size: Size) -> Size:
        """The size of the view of an image of this size."""
        _, (left, top, right, bottom) = self._scale_and_crop(size)
        return right - left, bottom - top

    def __call__(
        self, images: Sequence[Image.Image], resample: Image.Resampling = Image.Resampling.BICUBIC
    ) -> list[Image.Image]:
        """Each image's own view."""
        plans = [self._scale_and_crop(image.size) for image in images]
        for scaled, _ in plans:
            limits.check_image(f"after --resize {self.rule}, an image", scaled)
        pixels = sum(math.prod(self.size(image.size)) for image in images)
        limits.check_sample("the resized sample", len(images), pixels)
        return [image.resize(scaled, resample).crop(kept) for image, (scaled, kept) in zip(images, plans, strict=True)]
