"""Qwen3.5's linear attention: flash-linear-attention's kernels where they work, and a PyTorch form elsewhere.

transformers takes those kernels whenever their package imports, also where they fail. Its own PyTorch form has a
backward pass that is quadratic in the length. So our model gets the one below.

Axes: B samples, T tokens, H heads, K and V the channels of a key and a value, C the tokens of a chunk.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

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


def _with_rule(rule: Callable, layer: nn.Module, hidden: Tensor, **options: Any) -> Tensor:
    """One layer's own forward pass. Its module in transformers has `rule` only for so long."""
    module = vars(sys.modules[type(layer).__module__])
    usual = {name: module[name] for name in REPLACED}
    module.update(dict.fromkeys(REPLACED, rule))
    try:
        return type(layer).forward(layer, hidden, **options)
    finally:
        module.update(usual)


# --- Packs. No mask reaches a recurrent state, so each question starts from a copy of the shared tokens' state ---


@dataclass(frozen=True)
class Packs:
    """What a linear-attention layer gets in place of a mask."""

    edges: Sequence[Sequence[int]]  # for each row, where each question starts and then where the row ends


def hand_packs(packs: Packs, layer: nn.Module, inputs: tuple, options: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """A pre-hook for a decoder layer. As an argument, the packs are still there when the layer is recomputed."""
    return inputs, (options | {"attention_mask": packs} if hasattr(layer, "linear_attn") else options)


def _branching_rule(shared: int, questions: int, lead: int, *args: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """The rule over `shared` tokens, and then over equally long questions, whose first `lead` tokens it passes over."""
    inputs = [*args, options["g"], options["beta"]]
    ahead, state = gated_delta_rule(*(x[:, :shared] for x in inputs))
    rows = [x[0, shared:].unflatten(0, (questions, -1))[:, lead:] for x in inputs]
    query, key, value, g, beta = rows
    own, _ = gated_delta_rule(query, key, value, g, beta, state.expand(questions, -1, -1, -1))
    own = F.pad(own, (0, 0, 0, 0, lead, 0)).flatten(0, 1)
    return torch.cat([ahead, own[None]], 1), state


def _packed_row(layer: Any, hidden: Tensor, edges: Sequence[int]) -> Tensor:
    """(T, D) -> (T, D). Packs take the PyTorch form everywhere: no test has held flash-linear-attention's to them."""
    shared = edges[0]
    end = edges[-1]
    if shared == end:  # a row of one question
        output = _with_rule(gated_delta_rule, layer, hidden[None, :end])[0]
        return F.pad(output, (0, 0, 0, len(hidden) - end))

    # The convolution must see the shared tokens' last inputs ahead of each question, so those are repeated there.
    lead = layer.conv_kernel_size - 1
    context = F.pad(hidden[max(shared - lead, 0) : shared], (0, 0, max(lead - shared, 0), 0))
    spans = list(pairwise(edges))
    questions = pad_sequence([torch.cat([context, hidden[start:stop]]) for start, stop in spans], batch_first=True)
    spread = torch.cat([hidden[:shared], questions.flatten(0, 1)])

    output = _with_rule(partial(_branching_rule, shared, len(spans), lead), layer, spread[None])[0]
    by_question = output[shared:].unflatten(0, (len(spans), -1))
    own = [rows[lead : lead + stop - start] for rows, (start, stop) in zip(by_question, spans, strict=True)]
    return F.pad(torch.cat([output[:shared], *own]), (0, 0, 0, len(hidden) - end))


def _forward(layer: nn.Module, in_pytorch: bool, hidden_states: Tensor, **options: Any) -> Tensor:
    packs = options.get("attention_mask")
    if isinstance(packs, Packs):
        rows = zip(hidden_states, packs.edges, strict=True)
        return torch.stack([_packed_row(layer, hidden, edges) for hidden, edges in rows])
    if in_pytorch:
        return _with_rule(gated_delta_rule, layer, hidden_states, **options)
    return type(layer).forward(layer, hidden_states, **options)


def choose_path(model: Any, device: torch.device) -> list[str]:
    """Returns a description of the path, or none for a model without linear attention."""
    layers = [module for name, module in model.named_modules() if name.endswith(".linear_attn")]
    if not layers:
        return []
    obstacle = _obstacle(device)
    for layer in layers:
        layer.forward = partial(_forward, layer, bool(obstacle))
    return [f"linear attention in PyTorch ({obstacle})" if obstacle else "flash-linear-attention"]
