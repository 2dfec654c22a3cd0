"""A comparison of evaluation runs as Markdown, CSV, LaTeX and a plot. A name stays plain text in each."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from topofuse.common import files, json_files

Table = Sequence[Sequence[object]]  # the first row is the header


def cell(value: object) -> str:
    return "n/a" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def text_table(rows: Table) -> str:
    """The first column to the left, the others to the right."""
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)


LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
         ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "[": "{[}", "]": "{]}", "*": "{*}"}  # fmt: skip


def _cells(table: Table) -> list[list[str]]:
    return [[" ".join(cell(value).split()) for value in row] for row in table]


def markdown(table: Table) -> str:
    header, *rows = ([re.sub(r"([\\`*_<>|&$~]|\](?=\())", r"\\\1", text) for text in row] for row in _cells(table))
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, [":--", *["--:"] * (len(header) - 1)], *rows))


def fill_block(page: Path, name: str, text: str) -> None:
    """Replace what stands between <!-- name --> and <!-- end --> in a page of the docs."""
    before, mark, rest = json_files.read_text(page).partition(f"<!-- {name} -->\n")
    files.write_text(page, f"{before}{mark}{text}{rest[rest.index('<!-- end -->') :]}")


def latex(table: Table) -> str:
    def escape(text: str) -> str:
        return "".join(LATEX.get(c, f"\\{c}" if c in "&%$#_{}" else c) for c in text)

    header, *rows = (" & ".join(map(escape, row)) + " \\\\\n" for row in _cells(table))
    opening = "\\begin{tabular}{l" + "r" * (len(table[0]) - 1) + "}\n"
    return "\\hline\n".join([opening, header, "".join(rows), "\\end{tabular}\n"])


def write_csv(path: Path, table: Table) -> None:
    """A spreadsheet would run text that starts like a formula, so that gets a leading apostrophe."""
    text = io.StringIO()
    for row in table:
        csv.writer(text, lineterminator="\n").writerow(
            f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value for value in row
        )
    files.write_text(path, text.getvalue())
