"""Packs: several questions about one clip as one sequence, so that the clip's tokens run once for them all."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from topofuse.model.inputs import Sample


def _read_outs(group: Sequence[Sample]) -> list[Tensor]:
    """Each sample's, or none if no sample has any."""
    widths = [sample.read_out.shape[1] for sample in group if sample.read_out is not None]
    if not widths:
        return []
    return [
        torch.full((len(sample.ids), widths[0]), torch.nan) if sample.read_out is None else sample.read_out
        for sample in group
    ]


def _shared_tokens(group: Sequence[Sample]) -> int:
    """How far all agree. It ends before any token that is in a loss, which each question needs for itself."""
    first_answers = [int(sample.answer.int().argmax()) for sample in group]  # 0 for a sample with no answer
    most = max(min(first_answers) - 1, 0)
    ids = torch.stack([sample.ids[:most] for sample in group])  # (samples, most)
    agree = (ids == ids[0]).all(0)
    for read_out in _read_outs(group):
        agree &= read_out[:most].isnan().all(1)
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
    read_outs = _read_outs(group)
    return replace(
        first,
        ids=ids,
        answer=joined([sample.answer for sample in group]),
        visual=joined([sample.visual for sample in group]),
        objects=objects,
        starts=tuple(starts),
        read_out=joined(read_outs) if read_outs else None,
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
