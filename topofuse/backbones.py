"""What differs between families of VLM: where the parts are, how pixels become tokens, positions, LoRA targets.

An adapter holds a config and a processor but no weights, so loader workers and dry runs can use it. No adapter
splits an image into tiles: a frame, or a pair of frames, is always one row-major grid of tokens, called a slot.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from transformers import AutoConfig, AutoProcessor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as smart_resize_video
from transformers.vision_utils import get_vision_window_index

from topofuse import limits
from topofuse.errors import UserError
from topofuse.hub import Weights
from topofuse.media import Resize

Grid = tuple[int, int]  # rows and columns of visual tokens
Frames = Sequence[Image.Image]
VIDEO_FPS = 2  # the rate that a model is told a clip has


@dataclass(frozen=True)
class Layout:
    """How the frames of one sample lie among its tokens."""

    frames: int
    grid: Grid
    video: bool = False
    stride: int = 1  # frames that share a slot
    own_grids: tuple[Grid, ...] = ()  # of images that keep their own sizes

    @property
    def grids(self) -> tuple[Grid, ...]:
        """Of each slot."""
        return self.own_grids or (self.grid,) * self.slots

    @property
    def slots(self) -> int:
        return math.ceil(self.frames / self.stride)

    @property
    def cells(self) -> int:
        return self.grid[0] * self.grid[1]


def overlap(cells: int, pixels: int, seen: float = 1.0) -> Tensor:
    """(cells, pixels): each pixel's share of each of the equal cells that tile the first `seen` of an axis."""
    side, left = pixels * seen / cells, torch.arange(pixels)
    edges = torch.arange(cells + 1)[:, None] * side
    return (edges[1:].minimum(left + 1) - edges[:-1].maximum(left)).clamp(min=0) / side


class Backbone(ABC):
    decoder_path = "model.language_model"
    tower_paths: tuple[str, ...]  # the vision tower and its projector
    blocks_path: str  # the tower's transformer blocks
    system: str | None = None  # the system turn that opens every conversation
    takes_video = True
    recurrent = False  # some layers carry a state, which padding in the middle of a sequence would disturb
    seen = 1.0  # the share of a view's width and height that the tower's patches cover
    evaluation_resize = "native"  # what SpatialStack scored this family with
    paper_centre: int | None = None  # of the topology paper's band, in this family's 7B or 8B model

    def __init__(self, weights: Weights, resize: str, clips_as: str) -> None:
        self.config = AutoConfig.from_pretrained(weights.folder, trust_remote_code=False)
        try:
            self.processor = AutoProcessor.from_pretrained(weights.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"{weights} lacks the files of its processor; copy them from the base model") from error
        self.tokenizer = self.processor.tokenizer
        if not (self.processor.chat_template or self.tokenizer.chat_template):
            raise UserError(f"{weights} has no chat template; copy it from the base model")
        self.depth: int = self.config.text_config.num_hidden_layers
        self.width: int = self.config.text_config.hidden_size
        if resize == "paper":  # SpatialStack's training resize sets the number of tokens, where that can be set at all
            resize = "crop:518" if self.token_side > 1 else "native"
        self.set_resize(resize)
        if self.resize.area and self.token_side == 1:
            raise UserError(f"--resize {resize} has no effect on {weights}, which stretches every image to one size")
        if clips_as == "video" and not self.takes_video:
            raise UserError(f"--clips-as video: {weights} has no video input")
        self.clips_as = clips_as if clips_as != "auto" else "video" if self.takes_video else "images"

    def set_resize(self, rule: str) -> None:
        self.resize = Resize(rule, self.token_side)

    @property
    def token_side(self) -> int:
        """Pixels along one token, where the grid follows the image. 1 where every image is stretched to one grid."""
        return 1

    @property
    def paper_layer(self) -> int | None:
        return self.paper_centre if (self.depth, self.width) == (28, 3584) else None

    def view(self, images: Frames, video: bool, masks: bool = False) -> list[Image.Image]:
        """What the tower, the geometry encoder and the pooling all stretch to their own grids."""
        return self.resize(images, Image.Resampling.NEAREST if masks else Image.Resampling.BICUBIC)

    @abstractmethod
    def layout(self, size: tuple[int, int], frames: int, video: bool) -> Layout:
        """For views of this (width, height)."""

    @abstractmethod
    def expand(self, prompt: str, layout: Layout) -> str:
        """Replace the chat template's image or video placeholders as the processor would."""

    @abstractmethod
    def encode(self, model: Any, frames: Frames, layout: Layout) -> Tensor:
        """Frames through the tower and projector: (slots, cells, D)."""

    def visual(self, ids: Tensor, layout: Layout) -> Tensor:
        """Which tokens are cells of a slot: bool (T,)."""
        return ids == self.config.image_token_id

    def footprint(self, layout: Layout, axis: int, pixels: int) -> Tensor:
        """How much each pixel of a view feeds each row (axis 0) or column of tokens. Rows sum to one."""
        return overlap(layout.grid[axis], pixels, self.seen)

    def embed(self, model: Any, ids: Tensor) -> Tensor:
        """Embeddings (B, T, D), right for every token that is not visual."""
        return model.get_input_embeddings()(ids)

    def positions(self, model: Any, ids: Tensor, layout: Layout) -> Tensor:
        """Position ids (..., T) for one sample's ids (T,)."""
        return torch.arange(len(ids))

    def patch_map(self, state: Tensor, layout: Layout) -> Tensor:
        """A tower block's output for one image, laid out as its patches lie: (h, w, C)."""
        side = math.isqrt(state.shape[1])
        return state[0, -(side**2) :].unflatten(0, (side, side))  # after a class token, if there is one

    def lora_targets(self, layer: int) -> list[str]:
        """Module names inside one decoder layer."""
        return [f"self_attn.{name}_proj" for name in "qkvo"]

    def towers(self, model: Any) -> list[nn.Module]:
        return [model.get_submodule(path) for path in self.tower_paths]

    def check_layers(self, flag: str, layers: Sequence[int]) -> None:
        if max(layers) >= self.depth:
            raise UserError(f"{flag} names layer {max(layers)}, and the decoder has layers 0-{self.depth - 1}")


