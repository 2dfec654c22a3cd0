"""Read what a spreadsheet saves, as rows of text: CSV, TSV and xlsx files, in which one row names the columns."""

import csv
import io
import zipfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from topofuse.common import limits
from topofuse.common.errors import UserError, warn

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
DELIMITERS = ",\t;|"  # a spreadsheet saves with semicolons where the decimal mark is a comma
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those that Excel offers
HEADER_WITHIN = 20  # rows, of which the earlier ones may be a title or a sep= line

Lines = list[tuple[int, list[str]]]  # the cells of each row, with the number of its first line
IsKnown = Callable[[str], bool]  # whether a cell is the name of a column that the caller reads


class Sheet(NamedTuple):
    columns: list[str]  # in lower case
    rows: list[tuple[int, dict[str, str]]]  # without their empty cells
    delimiter: str  # empty for a workbook


def _likeness(cells: list[str], is_known: IsKnown) -> tuple[int, bool]:
    """How much a row looks like the header."""
    names = {cell.strip() for cell in cells if 0 < len(cell) < 100}
    return sum(map(is_known, names)), len(names) > 1


def _text_lines(path: Path, is_known: IsKnown) -> tuple[Lines, str]:
    from charset_normalizer import from_bytes  # Only a spreadsheet needs it, and a GPU machine may lack it.

    decoded = from_bytes(path.read_bytes(), cp_isolation=ENCODINGS).best()
    if decoded is None:
        raise UserError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    text = io.StringIO(str(decoded), newline=None)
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
    if cell.value is None:
        return ""
    if isinstance(cell.value, int | float) and cell.number_format.endswith("%"):
        return f"{100 * cell.value:g}%"
    return str(cell.value).strip()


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
