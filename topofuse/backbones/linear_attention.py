"""Qwen3.5's linear attention: flash-linear-attention's kernels where they work, and a PyTorch form elsewhere.

transformers takes those kernels whenever their package imports, also where they fail. Its own PyTorch form has a
backward pass that is quadratic in the length. So our model gets the one below.

Axes: B samples, T tokens, H heads, K and V the channels of a key and a value, C the tokens of a chunk.
"""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor

CHUNK = 64
GPU_CHUNK = 256  # a GPU waits for the host's loop over chunks, so it does better with more arithmetic in fewer steps
BLOCK = 16  # chunks that are prepared at once; larger tensors would each need fresh memory
# What a layer calls in its module of transformers, for several tokens and for one.
REPLACED = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None = None, **_: object
) -> tuple[Tensor, Tensor]:
    """(B, T, H, K) twice, (B, T, H, V), and (B, T, H) twice -> the output (B, T, H, V) and the last state (B, H, K, V).

    With queries and keys of unit length, each token decays the state S, writes to it, and reads from it:

        S = exp(g) S;   u = beta (v - k S);   S = S + k^T u;   out = q S / sqrt(K)

    The writes u of a chunk depend on each other through a triangular system, so only the chunks need a loop.
    """
    state: Any = initial_state
    outputs = []
    chunk = CHUNK if query.is_cpu else GPU_CHUNK
    blocks = [tensor.split(BLOCK * chunk, 1) for tensor in (query, key, value, g, beta)]
    for q, k, v, decay, strength in zip(*blocks, strict=True):
        output, state = _one_block(q, k, v, decay, strength, state, chunk)
        outputs.append(output)
    return torch.cat(outputs, 1), state


def _one_block(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, chunk: int
) -> tuple[Tensor, Tensor]:
    batch, length, heads = g.shape
    size = min(chunk, length)

    def in_chunks(x: Tensor) -> Tensor:
        """(B, T, H, channels) -> (chunks, B, H, C, channels). A token of zeros leaves the state as it is."""
        x = F.pad(x, (0, 0, 0, 0, 0, -length % size)).unflatten(1, (-1, size))
        return x.permute(1, 0, 3, 2, 4).to(torch.float32, memory_format=torch.contiguous_format)

    shared = heads // key.shape[2]  # value heads to a key head
    q = _unit(in_chunks(query.repeat_interleave(shared, 2))) * key.shape[3] ** -0.5
    k = _unit(in_chunks(key.repeat_interleave(shared, 2)))
    strength = in_chunks(beta[..., None])
    log_decay = in_chunks(g[..., None]).cumsum(3)  # since the chunk began: (chunks, B, H, C, 1)
    later = torch.ones(size, size, dtype=torch.bool, device=key.device).triu(1)
    decay_between = (log_decay - log_decay.mT).masked_fill(later, -torch.inf).exp()  # (chunks, B, H, C, C)

    # Within a chunk, u = from_values - from_state @ S.
    overlaps = (k @ k.mT) * (strength * decay_between)
    solve = partial(torch.linalg.solve_triangular, overlaps, upper=False, unitriangular=True)
    from_values = solve(strength * in_chunks(value))
    from_state = solve(k * (strength * log_decay.exp()))

    reads_writes = (q @ k.mT) * decay_between
    reads_state = q * log_decay.exp()
    whole_decay = log_decay[..., -1:, :]
    keys_at_end = (k * (whole_decay - log_decay).exp()).mT

    state = k.new_zeros(batch, heads, key.shape[3], value.shape[3]) if initial_state is None else initial_state.float()
    outputs = []
    # Iterating unbinds each tensor once. Indexing would cost a full-size gradient for every chunk.
    chunks = zip(from_values, from_state, reads_state, reads_writes, keys_at_end, whole_decay.exp(), strict=True)
    for values, correction, of_state, of_writes, keys, decay in chunks:
        writes = values - correction @ state  # (B, H, C, V)
        outputs.append((of_state @ state + of_writes @ writes).to(query.dtype))
        state = decay * state + keys @ writes
    return torch.cat(outputs, 2)[:, :, :length].transpose(1, 2), state


def _obstacle(device: torch.device) -> str | None:
    """Why flash-linear-attention cannot serve here, if it cannot."""
    if device.type != "cuda":
        return "no GPU"
    if not importlib.util.find_spec("fla"):
        return "`pip install '.[gpu]'` makes it faster"
    generation, _ = torch.cuda.get_device_capability(device)
    if generation < 8:
        return "this GPU is too old for Triton"
    if generation == 9 and Version(metadata.version("triton")) < Version("3.7.1"):
        return "on this GPU flash-linear-attention needs Triton 3.7.1 or later"
    return None


def _with_our_rule(module: Any, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """One layer's forward pass. Its module in transformers has our function only for so long."""
    usual = {name: vars(module)[name] for name in REPLACED}
    vars(module).update(dict.fromkeys(REPLACED, gated_delta_rule))
    try:
        return forward(*args, **kwargs)
    finally:
        vars(module).update(usual)


def choose_path(model: Any, device: torch.device) -> list[str]:
    """Returns a description of the path, or none for a model without linear attention."""
    layers = [module for name, module in model.named_modules() if name.endswith(".linear_attn")]
    if not layers:
        return []
    obstacle = _obstacle(device)
    if not obstacle:
        return ["flash-linear-attention"]
    for layer in layers:
        layer.forward = partial(_with_our_rule, sys.modules[type(layer).__module__], layer.forward)
    return [f"linear attention in PyTorch ({obstacle})"]
