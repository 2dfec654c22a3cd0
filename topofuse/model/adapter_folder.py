"""What another trainer leaves beside its adapter: other weights, a whole model, a processor, a larger vocabulary."""

import math
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from peft.utils.other import get_pattern_key

from topofuse.backbones.base import Backbone
from topofuse.common import json_files
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.common.weights import Weights, index_tensors, open_tensors, read_indexed, read_tensors
from topofuse.model import stock
from topofuse.model.lora import ADAPTER_CONFIG, ADAPTER_FILE, PEFT_PREFIX

# --- Other files of weights ---


PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")
# The adapter itself, and what a trainer needs only to resume.
HARMLESS = re.compile(r"adapter_model\.|training_args|optimizer|scheduler|scaler|rng_state|random_states")
EMPTY_PICKLE_BYTES = 2048  # torch.save takes less than this for a dictionary with nothing in it


def _holds_tensors(path: Path) -> bool:
    """torch.save writes a zip archive with a member for each tensor, so nothing need be unpickled to tell."""
    if path.suffix == ".safetensors":
        with open_tensors(path) as file:
            return bool(file.keys())
    if not zipfile.is_zipfile(path):
        return path.stat().st_size > EMPTY_PICKLE_BYTES
    with zipfile.ZipFile(path) as archive:
        return any(Path(name).parent.name == "data" for name in archive.namelist())


def _pickles_on_hub(adapter: Weights) -> list[str]:
    """They are never downloaded, so their sizes have to tell whether they hold anything."""
    try:
        listed = huggingface_hub.snapshot_download(
            str(adapter), revision=adapter.folder.name, allow_patterns=list(PICKLES), dry_run=True
        )
    except Exception as error:  # a dropped connection raises classes of the transport's own, which vary by release
        warn(f"the hub did not say whether {adapter} has trained weights beside its adapter: {type(error).__name__}")
        return []
    filled = [file.filename for file in listed if file.file_size is None or file.file_size > EMPTY_PICKLE_BYTES]
    return [name for name in filled if "/" not in name]


def check_side_files(adapter: Weights) -> None:
    """Some trainers save the projector or the tower in a file of their own. Without it the model is half trained."""
    names = _pickles_on_hub(adapter) if adapter.hub_id else []
    for pattern in (*PICKLES, "*.safetensors"):
        paths = [path for path in adapter.complete.glob(pattern) if not path.name.startswith(".")]
        names += [path.name for path in paths if not HARMLESS.match(path.name) and _holds_tensors(path)]
    if has_whole_model(adapter):
        names = [name for name in names if not name.startswith(("model", "pytorch_model"))]
    unread = sorted({name for name in names if not HARMLESS.match(name)})
    if unread:
        raise UserError(
            f"--model {adapter} has weights beside its adapter, in {', '.join(unread)}, which are not read; "
            "merge both with the trainer's own script, or move that away if it is no part of the model"
        )


# --- A whole model ---


SURE_WITHIN = 0.25  # how near to 0 or 1 the share of an update in the weights must be


def has_whole_model(adapter: Weights) -> bool:
    return bool(adapter.config()) and any(adapter.complete.glob("model*.safetensors"))


def _bare(key: str) -> str:
    """A tensor's name without the prefixes that differ between releases of transformers."""
    return re.sub(r"\b(model|language_model|vision_model)\.", "", key.removeprefix(PEFT_PREFIX))


