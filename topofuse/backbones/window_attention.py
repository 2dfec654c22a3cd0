"""Attention in Qwen2.5-VL's tower, with all the windows of one size in one call.

transformers makes a call for each window, which is some 18,000 for 32 frames, and a GPU would wait for the host.

Axes: P patches, H heads, C the channels of a head, W windows of one size, L the patches of such a window.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as stock


def _windows_by_size(edges: Tensor) -> list[Tensor]:
    """From where each window starts and the last one ends, the patches (W, L) of the windows of each size."""
    starts = edges[:-1].long()
    sizes = edges.diff()
    return [starts[sizes == size, None] + torch.arange(size) for size in sizes.unique().tolist()]


class _Windows:
    """All the blocks of a pass get the same edges. They are read once, since that makes the host wait."""

    def __init__(self) -> None:
        self.known: list[tuple[Tensor, list[Tensor]]] = []

    def __call__(self, edges: Tensor) -> list[Tensor]:
        for known_edges, groups in self.known:
            if known_edges is edges:
                return groups
        groups = [group.to(edges.device) for group in _windows_by_size(torch.tensor(edges.tolist()))]
        self.known = [*self.known[-1:], (edges, groups)]  # a pass has two kinds: windows, and whole frames
        return groups


def _attend(
    attention: Any,
    windows: _Windows,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **_: object,
) -> Tensor:
    query, key, value = attention.qkv(hidden_states).unflatten(1, (3, attention.num_heads, -1)).unbind(1)  # (P, H, C)
    query, key = stock.apply_rotary_pos_emb_vision(query, key, *position_embeddings)
    output = torch.empty_like(query)
    for patches in windows(cu_seqlens):
        q, k, v = (part[patches].transpose(1, 2) for part in (query, key, value))  # each (W, H, L, C)
        output[patches] = F.scaled_dot_product_attention(q, k, v, scale=attention.scaling).transpose(1, 2)
    return attention.proj(output.flatten(1))


def batch_windows(model: Any) -> None:
    """Give a stock model this attention, if it has that tower."""
    windows = _Windows()
    for module in model.modules():
        if isinstance(module, stock.Qwen2_5_VLVisionAttention):
            vars(module)["forward"] = partial(_attend, module, windows)
