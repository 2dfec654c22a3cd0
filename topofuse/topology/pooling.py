"""Which tokens stand for each object of a scene: the weights that the Dirichlet kernel and the probes pool with.

mask    an object is the visual tokens that its mask covers (Eq. 1-2)
names   an object is the last token of its name, in a list that follows the frames (Appendix I.2)
tokens  each visual token is an object of its own, placed by depth

Axes: n objects, S frames, T tokens, L layers, D the decoder's width.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from topofuse.backbones.base import Backbone, Layout
from topofuse.common import files
from topofuse.common.errors import UserError
from topofuse.data.points import DEPTH, WORLD, measure_tokens
from topofuse.data.scenes import Clip, is_structure
from topofuse.kernels.dirichlet import MAX_OBJECTS, MIN_OBJECTS
from topofuse.model.inputs import Objects, Sample, about_clip, ask_again, tokens_at
from topofuse.model.vlm import Vlm

NO_OBJECT = -1  # the index of a row that only fills a place


@dataclass(frozen=True)
class Pooling:
    pool: str  # mask, names or tokens
    threshold: float  # the fraction of a token that a mask must cover
    frames: int | None  # the most of a clip's frames; None is all
    seed: int = 0  # draws the tokens, where a clip has more than the kernel takes


@dataclass
class PooledObjects:
    """What the rows of one clip's pooled vectors stand for."""

    valid: Tensor  # bool (n,)
    index: Tensor  # (n,) into the scene's objects, or into `token_grid`
    token_grid: Tensor | None = None  # only where tokens are the objects: see `measure_tokens`

    def coords(self, clip: Clip) -> np.ndarray:
        """Where each row is in the world: (n, 3)."""
        if self.token_grid is None:
            places = np.array(clip.coords).reshape(-1, 3)
        else:
            places = self.token_grid.flatten(0, 2)[:, WORLD].double().numpy()
        return np.vstack([places, np.zeros(3)])[self.index.numpy()]  # NO_OBJECT takes the row of zeros


def no_objects() -> PooledObjects:
    return PooledObjects(torch.tensor([False]), torch.tensor([NO_OBJECT]))


def check_depth(clips: Sequence[Clip], pooling: Pooling) -> None:
    if pooling.pool == "tokens" and not any(clip.has_depth for clip in clips):
        raise UserError("--pool tokens needs depth, and no clip has any; import scans that do, or render with --depth")


# --- Masks ---


def coverage(backbone: Backbone, masks: Sequence[Image.Image], objects: Sequence[int], layout: Layout) -> Tensor:
    """The fraction of the pixels feeding each token that belong to each of these objects: (n, slots, cells)."""
    views = backbone.view(masks, layout.video, masks=True)
    if len(views) % layout.stride:
        views.append(views[-1])
    values = torch.from_numpy(np.stack([np.asarray(view, np.int32) for view in views]))  # (S, H, W)
    rows = backbone.footprint(layout, 0, values.shape[1])  # (rows, H)
    columns = backbone.footprint(layout, 1, values.shape[2])  # (columns, W)
    covered = torch.stack([rows @ (values == index + 1).float() @ columns.T for index in objects])
    return covered.view(len(objects), layout.slots, layout.stride, layout.cells).mean(2)


def mask_weights(covered: Tensor, threshold: float) -> Tensor:
    """Eq. 1-2 as weights (n, slots * cells). An object that passes the threshold nowhere gets none.

    An object is averaged over the slots in which it passes. Counting the others as zeros would scale its vector by
    how often it is seen.
    """
    covered = covered * (covered >= threshold - 1e-6)  # a full cell may add up to just under 1
    totals = covered.sum(2, keepdim=True)  # (n, slots, 1)
    slots_passed = (totals > 0).sum(1, keepdim=True)  # (n, 1, 1)
    return (covered / totals.clamp(min=1e-12) / slots_passed.clamp(min=1)).flatten(1)


# --- Names ---


def name_list(clip: Clip, shown: Sequence[int]) -> tuple[str, dict[int, int]]:
    """The sentence that names these objects, in an order unrelated to position, and each object's last character.

    A name that several of them share is listed once. It stands for none of them.
    """
    uses = Counter(clip.names[index] for index in shown)
    index_of = {clip.names[index]: index for index in shown}
    text = "The scene contains:"
    ends = {}
    for number, name in enumerate(sorted(uses, key=lambda name: files.digest(clip.scene_id, name))):
        text += f", {name}" if number else f" {name}"
        if uses[name] == 1:
            ends[index_of[name]] = len(text) - 1
    return text + ".\n", ends


# --- Tokens ---


