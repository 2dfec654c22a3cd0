"""LLaVA-OneVision."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from topofuse.backbones.base import AS_BYTES, Backbone, FrameList, Layout, overlap
from topofuse.backbones.settings import Settings
from topofuse.common import limits
from topofuse.media.pixels import normalised
from topofuse.media.resize import padded


class OneVision(Backbone):
    """An image is padded to a square, and its patches are its tokens. A video frame is stretched, and its patches are
    pooled bilinearly to half the side. A newline, which has the visual token's id, ends each image or the video."""

    tower_paths = ("model.vision_tower", "model.multi_modal_projector")
    blocks_path = "model.vision_tower.encoder.layers"
    tiles = True
    keeps_order = False
    paper_centre = 21

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        vision = self.config.vision_config
        self.patches = vision.image_size // vision.patch_size
        self.seen = self.patches * vision.patch_size / vision.image_size  # 378 of 384 pixels

    def view(self, images: FrameList, video: bool, masks: bool = False) -> list[Image.Image]:
        views = super().view(images, video, masks)
        if video or not views:
            return views
        side = max(views[0].size)
        limits.check_image("an image padded to a square", (side, side))
        limits.check_sample("the padded sample", len(views), len(views) * side**2)
        return [padded(view, (side, side), Image.Resampling.NEAREST, self.padding(masks)) for view in views]

    def layout(self, size: tuple[int, int], frames: int, video: bool) -> Layout:
        side = math.ceil(self.patches / 2) if video else self.patches
        return Layout(frames, (side, side), video)

    def _run_length(self, layout: Layout) -> int:
        """The tokens of one image, or of the whole video, with the newline that ends them."""
        frames = layout.frames if layout.video else 1
        return frames * layout.cells + 1

    def expand(self, prompt: str, layout: Layout) -> str:
        token = self.processor.video_token if layout.video else self.processor.image_token
        return prompt.replace(token, token * self._run_length(layout))

    def visual(self, ids: Tensor, layout: Layout) -> Tensor:
        marked = ids == (self.config.video_token_id if layout.video else self.config.image_token_id)
        newline = marked.cumsum(0) % self._run_length(layout) == 0
        return marked & ~newline

    def embed(self, model: Any, ids: Tensor) -> Tensor:
        marked = (ids == self.config.image_token_id) | (ids == self.config.video_token_id)
        return torch.where(marked[..., None], model.model.image_newline, super().embed(model, ids))

    def footprint(self, layout: Layout, axis: int, pixels: int) -> Tensor:
        by_patch = overlap(self.patches, pixels, self.seen).T[None]  # (1, pixels, patches)
        return F.interpolate(by_patch, layout.grid[axis], mode="linear")[0].T

    def pixel_bytes(self, frames: FrameList, layout: Layout) -> Tensor:
        # Only the video processor can be kept from tiling. Its default size and statistics are not this model's.
        size = dict(self.processor.image_processor.size)
        inputs = self.processor.video_processor([list(frames)], do_sample_frames=False, size=size, **AS_BYTES)
        return inputs["pixel_values_videos"][0]  # (S, 3, H, W)

    def set_up_stock(self, processor: Any) -> None:
        for name in ("size", "image_mean", "image_std"):
            setattr(processor.video_processor, name, getattr(processor.image_processor, name))

    def stock_differences(self) -> list[str]:
        return [*super().stock_differences(), "it cuts a lone image into tiles, where training padded it to one square"]

    def encode(self, model: Any, frames: FrameList, layout: Layout) -> Tensor:
        tower, projector = self.towers(model)
        pixels = normalised(self.pixels_on(model.device, frames, layout), self.processor.image_processor)
        pixels = pixels.to(model.dtype)
        features = projector(tower(pixels, output_hidden_states=True).hidden_states[self.config.vision_feature_layer])
        return model.model.apply_pooling(features) if layout.video else features
