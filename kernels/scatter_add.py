"""Add geometry rows to the visual tokens: SpatialStack's Eq. 9-10, without the host wait of boolean indexing.

    out[i] = hidden[i] + geometry[k]   if token i is the k-th True of the flattened mask
    out[i] = hidden[i]                 otherwise, bit for bit

    dHidden = dOut,   dGeometry[k] = dOut[token of the k-th True]

Comparing N with mask.sum() would make the host wait, so callers do that when they build the batch. If the two
differ, surplus tokens and surplus rows are left alone and nothing is read out of bounds.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .dispatch import Backend, check_float, jit, on_device_of, row_blocks, tl, use_triton


def _reference(hidden: Tensor, geometry: Tensor, mask: Tensor) -> Tensor:
    count = mask.flatten().cumsum(0).view(mask.shape)  # (B, T): k + 1 at the k-th True
    takes = mask & (count <= len(geometry))
    rows = F.pad(geometry, (0, 0, 1, 0))[count * takes]  # (B, T, D); row 0 is the padding
    return torch.where(takes[..., None], (hidden.float() + rows.float()).to(hidden.dtype), hidden)


@jit
def _forward_kernel(
    H: tl.tensor, h_stride: tl.tuple, G: tl.tensor, g_stride: tl.tuple, Count: tl.tensor, Out: tl.tensor, T: tl.tensor,
    N: tl.tensor,
    D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    k = tl.load(Count + token - 1, mask=token > 0, other=0)  # Trues before this token
    takes = (tl.load(Count + token) > k) & (k < N)
    hidden = tl.load(H + token // T * h_stride[0] + token % T * h_stride[1] + d * h_stride[2], mask=d < D)
    row = tl.load(G + k * g_stride[0] + d * g_stride[1], mask=takes & (d < D), other=0.0)
    added = (hidden.to(tl.float32) + row.to(tl.float32)).to(hidden.dtype)
    tl.store(Out + token * D + d, tl.where(takes, added, hidden), mask=d < D)


@jit
def _backward_kernel(
    dOut: tl.tensor, stride: tl.tuple, Count: tl.tensor, dG: tl.tensor, tokens: tl.tensor, T: tl.tensor, N: tl.tensor,
    D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = token < tokens
    k = tl.load(Count + token - 1, mask=inside & (token > 0), other=0)
    takes = (tl.load(Count + token, mask=inside, other=0) > k) & (k < N)
    grad = tl.load(dOut + token // T * stride[0] + token % T * stride[1] + d * stride[2], mask=takes & (d < D))
    tl.store(dG + k * D + d, grad.to(tl.float32).to(dG.dtype.element_ty), mask=takes & (d < D))
    # Program i also clears geometry row i if the mask ran out before it.
    surplus = (token < N) & (token >= tl.load(Count + tokens - 1))
    tl.store(dG + token * D + d, tl.zeros((BLOCK,), tl.float32).to(dG.dtype.element_ty), mask=surplus & (d < D))


class _ScatterAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, geometry: Tensor, mask: Tensor) -> Tensor:
        _, length, width = hidden.shape
        block, blocks = row_blocks(width)
        count = mask.flatten().cumsum(0)  # (B*T,)
        out = hidden.new_empty(hidden.shape)
        ctx.save_for_backward(count)
        ctx.rows, ctx.dtype = len(geometry), geometry.dtype
        with on_device_of(hidden):
            _forward_kernel[len(count), blocks](
                hidden, hidden.stride(), geometry, geometry.stride(), count, out, length, len(geometry), width, block,
                num_warps=max(1, block // 512),
            )  # fmt: skip
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.needs_input_grad[1]:
            return d_out, None, None
        (count,) = ctx.saved_tensors
        _, length, width = d_out.shape
        block, blocks = row_blocks(width)
        d_geometry = d_out.new_empty(ctx.rows, width, dtype=ctx.dtype)
        with on_device_of(d_out):
            _backward_kernel[max(len(count), ctx.rows), blocks](
                d_out, d_out.stride(), count, d_geometry, len(count), length, ctx.rows, width, block,
                num_warps=max(1, block // 1024),
            )  # fmt: skip
        return d_out, d_geometry, None


def masked_scatter_add(hidden: Tensor, geometry: Tensor, mask: Tensor, *, backend: Backend = "auto") -> Tensor:
    """Add row k of `geometry` at the k-th True of `mask`, batch row by batch row.

    (B, T, D), (N, D), bool (B, T) -> (B, T, D), in the dtype of `hidden`. The caller ensures N == mask.sum().
    """
    if hidden.ndim != 3 or geometry.ndim != 2 or geometry.shape[1] != hidden.shape[2]:
        raise ValueError(f"need hidden (B, T, D) and geometry (N, D); got {(*hidden.shape,)} and {(*geometry.shape,)}")
    if mask.dtype != torch.bool or mask.shape != hidden.shape[:2]:
        raise ValueError(f"mask must be bool {tuple(hidden.shape[:2])}, not {mask.dtype} {tuple(mask.shape)}")
    check_float(hidden=hidden, geometry=geometry)
    run = _ScatterAdd.apply if use_triton(backend, hidden, geometry, mask) and hidden.numel() else _reference
    return run(hidden, geometry, mask)
