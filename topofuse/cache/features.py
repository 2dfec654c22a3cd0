"""The outputs of the frozen vision tower and geometry encoder, so that the same pixels go through each only once.

An entry is named by the pixels, the preprocessing, the dtype, and the encoder's own tensors and code. So a tuned model
shares its base model's entries, and a changed encoder misses them.
"""

from __future__ import annotations

import copy
import operator
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from topofuse.backbones.base import Backbone, Layout
from topofuse.cache.store import TensorCache
from topofuse.common import files
from topofuse.common.code import code_digest
from topofuse.fusion import patch_grid
from topofuse.geometry import Encoder
from topofuse.media.pixels import Resized

if TYPE_CHECKING:  # the model imports this file
    from topofuse.model.inputs import Sample


@dataclass
class VisionEntry:
    """One frame, or the whole clip where frames share slots."""

    key: str
    frames: Sequence[Image]
    layout: Layout


def vision_entries(tower_key: str, sample: Sample) -> list[VisionEntry]:
    size = len(sample.frames) if sample.layout.stride > 1 else 1
    entries = []
    for start in range(0, len(sample.frames), size):
        layout = sample.layout
        if layout.own_grids:
            layout = Layout(1, layout.own_grids[start])
        key = files.digest(tower_key, layout.grid, layout.video, sample.pixels[start : start + size])
        entries.append(VisionEntry(key, sample.frames[start : start + size], layout))
    return entries


def geometry_keys(encoder_key: str, sample: Sample, layers: Sequence[int]) -> dict[int, str]:
    """An entry is one layer, which ablations can share, of a whole sample, because VGGT's frames see each other."""
    content = (encoder_key, sample.geometry_pixels, patch_grid(sample.layout.grid))
    return {layer: files.digest(content, layer) for layer in layers}


def module_digest(module: nn.Module) -> str:
    """Names a module by its tensors and its code."""
    tensors = []
    for tensor in module.state_dict().values():
        as_bytes = tensor.cpu().flatten().view(torch.uint8).numpy()
        tensors.append(files.digest(as_bytes.data))
    scales = [part.scaling for part in module.modules() if hasattr(part, "lora_A")]  # of another trainer's adapters
    return files.digest(tensors, scales, code_digest(map(type, module.modules())))


def _with_bytes(sample: Sample, parts: dict[str, Sequence[Image]]) -> list[Image]:
    """The frames of these entries, with the bytes that a loader worker has made of them, if it has of them all."""
    frames = [frame for part in parts.values() for frame in part]
    prepared = [sample.resized[key] for key in parts if key in sample.resized]
    prepared_frames = [frame for part in prepared for frame in part]
    # A training loop may have put other frames in their place.
    if len(prepared_frames) != len(frames) or not all(map(operator.is_, prepared_frames, frames)):
        return frames
    return Resized(frames, [pixels for part in prepared for pixels in part.parts])


class Features:
    def __init__(self, backbone: Backbone, stock: Any, cache: TensorCache) -> None:
        self.backbone = backbone
        self.stock = stock
        self.cache = cache

    @cached_property
    def settings(self) -> str:
        """All but the weights and the code that decides what the model computes from given pixels."""
        as_saved = copy.deepcopy(self.backbone.processor)  # so that a tuned model shares its base's entries
        self.backbone.set_up_stock(as_saved)
        processors = [getattr(as_saved, name, None) for name in ("image_processor", "video_processor")]
        preprocessing = [processor.to_json_string() for processor in processors if processor]
        installed = files.versions()
        versions = [installed[name] for name in ("topofuse", "torch", "transformers")]
        return files.digest(preprocessing, str(self.stock.dtype), self.stock.device.type, versions)

    @cached_property
    def tower_key(self) -> str:
        if not self.cache.folder:  # no entry outlives this model, so hashing its weights would be wasted
            return uuid.uuid4().hex
        towers = [module_digest(tower) for tower in self.backbone.towers(self.stock)]
        config = self.backbone.config.to_dict()
        wiring = {key: value for key, value in config.items() if key.startswith("vision_feature")}
        vision_config = config["vision_config"] | wiring | {"dtype": None}
        return files.digest(towers, vision_config, self.settings, code_digest([type(self.backbone)]))

    def encoder_key(self, encoder: Encoder) -> str:
        return files.digest(encoder.cache_key, self.settings, self.backbone.seen)

    @torch.no_grad()
    def vision(self, sample: Sample) -> Tensor:
        """One row for each visual token: (N, D), or wider with DeepStack."""
        needed = vision_entries(self.tower_key, sample)
        found: dict[str, Tensor] = {}
        missing: dict[tuple[Layout, tuple], dict[str, Sequence[Image]]] = defaultdict(dict)  # by layout and size
        for entry in needed:
            if cached := self.cache.get("vision", entry.key, self.stock.device):
                found[entry.key] = cached["features"]
            else:
                missing[entry.layout, entry.frames[0].size].setdefault(entry.key, entry.frames)

        for (layout, _), parts in missing.items():
            encoded = self.backbone.encode(self.stock, _with_bytes(sample, parts), layout).flatten(0, 1)  # (tokens, D)
            for key, features in zip(parts, encoded.chunk(len(parts)), strict=True):
                found[key] = self.cache.put("vision", key, {"features": features}, sample.recurs)["features"]
        return torch.cat([found[entry.key] for entry in needed])

    def geometry(self, sample: Sample, encoder: Encoder, layers: Sequence[int]) -> dict[int, Tensor]:
        """The tokens (S, skip + h*w, C) of each of the encoder's `layers`."""
        if sample.layout.own_grids:
            raise ValueError("a geometry encoder takes one grid; make samples after the encoder has been added")
        grid = patch_grid(sample.layout.grid)
        if not sample.frames:
            return dict(zip(layers, encoder([], grid, layers), strict=True))

        keys = geometry_keys(self.encoder_key(encoder), sample, layers)
        found: dict[int, Tensor] = {}
        for layer, key in keys.items():
            if cached := self.cache.get("geometry", key, encoder.device):
                found[layer] = cached["tokens"]

        missing = [layer for layer in keys if layer not in found]
        if missing:
            frames = _with_bytes(sample, {keys[layers[0]]: sample.shown_to_encoder})
            for layer, tokens in zip(missing, encoder(frames, grid, missing, self.backbone.seen), strict=True):
                found[layer] = self.cache.put("geometry", keys[layer], {"tokens": tokens}, sample.recurs)["tokens"]
        return found
