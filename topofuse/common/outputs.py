"""Which run owns an output folder.

A folder's manifest records the run's flags, and a digest of each input. A later command may use the folder only if it
is the same run. Inputs are compared by content, so a run still resumes after its folder or its inputs have moved.

The manifest is the only file that keeps paths. Everything else may be published, and starts from what `claim` returns.
"""

import json
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, is_dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from topofuse.common import files, json_files, ranks
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json

DRY_RUN = "dry-run"  # the subfolder that a dry run writes
VISIBLE_WITHIN = 65  # seconds that a network file system may take to show a new file
HELD = ExitStack()  # the lock on this run's folder, kept until the process ends or claims another

# The digests of a run's inputs, by the flag that names them. A key such as "data.objects" covers more of that flag's
# content than "data" does.
Digests = dict[str, str]


@dataclass(frozen=True)
class Flags:
    """A script's flags, as its output folder records them. `cli.record` makes one."""

    values: dict[str, Any]
    typed: frozenset[str] = frozenset()  # those that the command gave
    changed: frozenset[str] = frozenset()  # those of them that it gave another value than their default
    free: frozenset[str] = frozenset()  # those that change how a result is reached, and not what it is


def describe(flags: Flags, folder: Path, with_paths: bool = False) -> Json:
    """What every output folder records: the format, the flags and the versions.

    A path is cut down to its last name. `with_paths` is for the folder's manifest, and gives the way from the folder.
    """

    def as_json(value: Any) -> Any:
        if isinstance(value, Path):
            return files.relative(value, folder) if with_paths else files.last_name(value)
        if is_dataclass(value):  # a source of --data, whose root is the folder above it
            return {name: field for name, field in vars(value).items() if with_paths or name != "root"}
        if isinstance(value, Real):
            return float(value)
        return getattr(value, "__name__", str(value))  # a flag of a copy's own, such as a function

    values = json.loads(json.dumps(flags.values, default=as_json))
    if "arms" in values and not with_paths:  # each is a text that lists folders
        values["arms"] = [files.without_folders(arm) for arm in values["arms"]]
    return {"format": files.FORMAT, "flags": values, "versions": files.versions()}


def changed_inputs(stored: Digests, now: Digests) -> list[str]:
    """The flags, among those of `now`, whose files no longer hold what was stored. A digest of None is not known."""
    changed = [
        key for key, digest in now.items() if None not in (digest, stored.get(key, "")) and digest != stored.get(key)
    ]
    return list(dict.fromkeys(key.partition(".")[0] for key in changed))


def _differences(stored: Json, now: Json, flags: Flags) -> list[str]:
    """What makes the run `now` another one than the stored run."""
    found = [f"--{name} holds other content" for name in changed_inputs(stored["inputs"], now["inputs"])]
    for name in stored["flags"] | now["flags"]:
        if name in flags.free or name in now["inputs"]:
            continue
        flag = "--" + name.replace("_", "-")
        value = now["flags"].get(name)
        if name not in stored["flags"]:  # the flag is newer than the run, which therefore had its default
            if name in flags.changed:
                found.append(f"{flag} was at its default, now {value}")
        elif name in now["flags"] and stored["flags"][name] is None and (name not in flags.typed or name == "resize"):
            continue  # the run left it to be worked out, and so does this command; the model's digest covers the resize
        elif value != stored["flags"][name]:
            found.append(f"{flag} was {stored['flags'][name]}, now {value}")
    return found


def _is_in_use(out: Path) -> bool:
    if out.is_file():
        return True
    return any(not entry.name.startswith(".") and entry.name != DRY_RUN for entry in out.glob("*"))


def _lock(out: Path) -> None:
    HELD.close()
    with files.writing(out):
        out.mkdir(parents=True, exist_ok=True)
        try:
            HELD.enter_context(files.lock(out / ".lock", timeout=2))  # time for a killed run's workers to go
        except TimeoutError as error:
            problem = f"--out {out} is in use by a run that is still going; stop it, or choose another"
            raise UserError(problem) from error


def claim(out: Path, manifest_name: str, flags: Flags, inputs: Digests, weights: Json | None = None) -> Json:
    """Make `out` the folder of this run, or check that it already is. Returns the manifest without its paths.

    `weights` says where the local models are that the folder's checkpoints name; `weights.locations` makes it.
    """
    path = out / manifest_name
    manifest = describe(flags, out, with_paths=True) | {"inputs": inputs}
    if _is_in_use(out) and not path.exists():
        raise UserError(f"--out {out} exists and holds no {manifest_name}; choose a new or empty folder")
    _lock(out)

    if path.exists():
        stored = files.read_stored(path)
        if not isinstance(stored.get("inputs"), dict) or not isinstance(stored.get("flags"), dict):
            raise UserError(f"{path} is damaged: it lacks its inputs or flags")
        differences = _differences(stored, manifest, flags)
        if differences:
            raise UserError(f"--out {out} holds a different run ({'; '.join(differences)}); choose another folder")
        manifest = stored
    else:
        files.write_json(path, manifest)

    # The models may have moved since the run began. The rest of the file stays in the format that it has.
    if weights and manifest.get("weights") != weights:
        files.write_json(path, json_files.read_json(path) | {"weights": weights})

    # A run that was killed may have left files half written.
    for leftover in [*out.glob(f"{files.PARTIAL}*"), *out.glob(f"*/{files.PARTIAL}*")]:
        files.remove(leftover)
    manifest.pop("weights", None)
    return manifest | {"flags": describe(flags, out)["flags"]}


def claim_together(out: Path, manifest_name: str, flags: Flags, inputs: Digests, weights: Json | None = None) -> Json:
    """`claim` for all the ranks of a job, which must see one and the same folder."""
    manifest = ranks.first(lambda: claim(out, manifest_name, flags, inputs, weights))
    deadline = time.monotonic() + VISIBLE_WITHIN
    while True:
        visible = ranks.gather((out / manifest_name).exists())
        if all(visible):
            return manifest
        if ranks.first(lambda: time.monotonic() > deadline):
            raise UserError(f"rank {visible.index(False)} cannot see --out {out}; use a folder that all nodes share")
        time.sleep(1)


# --- Work by id, which ranks share out and a later command resumes ---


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


def check_skipped(skipped: dict[str, str], total: int, things: str, max_skipped: float, is_part: bool = False) -> None:
    """`skipped` has the reason for each id, from all ranks. Shows them, and stops the run if they are too many.

    `is_part` is for one task among others, whose skipped ids are shown with all the rest.
    """
    if not skipped:
        return
    first_with: dict[str, str] = {}
    for name, reason in skipped.items():
        first_with.setdefault(reason, name)
    shown = [f"{name}: {reason}" for reason, name in first_with.items()]
    if len(shown) > REASONS_SHOWN:
        shown = [*shown[:REASONS_SHOWN], "..."]
    summary = f"{len(skipped)} of {total} {things} cannot be used: {'; '.join(shown)}"
    if len(skipped) > max_skipped * total or (len(skipped) == total and not is_part):
        raise UserError(f"{summary}. That is over --max-skipped {max_skipped}")
    if ranks.RANK == 0 and not is_part:
        warn(f"{summary}. The result will be partial")
