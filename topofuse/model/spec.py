"""What a model is made of, known before any weights load: stock weights, then LoRA adapters in order, then fusion."""

from dataclasses import dataclass, field
from pathlib import Path

from topofuse.backbones.base import Backbone
from topofuse.common.json_files import Json
from topofuse.common.weights import Weights, digest_once
from topofuse.fusion import FusionConfig
from topofuse.geometry import Encoder
from topofuse.model.adapter_files import ADAPTER_CONFIG, ADAPTER_FILE

SETTINGS_FILES = ("config.json", "*processor_config.json", "chat_template.*", "tokenizer*.json")


@dataclass
class ModelSpec:
    backbone: Backbone
    weights: Weights
    tuned_from: str | None = None  # the digest of the pretrained weights, if this model came out of a run
    tuned_weights: bool = False  # `weights` came out of a run, so what is trained on them must carry them along
    adapters: list[Path] = field(default_factory=list)
    geometry: Encoder | None = None
    fusion: FusionConfig | None = None
    fusion_file: Path | None = None  # None for mergers that are among `weights`, in SpatialStack's own layout
    heads_file: Path | None = None  # what a copy of a trainer added to the model
    flags: Json = field(default_factory=dict)  # of the run that saved it

    @property
    def origin(self) -> str:
        """The digest of the pretrained model that all this was tuned from."""
        return self.tuned_from or self.weights.digest

    @property
    def writes_map(self) -> bool:
        """Whether it was trained to list the objects' places ahead of each answer."""
        return self.flags.get("baseline") == "cogmap"

    @property
    def is_control(self) -> bool:
        """Whether its mergers were trained on the geometry of other scenes."""
        return bool(self.fusion and self.flags.get("geometry_control"))

    def digest(self) -> str:
        """Names the model by its weights, its settings and its preprocessing."""
        paths = [folder / ADAPTER_FILE for folder in self.adapters]
        if self.fusion_file:
            paths.append(self.fusion_file)
        if self.heads_file:
            paths.append(self.heads_file)
        paths += [folder / ADAPTER_CONFIG for folder in self.adapters]
        for pattern in SETTINGS_FILES:
            paths += sorted(self.weights.folder.glob(pattern))
        return digest_once(paths, [self.weights.digest], [self.backbone.resize.rule, self.backbone.clips_as])
