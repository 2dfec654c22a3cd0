"""Output folders and the JSON files in them: who owns a folder, and writes that happen whole or not at all."""

import argparse
import hashlib
import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

from topofuse import __version__
from topofuse.errors import UserError

FORMAT = 1
PARTIAL = ".partial-"  # prefix of what is still being written
DRY_RUN = "dry-run"  # the subfolder that a dry run writes
LIBRARIES = ("torch", "transformers", "peft", "triton", "deepspeed", "numpy", "pillow", "scikit-learn")
# These change how a result is reached, not what it is, so a run may resume with other values.
FREE_FLAGS = {"out", "workers", "cache_dir", "device", "save_every", "keep", "micro_batch", "activation_checkpointing",
              "cache_size", "no_frozen_cache", "max_skipped", "merge", "show"}  # fmt: skip

Json = dict[str, Any]


class Readable(Protocol):
    def read_bytes(self) -> bytes: ...


def read_text(path: Readable) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(path.read_bytes()), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def _parse(text: str, where: object, kind: type) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise UserError(f"{where} must be a JSON {'object' if kind is dict else 'array'}")
    return value


def read_json(path: Path) -> Json:
    return _parse(read_text(path), path, dict)


def read_rows(path: Readable) -> list[tuple[int, Json]]:
    """The objects of a JSON Lines file, each with its line number."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(n, _parse(line, f"{path}:{n}", dict)) for n, line in lines if line.strip()]


def read_table(path: Path) -> list[tuple[int, Json]]:
    """Numbered objects from JSON Lines (.jsonl) or from one JSON array (.json)."""
    if path.suffix.lower() == ".jsonl":
        return read_rows(path)
    if path.suffix.lower() != ".json":
        raise UserError(f"{path} must end in .json (one array of rows) or .jsonl (one row a line)")
    rows = list(enumerate(_parse(read_text(path), path, list), 1))
    for n, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{path}: row {n} must be a JSON object")
    return rows


def read_log(path: Path) -> list[Json]:
    """The rows of a log that we append to. A last line without its newline was cut off by a kill, and is dropped."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [
        _parse(line.decode(errors="replace"), f"{path}:{n}", dict) for n, line in enumerate(lines, 1) if line.strip()
    ]


def read_stored(path: Path) -> Json:
    """A JSON file that a script wrote, refused if it comes from a later format."""
    stored = read_json(path)
    if stored.get("format") != FORMAT:
        raise UserError(f"{path} has format {stored.get('format')!r}, and topofuse {__version__} reads format {FORMAT}")
    return stored


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name}")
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
    with path.open("a", encoding="utf-8", newline="\n") as log:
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


def claim(manifest: str, args: argparse.Namespace, inputs: dict[str, str], unrecorded: Collection[str] = ()) -> Json:
    """Make `args.out` the folder of this run, or check that it already is. Returns the manifest.

    `inputs` maps each flag that names files to a digest of their content. Runs are compared by those digests and by
    their other flags, so a run still resumes after its folder or its inputs have moved.
    """
    out: Path = args.out
    record = describe(args, out, unrecorded) | {"inputs": inputs}
    flags = record["flags"]
    if (out / manifest).exists():
        stored = read_stored(out / manifest)
        changes = [f"--{name} holds other content" for name in inputs if stored["inputs"].get(name) != inputs[name]]
        changes += [
            f"--{name.replace('_', '-')} was {was}, now {flags.get(name)}"
            for name, was in stored["flags"].items()
            if name not in FREE_FLAGS and name not in inputs and flags.get(name) != was
        ]
        if changes:
            raise UserError(f"--out {out} holds a different run ({'; '.join(changes)}); choose another folder")
        record = stored
    elif out.is_file() or any(entry.name[0] != "." and entry.name != DRY_RUN for entry in out.glob("*")):
        raise UserError(f"--out {out} exists and holds no {manifest}; choose a new or empty folder")
    else:
        write_json(out / manifest, record)
    for leftover in [*out.glob(f"{PARTIAL}*"), *out.glob(f"*/{PARTIAL}*")]:
        remove(leftover)
    return record