def is_merged(adapter: Weights, settings: Json) -> bool:
    """Whether the whole model beside an adapter holds its update already. Trainers save it either way, and do not say.

    A base model's weights are all but orthogonal to an update. Projected on it they give 0, and 1 once it is added.
    """
    lora = read_tensors(adapter.complete / ADAPTER_FILE)
    factors = {_bare(key).replace(".lora_A.", "."): key for key in lora if ".lora_A." in key}
    alphas = settings.get("alpha_pattern") or {}
    adapted = index_tensors(adapter.tensor_files(), lambda key: _bare(key) if _bare(key) in factors else None)

    projected = 0.0
    squared = 0.0
    for name, weight in read_indexed(adapted):
        down = lora[factors[name]].flatten(1).float()  # (rank, inputs)
        up = lora[factors[name].replace(".lora_A.", ".lora_B.")].flatten(1).float()  # (outputs, rank)
        weight = weight.flatten(1).float()
        if weight.shape != (len(up), down.shape[1]):
            raise UserError(f"--model {adapter}: the adapter does not fit {name} of the model beside it")
        rank = len(down)
        module = factors[name].removeprefix(PEFT_PREFIX).partition(".lora_A.")[0]
        alpha: Any = alphas.get(get_pattern_key(list(alphas), module), settings["lora_alpha"])
        up = up * alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
        projected += float((up * (weight @ down.T)).sum())
        squared += float(((up.T @ up) * (down @ down.T)).sum())

    # These methods change the base too, so that the projection means something else.
    is_plain = not settings.get("use_dora") and settings.get("init_lora_weights", True) in (True, False, "gaussian")
    share = projected / squared if squared else 0.0
    if adapted and is_plain and min(abs(share), abs(share - 1)) < SURE_WITHIN:
        return share > 0.5
    raise UserError(
        f"--model {adapter} holds a whole model and an adapter, and it is unclear whether that is merged in. "
        f"If it is, move {ADAPTER_CONFIG} away; if not, move the model to a folder of its own, and name that there"
    )


@dataclass(frozen=True)
class BesideAdapter(Weights):
    """A whole model whose folder has an adapter too, which transformers would apply unasked if it got the folder."""

    def load(self, model_class: Any, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
        if device.type == "meta" or "state_dict" in options:
            return super().load(model_class, device, dtype, **options)
        config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        return stock.load_renamed(self, config, str, device, dtype)


# --- The vocabulary and the processor ---


TOKEN_TABLE = re.compile(r"\b(embed_tokens|lm_head)(\.base_layer)?\.weight$")


def check_vocabulary(adapter: Weights, backbone: Backbone) -> None:
    expected = backbone.config.text_config.vocab_size
    for key, tensor in index_tensors([adapter.complete / ADAPTER_FILE], rename=str).items():
        tokens = tensor.shape[0] if TOKEN_TABLE.search(key) else expected
        if tokens != expected:
            raise UserError(
                f"--model {adapter}: its trainer resized the vocabulary from {expected:,} to {tokens:,} tokens. "
                f"Merge it with peft first, after resize_token_embeddings({tokens}), and save it with its own tokenizer"
            )


def _own_size(adapter: Weights, kind: str) -> Json | None:
    """The `size` of the "image" or "video" processor, if the trainer saved one."""
    combined = adapter.folder / "processor_config.json"
    alone = adapter.folder / ("preprocessor_config.json" if kind == "image" else "video_preprocessor_config.json")
    if not alone.is_file() and not (combined.is_file() and f"{kind}_processor" in json_files.read_json(combined)):
        return None
    auto_class = transformers.AutoImageProcessor if kind == "image" else transformers.AutoVideoProcessor
    try:
        return dict(auto_class.from_pretrained(adapter.folder, trust_remote_code=False).size)
    except (OSError, ValueError) as error:
        raise UserError(f"--model {adapter}: cannot read the settings of its {kind} processor: {error}") from error


def apply_pixel_limits(adapter: Weights, backbone: Backbone) -> None:
    """`native` means the adapter's own processor. Its limits become the rule, which results and later runs record."""
    if backbone.resize.rule != "native":
        return
    changed = {}
    for kind in ("image", "video"):
        processor = getattr(backbone.processor, f"{kind}_processor", None)
        size = _own_size(adapter, kind) if processor else None
        if processor and size and size != dict(processor.size):
            changed[kind] = size

    if "image" in changed and backbone.token_side > 1:
        limits = changed["image"]
        backbone.set_resize(f"area:{limits['shortest_edge']}-{limits['longest_edge']}")
        changed = {kind: size for kind, size in changed.items() if size != limits}
    for kind, size in changed.items():
        warn(f"{adapter} was saved with the {kind} size {size}, and gets --resize {backbone.resize.rule} instead")
