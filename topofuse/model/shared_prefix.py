"""Several questions that continue one prefix, without a copy of its keys and values for each.

Inside an attention layer the rows of the batch are laid end to end behind the one prefix, and a mask keeps them apart.
Every other part of the model sees an ordinary batch. A recurrent layer's state is small, so each row gets its own,
and hooks let the padding of a short question pass through it without a trace.

Axes: B questions, T new tokens of each, D the decoder's width.
"""

import copy
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from topofuse.model.vlm import Vlm

PADDING = -1  # the owner of a token that no question attends to


def _end_to_end(tensor: Tensor) -> Tensor:
    """(..., B, T, C) -> (..., 1, B*T, C)"""
    return tensor.flatten(-3, -2).unsqueeze(-3)


def _inert_at_padding(real: Tensor, _: nn.Module, inputs: object, gate: Tensor) -> Tensor:
    """With both its gates at minus infinity, a token neither decays the recurrent state nor writes to it."""
    return gate.masked_fill(~real[..., None], -torch.inf)


def _prefix_at_padding(real: Tensor, tail: Tensor, _: nn.Module, inputs: object, projected: Tensor) -> Tensor:
    """A short convolution looks back from a question's first tokens. It must find the prefix's `tail` (K, C) there."""
    before_question = (~real).flip(1).cumsum(1).flip(1)  # (B, T): 1 at the last token of padding, 2 ahead of it
    from_tail = tail[-before_question.clamp(1, len(tail))]
    return torch.where(real[..., None], projected, from_tail.to(projected.dtype))


def least_padding(model: Vlm) -> int:
    """Where questions differ in length, each needs this much padding: as far as that convolution looks back."""
    return model.decoder.config.linear_conv_kernel_dim - 1 if model.backbone.recurrent else 0


class Branches:
    """`prefix` is a cache of `length` tokens in one row. Its earlier branches end when new ones are made."""

    def __init__(self, model: Vlm, prefix: Any, length: int, count: int) -> None:
        self.model = model
        self.length = length
        self.owners = torch.empty(0, dtype=torch.long, device=model.device)  # the row of each token after the prefix
        self.attentions = []
        self.recurrent = []  # each such layer, with the last inputs (K, C) of its convolution
        self.cache = copy.copy(prefix)
        self.cache.layers = list(prefix.layers)
        for index, layer in enumerate(model.decoder.layers):
            cached = prefix.layers[index]
            if hasattr(layer, "self_attn"):
                self.attentions.append(layer.self_attn)
                cached.keys = cached.keys[..., :length, :]
                cached.values = cached.values[..., :length, :]
            else:
                self.recurrent.append((layer.linear_attn, cached.conv_states[0][0].T))
                self.cache.layers[index] = copy.deepcopy(cached)  # its state changes in place
                self.cache.layers[index].reorder_cache(self.owners.new_zeros(count))

    def _extend(self, real: Tensor) -> Tensor:
        """Record the owners of new tokens, bool (B, T), and return what each may attend to: (1, 1, B*T, all keys)."""
        rows = torch.arange(len(real), device=real.device)[:, None].expand(real.shape).flatten()
        earlier = len(self.owners)
        self.owners = torch.cat([self.owners, rows.where(real.flatten(), PADDING)])
        own_row = (self.owners == rows[:, None]).tril(earlier)
        return F.pad(own_row, (self.length, 0), value=True)[None, None]

    def advance(self, embeddings: Tensor, positions: Tensor, real: Tensor | None = None) -> Tensor:
        """The decoder's final states (B, T, D) for new tokens of each row. `real` is False at padding on the left."""
        padded_layers = [] if real is None else self.recurrent
        if real is None:
            real = embeddings.new_ones(embeddings.shape[:2], dtype=torch.bool)
        mask = self._extend(real)

        def before(_: nn.Module, inputs: tuple, options: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            return inputs, options | {
                "hidden_states": _end_to_end(options["hidden_states"]),
                "position_embeddings": tuple(map(_end_to_end, options["position_embeddings"])),
                "attention_mask": mask,
            }

        def after(_: nn.Module, inputs: tuple, outputs: tuple) -> tuple:
            return outputs[0].view(embeddings.shape), *outputs[1:]

        with ExitStack() as hooks:
            for attention in self.attentions:
                hooks.enter_context(attention.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(attention.register_forward_hook(after))
            for layer, tail in padded_layers:
                hooks.enter_context(layer.in_proj_qkv.register_forward_hook(partial(_prefix_at_padding, real, tail)))
                hooks.enter_context(layer.in_proj_a.register_forward_hook(partial(_inert_at_padding, real)))
                hooks.enter_context(layer.in_proj_b.register_forward_hook(partial(_inert_at_padding, real)))
            return self.model.decode(embeddings, positions, self.cache, None)
