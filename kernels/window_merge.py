"""Geometry patches to merger inputs: SpatialStack's Eq. 1-6 in one pass.

    out[f, R, C, (i, j)] = RMSNorm(tokens[f, skip + (R*s + i) * w + (C*s + j)]),   i, j < s = merge
    RMSNorm(x) = weight * x / sqrt(mean(x^2) + eps)

With r = 1 / sqrt(mean(x^2) + eps) and g = weight * dY:

    dX = r * (g - x * r^2 * mean(g * x)),   dWeight = sum over patches of dY * x * r

Arithmetic is float32, rounded once on the way out.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .dispatch import Backend, check_float, jit, row_blocks, tl, triton, use_triton

BACKWARD_PROGRAMS = 1024  # each keeps a partial dWeight, so that the sum needs no atomics and is repeatable


def _reference(tokens: Tensor, weight: Tensor, h: int, w: int, s: int, skip: int, eps: float) -> Tensor:
    frames, _, width = tokens.shape
    x = tokens[:, skip:].unflatten(1, (h, w))[:, : h // s * s, : w // s * s].float()  # (F, h', w', D)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()
    x = x.reshape(frames, h // s, s, w // s, s, width).transpose(2, 3)  # (F, h/s, w/s, s, s, D)
    return x.reshape(frames * (h // s) * (w // s), s * s * width).to(tokens.dtype)


@jit
def _forward_kernel(
    X: tl.tensor, x_stride: tl.tuple, W: tl.tensor, w_stride: tl.tensor, Y: tl.tensor, h: tl.tensor, w: tl.tensor,
    skip: tl.tensor, eps: tl.tensor,
    S: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    patch, block = tl.program_id(0), tl.program_id(1)  # patches in output order
    window, within = patch // (S * S), patch % (S * S)
    frame, cell = window // ((h // S) * (w // S)), window % ((h // S) * (w // S))
    token = skip + (cell // (w // S) * S + within // S) * w + cell % (w // S) * S + within % S
    X += frame.to(tl.int64) * x_stride[0] + token.to(tl.int64) * x_stride[1]

    d = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + d * x_stride[2], mask=d < D, other=0.0).to(tl.float32)
    squares = tl.sum(x * x)
    for step in range(1, BLOCKS):  # the rest of a row that is wider than one block
        e = ((block + step) % BLOCKS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        rest = tl.load(X + e * x_stride[2], mask=e < D, other=0.0).to(tl.float32)
        squares += tl.sum(rest * rest)
    weight = tl.load(W + d * w_stride, mask=d < D, other=0.0).to(tl.float32)
    y = x * tl.rsqrt(squares / D + eps) * weight
    tl.store(Y + patch.to(tl.int64) * D + d, y.to(Y.dtype.element_ty), mask=d < D)


@jit
def _backward_kernel(
    X: tl.tensor, x_stride: tl.tuple, W: tl.tensor, w_stride: tl.tensor, dY: tl.tensor, dy_stride: tl.tuple,
    dX: tl.tensor, dW: tl.tensor, rows: tl.tensor, h: tl.tensor, w: tl.tensor, skip: tl.tensor, eps: tl.tensor,
    S: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, NEEDS_DX: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(1)
    d = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    weight = tl.load(W + d * w_stride, mask=d < D, other=0.0).to(tl.float32)
    dw = tl.zeros((BLOCK,), tl.float32)
    # Walk the input rows, so that special and trimmed tokens get their zeros in the same pass.
    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        frame, token = row // (skip + h * w), row % (skip + h * w)
        r, c = (token - skip) // w, (token - skip) % w
        kept = (token >= skip) & (r < h // S * S) & (c < w // S * S)
        window = (frame * (h // S) + r // S) * (w // S) + c // S
        x_row = X + frame * x_stride[0] + token * x_stride[1]
        dy_row = dY + window * dy_stride[0] + (r % S * S + c % S) * D * dy_stride[1]

        x = tl.load(x_row + d * x_stride[2], mask=kept & (d < D), other=0.0).to(tl.float32)
        dy = tl.load(dy_row + d * dy_stride[1], mask=kept & (d < D), other=0.0).to(tl.float32)
        squares, overlap = tl.sum(x * x), tl.sum(x * dy * weight)
        for step in range(1, BLOCKS):
            e = ((block + step) % BLOCKS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
            rest = tl.load(x_row + e * x_stride[2], mask=kept & (e < D), other=0.0).to(tl.float32)
            rest_dy = tl.load(dy_row + e * dy_stride[1], mask=kept & (e < D), other=0.0).to(tl.float32)
            rest_weight = tl.load(W + e * w_stride, mask=e < D, other=0.0).to(tl.float32)
            squares += tl.sum(rest * rest)
            overlap += tl.sum(rest * rest_dy * rest_weight)
        scale = tl.rsqrt(tl.where(kept, squares / D + eps, 1.0))
        dw += dy * x * scale
        if NEEDS_DX:
            dx = scale * (dy * weight - x * (scale * scale * overlap / D))
            tl.store(dX + row * D + d, dx.to(dX.dtype.element_ty), mask=d < D)
    tl.store(dW + tl.program_id(0).to(tl.int64) * D + d, dw, mask=d < D)


class _WindowMerge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, h: int, w: int, s: int, skip: int, eps: float) -> Tensor:
        frames, _, width = tokens.shape
        block, blocks = row_blocks(width)
        windows = frames * (h // s) * (w // s)
        out = tokens.new_empty(windows, s * s * width)
        ctx.save_for_backward(tokens, weight)
        ctx.settings = (h, w, skip, eps, s, width, block, blocks)
        with torch.cuda.device_of(tokens):
            _forward_kernel[windows * s * s, blocks](
                tokens, tokens.stride(), weight, weight.stride(0), out, *ctx.settings,
                num_warps=max(1, block // 512),
            )  # fmt: skip
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weight = ctx.saved_tensors
        frames, length, width = tokens.shape
        block, blocks = row_blocks(width)
        programs = min(triton.cdiv(frames * length, 4), BACKWARD_PROGRAMS)
        # The geometry encoder is frozen in training, so dX is usually not written at all.
        d_tokens = tokens.new_empty(tokens.shape) if ctx.needs_input_grad[0] else None
        d_weight = tokens.new_empty(programs, width, dtype=torch.float32)
        with torch.cuda.device_of(tokens):
            _backward_kernel[programs, blocks](
                tokens, tokens.stride(), weight, weight.stride(0), d_out, d_out.stride(),
                d_tokens, d_weight, frames * length, *ctx.settings, d_tokens is not None,
                num_warps=max(1, block // 256),
            )  # fmt: skip
        return d_tokens, d_weight.sum(0).to(weight.dtype), None, None, None, None, None


def window_merge(
    tokens: Tensor,
    weight: Tensor,
    grid: tuple[int, int],
    *,
    merge: int = 2,
    skip: int = 0,
    eps: float = 1e-6,
    backend: Backend = "auto",
) -> Tensor:
    """Drop special tokens, trim the grid to whole windows, reorder, RMSNorm and concatenate.

    (F, skip + h*w, D), (D,), (h, w) -> (F * (h//merge) * (w//merge), merge*merge*D), in the dtype of `tokens`.
    """
    if len(grid) != 2 or min(grid) < 1 or merge < 1 or skip < 0:
        raise ValueError(f"need grid = (h, w) >= 1, merge >= 1 and skip >= 0; got {grid}, {merge} and {skip}")
    h, w = grid
    if tokens.ndim != 3 or tokens.shape[1] != skip + h * w or tokens.shape[2] < 1:
        raise ValueError(f"tokens must be (F, {skip} + {h}*{w}, D), not {tuple(tokens.shape)}")
    if weight.shape != tokens.shape[2:]:
        raise ValueError(f"weight must be ({tokens.shape[2]},), not {tuple(weight.shape)}")
    check_float(tokens=tokens, weight=weight)
    run = _WindowMerge.apply if use_triton(backend, tokens, weight) else _reference
    return run(tokens, weight, h, w, merge, skip, float(eps))
