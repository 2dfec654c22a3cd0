"""Frozen geometry encoders: frames in, the patch tokens of chosen layers out."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import normalize, pil_to_tensor
from transformers import AutoModel

from topofuse import folders
from topofuse.errors import UserError
from topofuse.hub import Weights

PATCH = 14


class GeometryEncoder:
    """Knows its sizes at once, and reads its weights in `load`."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        path = weights.folder / "config.json"
        config = folders.read_json(path) if path.is_file() else {}
        if config.get("model_type") not in ("dinov2", "dinov2_with_registers") or config["patch_size"] != PATCH:
            raise UserError(f"--geometry {weights} is not a DINOv2 model with {PATCH}-pixel patches")
        self.depth: int = config["num_hidden_layers"]
        self.width: int = config["hidden_size"]
        self.skip: int = 1 + config.get("num_register_tokens", 0)  # special tokens in front of the patches
        self.model: Any = None

    def default_layers(self) -> list[int]:
        """At 50, 75 and 100% of the depth."""
        return [max(round(self.depth * share) - 1, 0) for share in (0.5, 0.75, 1)]

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        self.model = self.weights.load(AutoModel, device, dtype)

    @torch.no_grad()
    def __call__(self, frames: Sequence[Image.Image], patches: tuple[int, int], layers: Sequence[int]) -> list[Tensor]:
        """The frames of one sample, stretched to (h, w) patches. One (S, skip + h*w, width) tensor per layer."""
        h, w = patches
        like = next(self.model.parameters())
        if not frames:
            return [like.new_empty(0, self.skip + h * w, self.width) for _ in layers]
        stretched = [pil_to_tensor(frame.resize((w * PATCH, h * PATCH), Image.Resampling.BICUBIC)) for frame in frames]
        images = torch.stack(stretched).to(like.device) / 255  # (S, 3, H, W)
        images = normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]).to(like.dtype)
        states = self.model(images, output_hidden_states=True).hidden_states
        return [states[layer + 1] for layer in layers]
