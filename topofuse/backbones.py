"""What differs between families of VLM: where the parts are, how pixels become tokens, positions, LoRA targets.

An adapter holds a config and a processor but no weights, so loader workers and dry runs can use it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoProcessor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.vision_utils import get_vision_window_index

from topofuse.errors import UserError
from topofuse.hub import Weights
from topofuse.media import Resize

Grid = tuple[int, int]  # rows and columns of visual tokens, which are always in row-major order


class Backbone(ABC):
    decoder_path = "model.language_model"
    tower_paths: tuple[str, ...]  # the vision tower and its projector
    blocks_path: str  # the tower's transformer blocks
    system: str | None = None  # the system turn that opens every conversation

    def __init__(self, weights: Weights, resize: str) -> None:
        self.config = AutoConfig.from_pretrained(weights.folder, trust_remote_code=False)
        try:
            self.processor = AutoProcessor.from_pretrained(weights.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"{weights} lacks the files of its processor; copy them from the base model") from error
        self.tokenizer = self.processor.tokenizer
        self.depth: int = self.config.text_config.num_hidden_layers
        self.width: int = self.config.text_config.hidden_size
        if resize == "paper":  # SpatialStack's training resize sets the number of tokens, where that can be set at all
            resize = "crop:518" if self.token_side > 1 else "native"
        self.resize = Resize(resize, self.token_side)

    @property
    def token_side(self) -> int:
        """Pixels along one token, where the grid follows the image. 1 where every image is stretched to one grid."""
        return 1

    @abstractmethod
    def grid(self, size: tuple[int, int]) -> Grid:
        """The token grid of a view of this (width, height). It covers the whole view evenly."""

    @abstractmethod
    def image_text(self, grid: Grid) -> str:
        """What the processor writes in place of the chat template's image token."""

    @abstractmethod
    def encode(self, model: Any, frames: Sequence[Image]) -> Tensor:
        """Frames of one size through the tower and projector: (S, rows * columns, D)."""

    @abstractmethod
    def patch_map(self, state: Tensor, grid: Grid) -> Tensor:
        """A tower block's output for one image of this token grid, laid out as its patches lie: (h, w, C)."""

    def positions(self, model: Any, ids: Tensor, grids: Sequence[Grid]) -> Tensor:
        """Position ids (..., B, T) for right-padded ids (B, T), given the grid of each image in order."""
        return torch.arange(ids.shape[1]).expand(ids.shape)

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

    def grid(self, size: tuple[int, int]) -> Grid:
        side = round(self.processor.image_seq_len**0.5)
        return side, side

    def image_text(self, grid: Grid) -> str:
        p = self.processor
        return p.fake_image_token + p.global_image_tag + p.image_token * p.image_seq_len + p.fake_image_token

    def encode(self, model: Any, frames: Sequence[Image]) -> Tensor:
        inputs = self.processor.image_processor([list(frames)], do_image_splitting=False, return_tensors="pt")
        tower, connector = self.towers(model)
        return connector(tower(inputs["pixel_values"][0].to(model.device, model.dtype)).last_hidden_state)

    def patch_map(self, state: Tensor, grid: Grid) -> Tensor:
        return state[0].unflatten(0, (grid[0] * self.config.scale_factor, -1))


class Qwen(Backbone):
    """What both Qwen families share. An image is stretched to whole tokens of 2 x 2 patches, and M-RoPE gives each
    token its row and column."""

    tower_paths = ("model.visual",)
    blocks_path = "model.visual.blocks"
    system = "You are a helpful assistant."

    @property
    def merge(self) -> int:
        return self.config.vision_config.spatial_merge_size

    @property
    def token_side(self) -> int:
        return self.config.vision_config.patch_size * self.merge

    @property
    def area(self) -> tuple[int, int]:
        size = self.processor.image_processor.size  # these two "edges" are numbers of pixels
        return self.resize.area or (size["shortest_edge"], size["longest_edge"])

    def grid(self, size: tuple[int, int]) -> Grid:
        try:
            height, width = smart_resize(size[1], size[0], self.token_side, *self.area)
        except ValueError as error:
            raise UserError(f"an image of {size[0]} x {size[1]} pixels: {error}") from error
        return height // self.token_side, width // self.token_side

    def image_text(self, grid: Grid) -> str:
        return self.processor.image_token * (grid[0] * grid[1])

    def _patch_grids(self, grids: Sequence[Grid]) -> Tensor:
        return torch.tensor([(1, gh * self.merge, gw * self.merge) for gh, gw in grids], dtype=torch.long).view(-1, 3)

    def encode(self, model: Any, frames: Sequence[Image]) -> Tensor:
        size = dict(zip(("shortest_edge", "longest_edge"), self.area, strict=True))
        inputs = self.processor.image_processor(list(frames), size=size, return_tensors="pt")
        if not torch.equal(inputs["image_grid_thw"], self._patch_grids([self.grid(frames[0].size)] * len(frames))):
            raise UserError("this model's image processor and its config disagree about the patch size")
        inputs = inputs.to(model.device)
        return torch.stack(
            model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
        )

    def patch_map(self, state: Tensor, grid: Grid) -> Tensor:
        return state.view(*grid, self.merge, self.merge, -1).transpose(1, 2).flatten(2, 3).flatten(0, 1)

    def positions(self, model: Any, ids: Tensor, grids: Sequence[Grid]) -> Tensor:
        kinds = (ids == self.config.image_token_id).int()
        return model.model.get_rope_index(
            input_ids=ids, mm_token_type_ids=kinds, image_grid_thw=self._patch_grids(grids)
        )[0]


class Qwen25Vl(Qwen):
    def patch_map(self, state: Tensor, grid: Grid) -> Tensor:
        vision = self.config.vision_config  # inside the tower, tokens are sorted into attention windows
        order, _ = get_vision_window_index(self._patch_grids([grid]), self.merge, vision.window_size, vision.patch_size)
        return super().patch_map(state.unflatten(0, (len(order), -1))[order.argsort()], grid)


class Qwen35(Qwen):
    def lora_targets(self, layer: int) -> list[str]:
        """Three layers in four have linear attention, whose q, k and v share one projection. Its output gate, z, is
        adapted too, as it is in the other layers, where it is half of q_proj."""
        if self.config.text_config.layer_types[layer] == "linear_attention":
            return ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.out_proj"]
        return super().lora_targets(layer)


def open_backbone(weights: Weights, resize: str) -> Backbone:
    if not weights.config():
        raise UserError(f"--model {weights} holds neither a model (config.json) nor a training run (run.json)")
    adapters: dict[str, Callable[[Weights, str], Backbone]] = {
        "idefics3": SmolVlm,
        "qwen2_5_vl": Qwen25Vl,
        "qwen3_5": Qwen35,
    }
    family = weights.config().get("model_type")
    if family not in adapters:
        raise UserError(f"--model {weights} is of the family {family!r}; there are adapters for {', '.join(adapters)}")
    backbone = adapters[family](weights, resize)
    if backbone.resize.area and backbone.token_side == 1:
        raise UserError(f"--resize {resize} has no effect on {weights}, which stretches every image to one size")
    return backbone
