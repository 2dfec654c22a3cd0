"""What every fusion operator shares: its interface, and the hooks that run it inside the decoder.

The operator itself is `LayeredFusion`, in train_fusion.py.

Axes: B samples, T tokens, S frames, (h, w) patches of a frame, C the encoder's width, D the decoder's.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

WINDOW = 2  # a window of this many patches across and down lies under each visual token


def patch_grid(token_grid: tuple[int, int]) -> tuple[int, int]:
    """The one rule that aligns the two encoders: the patches (h, w) under a frame's grid of visual tokens."""
    rows, columns = token_grid
    return rows * WINDOW, columns * WINDOW


@dataclass
class Patches:
    """One layer of the geometry encoder, for one sample. A sample of text alone has no frames."""

    tokens: Tensor  # (S, skip + h*w, C)
    grid: tuple[int, int]  # (h, w)
    skip: int  # special tokens in front of each frame's patches


Geometry = dict[int, list[Patches]]  # by the encoder's layer, one for each sample of a batch


class Fusion(nn.Module):
    """The base of an operator. A checkpoint rebuilds one as `cls(geometry_width, decoder_width, pairs, **settings)`.

    A pair is (geometry layer, decoder layer), where decoder layer -1 is the input of layer 0.
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        fusion = super().__new__(cls)
        vars(fusion)["_made_with"] = arguments, keywords
        return fusion

    def __init__(self, pairs: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.pairs = [(geometry_layer, decoder_layer) for geometry_layer, decoder_layer in pairs]
        self.geometry_layers = sorted({layer for layer, _ in self.pairs})
        self.decoder_layers = sorted({layer for _, layer in self.pairs})

    @property
    def settings(self) -> dict[str, Any]:
        """All that its constructor was given after the pairs, defaults included, so that none can go unrecorded."""
        arguments, keywords = vars(self)["_made_with"]
        bound = inspect.signature(self.__init__).bind(*arguments, **keywords)  # type: ignore[misc]
        bound.apply_defaults()
        settings: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            kind = bound.signature.parameters[name].kind
            if kind == inspect.Parameter.VAR_KEYWORD:
                settings |= value
            elif kind == inspect.Parameter.VAR_POSITIONAL:
                settings |= {f"argument {number}": entry for number, entry in enumerate(value)}
            else:
                settings[name] = value
        return dict(list(settings.items())[3:])

    def forward(self, layer: int, hidden: Tensor, visual: Tensor, geometry: Geometry) -> Tensor:
        """Gets the output (B, T, D) of each of `decoder_layers`, and returns what the next layer is to see."""
        raise NotImplementedError

    @contextmanager
    def injected(self, layers: Sequence[nn.Module], geometry: Geometry, visual: Tensor) -> Iterator[None]:
        """Inside this block, a pass through the decoder's `layers` goes through the operator too.

        It runs even on a batch without images. ZeRO-2 reduces gradients in the order in which they arrive, so every
        rank has to build the same graph.
        """

        def before(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return self(-1, inputs[0], visual, geometry), *inputs[1:]

        def after(layer: int, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return self(layer, output, visual, geometry)

        with ExitStack() as hooks:
            for layer in self.decoder_layers:
                if layer < 0:
                    hooks.enter_context(layers[0].register_forward_pre_hook(before))
                else:
                    hooks.enter_context(layers[layer].register_forward_hook(partial(after, layer)))
            yield
