"""Write a table as aligned text, Markdown, LaTeX or CSV. Cells are escaped, so a name stays plain text in each."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from topofuse.common import files, json_files

Table = Sequence[Sequence[object]]  # the first row is the header

# What LaTeX needs in place of these characters.
LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    **{character: "\\" + character for character in "&%$#_{}"},
}
# The characters that Markdown would act on. A "]" is one only before a "(", where it would make a link.
MARKDOWN_SPECIAL = re.compile(r"([\\`*_<>|&$~]|\](?=\())")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def cell(value: object) -> str:
    if value is None:
        return "n/a"
    if isinstance(value, float):
        return f"{value:.3f}"
    return str(value)


def one_line_cells(table: Table) -> list[list[str]]:
    """Every cell as text with its whitespace collapsed, so that a line break in a name cannot break a row."""
    rows = []
    for row in table:
        rows.append([" ".join(cell(value).split()) for value in row])
    return rows


def text_table(rows: Table) -> str:
    """A table for the terminal. The first column is aligned to the left, and the others to the right."""
    cells = [list(map(cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        first = row[0].ljust(widths[0])
        others = [text.rjust(width) for text, width in zip(row[1:], widths[1:], strict=True)]
        lines.append("  ".join([first, *others]))
    return "\n".join(lines)


def markdown_text(text: str) -> str:
    return MARKDOWN_SPECIAL.sub(r"\\\1", " ".join(text.split()))


def markdown(table: Table) -> str:
    header, *rows = one_line_cells(table)
    alignments = [":--"] + ["--:"] * (len(header) - 1)
    text = ""
    for row in (header, alignments, *rows):
        text += "| " + " | ".join(map(markdown_text, row)) + " |\n"
    return text


def fill_block(page: Path, name: str, text: str) -> None:
    """Replace what stands between <!-- name --> and <!-- end --> in a page of the docs."""
    before, opening, rest = json_files.read_text(page).partition(f"<!-- {name} -->\n")
    after = rest[rest.index("<!-- end -->") :]
    files.write_text(page, before + opening + text + after)


def _latex_row(texts: list[str]) -> str:
    escapes = str.maketrans(LATEX)
    return " & ".join(text.translate(escapes) for text in texts) + r" \\"


def latex(table: Table) -> str:
    header, *rows = one_line_cells(table)
    alignments = "l" + "r" * (len(header) - 1)
    lines = [
        r"\begin{tabular}{" + alignments + "}",
        r"\hline",
        _latex_row(header),
        r"\hline",
        *map(_latex_row, rows),
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def write_csv(path: Path, table: Table) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in table:
        values = []
        for value in row:
            # A spreadsheet would run text that starts like a formula, so that gets a leading apostrophe.
            is_formula = isinstance(value, str) and value.startswith(FORMULA_STARTS)
            values.append(f"'{value}" if is_formula else value)
        writer.writerow(values)
    files.write_text(path, text.getvalue())
