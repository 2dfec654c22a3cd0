"""Read CSV and TSV files, whose first row names the columns, as rows of text."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from topofuse.common import json_files, limits
from topofuse.common.errors import UserError

SUFFIXES = (".csv", ".tsv")
QUOTED = r"'[^']*'|\"[^\"]*\""
DELIMITERS = ",\t;"  # a spreadsheet saves with semicolons where the decimal mark is a comma


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with the number of its first line. Columns are named in lower case, and empty cells are left out."""
    text = json_files.read_text(path)
    first_line = text.lstrip().partition("\n")[0]
    csv.field_size_limit(limits.ROW_CHARACTERS)
    delimiter = max(DELIMITERS, key=first_line.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    number = 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            where = f"{path}:{number}"
            if any(cells) and not header:
                header = _header(cells, where)
            elif any(cells[len(header) :]):
                advice = "put quotes round a text that holds the delimiter"
                raise UserError(f"{where} has more cells than there are columns; {advice}")
            elif any(cells):
                yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name and cell}
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}:{number} is not a valid row of a table: {error}") from error


def _header(cells: list[str], where: str) -> list[str]:
    names = [cell.lower() for cell in cells]
    if sum(map(bool, names)) < 2:
        raise UserError(
            f"{where} must name the columns, parted by commas, tabs or semicolons; remove what is above them"
        )
    for name in names:
        if name and names.count(name) > 1:
            raise UserError(f"{where}: two columns are called {name!r}")
    return names


def unpacked(cell: Any) -> Any:
    """The list or dict that a cell holds, as JSON or as pandas writes it. Any other cell stays as it is."""
    if not isinstance(cell, str) or cell[:1] + cell[-1:] not in ("[]", "{}"):
        return cell
    if re.fullmatch(rf"\[({QUOTED})(\s+({QUOTED}))+\]", cell):  # NumPy prints an array without commas
        cell = f"[{','.join(re.findall(QUOTED, cell))}]"
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue  # it is text that only looks so
    return cell
