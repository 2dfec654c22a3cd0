"""The Dirichlet ratio of pooled objects: Eq. 1-2, 6 and 17 of the topology paper, from token states to one number.

    P = weights @ hidden                       (n, D), one row per object
    Z = P - (P U) U^T                          U is the identity basis
    W_ij = exp(-|x_i - x_j|^2 / (2 tau^2))     i != j; tau is half the median pair distance unless given
    R = sum_ij W_ij |z_i - z_j|^2 / (sum_ij |z_i - z_j|^2 + 1e-8)

Pair distances come from the n x n Gram matrix of Z, so nothing of size (n, n, D) or (D, D) exists. With L(M) the
Laplacian of a graph M and "1" the complete graph,

    dR/dZ = A Z,   A = 4 (L(W) - R L(1)) / denominator,   dHidden = weights^T A (Z - (Z U) U^T)

Hidden states share a common part hundreds of times their spread, and R does not depend on it. So one weighted token,
the anchor, is subtracted before any product. Rows of `weights` need not sum to the same value: the differences
between their sums, taken in float64, put back exactly as much of the anchor as R can see.

A scene is too small to fill a GPU, so its channels are shared out in blocks. Each program stores its part of a sum over
channels, and the next kernel adds up the parts, in an order that is the same every time.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .dispatch import Backend, check_float, jit, on_device_of, tl, triton, use_triton

MIN_OBJECTS = 3  # with two, R is a constant
MAX_OBJECTS = 64
MIN_TAU = 1e-6
EPS = 1e-8
CHANNEL_BLOCK = 32
BASIS_BLOCK = 32


def scene_graph(coords: Tensor, valid: Tensor, tau: float | None = None) -> Tensor:
    """The Gaussian-kernel graph W. (B, n, C), bool (B, n) -> (B, n, n), zero on the diagonal and at invalid objects."""
    pairs = valid[:, :, None] & valid[:, None] & ~torch.eye(valid.shape[1], dtype=torch.bool, device=valid.device)
    distance = (coords[:, :, None] - coords[:, None]).norm(dim=-1)
    if tau is None:
        # Every pair is listed twice, so the two middle entries average to the true median for any count.
        ordered = distance.masked_fill(~pairs, torch.inf).flatten(1).sort().values
        middle = pairs.sum((1, 2))[:, None] // 2
        median = (ordered.gather(1, (middle - 1).clamp(min=0)) + ordered.gather(1, middle)) / 2
        distance = distance / (median[..., None] / 2).clamp(min=MIN_TAU)
    else:
        distance = distance / max(tau, MIN_TAU)
    return torch.where(pairs, torch.exp(-0.5 * distance.square()), 0.0)


def _reference(
    hidden: Tensor, weights: Tensor, coords: Tensor, valid: Tensor, basis: Tensor | None, tau: float | None
) -> Tensor:
    valid = valid & (valid.sum(1, keepdim=True) >= MIN_OBJECTS)
    weights = torch.where(valid[..., None], weights.float(), 0.0)
    used = (weights != 0).any(1)[..., None]  # (B, T, 1)
    tokens = torch.where(used, hidden.float(), 0.0)
    anchor = tokens.detach().take_along_dim(used.int().argmax(1, keepdim=True), 1)  # (B, 1, D)

    def centred(rows: Tensor) -> Tensor:
        return (rows - rows.sum(1, keepdim=True) / valid.sum(1).clamp(min=1)[:, None, None]) * valid[..., None]

    with torch.autocast("cpu" if hidden.is_meta else hidden.device.type, enabled=False):
        excess = centred(weights.sum(2, keepdim=True, dtype=torch.float64)).float()  # (B, n, 1)
        z = centred(weights @ (tokens - anchor) + excess * anchor)  # (B, n, D)
        if basis is not None:
            z = z - (z @ basis.float()) @ basis.float().T
        gram = z @ z.mT  # (B, n, n)
    norms = gram.diagonal(dim1=1, dim2=2)
    apart = (norms[:, :, None] + norms[:, None] - 2 * gram) * (valid[:, :, None] & valid[:, None])
    return (scene_graph(coords.float(), valid, tau) * apart).sum((1, 2)) / (apart.sum((1, 2)) + EPS)


@jit
def _counted(Valid: tl.tensor, n: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Which of a scene's objects count: the valid ones, if there are at least MIN_OBJECTS."""
    valid = tl.load(Valid + i, mask=i < n, other=0) != 0
    return valid & (tl.sum(valid.to(tl.int32)) >= 3)


