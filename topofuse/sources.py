"""What `--model` names, worked out before any weights load: a stock model, or a folder that a trainer saved.

A saved folder is stock weights, then LoRA adapters in order, then fusion; its topofuse.json says where each is.
"""

from dataclasses import dataclass, field
from pathlib import Path

from topofuse import folders
from topofuse.backbones import Backbone, open_backbone
from topofuse.errors import UserError
from topofuse.fusion import FusionConfig
from topofuse.geometry import GeometryEncoder
from topofuse.hub import Weights

MANIFEST = "topofuse.json"
FUSION_FILE = "fusion.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"


@dataclass
class Source:
    backbone: Backbone
    weights: Weights
    origin: str  # digest of the stock model that all this was tuned from
    tuned_weights: bool = False  # `weights` came out of a run, so what is trained on them must carry them along
    adapters: list[Path] = field(default_factory=list)
    geometry: GeometryEncoder | None = None
    fusion: FusionConfig | None = None
    fusion_file: Path | None = None

    def digest(self) -> str:
        files = [folder / ADAPTER_FILE for folder in self.adapters] + ([self.fusion_file] if self.fusion_file else [])
        return folders.digest(self.weights.digest, *files, self.backbone.resize.rule)


def checkpoints(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    return sorted((run / "checkpoints").glob("step-*"))


def open_source(name: str, resize: str | None, default_resize: str = "native") -> Source:
    found = Weights.find(name)
    folder = found.folder
    if (folder / "run.json").exists():
        if not (folder / "final").is_dir():
            hint = "".join(f", or give {path}" for path in checkpoints(folder)[-1:])
            raise UserError(f"--model {name} is a run that has not finished; run its command again{hint}")
        folder = folder / "final"
    if not (folder / MANIFEST).exists():
        if (folder / ADAPTER_FILE).exists() or (folder / FUSION_FILE).exists():
            raise UserError(f"--model {folder} has tuned weights but no {MANIFEST} to say what they belong to")
        weights = found if folder == found.folder else Weights(folder)
        return Source(open_backbone(weights, resize or default_resize), weights, weights.digest)

    stored = folders.read_stored(folder / MANIFEST)
    try:
        weights = Weights.follow(stored["weights"], folder)
        adapters = [folder / path for path in stored["adapters"]]
        backbone = open_backbone(weights, resize or stored["resize"])
        source = Source(backbone, weights, stored["origin"], stored["tuned_weights"], adapters)
        if fusion := stored["fusion"]:
            source.geometry = GeometryEncoder(Weights.follow(fusion["geometry"], folder))
            source.fusion = FusionConfig([(g, d) for g, d in fusion["pairs"]], fusion["merge"], fusion["width"])
            source.fusion_file = folder / FUSION_FILE
    except KeyError as error:
        raise UserError(f"{folder / MANIFEST} has no entry {error}") from error
    return source
