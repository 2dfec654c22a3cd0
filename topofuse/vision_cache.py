"""The frozen vision tower's output per frame, so that a frame goes through the tower once."""

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from safetensors.torch import save_file
from torch import Tensor

from topofuse import cli, folders, hub
from topofuse.backbones import Backbone, Layout
from topofuse.errors import UserError


class VisionCache:
    """Recent frames stay on the device, and all stay in `folder` if there is one.

    Entries are named by content: pixels, preprocessing, and the tower's own tensors. So a tuned model shares its
    base model's entries, and nothing can go stale.
    """

    def __init__(self, backbone: Backbone, model: Any, folder: Path | None) -> None:
        self.backbone, self.model = backbone, model
        self.recent: OrderedDict[str, Tensor] = OrderedDict()
        self.bytes, self.memory_bytes = 0, 2**29
        self.folder = folder and folder / f"vision-{self._tower_digest()}"

    def _tower_digest(self) -> str:
        tensors = (tensor for tower in self.backbone.towers(self.model) for tensor in tower.state_dict().values())
        weights = [folders.digest(tensor.cpu().flatten().view(torch.uint8).numpy().data) for tensor in tensors]
        processors = [getattr(self.backbone.processor, f"{kind}_processor", None) for kind in ("image", "video")]
        preprocessing = [processor.to_json_string() for processor in processors if processor]
        return folders.digest(weights, preprocessing, str(self.model.dtype), self.model.device.type)

    def _recall(self, key: str) -> Tensor | None:
        if key in self.recent or not self.folder or not (path := self.folder / f"{key}.safetensors").exists():
            return self.recent.get(key)
        try:
            return hub.read_tensors(path)["features"].to(self.model.device, copy=True)
        except UserError as error:
            cli.warn(f"{error}; encoding that frame again")
            return None

    @torch.no_grad()
    def __call__(self, frames: Sequence[Image], layout: Layout) -> Tensor:
        """Frames of one size -> (slots * cells, D). Where frames share slots, the entry is the whole clip."""
        if layout.own_grids:
            return torch.cat([self([frame], Layout(1, grid)) for frame, grid in zip(frames, layout.grids, strict=True)])
        units = [frames] if layout.stride > 1 else [[frame] for frame in frames]
        keys = [
            folders.digest(layout.grid, frames[0].size, *(frame.tobytes() for frame in unit), layout.video)
            for unit in units
        ]
        found = {key: features for key in keys if (features := self._recall(key)) is not None}
        missing = {key: unit for key, unit in zip(keys, units, strict=True) if key not in found}
        if missing:
            encoded = self.backbone.encode(self.model, [frame for unit in missing.values() for frame in unit], layout)
            for key, features in zip(missing, encoded.flatten(0, 1).chunk(len(missing)), strict=True):
                found[key] = features.clone()
                if self.folder:
                    with folders.atomic(self.folder / f"{key}.safetensors") as scratch:
                        save_file({"features": found[key]}, scratch)
        for key, features in found.items():
            self.bytes += 0 if self.recent.pop(key, None) is not None else features.nbytes
            self.recent[key] = features
        while self.bytes > self.memory_bytes:
            self.bytes -= self.recent.popitem(last=False)[1].nbytes
        return torch.cat([found[key] for key in keys])
