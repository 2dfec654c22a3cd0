"""The figures, tables and pages that several scripts write. Text from users is never interpreted as markup."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL.Image import Image

from topofuse.common import files
from topofuse.common.json_files import Json


def literal(label: str) -> str:
    """A legend label that matplotlib neither typesets as maths nor hides."""
    return (" " if label.startswith("_") else "") + label.replace("$", r"\$")


def save(figure: Figure, path: Path) -> Path:
    with files.atomic(path) as scratch:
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