class SmolVlm(Backbone):
    """Idefics3. With tiling off, every image is stretched to one square, and pixel shuffle keeps it row-major."""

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
        return connector(tower(inputs["pixel_values"][0].to(model.device, model.dtype)).last_hidden_state)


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


class InternVl(Backbone):
    """One stretched tile per frame, which pixel shuffle keeps row-major. A video differs from images in its text."""

    tower_paths = ("model.vision_tower", "model.multi_modal_projector")
    blocks_path = "model.vision_tower.encoder.layer"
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

    def encode(self, model: Any, frames: Frames, layout: Layout) -> Tensor:
        # The image processor for video too: the video processor's defaults are another model's size and statistics.
        inputs = self.processor.image_processor(list(frames), crop_to_patches=False, return_tensors="pt")
        return model.model.get_image_features(inputs["pixel_values"].to(model.device)).pooler_output


class OneVision(Backbone):
    """An image is padded to a square, and its patches are its tokens. A video frame is stretched, and its patches are
    pooled bilinearly to half the side. A newline, which has the visual token's id, ends each image or the video."""

    tower_paths = ("model.vision_tower", "model.multi_modal_projector")
    blocks_path = "model.vision_tower.encoder.layers"
    paper_centre = 21

    def __init__(self, weights: Weights, resize: str, clips_as: str) -> None:
        super().__init__(weights, resize, clips_as)
        vision = self.config.vision_config
        self.patches = vision.image_size // vision.patch_size
        self.seen = self.patches * vision.patch_size / vision.image_size  # 378 of 384 pixels

    def view(self, images: Frames, video: bool, masks: bool = False) -> list[Image.Image]:
        views = super().view(images, video, masks)
        if video or not views:
            return views
        square = max(views[0].size), max(views[0].size)
        limits.check_image("an image padded to a square", square)
        limits.check_sample("the padded sample", len(views), len(views) * math.prod(square))
        x, y = (max(views[0].size) - side for side in views[0].size)
        fill = 0 if masks else tuple(int(255 * mean) for mean in self.processor.image_processor.image_mean)
        return [ImageOps.expand(view, (x // 2, y // 2, x - x // 2, y - y // 2), fill) for view in views]

    def layout(self, size: tuple[int, int], frames: int, video: bool) -> Layout:
        side = math.ceil(self.patches / 2) if video else self.patches
        return Layout(frames, (side, side), video)

    def expand(self, prompt: str, layout: Layout) -> str:
        token = self.processor.video_token if layout.video else self.processor.image_token
        return prompt.replace(token, token * (layout.cells * (layout.frames if layout.video else 1) + 1))

    def visual(self, ids: Tensor, layout: Layout) -> Tensor:
        marked = ids == (self.config.video_token_id if layout.video else self.config.image_token_id)
        return marked & (marked.cumsum(0) % (layout.cells * (layout.frames if layout.video else 1) + 1) != 0)

    def embed(self, model: Any, ids: Tensor) -> Tensor:
        marked = (ids == self.config.image_token_id) | (ids == self.config.video_token_id)
        return torch.where(marked[..., None], model.model.image_newline, super().embed(model, ids))

    def footprint(self, layout: Layout, axis: int, pixels: int) -> Tensor:
        return F.interpolate(overlap(self.patches, pixels, self.seen).T[None], layout.grid[axis], mode="linear")[0].T

    def encode(self, model: Any, frames: Frames, layout: Layout) -> Tensor:
        # Only the video processor can be kept from tiling. Its default statistics are not this model's.
        images = self.processor.image_processor
        options = {"size": dict(images.size), "image_mean": images.image_mean, "image_std": images.image_std}
        inputs = self.processor.video_processor([list(frames)], do_sample_frames=False, return_tensors="pt", **options)
        tower, projector = self.towers(model)
        pixels = inputs["pixel_values_videos"][0].to(model.device, model.dtype)
        features = projector(tower(pixels, output_hidden_states=True).hidden_states[self.config.vision_feature_layer])
        return model.model.apply_pooling(features) if layout.video else features


def open_backbone(weights: Weights, resize: str, clips_as: str) -> Backbone:
    if not weights.config():
        raise UserError(f"--model {weights} holds neither a model (config.json) nor a training run (run.json)")
    adapters: dict[str, Callable[[Weights, str, str], Backbone]] = {
        "idefics3": SmolVlm, "qwen2_5_vl": Qwen25Vl, "qwen3_5": Qwen35,
        "internvl": InternVl, "llava_onevision": OneVision,
    }  # fmt: skip
    family = weights.config().get("model_type")
    if family == "internvl_chat":
        raise UserError(
            f"--model {weights} needs remote code; use its -hf checkpoint, such as OpenGVLab/InternVL3-8B-hf"
        )
    if family not in adapters:
        raise UserError(f"--model {weights} is of the family {family!r}; there are adapters for {', '.join(adapters)}")
    return adapters[family](weights, resize, clips_as)
