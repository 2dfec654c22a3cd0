"""The names of the cache's entries for a sample. They need no weights, so a loader worker can work them out too."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from PIL.Image import Image

from topofuse.backbones.base import Layout
from topofuse.common import files
from topofuse.fusion import FusionConfig
from topofuse.model.inputs import Sample


@dataclass
class VisionEntry:
    """One frame, or the whole clip where frames share slots."""

    key: str
    frames: Sequence[Image]
    layout: Layout


class LayerKeys(NamedTuple):
    """The entries that frozen_layers.py describes. Each field's name is its kind in the cache."""

    clip: str
    keys: str
    text: str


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


def geometry_keys(encoder_key: str, sample: Sample, config: FusionConfig) -> dict[int, str]:
    """An entry is one layer, which ablations can share, of a whole sample, because VGGT's frames see each other."""
    content = (encoder_key, sample.geometry_pixels, config.patch_grid(sample.layout.grid))
    return {layer: files.digest(content, layer) for layer, _ in config.pairs}


def layer_keys(model_key: str, sample: Sample, fused_below: bool = True) -> LayerKeys:
    """Only mergers that add below the first trained layer make its state depend on what the encoder sees."""
    cut = sample.cut
    seen = sample.geometry_pixels if fused_below else sample.pixels
    content = (model_key, sample.pixels, seen, asdict(sample.layout), sample.ids[:cut].tolist())
    clip = files.digest(content, "clip")
    text = files.digest(clip, sample.ids[cut:].tolist(), sample.segments[cut:].tolist())
    return LayerKeys(clip, files.digest(content, "keys"), text)
