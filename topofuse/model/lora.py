"""LoRA adapters on a stock model, through peft.

Adapters stack, and only the newest trains. An older one is not folded into the weights, because bf16 would round much
of it away.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import save_file
from torch import Tensor, nn

from topofuse.common import json_files
from topofuse.common.errors import UserError
from topofuse.common.weights import check_tensors, read_tensors

# --- An adapter's folder, whichever trainer wrote it, as a plain LoRA on the modules of today's stock model ---


ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."  # of every tensor in that file
UNREAD_SETTINGS = ("trainable_token_indices", "target_parameters", "layer_replication", "alora_invocation_tokens")
# These starts take a part out of the base model that depends on chance or on data, and that is not saved.
UNREPEATABLE_STARTS = ("pissa_niter", "corda", "loftq", "lora_ga", "astra")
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


def check_settings(settings: json_files.Json, folder: object) -> None:
    for name in UNREAD_SETTINGS:
        if settings.get(name):
            raise UserError(f"the adapter in {folder} uses {name}, which is not read; merge it with peft first")
    start = str(settings.get("init_lora_weights"))
    if start.startswith(UNREPEATABLE_STARTS):
        raise UserError(
            f"the adapter in {folder} began as {start}, which changed its base model in a way that cannot be rebuilt; "
            "save it merged, or as a plain LoRA with peft's path_initial_model_for_weight_conversion"
        )


def read(folder: Path, modules: Collection[str]) -> StoredAdapter:
    """`modules` are the names of the stock model's."""
    settings = json_files.read_json(folder / ADAPTER_CONFIG)
    check_settings(settings, folder)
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


# --- The adapters of a model ---


MOST_ROUNDING = 0.05  # the fraction of an adapter's update, by norm, that saving it merged may change


class Adapters:
    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.module_names = {name for name, _ in stock.named_modules()}
        self.peft_model: Any = None  # it changes `stock` in place
        self.loaded: list[Path] = []  # the folders of earlier runs' adapters, oldest first
        self.has_new = False  # whether this run has added one

    @property
    def _newest(self) -> str:
        return list(self.peft_model.peft_config)[-1]

    def _newest_tensors(self) -> dict[str, Tensor]:
        return peft.get_peft_model_state_dict(self.peft_model, None, self._newest, save_embedding_layers=False)

    def _attach(self, config: Any) -> None:
        name = f"stage{len(self.peft_model.peft_config) if self.peft_model else 0}"
        config.base_model_name_or_path = None
        before = [(parameter, parameter.requires_grad) for parameter in self.stock.parameters()]
        if self.peft_model is None:
            self.peft_model = peft.get_peft_model(self.stock, config, name, autocast_adapter_dtype=False)
        else:
            self.peft_model.add_adapter(name, config, autocast_adapter_dtype=False)
        self.peft_model.base_model.set_adapter(list(self.peft_model.peft_config))
        for parameter, trained in before:  # peft has frozen the model, and unfrozen every adapter
            parameter.requires_grad_(trained)

    def add(self, targets: list[str], rank: int, alpha: float, dropout: float) -> None:
        """A new adapter, which trains, on the modules with these names."""
        if self.has_new:
            raise UserError("a run saves one new adapter, so add_lora can be called only once; give it all the layers")
        absent = set(targets) - self.module_names
        if absent:  # peft would skip them in silence
            raise UserError(f"LoRA targets that match nothing in this model: {', '.join(sorted(absent))}")
        self._attach(peft.LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=targets))
        self.has_new = True

    def _replace_whole(self, where: Path, adapter: StoredAdapter) -> dict[str, nn.Parameter]:
        """Put the weights that another trainer saved whole into the model. Returns the new parameters."""
        expected = {}
        for name, parameter in self.stock.named_parameters(remove_duplicate=False):
            if name in adapter.whole or name.rpartition(".")[0] in adapter.whole_modules:
                expected[name] = parameter
        check_tensors(where, adapter.whole, expected)
        changed = {}
        for name, tensor in adapter.whole.items():
            if not torch.equal(tensor.to(expected[name]), expected[name]):
                changed[name] = tensor.to(expected[name])

        # The head may share its weight with the embeddings. Once either is changed or adapted, it needs its own.
        touched = {name.rpartition(".")[0] for name in changed} | adapter.config.target_modules
        ends = (self.stock.lm_head, self.stock.get_input_embeddings())
        if ends[0].weight is ends[1].weight and any(self.stock.get_submodule(name) in ends for name in touched):
            changed.setdefault("lm_head.weight", self.stock.lm_head.weight.clone())
            self.stock.config.tie_word_embeddings = False

        replaced = {}
        for name, values in changed.items():
            module, _, attribute = name.rpartition(".")
            replaced[name] = nn.Parameter(values, requires_grad=False)
            setattr(self.stock.get_submodule(module), attribute, replaced[name])
        return replaced

    def load(self, folder: Path) -> dict[str, nn.Parameter]:
        """An adapter of an earlier run, or of another trainer. Returns the stock parameters that it has replaced."""
        adapter = read(folder, self.module_names)
        replaced = self._replace_whole(folder / ADAPTER_FILE, adapter)
        self._attach(adapter.config)
        check_tensors(folder / ADAPTER_FILE, adapter.lora, self._newest_tensors())  # peft would only warn
        peft.set_peft_model_state_dict(self.peft_model, adapter.lora, self._newest)
        self.loaded.append(folder)
        return replaced

    def save_new(self, folder: Path, base_model: str) -> None:
        """Write this run's adapter so that plain peft opens it too."""
        config = copy.copy(self.peft_model.peft_config[self._newest])
        config.target_modules = sorted(config.target_modules)  # a set, whose order differs between processes
        config.base_model_name_or_path = base_model
        mapping = {"base_model_class": type(self.stock).__name__, "parent_library": type(self.stock).__module__}
        config.save_pretrained(str(folder), auto_mapping_dict=mapping)
        save_file({key: tensor.clone() for key, tensor in self._newest_tensors().items()}, folder / ADAPTER_FILE)

    def merge(self) -> None:
        """Fold every adapter into the stock weights."""
        if self.peft_model is not None:
            self.peft_model.merge_and_unload()
        self._forget()

    @torch.no_grad()
    def merge_faithfully(self) -> None:
        """`merge`, but the model becomes float32 if its own dtype would round away too much of any adapter."""
        if self.peft_model is None:
            return
        dtype = self.stock.dtype
        layers: list[Any] = [module for module in self.stock.modules() if isinstance(module, LoraLayer)]

        # Squared norms, for each adapter: an earlier, larger update must not hide the loss of a small one.
        updates: dict[str, float] = defaultdict(float)
        roundings: dict[str, float] = defaultdict(float)
        for layer in layers:
            weight = layer.float().get_base_layer().weight
            for name in layer.r:
                before = weight.clone()
                layer.merge(adapter_names=[name])
                layer.merged_adapters.clear()  # or peft warns of merging a second one
                updates[name] += float((weight - before).square().sum())
            rounding = float((weight.to(dtype) - weight).square().sum())
            for name in layer.r:
                roundings[name] += rounding

        if any(update and roundings[name] > MOST_ROUNDING**2 * update for name, update in updates.items()):
            self.stock.float()
        else:
            for layer in layers:
                layer.to(dtype)
        self.peft_model.unload()
        self._forget()

    def _forget(self) -> None:
        self.peft_model = None
        self.loaded = []
        self.has_new = False
