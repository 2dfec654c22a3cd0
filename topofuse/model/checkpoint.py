"""Opening and saving a model.

A folder that a trainer saved has a topofuse.json, which says where its stock weights, adapters and fusion are. `find`
reads that without touching a tensor, so mistakes are refused early. `load` then builds the model, and `save` is its
mirror image.
"""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from topofuse.backbones import linear_attention, open_backbone, window_attention
from topofuse.backbones.settings import is_exported
from topofuse.benchmarks.base import MODELS_OWN, Benchmark
from topofuse.cache.store import TensorCache
from topofuse.common import amd, files, json_files, migrations, ranks
from topofuse.common.code import file_name, subclasses
from topofuse.common.devices import describe
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.common.weights import Weights, check_tensors, read_tensors
from topofuse.geometry import BUILT_IN, Encoder, open_encoder
from topofuse.media.resize import STOCK
from topofuse.model import adapter_folder, lora, released, stock
from topofuse.model.lora import ADAPTER_CONFIG, ADAPTER_FILE
from topofuse.model.same_code import Operator, check_encoder, encoder_trial
from topofuse.model.spec import EVALUATION, NO_CHOICE, ModelSpec, Preprocessing, decide
from topofuse.model.vlm import Vlm

MANIFEST = "topofuse.json"
FUSION_FILE = "fusion.safetensors"
HEADS_FILE = "heads.safetensors"
TRAINING_FILE = "topofuse_training.json"  # beside a merged checkpoint: how it was trained
CARD = "README.md"
NEEDS_DEPTH = "a model that is fused with true depth cannot be merged, since transformers gives it only pixels"
PART = "tuned"  # the subfolder for a run's own decoder or adapter, where that is not the whole model


# --- Finding the parts ---


