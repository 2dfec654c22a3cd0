import re
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from topofuse.common import limits
from topofuse.media.images import Images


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