def _draw_tokens(grid: Tensor, rng: np.random.Generator) -> Tensor:
    """The flat indices of tokens that have a point: as many as the kernel takes, spread evenly over the slots."""
    has_point = grid[..., DEPTH].isfinite().flatten(1).numpy()  # (slots, cells)
    # The slots take turns, each giving its tokens in a random order. A random fraction settles who goes first.
    turn = np.full(has_point.shape, np.inf)
    for slot, cells in enumerate(has_point):
        turn[slot, cells] = rng.permutation(cells.sum()) + rng.random(cells.sum())
    count = min(MAX_OBJECTS, has_point.sum())
    chosen = np.argsort(turn.ravel(), kind="stable")[:count]
    return torch.from_numpy(np.sort(chosen))


# --- A clip as a sample ---


@dataclass
class _Shown:
    """What is the same for every question about a clip."""

    sample: Sample  # its frames
    objects: PooledObjects
    visual_weights: Tensor | None = None  # (n, visual tokens), unless the objects are names
    listing: str = ""
    name_ends: tuple[int, ...] = ()  # in `listing`, for each valid object


@lru_cache(maxsize=1)  # the questions of a pack come one after another
def _show(backbone: Backbone, clip: Clip, pooling: Pooling) -> _Shown:
    frames = clip.frames(pooling.frames)
    sample = about_clip(backbone, frames, "")
    visual_tokens = sample.layout.slots * sample.layout.cells

    if pooling.pool == "tokens":
        grid = measure_tokens(backbone, clip, pooling.frames, [frame.size for frame in frames], sample.layout)
        rng = np.random.default_rng([pooling.seed, zlib.crc32(clip.id.encode())])
        chosen = _draw_tokens(grid, rng)
        if len(chosen):
            objects = PooledObjects(torch.ones(len(chosen), dtype=torch.bool), chosen, grid)
            return _Shown(sample, objects, torch.nn.functional.one_hot(chosen, visual_tokens).float())
    if pooling.pool == "tokens" or not clip.objects:
        return _Shown(sample, no_objects(), torch.zeros(1, visual_tokens))

    # Where the kernel cannot take so many objects, those that fill most of the frames are kept.
    masks = clip.masks(pooling.frames)
    kept = clip.objects
    if len(kept) > MAX_OBJECTS:
        by_frame = [np.bincount(np.asarray(mask).ravel(), minlength=len(clip.names) + 1)[1:] for mask in masks]
        pixels = np.sum(by_frame, 0)
        largest_first = sorted(kept, key=lambda index: -pixels[index])
        kept = sorted(largest_first[:MAX_OBJECTS])

    if pooling.pool == "names":
        shown = [index for index in clip.shown(masks) if not is_structure(clip.names[index])]
        listing, ends = name_list(clip, shown)
        objects = PooledObjects(torch.tensor([index in ends for index in kept]), torch.tensor(kept))
        name_ends = tuple(ends[index] for index in kept if index in ends)
        return _Shown(sample, objects, listing=listing, name_ends=name_ends)
    weights = mask_weights(coverage(backbone, masks, kept, sample.layout), pooling.threshold)
    return _Shown(sample, PooledObjects(weights.any(1), torch.tensor(kept)), weights)


def scene_sample(
    backbone: Backbone, clip: Clip, pooling: Pooling, question: str = "", answer: str | None = None
) -> Sample:
    """A clip and a question, with each object's weights over the sample's tokens."""
    shown = _show(backbone, clip, pooling)
    question = shown.listing + question
    sample = ask_again(backbone, shown.sample, question, answer)

    valid = shown.objects.valid.clone()
    weights = torch.zeros(len(valid), len(sample.ids))  # (n, T)
    if shown.visual_weights is None:
        name_tokens = tokens_at(backbone, sample.layout, question, shown.name_ends)
        weights[valid, torch.tensor(name_tokens, dtype=torch.long)] = 1
    else:
        weights[:, sample.visual] = shown.visual_weights
    sample.objects = Objects(weights, torch.tensor(shown.objects.coords(clip)).float(), valid)
    return sample


def pooled_objects(backbone: Backbone, clip: Clip, pooling: Pooling) -> PooledObjects:
    """What the rows of `scene_sample(...).objects` stand for."""
    return _show(backbone, clip, pooling).objects


def ratio_count(sample: Sample) -> int:
    """A pack stands for several questions, so its ratio counts once for each. With too few objects it has none."""
    if sample.objects is None or sample.objects.valid.sum() < MIN_OBJECTS:
        return 0
    return sample.questions


@torch.no_grad()
def object_vectors(model: Vlm, sample: Sample, layers: Sequence[int]) -> Tensor:
    """In one pass, each object's vector at each of these layers: (L, n, D), on the CPU."""
    batch = model.collate([sample])
    _, states = model.states(batch, layers)
    return torch.cat([batch.objects.weights @ states[layer].float() for layer in layers]).cpu()
