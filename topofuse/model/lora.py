"""LoRA adapters on a stock model, through peft.

Adapters stack, and only the newest trains. An older one is not folded into the weights, because bf16 would round much
of it away.
"""

import copy
from pathlib import Path
from typing import Any

import peft
from safetensors.torch import save_file
from torch import Tensor

from topofuse.common import json_files
from topofuse.common.errors import UserError
from topofuse.common.tensors import check_tensors, read_tensors

ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"


class Adapters:
    def __init__(self, stock: Any) -> None:
        self.stock = stock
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
        absent = set(targets) - dict(self.stock.named_modules()).keys()
        if absent:  # peft would skip them in silence
            raise UserError(f"LoRA targets that match nothing in this model: {', '.join(sorted(absent))}")
        self._attach(peft.LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=targets))
        self.has_new = True

    def load(self, folder: Path) -> None:
        """An earlier run's adapter."""
        json_files.read_json(folder / ADAPTER_CONFIG)  # or peft would look for a missing one on the hub
        config = peft.LoraConfig.from_pretrained(str(folder))
        config.lora_dropout = 0.0
        tensors = read_tensors(folder / ADAPTER_FILE)
        self._attach(config)
        check_tensors(folder / ADAPTER_FILE, tensors, self._newest_tensors())  # peft would only warn
        peft.set_peft_model_state_dict(self.peft_model, tensors, self._newest)
        self.loaded.append(folder)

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
