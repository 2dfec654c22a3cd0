"""The resize that comes before any encoder. Its result is called a view.

The vision tower, the geometry encoder and the pooling masks share one view of each image. Each of them then only
stretches it to its own grid, which is what keeps them aligned. There are three rules:

    native        the image as it is; the backbone's processor picks the size
    crop:518      SpatialStack's training resize: to this width, at most this height, trimmed to whole tokens
    area:MIN-MAX  as native, with the processor's pixel bounds replaced
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from topofuse.common import limits
from topofuse.common.errors import UserError

CROP = re.compile(r"crop:(\d+)")
AREA = re.compile(r"area:(\d+)-(\d+)")
HEIGHT_STEP = 14  # SpatialStack scales an image to a height that is a whole number of VGGT's patches

Size = tuple[int, int]  # width and height
Rectangle = tuple[int, int, int, int]  # left, top, right and bottom


def check_rule(rule: str) -> str:
    crop = CROP.fullmatch(str(rule))
    area = AREA.fullmatch(str(rule))
    if rule == "native" or (crop and 28 <= int(crop[1]) <= 4096) or (area and 0 < int(area[1]) <= int(area[2])):
        return rule
    raise UserError(f"--resize must be native, crop:WIDTH (28 to 4096) or area:MIN-MAX, not {rule!r}")


@dataclass(frozen=True)
class Resize:
    rule: str
    unit: int  # the side of a visual token in pixels, or 1 where the token grid does not follow the image

    @property
    def area(self) -> tuple[int, int] | None:
        """The least and the most pixels of an image, if the rule sets them."""
        match = AREA.fullmatch(self.rule)
        return (int(match[1]), int(match[2])) if match else None

    def _scale_and_crop(self, size: Size) -> tuple[Size, Rectangle]:
        """The size to scale an image to, and the rectangle to keep of that."""
        crop = CROP.fullmatch(self.rule)
        if not crop:
            return size, (0, 0, *size)
        width = max(int(crop[1]), self.unit)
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
        """The views of one sample's images. Those of other sizes are brought to the first one's."""
        if not images:
            return []
        scaled, rectangle = self._scale_and_crop(images[0].size)
        width, height = self.size(images[0].size)
        limits.check_image(f"after --resize {self.rule}, an image", scaled)
        limits.check_sample("the resized sample", len(images), len(images) * width * height)
        return [image.resize(scaled, resample).crop(rectangle) for image in images]
