"""The sentences, figures and pages of probe.py. Nothing here computes a metric."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL.Image import Image
from torch import Tensor

from topofuse.common.errors import warn
from topofuse.common.json_files import Json
from topofuse.data.scenes import COLORS, Clip
from topofuse.media.images import spaced
from topofuse.reports import pages, plots, stats, tables

METRICS = {  # key -> (title, the value that chance gives)
    "ratio": ("Dirichlet ratio (lower is better)", 1.0),
    "rsa": ("RSA", 0.0),
    "eigenmap": ("Agreement with the eigenmap", 0.0),
    "effective_rank": ("Effective rank", None),
    "color_knn": ("Colour, k-NN accuracy", 1 / 8),
    "shape_knn": ("Shape, k-NN accuracy", 1 / 3),
    "position_r2": ("Position R², camera frame", 0.0),
    "world_r2": ("Position R², world frame", 0.0),
    "size_r2": ("Size R² (the paper's z)", 0.0),
    "color_variance": ("Variance along colour", None),
    "shape_variance": ("Variance along shape", None),
    "position_variance": ("Variance along position", None),
}
VIEWS = {"raw": "raw", "spatial": "identity removed", "other": "the other probe's basis removed"}
MARKERS = {"cube": "s", "sphere": "o", "cylinder": "^"}

Series = Sequence[Mapping[str, float | None]]  # a value and its interval at each point


def _line(axes: Axes, x: Sequence[float], series: Series, label: str) -> None:
    value, low, high = (np.array([point[key] for point in series], float) for key in ("value", "low", "high"))
    (line,) = axes.plot(x, value, ".-", label=plots.literal(label))
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.18, lw=0)


def curves(
    lines: Mapping[str, Mapping[str, Series]], names: Sequence[str], path: Path, band: Sequence[int] = (),
    ranks: Sequence[int] = (),
) -> Path:  # fmt: skip
    """A panel for each metric and a line for each label, over the layers or over `ranks`."""
    figure = Figure((13, 0.5 + 2.8 * math.ceil(len(names) / 4)), layout="constrained")
    for index, name in enumerate(names):
        axes, (title, chance) = figure.add_subplot(math.ceil(len(names) / 4), 4, index + 1), METRICS[name]
        for label, metrics in lines.items():
            _line(axes, ranks or range(len(metrics[name])), metrics[name], label)
        if band:
            axes.axvspan(band[0] - 0.5, band[-1] + 0.5, color="gray", alpha=0.12, lw=0, label="LoRA band")
        if chance is not None:
            axes.axhline(chance, color="black", lw=0.8, ls=":", label="chance")
        axes.set(title=title, xlabel="basis rank" if ranks else "decoder layer")
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return plots.save(figure, path)


def scene_maps(
    clip: Clip, frames: Sequence[Image], valid: Sequence[int], maps: Sequence[np.ndarray], path: Path
) -> Path:
    """Frames and the true layout, then the map recovered at each layer. A line joins each object to its true place."""
    true, rows = np.array(clip.coords)[valid, :2], math.ceil(len(maps) / 10)
    figure = Figure((13, 2.7 + 1.5 * rows))
    grid = figure.add_gridspec(2 + rows, 10, left=0.01, right=0.99, top=0.94, bottom=0.01, wspace=0.06, hspace=0.25)
    for column, index in enumerate(spaced(len(frames), 4)):
        axes = figure.add_subplot(
            grid[:2, 2 * column + 2 : 2 * column + 4], title=f"frame {index}", xticks=[], yticks=[]
        )
        axes.imshow(frames[index])
    panels = [(grid[:2, :2], "true layout", true, 160)]
    panels += [(grid[2 + layer // 10, layer % 10], f"layer {layer}", points, 40) for layer, points in enumerate(maps)]
    reach = np.abs(true - true.mean(0)).max() * 1.25
    for place, title, points, size in panels:
        axes = figure.add_subplot(place, xticks=[], yticks=[], aspect="equal")
        axes.set_title(title, fontsize=9, pad=2)
        axes.set(xlim=true[:, 0].mean() + np.array([-reach, reach]), ylim=true[:, 1].mean() + np.array([-reach, reach]))
        axes.plot(*np.stack([true, points]).transpose(2, 0, 1), color="lightgray", lw=0.8, zorder=0)
        for index, point in zip(valid, points, strict=True):
            color, _, shape = clip.names[index].partition(" ")
            axes.scatter(
                point[0],
                point[1],
                size,
                color=np.array(COLORS.get(color, (90, 90, 90))) / 255,
                marker=MARKERS.get(shape, "D"),
            )
    return plots.save(figure, path)


def finish(out: Path, title: str, findings: list[str], warnings: list[str], sections: dict[str, list]) -> None:
    notes = [f"Warning: {warning}." for warning in warnings]
    pages.page(out / "index.html", title, {"What was found": [*findings, *notes], **sections})
    print("\n".join([*findings, f"Report: {out / 'index.html'}"]))
    for warning in warnings:
        warn(warning)


def layers_page(out: Path, report: Json, scene_figures: dict[str, Path]) -> None:
    split, lora, loss = report["split"], report["lora_layers"], report["loss_layers"]
    metrics, summary = report["metrics"][split], report["summary"][split]
    raw, spatial = (
        {name: stats.show(value, 2) for name, value in summary[view].items()} for view in ("raw", "spatial")
    )
    ratio, rsa = summary["spatial"]["ratio"], summary["spatial"]["rsa"]
    found = ratio["high"] is not None and rsa["low"] is not None and ratio["high"] < 1 and rsa["low"] > 0
    verdict = (
        "no map that can be told from chance" if not found else f"a {'faint' if ratio['value'] > 0.9 else 'clear'} map"
    )
    findings = [
        f"On {report['scenes'][split]} scenes ({split}), layers {loss[0]}-{loss[-1]} hold {verdict}. With "
        f"{report['basis_rank']} identity directions removed, the Dirichlet ratio is {spatial['ratio']} and RSA "
        f"{spatial['rsa']}; before, {raw['ratio']} and {raw['rsa']}. Chance is 1 and 0; brackets are 95% intervals.",
        f"There, colour is read with accuracy {raw['color_knn']} and shape {raw['shape_knn']}; after the removal, "
        f"{spatial['color_knn']} and {spatial['shape_knn']}. Position R² goes from {raw['position_r2']} to "
        f"{spatial['position_r2']}.",
        f"{report['valid_share']:.0%} of the objects could be pooled. The ratio is lowest around these layers, so the "
        f"proposal is --lora-layers {lora[0]}-{lora[-1]} --loss-layers {loss[0]}-{loss[-1]}.",
    ]
    if "other" in summary:
        other = {name: stats.show(value, 2) for name, value in summary["other"].items()}
        findings.append(f"With the other probe's basis the ratio is {other['ratio']} and RSA {other['rsa']}.")

    lines, names = {VIEWS[view]: values for view, values in metrics.items()}, list(METRICS)
    sections: dict[str, list] = {
        "The map, layer by layer": [
            "Do objects that are close in the scene have close vectors? Shading is the 95% interval over scenes.",
            curves(lines, names[:4], out / "layers.png", lora),
        ],
        "What the vectors encode": [
            "Each probe is scored on scenes it was not fitted on. Objects rest on the floor, so z is size.",
            curves(lines, names[4:], out / "probes.png", lora),
        ],
    }
    if sweep := report["rank_sweep"]:
        shown = ["ratio", "rsa", "color_knn", "position_r2"]
        figure = curves({"identity removed": sweep["metrics"]}, shown, out / "ranks.png", ranks=sweep["ranks"])
        sections[f"How many directions to remove, at layer {sweep['layer']}"] = [figure]
    for scene, figure in scene_figures.items():
        sections[f"Scene {scene}"] = [
            "Each map is the first two principal components, identity removed, turned, mirrored and scaled to fit the "
            "true layout. With so few objects, that fit flatters even noise: judge by the curves above. "
            "Squares are cubes, triangles are cylinders, and a grey line leads to the object's true place.",
            figure,
        ]
    depth = report["extraction"]["depth"]
    extra = [name for name in metrics["spatial"] if name not in METRICS]
    sections["Every layer, identity removed"] = [[
        ["layer", *names, *extra],
        *([i, *(metrics["spatial"][name][i]["value"] for name in names + extra)] for i in range(depth)),
    ]]  # fmt: skip
    finish(out, f"Latent scene topology of {report['extraction']['model']}", findings, report["warnings"], sections)


def compare_page(out: Path, report: Json) -> None:
    arms, layers = report["arms"], report["layers"]
    (base, first), *others = arms.items()
    table: list[list[object]] = [
        ["metric", base, *(f"{name}{part}" for name, _ in others for part in ("", ": difference"))]
    ]
    for metric, (title, _) in METRICS.items():
        table.append([title, stats.show(first["summary"][metric])])
        for _, arm in others:
            difference = arm["difference"][metric]
            seeds = "" if difference["two_se"] is None else f", 2 SE {difference['two_se']:.3f}"
            table[-1] += [tables.cell(arm["summary"][metric]["value"]), stats.show(difference, sign="+") + seeds]
    findings = [
        f"{report['scenes']} scenes ({report['split']}), mean of layers {', '.join(map(str, layers))}, "
        f"{VIEWS[report['view']]}."
    ]
    for name, arm in others:
        moved = [
            f"{METRICS[metric][0].partition(' (')[0]} {change['value']:+.3f}"
            for metric, change in arm["difference"].items()
            if change["low"] is not None and change["low"] * change["high"] > 0
        ]
        outcome = (
            f"the interval excludes zero for {'; '.join(moved)}" if moved else "no difference can be told from zero"
        )
        findings.append(f"{name} ({arm['seeds']} seed{'s' * (arm['seeds'] > 1)}) against {base}: {outcome}.")
    note = (
        "Brackets are 95% intervals from resampling the same scenes in both arms; among this many metrics, one may "
        "exclude zero by chance. They do not cover the choice of training seed: that is the 2 SE, given several seeds."
    )
    figure = curves({name: arm["curves"] for name, arm in arms.items()}, list(METRICS), out / "compare.png")
    print(tables.text_table(table))
    finish(
        out,
        "Probes compared",
        findings,
        report["warnings"],
        {"Paired differences": [note, table], "Every layer": [figure]},
    )


def steer_page(out: Path, report: Json) -> None:
    layer, effects, layers = report["layer"], report["effects"], report["layers"]
    figure = Figure((13, 3.6), layout="constrained")
    at_layer, later, answer = figure.subplots(1, 3)
    for direction, label in (("axis", "along the probe's axis"), ("null", "null-space control")):
        _line(at_layer, report["alphas"], effects[direction]["readout_by_alpha"], label)
        _line(later, layers, effects[direction]["slope_by_layer"], label)
        _line(answer, report["alphas"], effects[direction]["margin_by_alpha"], label)
    at_layer.set(title=f"Change in the readout at layer {layer}", xlabel="push")
    later.set(title="Readout per unit of push", xlabel="layer of the probe")
    later.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    answer.set(title="Change in logit(yes) - logit(no)", xlabel="push")
    for axes in figure.axes:
        axes.axhline(0, color="black", lw=0.8, ls=":")
    figure.legend(*at_layer.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)

    def both(read: str, index: int | None = None) -> str:
        values = [effects[d][read] if index is None else effects[d][read][index] for d in ("axis", "null")]
        return f"{stats.show(values[0])}, against {stats.show(values[1])} for the control"

    margin = report["margin_slope_over_control"]
    follows = margin["low"] is not None and margin["low"] > 0
    findings = [
        f"{report['trials']} objects in {report['scenes']} held-out scenes were pushed along {report['axis']} at the "
        f"input of layer {layer}, whose probe has a held-out R² of {tables.cell(report['probe_r2'])}.",
        f"Per unit of push, the readout at that layer's output moves by {both('slope_by_layer', 0)}. Most of that is "
        f"by construction. At layer {layers[-1]}, with a probe fitted there, it moves by {both('slope_by_layer', -1)}.",
        f"The answer's logit margin moves by {both('margin_slope')}: "
        + ("the answer follows the push." if follows else "this does not show that the answer uses the direction."),
    ]
    table = [["per unit of push", "along the axis", "control"]]
    table += [[title, *(stats.show(effects[d][key]) for d in ("axis", "null"))] for key, title in (
        ("off_axis_slope", "readout on the other floor axis"), ("sign_share", "share of readouts with the push's sign"),
        ("margin_slope", "logit margin"),
    )]  # fmt: skip
    findings.append(f"The largest push is typically {report['largest_push']:.0%} as long as the object's own vector.")
    warnings = ["pushes this long leave the states that the model knows; lower --alphas"] * (
        report["largest_push"] > 0.5
    )
    warnings += ["the probe reads no position, so its direction means nothing"] * ((report["probe_r2"] or 0) <= 0)
    finish(out, "Steering", findings, warnings, {"Effects": [plots.save(figure, out / "steer.png"), table]})


def counterfactual_page(out: Path, report: Json) -> None:
    titles = {
        "color_flip": "colour swap, same words: flips",
        "missing_object": "... questions that now name a missing object",
        "color_flip_remapped": "colour swap, names follow the objects: flips (ideal 0)",
        "position_flip": "position swap: flips",
        "position_true_flip": "... true answers that change (the ideal)",
        "accuracy": "original scenes: accuracy",
        "first_option": "... replies that are yes, or the first option",
        "unparsed": "... replies that name no option",
    }
    rates = report["rates"]
    table = [
        ["share of questions", *rates],
        *([t, *(stats.show(rates[k][key], 2) for k in rates)] for key, t in titles.items()),
    ]
    overall = {key: stats.show(value, 2) for key, value in rates["all"].items()}
    findings = [
        f"On {report['questions']} questions about {report['scenes']} scenes, swapping colours flips "
        f"{overall['color_flip']} of the answers to the same words, but {overall['missing_object']} of those questions "
        f"then name a missing object.",
        f"With the names following the objects, {overall['color_flip_remapped']} flip, where none should. Swapping "
        f"positions flips {overall['position_flip']}, where {overall['position_true_flip']} should.",
    ]
    warnings = [
        f"the model gives nearly one answer to every {kind} question, so few flips there show no robustness"
        for kind, values in rates.items()
        if kind != "all" and not 0.1 < values["first_option"]["value"] < 0.9
    ]
    if report["tuned"] and report["training_scenes"]:
        warnings.append(
            f"{report['training_scenes']} of the scenes are in train.jsonl; if this model was tuned on them, render "
            "others with another --seed"
        )
    print(tables.text_table(table))
    finish(out, "Counterfactual scenes", findings, warnings, {"Rates, with 95% intervals over scenes": [table]})


def similarity_maps(view: Image, region: np.ndarray, maps: dict[str, dict[int, Tensor]], path: Path) -> None:
    """The image with its region on top, then a row for each depth with the encoders side by side."""
    figure = Figure((8, 1 + 4 * min(3.2 * view.height / view.width, 4)), layout="constrained")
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
    plots.save(figure, path)
