"""What differs between families of VLM: where the parts are, how pixels become tokens, positions, LoRA targets.

An adapter holds a config and a processor but no weights, so loader workers and dry runs can use it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoProcessor

from topofuse import folders
from topofuse.errors import UserError
from topofuse.hub import Weights
from topofuse.media import Resize

Grid = tuple[int, int]  # rows and columns of visual tokens, which are always in row-major order


class Backbone(ABC):
    decoder_path = "model.language_model"
    tower_paths: tuple[str, ...]  # the vision tower and its projector
    system: str | None = None  # the system turn that opens every conversation

    def __init__(self, weights: Weights, resize: str) -> None:
        self.config = AutoConfig.from_pretrained(weights.folder, trust_remote_code=False)
        self.processor = AutoProcessor.from_pretrained(weights.folder, trust_remote_code=False)
        self.tokenizer = self.processor.tokenizer
        self.depth: int = self.config.text_config.num_hidden_layers
        self.width: int = self.config.text_config.hidden_size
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


def open_backbone(weights: Weights, resize: str) -> Backbone:
    if not (weights.folder / "config.json").is_file():
        raise UserError(f"--model {weights} holds neither a model (config.json) nor a training run (run.json)")
    family = folders.read_json(weights.folder / "config.json").get("model_type")
    if family != "idefics3":
        raise UserError(
            f"--model {weights} is of the family {family!r}; topofuse has an adapter for idefics3 (SmolVLM)"
        )
    backbone = SmolVlm(weights, resize)
    if backbone.resize.area and backbone.token_side == 1:
        raise UserError(f"--resize {resize} has no effect on {weights}, which stretches every image to one size")
    return backbone
