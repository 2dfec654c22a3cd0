"""Samples padded into one batch on the device.

Axes: B samples, T tokens, M answer tokens, N visual tokens, n objects, D the decoder's width.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from topofuse.backbones.base import Backbone
from topofuse.fusion import Patches
from topofuse.model.inputs import Objects, Sample


@dataclass
class Batch:
    """Attention is causal, so padding on the right needs no mask."""

    samples: Sequence[Sample]  # what it was made from, on the CPU
    ids: Tensor  # (B, T)
    positions: Tensor  # (..., B, T)
    visual: Tensor  # bool (B, T)
    predictors: Tensor  # (M,) indices into B*T: the tokens whose next token is in the loss
    targets: Tensor  # (M,) those next tokens
    objects: Objects
    questions: Tensor  # (B,) how many questions each row holds: more than one in a pack
    mask: Tensor | None  # bool: (B, T), False at padding on the left; or with packs (B, 1, T, T), who sees whom
    vision: Tensor  # (N, D), the vision tower's output for each visual token, and D more for each deep level
    geometry: list[Patches] = field(default_factory=list)  # one per sample, on a fused model
    start: tuple[int, Tensor] | None = None  # the layer to begin at, and the state (B, T, D) that enters it

    def _tokens(self, part: slice) -> "Batch":
        return replace(self, ids=self.ids[:, part], positions=self.positions[..., part], visual=self.visual[:, part])

    def head(self, cut: int) -> "Batch":
        """For a batch of one row: the tokens before `cut`, which lies after its frames and before its questions."""
        return replace(self._tokens(slice(cut)), mask=None)

    def tail(self, cut: int) -> "Batch":
        """The other tokens, to be run against the keys of `head`."""
        mask = None if self.mask is None else self.mask[:, :, cut:]
        return replace(self._tokens(slice(cut, None)), mask=mask, geometry=[])


def _stack(rows: Sequence[Tensor], pad_left: bool) -> Tensor:
    """Rows (..., T) of different lengths, padded with zeros: (..., B, T)."""
    length = max(row.shape[-1] for row in rows)
    padded = []
    for row in rows:
        gap = length - row.shape[-1]
        padded.append(F.pad(row, (gap, 0) if pad_left else (0, gap)))
    return torch.stack(padded, -2)


def _stack_objects(samples: Sequence[Sample], length: int) -> Objects:
    """The objects of all samples, padded with invalid ones."""
    most = max([len(sample.objects.valid) for sample in samples if sample.objects], default=1)
    weights = torch.zeros(len(samples), most, length)
    coords = torch.zeros(len(samples), most, 3)
    valid = torch.zeros(len(samples), most, dtype=torch.bool)
    for row, sample in enumerate(samples):
        if sample.objects:
            count, tokens = sample.objects.weights.shape
            weights[row, :count, :tokens] = sample.objects.weights
            coords[row, :count] = sample.objects.coords
            valid[row, :count] = sample.objects.valid
    return Objects(weights, coords, valid)


def _position_shifts(pack: Sample) -> Tensor:
    """(T,): how much earlier each token of a pack would stand if its question were the only one."""
    by_segment = [0] + [start - pack.starts[0] for start in pack.starts]
    return torch.tensor(by_segment)[pack.segments]


def pad(backbone: Backbone, stock: Any, samples: Sequence[Sample], pad_left: bool = False) -> Batch:
    """The samples' tokens and objects on the stock model's device. The encoders' features are not in it yet."""

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(stock.device, non_blocking=True)

    ids = _stack([sample.ids for sample in samples], pad_left)
    visual = _stack([sample.visual for sample in samples], pad_left)
    answer = _stack([sample.answer for sample in samples], pad_left)
    answer_indices = answer.flatten().nonzero()[:, 0]  # (M,)

    # On the right, positions run on through the padding, because transformers takes a restart for a packed sample.
    rows = [sample.ids for sample in samples] if pad_left else list(ids)
    each = [backbone.positions(stock, row, sample.layout) for row, sample in zip(rows, samples, strict=True)]
    positions = _stack(each, pad_left)

    mask = None
    if pad_left:
        mask = moved(_stack([torch.ones_like(sample.answer) for sample in samples], pad_left))
    if any(sample.starts for sample in samples):
        # Each question of a pack takes the positions that it would have alone, and sees the shared tokens and itself.
        positions = positions - _stack([_position_shifts(sample) for sample in samples], pad_left)
        segment = moved(_stack([sample.segments for sample in samples], pad_left))[:, None, None]  # (B, 1, 1, T)
        mask = ((segment == 0) | (segment == segment.mT)).tril()

    objects = _stack_objects(samples, ids.shape[1])
    return Batch(
        samples=samples,
        ids=moved(ids),
        positions=moved(positions),
        visual=moved(visual),
        predictors=moved(answer_indices - 1),
        targets=moved(ids.flatten()[answer_indices]),
        objects=Objects(moved(objects.weights), moved(objects.coords), moved(objects.valid)),
        questions=moved(torch.tensor([sample.questions for sample in samples])),
        mask=mask,
        vision=torch.empty(0, backbone.width, device=stock.device, dtype=stock.dtype),
    )
