"""What a loader worker does to samples ahead of their step, so that the process that feeds the GPU need not.

It hashes their frames, looks up which entries the cache has, and resizes the frames for those that it lacks. None of
this is binding: whatever turns out to be missing, the step does itself.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from topofuse.backbones.base import Backbone
from topofuse.fusion import FusionConfig
from topofuse.geometry import stretched
from topofuse.media.pixels import Resized
from topofuse.model import entries
from topofuse.model.cache import Contents
from topofuse.model.frozen_layers import first_trained_layer, is_fused_above, is_fused_below
from topofuse.model.inputs import Sample
from topofuse.model.vlm import Vlm


@dataclass(frozen=True)
class _Geometry:
    key: str
    config: FusionConfig
    patch: int


class Preparer:
    """It holds no weights. `layers_key` is that of the frozen-layer cache, if the run uses one."""

    def __init__(self, model: Vlm, layers_key: str | None) -> None:
        self.backbone: Backbone = model.backbone
        self.contents: Contents = model.features.cache.contents()
        self.tower_key = model.features.tower_key
        self.layers_key = layers_key
        self.geometry = None
        if model.geometry and model.fusion:
            key = model.features.encoder_key(model.geometry)
            self.geometry = _Geometry(key, model.fusion.config, model.geometry.patch)
        first = first_trained_layer(model)
        self.fused_below = is_fused_below(model, first)
        # Whether a step needs the encoder's features even where it starts above the frozen layers.
        self.always_encodes = model.teacher is not None or is_fused_above(model, first)
        if model.teacher:
            config = FusionConfig.last_layer_of(model.teacher.depth)
            self.geometry = _Geometry(model.features.encoder_key(model.teacher), config, model.teacher.patch)

    def __call__(self, samples: Iterable[Sample]) -> dict[str, str]:
        """Fills in each sample's `resized`. Returns the kind of each entry that the cache has for them, by its key."""
        cached: dict[str, str] = {}
        previous = None
        for sample in samples:
            if not sample.frames:
                continue
            if previous and previous.frames is sample.frames and previous.geometry_frames is sample.geometry_frames:
                sample.pixels = previous.pixels
                sample.geometry_pixels = previous.geometry_pixels
                sample.resized = previous.resized
            previous = sample
            if not self._has_lower_layers(sample, cached):
                self._for_tower(sample, cached)
                self._for_encoder(sample, cached)
            elif self.always_encodes:
                self._for_encoder(sample, cached)
        return cached

    def _has(self, kind: str, key: str, cached: dict[str, str]) -> bool:
        if key not in cached and self.contents.has(kind, key):
            cached[key] = kind
        return key in cached

    def _has_lower_layers(self, sample: Sample, cached: dict[str, str]) -> bool:
        """Whether the step can start above the encoders."""
        if not self.layers_key:
            return False
        names = entries.layer_keys(self.layers_key, sample, self.fused_below)
        if not self._has("clip", names.clip, cached):
            return False
        return self._has("text", names.text, cached) or self._has("keys", names.keys, cached)

    def _for_tower(self, sample: Sample, cached: dict[str, str]) -> None:
        for entry in entries.vision_entries(self.tower_key, sample):
            if entry.key in sample.resized or self._has("vision", entry.key, cached):
                continue
            pixels = self.backbone.pixel_bytes(entry.frames, entry.layout)
            if pixels is not None:
                sample.resized[entry.key] = Resized(entry.frames, [pixels])

    def _for_encoder(self, sample: Sample, cached: dict[str, str]) -> None:
        if not self.geometry:
            return
        keys = list(entries.geometry_keys(self.geometry.key, sample, self.geometry.config).values())
        missing = [key for key in keys if not self._has("geometry", key, cached)]
        if missing and keys[0] not in sample.resized:
            frames = sample.shown_to_encoder
            patches = self.geometry.config.patch_grid(sample.layout.grid)
            pixels = stretched(frames, patches, self.geometry.patch, self.backbone.seen)
            sample.resized[keys[0]] = Resized(frames, [pixels])
