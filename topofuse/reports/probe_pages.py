"""The sentences and pages of the probes. Nothing here computes a metric."""

from pathlib import Path

from topofuse.common import files
from topofuse.common.errors import warn
from topofuse.common.json_files import Json
from topofuse.reports import pages, probe_plots, stats, tables
from topofuse.reports.probe_plots import curves, label_of, title
from topofuse.reports.probe_stats import has_3d_map, has_map, is_above
from topofuse.topology.controls import FLAT_METRICS, ROOM_METRICS
from topofuse.topology.maps import MAP_METRICS

VIEWS = {"raw": "raw", "spatial": "identity removed", "other": "the other probe's basis removed"}
OF_THE_MAP = (*MAP_METRICS, *FLAT_METRICS, *ROOM_METRICS)


def _finish(out: Path, heading: str, findings: list[str], warnings: list[str], sections: dict[str, list]) -> None:
    """Write the page, and print what it starts with."""
    notes = [f"Warning: {warning}." for warning in warnings]
    pages.page(out / "index.html", heading, {"What was found": [*findings, *notes], **sections})
    print("\n".join([*findings, f"Report: {out / 'index.html'}"]))
    for warning in warnings:
        warn(warning)


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}" if count == 1 else f"{count} {thing}s"


def _shown(summary: Json) -> dict[str, str]:
    return {name: stats.show(result, 2) for name, result in summary.items()}


# --- layers ---


def _valid_share(report: Json) -> str:
    things = "tokens have depth" if report["extraction"]["pool"] == "tokens" else "objects could be pooled"
    return f"{report['valid_share']:.0%} of the {things}"


def layers_warnings(report: Json) -> list[str]:
    warnings = [f"left out {name}: {files.without_folders(reason)}" for name, reason in report["skipped"].items()]
    if report["valid_share"] < 0.7:
        remedies = {
            "mask": "; lower --threshold, or use --pool tokens",
            "names": "; a name that several objects share stands for none",
            "tokens": "",
        }
        warnings.append(f"only {_valid_share(report)}{remedies[report['extraction']['pool']]}")

    before = report["summary"]["all"]["raw"]["position_r2"]["value"]
    after = report["summary"]["all"]["spatial"]["position_r2"]["value"]
    if before is not None and after is not None and before > 0 and after < before - 0.01:
        advice = "use more scenes, or a lower --basis-rank"
        if report["flags"]["basis"] != "adjusted":
            advice = "use --basis adjusted"
        warnings.append(
            f"removing the basis lowers position R² from {before:.2f} to {after:.2f}, so it may erase position too; "
            + advice
        )

    for split, views in report["summary"].items():
        lacking = [name for name, result in views["spatial"].items() if result["value"] is None]
        if lacking and report["scenes"][split]:
            warnings.append(f"too little data in the split {split!r} for {', '.join(lacking)}; reported as null")
    return warnings


def _verdict(summary: Json) -> str:
    ratio = summary["ratio"]
    if ratio["high"] is None:
        return "cannot be held against chance, as one place gives no interval"
    if not has_map(summary):
        return "hold no map that can be told from chance"
    if not has_3d_map(summary):
        return "hold a map, which cannot be told from a flat picture"
    return "hold a faint map" if ratio["value"] > 0.9 else "hold a clear map"


def _map_finding(report: Json, summary: Json) -> str:
    raw = _shown(summary["raw"])
    spatial = _shown(summary["spatial"])
    figures = f"Dirichlet ratio is {spatial['ratio']} and RSA {spatial['rsa']}"
    if report["basis_rank"]:
        figures = f"With {report['basis_rank']} identity directions removed, the {figures}; "
        figures += f"before, {raw['ratio']} and {raw['rsa']}"
    elif report["extraction"]["pool"] == "tokens":
        figures = f"Over visual tokens, the {figures}"
    else:
        figures = f"With no identity basis, which needs objects of several kinds in several places, the {figures}"

    scenes = _counted(report["scenes"][report["split"]], "scene")
    places = _counted(report["places"][report["split"]], "place")
    layers = report["loss_layers"]
    brackets = "" if summary["spatial"]["ratio"]["high"] is None else "; brackets are 95% intervals"
    return (
        f"On {scenes} of {places} ({report['split']}), layers {layers[0]}-{layers[-1]} {_verdict(summary['spatial'])}. "
        f"{figures}. Chance is 1 and 0{brackets}."
    )


