"""InternVL3, in its `-hf` checkpoints."""

import math
from typing import Any

from torch import Tensor

from topofuse.backbones.base import AS_BYTES, Backbone, FrameList, Layout
from topofuse.media.pixels import normalised


class InternVl(Backbone):
    """One stretched tile per frame, which pixel shuffle keeps row-major. A video differs from images in its text."""

    tower_paths = ("model.vision_tower", "model.multi_modal_projector")
    blocks_path = "model.vision_tower.encoder.layer"
    tiles = True
    paper_centre = 18

    def layout(self, size: tuple[int, int], frames: int, video: bool) -> Layout:
        side = math.isqrt(self.config.image_seq_length)
        return Layout(frames, (side, side), video)

    def expand(self, prompt: str, layout: Layout) -> str:
        p = self.processor
        image = p.start_image_token + p.image_token * layout.cells + p.end_image_token
        if not layout.video:
            return prompt.replace(p.image_token, image)
        return prompt.replace(p.video_token, "\n".join(f"Frame{i + 1}: {image}" for i in range(layout.frames)))

    def pixel_bytes(self, frames: FrameList, layout: Layout) -> Tensor:
        # The image processor for video too: the video processor's defaults are another model's size and statistics.
        return self.processor.image_processor(list(frames), crop_to_patches=False, **AS_BYTES)["pixel_values"]

    def set_up_stock(self, processor: Any) -> None:
        images = processor.image_processor
        images.min_patches = images.max_patches = 1  # the processor asks for tiles whatever `crop_to_patches` says
        for name in ("size", "image_mean", "image_std", "resample"):
            setattr(processor.video_processor, name, getattr(images, name))

    def encode(self, model: Any, frames: FrameList, layout: Layout) -> Tensor:
        pixels = normalised(self.pixels_on(model.device, frames, layout), self.processor.image_processor)
        return model.model.get_image_features(pixels).pooler_output
