"""Which tokens stand for each object of a scene: the weights that the Dirichlet kernel and the probes pool with."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from topofuse.backbones.base import Backbone, Layout
from topofuse.common import files
from topofuse.data.scenes import Clip
from topofuse.kernels.dirichlet import MIN_OBJECTS
from topofuse.model.inputs import Objects, Sample, about_clip, ask_again, tokens_at


def coverage(backbone: Backbone, masks: Sequence[Image.Image], objects: int, layout: Layout) -> Tensor:
    """The share of the pixels feeding each token that belong to each object: (n, slots, cells)."""
    views = backbone.view(masks, layout.video, masks=True)
    views += views[-1:] * (len(views) % layout.stride)
    labels = torch.from_numpy(np.stack([np.asarray(view, np.int32) for view in views]))  # (S, H, W)
    rows, columns = (backbone.footprint(layout, axis, labels.shape[1 + axis]) for axis in (0, 1))
    covered = torch.stack([rows @ (labels == index + 1).float() @ columns.T for index in range(objects)])
    return covered.view(objects, layout.slots, layout.stride, layout.cells).mean(2)


def mask_weights(covered: Tensor, threshold: float) -> Tensor:
    """Eq. 1-2 as weights (n, slots * cells). An object that passes the threshold nowhere gets none.

    An object is averaged over the slots in which it passes. Counting the others as zeros would scale its vector by
    how often it is seen.
    """
    covered = covered * (covered >= threshold - 1e-6)  # a full cell may add up to just under 1
    totals = covered.sum(2, keepdim=True)  # (n, slots, 1)
    return (covered / totals.clamp(min=1e-12) / (totals > 0).sum(1, keepdim=True).clamp(min=1)).flatten(1)


def name_list(clip: Clip, shown: Sequence[int]) -> tuple[str, dict[int, int]]:
    """The sentence that names these objects, in an order unrelated to position, and each name's last character."""
    text = "The scene contains:"
    ends: dict[int, int] = {}
    for index in sorted(shown, key=lambda index: files.digest(clip.scene_id, clip.names[index])):
        text += f"{',' if ends else ''} {clip.names[index]}"
        ends[index] = len(text) - 1
    return text + ".\n", ends


@lru_cache(maxsize=1)  # the questions of a pack come one after another
def _seen(
    backbone: Backbone, clip: Clip, frames: int | None, pool: str, threshold: float
) -> tuple[Sample, list[int], Tensor | None]:
    """What does not depend on the question: the frames, the objects they show, and the weights on visual tokens."""
    masks, seen = clip.masks(frames), about_clip(backbone, clip.frames(frames), "")
    if pool == "names":
        return seen, clip.shown(masks), None
    return seen, [], mask_weights(coverage(backbone, masks, len(clip.names), seen.layout), threshold)


def scene_sample(
    backbone: Backbone, clip: Clip, frames: int | None, pool: str, threshold: float, question: str = "",
    answer: str | None = None,
) -> Sample:  # fmt: skip
    """A clip and a question, with each object's weights: over its visual tokens, or on its name in the prompt."""
    seen, shown, on_tokens = _seen(backbone, clip, frames, pool, threshold)
    if on_tokens is None:
        listing, ends = name_list(clip, shown)
        question = listing + question
    sample = ask_again(backbone, seen, question, answer)
    weights = torch.zeros(len(clip.names), len(sample.ids))
    if on_tokens is None:
        weights[list(ends), tokens_at(backbone, sample.layout, question, list(ends.values()))] = 1
    else:
        weights[:, sample.visual] = on_tokens
    sample.objects = Objects(weights, torch.tensor(clip.coords), weights.any(1))
    return sample


def counts(sample: Sample) -> int:
    """How many ratios a sample stands for: one for each of its questions, if its scene has enough valid objects."""
    return sample.questions * (sample.objects is not None and int(sample.objects.valid.sum()) >= MIN_OBJECTS)
