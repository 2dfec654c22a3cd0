"""Read JSON and JSON Lines as people and other tools save them. A mistake is named by its file and row.

Everything that is read is held to the limits in `limits.py`.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, TextIO

from topofuse.common import limits
from topofuse.common.errors import UserError

Json = dict[str, Any]
ARRAY_START = re.compile(r"[ \t\n\r]*\[[ \t\n\r]*")
ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*(\{|$)")
AFTER_ELEMENT = re.compile(r"[ \t\n\r]*(?:(,)[ \t\n\r]*|\][ \t\n\r]*\Z)")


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


def _has_few_brackets(text: str) -> bool:
    """Most rows have too few to be nested deeply, which is quickly seen."""
    return text.count("[") + text.count("{") <= limits.NESTING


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


def _lines(path: Readable) -> Iterator[tuple[int, Json]]:
    with _opened(path) as file:
        # A line is read only to just past the limit, so that an endless one cannot fill the memory.
        lines = iter(lambda: file.readline(limits.ROW_CHARACTERS + 1), "")
        for number, line in enumerate(lines, 1):
            where = f"{path}:{number}"
            _check_length(line, where)
            if number == 1 and ARRAY_OF_OBJECTS.match(line):
                raise UserError(f"{where} begins a JSON array, and this file must be JSON Lines: one object a line")
            if line.strip():
                row = parse(line, where, dict)
                if not _has_few_brackets(line):
                    _check_nesting(row, where)
                yield number, row


def read_rows(path: Readable) -> list[tuple[int, Json]]:
    """The objects of a JSON Lines file, each with its line number."""
    return list(_lines(path))


def _elements(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    """Each element of a JSON array, with its own text. Parsed all at once, they take several times the file's size."""
    decoder = json.JSONDecoder()
    gap = ARRAY_START.match(text)
    while gap:
        try:
            value, end = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            break
        yield value, text[gap.end() : end]
        gap = AFTER_ELEMENT.match(text, end)
        if gap and not gap[1]:
            return
    parse(text, path, list)  # the array is empty, or else this says what is wrong with it


def _array_rows(path: Path) -> Iterator[tuple[int, Json]]:
    for number, (row, text) in enumerate(_elements(read_text(path), path), 1):
        if not isinstance(row, dict):
            raise UserError(f"{path}: row {number} must be a JSON object")
        if not _has_few_brackets(text):
            _check_nesting(row, f"{path}:{number}")
        if len(text) > limits.ROW_CHARACTERS / 8:  # the limit is on the row's usual form, which may be longer
            _check_length(json.dumps(row, ensure_ascii=False), f"{path}:{number}")
        yield number, row


def _is_array(path: Path) -> bool:
    """Tools give either suffix to either kind of file, so the content decides wherever it can."""
    with _opened(path) as file:
        start = file.read(4096)
    if path.suffix.lower() == ".jsonl":
        return ARRAY_OF_OBJECTS.match(start) is not None
    return not re.match(r"\s*\{[ \t]*\S", start)  # an object that is spread over lines is not a row of JSON Lines


def table_rows(path: Path) -> Iterator[tuple[int, Json]]:
    """Numbered objects, one at a time, from JSON Lines or from one JSON array."""
    if path.suffix.lower() not in (".json", ".jsonl"):
        raise UserError(f"{path} must end in .json (one array of rows) or .jsonl (one row a line)")
    return _array_rows(path) if _is_array(path) else _lines(path)


def read_table(path: Path) -> list[tuple[int, Json]]:
    return list(table_rows(path))


def as_id(value: object) -> str:
    """An id as text, such that 7, 7.0 and "7" are the same id."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip()
