"""Output folders: which run owns one, and writes that happen whole or not at all."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from safetensors import SafetensorError

from topofuse import __version__
from topofuse.common import json_files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json

FORMAT = 1
PARTIAL = ".partial-"  # prefix of what is still being written
LIBRARIES = ("torch", "transformers", "peft", "triton", "deepspeed", "numpy", "pillow", "scikit-learn")


def read_log(path: Path) -> list[Json]:
    """The rows of a log that we append to. A last line without its newline was cut off by a kill, and is dropped."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [
        json_files.parse(line.decode(errors="replace"), f"{path}:{n}", dict)
        for n, line in enumerate(lines, 1)
        if line.strip()
    ]


def read_stored(path: Path) -> Json:
    """A JSON file that a script wrote, refused if it comes from a later format."""
    stored = json_files.read_json(path)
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