def _control_findings(summary: Json) -> list[str]:
    shown = _shown(summary)
    text = (
        f"By distance in the picture, the ratio is {shown['image_ratio']} and RSA {shown['image_rsa']}. With that "
        f"distance partialled out, RSA is {shown['partial_rsa']}."
    )
    if summary["depth_gain_r2"]["value"] is not None:
        text += (
            f" The picture's cues predict depth with an R² of {shown['flat_depth_r2']}, and the vectors add "
            f"{shown['depth_gain_r2']}."
        )
    if is_above(summary["partial_rsa"], 0):
        text += " So the map's distances hold more than a flat picture does."
    elif summary["partial_rsa"]["low"] is not None:
        text += " So the map's distances cannot be told from a flat picture's."
    findings = [text]

    # Only a probe of tokens is held against another room.
    if "own_room_rsa" in summary and summary["own_room_rsa"]["value"] is not None:
        verdict = "some of the map is" if is_above(summary["own_room_rsa"], 0) else "none of the map is shown to be"
        findings.append(
            f"Against another room's depth the ratio is {shown['other_room_ratio']} and the partial RSA "
            f"{shown['other_room_rsa']}. A room's own depth adds {shown['own_room_rsa']}, so {verdict} about this room "
            "rather than the average one."
        )
    return findings


def _probe_findings(report: Json, summary: Json) -> list[str]:
    if summary["raw"]["position_r2"]["value"] is None:
        return ["No probe could be fitted: each needs other places to be fitted on than those it is scored on."]
    raw = _shown(summary["raw"])
    spatial = _shown(summary["spatial"])
    if not report["basis_rank"]:
        return [f"Position is read with an R² of {raw['position_r2']}."]
    sentences = []
    for metric in (name for name in raw if name.endswith("_knn")):
        label = label_of(metric).capitalize()
        sentences.append(
            f"{label} is read with accuracy {raw[metric]}, and after the removal {spatial[metric]}; "
            f"always guessing the most common gives {report['chance'][metric]:.2f}."
        )
    sentences.append(f"Position R² goes from {raw['position_r2']} to {spatial['position_r2']}.")
    return [" ".join(sentences)]


def _layers_findings(report: Json) -> list[str]:
    split = report["split"]
    summary = report["summary"][split]
    findings = []
    if summary["spatial"]["ratio"]["value"] is None:
        findings.append(
            f"No Dirichlet ratio could be measured ({split}), since no clip has three valid objects. So there is no "
            "finding. Lower --threshold or, if the scenes have depth, use --pool tokens."
        )
    else:
        findings.append(_map_finding(report, summary))
        findings += _control_findings(summary["spatial"])
        findings += _probe_findings(report, summary)
        if "other" in summary:
            other = _shown(summary["other"])
            findings.append(f"With the other probe's basis the ratio is {other['ratio']} and RSA {other['rsa']}.")

    lora = report["lora_layers"]
    loss = report["loss_layers"]
    if not lora:
        return [*findings, "No band of layers is proposed."]
    proposal = f"--lora-layers {lora[0]}-{lora[-1]} --loss-layers {loss[0]}-{loss[-1]}"
    reason = "By the lowest ratio, the proposal is"
    if report["proposes_middle"]:
        reason = "No 3D map was found where the ratio is lowest, so the proposal is the middle layers:"
    return [*findings, f"{_valid_share(report)}. {reason} {proposal}."]


