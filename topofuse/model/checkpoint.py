"""What `--model` names, worked out before any weights load: a stock model, or a folder that a trainer saved.

A saved folder is stock weights, then LoRA adapters in order, then fusion; its topofuse.json says where each is.
"""

from dataclasses import dataclass, field
from pathlib import Path

from topofuse.backbones import open_backbone
from topofuse.backbones.base import Backbone
from topofuse.common import files
from topofuse.common.errors import UserError
from topofuse.common.weights import Weights
from topofuse.fusion import FusionConfig
from topofuse.geometry import GeometryEncoder
from topofuse.model import released

MANIFEST = "topofuse.json"
FUSION_FILE = "fusion.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
SETTINGS = ("config.json", "*processor_config.json", "chat_template.*", "tokenizer*.json")


@dataclass
class Source:
    backbone: Backbone
    weights: Weights
    tuned_from: str | None = None
    tuned_weights: bool = False  # `weights` came out of a run, so what is trained on them must carry them along
    adapters: list[Path] = field(default_factory=list)
    geometry: GeometryEncoder | None = None
    fusion: FusionConfig | None = None
    fusion_file: Path | None = None  # None for mergers that are among `weights`, in SpatialStack's own layout

    baseline: str | None = None  # of train_dirichlet.py, if that trained it last

    @property
    def origin(self) -> str:
        """The digest of the pretrained model that all this was tuned from."""
        return self.tuned_from or self.weights.digest

    def digest(self) -> str:
        files = [folder / ADAPTER_FILE for folder in self.adapters] + ([self.fusion_file] if self.fusion_file else [])
        files += [folder / "adapter_config.json" for folder in self.adapters]
        files += [path for pattern in SETTINGS for path in sorted(self.weights.folder.glob(pattern))]
        return files.digest(self.weights.digest, *files, self.backbone.resize.rule, self.backbone.clips_as)


def checkpoints(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    return sorted((run / "checkpoints").glob("step-" + "[0-9]" * 7))


def _clips_as(asked: str | None, default: str, fused: bool) -> str:
    if fused and asked == "video":
        raise UserError("--clips-as video: a fused model takes its frames as a list of images")
    return "images" if fused else asked or default


def open_source(
    name: str, resize: str | None = None, clips_as: str | None = None, *, defaults: tuple[str, str] | None = None,
    backbone_only: bool = False,
) -> Source:  # fmt: skip
    """`resize` and `clips_as` come from their flags, else from the checkpoint, else from `defaults`.

    `backbone_only` leaves out the fusion, and then needs no tensor file of a pretrained model.
    """
    found = Weights.find(name)
    folder = found.folder
    if (folder / "run.json").exists():
        files.read_stored(folder / "run.json")
        if not (folder / "final").is_dir():
            hint = "".join(f", or give {path}" for path in checkpoints(folder)[-1:])
            raise UserError(f"--model {name} is a run that has not finished; run its command again{hint}")
        folder = folder / "final"
    if not (folder / MANIFEST).exists():
        if (folder / "adapter_config.json").exists() or (folder / FUSION_FILE).exists() or folder != found.folder:
            raise UserError(f"--model {folder} has tuned weights but no {MANIFEST} to say what they belong to")
        settings = released.settings(found)
        rule, entry = defaults or ("native", "auto")
        source = Source(open_backbone(found, resize or rule, _clips_as(clips_as, entry, bool(settings))), found)
        if settings and not resize and not defaults:  # a trainer has defaults of its own
            source.backbone.set_resize(source.backbone.evaluation_resize)
        if settings and not backbone_only:
            source.geometry, source.fusion = released.plan_fusion(found, settings)
        return source

    folder = found.complete / folder.relative_to(found.folder)
    stored = files.read_stored(folder / MANIFEST)
    try:
        weights = Weights.follow(stored["weights"], folder)
        adapters = [folder / path for path in stored["adapters"]]
        backbone = open_backbone(
            weights, resize or stored["resize"], _clips_as(clips_as, stored["clips_as"], bool(stored["fusion"]))
        )
        source = Source(backbone, weights, stored["origin"], stored["tuned_weights"], adapters)
        source.baseline = stored["flags"].get("baseline")
        if (fusion := stored["fusion"]) and not backbone_only:
            source.geometry = GeometryEncoder(Weights.follow(fusion["geometry"], folder))
            source.fusion = FusionConfig([(g, d) for g, d in fusion["pairs"]], fusion["merge"], fusion["width"])
            source.fusion_file = folder / FUSION_FILE
    except KeyError as error:
        raise UserError(f"{folder / MANIFEST} has no entry {error}") from error
    return source
