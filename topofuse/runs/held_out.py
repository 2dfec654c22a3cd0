"""--eval-data: the loss and accuracy on conversations that do not train.

Axes: M answer tokens, V the vocabulary.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from tqdm import tqdm

from topofuse.common import ranks
from topofuse.common.errors import UserError, explain, warn
from topofuse.common.json_files import Json
from topofuse.data.conversations import FrameSampling, OtherScenes, Row
from topofuse.data.scenes import Question
from topofuse.media.images import spaced
from topofuse.model.vlm import Vlm
from topofuse.runs.loader import ConversationLoader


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
