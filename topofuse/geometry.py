"""Frozen geometry encoders: frames in, the patch tokens of chosen layers out."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import normalize, pil_to_tensor
from transformers import AutoModel

from topofuse import vggt
from topofuse.common import files
from topofuse.common.errors import UserError
from topofuse.common.weights import Weights
from topofuse.vggt import PATCH


def three_depths(depth: int) -> list[int]:
    """The layers at 50, 75 and 100% of an encoder's depth."""
    return [max(round(depth * share) - 1, 0) for share in (0.5, 0.75, 1)]


class GeometryEncoder:
    """VGGT or DINOv2. Knows its sizes at once, and reads its weights in `load`."""

    depth: int
    width: int
    skip: int  # special tokens in front of the patches

    def __init__(self, weights: Weights) -> None:
        self.weights, config = weights, weights.config()
        self.model: Any = None
        self.is_vggt = config.get("model_type") not in ("dinov2", "dinov2_with_registers")
        if not self.is_vggt and config["patch_size"] == PATCH:
            self.depth, self.width = config["num_hidden_layers"], config["hidden_size"]
            self.skip = 1 + config.get("num_register_tokens", 0)
        elif stored := vggt.aggregator_tensors(weights.tensor_files()):
            sizes = vggt.read_sizes(weights, stored)
            self.depth, self.width, self.skip = sizes.depth, 2 * sizes.width, vggt.SPECIAL
        else:
            raise UserError(f"--geometry {weights} is neither VGGT nor a DINOv2 model with {PATCH}-pixel patches")

    @cached_property
    def name(self) -> str:
        """For its content."""
        return files.digest(self.weights.digest, self.weights.config())

    def load(self, device: torch.device, dtype: torch.dtype, last_layer: int) -> None:
        self.device, self.dtype = device, dtype
        if self.is_vggt:
            self.model = vggt.load_vggt(self.weights, device=device, dtype=dtype, last_layer=last_layer)
        else:
            self.model = self.weights.load(AutoModel, device, dtype)

    @torch.no_grad()
    def __call__(
        self, frames: Sequence[Image.Image], patches: tuple[int, int], layers: Sequence[int], seen: float = 1.0
    ) -> list[Tensor]:
        """The frames of one sample, stretched to (h, w) patches. One (S, skip + h*w, width) tensor per layer.

        `seen` is the share of each side that the vision tower's patches cover, and so these must.
        """
        h, w = patches
        if not frames:
            return [torch.empty(0, self.skip + h * w, self.width, device=self.device, dtype=self.dtype) for _ in layers]
        box = 0, 0, frames[0].width * seen, frames[0].height * seen
        stretched = [
            pil_to_tensor(frame.resize((w * PATCH, h * PATCH), Image.Resampling.BICUBIC, box)) for frame in frames
        ]
        images = torch.stack(stretched).to(self.device, non_blocking=True) / 255  # (S, 3, H, W)
        if self.is_vggt:
            return self.model(images, layers)
        images = normalize(images, list(vggt.MEAN), list(vggt.STD)).to(self.dtype)
        states = self.model(images, output_hidden_states=True).hidden_states
        return [states[layer + 1] for layer in layers]
