"""Samples as the decoder takes them: joined into packs, and padded into one batch on the device.

Axes: B samples, T tokens, M answer tokens, N visual tokens, n objects, D the decoder's width.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from topofuse.backbones.base import Backbone
from topofuse.fusion import Geometry
from topofuse.model.inputs import Objects, Sample

# --- Batches ---
#
# Axes: B samples, T tokens, M answer tokens, N visual tokens, n objects, D the decoder's width.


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
    per_token: dict[
        str, Tensor
    ]  # (B, T, k) by name, NaN where there is no target; any other name gives (B, T, 1) of NaN
    geometry: Geometry = field(default_factory=dict)  # on a fused model
    start: tuple[int, Tensor] | None = None  # the layer to begin at, and the state (B, T, D) that enters it
    is_last: bool = True  # in training, whether the optimiser steps after it

    def _tokens(self, part: slice) -> "Batch":
        return replace(self, ids=self.ids[:, part], positions=self.positions[..., part], visual=self.visual[:, part])

    def head(self, cut: int) -> "Batch":
        """For a batch of one row: the tokens before `cut`, which lies after its frames and before its questions."""
        return replace(self._tokens(slice(cut)), mask=None)

    def tail(self, cut: int) -> "Batch":
        """The other tokens, to be run against the keys of `head`."""
        mask = None if self.mask is None else self.mask[:, :, cut:]
        return replace(self._tokens(slice(cut, None)), mask=mask, geometry={})


def _stack(rows: Sequence[Tensor], pad_left: bool, fill: float = 0) -> Tensor:
    """Rows (..., T) of different lengths, padded to one: (..., B, T)."""
    length = max(row.shape[-1] for row in rows)
    padded = []
    for row in rows:
        gap = length - row.shape[-1]
        padded.append(F.pad(row, (gap, 0) if pad_left else (0, gap), value=fill))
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

    # A rank whose samples have no target must still build the same graph as the others, so every name gives a tensor.
    per_token: dict[str, Tensor] = defaultdict(partial(torch.full, (*ids.shape, 1), torch.nan, device=stock.device))
    for name, targets in _per_token(samples).items():
        per_token[name] = moved(_stack([rows.T for rows in targets], pad_left, torch.nan).permute(1, 2, 0))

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
        per_token=per_token,
    )


# --- Packs: several questions about one clip as one sequence, so that the clip's tokens run once for them all ---


def _per_token(samples: Sequence[Sample]) -> dict[str, list[Tensor]]:
    """For each name that some sample has targets for, every sample's (T, k). One that has none gets NaN."""
    found: dict[str, list[Tensor]] = {}
    for name, example in {name: rows for sample in samples for name, rows in sample.per_token.items()}.items():
        found[name] = []
        for sample in samples:
            shape = (len(sample.ids), example.shape[-1])
            rows = sample.per_token.get(name, torch.full(shape, torch.nan))
            if rows.shape != shape or not rows.is_floating_point():
                problem = f"per_token[{name!r}] is {rows.dtype} {tuple(rows.shape)}"
                raise ValueError(f"{problem}, and must be floating point {shape}: a row for each token")
            found[name].append(rows)
    return found


def _shared_tokens(group: Sequence[Sample]) -> int:
    """How far all agree. It ends before any token that is in a loss, which each question needs for itself."""
    first_answers = [int(sample.answer.int().argmax()) for sample in group]  # 0 for a sample with no answer
    most = max(min(first_answers) - 1, 0)
    ids = torch.stack([sample.ids[:most] for sample in group])  # (samples, most)
    agree = (ids == ids[0]).all(0)

    # A target on the frames belongs to the clip, and is shared if all have it alike. A later one is a question's own.
    after_frames = torch.arange(most) >= group[0].cut
    for rows in _per_token(group).values():
        targets = torch.stack([of_sample[:most] for of_sample in rows])  # (samples, most, k)
        agree &= torch.isclose(targets, targets[0], rtol=0, atol=0, equal_nan=True).all(2).all(0)
        agree &= ~(after_frames & targets.isfinite().any(2).any(0))
    return int(agree.cumprod(0).sum())


def _fits(group: Sequence[Sample], max_tokens: int) -> bool:
    """Whether these samples share all their frames' tokens, and are short enough together."""
    shared = _shared_tokens(group)
    length = shared + sum(len(sample.ids) - shared for sample in group)
    return all(shared >= sample.cut for sample in group) and length <= max_tokens


def _join(group: Sequence[Sample]) -> Sample:
    first = group[0]
    shared = _shared_tokens(group)

    def joined(rows: list[Tensor]) -> Tensor:
        return torch.cat([rows[0][:shared], *(row[shared:] for row in rows)])

    starts = [shared]
    for sample in group[:-1]:
        starts.append(starts[-1] + len(sample.ids) - shared)
    ids = joined([sample.ids for sample in group])

    objects = first.objects  # they are pooled ahead of the question, so they are the same for all
    if objects:
        objects = replace(objects, weights=F.pad(objects.weights, (0, len(ids) - len(first.ids))))
    return replace(
        first,
        ids=ids,
        answer=joined([sample.answer for sample in group]),
        visual=joined([sample.visual for sample in group]),
        objects=objects,
        starts=tuple(starts),
        per_token={name: joined(rows) for name, rows in _per_token(group).items()},
    )


def pack(about_one_clip: Sequence[Sample], max_tokens: int) -> list[Sample]:
    """Samples with the same frames as one sequence: the tokens they share, then the rest of each.

    A new sequence begins where that would pass `max_tokens`, or where the text ahead of the frames differs.
    """
    groups: list[list[Sample]] = []
    for sample in about_one_clip:
        for group in groups:
            if _fits([*group, sample], max_tokens):
                group.append(sample)
                break
        else:
            groups.append([sample])
    return [_join(group) if len(group) > 1 else group[0] for group in groups]
