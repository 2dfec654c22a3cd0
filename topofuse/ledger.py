"""A JSON Lines file of results by id that is written as they come, resumes, and is shared out among ranks."""

from collections.abc import Sequence
from pathlib import Path

from topofuse import folders, ranks


class Ledger:
    def __init__(self, path: Path, ids: Sequence[str]) -> None:
        self.path, self.ids = path, ids
        self.mine = path.with_suffix(f".rank{ranks.RANK}.jsonl") if ranks.RANK else path
        self.done = self.collect()

    def append(self, row: folders.Json) -> None:
        folders.append_row(self.mine, row)

    def collect(self) -> dict[str, folders.Json]:
        """Wait for all ranks, and join their rows into the one file, in the order of `ids`."""
        ranks.barrier()
        return ranks.first(self._join)

    def _join(self) -> dict[str, folders.Json]:
        parts = sorted(self.path.parent.glob(f"{self.path.stem}.rank*.jsonl"))
        found = {row["id"]: row for path in (self.path, *parts) for row in folders.read_log(path)}
        rows = {name: found[name] for name in self.ids if name in found}
        folders.write_rows(self.path, rows.values())
        for path in parts:
            path.unlink()
        return rows
