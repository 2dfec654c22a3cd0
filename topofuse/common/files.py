"""Files that the scripts write and read back: atomic writes, logs, format numbers and digests of content."""

import errno
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError

from topofuse import __version__
from topofuse.common import json_files, limits
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.common.migrations import FORMAT, migrate

PARTIAL = ".partial-"  # the name of a file or folder starts with this while it is being written
LIBRARIES = ("torch", "transformers", "peft", "triton", "deepspeed", "numpy", "pillow", "scikit-learn")
RUN_MANIFEST = "run.json"
REASONS = ("skipped", "problems")  # the entries of a result or of a log's row that quote error messages
WORD_START = re.compile(r"""(?<![^\s'"(=,])\S""")
FOLDER_END = re.compile(r"""[/\\]+(?=[^\s'",/\\])""")  # a slash that a name follows
FOLDERS = re.compile(rf"""(?:[^\s'",/\\]+{FOLDER_END.pattern})*""")


def read_log(path: Path) -> list[Json]:
    """The rows of a log that we append to. A last line without its newline was cut off by a kill, and is dropped."""
    if not path.exists():
        return []
    whole_lines = (line for line in json_files.lines(path, limits.FILE_BYTES) if line.text.endswith("\n"))
    return [migrate(path, json_files.parse(line.text, f"{path}:{line.number}", dict)) for line in whole_lines]


def read_stored(path: Path) -> Json:
    """A JSON file that a script of this release or an earlier one wrote."""
    stored = json_files.read_json(path)
    if stored.get("format") not in range(1, FORMAT + 1):
        raise UserError(
            f"{path} has format {stored.get('format')!r}, and topofuse {__version__} reads formats up to {FORMAT}; "
            "open it with the release that wrote it, or a later one"
        )
    try:
        return migrate(path, stored)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: it lacks an entry of its format ({error})") from error


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failed write, such as to a full disk, as a UserError that names `path`."""
    try:
        yield
    except Exception as error:
        # A tokenizer reports such a failure as a bare Exception, in Rust's words.
        if not (isinstance(error, OSError | SafetensorError) or "(os error " in str(error)):
            raise
        raise UserError(f"cannot write {path}: {error}. Once that is mended, the same command carries on") from error


def sync(*paths: Path) -> None:
    """Wait until these files are on the disk, so that they survive a crash of the machine as well as of the process."""
    for path in paths:
        if path.is_file():
            with path.open("r+b" if os.name == "nt" else "rb") as file:  # Windows syncs only what it may write
                os.fsync(file.fileno())


def usual_mode(folder: Path) -> int:
    """The permissions that a new file gets in this folder. The umask can be read only by setting it for all threads."""
    trial = folder / f"{PARTIAL}{uuid.uuid4().hex[:8]}"
    trial.touch()
    mode = trial.stat().st_mode & 0o777
    trial.unlink()
    return mode


def follow_umask(path: Path) -> None:
    """Give those permissions to the tensor files at or under `path`, which safetensors writes for their owner alone."""
    for file in list(path.rglob("*")) if path.is_dir() else [path]:
        if file.suffix == ".safetensors" and file.stat().st_mode & 0o777 != (mode := usual_mode(file.parent)):
            with suppress(PermissionError):  # some file systems have one mode for all their files
                file.chmod(mode)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `path` if the block ends without an error."""
    scratch = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            follow_umask(scratch)
            scratch.replace(path)
        finally:
            remove(scratch)


@cache
def _has_locks(folder: Path) -> bool:
    """Some clusters mount their shared disk without `flock`."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder, prefix=PARTIAL) as trial:
        try:
            fcntl.flock(trial, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            warn(f"the file system of {folder} has no locks, so nothing keeps two runs from writing there at once")
            return False
    return True


def lock(path: Path, timeout: float) -> AbstractContextManager[object]:
    """A lock that the system frees however its process ends. Entering it raises TimeoutError after `timeout` seconds.

    Where the system has no locks, filelock would use a marker file, which outlives a killed run. So none is taken.
    """
    return FileLock(path, timeout=timeout) if _has_locks(path.parent) else nullcontext()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def last_name(path: Path) -> str:
    """What stands for a user's file or folder in anything that may be published."""
    return os.path.basename(os.path.abspath(path))


def without_folders(text: str) -> str:
    """A message in which each path is cut down to its last name."""
    kept = ""
    done = 0
    for word in WORD_START.finditer(text):
        if word.start() < done:
            continue
        # A folder's name may have spaces in it, so only the disk can tell how far a path goes.
        candidates = (text[word.start() : slash.end()] for slash in FOLDER_END.finditer(text, word.start()))
        existing = list(takewhile(os.path.isdir, candidates))
        if existing:
            kept += text[done : word.start()]
            done = word.start() + len(existing[-1])
            if absent := FOLDERS.match(text, done):  # the folders of a missing file may be missing too
                done = absent.end()
    return kept + text[done:]


def _with_public_reasons(record: Json) -> Json:
    """The terminal shows where a skipped file is. What is stored may be published, and only names it."""

    def public(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: entry if key == "id" else public(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [public(entry) for entry in value]
        return without_folders(value) if isinstance(value, str) else value

    return record | {key: public(record[key]) for key in REASONS if key in record}


def write_json(path: Path, value: Json) -> None:
    write_text(path, json.dumps(_with_public_reasons(value), indent=1, allow_nan=False) + "\n")


def write_rows(path: Path, rows: Iterable[Json]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def append_row(path: Path, row: Json) -> None:
    with writing(path), path.open("a", encoding="utf-8", newline="\n") as log:
        log.write(json.dumps(_with_public_reasons(row)) + "\n")


def digest(*parts: object) -> str:
    """A short hash of content. A path counts by its file's bytes, a buffer by its own, and anything else as JSON."""
    total = hashlib.sha256()
    for part in parts:
        total.update(_sha256(part))
    return total.hexdigest()[:32]


def _sha256(part: object) -> bytes:
    if isinstance(part, Path):
        return _file_sha256(part)
    if isinstance(part, bytes | memoryview):
        return hashlib.sha256(part).digest()
    if isinstance(part, list):
        return _list_sha256(part)
    return hashlib.sha256(json.dumps(part, sort_keys=True).encode()).digest()


def _list_sha256(values: list[object], at_once: int = 256) -> bytes:
    """That of its JSON, which for all the rows of a training mix is too long to hold."""
    total = hashlib.sha256(b"[")
    for start in range(0, len(values), at_once):
        if start:
            total.update(b", ")
        total.update(json.dumps(values[start : start + at_once], sort_keys=True)[1:-1].encode())
    total.update(b"]")
    return total.digest()


def _file_sha256(path: Path) -> bytes:
    # The Hugging Face cache names large files by their SHA-256, so those need not be read. Such a name may be a link
    # on to blobs/ab/, where files are named by another hash, so the links are followed one at a time.
    with path.open("rb") as file:  # first, since it fails on a broken link or a loop of links
        target = path
        while True:
            if target.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", target.name):
                return bytes.fromhex(target.name)
            if not target.is_symlink():
                return hashlib.file_digest(file, "sha256").digest()
            target = target.parent / target.readlink()


def relative(path: Path, folder: Path) -> str:
    """The way from `folder` to `path`, with forward slashes on every system."""
    return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()


def versions() -> dict[str, str]:
    """The versions of topofuse and of those LIBRARIES that are installed. None of them is imported for this."""
    found = {"topofuse": __version__}
    for name in LIBRARIES:
        installed = list(metadata.distributions(name=name))
        if installed:
            found[name] = installed[0].version
    return found
