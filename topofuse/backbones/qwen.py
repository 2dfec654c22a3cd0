"""Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.vision_utils import get_vision_window_index

from topofuse.backbones.base import AS_BYTES, VIDEO_FPS, Backbone, FrameList, Layout
from topofuse.backbones.settings import Settings
from topofuse.common.errors import UserError
from topofuse.media.pixels import normalised

# Where a saved processor keeps the bounds that training had. Its own only imitate a fit or a crop, for one shape.
PRETRAINED_SIZE = "topofuse_size"


def _process_video(processor: Any, frames: Any, area: tuple[int, int]) -> Any:
    size = {"shortest_edge": area[0], "longest_edge": area[1]}
    return processor([frames], size=size, do_sample_frames=False, **AS_BYTES)


@lru_cache(maxsize=64)
def _video_patches(backbone: Backbone, size: tuple[int, int], frames: int, area: tuple[int, int]) -> list[int]:
    """The rows and columns of patches that a clip becomes.

    They depend on the processor's settings and on its version. So it is asked, about frames that have no pixels.
    """
    width, height = size
    blank = torch.empty(max(frames, 2), 3, height, width, dtype=torch.uint8, device="meta")
    return _process_video(backbone.processor.video_processor, blank, area)["video_grid_thw"][0, 1:].tolist()


class Qwen(Backbone):
    """What the Qwen families share. An image is stretched to whole tokens of 2 x 2 patches, and M-RoPE gives each
    token its row and column. In a video, two frames share each slot, and an odd last frame is repeated."""

    tower_paths = ("model.visual",)
    blocks_path = "model.visual.blocks"
    system: str | None = "You are a helpful assistant."
    reads_times = True
    published_area = (3136, 12845056)  # the least and most pixels of an image, in the makers' own processors
    bounds_each_frame = True  # False where the video processor bounds the pixels of all frames together

    @property
    def merge(self) -> int:
        return self.config.vision_config.spatial_merge_size

    @property
    def token_side(self) -> int:
        return self.config.vision_config.patch_size * self.merge

    def _area(self, frames: int, video: bool) -> tuple[int, int]:
        """The least and the most pixels that the processor may resize to."""
        if self.resize.area:
            return self.resize.area
        processor = self.processor.video_processor if video else self.processor.image_processor
        size = getattr(processor, PRETRAINED_SIZE, processor.size)
        area = size["shortest_edge"], size["longest_edge"]  # these "edges" are pixel counts
        # A decoder of format 1 saved only the bounds that imitate its crop, which are right for 4:3 images alone.
        return self.published_area if self.resize.scales and area == self._imitated_area() else area

    def _imitated_area(self) -> tuple[int, int]:
        """In place of a fit or crop, about its pixels for a photo."""
        width, height = self.resize.size((640, 480))
        return width * height, (width + self.token_side // 2) * (height + self.token_side // 2)

    def layout(self, size: tuple[int, int], frames: int, video: bool) -> Layout:
        width, height = size
        area = self._area(frames, video)
        try:
            if video:
                rows, columns = _video_patches(self, size, frames, area)
                return Layout(frames, (rows // self.merge, columns // self.merge), video, stride=2)
            height, width = smart_resize(height, width, self.token_side, *area)
        except ValueError as error:
            raise UserError(f"an image of {size[0]} x {size[1]} pixels: {error}") from error
        return Layout(frames, (height // self.token_side, width // self.token_side))

    def expand(self, prompt: str, layout: Layout) -> str:
        if layout.video:
            token = self.processor.video_token
            counts = [layout.slots * layout.cells]
        else:
            token = self.processor.image_token
            counts = [rows * columns for rows, columns in layout.grids]
        # One of several turns has fewer placeholders than there are grids, but then all grids are equal.
        expanded, *pieces = prompt.split(token)
        for count, text in zip(counts, pieces, strict=False):
            expanded += token * count + text
        return expanded

    def _patch_grids(self, layout: Layout) -> Tensor:
        """What the processor calls grid_thw: the slots, and rows and columns of patches, of each image or video."""
        grids = [(layout.slots, *layout.grid)] if layout.video else [(1, *grid) for grid in layout.grids]
        return torch.tensor(grids, dtype=torch.long).view(-1, 3) * torch.tensor([1, self.merge, self.merge])

    def pixel_bytes(self, frames: FrameList, layout: Layout) -> Tensor:
        frames = list(frames)
        least, most = self._area(len(frames), layout.video)
        if layout.video:
            if len(frames) == 1:  # a processor repeats an odd last frame itself, unless it is the only one
                frames *= 2
            inputs = _process_video(self.processor.video_processor, frames, (least, most))
            pixels = inputs["pixel_values_videos"]
            grids = inputs["video_grid_thw"]
        else:  # the tower takes each image twice, and the copy is made on the device
            size = {"shortest_edge": least, "longest_edge": most}
            inputs = self.processor.image_processor(frames, size=size, temporal_patch_size=1, **AS_BYTES)
            pixels = inputs["pixel_values"]
            grids = inputs["image_grid_thw"]
        if not torch.equal(grids[0], self._patch_grids(layout)[0]):
            raise UserError("this model's processor and its config disagree about the patch size")
        return pixels.unflatten(1, (3, -1, self.config.vision_config.patch_size**2))  # (patches, 3, frames, pixels)

    def set_up_stock(self, processor: Any) -> None:
        if not (self.resize.scales or self.resize.area):
            return
        least, most = self.resize.area or self._imitated_area()
        parts = [processor.image_processor]
        if self.bounds_each_frame:
            parts.append(processor.video_processor)
        for part in parts:
            size = getattr(part, PRETRAINED_SIZE, part.size)
            setattr(part, PRETRAINED_SIZE, {edge: size[edge] for edge in ("shortest_edge", "longest_edge")})
            part.size = {"shortest_edge": least, "longest_edge": most}

    def stock_differences(self) -> list[str]:
        differences = [f"{text}, and gives it about as many tokens instead" for text in super().stock_differences()]
        if self.clips_as == "video" and self.resize.rule != "native" and not self.bounds_each_frame:
            differences.append("it bounds the pixels of a whole video, where training bounded those of each frame")
        return differences

    def _run_tower(self, model: Any, frames: FrameList, layout: Layout) -> Any:
        processor = self.processor.video_processor if layout.video else self.processor.image_processor
        pixels = normalised(self.pixels_on(model.device, frames, layout), processor).to(model.dtype)
        pixels = pixels.expand(-1, -1, self.config.vision_config.temporal_patch_size, -1).flatten(1)
        grids = self._patch_grids(layout if layout.video else Layout(len(frames), layout.grid))
        (tower,) = self.towers(model)
        return tower(pixels, grid_thw=grids.to(model.device), return_dict=True)

    def encode(self, model: Any, frames: FrameList, layout: Layout) -> Tensor:
        return self._run_tower(model, frames, layout).pooler_output.unflatten(0, (-1, layout.cells))

    def visual(self, ids: Tensor, layout: Layout) -> Tensor:
        return ids == (self.config.video_token_id if layout.video else self.config.image_token_id)

    def positions(self, model: Any, ids: Tensor, layout: Layout) -> Tensor:
        kinds = self.visual(ids, layout).int() * (2 if layout.video else 1)  # 0 is text, 1 an image and 2 a video
        grids = {"video_grid_thw" if layout.video else "image_grid_thw": self._patch_grids(layout)}
        rate = layout.frames / layout.duration if layout.duration else VIDEO_FPS  # of the frames that were chosen
        positions, _ = model.model.get_rope_index(
            input_ids=ids[None],
            mm_token_type_ids=kinds[None],
            second_per_grid_ts=torch.tensor([layout.stride / rate]),
            **grids,
        )
        return positions[:, 0]  # (3, T): time, row and column

    def patch_map(self, state: Tensor, layout: Layout) -> Tensor:
        by_token = state.view(*layout.grid, self.merge, self.merge, -1)  # the patches of one token lie together
        return by_token.transpose(1, 2).flatten(2, 3).flatten(0, 1)


class Qwen25Vl(Qwen):
    evaluation_resize = "crop:518"
    paper_centre = 17

    def patch_map(self, state: Tensor, layout: Layout) -> Tensor:
        vision = self.config.vision_config  # inside the tower, tokens are sorted into attention windows
        order, _ = get_vision_window_index(self._patch_grids(layout), self.merge, vision.window_size, vision.patch_size)
        return super().patch_map(state.unflatten(0, (len(order), -1))[order.argsort()], layout)


class Qwen3(Qwen):
    """What Qwen3-VL and Qwen3.5 share: their processor."""

    evaluation_resize = "area:200704-1605632"  # SpatialStack's for Qwen3.5: more pixels than it was trained with
    published_area = (65536, 16777216)
    bounds_each_frame = False

    def _area(self, frames: int, video: bool) -> tuple[int, int]:
        least, most = super()._area(frames, video)
        if video and self.resize.area:  # ours are for one frame, and this processor bounds all frames together
            padded = frames + frames % 2
            return least * padded, most * padded
        return least, most

    def expand(self, prompt: str, layout: Layout) -> str:
        if not layout.video:
            return super().expand(prompt, layout)
        p = self.processor
        placeholder = p.vision_start_token + p.video_token + p.vision_end_token
        slot = p.vision_start_token + p.video_token * layout.cells + p.vision_end_token
        seconds = layout.seconds
        video = ""
        for first in range(0, layout.frames, 2):  # each slot follows the mean time of its two frames
            second = min(first + 1, layout.frames - 1)
            video += f"<{(seconds[first] + seconds[second]) / 2:.1f} seconds>{slot}"
        return prompt.replace(placeholder, video)


class Qwen3Vl(Qwen3):
    """Three blocks of its tower have projectors of their own, whose output is added after the first decoder layers."""

    system = None  # as in its chat template

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.deep_levels = len(self.config.vision_config.deepstack_visual_indexes)

    def encode(self, model: Any, frames: FrameList, layout: Layout) -> Tensor:
        output = self._run_tower(model, frames, layout)
        return torch.cat([output.pooler_output, *output.deepstack_features], 1).unflatten(0, (-1, layout.cells))


class Qwen35(Qwen3):
    recurrent = True

    def lora_targets(self, layer: int) -> list[str]:
        """Three layers in four have linear attention, whose q, k and v share one projection. Its output gate, z, is
        adapted too, as it is in the other layers, where it is half of q_proj."""
        if self.config.text_config.layer_types[layer] == "linear_attention":
            return ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.out_proj"]
        return super().lora_targets(layer)
