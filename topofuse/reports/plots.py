"""The figures that several scripts write. Text from users is never interpreted as markup."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL.Image import Image

from topofuse.common import files
from topofuse.common.json_files import Json


def literal(label: str) -> str:
    """A legend label that matplotlib neither typesets as maths nor hides."""
    escaped = label.replace("$", r"\$")
    return " " + escaped if label.startswith("_") else escaped


def save(figure: Figure, path: Path) -> Path:
    with files.atomic(path) as scratch:
        figure.savefig(scratch, dpi=100)
    return path


def training_curves(panels: Mapping[str, tuple[Sequence[Json], str]], path: Path) -> None:
    """A panel for each title, showing one field of some rows against their step."""
    columns = min(len(panels), 5)
    lines = math.ceil(len(panels) / columns)
    figure = Figure((3 * columns, 2.8 * lines))
    # Fixed margins, since working them out would take longer than a small model's checkpoint does.
    figure.subplots_adjust(0.25 / columns, 0.18 / lines, 0.99, 1 - 0.15 / lines, wspace=0.35, hspace=0.5)
    for number, (title, (rows, field)) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, number)
        rows = [row for row in rows if row.get(field) is not None]
        style = "-" if len(rows) > 60 else "."
        axes.plot([row["step"] for row in rows], [row[field] for row in rows], style)
        axes.set_title(title.replace("_", " "), parse_math=False, y=1)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    save(figure, path)


def contact_sheet(entries: Sequence[tuple[str, Sequence[Image]]], columns: int, path: Path) -> None:
    """One row for each (caption, frames). Lengths are in inches."""
    frame_height = 12 / columns
    heights = []
    for caption, frames in entries:
        caption_height = 0.2 + 0.16 * len(caption.splitlines())
        heights.append(caption_height + frame_height if frames else caption_height)
    total = sum(heights)

    figure = Figure((12.6, total))
    top = total
    for (caption, frames), height in zip(entries, heights, strict=True):
        figure.text(0.01, (top - 0.1) / total, caption, va="top", fontsize=9, parse_math=False)
        top -= height
        for index, frame in enumerate(frames):
            left = 0.01 + 0.98 * index / columns
            axes = figure.add_axes((left, top / total, 0.96 / columns, frame_height / total))
            axes.imshow(frame)
            axes.set_anchor("NW")
            axes.set_axis_off()
    save(figure, path)
