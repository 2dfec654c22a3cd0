"""The figures and pages that the scripts write."""

import html
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL.Image import Image
from torch import Tensor

from topofuse import folders

LATENT_METRICS = {  # key -> (title, the value that means no map)
    "ratio": ("Dirichlet ratio (lower is better)", 1.0),
    "rsa": ("RSA (higher is better)", 0.0),
    "position_r2": ("Held-out position R²", 0.0),
    "effective_rank": ("Effective rank", None),
}
STYLE = "body{font:16px sans-serif;max-width:75em;margin:2em auto}img{width:100%}td,th{padding:0 1em;text-align:right}"


def save(figure: Figure, path: Path) -> None:
    with folders.atomic(path) as scratch:
        figure.savefig(scratch, dpi=110)


def training_curves(rows: Sequence[folders.Json], path: Path) -> None:
    names = [name for name in ("loss", "cross_entropy", "ratio", "grad_norm", "lr") if name in rows[0]]
    figure = Figure((3.2 * len(names), 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
        axes.plot([row["step"] for row in rows], [row[name] for row in rows], marker="." if len(rows) < 60 else "")
        axes.set(title=name.replace("_", " "), xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    save(figure, path)


def layer_curves(report: folders.Json, path: Path) -> None:
    metrics, band = report["metrics"][report["split"]], report["lora_layers"]
    figure = Figure((13, 3.4), layout="constrained")
    for axes, (name, (title, chance)) in zip(figure.subplots(1, 4), LATENT_METRICS.items(), strict=True):
        for view, label, color in (("raw", "raw", "tab:gray"), ("spatial", "identity removed", "tab:blue")):
            axes.plot(np.array(metrics[view][name], float), ".-", color=color, label=label)
        axes.axvspan(band[0] - 0.5, band[-1] + 0.5, color="tab:orange", alpha=0.15, lw=0, label="proposed band")
        if chance is not None:
            axes.axhline(chance, color="black", lw=0.8, ls=":", label="no map")
        axes.set(title=title, xlabel="decoder layer")
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    save(figure, path)


def contact_sheet(entries: Sequence[tuple[str, Sequence[Image]]], columns: int, path: Path) -> None:
    """One row for each (caption, frames)."""
    heights = [2.5 if frames else 0.7 for _, frames in entries]
    figure = Figure((13, sum(heights)), layout="constrained")
    panels = figure.subfigures(len(entries), 1, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (caption, frames) in zip(panels, entries, strict=True):
        panel.suptitle(caption, x=0.005, ha="left", fontsize=9, parse_math=False)
        for index, axes in enumerate(panel.subplots(1, columns, squeeze=False)[0] if frames else []):
            axes.set_axis_off()
            if index < len(frames):
                axes.imshow(frames[index])
    save(figure, path)


def similarity_maps(view: Image, region: np.ndarray, maps: dict[str, dict[int, Tensor]], path: Path) -> None:
    """The image with its region on top, then a row for each depth with the encoders side by side."""
    figure = Figure((8, 1 + 4 * min(3.4 * view.height / view.width, 4)), layout="constrained")
    grid = figure.add_gridspec(4, len(maps))
    figure.add_subplot(grid[0, :]).imshow(view)
    for column, (encoder, layers) in enumerate(maps.items()):
        for row, (layer, values) in enumerate(layers.items(), 1):
            axes = figure.add_subplot(grid[row, column])
            figure.colorbar(axes.imshow(values.numpy(), "viridis", extent=(0, view.width, view.height, 0)), shrink=0.8)
            axes.set_title(f"{encoder}, layer {layer}", fontsize=10)
    for axes in figure.axes:
        if axes.images:
            axes.contour(region, [0.5], colors="red", linewidths=1.2)
            axes.set_axis_off()
    save(figure, path)


def cell(value: object) -> str:
    return "n/a" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def text_table(rows: Sequence[Sequence[object]]) -> str:
    """The first column to the left, the others to the right."""
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)


def page(path: Path, title: str, lines: Sequence[str], image: str, rows: Sequence[Sequence[object]]) -> None:
    """A page that opens offline: a few sentences, a figure beside it, and a table. All text is escaped."""
    tags = ["th", *["td"] * (len(rows) - 1)]
    table = "\n".join(
        "<tr>" + "".join(f"<{tag}>{html.escape(cell(value))}</{tag}>" for value in row) + "</tr>"
        for tag, row in zip(tags, rows, strict=True)
    )
    body = "\n".join(f"<p>{html.escape(line)}</p>" for line in lines)
    folders.write_text(
        path,
        f'<!doctype html>\n<meta charset="utf-8">\n<title>{html.escape(title)}</title>\n<style>{STYLE}</style>\n'
        f"<h1>{html.escape(title)}</h1>\n{body}\n"
        f'<img src="{image}" alt="Metrics by layer">\n<table>\n{table}\n</table>\n',
    )
