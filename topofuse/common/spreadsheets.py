"""Read what a spreadsheet saves, as rows of text: CSV, TSV and xlsx files, in which one row names the columns."""

import csv
import datetime
import io
import zipfile
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from topofuse.common import limits
from topofuse.common.errors import UserError, warn

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
DELIMITERS = ",\t;|"  # a spreadsheet saves with semicolons where the decimal mark is a comma
ENCODINGS = ["utf_16", "cp1252"]  # those that Excel offers beside UTF-8
HEADER_WITHIN = 20  # rows, of which the earlier ones may be a title or a sep= line

Lines = list[tuple[int, list[str]]]  # the cells of each row, with the number of its first line
IsKnown = Callable[[str], bool]  # whether a cell is the name of a column that the caller reads


class Sheet(NamedTuple):
    columns: list[str]  # in lower case
    rows: list[tuple[int, dict[str, str]]]  # without their empty cells
    delimiter: str  # empty for a workbook


def _likeness(cells: list[str], is_known: IsKnown) -> tuple[int, bool]:
    """How much a row looks like the header. Past two names the earlier row wins, as options can be such words too."""
    names = {cell.strip() for cell in cells if 0 < len(cell) < 100}
    return min(sum(map(is_known, names)), 2), len(names) > 1


def _decoded(path: Path) -> str:
    data = path.read_bytes()
    if b"\0" not in data:
        with suppress(UnicodeDecodeError):  # valid UTF-8 is never guessed at, since a guess can prefer Windows-1252
            return data.decode("utf-8-sig")

    from charset_normalizer import from_bytes  # Only such a file needs it, and a GPU machine may lack it.

    guess = from_bytes(data, cp_isolation=ENCODINGS).best()
    if guess is None:
        raise UserError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    text = str(guess)
    if guess.encoding == "cp1252":  # other code pages, such as those for Polish or Russian, can pass for it
        example = next((word for word in text.split() if not word.isascii()), "")
        warn(f"{path} is read as Windows-1252, with words such as {example!r:.60}; if that is wrong, save it as UTF-8")
    return text


def _text_lines(path: Path, is_known: IsKnown) -> tuple[Lines, str]:
    text = io.StringIO(_decoded(path), newline=None)
    csv.field_size_limit(limits.FILE_BYTES - 1)  # a cell may hold an image

    # The delimiter is the one that parts a line into the best header.
    head = [line[:10_000] for line in islice(text, HEADER_WITHIN)] or [""]
    delimiter = max(
        DELIMITERS,
        key=lambda mark: max(_likeness(next(csv.reader([line], delimiter=mark), []), is_known) for line in head),
    )

    text.seek(0)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    lines = []
    number = 1
    try:
        for cells in reader:
            lines.append((number, [cell.strip() for cell in cells]))
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}:{number} is not a valid row of a table: {error}") from error
    return lines, delimiter


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, int | float) and cell.number_format.endswith("%"):
        return f"{100 * value:g}%"
    if isinstance(value, datetime.time) and "ss" not in cell.number_format.lower():
        return f"{value.hour}:{value.minute:02}"  # Excel keeps a typed 1:15 as 01:15:00, which would be 4,500 seconds
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value).strip()


def _workbook_lines(path: Path) -> Lines:
    import openpyxl  # Only a workbook needs it, and a GPU machine may lack it.

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        limits.check(str(path), unpacked, limits.FILE_BYTES, "bytes when it is unpacked")
        with path.open("rb") as file:
            first, *others = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            first.reset_dimensions()  # some writers state too few rows
            lines = [(number, list(map(_shown, cells))) for number, cells in enumerate(first.iter_rows(), 1)]
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise UserError(f"{path} is not a readable workbook: {error}") from error
    if others:
        warn(f"{path}: only the sheet {first.title!r} is read, and not {', '.join(repr(s.title) for s in others)}")
    return lines


def read(path: Path, is_known: IsKnown) -> Sheet:
    limits.check(str(path), path.stat().st_size, limits.FILE_BYTES, "bytes", "save it as parquet or JSON Lines")
    if path.suffix.lower() == ".xlsx":
        lines, delimiter = _workbook_lines(path), ""
    else:
        lines, delimiter = _text_lines(path, is_known)
    lines = [(number, cells) for number, cells in lines if any(cells)]
    if not lines:
        return Sheet([], [], delimiter)

    header_number, header = max(lines[:HEADER_WITHIN], key=lambda line: _likeness(line[1], is_known))
    names = [cell.lower() for cell in header]
    for name in names:
        if name and names.count(name) > 1:
            raise UserError(f"{path}:{header_number}: two columns are called {name!r}")
    columns = [name or f"column_{place}" for place, name in enumerate(names, 1)]

    rows = []
    for number, cells in lines:
        if number <= header_number or cells == header:  # files that were joined repeat it
            continue
        if any(cells[len(columns) :]):
            advice = "put quotes round a text that holds the delimiter"
            raise UserError(f"{path}:{number} has more cells than there are columns; {advice}")
        rows.append((number, {name: cell for name, cell in zip(columns, cells, strict=False) if cell}))
    return Sheet(columns, rows, delimiter)