@jit
def _list_kernel(
    Weights: tl.tensor, w_stride: tl.tuple, Valid: tl.tensor, Tokens: tl.tensor, Count: tl.tensor, Excess: tl.tensor,
    n: tl.tensor, T: tl.tensor,
    N: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    """List a scene's tokens that have weight, and find by how much each object's weights exceed the mean sum."""
    b = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, N).to(tl.int64)
    valid = _counted(Valid + b * n, n, i)
    Weights += b * w_stride[0] + i[:, None] * w_stride[1]

    count = 0
    parts = tl.zeros((N, BLOCK_T), tl.float64)
    for start in range(0, T, BLOCK_T):
        t = start + tl.arange(0, BLOCK_T).to(tl.int64)
        w = tl.load(Weights + t[None] * w_stride[2], mask=valid[:, None] & (t < T)[None], other=0.0).to(tl.float32)
        used = tl.max((w != 0).to(tl.int32), 0)
        tl.store(Tokens + b * T + count + tl.cumsum(used, 0) - 1, t.to(tl.int32), mask=used > 0)
        count += tl.sum(used)
        parts += w.to(tl.float64)

    sums = tl.sum(parts, 1)
    excess = sums - tl.sum(sums) / tl.maximum(tl.sum(valid.to(tl.float32)), 1.0)
    tl.store(Excess + b * n + i, excess.to(tl.float32), mask=i < n)
    tl.store(Count + b, count)


@jit
def _basis_tile(U: tl.tensor, u_stride: tl.tuple, d: tl.tensor, j: tl.tensor, k: tl.tensor, D: tl.tensor) -> tl.tensor:
    inside = (d < D)[:, None] & (j < k)[None]
    return tl.load(U + d[:, None] * u_stride[0] + j[None] * u_stride[1], mask=inside, other=0.0).to(tl.float32)


