"""The figures of the probes."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Annotation
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox
from PIL.Image import Image
from torch import Tensor

from topofuse.common.json_files import Json
from topofuse.data.scenes import COLORS
from topofuse.media.images import spaced
from topofuse.reports import plots

# Metric -> its title, and the value that chance gives. The metrics of labels are named by `title`.
METRICS = {
    "ratio": ("Dirichlet ratio (lower is better)", 1.0),
    "rsa": ("RSA", 0.0),
    "eigenmap": ("Agreement with the eigenmap", 0.0),
    "effective_rank": ("Effective rank", None),
    "image_ratio": ("Ratio, by distance in the picture", 1.0),
    "image_rsa": ("RSA, by distance in the picture", 0.0),
    "image_eigenmap": ("Eigenmap, by distance in the picture", 0.0),
    "partial_rsa": ("RSA beyond the picture", 0.0),
    "flat_depth_r2": ("Depth R², from the picture's cues", 0.0),
    "depth_gain_r2": ("Depth R², beyond those cues", 0.0),
    "other_room_ratio": ("Ratio, by another room's depth", 1.0),
    "other_room_rsa": ("RSA beyond the picture, another room", 0.0),
    "own_room_rsa": ("RSA that is this room's own", 0.0),
    "position_r2": ("Position R², camera frame", 0.0),
    "world_r2": ("Position R², world frame", 0.0),
    "size_r2": ("Size R² (the paper's z)", 0.0),
    "height_r2": ("Height R²", 0.0),
}
MARKERS = {"cube": "s", "sphere": "o", "cylinder": "^"}
MAPS_PER_ROW = 10
LARGE_MARKER = 120  # its area, in square points
# Where a name may stand beside its point, best first: its offset in points, and its two alignments.
SIDES = [
    ((0, 7), "center", "bottom"),
    ((0, -7), "center", "top"),
    ((-5, 7), "left", "bottom"),
    ((5, 7), "right", "bottom"),
    ((8, 0), "left", "center"),
    ((-8, 0), "right", "center"),
]

Series = Sequence[Mapping[str, float | None]]  # a value and its interval at each point


def label_of(metric: str) -> str:
    """The label that a metric such as color_knn is about, in words."""
    label = metric.rpartition("_")[0]
    return "colour" if label == "color" else label


def title(metric: str) -> str:
    if metric in METRICS:
        return METRICS[metric][0]
    if metric.endswith("_knn"):
        return f"{label_of(metric).capitalize()}, k-NN accuracy"
    return f"Variance along {label_of(metric)}"


def _line(axes: Axes, x: Sequence[float], series: Series, label: str) -> None:
    def column(key: str) -> np.ndarray:
        return np.array([point[key] for point in series], float)

    (line,) = axes.plot(x, column("value"), ".-", label=plots.literal(label))
    axes.fill_between(x, column("low"), column("high"), color=line.get_color(), alpha=0.18, lw=0)


def curves(
    lines: Mapping[str, Mapping[str, Series]],
    metrics: Sequence[str],
    chance: Mapping[str, float],
    path: Path,
    band: Sequence[int] = (),
    ranks: Sequence[int] = (),
) -> Path:
    """A panel for each metric with a line for each key of `lines`, over the layers or over `ranks`."""
    rows = math.ceil(len(metrics) / 4)
    height = 0.7 + 2.8 * rows
    figure = Figure((13, height))
    figure.subplots_adjust(0.05, 0.95 / height, 0.99, 1 - 0.35 / height, wspace=0.25, hspace=0.45)
    for number, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(rows, 4, number)
        for label, series in lines.items():
            _line(axes, ranks or range(len(series[metric])), series[metric], label)
        if band:
            axes.axvspan(band[0] - 0.5, band[-1] + 0.5, color="gray", alpha=0.12, lw=0, label="LoRA band")
        level = METRICS[metric][1] if metric in METRICS else chance.get(metric)
        if level is not None:
            axes.axhline(level, color="black", lw=0.8, ls=":", label="chance")
        axes.set_title(title(metric), fontsize=11, parse_math=False, y=1)
        axes.set_xlabel("basis rank" if ranks else "decoder layer")
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="lower center", ncols=5, frameon=False)
    return plots.save(figure, path)


def _styles(names: Sequence[str] | None, true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A colour (n, 3) and a marker (n,) for each point. A rendered object keeps its own, and a token's colour says
    where it truly is."""
    if names is None:
        x, y = ((true - true.min(0)) / np.ptp(true, axis=0).clip(min=1e-9)).T
        return np.column_stack([x, y, 1 - x]) * 0.85, np.full(len(true), ".")
    colors = []
    markers = []
    for index, name in enumerate(names):
        color, _, shape = name.partition(" ")
        if color in COLORS and shape in MARKERS:
            colors.append(np.array(COLORS[color]) / 255)
            markers.append(MARKERS[shape])
        else:
            colors.append(colormaps["tab10"](index % 10)[:3])
            markers.append("oDsv^P*"[index // 10 % 7])
    return np.array(colors), np.array(markers)


def _write_names(axes: Axes, points: np.ndarray, names: Sequence[str]) -> None:
    """Each name takes the side of its point on which it covers the fewest points, earlier names and edges."""
    axes.apply_aspect()
    radius = math.sqrt(LARGE_MARKER) / 2 * axes.figure.dpi / 72  # in pixels
    taken = [Bbox([centre - radius, centre + radius]) for centre in axes.transData.transform(points)]

    def clutter(label: Annotation) -> int:
        """Covering something, or crossing an edge, counts twice. Standing close to something counts once."""
        box = label.get_window_extent()
        is_inside = axes.bbox.contains(*box.min) and axes.bbox.contains(*box.max)
        covered = box.count_overlaps(taken)
        covered_or_close = box.padded(radius).count_overlaps(taken)  # beside another point, it would seem to name that
        return covered + covered_or_close + (0 if is_inside else 2)

    for name, point in zip(names, points, strict=False):
        labels = [
            axes.annotate(name[:30], point, offset, textcoords="offset points", ha=ha, va=va, size=8, parse_math=False)
            for offset, ha, va in SIDES
        ]
        best, *others = sorted(labels, key=clutter)
        for label in others:
            label.remove()
        taken.append(best.get_window_extent())


def draw_map(axes: Axes, points: np.ndarray, true: np.ndarray, names: Sequence[str] | None, large: bool) -> None:
    """Points (n, 2) seen from above. A grey line joins each to its true place."""
    centre = true.mean(0)
    reach = max(np.abs(true - centre).max(), 1e-6) * 1.25
    axes.set(xlim=(centre[0] - reach, centre[0] + reach), ylim=(centre[1] - reach, centre[1] + reach))
    axes.set(xticks=[], yticks=[], aspect="equal")
    # All the grey lines are drawn as one, which NaN breaks between the points.
    gap = np.full_like(true, np.nan)
    axes.plot(*np.stack([true, points, gap], 1).reshape(-1, 2).T, color="lightgray", lw=0.8, zorder=0)
    colors, markers = _styles(names, true)
    area = LARGE_MARKER if large else 40
    for marker in np.unique(markers):
        chosen = markers == marker
        axes.scatter(points[chosen, 0], points[chosen, 1], area, colors[chosen], marker=str(marker))
    if large and names:
        _write_names(axes, points, names)


def scene_maps(
    frames: Sequence[Image],
    names: Sequence[str] | None,
    true: np.ndarray,
    maps: Sequence[np.ndarray],
    featured: int,
    path: Path,
) -> Path:
    """The true layout and the `featured` layer's map with the objects' names, some frames, and then every layer's."""
    rows = math.ceil(len(maps) / MAPS_PER_ROW)
    figure = Figure((13, 4.2 + 1.5 * rows))
    grid = figure.add_gridspec(3 + rows, MAPS_PER_ROW, left=0.01, right=0.99, top=0.95, bottom=0.01)
    grid.update(wspace=0.06, hspace=0.25)
    axes = figure.add_subplot(grid[:3, :3], title="true layout, from above")
    draw_map(axes, true, true, names, large=True)
    axes = figure.add_subplot(grid[:3, 3:6], title=f"map at layer {featured}")
    draw_map(axes, maps[featured], true, names, large=True)

    shown = spaced(len(frames), 4)
    side = math.ceil(math.sqrt(len(shown)))
    frame_grid = grid[:3, 6:].subgridspec(side, side, wspace=0.03, hspace=0.2)
    for number, index in enumerate(shown):
        axes = figure.add_subplot(frame_grid[number], xticks=[], yticks=[])
        axes.set_title(f"frame {index}", fontsize=9, pad=2)
        axes.imshow(frames[index])

    for layer, points in enumerate(maps):
        row, column = divmod(layer, MAPS_PER_ROW)
        axes = figure.add_subplot(grid[3 + row, column])
        axes.set_title(f"layer {layer}", fontsize=9, pad=2)
        draw_map(axes, points, true, names, large=False)
    return plots.save(figure, path)


def steering(results: Json, path: Path) -> Path:
    figure = Figure((13, 3.6), layout="constrained")
    at_layer, later, answer = figure.subplots(1, 3)
    for direction, label in (("axis", "along the axis"), ("null", "null-space control")):
        effects = results["effects"][direction]
        _line(at_layer, results["alphas"], effects["readout_by_alpha"], label)
        _line(later, results["layers"], effects["slope_by_layer"], label)
        _line(answer, results["alphas"], effects["margin_by_alpha"], label)
    at_layer.set(title=f"Change in the readout at layer {results['layer']}", xlabel="push")
    later.set(title="Readout per unit of push", xlabel="layer of the probe")
    later.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    answer.set(title="Change in logit(yes) - logit(no)", xlabel="push")
    for axes in figure.axes:
        axes.axhline(0, color="black", lw=0.8, ls=":")
    figure.legend(*at_layer.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return plots.save(figure, path)


def similarity_maps(view: Image, region: np.ndarray, maps: dict[str, dict[int, Tensor]], path: Path) -> None:
    """The image with its region on top, then a row for each depth with the encoders side by side."""
    row_height = min(3.2 * view.height / view.width, 4)
    figure = Figure((8, 1 + 4 * row_height), layout="constrained")
    grid = figure.add_gridspec(4, len(maps))
    figure.add_subplot(grid[0, :]).imshow(view)
    for column, (encoder, layers) in enumerate(maps.items()):
        for row, (layer, values) in enumerate(layers.items(), 1):
            axes = figure.add_subplot(grid[row, column])
            picture = axes.imshow(values.numpy(), "viridis", extent=(0, view.width, view.height, 0))
            figure.colorbar(picture, shrink=0.8)
            axes.set_title(f"{encoder}, layer {layer}", fontsize=10)
    for axes in figure.axes:
        if axes.images:  # a colour bar has none
            axes.contour(region, [0.5], colors="red", linewidths=1.2)
            axes.set_axis_off()
    plots.save(figure, path)
