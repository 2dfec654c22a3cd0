"""SmolVLM, which transformers calls Idefics3."""

import math
from typing import Any

from torch import Tensor

from topofuse.backbones.base import Backbone, Frames, Layout


class SmolVlm(Backbone):
    """With tiling off, every image is stretched to one square, and pixel shuffle keeps it row-major."""

    decoder_path = "model.text_model"
    tower_paths = ("model.vision_model", "model.connector")
    blocks_path = "model.vision_model.encoder.layers"
    takes_video = False

    def layout(self, size: tuple[int, int], frames: int, video: bool) -> Layout:
        side = math.isqrt(self.processor.image_seq_len)
        return Layout(frames, (side, side))

    def expand(self, prompt: str, layout: Layout) -> str:
        p = self.processor
        image = p.fake_image_token + p.global_image_tag + p.image_token * layout.cells + p.fake_image_token
        return prompt.replace(p.image_token, image)

    def encode(self, model: Any, frames: Frames, layout: Layout) -> Tensor:
        inputs = self.processor.image_processor([list(frames)], do_image_splitting=False, return_tensors="pt")
        tower, connector = self.towers(model)
        pixels = inputs["pixel_values"][0].to(model.device, model.dtype)  # (S, 3, H, W)
        return connector(tower(pixels).last_hidden_state)