@jit
def _store_along(
    z: tl.tensor, U: tl.tensor, u_stride: tl.tuple, Along: tl.tensor, d: tl.tensor, k: tl.tensor,
    D: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """What this program's channels add to z U. `Along` is (B, blocks, N, K)."""
    Along += (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * N * K
    for start in range(0, K, BLOCK_K):
        j = start + tl.arange(0, BLOCK_K).to(tl.int64)
        part = tl.dot(z, _basis_tile(U, u_stride, d, j, k, D), input_precision="ieee")
        tl.store(Along + tl.arange(0, N)[:, None] * K + j[None], part)


@jit
def _sum_of_blocks(First: tl.tensor, SIZE: tl.constexpr, BLOCKS: tl.constexpr) -> tl.tensor:
    """Of tiles that lie SIZE apart. Unrolled, several loads are in flight at once."""
    total = tl.zeros(First.shape, tl.float32)
    for block in tl.range(0, BLOCKS, loop_unroll_factor=8):
        total += tl.load(First + block * SIZE)
    return total


@jit
def _pool_kernel(
    H: tl.tensor, h_stride: tl.tuple, Weights: tl.tensor, w_stride: tl.tuple, Valid: tl.tensor, Tokens: tl.tensor,
    Count: tl.tensor, Excess: tl.tensor, U: tl.tensor, u_stride: tl.tuple, P: tl.tensor, Along: tl.tensor,
    n: tl.tensor, T: tl.tensor, k: tl.tensor,
    D: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    b = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1).to(tl.int64) * BLOCK_D + tl.arange(0, BLOCK_D)
    i = tl.arange(0, N).to(tl.int64)
    valid = _counted(Valid + b * n, n, i)
    H += b * h_stride[0] + d * h_stride[2]
    Weights += b * w_stride[0] + i[:, None] * w_stride[1]
    Tokens += b * T

    count = tl.load(Count + b)
    first = tl.load(Tokens, mask=count > 0, other=0).to(tl.int64)
    anchor = tl.load(H + first * h_stride[1], mask=(count > 0) & (d < D), other=0.0).to(tl.float32)
    pooled = tl.zeros((N, BLOCK_D), tl.float32)
    for start in range(0, count, BLOCK_T):  # tokens without weight are never read
        place = start + tl.arange(0, BLOCK_T)
        listed = place < count
        t = tl.load(Tokens + place, mask=listed, other=0).to(tl.int64)
        w = tl.load(Weights + t[None] * w_stride[2], mask=valid[:, None] & listed[None], other=0.0)
        h = tl.load(H[None] + t[:, None] * h_stride[1], mask=listed[:, None] & (d < D)[None], other=0.0)
        pooled = tl.dot(w.to(tl.float32), h.to(tl.float32) - anchor[None], pooled, input_precision="ieee")

    pooled += tl.load(Excess + b * n + i, mask=valid, other=0.0)[:, None] * anchor[None]
    mean = tl.sum(pooled, 0) / tl.maximum(tl.sum(valid.to(tl.float32)), 1.0)
    pooled = tl.where(valid[:, None], pooled - mean[None], 0.0)
    tl.store(P + (b * n + i[:, None]) * D + d[None], pooled, mask=(i < n)[:, None] & (d < D)[None])
    if K > 0:
        _store_along(pooled, U, u_stride, Along, d, k, D, N, K, BLOCK_K)


@jit
def _remove_basis_kernel(
    P: tl.tensor, Along: tl.tensor, U: tl.tensor, u_stride: tl.tuple, Z: tl.tensor, Gram: tl.tensor,
    NextAlong: tl.tensor, n: tl.tensor, k: tl.tensor,
    D: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Z = P - (P U) U^T. The forward pass also takes this block's part of Z Z^T, and of Z U for the backward pass."""
    BLOCKS: tl.constexpr = (D + BLOCK_D - 1) // BLOCK_D
    b = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1).to(tl.int64) * BLOCK_D + tl.arange(0, BLOCK_D)
    i = tl.arange(0, N)
    rows = (b * n + i[:, None]) * D + d[None]
    inside = (i < n)[:, None] & (d < D)[None]

    z = tl.load(P + rows, mask=inside, other=0.0)
    if K > 0:
        for start in range(0, K, BLOCK_K):
            j = start + tl.arange(0, BLOCK_K).to(tl.int64)
            along = _sum_of_blocks(Along + (b * BLOCKS * N + i[:, None]) * K + j[None], N * K, BLOCKS)
            z -= tl.dot(along, tl.trans(_basis_tile(U, u_stride, d, j, k, D)), input_precision="ieee")
    tl.store(Z + rows, z, mask=inside)

    if Gram is not None:
        part = tl.dot(z, tl.trans(z), input_precision="ieee")
        tl.store(Gram + ((b * BLOCKS + tl.program_id(1)) * N + i[:, None]) * N + i[None], part)
        if K > 0:
            _store_along(z, U, u_stride, NextAlong, d, k, D, N, K, BLOCK_K)


@jit
def _median_root(squares: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    """The median of sqrt(squares) over `pairs`, which lists every pair twice. No sort: non-negative floats are
    ordered like their bit patterns, so the lower middle value is found one bit at a time."""
    bits = tl.where(pairs, squares, float("inf")).to(tl.int32, bitcast=True)
    half = tl.sum(pairs.to(tl.int32)) // 2
    lower, bit = tl.zeros((), tl.int32), tl.full((), 1 << 30, tl.int32)
    for _ in range(31):
        lower = tl.where(tl.sum((bits < (lower | bit)).to(tl.int32)) < half, lower | bit, lower)
        bit = bit >> 1
    tied = tl.sum((bits <= lower).to(tl.int32)) > half
    upper = tl.where(tied, lower, tl.min(tl.where(bits > lower, bits, 0x7F800000)))
    return (tl.sqrt_rn(lower.to(tl.float32, bitcast=True)) + tl.sqrt_rn(upper.to(tl.float32, bitcast=True))) / 2


@jit
def _ratio_kernel(
    Gram: tl.tensor, X: tl.tensor, x_stride: tl.tuple, Valid: tl.tensor, Ratio: tl.tensor, A: tl.tensor, n: tl.tensor,
    least_tau: tl.tensor, eps: tl.tensor,
    PER_SCENE: tl.constexpr, C: tl.constexpr, N: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    b = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, N)
    valid = _counted(Valid + b * n, n, i)
    diagonal = i[:, None] == i[None]
    pairs = valid[:, None] & valid[None] & ~diagonal

    gram = _sum_of_blocks(Gram + (b * BLOCKS * N + i[:, None]) * N + i[None], N * N, BLOCKS)
    norms = tl.sum(tl.where(diagonal, gram, 0.0), 1)
    apart = tl.where(pairs, norms[:, None] + norms[None] - 2 * gram, 0.0)

    squares = tl.zeros((N, N), tl.float32)
    X += b * x_stride[0] + i.to(tl.int64) * x_stride[1]
    for _ in tl.static_range(C):
        x = tl.load(X, mask=valid, other=0.0).to(tl.float32)
        squares += (x[:, None] - x[None]) * (x[:, None] - x[None])
        X += x_stride[2]
    tau = tl.maximum(_median_root(squares, pairs) / 2, least_tau) if PER_SCENE else least_tau
    graph = tl.where(pairs, tl.exp(-0.5 * squares / (tau * tau)), 0.0)

    total = tl.sum(apart) + eps
    ratio = tl.sum(graph * apart) / total
    edges = tl.where(pairs, 4 * (graph - ratio) / total, 0.0)
    tl.store(Ratio + b, ratio)
    tl.store(A + (b * N + i[:, None]) * N + i[None], tl.where(diagonal, tl.sum(edges, 1)[:, None], -edges))


@jit
def _backward_kernel(
    dRatio: tl.tensor, dr_stride: tl.tensor, A: tl.tensor, Z: tl.tensor, Weights: tl.tensor, w_stride: tl.tuple,
    Valid: tl.tensor, dH: tl.tensor, n: tl.tensor, T: tl.tensor,
    D: tl.constexpr, N: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    tile, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(T, BLOCK_T)
    b, t = tile // tiles, tile % tiles * BLOCK_T + tl.arange(0, BLOCK_T)
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    i = tl.arange(0, N).to(tl.int64)
    valid = _counted(Valid + b * n, n, i)
    Weights += b * w_stride[0] + i[None] * w_stride[1] + t[:, None] * w_stride[2]
    w = tl.load(Weights, mask=(t < T)[:, None] & valid[None], other=0.0).to(tl.float32)  # (BLOCK_T, N)

    dh = tl.zeros((BLOCK_T, BLOCK_D), tl.float32)
    if tl.max((w != 0).to(tl.int32)) > 0:
        a = tl.load(A + (b * N + i[:, None]) * N + i[None]) * tl.load(dRatio + b * dr_stride)
        z = tl.load(Z + (b * n + i[:, None]) * D + d[None], mask=valid[:, None] & (d < D)[None], other=0.0)
        dh = tl.dot(tl.dot(w, a, input_precision="ieee"), z, input_precision="ieee")
    tl.store(dH + (b * T + t[:, None]) * D + d[None], dh.to(dH.dtype.element_ty), (t < T)[:, None] & (d < D)[None])


class _PooledRatio(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weights: Tensor, coords: Tensor, valid: Tensor, basis: Tensor | None,
        tau: float | None,
    ) -> Tensor:  # fmt: skip
        batch, length, width = hidden.shape
        n = valid.shape[1]
        valid = valid.contiguous()
        floats = partial(hidden.new_empty, dtype=torch.float32)
        basis = floats(width, 0) if basis is None else basis
        rank = basis.shape[1]

        rows = triton.next_power_of_2(n)
        padded = max(16, rows)  # tl.dot needs 16
        padded_rank = triton.cdiv(rank, BASIS_BLOCK) * BASIS_BLOCK
        blocks = triton.cdiv(width, CHANNEL_BLOCK)
        tiles = {"D": width, "N": padded, "K": padded_rank, "BLOCK_D": CHANNEL_BLOCK, "BLOCK_K": BASIS_BLOCK}
        warps = 4 if padded == 16 else 8

        tokens = hidden.new_empty(batch, length, dtype=torch.int32)
        count = hidden.new_empty(batch, dtype=torch.int32)
        excess = floats(batch, n)
        pooled, z = floats(batch, n, width), floats(batch, n, width)
        pooled_along, z_along = floats(batch, blocks, padded, padded_rank), floats(batch, blocks, padded, padded_rank)
        gram = floats(batch, blocks, padded, padded)
        ratio, slope = floats(batch), floats(batch, padded, padded)
        with on_device_of(hidden):
            _list_kernel[(batch,)](
                weights, weights.stride(), valid, tokens, count, excess, n, length,
                N=rows, BLOCK_T=min(1024, 8192 // rows), num_warps=8,
            )  # fmt: skip
            _pool_kernel[batch, blocks](
                hidden, hidden.stride(), weights, weights.stride(), valid, tokens, count, excess,
                basis, basis.stride(), pooled, pooled_along, n, length, rank, BLOCK_T=32, **tiles, num_warps=warps,
            )  # fmt: skip
            _remove_basis_kernel[batch, blocks](
                pooled, pooled_along, basis, basis.stride(), z, gram, z_along, n, rank, **tiles, num_warps=warps
            )
            _ratio_kernel[(batch,)](
                gram, coords, coords.stride(), valid, ratio, slope, n, max(tau or 0.0, MIN_TAU), EPS,
                PER_SCENE=tau is None, C=coords.shape[2], N=padded, BLOCKS=blocks, num_warps=warps,
            )  # fmt: skip
        ctx.save_for_backward(z, z_along, slope, weights, valid, basis)  # not `hidden`: the backward never reads it
        ctx.dtype, ctx.tiles, ctx.warps = hidden.dtype, tiles, warps
        return ratio

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_ratio: Tensor) -> tuple[Tensor | None, ...]:
        z, z_along, slope, weights, valid, basis = ctx.saved_tensors
        batch, n, width = z.shape
        length = weights.shape[2]
        rank = basis.shape[1]
        removed = torch.empty_like(z) if rank else z
        d_hidden = z.new_empty(batch, length, width, dtype=ctx.dtype)
        with on_device_of(z):
            if rank:
                _remove_basis_kernel[batch, z_along.shape[1]](
                    z, z_along, basis, basis.stride(), removed, None, None, n, rank, **ctx.tiles, num_warps=ctx.warps
                )
            _backward_kernel[batch * triton.cdiv(length, 16), triton.cdiv(width, 256)](
                d_ratio, d_ratio.stride(0), slope, removed, weights, weights.stride(), valid, d_hidden, n, length,
                D=width, N=slope.shape[1], BLOCK_T=16, BLOCK_D=256, num_warps=ctx.warps,
            )  # fmt: skip
        return d_hidden, None, None, None, None, None


def pooled_dirichlet_ratio(
    hidden: Tensor,
    weights: Tensor,
    coords: Tensor,
    valid: Tensor,
    *,
    basis: Tensor | None = None,
    tau: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Pool tokens into objects, remove `basis`, and return each scene's Dirichlet ratio.

    (B, T, D), (B, n, T), (B, n, 2 or 3), bool (B, n), (D, k) -> float32 (B,), differentiable in `hidden` only.
    `tau=None` takes half the median pair distance of each scene. A scene with fewer than three valid objects gives
    0 and no gradient. Whatever is stored at invalid objects and at tokens without weight is ignored, NaN included.
    """
    if hidden.ndim != 3 or 0 in hidden.shape[1:]:
        raise ValueError(f"hidden must be (B, T, D) with T, D >= 1, not {tuple(hidden.shape)}")
    batch, length, width = hidden.shape
    if weights.ndim != 3 or weights.shape[::2] != (batch, length) or not 1 <= weights.shape[1] <= MAX_OBJECTS:
        raise ValueError(f"weights must be ({batch}, n, {length}), n = 1..{MAX_OBJECTS}, not {tuple(weights.shape)}")
    n = weights.shape[1]
    if coords.shape not in ((batch, n, 2), (batch, n, 3)):
        raise ValueError(f"coords must be ({batch}, {n}, 2 or 3), not {tuple(coords.shape)}")
    if valid.dtype != torch.bool or valid.shape != (batch, n):
        raise ValueError(f"valid must be bool ({batch}, {n}), not {valid.dtype} {tuple(valid.shape)}")
    if basis is not None and (basis.ndim != 2 or basis.shape[0] != width):
        raise ValueError(f"basis must be ({width}, k), not {tuple(basis.shape)}")
    if tau is not None and not tau >= 0:
        raise ValueError(f"tau must be None or at least 0, not {tau}")
    check_float(hidden=hidden)
    run = _PooledRatio.apply if use_triton(backend, hidden, weights, coords, valid, basis) else _reference
    basis = None if basis is None else basis.detach()
    return run(hidden, weights.detach(), coords.detach(), valid, basis, None if tau is None else float(tau))
