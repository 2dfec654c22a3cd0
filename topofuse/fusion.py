"""SpatialStack's layered fusion (Eq. 1-10): one merger per (geometry layer, decoder layer), added at visual tokens."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from topofuse.kernels.scatter_add import masked_scatter_add
from topofuse.kernels.window_merge import window_merge


@dataclass(frozen=True)
class FusionConfig:
    pairs: list[tuple[int, int]]  # (geometry layer, decoder layer whose output gets it); -1 is before layer 0
    merge: int = 2  # s: a window of s x s patches belongs to one visual token
    width: int = 4096  # of the mergers' hidden layer
    norm: Literal["rms", "layer"] = "rms"  # of each patch: the paper's RMSNorm, or the released code's LayerNorm

    @classmethod
    def last_layer_of(cls, encoder_depth: int) -> "FusionConfig":
        """For reading an encoder's last layer on the grid that fusion would use."""
        return cls([(encoder_depth - 1, 0)])

    def patch_grid(self, token_grid: tuple[int, int]) -> tuple[int, int]:
        """The one rule that aligns the two encoders: the patches (h, w) under a frame's grid of visual tokens."""
        rows, columns = token_grid
        return rows * self.merge, columns * self.merge


@dataclass
class Patches:
    """The geometry encoder's output for one sample."""

    tokens: list[Tensor]  # for each pair, (S, skip + h*w, C)
    grid: tuple[int, int]  # (h, w)
    skip: int  # special tokens in front of each frame's patches


class Merger(nn.Module):
    def __init__(self, config: FusionConfig, geometry_width: int, decoder_width: int) -> None:
        super().__init__()
        self.norm = nn.Parameter(torch.ones(geometry_width))
        self.norm_bias = nn.Parameter(torch.zeros(geometry_width)) if config.norm == "layer" else None
        self.up = nn.Linear(config.merge**2 * geometry_width, config.width)
        self.down = nn.Linear(config.width, decoder_width)
        nn.init.zeros_(self.down.weight)  # so that step 0 is exactly the base model
        nn.init.zeros_(self.down.bias)

    def forward(self, windows: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(windows)))  # Eq. 7: (N, s*s*C) -> (N, D)


class Fusion(nn.Module):
    def __init__(self, config: FusionConfig, geometry_width: int, decoder_width: int) -> None:
        super().__init__()
        self.config = config
        self.mergers = nn.ModuleList(Merger(config, geometry_width, decoder_width) for _ in config.pairs)

    @contextmanager
    def injected(self, layers: Sequence[nn.Module], batch: Sequence[Patches], visual: Tensor) -> Iterator[None]:
        """Inside this block, a pass through `layers` adds the batch's geometry where `visual` (B, T) is True.

        The mergers run even on a batch without images, on zero rows. ZeRO-2 reduces gradients in the order in which
        they arrive, so every rank has to build the same graph.
        """

        def add(index: int, hidden: Tensor) -> Tensor:
            merger = self.mergers[index]
            assert isinstance(merger, Merger)
            # Eq. 1-6: each visual token's window of patches, normalised and side by side.
            merge = partial(window_merge, merge=self.config.merge, norm=self.config.norm, bias=merger.norm_bias)
            parts = [merge(x.tokens[index], merger.norm, x.grid, skip=x.skip) for x in batch]
            windows = parts[0] if len(parts) == 1 else torch.cat(parts)  # (N, s*s*C)
            return masked_scatter_add(hidden, merger(windows), visual)  # Eq. 9-10

        def before(index: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return add(index, inputs[0]), *inputs[1:]

        def after(index: int, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return add(index, output)

        with ExitStack() as hooks:
            for index, (_, layer) in enumerate(self.config.pairs):
                if layer < 0:
                    hooks.enter_context(layers[0].register_forward_pre_hook(partial(before, index)))
                else:
                    hooks.enter_context(layers[layer].register_forward_hook(partial(after, index)))
            yield
