import argparse
import json
import time
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import filelock

from topofuse.common.errors import UserError
from topofuse.common.files import FORMAT, PARTIAL, read_stored, relative, remove, versions, write_json, writing
from topofuse.common.json_files import Json
from topofuse.common.ranks import first, gather

DRY_RUN = "dry-run"  # the subfolder that a dry run writes
# These change how a result is reached, not what it is, so a run may resume with other values.
FREE_FLAGS = {"out", "workers", "cache_dir", "device", "save_every", "keep", "micro_batch", "activation_checkpointing",
              "cache_size", "no_frozen_cache", "max_skipped", "merge", "show"}  # fmt: skip

HELD = ExitStack()  # the lock on this run's --out, kept until the process ends or claims another


def describe(args: argparse.Namespace, folder: Path, unrecorded: Collection[str] = ()) -> Json:
    """What every output folder records: the format, the flags with their paths relative to it, and the versions."""

    def plain(value: Any) -> Any:
        if isinstance(value, Path):
            return relative(value, folder)
        return vars(value) if is_dataclass(value) else float(value)

    flags = {name: value for name, value in vars(args).items() if name not in ("out", *unrecorded)}
    return {"format": FORMAT, "flags": json.loads(json.dumps(flags, default=plain)), "versions": versions()}


def _lock(out: Path) -> None:
    """The system frees the lock however its process ends, so none is ever stale."""
    HELD.close()
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        try:
            HELD.enter_context(filelock.FileLock(out / ".lock", timeout=2))  # time for a killed run's workers to go
        except filelock.Timeout as error:
            raise UserError(
                f"--out {out} is in use by a run that is still going; stop it, or choose another"
            ) from error


def claim(manifest: str, args: argparse.Namespace, inputs: dict[str, str], unrecorded: Collection[str] = ()) -> Json:
    """Make `args.out` the folder of this run, or check that it already is. Returns the manifest.

    `inputs` maps each flag that names files to a digest of their content. Runs are compared by those digests and by
    their other flags, so a run still resumes after its folder or its inputs have moved.
    """
    out: Path = args.out
    record = describe(args, out, unrecorded) | {"inputs": inputs}
    flags = record["flags"]
    in_use = out.is_file() or any(entry.name[0] != "." and entry.name != DRY_RUN for entry in out.glob("*"))
    if in_use and not (out / manifest).exists():
        raise UserError(f"--out {out} exists and holds no {manifest}; choose a new or empty folder")
    _lock(out)
    if (out / manifest).exists():
        stored = read_stored(out / manifest)
        if not all(isinstance(stored.get(key), dict) for key in ("inputs", "flags")):
            raise UserError(f"{out / manifest} is damaged: it lacks its inputs or flags")
        changes = [f"--{name} holds other content" for name in inputs if stored["inputs"].get(name) != inputs[name]]
        changes += [
            f"--{name.replace('_', '-')} was {was}, now {flags.get(name)}"
            for name, was in stored["flags"].items()
            if name not in FREE_FLAGS and name not in inputs and flags.get(name) != was
        ]
        if changes:
            raise UserError(f"--out {out} holds a different run ({'; '.join(changes)}); choose another folder")
        record = stored
    else:
        write_json(out / manifest, record)
    for leftover in [*out.glob(f"{PARTIAL}*"), *out.glob(f"*/{PARTIAL}*")]:
        remove(leftover)
    return record


VISIBLE_WITHIN = 65  # seconds that a network file system may take to show a new file


def claim_together(
    manifest: str, args: argparse.Namespace, inputs: dict[str, str], unrecorded: Collection[str] = ()
) -> Json:
    """`claim` for all ranks, which must see one and the same --out."""
    record = first(lambda: claim(manifest, args, inputs, unrecorded))
    deadline = time.monotonic() + VISIBLE_WITHIN
    while not all(seen := gather((args.out / manifest).exists())):
        if first(lambda: time.monotonic() > deadline):
            raise UserError(f"rank {seen.index(False)} cannot see --out {args.out}; use a folder that all nodes share")
        time.sleep(1)
    return record
