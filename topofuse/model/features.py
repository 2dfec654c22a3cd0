"""The outputs of the frozen vision tower and geometry encoder, so that the same pixels go through each only once.

An entry is named by the pixels, the preprocessing, the dtype, and the encoder's own tensors and code. So a tuned model
shares its base model's entries, and a changed encoder misses them.
"""

import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from topofuse.backbones.base import Backbone, Layout
from topofuse.common import files
from topofuse.common.code import code_digest
from topofuse.fusion import FusionConfig, Patches
from topofuse.geometry import Encoder
from topofuse.model.cache import TensorCache
from topofuse.model.inputs import Sample, pixel_digests


def module_digest(module: nn.Module) -> str:
    """Names a module by its tensors and its code."""
    tensors = []
    for tensor in module.state_dict().values():
        as_bytes = tensor.cpu().flatten().view(torch.uint8).numpy()
        tensors.append(files.digest(as_bytes.data))
    scales = [part.scaling for part in module.modules() if hasattr(part, "lora_A")]  # of another trainer's adapters
    return files.digest(tensors, scales, code_digest(map(type, module.modules())))


class Features:
    def __init__(self, backbone: Backbone, stock: Any, cache: TensorCache) -> None:
        self.backbone = backbone
        self.stock = stock
        self.cache = cache

    @cached_property
    def settings(self) -> str:
        """All but the weights and the code that decides what the model computes from given pixels."""
        processors = [getattr(self.backbone.processor, name, None) for name in ("image_processor", "video_processor")]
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

    @torch.no_grad()
    def vision(self, sample: Sample) -> Tensor:
        """One row for each visual token: (N, D), or wider with DeepStack."""
        if not sample.layout.own_grids:
            return self._vision(sample.frames, sample.pixels, sample.layout)
        images = zip(sample.frames, sample.pixels, sample.layout.grids, strict=True)
        return torch.cat([self._vision([frame], [pixels], Layout(1, grid)) for frame, pixels, grid in images])

    def _vision(self, frames: Sequence[Image], pixels: Sequence[str], layout: Layout) -> Tensor:
        """An entry is one frame, or the whole clip where frames share slots."""
        size = len(frames) if layout.stride > 1 else 1
        keys = []
        found: dict[str, Tensor] = {}
        missing: dict[str, Sequence[Image]] = {}
        for start in range(0, len(frames), size):
            key = files.digest(self.tower_key, layout.grid, layout.video, pixels[start : start + size])
            keys.append(key)
            if entry := self.cache.get("vision", key, self.stock.device):
                found[key] = entry["features"]
            else:
                missing[key] = frames[start : start + size]

        if missing:
            new_frames = [frame for unit in missing.values() for frame in unit]
            encoded = self.backbone.encode(self.stock, new_frames, layout).flatten(0, 1)  # (tokens, D)
            for key, features in zip(missing, encoded.chunk(len(missing)), strict=True):
                found[key] = self.cache.put("vision", key, {"features": features})["features"]
        return torch.cat([found[key] for key in keys])

    def geometry(self, sample: Sample, encoder: Encoder, config: FusionConfig) -> Patches:
        """An entry is one layer, which ablations can share, of a whole sample, because VGGT's frames see each other."""
        grid = config.patch_grid(sample.layout.grid)
        layers = [layer for layer, _ in config.pairs]
        if not sample.frames:
            return Patches(encoder([], grid, layers), grid, encoder.skip)

        frames = sample.frames
        pixels = sample.pixels
        if other := sample.geometry_frames:  # a control: as many frames, spread over another scene's
            frames = [other[index * len(other) // len(frames)] for index in range(len(frames))]
            pixels = pixel_digests(frames)

        content = (encoder.cache_key, self.settings, pixels, grid, self.backbone.seen)
        keys = {layer: files.digest(content, layer) for layer in layers}
        found: dict[int, Tensor] = {}
        for layer, key in keys.items():
            if entry := self.cache.get("geometry", key, encoder.device):
                found[layer] = entry["tokens"]

        missing = [layer for layer in keys if layer not in found]
        if missing:
            for layer, tokens in zip(missing, encoder(frames, grid, missing, self.backbone.seen), strict=True):
                found[layer] = self.cache.put("geometry", keys[layer], {"tokens": tokens})["tokens"]
        return Patches([found[layer] for layer in layers], grid, encoder.skip)
