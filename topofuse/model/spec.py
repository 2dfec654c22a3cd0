"""What a model is made of and how it sees its frames, both known before any weights load."""

from dataclasses import dataclass, field
from pathlib import Path

from topofuse.backbones.base import Backbone
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.common.weights import Weights, digest_once
from topofuse.fusion import FusionConfig
from topofuse.geometry import Encoder
from topofuse.model.lora import ADAPTER_CONFIG, ADAPTER_FILE

# --- How frames are resized, and whether a clip enters as a video or as images ---
#
# What the user asks for comes first, then what a checkpoint was trained with, and then the default for the job at hand.


# Two defaults whose rule depends on the backbone. Both are SpatialStack's.
TRAINING = "training"
EVALUATION = "evaluation"


@dataclass(frozen=True)
class Preprocessing:
    """None leaves the choice to the next in line."""

    resize: str | None = None  # a rule of topofuse/media/resize.py; as a default, also TRAINING or EVALUATION
    clips_as: str | None = None  # "video" or "images"
    max_pixels: int | None = None  # with EVALUATION, a benchmark's own bound on the pixels of a frame
    is_protocol: bool = False  # whether this default is a benchmark's


NO_CHOICE = Preprocessing()


def _default_rule(backbone: Backbone, default: Preprocessing) -> str:
    if default.resize not in (TRAINING, EVALUATION):
        return default.resize or "native"
    if backbone.token_side == 1:  # both rules set the number of tokens, which this backbone fixes itself
        return "native"
    if default.resize == TRAINING:
        return "crop:518"
    if default.max_pixels:
        return f"area:{4 * backbone.token_side**2}-{default.max_pixels}"
    return backbone.evaluation_resize


def _choose_resize(backbone: Backbone, asked: Preprocessing, saved: Preprocessing, default: Preprocessing) -> str:
    if asked.resize:
        return asked.resize
    # A model that was trained with no resize of its own is scored by a benchmark's, as its base model is.
    if saved.resize and not (saved.resize == "native" and default.is_protocol):
        return saved.resize
    return _default_rule(backbone, default)


def _choose_clips_as(backbone: Backbone, choice: str | None, fused: bool) -> str:
    if choice not in (None, "video", "images"):
        raise UserError(f"--clips-as must be video or images, not {choice!r}")
    if fused:
        return "images"
    if choice == "video" and not backbone.takes_video:
        raise UserError(f"--clips-as video: {backbone.name} has no video input")
    return choice or ("video" if backbone.takes_video else "images")


def decide(backbone: Backbone, asked: Preprocessing, saved: Preprocessing, default: Preprocessing, fused: bool) -> None:
    """Set the backbone's `resize` and `clips_as`."""
    if fused and asked.clips_as == "video":
        raise UserError("--clips-as video: a fused model takes its frames as a list of images")
    backbone.set_resize(_choose_resize(backbone, asked, saved, default))
    if default.is_protocol:  # a benchmark says how its frames enter, however the model was trained
        choice = asked.clips_as or default.clips_as or saved.clips_as
    else:
        choice = asked.clips_as or saved.clips_as or default.clips_as
    backbone.clips_as = _choose_clips_as(backbone, choice, fused)


# --- The parts: stock weights, then LoRA adapters in order, then fusion ---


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
