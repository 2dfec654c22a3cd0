"""Writing a fused model's folder. Beside a stock model's files, with the operator among its tensors, it holds:

topofuse_training.json   how it is fused and was trained
fused.py                 the remote code, which only imports `topofuse.hf`
geometry/                the encoder, unless that is on the hub
code/                    the files of an operator or an encoder of the user's own
"""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from topofuse import vggt
from topofuse.backbones.base import Backbone
from topofuse.backbones.settings import FUSED_CLASS, FUSED_TYPE, with_defaults
from topofuse.common import files, json_files
from topofuse.common.devices import DTYPES, pick_dtype
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.common.weights import Weights, read_indexed
from topofuse.geometry import BUILT_IN
from topofuse.model import checkpoint, released, stock
from topofuse.model.spec import ModelSpec
from topofuse.model.vlm import Vlm
from topofuse.reports import model_card

MODULE = "fused"
GEOMETRY = "geometry"
CODE = "code"
PROCESSOR_FILE = "processor_config.json"
CPU = torch.device("cpu")


class Imported:
    """A class that a folder's code only imports."""

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """transformers calls this on remote code, so that saving copies the class's file. Ours stays installed."""


# --- What `export` and `save_pretrained` both write ---


def _auto_map(family: str) -> dict[str, str]:
    config = transformers.CONFIG_MAPPING[family]
    model = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config]
    stock_names = {
        "AutoConfig": config.__name__,
        "AutoModelForImageTextToText": model.__name__,
        "AutoModelForMultimodalLM": model.__name__,
        "AutoProcessor": PROCESSOR_MAPPING_NAMES[family],
    }
    return {auto: f"{MODULE}.{FUSED_CLASS}{name}" for auto, name in stock_names.items()}


def _update(path: Path, entries: Json) -> None:
    files.write_text(path, json.dumps(json_files.read_json(path) | entries, indent=2) + "\n")


def write_remote_code(backbone: Backbone, folder: Path) -> None:
    names = {reference.partition(".")[2] for reference in _auto_map(backbone.config.model_type).values()}
    files.write_text(folder / f"{MODULE}.py", f"from topofuse.hf import {', '.join(sorted(names))}\n")


def mark_processor(backbone: Backbone, folder: Path) -> None:
    """Make a saved processor the fused one. It has the model's config too, as it may be saved beside a mere adapter."""
    reference = _auto_map(backbone.config.model_type)["AutoProcessor"]
    own = {"resize": backbone.resize.rule, "config": json.loads(backbone.config.to_json_string())}
    entries = {"processor_class": reference.partition(".")[2], "auto_map": {"AutoProcessor": reference}}
    _update(folder / PROCESSOR_FILE, entries | {"topofuse": own})
    write_remote_code(backbone, folder)
    stock.drop_paths(folder)


def save_processor(backbone: Backbone, folder: Path) -> None:
    backbone.processor.save_pretrained(folder)
    template = backbone.chat_template(video=False) or backbone.tokenizer.chat_template
    (folder / "chat_template.jinja").write_text(with_defaults(template, backbone.system), encoding="utf-8")
    mark_processor(backbone, folder)


def copy_encoder(weights: Weights, folder: Path) -> None:
    """An exported model's own copy is hard-linked where possible, since each checkpoint of a trainer needs it again."""
    target = folder / GEOMETRY
    if target.resolve() == weights.folder.resolve():
        return
    files.remove(target)
    target.mkdir()
    is_own_copy = (weights.folder.parent / checkpoint.TRAINING_FILE).exists()
    settings = [*weights.folder.glob("*config.json"), *weights.folder.glob("model*.index.json")]
    for path in [*weights.tensor_files(), *settings]:
        if is_own_copy and path.stat().st_mode & 0o777 == files.usual_mode(target):
            with suppress(OSError):
                os.link(path.resolve(), target / path.name)
        if not (target / path.name).exists():
            shutil.copyfile(path, target / path.name)
    stock.drop_paths(target)


def write_code(sources: dict[str, bytes], folder: Path) -> None:
    for name, source in sources.items():
        (folder / CODE).mkdir(exist_ok=True)
        (folder / CODE / name).write_bytes(source)


# --- export ---


