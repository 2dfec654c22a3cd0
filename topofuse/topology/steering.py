"""Appendix C: push an object's tokens as if it had moved, and see what later layers and the answer do.

Axes: C clips, n objects, A sizes of push, P pushes, T tokens, D the decoder's width.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from topofuse.benchmarks.synspat import REPLY_WITH_MAP
from topofuse.common.errors import UserError
from topofuse.data.answers import MAP_LINE, RELATIONS
from topofuse.data.cameras import floor_axes
from topofuse.data.scenes import Clip, spoken
from topofuse.kernels.dirichlet import MIN_OBJECTS
from topofuse.model import decoding
from topofuse.model.inputs import Sample, answer_frame
from topofuse.model.vlm import Vlm
from topofuse.topology.pooling import NO_OBJECT, PooledObjects
from topofuse.topology.probes import ground_truth, ridge

WORLD_AXES = ("x", "y")
CAMERA_AXES = ("right", "ahead")
AXIS_INDEX = {"x": 0, "y": 1, "right": 0, "ahead": 1}


@dataclass
class Readout:
    """Probes for an object's coordinates, which are centred in its scene and divided by the scene's width."""

    weights: Tensor  # (layers, D, 3), from the pushed layer on
    axis: int  # the coordinate that is pushed
    held_out_r2: float  # of that coordinate, at the pushed layer

    def pushes(self, alphas: Sequence[float], rng: np.random.Generator, along: Tensor | None = None) -> Tensor:
        """(1 + 2A, D): no push, each alpha along a direction, and each alpha along a random control of its length.

        The direction is `along` (D,), or else the shortest that moves this axis's readout alone.
        """
        inverse = torch.linalg.pinv(self.weights[0])  # (3, D): row a moves readout a by one, and the others not at all
        if along is None:
            along = inverse[self.axis]
        noise = torch.from_numpy(rng.standard_normal(len(along)))
        control = noise - noise @ self.weights[0] @ inverse  # unreadable to this layer's probe
        control = control * along.norm() / control.norm()
        sizes = torch.tensor(alphas)[:, None]
        return torch.cat([torch.zeros_like(along)[None], sizes * along, sizes * control])


def _places(
    clips: Sequence[Clip], objects: Sequence[PooledObjects], held_out: range, axis: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The coordinates (C, n, 3) that a Readout reads; the objects to fit on, and those held out, each bool (C, n)."""
    truth = ground_truth(clips, objects, torch.device("cpu"))
    coords = truth.coords if axis in WORLD_AXES else truth.position
    targets = torch.zeros_like(coords)
    for number, found in enumerate(objects):
        rows = (found.index != NO_OBJECT).nonzero()[:, 0]
        if not len(rows):
            continue
        points = coords[number, rows]
        width = (points.amax(0) - points.amin(0)).max().clamp(min=1e-6)
        targets[number, rows] = (points - points.mean(0)) / width

    held = torch.tensor([number in held_out for number in range(len(clips))])
    held_places = {clips[number].place for number in held_out}
    training = torch.tensor([clip.split == "train" and clip.place not in held_places for clip in clips])
    fit = truth.valid & training[:, None]
    if fit.sum() < MIN_OBJECTS:
        raise UserError("too few training objects are valid to fit a position probe")
    return targets, fit, truth.valid & held[:, None]


def displacement(
    clips: Sequence[Clip], objects: Sequence[PooledObjects], vectors: Tensor, held_out: range, axis: str
) -> Tensor:
    """How the vectors (C, n, D) of two objects of a scene differ, on average, when they stand one width apart: (D,).

    It regresses the vectors on the coordinates, where a probe regresses the coordinates on the vectors. A probe leans
    on quiet directions, so a push that satisfies it can be far shorter than any real move.
    """
    targets, fit, _ = _places(clips, objects, held_out, axis)

    def within_scenes(values: Tensor) -> Tensor:
        values = values.double() * fit[..., None]
        means = values.sum(1, keepdim=True) / fit.sum(1).clamp(min=1)[:, None, None]
        return (values - means)[fit]

    slopes = torch.linalg.pinv(within_scenes(targets)) @ within_scenes(vectors.cpu())  # (3, D)
    return slopes[AXIS_INDEX[axis]]


def fit_readout(
    clips: Sequence[Clip], objects: Sequence[PooledObjects], layers: Iterable[Tensor], held_out: range, axis: str
) -> Readout:
    """From each layer's vectors (C, n, D). Probes are fitted on training places that no `held_out` clip shows."""
    targets, fit, test = _places(clips, objects, held_out, axis)
    index = AXIS_INDEX[axis]
    weights: list[Tensor] = []
    r2 = torch.nan
    for vectors in layers:
        layer_weights, bias = ridge(vectors[fit], targets[fit].to(vectors.device))
        if not weights:
            predicted = (vectors[test].double() @ layer_weights + bias).cpu()[:, index]
            true = targets[test][:, index]
            r2 = float(1 - (predicted - true).square().sum() / true.square().sum())
        weights.append(layer_weights.cpu())
    return Readout(torch.stack(weights), index, r2)


