"""Work by id that ranks share out: results that are written as they come and resume, and what had to be skipped."""

from collections.abc import Sequence
from pathlib import Path

from topofuse.common import files, ranks
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json

REASONS_SHOWN = 5


class Ledger:
    """Each rank appends its rows to a file of its own, and `collect` joins them."""

    def __init__(self, path: Path, ids: Sequence[str]) -> None:
        self.path = path
        self.ids = ids
        self.mine = path.with_suffix(f".rank{ranks.RANK}.jsonl") if ranks.RANK else path
        self.done = self.collect()

    def append(self, row: Json) -> None:
        files.append_row(self.mine, row)

    def collect(self) -> dict[str, Json]:
        """Wait for all ranks, and join their rows into the one file, in the order of `ids`."""
        ranks.barrier()
        return ranks.first(self._join)

    def _join(self) -> dict[str, Json]:
        parts = sorted(self.path.parent.glob(f"{self.path.stem}.rank*.jsonl"))
        found = {}
        for path in (self.path, *parts):
            for row in files.read_log(path):
                found[row["id"]] = row
        rows = {name: found[name] for name in self.ids if name in found}
        files.write_rows(self.path, rows.values())
        for path in parts:
            path.unlink()
        return rows


def check_skipped(skipped: dict[str, str], total: int, things: str, max_skipped: float) -> None:
    """`skipped` has the reason for each id, from all ranks. Shows them, and stops the run if they are too many."""
    if not skipped:
        return
    first_with: dict[str, str] = {}
    for name, reason in skipped.items():
        first_with.setdefault(reason, name)
    shown = [f"{name}: {reason}" for reason, name in first_with.items()]
    if len(shown) > REASONS_SHOWN:
        shown = [*shown[:REASONS_SHOWN], "..."]
    summary = f"{len(skipped)} of {total} {things} cannot be used: {'; '.join(shown)}"
    if len(skipped) > max_skipped * total or len(skipped) == total:
        raise UserError(f"{summary}. That is over --max-skipped {max_skipped}")
    if ranks.RANK == 0:
        warn(f"{summary}. The result will be partial")
