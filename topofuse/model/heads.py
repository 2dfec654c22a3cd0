"""Heads: whatever a copy of a trainer attaches to the model, such as `model.head = nn.Linear(...)`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from topofuse.common.errors import UserError

HEADS_FILE = "heads.safetensors"


def tensors_of(model: Any) -> dict[str, Tensor]:
    """The parameters and buffers of a Vlm's heads, by their names in its state dict."""
    pretrained = {id(parameter) for parameter in model.pretrained.values()}
    found = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        owner = name.partition(".")[0]
        if owner in ("decoder", "fusion") or id(tensor) in pretrained:  # the decoder is a part of `stock` too
            continue
        if owner == "stock" and (".lora_" in name or not isinstance(tensor, torch.nn.Parameter)):
            continue
        found[name] = tensor
    return found


@torch.no_grad()
def restore(model: Any, stored: Mapping[str, Tensor]) -> None:
    """Give each head the stored values of its name, if there are any."""
    for name, tensor in tensors_of(model).items():
        if name not in stored:
            continue
        if stored[name].shape != tensor.shape:
            raise UserError(
                f"the head's {name} is {tuple(tensor.shape)}, and the stored one is {tuple(stored[name].shape)}; "
                "give the new head another name"
            )
        tensor.copy_(stored[name])
