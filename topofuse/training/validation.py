"""Measuring a model on held-out data while it trains.

Axes: M answer tokens, V the vocabulary, C clips, n objects, L layers, D the decoder's width.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from topofuse.benchmarks import synspat
from topofuse.benchmarks.floors import BlindGuesser
from topofuse.benchmarks.item import Item
from topofuse.common import ranks
from topofuse.common.errors import UserError, explain
from topofuse.common.json_files import Json
from topofuse.data.conversations import TrainingRow
from topofuse.data.scenes import Clip, Question, by_clip
from topofuse.kernels.dirichlet import MIN_OBJECTS
from topofuse.media.images import spaced
from topofuse.model import decoding
from topofuse.model.inputs import ask_again
from topofuse.model.spec import ModelSpec
from topofuse.model.vlm import Vlm
from topofuse.topology.basis import remove_basis
from topofuse.topology.maps import map_metrics
from topofuse.topology.pooling import PooledObjects, object_vectors, pooled_objects
from topofuse.topology.probes import ground_truth, padded, probe_metrics
from topofuse.training.data import ConversationLoader, Conversations, Scenes

Unit = TypeVar("Unit")
Result = TypeVar("Result")
Bases = Mapping[int, Tensor | None]  # the layers whose map is measured, each with the basis (D, k) that is removed

METRICS = ("ratio", "rsa", "effective_rank", "position_r2")
CPU = torch.device("cpu")


@torch.no_grad()
def _measure_each(
    model: Vlm, clips: list[dict[str, Unit]], measure: Callable[[Unit], Result]
) -> tuple[dict[str, Result], dict[str, str]]:
    """The results of all ranks by id, and why each of the others could not be read. A clip goes to one rank."""
    mine = {name: unit for units in ranks.my_share(clips) for name, unit in units.items()}
    results = {}
    skipped = {}
    with model.evaluating():
        for name, unit in tqdm(mine.items(), "validating", delay=5, leave=False, disable=ranks.RANK > 0):
            try:
                results[name] = measure(unit)
            except (UserError, OSError) as error:
                skipped[name] = explain(error)
    return ranks.merged(results), ranks.merged(skipped)


# --- Conversations: the loss and the accuracy ---


@dataclass(frozen=True)
class _Score:
    loss: float  # summed over the answer's tokens
    tokens: int
    exact: bool  # whether greedy decoding would give the very answer


def _summary(scores: Sequence[_Score]) -> Json:
    if not scores:
        return {"loss": None, "accuracy": None, "questions": 0}
    return {
        "loss": sum(score.loss for score in scores) / sum(score.tokens for score in scores),
        "accuracy": 100 * sum(score.exact for score in scores) / len(scores),
        "questions": len(scores),
    }


class OnConversations:
    """Up to --eval-rows of them, evenly spaced."""

    def __init__(self, args: argparse.Namespace, spec: ModelSpec, data: Conversations) -> None:
        self.rows = [data.held_out[index] for index in spaced(len(data.held_out), args.eval_rows)]
        self.max_tokens = args.max_tokens
        self.load = ConversationLoader(spec, data.sampling, data.held_out + data.rows, args.seed)

    def _score(self, model: Vlm, row: TrainingRow) -> _Score:
        sample = self.load(row)
        if len(sample.ids) > self.max_tokens:
            raise UserError(f"{len(sample.ids)} tokens, over --max-tokens {self.max_tokens}")
        batch = model.collate([sample])
        logits, _ = model(batch)  # (M, V)
        loss = F.cross_entropy(logits, batch.targets, reduction="sum").item()
        return _Score(loss, len(logits), bool((logits.argmax(1) == batch.targets).all()))

    def measure(self, model: Vlm) -> Json:
        clips: dict[Hashable, dict[str, TrainingRow]] = defaultdict(dict)
        for row in self.rows:
            clips[row.clip][row.id] = row
        scores, skipped = _measure_each(model, list(clips.values()), partial(self._score, model))

        by_source = defaultdict(list)
        for row in self.rows:
            if row.id in scores:
                by_source[row.source].append(scores[row.id])
        measured = _summary([score for of_source in by_source.values() for score in of_source])
        kinds = {source: _summary(of_source) for source, of_source in by_source.items() if len(by_source) > 1}
        return measured | {"kinds": kinds, "skipped": skipped}


# --- Scenes: the accuracy, and the state of the latent map ---
#
# The loss can be lowered by squeezing every scene onto a line, so the ratio is never read alone.


@dataclass
class _Measured:
    """What was found about one clip."""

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


class OnScenes:
    """Means over the layers in `bases`, always against the true 3D layout. Probes are fitted on training scenes."""

    def __init__(self, args: argparse.Namespace, data: Scenes, bases: Bases) -> None:
        self.data = data
        self.bases = bases
        self.tau = args.tau
        self.fitted_on = list(first_clips(data.questions, args.eval_scenes))
        guesser = BlindGuesser([*data.questions, *data.held_out])
        self.held_out: dict[Clip, list[Item]] = {}
        for clip, questions in first_clips(data.held_out, args.eval_scenes).items():
            self.held_out[clip] = [synspat.as_item(question, guesser) for question in questions if question.text]

    def _measure_clip(self, model: Vlm, clip: Clip) -> _Measured:
        sample = self.data.sample(clip)
        items = self.held_out.get(clip, [])
        prompts = [ask_again(model.backbone, sample, item.prompt) for item in items]
        room = synspat.reply_tokens(items, model.backbone.tokenizer, model.spec.writes_map)
        replies = decoding.generate_shared(model, prompts, room) if prompts else []
        scores = [synspat.score(item, reply)[0] for item, reply in zip(items, replies, strict=True)]
        vectors = object_vectors(model, sample, list(self.bases))
        return _Measured(vectors, pooled_objects(model.backbone, clip, self.data.pooling), scores)

    def measure(self, model: Vlm) -> Json:
        clips = [*self.fitted_on, *self.held_out]
        found, skipped = _measure_each(
            model, [{clip.scene_id: clip} for clip in clips], partial(self._measure_clip, model)
        )
        measured = {clip: found[clip.scene_id] for clip in clips if clip.scene_id in found}
        return self._answers(measured) | self._map(measured) | {"skipped": skipped}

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
            tallies = map_metrics(pooled[held], truth.coords[held], truth.valid[held], basis, self.tau)
            if fit.sum() >= MIN_OBJECTS and test.any():
                tallies |= probe_metrics(remove_basis(pooled, basis), truth, fit, test)
            for name in METRICS:
                numerator, denominator = tallies.get(name, torch.zeros(1, 2)).sum(0)
                totals[name] += float(numerator / denominator)  # NaN where there is nothing to count
        return {name: total / len(self.bases) if math.isfinite(total) else None for name, total in totals.items()}


def collapse(start: Json, now: Json) -> str | None:
    """Why a ratio that has fallen since the start is no sign of a better map, if it is none."""
    change = {name: now[name] - start[name] for name in METRICS if None not in (now.get(name), start.get(name))}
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


def validation_of(
    args: argparse.Namespace, spec: ModelSpec, data: Conversations | Scenes, bases: Bases
) -> OnConversations | OnScenes | None:
    if not data.held_out:
        return None
    return OnScenes(args, data, bases) if isinstance(data, Scenes) else OnConversations(args, spec, data)