def _layers_sections(out: Path, report: Json, scene_figures: dict[str, Path]) -> dict[str, list]:
    metrics = report["metrics"][report["split"]]
    chance = report["chance"]
    band = report["lora_layers"]
    views = [view for view in metrics if view != "spatial" or report["basis_rank"]]
    lines = {VIEWS[view]: metrics[view] for view in views}
    of_map = [name for name in OF_THE_MAP if name in metrics["raw"]]
    of_probes = [name for name in metrics["raw"] if name not in of_map and not name.startswith("world_r2_t")]

    removed = ", identity removed" if report["basis_rank"] else ""
    sections: dict[str, list] = {}
    sections["The map, layer by layer"] = [
        "Do objects that are close in the scene have close vectors, and is that more than being close in the picture? "
        "Shading is the 95% interval over places.",
        curves(lines, of_map, chance, out / "layers.png", band),
    ]
    sections["What the vectors encode"] = [
        "Each probe is scored on places that it was not fitted on.",
        curves(lines, of_probes, chance, out / "probes.png", band),
    ]
    if sweep := report["rank_sweep"]:
        of_labels = [name for name in of_probes if name.endswith("_knn")]
        shown = ["ratio", "rsa", *of_labels[:1], "position_r2"]
        figure = curves({VIEWS["spatial"]: sweep["metrics"]}, shown, chance, out / "ranks.png", ranks=sweep["ranks"])
        sections[f"How many directions to remove, at layer {sweep['layer']}"] = [figure]
    for scene, figure in scene_figures.items():
        sections[f"Scene {scene}"] = [
            f"Each map is the first two principal components{removed}, turned, mirrored and scaled to fit the "
            "true layout. With few objects, that fit flatters even noise: judge by the curves above. A grey line "
            "leads to each object's true place.",
            figure,
        ]

    table: list[list[object]] = [["layer", *metrics["spatial"]]]
    for layer in range(report["extraction"]["depth"]):
        table.append([layer, *(series[layer]["value"] for series in metrics["spatial"].values())])
    sections[f"Every layer{removed}"] = [table]
    return sections


def layers_page(out: Path, report: Json, scene_figures: dict[str, Path]) -> None:
    sections = _layers_sections(out, report, scene_figures) if report["lora_layers"] else {}
    heading = f"Latent scene topology of {report['extraction']['model']}"
    _finish(out, heading, _layers_findings(report), report["warnings"], sections)


# --- compare ---


def _comparison_table(arms: Json) -> list[list[object]]:
    base, *others = arms
    table: list[list[object]] = [["metric", base]]
    for name in others:
        table[0] += [name, f"{name}: difference"]
    for metric, result in arms[base]["summary"].items():
        row: list[object] = [title(metric), stats.show(result)]
        for name in others:
            difference = arms[name]["difference"][metric]
            text = stats.show(difference, sign="+")
            if difference["two_se"] is not None:
                text += f", 2 SE {difference['two_se']:.3f}"
            row += [tables.cell(arms[name]["summary"][metric]["value"]), text]
        table.append(row)
    return table


def compare_page(out: Path, results: Json) -> None:
    arms = results["arms"]
    base, *others = arms
    layers = ", ".join(map(str, results["layers"]))
    scenes = _counted(results["scenes"], "scene")
    if results["places"]:
        scenes += f" of {_counted(results['places'], 'place')}"
    findings = [f"{scenes} ({results['split']}), mean of layers {layers}, {VIEWS[results['view']]}."]
    findings += [f"{name} probes {', '.join(models)}." for name, models in results["models"].items()]
    for name in others:
        moved = []
        for metric, change in arms[name]["difference"].items():
            if change["low"] is not None and change["low"] * change["high"] > 0:
                moved.append(f"{title(metric).partition(' (')[0]} {change['value']:+.3f}")
        outcome = "no difference can be told from zero"
        if moved:
            outcome = f"the interval excludes zero for {'; '.join(moved)}"
        findings.append(f"{name} ({_counted(arms[name]['seeds'], 'seed')}) against {base}: {outcome}.")

    note = (
        "Brackets are 95% intervals from resampling the same places in both arms; among this many metrics, one may "
        "exclude zero by chance. They do not cover the choice of training seed: that is the 2 SE, given several seeds."
    )
    table = _comparison_table(arms)
    lines = {name: arm["curves"] for name, arm in arms.items()}
    figure = curves(lines, list(arms[base]["summary"]), results["chance"], out / "compare.png")
    print(tables.text_table(table))
    sections: dict[str, list] = {"Paired differences": [note, table], "Every layer": [figure]}
    _finish(out, "Probes compared", findings, results["warnings"], sections)


