"""The figures, tables and pages that several scripts write. Text from users is never interpreted as markup."""

import base64
import html
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL.Image import Image

from topofuse import folders
from topofuse.records import Json

Table = Sequence[Sequence[object]]  # the first row is the header
STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; max-width: 78em; margin: 2em auto; padding: 0 1em }
img { max-width: 100% } div { overflow-x: auto } table { border-collapse: collapse; font-size: 14px }
td, th { padding: 2px 10px; text-align: right; border-bottom: 1px solid #ddd } td { white-space: nowrap }
td:first-child, th:first-child { text-align: left }
"""


def literal(label: str) -> str:
    """A legend label that matplotlib neither typesets as maths nor hides."""
    return (" " if label.startswith("_") else "") + label.replace("$", r"\$")


def save(figure: Figure, path: Path) -> Path:
    with folders.atomic(path) as scratch:
        figure.savefig(scratch, dpi=100)
    return path


def training_curves(rows: Sequence[Json], held_out: Sequence[Json], path: Path) -> None:
    figure = Figure((15, 5.6 if held_out else 2.8), layout="constrained")
    panels: list[tuple[Sequence[Json], str, list[str]]]
    panels = [(rows, "", [name for name in ("loss", "cross_entropy", "ratio", "grad_norm", "lr") if name in rows[0]])]
    panels += [(held_out, "held-out ", ["accuracy", "ratio", "rsa", "effective_rank", "position_r2"])] * bool(held_out)
    for index, (log, prefix, names) in enumerate(panels):
        for column, name in enumerate(names):
            axes = figure.add_subplot(len(panels), len(names), index * len(names) + column + 1)
            axes.plot([row["step"] for row in log], np.array([row[name] for row in log], float), ".-"[len(log) > 60 :])
            axes.set(title=prefix + name.replace("_", " "), xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    save(figure, path)


def contact_sheet(entries: Sequence[tuple[str, Sequence[Image]]], columns: int, path: Path) -> None:
    """One row for each (caption, frames)."""
    heights = [0.2 + 0.16 * len(caption.splitlines()) + 12 / columns * bool(frames) for caption, frames in entries]
    figure, top = Figure((12.6, sum(heights))), sum(heights)
    for (caption, frames), height in zip(entries, heights, strict=True):
        figure.text(0.01, (top - 0.1) / sum(heights), caption, va="top", fontsize=9, parse_math=False)
        top -= height
        for index, frame in enumerate(frames):
            axes = figure.add_axes(
                (0.01 + 0.98 * index / columns, top / sum(heights), 0.96 / columns, 12 / columns / sum(heights))
            )
            axes.imshow(frame)
            axes.set_anchor("NW")
            axes.set_axis_off()
    save(figure, path)


def cell(value: object) -> str:
    return "n/a" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def text_table(rows: Table) -> str:
    """The first column to the left, the others to the right."""
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)


def page(path: Path, title: str, sections: dict[str, list[str | Path | Table]]) -> None:
    """One file that opens offline. Under each heading: paragraphs, PNG files and tables."""

    def tag(name: str, value: object) -> str:
        return f"<{name}>{html.escape(cell(value))}</{name}>"

    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        tag("title", title),
        f"<style>{STYLE}</style>",
    ]
    parts.append(tag("h1", title))
    for heading, blocks in sections.items():
        parts.append(tag("h2", heading))
        for block in blocks:
            if isinstance(block, str):
                parts.append(tag("p", block))
            elif isinstance(block, Path):
                data = base64.b64encode(block.read_bytes()).decode()
                parts.append(f'<img alt="{html.escape(heading)}" src="data:image/png;base64,{data}">')
            else:
                rows = [
                    "".join(tag("td" if index else "th", value) for value in row) for index, row in enumerate(block)
                ]
                parts.append("<div><table>\n" + "".join(f"<tr>{row}</tr>\n" for row in rows) + "</table></div>")
    folders.write_text(path, "\n".join(parts) + "\n</html>\n")
