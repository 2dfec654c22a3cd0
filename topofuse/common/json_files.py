"""Read text, JSON and JSON Lines as people and other tools save them.

A mistake is named by its file and row, and everything that is read is held to the limits in `limits.py`.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TextIO

from topofuse.common import limits
from topofuse.common.errors import UserError

Json = dict[str, Any]
ARRAY_START = re.compile(r"[ \t\n\r]*\[[ \t\n\r]*")
ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*(\{|$)")
AFTER_ELEMENT = re.compile(r"[ \t\n\r]*(?:(,)[ \t\n\r]*|\][ \t\n\r]*\Z)")


class Readable(Protocol):
    """A path, or a file's content that was taken from an archive."""

    def read_bytes(self) -> bytes: ...


# --- Text ---


@contextmanager
def _opened(path: Readable, offset: int = 0, newline: str | None = None) -> Iterator[TextIO]:
    """Open UTF-8 text at this byte. At the start, the byte order mark that some editors write is skipped."""
    binary = path.open("rb") if isinstance(path, Path) else io.BytesIO(path.read_bytes())
    try:
        with io.TextIOWrapper(binary, "utf-8", newline=newline) as file:
            if binary.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8 or offset:
                binary.seek(offset)
            yield file
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_text(path: Path) -> str:
    limits.check(str(path), path.stat().st_size, limits.FILE_BYTES, "bytes", "a .jsonl file may be of any length")
    with _opened(path) as file:
        return file.read()


class Line(NamedTuple):
    number: int  # from 1
    offset: int  # the byte of the file at which it starts
    text: str  # with its line break, which the last line may lack


def lines(path: Readable, limit: int = limits.ROW_CHARACTERS, offset: int = 0) -> Iterator[Line]:
    """The lines that are not blank, one at a time, from this byte on. One of over `limit` characters is refused."""
    with _opened(path, offset, newline="") as file:
        offset = file.buffer.tell()
        number = 1
        # A line is read only to just past the limit, so that an endless one cannot fill the memory.
        while text := file.readline(limit + len("\r\n")):
            _check_length(text.rstrip("\r\n"), f"{path}:{number}", limit)
            if text.strip():
                yield Line(number, offset, text)
            offset += len(text.encode())
            number += 1


def _check_length(text: str, where: str, limit: int) -> None:
    if len(text) > limit:
        raise UserError(f"{where} is longer than the limit of {limit:,} characters a row")


# --- JSON ---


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


def read_json(path: Path) -> Json:
    return parse(read_text(path), path, dict)


def _check_nesting(row: Json, text: str, where: str) -> None:
    """`text` is what the row was parsed from. Most rows have too few brackets to be deep, which is quickly seen."""
    if text.count("[") + text.count("{") <= limits.NESTING:
        return
    level: list[Any] = [row]  # the objects and arrays at one depth
    for _ in range(limits.NESTING):
        inside: list[Any] = []
        for container in level:
            values = container.values() if isinstance(container, dict) else container
            inside.extend(value for value in values if isinstance(value, dict | list))
        if not inside:
            return
        level = inside
    raise UserError(f"{where} is nested deeper than the limit of {limits.NESTING}")


def _line_rows(path: Readable) -> Iterator[tuple[int, Json]]:
    for number, _, text in lines(path):
        where = f"{path}:{number}"
        if number == 1 and ARRAY_OF_OBJECTS.match(text):
            raise UserError(f"{where} begins a JSON array, and this file must be JSON Lines: one object a line")
        row = parse(text, where, dict)
        _check_nesting(row, text, where)
        yield number, row


def read_rows(path: Readable) -> list[tuple[int, Json]]:
    """The objects of a JSON Lines file, each with its line number."""
    return list(_line_rows(path))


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
        _check_nesting(row, text, f"{path}:{number}")
        if len(text) > limits.ROW_CHARACTERS / 8:  # the limit is on the row's usual form, which may be longer
            _check_length(json.dumps(row, ensure_ascii=False), f"{path}:{number}", limits.ROW_CHARACTERS)
        yield number, row


def holds_lines(path: Path) -> bool:
    """Whether it is JSON Lines. Tools give either suffix to lines and to an array, so the content decides if it can."""
    if path.suffix.lower() not in (".json", ".jsonl"):
        return False
    with _opened(path) as file:
        start = file.read(4096)
    if path.suffix.lower() == ".jsonl":
        return not ARRAY_OF_OBJECTS.match(start)
    return bool(re.match(r"\s*\{[ \t]*\S", start))  # an object that is spread over lines is not a row


def table_rows(path: Path) -> Iterator[tuple[int, Json]]:
    """Numbered objects, one at a time, from JSON Lines or from one JSON array."""
    if path.suffix.lower() not in (".json", ".jsonl"):
        raise UserError(f"{path} must end in .json (one array of rows) or .jsonl (one row a line)")
    return _line_rows(path) if holds_lines(path) else _array_rows(path)


# --- Fields ---


def scalar(value: object, what: str, may_be_blank: bool = False) -> str | int | float:
    """A field's value, which must be text or a number. `what` names the field in an error."""
    if isinstance(value, str | int | float) and (may_be_blank or str(value).strip()):
        return value
    raise UserError(f"{what} is missing, empty, or not text or a number")


def as_id(value: object) -> str:
    """An id as text, such that 7, 7.0 and "7" are the same id."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip()
