from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F

from topofuse.model.inputs import Sample


def _shared_tokens(group: Sequence[Sample]) -> int:
    """How far all agree. It ends before any token that predicts an answer, which each question needs for itself."""
    most = min(int(sample.answer.nonzero().min()) - 1 for sample in group)
    ids = torch.stack([sample.ids[:most] for sample in group])
    return int((ids == ids[0]).all(0).cumprod(0).sum())


def pack(about_one_clip: Sequence[Sample], max_tokens: int) -> list[Sample]:
    """Samples with the same frames as one sequence: the tokens they share, then the rest of each.

    A new sequence begins where that would pass `max_tokens`, or where the text ahead of the frames differs.
    """
    groups: list[list[Sample]] = []
    for sample in about_one_clip:
        for group in groups:
            shared = _shared_tokens([*group, sample])
            length = shared + sum(len(member.ids) - shared for member in (*group, sample))
            if shared >= max(sample.cut, group[0].cut) and length <= max_tokens:
                group.append(sample)
                break
        else:
            groups.append([sample])
    return [_join(group) if len(group) > 1 else group[0] for group in groups]


def _join(group: Sequence[Sample]) -> Sample:
    first, shared = group[0], _shared_tokens(group)
    ids, answer, visual = (
        torch.cat([getattr(first, name)[:shared], *(getattr(sample, name)[shared:] for sample in group)])
        for name in ("ids", "answer", "visual")
    )
    starts = tuple(accumulate((len(sample.ids) - shared for sample in group[:-1]), initial=shared))
    scene = first.objects  # pooled ahead of the question, so the same for all
    scene = scene and replace(scene, weights=F.pad(scene.weights, (0, len(ids) - len(first.ids))))
    return replace(first, ids=ids, answer=answer, visual=visual, objects=scene, starts=starts)
