"""Measuring a model on held-out data while it trains."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from topofuse.benchmarks import synspat
from topofuse.benchmarks.item import Item
from topofuse.common import ranks
from topofuse.common.errors import UserError, explain, warn
from topofuse.common.json_files import Json
from topofuse.data.conversations import FrameSampling, OtherScenes, Row
from topofuse.data.scenes import Clip, Question, by_clip
from topofuse.kernels.dirichlet import MIN_OBJECTS
from topofuse.media.images import spaced
from topofuse.model import decoding
from topofuse.model.inputs import ask_again
from topofuse.model.vlm import Vlm
from topofuse.topology.basis import remove_basis
from topofuse.topology.maps import map_metrics
from topofuse.topology.pooling import PooledObjects, Pooling, object_vectors, pooled_objects, scene_sample
from topofuse.topology.probes import ground_truth, padded, probe_metrics
from topofuse.training.loader import ConversationLoader

# --- Conversations: the loss and the accuracy ---
#
# Axes: M answer tokens, V the vocabulary.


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


def _content(row: Row) -> Hashable:
    """What makes a held-out row one that has been trained on: the same text, or a scene of the same place."""
    if isinstance(row.content, Question):
        return row.root.resolve(), row.content.clip.place
    return row.content


def warn_of_overlap(training: Sequence[Row], held_out: Sequence[Row]) -> None:
    if not held_out or ranks.RANK > 0:
        return
    shared = set(map(_content, held_out)).intersection(map(_content, training))
    seen = [row.id for row in held_out if _content(row) in shared]
    if seen:
        warn(f"{len(seen)} rows of --eval-data, such as {seen[0]}, are in --data too, so they are not held out")


class HeldOut:
    """Up to `most` rows, evenly spaced. A row that cannot be read is left out and listed."""

    def __init__(
        self,
        rows: Sequence[Row],
        most: int,
        sampling: FrameSampling,
        max_tokens: int,
        others: OtherScenes | None = None,
    ) -> None:
        self.others = others
        self.rows = [rows[index] for index in spaced(len(rows), most)]
        self.sampling = sampling
        self.max_tokens = max_tokens

    def _score(self, model: Vlm, load: ConversationLoader, row: Row) -> _Score:
        sample = load(row)
        if len(sample.ids) > self.max_tokens:
            raise UserError(f"{len(sample.ids)} tokens, over --max-tokens {self.max_tokens}")
        batch = model.collate([sample])
        logits, _ = model(batch)  # (M, V)
        loss = F.cross_entropy(logits, batch.targets, reduction="sum").item()
        return _Score(loss, len(logits), bool((logits.argmax(1) == batch.targets).all()))

    @torch.no_grad()
    def measure(self, model: Vlm) -> Json:
        by_clip = defaultdict(list)  # so that a clip is decoded once, on one rank
        for row in self.rows:
            by_clip[row.clip].append(row)
        my_rows = [row for rows in ranks.my_share(list(by_clip.values())) for row in rows]

        load = ConversationLoader(model.backbone, self.sampling, self.others)
        mine = {}
        skipped = {}
        was_training = model.decoder.training
        model.decoder.eval()
        for row in tqdm(my_rows, "validating", unit="row", delay=5, leave=False, disable=ranks.RANK > 0):
            try:
                mine[row.id] = self._score(model, load, row)
            except (UserError, OSError) as error:
                skipped[row.id] = explain(error)
        model.decoder.train(was_training)

        scores = ranks.merged(mine)
        by_source = defaultdict(list)
        for row in self.rows:
            if row.id in scores:
                by_source[row.source].append(scores[row.id])
        measured = _summary([score for of_source in by_source.values() for score in of_source])
        kinds = {source: _summary(of_source) for source, of_source in by_source.items() if len(by_source) > 1}
        return measured | {"kinds": kinds, "skipped": ranks.merged(skipped)}


# --- Scenes: the accuracy, and the state of the latent map ---
#
# The loss can be lowered by squeezing every scene onto a line, so the ratio is never read alone.
#
# Axes: C clips, n objects, L layers, D the decoder's width.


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
