"""Output folders: which run owns one, and writes that happen whole or not at all."""

import argparse
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
from safetensors import SafetensorError

from topofuse import __version__, records
from topofuse.errors import UserError
from topofuse.records import Json

FORMAT = 1
PARTIAL = ".partial-"  # prefix of what is still being written
DRY_RUN = "dry-run"  # the subfolder that a dry run writes
LIBRARIES = ("torch", "transformers", "peft", "triton", "deepspeed", "numpy", "pillow", "scikit-learn")
# These change how a result is reached, not what it is, so a run may resume with other values.
FREE_FLAGS = {"out", "workers", "cache_dir", "device", "save_every", "keep", "micro_batch", "activation_checkpointing",
              "cache_size", "no_frozen_cache", "max_skipped", "merge", "show"}  # fmt: skip

HELD = ExitStack()  # the lock on this run's --out, kept until the process ends or claims another


def read_log(path: Path) -> list[Json]:
    """The rows of a log that we append to. A last line without its newline was cut off by a kill, and is dropped."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [
        records.parse(line.decode(errors="replace"), f"{path}:{n}", dict)
        for n, line in enumerate(lines, 1)
        if line.strip()
    ]


def read_stored(path: Path) -> Json:
    """A JSON file that a script wrote, refused if it comes from a later format."""
    stored = records.read_json(path)
    if stored.get("format") != FORMAT:
        raise UserError(
            f"{path} has format {stored.get('format')!r}, and topofuse {__version__} reads format {FORMAT}; "
            "open it with the release that wrote it, or a later one"
        )
    return stored


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {path}: {error}. Once that is mended, the same command carries on") from error


def sync(*paths: Path) -> None:
    """Wait until these files are on the disk, so that they outlast the machine as well as the process."""
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            os.fsync(file.fileno())


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `path` if the block ends without an error."""
    scratch = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            remove(scratch)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, value: Json) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def write_rows(path: Path, rows: Iterable[Json]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def append_row(path: Path, row: Json) -> None:
    with writing(path), path.open("a", encoding="utf-8", newline="\n") as log:
        log.write(json.dumps(row) + "\n")


def digest(*parts: object) -> str:
    """A short name for content: the bytes of paths and buffers, and anything else as JSON."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, Path) and re.fullmatch(r".*/blobs/[0-9a-f]{64}", part.resolve().as_posix()):
            total.update(bytes.fromhex(part.resolve().name))  # the hub's cache names large files by their SHA-256
        elif isinstance(part, Path):
            with part.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        else:
            data = part if isinstance(part, bytes | memoryview) else json.dumps(part, sort_keys=True).encode()
            total.update(hashlib.sha256(data).digest())
    return total.hexdigest()[:32]


def relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()


def versions() -> dict[str, str]:
    found = {name: list(metadata.distributions(name=name)) for name in LIBRARIES}
    return {"topofuse": __version__} | {name: installed[0].version for name, installed in found.items() if installed}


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
