"""The one reader of tables: JSON, JSON Lines, parquet, and what a spreadsheet saves.

An image that a table holds is given as a name, which `embedded_bytes` opens. For parquet that name is only the image's
place and digest, so that a file of any size can be read.
"""

import base64
import hashlib
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from topofuse.common import fields, json_files, limits, spreadsheets
from topofuse.common.errors import UserError
from topofuse.common.fields import Columns
from topofuse.common.json_files import Json

SUFFIXES = (".jsonl", ".json", ".parquet", *spreadsheets.SUFFIXES)
IN_PARQUET = re.compile(r"cell:(\d+):(\d+):(\d+):([\w-]+)")  # the row group, the row, which of its images, and a digest
IN_BASE64 = re.compile(r"data:[^,]*;base64,|(?=(/9j/|iVBORw0KGg|R0lGOD|UklGR)[\w+/]{40})")  # JPEG, PNG, GIF or WebP
BETWEEN_PATHS = re.compile(r"\s*[;|\n]\s*|(?<=\.\w{3}),\s*|(?<=\.\w{4}),\s*")


class Record(NamedTuple):
    number: int  # of its line, or of its place in an array or a parquet file
    values: Json
    delimiter: str | None = None  # of a spreadsheet, in which every value is text; empty for a workbook
    cell: tuple[int, int] | None = None  # in a parquet file, its row group and its place there


# --- Images inside a table ---


def is_embedded(name: str) -> bool:
    return bool(IN_BASE64.match(name) or IN_PARQUET.fullmatch(name))


def _digest(data: bytes) -> str:
    """It starts with the size and the CRC-32, by which the same image is known as a file."""
    return f"{len(data)}-{zlib.crc32(data):08x}-{hashlib.blake2b(data, digest_size=4).hexdigest()}"


def embedded_digest(name: str) -> str:
    place = IN_PARQUET.fullmatch(name)
    return place[4] if place else _digest(embedded_bytes(name, None))


def _as_json(value: Any, name_of: Callable[[bytes], str]) -> Any:
    """A value from parquet, with a name in place of each file's content. The hub keeps that as {bytes, path}."""
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):
        value = value["bytes"]
    if isinstance(value, bytes):
        return name_of(value)
    if isinstance(value, dict):
        return {key: _as_json(entry, name_of) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(entry, name_of) for entry in value]
    return value if isinstance(value, str | int | float | None) else str(value)  # such as a date


@lru_cache(maxsize=2)
def _row_group(path: Path, group: int, changed: int) -> pa.Table:
    """Parquet is read a whole group at a time. `changed` is only part of the cache's key."""
    return pq.ParquetFile(path).read_row_group(group)


def embedded_bytes(name: str, table: Path | None) -> bytes:
    place = IN_PARQUET.fullmatch(name)
    if not place or not table:
        try:
            return base64.b64decode(name.rpartition(",")[2])
        except ValueError as error:
            raise UserError(f"an image in the row is not valid base64: {error}") from error

    images: list[bytes] = []

    def collect(data: bytes) -> str:
        images.append(data)
        return ""

    group, row, index = map(int, place.groups()[:3])
    try:
        _as_json(_row_group(table, group, table.stat().st_ctime_ns).slice(row, 1).to_pylist(), collect)
        return images[index]
    except (pa.ArrowException, IndexError) as error:
        raise UserError(f"{table} is damaged, or has changed: {error}") from error


# --- Rows ---


def _with_names(values: Json, cell: tuple[int, int], names: dict[str, str]) -> Json:
    """`names` has the images of the earlier rows, so that one which comes again is encoded only once."""
    digests = []

    def name_of(data: bytes) -> str:
        digests.append(_digest(data))
        return names.setdefault(digests[-1], f"cell:{cell[0]}:{cell[1]}:{len(digests) - 1}:{digests[-1]}")

    return _as_json(values, name_of)


def _parquet(path: Path, without: Collection[str]) -> Iterator[Record]:
    names: dict[str, str] = {}
    number = 0
    try:
        file = pq.ParquetFile(path)
        columns = [name for name in file.schema_arrow.names if name not in without]
        for group in range(file.num_row_groups):
            for index, values in enumerate(file.read_row_group(group, columns).to_pylist()):
                number += 1
                yield Record(number, _with_names(values, (group, index), names), cell=(group, index))
    except pa.ArrowException as error:
        raise UserError(f"{path} is not a readable parquet file: {error}") from error


def _spreadsheet(path: Path, columns: Columns) -> Iterator[Record]:
    own = {name for names in columns.values() for name in names}

    def is_known(cell: str) -> bool:
        return fields.field_of(cell) not in (None, "option") or fields.spelled(cell) in own  # "A" may be an answer

    sheet = spreadsheets.read(path, is_known)
    by_index = {cells.get("index"): cells.get("image", "") for _, cells in sheet.rows}
    for number, cells in sheet.rows:
        # VLMEvalKit stores an image once, and in later rows the index of the row that has it.
        if "image" in cells and is_embedded(by_index.get(cells["image"], "").lstrip("['\"")):
            cells["image"] = by_index[cells["image"]]
        text = sum(len(cell) for cell in cells.values() if not is_embedded(cell[:200].lstrip("['\"")))
        limits.check(f"{path}:{number}", text, limits.ROW_CHARACTERS, "characters")
        yield Record(number, dict.fromkeys(sheet.columns, "") | cells, sheet.delimiter)


def read(path: Path, columns: Columns | None = None, without: Collection[str] = ()) -> Iterator[Record]:
    """A table's rows as they are written. `columns` helps to find a header, and parquet's `without` are not read."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path} must end in one of {', '.join(SUFFIXES)}")
    if suffix == ".parquet":
        return _parquet(path, without)
    if suffix in spreadsheets.SUFFIXES:
        return _spreadsheet(path, columns or {})
    return (Record(number, values) for number, values in json_files.table_rows(path))


def _with_lists(cells: Json, root: Path) -> Json:
    """A spreadsheet's row, with a list where one cell has several paths or answers."""
    values = {}
    for key, cell in cells.items():
        field = fields.field_of(key)
        listed = fields.unpacked(cell) if field in ("answer", *fields.MEDIA) else cell
        values[key] = cell
        if isinstance(listed, list) and all(isinstance(entry, str) for entry in listed):  # [1, 2] may be one point
            values[key] = listed
        elif field in fields.MEDIA and isinstance(listed, str) and not is_embedded(cell):
            paths = BETWEEN_PATHS.split(cell)
            if len(paths) > 1 and not os.path.exists(root / cell.replace("\\", "/")):
                values[key] = paths
    return values


def read_own(path: Path, root: Path, columns: Columns, found: set[str]) -> Iterator[Record]:
    """The rows of a user's table after --columns, whose check needs `found`. Media paths start at `root`."""
    for record in read(path, columns):
        if columns:
            found.update(record.values)
            record = record._replace(values=fields.renamed(record.values, columns))
        if record.delimiter is not None:
            record = record._replace(values=_with_lists(record.values, root))
        yield record