def checkpoints_of(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    return sorted((run / "checkpoints").glob("step-" + "[0-9]" * 7))


def _final_folder(run: Path, name: str | Path) -> Path:
    files.read_stored(run / files.RUN_MANIFEST)
    if (run / "final").is_dir():
        return run / "final"
    advice = "run its command again"
    if saved := checkpoints_of(run):
        advice += f", or give {saved[-1]}"
    raise UserError(f"--model {name} is a run that has not finished; {advice}")


def _find_pretrained(
    weights: Weights, asked: Preprocessing, default: Preprocessing, code: Sequence[Path], backbone_only: bool
) -> ModelSpec:
    """A stock model, a merged one, or a checkpoint in the layout of SpatialStack's own code."""
    if is_exported(weights):
        return find_exported(weights, asked, default, code)
    fused = released.settings(weights)
    spec = ModelSpec(open_backbone(weights), weights)
    if fused and not default.resize:  # its authors scored it at another resolution than they trained it at
        default = replace(default, resize=EVALUATION)
    saved = NO_CHOICE
    if (weights.folder / TRAINING_FILE).exists():
        training = files.read_stored(weights.folder / TRAINING_FILE)
        saved = Preprocessing(training["resize"], training["clips_as"])
        spec.flags = training["flags"]
        spec.writes_map = training["writes_map"]
        spec.trained_on = training["trained_on"]
    decide(spec, asked, saved, default, bool(fused))
    if fused:
        spec.geometry, operator = released.find_fusion(
            weights, fused, sizes_only=backbone_only and not weights.is_fetched
        )
        spec.fusion = Operator.find(operator, code, weights)
    return spec


def _find_adapter(
    adapter: Weights, asked: Preprocessing, default: Preprocessing, code: Sequence[Path], backbone_only: bool
) -> ModelSpec:
    """A peft adapter from another trainer, on the whole model beside it, or else on the one that its settings name."""
    settings = json_files.read_json(adapter.folder / ADAPTER_CONFIG)
    if settings.get("peft_type") != "LORA":
        raise UserError(f"--model {adapter} is a {settings.get('peft_type')} adapter, and only LoRA is read; merge it")
    if not (adapter.complete / ADAPTER_FILE).is_file():
        raise UserError(f"--model {adapter} holds no {ADAPTER_FILE}; other weight formats are not read")
    adapter_folder.check_side_files(adapter)
    if adapter_folder.has_whole_model(adapter):
        base = adapter
    else:
        base = Weights.named_by(adapter, settings.get("base_model_name_or_path") or "", settings.get("revision"))
    spec = _find_pretrained(base, asked, default, code, backbone_only)
    if base is adapter and adapter_folder.is_merged(adapter, settings):
        return spec

    lora.check_settings(settings, adapter)
    adapter_folder.check_vocabulary(adapter, spec.backbone)
    adapter_folder.apply_pixel_limits(adapter, spec.backbone)
    spec.adapters = [adapter.complete]
    if not backbone_only:
        spec.tuned_from = base.digest
    return spec


def _find_encoder(record: Json, folder: Path, code: Sequence[Path]) -> Encoder:
    """The folder only names a user's own class. --code or the program has to supply it: no code runs from a folder."""
    if record["class"] is None:
        return open_encoder(Weights.follow(record["weights"], folder), built_in_only=True)
    for cls in subclasses(Encoder, code):
        if cls.__name__ == record["class"] and cls not in BUILT_IN:
            return cls(Weights.follow(record["weights"], folder))
    problem = f"{folder} was trained with the geometry encoder {record['class']}"
    raise UserError(f"{problem}; give --code with {record['file'] or 'the file that defines it'}")


def _find_fusion(spec: ModelSpec, fusion: Json, folder: Path, code: Sequence[Path]) -> None:
    """Give the spec the operator and the encoder that `fusion_record` has described."""
    spec.fusion = Operator.find(fusion["operator"], code, folder)
    spec.geometry = _find_encoder(fusion["encoder"], folder, code)
    spec.encoder_trial = fusion["encoder"]["trial"]
    spec.backbone.needs_depth = spec.geometry.needs_depth


def find_exported(weights: Weights, asked: Preprocessing, default: Preprocessing, code: Sequence[Path]) -> ModelSpec:
    """A fused model that `topofuse.hf` wrote."""
    path = weights.folder / TRAINING_FILE
    if not path.is_file():
        raise UserError(f"{weights} is a fused model, and has lost its {TRAINING_FILE}, which says how it is fused")
    stored = files.read_stored(path)
    try:
        spec = ModelSpec(
            backbone=open_backbone(weights),
            weights=weights,
            flags=stored["flags"],
            writes_map=stored["writes_map"],
            trained_on=stored["trained_on"],
        )
        saved = Preprocessing(stored["resize"], stored["clips_as"], stored["geometry_control"])
        decide(spec, asked, saved, default, fused=True)
        _find_fusion(spec, stored["fusion"], weights.complete, code)
    except KeyError as error:
        raise UserError(f"{path} has no entry {error}") from error
    return spec


def _find_tuned(folder: Path, asked: Preprocessing, default: Preprocessing, code: Sequence[Path]) -> ModelSpec:
    """A folder that `save` wrote."""
    stored = files.read_stored(folder / MANIFEST)
    try:
        weights = Weights.follow(stored["weights"], folder)
        spec = ModelSpec(
            backbone=open_backbone(weights),
            weights=weights,
            tuned_from=stored["origin"],
            tuned_weights=stored["tuned_weights"],
            adapters=[folder / path for path in stored["adapters"]],
            heads_file=folder / HEADS_FILE if stored["heads"] else None,
            flags=stored["flags"],
            writes_map=stored["writes_map"],
            trained_on=stored["trained_on"],
        )
        fusion = stored["fusion"]
        saved = Preprocessing(stored["resize"], stored["clips_as"], stored["geometry_control"])
        decide(spec, asked, saved, default, bool(fusion))
        if fusion:
            _find_fusion(spec, fusion, folder, code)
            spec.fusion_file = folder / FUSION_FILE
    except KeyError as error:
        raise UserError(f"{folder / MANIFEST} has no entry {error}") from error
    return spec


def find(
    name: str | Path,
    asked: Preprocessing = NO_CHOICE,
    default: Preprocessing = NO_CHOICE,
    code: Sequence[Path] = (),
    backbone_only: bool = False,
) -> ModelSpec:
    """What a hub id, a model folder, a peft adapter, a run or one of its checkpoints is made of.

    With `backbone_only` it needs no tensor file of a pretrained model, and is good only for a dry run.
    """
    found = Weights.find(name)
    is_run = (found.folder / files.RUN_MANIFEST).exists()
    folder = _final_folder(found.folder, name) if is_run else found.folder
    if (folder / MANIFEST).exists():
        spec = _find_tuned(found.complete / folder.relative_to(found.folder), asked, default, code)
    elif is_run or any((folder / name).exists() for name in (FUSION_FILE, HEADS_FILE, "inherited")):
        raise UserError(f"--model {folder} has tuned weights but no {MANIFEST} to say what they belong to")
    elif (folder / ADAPTER_CONFIG).exists():
        spec = _find_adapter(found, asked, default, code, backbone_only)
    else:
        spec = _find_pretrained(found, asked, default, code, backbone_only)
    if (spec.weights.folder / ADAPTER_CONFIG).exists():
        spec.weights = adapter_folder.BesideAdapter(spec.weights.folder, spec.weights.hub_id)
    return spec


def find_model(args: Any, default: Preprocessing = NO_CHOICE, backbone_only: bool = False) -> ModelSpec:
    """`find` for a script's flags. Those that were left open get their values, so that --out records what was used."""
    asked = Preprocessing(args.resize, args.clips_as, args.geometry_control)
    if migrations.left_resize_open(getattr(args, "out", None)):
        default = replace(default, training_rule=migrations.FIRST_TRAINING_RESIZE)
    spec = find(args.model, asked, default, args.code, backbone_only)
    # train_fusion.py has yet to add its encoder, and a dry run makes samples ahead of that.
    spec.backbone.has_encoder |= getattr(args, "geometry", "none") != "none"
    spec.name = files.last_name(Path(args.model)) if Path(args.model).is_dir() else args.model
    args.resize = spec.backbone.resize.rule
    args.clips_as = spec.backbone.clips_as
    args.geometry_control = spec.geometry_control
    if hasattr(args, "dtype"):
        args.dtype = settle_dtype(spec, args.dtype)
    return spec


def find_for(benchmark: Benchmark, args: Any, is_public: bool = False) -> ModelSpec:
    """`find_model`, with the benchmark's system turn, and its preprocessing where the flags leave that open.

    `is_public` says that the questions are a public benchmark's, even if the protocol is not.
    """
    protocol = Preprocessing(benchmark.resize, benchmark.clips_as, max_pixels=benchmark.max_pixels, is_protocol=True)
    is_open = not args.resize and not migrations.left_resize_open(getattr(args, "out", None))
    spec = find_model(args, protocol)

    # A published score is that of the model with its own processor. A tuned model sees what it was tuned on.
    is_public = benchmark.resize == EVALUATION or (is_public and not benchmark.resize)
    is_tuned = spec.tuned_from or spec.fusion or (spec.weights.folder / TRAINING_FILE).exists()
    if is_open and is_public and spec.backbone.tiles and not is_tuned:
        spec.backbone.set_resize(STOCK)
        args.resize = STOCK
    if benchmark.system != MODELS_OWN:
        spec.backbone.system = benchmark.system
    return spec


# --- Loading ---


def load_stock(weights: Weights, device: torch.device, dtype: str) -> Any:
    """The model as its own class in transformers."""
    transformers.logging.disable_progress_bar()
    load_model = released.load_stock if released.settings(weights) else stock.load
    model = load_model(weights, device, getattr(torch, dtype))
    window_attention.batch_windows(model)
    amd.speed_up(model)
    kernel = "plain products" if amd.speed_up_attention(model) else "PyTorch's SDPA"
    attention = [kernel, *linear_attention.choose_path(model, device)]
    if ranks.RANK == 0:
        print(f"running on {describe(device)} in {dtype}; attention: {', and '.join(attention)}", file=sys.stderr)
    return model


def load_tuned_parts(model: Vlm) -> None:
    """Add what earlier runs trained, frozen."""
    spec = model.spec
    for folder in spec.adapters:
        model.pretrained |= model.adapters.load(folder)
    if spec.geometry and spec.fusion:
        fusion = model.restore_fusion()
        if spec.fusion_file:
            tensors = read_tensors(spec.fusion_file)
            check_tensors(spec.fusion_file, tensors, fusion.state_dict())
        elif is_exported(spec.weights):
            tensors = stock.fusion_state(spec.weights)
            check_tensors(spec.weights, tensors, fusion.state_dict(), prefix=stock.FUSION)
        else:
            tensors = released.fusion_state(spec.weights, fusion)
        fusion.load_state_dict(tensors)
    if spec.heads_file:
        model.stored_heads = read_tensors(spec.heads_file)
    model.requires_grad_(False).eval()


def _is_merged_in_float32(spec: ModelSpec) -> bool:
    return (spec.weights.folder / TRAINING_FILE).exists() and spec.weights.config().get("dtype") == "float32"


def settle_dtype(spec: ModelSpec, asked: str | torch.dtype) -> str | torch.dtype:
    """For `pick_dtype`. `auto` keeps a merged model's float32, since bf16 may round away what its adapters learnt."""
    return "float32" if asked == "auto" and _is_merged_in_float32(spec) else asked


def warn_of_rounding(spec: ModelSpec, dtype: str, remedy: str) -> None:
    if dtype in ("bfloat16", "float16") and _is_merged_in_float32(spec):
        warn(f"{spec.weights} was merged in float32, and {dtype} may round away what it learnt; give {remedy}")


def load(spec: ModelSpec, device: torch.device, dtype: str, cache: TensorCache | None = None) -> Vlm:
    warn_of_rounding(spec, dtype, "--dtype float32")
    model = Vlm(spec, load_stock(spec.weights, device, dtype), cache)
    load_tuned_parts(model)
    return model


# --- Saving ---


def _save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    # Under ZeRO-2 parameters are views of one buffer, which safetensors refuses to write.
    save_file({name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}, path)


def _inherit(older: Path, target: Path, pattern: str) -> None:
    """Bring files of an earlier run along, as hard links where the file system and their permissions allow."""
    target.mkdir(parents=True)
    for path in older.glob(pattern):
        if not path.is_file() or path.name in (MANIFEST, FUSION_FILE, HEADS_FILE, CARD):
            continue
        if path.stat().st_mode & 0o777 == files.usual_mode(target):
            with suppress(OSError):
                os.link(path.resolve(), target / path.name)
        if not (target / path.name).exists():
            shutil.copyfile(path, target / path.name)
    stock.drop_paths(target)


def opens_without_topofuse(model: Vlm) -> bool:
    """Whether the decoder or the adapter that this run trains is all that sets the model apart from a stock one."""
    if model.fusion or model.adapters.loaded:
        return False
    return model.decoder_trains or not model.spec.tuned_weights


def _own_place(model: Vlm) -> str:
    """Plain transformers and peft open whatever lies at the top of a folder, so a mere part must not lie there."""
    return "." if opens_without_topofuse(model) else PART


def _save_weights(model: Vlm, folder: Path) -> Json:
    """Write the stock weights if some run has tuned them. Returns where they are."""
    if model.decoder_trains:
        stock.save(model.backbone, model.stock, folder / _own_place(model))
        return {"paths": [_own_place(model)]}
    if model.spec.tuned_weights:
        _inherit(model.spec.weights.folder, folder / "inherited/weights", "*")
        return {"paths": ["inherited/weights"]}
    return model.spec.weights.reference()


def _save_adapters(model: Vlm, folder: Path) -> list[str]:
    """Returns their folders, oldest first."""
    paths = []
    for index, older in enumerate(model.adapters.loaded):
        paths.append(f"inherited/adapter-{index}")
        _inherit(older, folder / paths[-1], "adapter_*")
    if model.adapters.has_new:
        paths.append(_own_place(model))
        if opens_without_topofuse(model):
            stock.save_settings(model.backbone, model.stock, folder)
        model.adapters.save_new(folder / paths[-1], base_model=model.spec.weights.public_id)
    return paths


def fusion_record(model: Vlm, encoder_weights: Json) -> Json:
    """What opening needs to know of the operator and of its encoder, whose weights have this reference."""
    assert model.fusion and model.geometry and model.operator
    model.operator.check_unchanged(model.fusion, model.geometry.width, model.backbone.width)
    encoder: Json = {"weights": encoder_weights, "class": None, "file": None, "trial": None}
    cls = type(model.geometry)
    if cls not in BUILT_IN:
        trial = encoder_trial(model.geometry, model.geometry_layers)
        encoder |= {"class": cls.__name__, "file": file_name(cls), "trial": trial}
    return {"encoder": encoder, "operator": model.operator.record}


def _save_fusion(model: Vlm, folder: Path) -> Json | None:
    """Returns its record."""
    if not (model.fusion and model.geometry):
        return None
    record = fusion_record(model, model.geometry.weights.reference())
    _save_tensors(model.fusion.state_dict(), folder / FUSION_FILE)
    return record


def save(model: Vlm, folder: Path, flags: Json) -> None:
    """Write a folder that `find` opens. It holds everything tuned, in this run or in those before it, and no path."""
    folder.mkdir(parents=True)
    manifest = {
        "format": files.FORMAT,
        "versions": files.versions(),
        "weights": _save_weights(model, folder),
        "origin": model.spec.origin,
        "tuned_weights": model.decoder_trains or model.spec.tuned_weights,
        "adapters": _save_adapters(model, folder),
        "fusion": _save_fusion(model, folder),
        "resize": model.backbone.resize.rule,
        "clips_as": model.backbone.clips_as,
        "geometry_control": model.spec.geometry_control if model.fusion else "none",
        "writes_map": model.spec.writes_map,
        "flags": flags,
        "trained_on": model.spec.trained_on,
    }
    head_tensors = {**model.stored_heads, **model.head_tensors()}
    if head_tensors:
        _save_tensors(head_tensors, folder / HEADS_FILE)
    manifest["heads"] = sorted(head_tensors)
    files.write_json(folder / MANIFEST, manifest)
    files.follow_umask(folder)


def training_record(model: Vlm) -> Json:
    """The content of a merged model's TRAINING_FILE."""
    return {
        "format": files.FORMAT,
        "resize": model.backbone.resize.rule,
        "clips_as": model.backbone.clips_as,
        "writes_map": model.spec.writes_map,
        "flags": model.spec.flags,
        "origin": model.spec.origin,
        "trained_on": model.spec.trained_on,
    }


def save_merged(model: Vlm, folder: Path, card: str | None = None) -> None:
    """A stock checkpoint with every adapter folded in, which needs neither topofuse nor peft."""
    backbone = model.backbone
    for difference in backbone.stock_differences():
        warn(f"the stock processor of {folder} differs from training: {difference}. topofuse itself keeps to training")
    model.adapters.merge_faithfully()
    with files.atomic(folder) as scratch:
        stock.save(backbone, model.stock, scratch)
        files.write_json(scratch / TRAINING_FILE, training_record(model))
        if card:
            files.write_text(scratch / CARD, card)


def check_trained_by(model: Vlm, folder: Path) -> None:
    """The script may have been edited since it wrote this folder."""
    stored = files.read_stored(folder / MANIFEST)["fusion"]
    difference = "only one of them fuses" if bool(stored) != bool(model.operator) else None
    if stored and model.operator:
        difference = model.operator.differences(stored["operator"])
    if difference:
        problem = f"{folder} was trained with another operator than the one in this script: {difference}"
        raise UserError(f"{problem}. Undo the change, or give the script another --out")
    if stored and model.geometry:
        check_encoder(model.geometry, model.geometry_layers, stored["encoder"]["trial"], folder)