def _own_sources(spec: ModelSpec) -> dict[str, bytes]:
    """The files that define the operator and the encoder, where those are not the shipped ones, by name."""
    assert spec.fusion
    classes: list[type] = []
    if not spec.fusion.is_shipped:
        classes.append(spec.fusion.cls)
    if type(spec.geometry) not in BUILT_IN:
        classes.append(type(spec.geometry))

    sources: dict[str, bytes] = {}
    for cls in classes:
        path = getattr(sys.modules.get(cls.__module__), "__file__", None)
        if not path:
            raise UserError(f"{cls.__name__} is in no file to copy; put it into one, and give that as code")
        source = Path(path).read_bytes()
        if sources.setdefault(Path(path).name, source) != source:
            raise UserError(f"the operator's file and the encoder's are both called {Path(path).name}; rename one")
    return sources


def _save_encoder(model: Vlm, folder: Path) -> Json:
    """Returns the reference to its weights."""
    assert model.geometry
    weights = model.geometry.weights
    if released.settings(weights):  # VGGT lies among the tensors of a whole VLM
        stored = read_indexed(vggt.aggregator_tensors(weights.tensor_files()))
        (folder / GEOMETRY).mkdir()
        save_file({f"aggregator.{name}": tensor for name, tensor in stored}, folder / GEOMETRY / "model.safetensors")
    elif weights.hub_id:
        return weights.reference()
    else:
        copy_encoder(weights, folder)
    return {"paths": [GEOMETRY], "name": weights.name, "digest": Weights(folder / GEOMETRY).digest}


def _save_fused(model: Vlm, sources: dict[str, bytes], folder: Path) -> None:
    assert model.fusion
    backbone = model.backbone
    card = model_card.of_exported(model, list(sources))  # while the model still knows of its adapters
    model.adapters.merge_faithfully()

    # The tensors keep the names that they have in memory, as transformers renames none for a class that is not its own.
    operator = {stock.FUSION + name: tensor.clone() for name, tensor in model.fusion.state_dict().items()}
    stock.save_weights(model.stock, folder, state_dict=model.stock.state_dict() | operator, save_original_format=False)
    stock.save_generation(backbone, model.stock, folder)

    # With a `model_type` of its own, the Auto classes cannot open it as a stock model that sees no geometry.
    family = backbone.config.model_type
    auto_map = _auto_map(family)
    architecture = auto_map["AutoModelForImageTextToText"].partition(".")[2]
    entries = {"model_type": FUSED_TYPE + family, "architectures": [architecture], "auto_map": auto_map}
    _update(folder / "config.json", entries)
    save_processor(backbone, folder)
    write_code(sources, folder)

    record = checkpoint.training_record(model)
    record["versions"] = files.versions()
    record["geometry_control"] = model.spec.geometry_control
    record["fusion"] = checkpoint.fusion_record(model, _save_encoder(model, folder))
    record["code"] = list(sources)
    files.write_json(folder / checkpoint.TRAINING_FILE, record)
    files.write_text(folder / checkpoint.CARD, card)


def _trained_dtype(spec: ModelSpec) -> str:
    """A run's own dtype, and that of the weights where they are all of the model."""
    config = spec.weights.config()
    dtype = config.get("dtype") or config.get("torch_dtype")
    if spec.adapters or spec.fusion_file:
        dtype = spec.flags.get("dtype")
    return dtype if dtype in DTYPES else "float32"


def export(
    model: str | os.PathLike,
    folder: str | os.PathLike,
    code: str | os.PathLike | Sequence[str | os.PathLike] | None = None,
    *,
    dtype: Any = "auto",
) -> None:
    """Write anything that --model takes as a transformers model, with its adapters folded in, into a new folder.

    `code` is the Python file that has its operator or encoder, if they are your own. `auto` keeps the model's dtype.
    """
    target = Path(folder).expanduser()
    if target.exists():
        raise UserError(f"{target} exists; give a new folder")
    paths = [code] if isinstance(code, str | os.PathLike) else code or []
    spec = checkpoint.find(os.path.expanduser(model), code=[Path(path).expanduser() for path in paths])
    if spec.backbone.needs_depth:
        raise UserError(checkpoint.NEEDS_DEPTH)
    sources = _own_sources(spec) if spec.fusion else {}

    loaded = checkpoint.load(spec, CPU, _trained_dtype(spec) if dtype == "auto" else pick_dtype(dtype, CPU))
    if not spec.fusion:
        checkpoint.save_merged(loaded, target, model_card.of_merged(loaded, spec.backbone.stock_differences()))
        return
    with files.atomic(target) as scratch:
        _save_fused(loaded, sources, scratch)
