"""JSON and JSON Lines as people and other tools save them, within the limits. A mistake is named by file and row."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TextIO

from topofuse.common import limits
from topofuse.common.errors import UserError

Json = dict[str, Any]


class Readable(Protocol):
    def read_bytes(self) -> bytes: ...


@contextmanager
def _opened(path: Readable) -> Iterator[TextIO]:
    try:
        with io.TextIOWrapper(
            path.open("rb") if isinstance(path, Path) else io.BytesIO(path.read_bytes()), "utf-8-sig"
        ) as file:
            yield file
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_text(path: Path) -> str:
    limits.check(str(path), path.stat().st_size, limits.FILE_BYTES, "bytes", "a .jsonl file may be of any length")
    with _opened(path) as file:
        return file.read()


def parse(text: str, where: object, kind: type) -> Any:
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise UserError(f"{where} is nested deeper than the limit of {limits.NESTING}") from error
    except ValueError as error:
        raise UserError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise UserError(f"{where} must be a JSON {'object' if kind is dict else 'array'}")
    return value


def _check_nesting(row: Json, where: str) -> Json:
    level: list[Any] = [row]
    for _ in range(limits.NESTING):
        inside = (value for outer in level for value in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [value for value in inside if isinstance(value, dict | list)]):
            return row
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
        for n, line in enumerate(iter(partial(file.readline, limits.ROW_CHARACTERS + 1), ""), 1):
            _check_length(line, where := f"{path}:{n}")
            if line.strip():
                rows.append((n, _check_nesting(parse(line, where, dict), where)))
    return rows


def read_table(path: Path) -> list[tuple[int, Json]]:
    """Numbered objects from JSON Lines (.jsonl) or from one JSON array (.json)."""
    if path.suffix.lower() == ".jsonl":
        return read_rows(path)
    if path.suffix.lower() != ".json":
        raise UserError(f"{path} must end in .json (one array of rows) or .jsonl (one row a line)")
    rows = list(enumerate(parse(read_text(path), path, list), 1))
    for n, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{path}: row {n} must be a JSON object")
        _check_length(json.dumps(_check_nesting(row, f"{path}:{n}"), ensure_ascii=False), f"{path}:{n}")
    return rows


def as_id(value: object) -> str:
    """7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
