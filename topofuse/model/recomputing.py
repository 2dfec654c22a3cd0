"""Activation checkpointing: a decoder layer keeps only its input, and runs again in the backward pass.

That costs a third more arithmetic, and short rows need none of it. So on a GPU a layer keeps its activations where
there is ample room for them. The gradient is the same either way.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from typing import NamedTuple, Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

FULLEST = 0.75  # of the memory; the rest is for fragmentation, and for ZeRO-2's buckets
BYTES_PER_LOGIT = 16  # in float32: itself, its log-softmax, and the gradients of both
LAYERS_OF_ROOM = 4  # one to keep, and three for a later layer to run again and to form its gradients


class Memory(Protocol):
    """In bytes."""

    def used(self) -> int: ...

    def capacity(self) -> int: ...


class GpuMemory(NamedTuple):
    device: torch.device

    def used(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def capacity(self) -> int:
        """Without what other processes hold."""
        free, _ = torch.cuda.mem_get_info(self.device)
        return free + torch.cuda.memory_reserved(self.device)


class Recomputing:
    """Without a `memory` to go by, every layer runs again. `reserved` is what the weights' gradients may yet take.

    This wraps each layer's `forward`, so hooks stay outside it and run once. Some versions of transformers' own
    checkpointing replay them.
    """

    def __init__(self, memory: Memory | None = None, reserved: int = 0) -> None:
        self.memory = memory
        self.reserved = reserved
        self.logits = 0  # how many the present pass will form
        self.longest = 0  # the most tokens in a pass that has been measured
        self.activations = 0  # the most bytes that a layer has needed

    def wrap(self, layers: Iterable[nn.Module]) -> None:
        for layer in layers:
            layer.forward = partial(self._forward, layer.forward)

    def _has_room(self, tokens: int) -> bool:
        """Nothing is extrapolated: a pass that is longer than any before it runs again, and is measured as it does."""
        if not self.memory or tokens > self.longest:
            return False
        needed = LAYERS_OF_ROOM * self.activations * tokens / self.longest
        return (
            self.memory.used() + self.reserved + BYTES_PER_LOGIT * self.logits + needed
            <= FULLEST * self.memory.capacity()
        )

    def _forward(self, forward: Callable[..., Tensor], hidden: Tensor, **options: object) -> Tensor:
        tokens = hidden.shape[:-1].numel()
        if not torch.is_grad_enabled() or self._has_room(tokens):
            return forward(hidden, **options)
        calls = count()

        def measured(hidden: Tensor) -> Tensor:
            if not self.memory or not next(calls):  # only the second call keeps activations
                return forward(hidden, **options)
            before = self.memory.used()
            try:
                return forward(hidden, **options)
            finally:  # PyTorch ends that call with an exception, as soon as it has what it needs
                self.activations = max(self.activations, self.memory.used() - before)
                self.longest = max(self.longest, tokens)

        return torch.utils.checkpoint.checkpoint(measured, hidden, use_reentrant=False)
