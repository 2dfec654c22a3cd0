"""Read a peft adapter's folder, whichever trainer wrote it, as a plain LoRA on the modules of today's stock model."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor

from topofuse.common import json_files
from topofuse.common.errors import UserError
from topofuse.common.tensors import read_tensors

ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."  # of every tensor in that file
UNREAD_SETTINGS = ("trainable_token_indices", "target_parameters", "layer_replication", "alora_invocation_tokens")
TENSOR_OF_MODULE = re.compile(r"\.(?:lora_.*|base_layer\..*|[^.]+)$")


@dataclass
class StoredAdapter:
    config: Any  # it lists each adapted module by its full name
    lora: dict[str, Tensor]  # as peft names them
    whole: dict[str, Tensor]  # stock parameters that the trainer saved whole, by their names
    whole_modules: list[str]  # those that its settings say are among them


def _in_transformers_4(name: str) -> str:
    """What a Qwen's module was called then."""
    return re.sub(r"^model\.visual\b", "visual", name.replace("model.language_model.", "model."))


def _todays_names(keys: Collection[str], modules: Collection[str]) -> dict[str, str]:
    """From the name that the adapter's trainer knew each module by, to its name now."""
    in_file = {TENSOR_OF_MODULE.sub("", key) for key in keys}
    older = {_in_transformers_4(name): name for name in modules}
    if len(in_file & older.keys()) > len(in_file & set(modules)):
        return older
    return {name: name for name in modules}


def _by_full_name(patterns: dict[str, Any], targets: dict[str, str]) -> dict[str, Any]:
    """A rank or an alpha for each module that some pattern gives its own."""
    found = {}
    for stored_name, name in targets.items():
        pattern = get_pattern_key(list(patterns), stored_name)
        if pattern in patterns:
            found[name] = patterns[pattern]
    return found


def read(folder: Path, modules: Collection[str]) -> StoredAdapter:
    """`modules` are the names of the stock model's."""
    settings = json_files.read_json(folder / ADAPTER_CONFIG)
    for name in UNREAD_SETTINGS:
        if settings.get(name):
            raise UserError(f"the adapter in {folder} uses {name}, which is not read; merge it with peft first")
    config = peft.LoraConfig.from_peft_type(**settings)
    tensors = {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in read_tensors(folder / ADAPTER_FILE).items()}
    todays = _todays_names(tensors, modules)

    # The settings say which modules must be there. They are patterns of the trainer's names.
    whole_modules = []
    targets = {}
    for stored_name, name in todays.items():
        if any(f".{listed}." in f".{stored_name}." for listed in config.modules_to_save or []):
            whole_modules.append(name)
        elif check_target_module_exists(config, stored_name):
            targets[stored_name] = name
    if not targets:
        raise UserError(f"the adapter in {folder} does not fit its base model: its target_modules match nothing")
    config.target_modules = set(targets.values())
    config.rank_pattern = _by_full_name(config.rank_pattern, targets)
    config.alpha_pattern = _by_full_name(config.alpha_pattern, targets)
    for name in ("modules_to_save", "exclude_modules", "layers_to_transform", "layers_pattern", "task_type"):
        setattr(config, name, None)
    config.bias = "none"
    config.lora_dropout = 0.0

    adapter = StoredAdapter(config, {}, {}, whole_modules)
    for key, tensor in tensors.items():
        module = TENSOR_OF_MODULE.sub("", key)
        key = todays.get(module, module) + key.removeprefix(module)
        if ".lora_" in key and module not in todays:  # it will be refused, by the name that it has in the file
            adapter.lora[key] = tensor
        elif ".lora_" in key:
            adapter.lora[PEFT_PREFIX + key] = tensor
        else:
            adapter.whole[key.replace(".base_layer.", ".")] = tensor
    return adapter
