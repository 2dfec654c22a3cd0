"""What a model is made of and how it sees its frames, both known before any weights load."""

from dataclasses import dataclass, field
from pathlib import Path

from topofuse.backbones.base import Backbone
from topofuse.common import files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.common.weights import Weights
from topofuse.geometry import Encoder
from topofuse.media.resize import STOCK
from topofuse.model.lora import ADAPTER_CONFIG, ADAPTER_FILE
from topofuse.model.same_code import Operator

# --- How frames are resized, and whether a clip enters as a video or as images ---
#
# What the user asks for comes first, then what a checkpoint was trained with, and then the default for the job at hand.


# Two defaults whose rule depends on the backbone.
TRAINING = "training"
EVALUATION = "evaluation"  # SpatialStack's


@dataclass(frozen=True)
class Preprocessing:
    """None leaves the choice to the next in line."""

    resize: str | None = None  # a rule of topofuse/media/resize.py; as a default, also TRAINING or EVALUATION
    clips_as: str | None = None  # "video" or "images"
    geometry_control: str | None = None  # what the geometry encoder is shown: "none" is the true scene
    max_pixels: int | None = None  # with EVALUATION, a benchmark's own bound on the pixels of a frame
    is_protocol: bool = False  # whether this default is a benchmark's
    training_rule: str = "fit:518"  # what TRAINING is, where the grid follows the image


NO_CHOICE = Preprocessing()


def _default_rule(backbone: Backbone, default: Preprocessing) -> str:
    if default.resize not in (TRAINING, EVALUATION):
        return default.resize or "native"
    if backbone.token_side == 1:  # both rules set the number of tokens, which this backbone fixes itself
        return "native"
    if default.resize == TRAINING:
        return default.training_rule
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
    encoder_trial: Json | None = None  # what an encoder of the user's own gave in training
    fusion: Operator | None = None
    fusion_file: Path | None = None  # None for mergers that are among `weights`, in SpatialStack's own layout
    heads_file: Path | None = None  # what a copy of a trainer added to the model
    flags: Json = field(default_factory=dict)  # of the run that saved it
    trained_on: dict[str, list[str]] = field(default_factory=dict)  # its places: see data/seen.py
    geometry_control: str = "none"  # "other" or "zero": the operator never gets the geometry of the scene itself
    writes_map: bool = False  # it was trained to list the objects' places ahead of each answer

    name: str = ""  # as results give it: a hub id, or a local model's last folder

    @property
    def origin(self) -> str:
        """The digest of the pretrained model that all this was tuned from."""
        return self.tuned_from or self.weights.digest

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
        return files.digest(self.weights.digest, *paths, self.backbone.resize.rule, self.backbone.clips_as)


def decide(spec: ModelSpec, asked: Preprocessing, saved: Preprocessing, default: Preprocessing, fused: bool) -> None:
    """Set the backbone's `resize` and `clips_as`, and the model's control."""
    backbone = spec.backbone
    spec.geometry_control = asked.geometry_control or saved.geometry_control or default.geometry_control or "none"
    if spec.geometry_control not in ("none", "other", "zero"):
        raise UserError(f"--geometry-control must be none, other or zero, not {spec.geometry_control!r}")
    may_be_fused = fused or default.resize == TRAINING  # train_fusion.py has yet to add its encoder
    if spec.geometry_control != "none" and not may_be_fused:
        raise UserError(f"--geometry-control needs a fused model, and {spec.weights} is not one")
    if fused and asked.clips_as == "video":
        raise UserError("--clips-as video: a fused model takes its frames as a list of images")
    backbone.set_resize(_choose_resize(backbone, asked, saved, default))
    if fused and backbone.resize.rule == STOCK:
        raise UserError("--resize stock: a fused model takes each image as one grid; leave it out")
    backbone.has_encoder = fused
    if default.is_protocol:  # a benchmark says how its frames enter, however the model was trained
        choice = asked.clips_as or default.clips_as or saved.clips_as
    else:
        choice = asked.clips_as or saved.clips_as or default.clips_as
    backbone.clips_as = _choose_clips_as(backbone, choice, fused)