# --- steer ---


def steer_page(out: Path, results: Json) -> None:
    along = results["effects"]["axis"]
    control = results["effects"]["null"]

    def against(pushed: Json, null: Json) -> str:
        return f"{stats.show(pushed)}, against {stats.show(null)} for the control"

    at_first = against(along["slope_by_layer"][0], control["slope_by_layer"][0])
    at_last = against(along["slope_by_layer"][-1], control["slope_by_layer"][-1])
    if is_above(results["margin_slope_over_control"], 0):
        verdict = "the answer follows the push"
    else:
        verdict = "this does not show that the answer uses the direction"
    findings = [
        f"{results['trials']} objects in {results['scenes']} held-out scenes were pushed along {results['axis']} at "
        f"the input of layer {results['layer']}, whose probe has a held-out R² of {tables.cell(results['probe_r2'])}.",
        f"Per unit of push, the readout at that layer's output moves by {at_first}. Most of that is by construction. "
        f"At layer {results['layers'][-1]}, with a probe fitted there, it moves by {at_last}.",
        f"The answer's logit margin moves by {against(along['margin_slope'], control['margin_slope'])}: {verdict}.",
        f"The largest push is typically {results['largest_push']:.0%} as long as the object's own vector.",
    ]
    if along["answer_swing"] is not None:
        swing = against(along["answer_swing"], control["answer_swing"])
        findings.append(f"From the lowest alpha to the highest, the fraction of answers that are yes rises by {swing}.")
    if results["direction"] == "probe":
        findings.append("`--direction displacement` pushes as far as a real move would.")

    warnings = []
    if results["largest_push"] > 0.5:
        warnings.append("pushes this long leave the states that the model knows; lower --alphas")
    if (results["probe_r2"] or 0) <= 0:
        warnings.append("the probe reads no position, so its direction means nothing")

    titles = {
        "off_axis_slope": "readout on the other floor axis",
        "sign_share": "fraction of readouts with the push's sign",
        "margin_slope": "logit margin",
    }
    table = [["per unit of push", "along the axis", "control"]]
    for key, text in titles.items():
        table.append([text, stats.show(along[key]), stats.show(control[key])])
    figure = probe_plots.steering(results, out / "steer.png")
    _finish(out, f"Steering {results['model']}", findings, warnings, {"Effects": [figure, table]})


# --- counterfactual ---

FLIP_TITLES = {
    "color_flip": "colour swap, same words: flips",
    "missing_object": "... questions that now name a missing object",
    "color_flip_remapped": "colour swap, names follow the objects: flips (ideal 0)",
    "position_flip": "position swap: flips",
    "position_true_flip": "... true answers that change (the ideal)",
    "accuracy": "original scenes: accuracy",
    "first_option": "... replies that are yes, or the first option",
    "unparsed": "... replies that name no option",
}


def counterfactual_page(out: Path, results: Json) -> None:
    rates = results["rates"]
    table = [["fraction of questions", *rates]]
    for key, text in FLIP_TITLES.items():
        table.append([text, *(stats.show(rates[kind][key], 2) for kind in rates)])

    overall = _shown(rates["all"])
    findings = [
        f"On {results['questions']} questions about {results['scenes']} scenes, swapping colours flips "
        f"{overall['color_flip']} of the answers to the same words, but {overall['missing_object']} of those questions "
        f"then name a missing object.",
        f"With the names following the objects, {overall['color_flip_remapped']} flip, where none should. Swapping "
        f"positions flips {overall['position_flip']}, where {overall['position_true_flip']} should.",
    ]

    warnings = []
    for kind, values in rates.items():
        if kind != "all" and not 0.1 < values["first_option"]["value"] < 0.9:
            warnings.append(f"the model gives nearly one answer to every {kind} question, so few flips prove nothing")
    if results["tuned"] and results["training_scenes"]:
        warnings.append(
            f"{results['training_scenes']} of the scenes are in train.jsonl; if this model was tuned on them, render "
            "others with another --seed"
        )
    print(tables.text_table(table))
    heading = f"Counterfactual scenes for {results['model']}"
    _finish(out, heading, findings, warnings, {"Rates, with 95% intervals over places": [table]})
