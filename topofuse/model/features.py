"""The outputs of the frozen vision tower and geometry encoder, so that the same pixels go through each only once.

Entries are named by pixels, preprocessing, dtype and the encoder's own tensors. So a tuned model shares its base
model's entries, and nothing can go stale.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from topofuse.backbones.base import Backbone, Layout
from topofuse.common import files
from topofuse.fusion import FusionConfig, Patches
from topofuse.geometry import GeometryEncoder
from topofuse.model.cache import Store
from topofuse.model.inputs import Sample, pixel_digests


class Features:
    def __init__(self, backbone: Backbone, stock: Any, store: Store) -> None:
        self.backbone, self.stock, self.store = backbone, stock, store

    @cached_property
    def settings(self) -> str:
        """All but the weights that decides what the model computes from given pixels."""
        processors = [getattr(self.backbone.processor, f"{kind}_processor", None) for kind in ("image", "video")]
        preprocessing = [processor.to_json_string() for processor in processors if processor]
        versions = [files.versions()[name] for name in ("topofuse", "torch", "transformers")]
        return files.digest(preprocessing, str(self.stock.dtype), self.stock.device.type, versions)

    @cached_property
    def tower(self) -> str:
        if not self.store.folder:  # this process has no other tower to tell it from
            return ""
        tensors = (tensor for tower in self.backbone.towers(self.stock) for tensor in tower.state_dict().values())
        weights = [files.digest(tensor.cpu().flatten().view(torch.uint8).numpy().data) for tensor in tensors]
        config = self.backbone.config.to_dict()
        wiring = {key: value for key, value in config.items() if key.startswith("vision_feature")}
        return files.digest(weights, config["vision_config"] | wiring | {"dtype": None}, self.settings)

    @torch.no_grad()
    def vision(self, sample: Sample) -> Tensor:
        """One row for each visual token: (N, D)."""
        if not sample.layout.own_grids:
            return self._vision(sample.frames, sample.pixels, sample.layout)
        images = zip(sample.frames, sample.pixels, sample.layout.grids, strict=True)
        return torch.cat([self._vision([frame], [pixels], Layout(1, grid)) for frame, pixels, grid in images])

    def _vision(self, frames: Sequence[Image], pixels: Sequence[str], layout: Layout) -> Tensor:
        """An entry is one frame, or the whole clip where frames share slots."""
        size = len(frames) if layout.stride > 1 else 1
        starts = range(0, len(frames), size)
        keys = [files.digest(self.tower, layout.grid, layout.video, pixels[i : i + size]) for i in starts]
        found = {key: entry for key in keys if (entry := self.store.get("vision", key, self.stock.device))}
        if missing := {key: frames[i : i + size] for key, i in zip(keys, starts, strict=True) if key not in found}:
            encoded = self.backbone.encode(self.stock, [frame for unit in missing.values() for frame in unit], layout)
            for key, features in zip(missing, encoded.flatten(0, 1).chunk(len(missing)), strict=True):
                found[key] = self.store.put("vision", key, {"features": features})
        return torch.cat([found[key]["features"] for key in keys])

    def geometry(self, sample: Sample, encoder: GeometryEncoder, config: FusionConfig) -> Patches:
        """An entry is one layer, which ablations can share, of a whole sample, because VGGT's frames see each other."""
        grid = sample.layout.grid[0] * config.merge, sample.layout.grid[1] * config.merge
        frames, layers, seen = sample.frames, [layer for layer, _ in config.pairs], self.backbone.seen
        if other := sample.geometry_frames:
            frames = [other[i * len(other) // len(frames)] for i in range(len(frames))]
        if not frames:
            return Patches(encoder(frames, grid, layers), grid, encoder.skip)
        content = encoder.name, self.settings, pixel_digests(frames) if other else sample.pixels, grid, seen
        keys = {layer: files.digest(content, layer) for layer in layers}
        found = {i: entry for i, key in keys.items() if (entry := self.store.get("geometry", key, encoder.device))}
        if missing := [layer for layer in keys if layer not in found]:
            for layer, tokens in zip(missing, encoder(frames, grid, missing, seen), strict=True):
                found[layer] = self.store.put("geometry", keys[layer], {"tokens": tokens})
        return Patches([found[layer]["tokens"] for layer in layers], grid, encoder.skip)
