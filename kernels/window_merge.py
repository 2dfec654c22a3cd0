"""Geometry patches to merger inputs: SpatialStack's Eq. 1-6 in one pass.

    out[f, R, C, (i, j)] = Norm(tokens[f, skip + (R*s + i) * w + (C*s + j)]),   i, j < s = merge
    Norm(x) = weight * u / sqrt(mean(u^2) + eps) + bias

The paper's RMSNorm has u = x. The LayerNorm of the released code has u = x - mean(x).
With r = 1 / sqrt(mean(u^2) + eps) and g = weight * dY:

    dX = r * (g - u * r^2 * mean(g * u)), less r * mean(g) for a LayerNorm
    dWeight = sum over patches of dY * u * r,   dBias = sum over patches of dY

Arithmetic is float32, rounded once on the way out.
"""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .dispatch import Backend, check_float, jit, on_device_of, row_blocks, tl, triton, use_triton

BACKWARD_PROGRAMS = 1024  # each keeps a partial dWeight, so that the sum needs no atomics and is repeatable


def _reference(
    tokens: Tensor, weight: Tensor, bias: Tensor | None, h: int, w: int, s: int, skip: int, eps: float, centre: bool
) -> Tensor:
    frames, _, width = tokens.shape
    x = tokens[:, skip:].unflatten(1, (h, w))[:, : h // s * s, : w // s * s].float()  # (F, h', w', D)
    if centre:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()
    if bias is not None:
        x = x + bias.float()
    x = x.reshape(frames, h // s, s, w // s, s, width).transpose(2, 3)  # (F, h/s, w/s, s, s, D)
    return x.reshape(frames * (h // s) * (w // s), s * s * width).to(tokens.dtype)


@jit
def _load(Row: tl.tensor, stride: tl.tensor, d: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(Row + d * stride, mask=inside, other=0.0).to(tl.float32)


@jit
def _channels(block: tl.tensor, BLOCK: tl.constexpr, BLOCKS: tl.constexpr) -> tl.tensor:
    """Those of one block of a row. Past the last block, the count starts again at the first."""
    return (block % BLOCKS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@jit
def _forward_kernel(
    X: tl.tensor, x_stride: tl.tuple, W: tl.tensor, w_stride: tl.tensor, B: tl.tensor, b_stride: tl.tensor,
    Y: tl.tensor, h: tl.tensor, w: tl.tensor, skip: tl.tensor, eps: tl.tensor,
    CENTRE: tl.constexpr, S: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    patch, block = tl.program_id(0), tl.program_id(1)  # patches in output order
    window, within = patch // (S * S), patch % (S * S)
    frame, cell = window // ((h // S) * (w // S)), window % ((h // S) * (w // S))
    token = skip + (cell // (w // S) * S + within // S) * w + cell % (w // S) * S + within % S
    X += frame.to(tl.int64) * x_stride[0] + token.to(tl.int64) * x_stride[1]

    # Each loop over `step` reads the rest of a row that is wider than one block.
    d = _channels(block, BLOCK, BLOCKS)
    x = _load(X, x_stride[2], d, d < D)
    if CENTRE:
        total = tl.sum(x)
        for step in range(1, BLOCKS):
            e = _channels(block + step, BLOCK, BLOCKS)
            total += tl.sum(_load(X, x_stride[2], e, e < D))
        x = tl.where(d < D, x - total / D, 0.0)
    squares = tl.sum(x * x)
    for step in range(1, BLOCKS):
        e = _channels(block + step, BLOCK, BLOCKS)
        rest = _load(X, x_stride[2], e, e < D)
        if CENTRE:
            rest = tl.where(e < D, rest - total / D, 0.0)
        squares += tl.sum(rest * rest)

    y = x * tl.rsqrt(squares / D + eps) * _load(W, w_stride, d, d < D)
    if B is not None:
        y += _load(B, b_stride, d, d < D)
    tl.store(Y + patch.to(tl.int64) * D + d, y.to(Y.dtype.element_ty), mask=d < D)


@jit
def _backward_kernel(
    X: tl.tensor, x_stride: tl.tuple, W: tl.tensor, w_stride: tl.tensor, dY: tl.tensor, dy_stride: tl.tuple,
    dX: tl.tensor, dW: tl.tensor, dB: tl.tensor, rows: tl.tensor, h: tl.tensor, w: tl.tensor, skip: tl.tensor,
    eps: tl.tensor,
    CENTRE: tl.constexpr, S: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(1)
    d = _channels(block, BLOCK, BLOCKS)
    weight = _load(W, w_stride, d, d < D)
    dw = tl.zeros((BLOCK,), tl.float32)
    db = tl.zeros((BLOCK,), tl.float32)
    # Walk the input rows, so that special and trimmed tokens get their zeros in the same pass.
    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        frame, token = row // (skip + h * w), row % (skip + h * w)
        r, c = (token - skip) // w, (token - skip) % w
        kept = (token >= skip) & (r < h // S * S) & (c < w // S * S)
        window = (frame * (h // S) + r // S) * (w // S) + c // S
        x_row = X + frame * x_stride[0] + token * x_stride[1]
        dy_row = dY + window * dy_stride[0] + (r % S * S + c % S) * D * dy_stride[1]

        x = _load(x_row, x_stride[2], d, kept & (d < D))
        dy = _load(dy_row, dy_stride[1], d, kept & (d < D))
        if CENTRE:
            total = tl.sum(x)
            for step in range(1, BLOCKS):
                e = _channels(block + step, BLOCK, BLOCKS)
                total += tl.sum(_load(x_row, x_stride[2], e, kept & (e < D)))
            x = tl.where(d < D, x - total / D, 0.0)

        # The three sums over the row: of u^2, of g * u, and of g.
        g = dy * weight
        squares = tl.sum(x * x)
        overlap = tl.sum(g * x)
        g_total = tl.sum(g)
        for step in range(1, BLOCKS):
            e = _channels(block + step, BLOCK, BLOCKS)
            rest = _load(x_row, x_stride[2], e, kept & (e < D))
            if CENTRE:
                rest = tl.where(e < D, rest - total / D, 0.0)
            rest_g = _load(dy_row, dy_stride[1], e, kept & (e < D)) * _load(W, w_stride, e, e < D)
            squares += tl.sum(rest * rest)
            overlap += tl.sum(rest_g * rest)
            g_total += tl.sum(rest_g)

        scale = tl.rsqrt(tl.where(kept, squares / D + eps, 1.0))
        dw += dy * x * scale
        db += dy
        if dX is not None:
            if CENTRE:
                g -= g_total / D
            dx = scale * (g - x * (scale * scale * overlap / D))
            tl.store(dX + row * D + d, dx.to(dX.dtype.element_ty), mask=d < D)
    tl.store(dW + tl.program_id(0).to(tl.int64) * D + d, dw, mask=d < D)
    if dB is not None:
        tl.store(dB + tl.program_id(0).to(tl.int64) * D + d, db, mask=d < D)


class _WindowMerge(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        h: int,
        w: int,
        s: int,
        skip: int,
        eps: float,
        centre: bool,
    ) -> Tensor:
        frames, _, width = tokens.shape
        block, blocks = row_blocks(width)
        windows = frames * (h // s) * (w // s)
        out = tokens.new_empty(windows, s * s * width)
        ctx.save_for_backward(tokens, weight, bias)
        ctx.settings = (h, w, skip, eps, centre, s, width, block, blocks)
        bias_stride = 0 if bias is None else bias.stride(0)
        with on_device_of(tokens):
            _forward_kernel[windows * s * s, blocks](
                tokens, tokens.stride(), weight, weight.stride(0), bias, bias_stride, out, *ctx.settings,
                num_warps=max(1, block // 512),
            )  # fmt: skip
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weight, bias = ctx.saved_tensors
        frames, length, width = tokens.shape
        block, blocks = row_blocks(width)
        programs = min(triton.cdiv(frames * length, 4), BACKWARD_PROGRAMS)
        # The geometry encoder is frozen in training, so dX is usually not written at all.
        d_tokens = tokens.new_empty(tokens.shape) if ctx.needs_input_grad[0] else None
        d_weight = tokens.new_empty(programs, width, dtype=torch.float32)
        d_bias = None if bias is None else torch.empty_like(d_weight)
        with on_device_of(tokens):
            _backward_kernel[programs, blocks](
                tokens, tokens.stride(), weight, weight.stride(0), d_out, d_out.stride(),
                d_tokens, d_weight, d_bias, frames * length, *ctx.settings,
                num_warps=max(1, block // 512),
            )  # fmt: skip
        if d_bias is not None:
            d_bias = d_bias.sum(0).to(bias.dtype)
        return d_tokens, d_weight.sum(0).to(weight.dtype), d_bias, None, None, None, None, None, None


def window_merge(
    tokens: Tensor,
    weight: Tensor,
    grid: tuple[int, int],
    *,
    merge: int = 2,
    skip: int = 0,
    eps: float = 1e-6,
    backend: Backend = "auto",
    norm: Literal["rms", "layer"] = "rms",
    bias: Tensor | None = None,
) -> Tensor:
    """Drop special tokens, trim the grid to whole windows, reorder, normalise each patch and concatenate.

    (F, skip + h*w, D), (D,), (h, w) -> (F * (h//merge) * (w//merge), merge*merge*D), in the dtype of `tokens`.
    `bias`, (D,), is added after either norm.
    """
    if len(grid) != 2 or min(grid) < 1 or merge < 1 or skip < 0:
        raise ValueError(f"need grid = (h, w) >= 1, merge >= 1 and skip >= 0; got {grid}, {merge} and {skip}")
    if norm not in ("rms", "layer"):
        raise ValueError(f"norm must be 'rms' or 'layer', not {norm!r}")
    h, w = grid
    if tokens.ndim != 3 or tokens.shape[1] != skip + h * w or tokens.shape[2] < 1:
        raise ValueError(f"tokens must be (F, {skip} + {h}*{w}, D), not {tuple(tokens.shape)}")
    vectors = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    for name, vector in vectors.items():
        if vector.shape != tokens.shape[2:]:
            raise ValueError(f"{name} must be ({tokens.shape[2]},), not {tuple(vector.shape)}")
    check_float(tokens=tokens, **vectors)
    run = _WindowMerge.apply if use_triton(backend, tokens, weight, bias) else _reference
    return run(tokens, weight, bias, h, w, merge, skip, float(eps), norm == "layer")
