"""LoRA adapters on a stock model, through peft.

Adapters stack, and only the newest trains. An older one is not folded into the weights, because bf16 would round much
of it away.
"""

import copy
import re
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from topofuse.common import json_files
from topofuse.common.errors import UserError
from topofuse.common.tensors import check_tensors, read_tensors
from topofuse.model.stock import todays_name

ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."  # of every tensor in that file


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

    def _under_our_names(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """An adapter that was trained under transformers 4 has that release's names for a Qwen's modules."""
        tensors = {}
        for key, tensor in stored.items():
            name = key.removeprefix(PEFT_PREFIX)
            module = re.split(r"\.(?:lora_|base_layer\.|weight$|bias$)", name)[0]
            tensors[PEFT_PREFIX + (name if module in self.module_names else todays_name(name))] = tensor
        return tensors

    def _replace_whole(self, where: Path, config: Any, tensors: dict[str, Tensor]) -> dict[str, nn.Parameter]:
        """Other trainers may save some weights whole. They are taken out of `tensors`, and put into the model."""
        whole = {}
        for key in [key for key in tensors if ".lora_" not in key]:
            whole[key.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")] = tensors.pop(key)
        listed = [f".{module}." for module in config.modules_to_save or []]
        expected = {}
        for name, parameter in self.stock.named_parameters(remove_duplicate=False):
            if name in whole or any(module in f".{name}" for module in listed):
                expected[name] = parameter
        check_tensors(where, whole, expected)

        replaced = {}
        for name, tensor in whole.items():
            values = tensor.to(expected[name])
            if not torch.equal(values, expected[name]):
                module, _, attribute = name.rpartition(".")
                replaced[name] = nn.Parameter(values, requires_grad=False)  # a new one, as the old may be tied
                setattr(self.stock.get_submodule(module), attribute, replaced[name])
        if self.stock.lm_head.weight is not self.stock.get_input_embeddings().weight:
            self.stock.config.tie_word_embeddings = False
        return replaced

    def load(self, folder: Path) -> dict[str, nn.Parameter]:
        """An adapter of an earlier run, or of another trainer. Returns the stock parameters that it has replaced."""
        json_files.read_json(folder / ADAPTER_CONFIG)  # or peft would look for a missing one on the hub
        config = peft.LoraConfig.from_pretrained(str(folder))
        tensors = self._under_our_names(read_tensors(folder / ADAPTER_FILE))
        replaced = self._replace_whole(folder / ADAPTER_FILE, config, tensors)

        config.modules_to_save = None
        config.bias = "none"
        config.task_type = None
        config.lora_dropout = 0.0
        try:
            self._attach(config)
        except ValueError as error:
            raise UserError(f"the adapter in {folder} does not fit its base model: {error}") from error
        check_tensors(folder / ADAPTER_FILE, tensors, self._newest_tensors())  # peft would only warn
        peft.set_peft_model_state_dict(self.peft_model, tensors, self._newest)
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
        self.peft_model = None
        self.loaded = []
        self.has_new = False
