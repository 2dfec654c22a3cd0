"""What became of the rows that a run drew: trained on, left out on purpose, or skipped because they cannot be used."""

from collections import Counter
from collections.abc import Mapping, Sequence

from topofuse.common.errors import UserError
from topofuse.data.conversations import TrainingRow

JUDGED_ON = 100  # draws at least, where a run has so many, so that one bad row at the start does not end it


def _groups(row: TrainingRow) -> list[str]:
    tasks = [f"the task {row.task} of {row.source}"] if row.task else []
    return ["the data", row.source, *tasks]


class Tally:
    """`draws` says how often the run will draw each row."""

    def __init__(self, rows: Sequence[TrainingRow], draws: Sequence[int], max_skipped: float) -> None:
        self.rows = {row.id: row for row in rows}
        self.max_skipped = max_skipped
        self.planned: Counter[str] = Counter()
        for row, count in zip(rows, draws, strict=True):
            for group in _groups(row):
                self.planned[group] += count
        self.drawn: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        self.left_out: Counter[str] = Counter()
        self.reasons: dict[str, str] = {}  # for each group, one row that was skipped and why
        self.outcomes: dict[str, str] = {}  # by id, of the rows that did not train

    def add(self, ids: Sequence[str], skipped: Mapping[str, str], left_out: Mapping[str, str]) -> None:
        """Count a step. The run stops where too much is skipped: of all the data, of one source or of one task."""
        for name in ids:
            groups = _groups(self.rows[name])
            self.drawn.update(groups)
            if name in left_out:
                self.left_out.update(groups)
                self.outcomes[name] = "left out"
            elif name in skipped:
                self.skipped.update(groups)
                self.reasons |= dict.fromkeys(groups, f"{name}: {skipped[name]}")
                self.outcomes[name] = "skipped"

        for group, count in self.skipped.items():
            judged_on = min(self.planned[group], max(self.drawn[group], JUDGED_ON)) - self.left_out[group]
            if count > self.max_skipped * judged_on:
                problem = f"{count} samples skipped of {group}, over --max-skipped {self.max_skipped}"
                raise UserError(f"{problem}; the last was {self.reasons[group]}")
        if self.left_out["the data"] == self.drawn["the data"] >= min(self.planned["the data"], JUDGED_ON):
            raise UserError(f"every question so far is left out, so nothing trains: {next(iter(left_out.values()))}")

    def summary(self) -> str:
        text = f"{self.skipped['the data']} samples skipped"
        if left_out := self.left_out["the data"]:
            text += f", and {left_out} left out since the model is not shown what they ask about"
        return text

    def by_source(self, left_out_before: Mapping[str, int]) -> dict[str, dict[str, int]]:
        """Counts of rows for the model card. `left_out_before` are those that were never among the run's rows."""
        counts: dict[str, dict[str, int]] = {}
        for source, count in left_out_before.items():
            counts[source] = {"rows": count, "skipped": 0, "left out": count}
        for name, row in self.rows.items():
            of_source = counts.setdefault(row.source, {"rows": 0, "skipped": 0, "left out": 0})
            of_source["rows"] += 1
            if name in self.outcomes:
                of_source[self.outcomes[name]] += 1
        return counts
