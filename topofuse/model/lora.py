"""LoRA adapters on a stock model, through peft.

Adapters stack, and only the newest trains. An older one is not folded into the weights, because bf16 would round much
of it away.
"""

import copy
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from topofuse.common.errors import UserError
from topofuse.common.tensors import check_tensors
from topofuse.model import adapter_files
from topofuse.model.adapter_files import ADAPTER_FILE, StoredAdapter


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
        adapter = adapter_files.read(folder, self.module_names)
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
        self.peft_model = None
        self.loaded = []
        self.has_new = False
