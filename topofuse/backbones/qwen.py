from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as smart_resize_video
from transformers.vision_utils import get_vision_window_index

from topofuse.backbones.base import VIDEO_FPS, Backbone, Frames, Layout
from topofuse.common.errors import UserError


class Qwen(Backbone):
    """What both Qwen families share. An image is stretched to whole tokens of 2 x 2 patches, and M-RoPE gives each
    token its row and column. In a video, two frames share each slot, and an odd last frame is repeated."""

    tower_paths = ("model.visual",)
    blocks_path = "model.visual.blocks"
    system = "You are a helpful assistant."

    @property
    def merge(self) -> int:
        return self.config.vision_config.spatial_merge_size

    @property
    def token_side(self) -> int:
        return self.config.vision_config.patch_size * self.merge

    def _area(self, frames: int, video: bool) -> tuple[int, int]:
        size = (self.processor.video_processor if video else self.processor.image_processor).size
        return self.resize.area or (size["shortest_edge"], size["longest_edge"])  # these "edges" are pixel counts

    def _fit(self, size: tuple[int, int], frames: int, video: bool) -> tuple[int, int]:
        return smart_resize(size[1], size[0], self.token_side, *self._area(frames, video))

    def layout(self, size: tuple[int, int], frames: int, video: bool) -> Layout:
        try:
            height, width = self._fit(size, frames + frames % 2 * video, video)
        except ValueError as error:
            raise UserError(f"an image of {size[0]} x {size[1]} pixels: {error}") from error
        return Layout(frames, (height // self.token_side, width // self.token_side), video, 2 if video else 1)

    def expand(self, prompt: str, layout: Layout) -> str:
        token = self.processor.video_token if layout.video else self.processor.image_token
        counts = [layout.slots * layout.cells] if layout.video else [gh * gw for gh, gw in layout.grids]
        first, *rest = prompt.split(token)  # one of several turns has fewer placeholders, but then all grids are equal
        return first + "".join(token * count + text for count, text in zip(counts, rest, strict=False))

    def _patch_grids(self, layout: Layout) -> Tensor:
        grids = [(layout.slots, *layout.grid)] if layout.video else [(1, *grid) for grid in layout.grids]
        return torch.tensor(grids, dtype=torch.long).view(-1, 3) * torch.tensor([1, self.merge, self.merge])

    def encode(self, model: Any, frames: Frames, layout: Layout) -> Tensor:
        frames = [*frames, *[frames[-1]] * (len(frames) % layout.stride)]
        size = dict(zip(("shortest_edge", "longest_edge"), self._area(len(frames), layout.video), strict=True))
        if layout.video:
            inputs = self.processor.video_processor([frames], size=size, do_sample_frames=False, return_tensors="pt")
            pixels, grids = inputs["pixel_values_videos"], inputs["video_grid_thw"]
        else:
            inputs = self.processor.image_processor(frames, size=size, return_tensors="pt")
            pixels, grids = inputs["pixel_values"], inputs["image_grid_thw"]
        if not torch.equal(grids[0], self._patch_grids(layout)[0]):
            raise UserError("this model's processor and its config disagree about the patch size")
        features = model.model.get_image_features(pixels.to(model.device), grids.to(model.device)).pooler_output
        return torch.cat(features).unflatten(0, (-1, layout.cells))

    def visual(self, ids: Tensor, layout: Layout) -> Tensor:
        return ids == (self.config.video_token_id if layout.video else self.config.image_token_id)

    def positions(self, model: Any, ids: Tensor, layout: Layout) -> Tensor:
        kinds = self.visual(ids, layout).int() * (2 if layout.video else 1)
        options = {f"{'video' if layout.video else 'image'}_grid_thw": self._patch_grids(layout)}
        options["second_per_grid_ts"] = torch.tensor([layout.stride / VIDEO_FPS])
        return model.model.get_rope_index(input_ids=ids[None], mm_token_type_ids=kinds[None], **options)[0][:, 0]

    def patch_map(self, state: Tensor, layout: Layout) -> Tensor:
        return state.view(*layout.grid, self.merge, self.merge, -1).transpose(1, 2).flatten(2, 3).flatten(0, 1)


class Qwen25Vl(Qwen):
    evaluation_resize = "crop:518"
    paper_centre = 17

    def patch_map(self, state: Tensor, layout: Layout) -> Tensor:
        vision = self.config.vision_config  # inside the tower, tokens are sorted into attention windows
        order, _ = get_vision_window_index(self._patch_grids(layout), self.merge, vision.window_size, vision.patch_size)
        return super().patch_map(state.unflatten(0, (len(order), -1))[order.argsort()], layout)


class Qwen35(Qwen):
    recurrent = True
    evaluation_resize = "area:200704-1605632"  # more pixels than it was trained with

    def _area(self, frames: int, video: bool) -> tuple[int, int]:
        least, most = super()._area(frames, video)  # for a video, these bound all its frames together
        return (least * frames, most * frames) if video and self.resize.area else (least, most)

    def _fit(self, size: tuple[int, int], frames: int, video: bool) -> tuple[int, int]:
        if not video:
            return super()._fit(size, frames, video)
        return smart_resize_video(frames, size[1], size[0], 2, self.token_side, *self._area(frames, video))

    def expand(self, prompt: str, layout: Layout) -> str:
        if not layout.video:
            return super().expand(prompt, layout)
        p = self.processor
        times = [(2 * slot + min(2 * slot + 1, layout.frames - 1)) / 2 / VIDEO_FPS for slot in range(layout.slots)]
        slot = p.vision_start_token + p.video_token * layout.cells + p.vision_end_token
        placeholder = p.vision_start_token + p.video_token + p.vision_end_token
        return prompt.replace(placeholder, "".join(f"<{time:.1f} seconds>{slot}" for time in times))

    def lora_targets(self, layer: int) -> list[str]:
        """Three layers in four have linear attention, whose q, k and v share one projection. Its output gate, z, is
        adapted too, as it is in the other layers, where it is half of q_proj."""
        if self.config.text_config.layer_types[layer] == "linear_attention":
            return ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.out_proj"]
        return super().lora_targets(layer)
