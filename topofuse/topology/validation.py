"""The state of the latent map, and accuracy, on held-out scenes while a model trains.

The loss can be lowered by squeezing every scene onto a line, so the ratio is never read alone.

Axes: C clips, n objects, L layers, D the decoder's width.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from topofuse.benchmarks import synspat
from topofuse.benchmarks.item import Item
from topofuse.common import ranks
from topofuse.common.errors import UserError, explain
from topofuse.common.json_files import Json
from topofuse.data.scenes import Clip, Question, by_clip
from topofuse.kernels.dirichlet import MIN_OBJECTS
from topofuse.model import decoding
from topofuse.model.inputs import ask_again
from topofuse.model.vlm import Vlm
from topofuse.topology.basis import remove_basis
from topofuse.topology.maps import map_metrics
from topofuse.topology.pooling import PooledObjects, Pooling, object_vectors, pooled_objects, scene_sample
from topofuse.topology.probes import probe_metrics
from topofuse.topology.truth import ground_truth, padded

METRICS = ("ratio", "rsa", "effective_rank", "position_r2")
CPU = torch.device("cpu")


@dataclass
class _Measured:
    """Of one clip."""

    vectors: Tensor  # (L, n, D)
    objects: PooledObjects
    scores: list[float]  # of its questions


def first_clips(questions: Sequence[Question], scenes: int) -> dict[Clip, list[Question]]:
    """One clip of each of the first scenes, with its questions."""
    chosen: dict[str, tuple[Clip, list[Question]]] = {}
    for clip, asked in by_clip(questions).items():
        chosen.setdefault(clip.scene_id, (clip, asked))
    return dict(list(chosen.values())[:scenes])


def _accuracy(items: Sequence[Item], scores: Sequence[float]) -> Json:
    """From 0 to 100, beside what a guesser that sees no image would score."""
    if not items:
        return {"accuracy": None, "questions": 0, "blind_floor": None}
    floor = synspat.blind_scores(items)
    return {
        "accuracy": 100 * sum(scores) / len(items),
        "questions": len(items),
        "blind_floor": 100 * sum(floor) / len(items),
    }


class Validation:
    """Means over the layers in `bases`, always against the true 3D layout. The position probe is fitted on training
    scenes. A clip that cannot be read is left out and listed."""

    def __init__(
        self,
        train: Sequence[Question],
        val: Sequence[Question],
        scenes: int,
        pooling: Pooling,
        bases: Mapping[int, Tensor | None],
        writes_map: bool = False,
    ) -> None:
        self.pooling = pooling
        self.bases = bases
        self.writes_map = writes_map  # whether the model lists the objects' places ahead of its answer
        self.fitted_on = list(first_clips(train, scenes))
        guesser = synspat.BlindGuesser([*train, *val])
        self.held_out: dict[Clip, list[Item]] = {}
        for clip, questions in first_clips(val, scenes).items():
            self.held_out[clip] = [synspat.as_item(question, guesser) for question in questions if question.text]

    @torch.no_grad()
    def measure(self, model: Vlm) -> Json:
        clips = [*self.fitted_on, *self.held_out]
        mine = {}
        skipped = {}
        was_training = model.decoder.training
        model.decoder.eval()
        for clip in tqdm(
            ranks.my_share(clips), "validating", unit="clip", delay=5, leave=False, disable=ranks.RANK > 0
        ):
            try:
                sample = scene_sample(model.backbone, clip, self.pooling)
                items = self.held_out.get(clip, [])
                prompts = [ask_again(model.backbone, sample, item.prompt) for item in items]
            except UserError as error:
                skipped[clip.scene_id] = explain(error)
                continue
            room = synspat.reply_tokens(items, model.backbone.tokenizer, self.writes_map)
            replies = decoding.generate_shared(model, prompts, room) if prompts else []
            scores = [synspat.score(item, reply)[0] for item, reply in zip(items, replies, strict=True)]
            vectors = object_vectors(model, sample, list(self.bases))
            mine[clip] = _Measured(vectors, pooled_objects(model.backbone, clip, self.pooling), scores)
        model.decoder.train(was_training)

        everyone = ranks.merged(mine)
        measured = {clip: everyone[clip] for clip in clips if clip in everyone}
        return self._answers(measured) | self._map(measured) | {"skipped": ranks.merged(skipped)}

    def _answers(self, measured: dict[Clip, _Measured]) -> Json:
        items = [item for clip in measured for item in self.held_out.get(clip, [])]
        scores = [score for result in measured.values() for score in result.scores]
        kinds = {}
        for kind in sorted({item.task for item in items}):
            chosen = [index for index, item in enumerate(items) if item.task == kind]
            kinds[kind] = _accuracy([items[index] for index in chosen], [scores[index] for index in chosen])
        return _accuracy(items, scores) | {"kinds": kinds}

    def _map(self, measured: dict[Clip, _Measured]) -> Json:
        held = torch.tensor([clip in self.held_out for clip in measured], dtype=torch.bool)
        if not held.any():
            return dict.fromkeys(METRICS)
        truth = ground_truth(list(measured), [result.objects for result in measured.values()], CPU)
        fit = truth.valid & ~held[:, None]
        test = truth.valid & held[:, None]

        totals = dict.fromkeys(METRICS, 0.0)
        for index, basis in enumerate(self.bases.values()):
            basis = None if basis is None else basis.cpu()
            pooled = padded([result.vectors[index] for result in measured.values()], torch.float32, CPU)  # (C, n, D)
            tallies = map_metrics(pooled[held], truth.coords[held], truth.valid[held], basis)
            if fit.sum() >= MIN_OBJECTS and test.any():
                tallies |= probe_metrics(remove_basis(pooled, basis), truth, fit, test)
            for name in METRICS:
                numerator, denominator = tallies.get(name, torch.zeros(1, 2)).sum(0)
                totals[name] += float(numerator / denominator)  # NaN where there is nothing to count
        return {name: total / len(self.bases) if math.isfinite(total) else None for name, total in totals.items()}


def collapse(start: Json, now: Json) -> str | None:
    """Why a ratio that has fallen since the start is no sign of a better map, if it is none."""
    change = {name: now[name] - start[name] for name in METRICS if None not in (now[name], start[name])}
    if change.get("ratio", 0) > -0.02:
        return None
    failing = {
        "effective_rank": change.get("effective_rank", 0) < 0 and now["effective_rank"] < 1.5,  # a line has 1
        "rsa": change.get("rsa", 0) < -0.05,
        "position_r2": change.get("position_r2", 0) < -0.1,
    }
    signs = [f"{name} from {start[name]:.2f} to {now[name]:.2f}" for name, fails in failing.items() if fails]
    if not signs:
        return None
    return f"the ratio fell, but so did {' and '.join(signs)}: the map is collapsing; lower the weight of the ratio"
