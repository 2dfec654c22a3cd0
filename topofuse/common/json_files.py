"""Read JSON and JSON Lines as people and other tools save them. A mistake is named by its file and row.

Everything that is read is held to the limits in `limits.py`.
"""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, TextIO

from topofuse.common import limits
from topofuse.common.errors import UserError

Json = dict[str, Any]


class Readable(Protocol):
    """A path, or a file's content that was taken from an archive."""

    def read_bytes(self) -> bytes: ...


@contextmanager
def _opened(path: Readable) -> Iterator[TextIO]:
    """Open UTF-8 text, skipping the byte order mark that some editors put in front."""
    binary = path.open("rb") if isinstance(path, Path) else io.BytesIO(path.read_bytes())
    try:
        with io.TextIOWrapper(binary, "utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_text(path: Path) -> str:
    limits.check(str(path), path.stat().st_size, limits.FILE_BYTES, "bytes", "a .jsonl file may be of any length")
    with _opened(path) as file:
        return file.read()


def parse(text: str, where: object, kind: type) -> Any:
    """The JSON value in `text`, which must be of this `kind`: dict or list. `where` names it in an error."""
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise UserError(f"{where} is nested deeper than the limit of {limits.NESTING}") from error
    except ValueError as error:
        raise UserError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise UserError(f"{where} must be a JSON {'object' if kind is dict else 'array'}")
    return value


def _containers_in(containers: list[Any]) -> list[Any]:
    """The objects and arrays that stand directly inside these objects and arrays."""
    inside: list[Any] = []
    for container in containers:
        values = container.values() if isinstance(container, dict) else container
        inside.extend(value for value in values if isinstance(value, dict | list))
    return inside


def _check_nesting(row: Json, where: str) -> None:
    level = [row]
    for _ in range(limits.NESTING):
        level = _containers_in(level)
        if not level:
            return
    raise UserError(f"{where} is nested deeper than the limit of {limits.NESTING}")


def _check_length(text: str, where: str) -> None:
    if len(text.removesuffix("\n")) > limits.ROW_CHARACTERS:
        raise UserError(f"{where} is longer than the limit of {limits.ROW_CHARACTERS:,} characters a row")


def read_json(path: Path) -> Json:
    return parse(read_text(path), path, dict)


def read_rows(path: Readable) -> list[tuple[int, Json]]:
    """The objects of a JSON Lines file, each with its line number."""
    rows = []
    with _opened(path) as file:
        # A line is read only to just past the limit, so that an endless one cannot fill the memory.
        lines = iter(lambda: file.readline(limits.ROW_CHARACTERS + 1), "")
        for number, line in enumerate(lines, 1):
            where = f"{path}:{number}"
            _check_length(line, where)
            if line.strip():
                row = parse(line, where, dict)
                _check_nesting(row, where)
                rows.append((number, row))
    return rows


def read_table(path: Path) -> list[tuple[int, Json]]:
    """Numbered objects from JSON Lines (.jsonl) or from one JSON array (.json)."""
    if path.suffix.lower() == ".jsonl":
        return read_rows(path)
    if path.suffix.lower() != ".json":
        raise UserError(f"{path} must end in .json (one array of rows) or .jsonl (one row a line)")
    array = parse(read_text(path), path, list)
    rows = list(enumerate(array, 1))
    for number, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{path}: row {number} must be a JSON object")
        where = f"{path}:{number}"
        _check_nesting(row, where)
        _check_length(json.dumps(row, ensure_ascii=False), where)
    return rows


def as_id(value: object) -> str:
    """An id as text, such that 7, 7.0 and "7" are the same id."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip()