@dataclass
class Trial:
    """One object to push, and another that the question compares it with."""

    clip: Clip
    clip_number: int
    row: int  # of the pushed object, among the clip's pooled ones
    pushed: int  # the indices of the two among the scene's objects
    other: int

    @property
    def id(self) -> str:
        return f"{self.clip.scene_id}/{self.clip.names[self.pushed]}"


def choose_trials(clips: Sequence[Clip], objects: Sequence[PooledObjects], held_out: range, most: int) -> list[Trial]:
    """Up to `most` objects of each held-out clip. A question can name only those whose name no other object has."""
    trials = []
    for number in held_out:
        clip = clips[number]
        usable = []
        for row in objects[number].valid.nonzero()[:, 0].tolist():
            index = int(objects[number].index[row])
            if clip.names.count(clip.names[index]) == 1:
                usable.append((row, index))
        if len(usable) < 2:
            continue
        for position, (row, index) in enumerate(usable[:most]):
            _, other = usable[(position + 1) % len(usable)]
            trials.append(Trial(clip, number, row, index, other))
    return trials


def steering_question(clip: Clip, axis: str, pushed: int, other: int) -> str:
    """A question that a push along +axis makes more true: the first camera's relation that is nearest to that axis."""
    if axis in CAMERA_AXES:
        direction = np.eye(2)[AXIS_INDEX[axis]]
    else:
        _, pose = clip.first_camera()
        start, end = floor_axes(np.stack([np.zeros(3), np.eye(3)[AXIS_INDEX[axis]]]), pose)
        direction = end - start
    agreement = {relation: sign * direction[index] for relation, (index, sign) in RELATIONS.items()}
    relation = max(agreement, key=lambda name: agreement[name])
    return f"Is the {spoken(clip.names[pushed])} {relation} the {spoken(clip.names[other])}?"


def _word_logit(model: Vlm, hidden: Tensor, word: str) -> Tensor:
    """The logit (P,) of a reply that starts with this word in either case. In float32, since bf16 logits move in steps
    that are larger than the effect."""
    lead = "" if model.spec.writes_map else answer_frame(model.backbone)[0]  # a map has taken the reply's opening
    spellings = (lead + word, lead + word.capitalize())
    tokens = {model.backbone.tokenizer.encode(text, add_special_tokens=False)[0] for text in spellings}
    return (hidden.float() @ model.stock.lm_head.weight[list(tokens)].float().T).logsumexp(1)


def _behind_its_map(model: Vlm, sample: Sample) -> Sample:
    """A `cogmap` model answers only after it has written its map, so the prompt gets the one it writes unpushed."""
    (reply,) = decoding.generate(model, [sample], REPLY_WITH_MAP)
    lead, _ = answer_frame(model.backbone)
    written = "".join(f"{line.strip()}\n" for line in MAP_LINE.findall(reply))
    ids = model.backbone.tokenizer.encode(lead + written, add_special_tokens=False) if written else []

    def longer(tensor: Tensor) -> Tensor:
        return torch.nn.functional.pad(tensor, (0, len(ids)))

    assert sample.objects
    return replace(
        sample,
        ids=torch.cat([sample.ids, torch.tensor(ids, dtype=torch.long)]),
        answer=longer(sample.answer),
        visual=longer(sample.visual),
        objects=replace(sample.objects, weights=longer(sample.objects.weights)),
    )


@torch.no_grad()
def pushed_pass(model: Vlm, sample: Sample, row: int, pushes: Tensor, layers: list[int]) -> tuple[Tensor, Tensor]:
    """Add each of `pushes` (P, D) to one object's tokens at the input of the first of `layers`.

    Returns the object's vector at the output of each of them (layers, P, D), and logit(yes) - logit(no) (P,).
    """
    if model.spec.writes_map:
        sample = _behind_its_map(model, sample)
    batch = model.collate([sample] * len(pushes))
    weights = batch.objects.weights[:, row, None]  # (P, 1, T)
    added = ((weights.mT > 0) * pushes.to(model.device)[:, None]).to(model.dtype)  # (P, T, D)

    def push(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0] + added, *inputs[1:]

    with model.decoder.layers[layers[0]].register_forward_pre_hook(push):
        hidden, states = model.states(batch, layers)
    vectors = torch.stack([(weights @ states[layer].float())[:, 0] for layer in layers])
    margin = _word_logit(model, hidden[:, -1], "yes") - _word_logit(model, hidden[:, -1], "no")
    return vectors.cpu(), margin.cpu()
