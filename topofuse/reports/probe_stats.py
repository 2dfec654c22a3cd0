"""The probes' raw scores as values with intervals over places."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file as load_arrays

from topofuse.common.json_files import Json
from topofuse.data.points import DEPTH
from topofuse.data.scenes import VISIBLE
from topofuse.reports import comparison, stats
from topofuse.topology.controls import Controls
from topofuse.topology.pooling import NO_OBJECT, PooledObjects
from topofuse.topology.probes import GroundTruth

POOLING_SETTINGS = ("pool", "threshold", "frames", "resize", "clips_as")

# Names of metrics -> the values that they can take. Any other is taken to have no bounds.
RANGES = {
    r".*ratio|effective_rank": (0, math.inf),
    r"(image_|partial_|other_room_)?rsa": (-1, 1),
    r".*_(knn|variance)": (0, 1),
    r"(position|world|size|height|flat_depth)_r2.*|.*eigenmap": (-math.inf, 1),
}


def range_of(metric: str) -> tuple[float, float]:
    for names, bounds in RANGES.items():
        if re.fullmatch(names, metric):
            return bounds
    return stats.UNBOUNDED


# --- Layers ---


def for_each(
    tallies: Json, splits: Mapping[str, np.ndarray], describe: Callable[[np.ndarray], Json | list[Json]]
) -> Json:
    """`describe` of each tally (L, places, 2), which is one estimate or several: by split, then view, then metric."""
    described: Json = {}
    for split, members in splits.items():
        described[split] = {}
        for view, metrics in tallies.items():
            described[split][view] = {}
            for name, tally in metrics.items():
                found = describe(tally[:, members])
                bounds = range_of(name)
                if isinstance(found, list):
                    described[split][view][name] = [stats.within(result, *bounds) for result in found]
                else:
                    described[split][view][name] = stats.within(found, *bounds)
    return described


def is_above(result: Json, level: float) -> bool:
    return result["low"] is not None and result["low"] > level


def has_map(summary: Json) -> bool:
    """Whether these estimates, by metric, tell the vectors' distances from chance."""
    high = summary["ratio"]["high"]
    return high is not None and high < 1 and is_above(summary["rsa"], 0)


def has_3d_map(summary: Json) -> bool:
    """Whether they also tell them from a flat picture's."""
    return has_map(summary) and is_above(summary["partial_rsa"], 0)


def valid_fraction(objects: Sequence[PooledObjects], controls: Controls, truth: GroundTruth) -> float:
    """Of the tokens, those that have depth; or of the objects, those that could be pooled.

    A scan lists the objects of its whole room, so there only those count that a clip shows.
    """
    grids = [found.token_grid[..., DEPTH] for found in objects if found.token_grid is not None]
    if grids:
        return sum(int(grid.isfinite().sum()) for grid in grids) / sum(grid.numel() for grid in grids)
    if truth.rendered:
        candidates = sum(int((found.index != NO_OBJECT).sum()) for found in objects)
    else:
        candidates = int((truth.valid | (controls.area[..., 0] > VISIBLE)).sum())
    return int(truth.valid.sum()) / max(candidates, 1)


# --- Steering ---


def steering_effects(rows: Sequence[Json], places: Sequence[str], alphas: Sequence[float], axis: int) -> Json:
    """From the rows of trials.jsonl and the place of each, what pushes along the axis and along the control did."""
    readouts = np.array([row["readout"] for row in rows])  # (trials, 2, A, layers, 3)
    margins = np.array([row["margin"] for row in rows])  # (trials, 2, A)
    unpushed = [row["unpushed_margin"] for row in rows]  # None where it was not measured
    sizes = np.array(alphas)

    def mean(values: np.ndarray) -> Json:
        return stats.estimate(stats.tally(places, values))

    def slope(values: np.ndarray) -> Json:
        """Of changes (trials, A) against the size of the push, through zero."""
        return mean(values @ sizes / max(sizes @ sizes, 1e-30))

    effects = {}
    for number, direction in enumerate(("axis", "null")):
        on_axis = readouts[:, number, :, :, axis]  # (trials, A, layers)
        effects[direction] = {
            "readout_by_alpha": [mean(values) for values in on_axis[..., 0].T],
            "margin_by_alpha": [mean(values) for values in margins[:, number].T],
            "slope_by_layer": [slope(on_axis[..., layer]) for layer in range(on_axis.shape[2])],
            "off_axis_slope": slope(readouts[:, number, :, 0, 1 - axis]),
            "sign_share": stats.within(mean((on_axis[..., 0] * sizes > 0).mean(1)), 0, 1),
            "margin_slope": slope(margins[:, number]),
            "answer_swing": None,
        }
        if None not in unpushed:
            says_yes = margins[:, number] + np.array(unpushed)[:, None] > 0  # (trials, A)
            swing = says_yes[:, sizes.argmax()].astype(float) - says_yes[:, sizes.argmin()]
            effects[direction]["answer_swing"] = stats.within(mean(swing), -1, 1)
    return {
        "trials": len(rows),
        "scenes": len({row["scene_id"] for row in rows}),
        "places": len(set(places)),
        "effects": effects,
        "largest_push": float(np.median([row["size"] for row in rows])),
        "margin_slope_over_control": slope(margins[:, 0] - margins[:, 1]),
    }


# --- Counterfactuals ---


def rates_by_kind(events: Sequence[Mapping[str, bool]], places: Sequence[str], kinds: Sequence[str]) -> Json:
    """How often each event happens, for each kind of question and for all. The three lists run over the questions."""
    rates: Json = {}
    for kind in [*sorted(set(kinds)), "all"]:
        chosen = [index for index, own in enumerate(kinds) if kind in (own, "all")]
        rates[kind] = {}
        for name in events[0]:
            happened = np.array([events[index][name] for index in chosen])
            rate = stats.estimate(stats.tally([places[index] for index in chosen], happened))
            rates[kind][name] = stats.within(rate, 0, 1)
    return rates


# --- Comparing probes ---


def setting_differences(arms: Mapping[str, Sequence[Path]], reports: Mapping[Path, Json]) -> list[str]:
    """A sentence for each setting in which an arm differs from the first. The seeds of one arm must not differ."""
    settings = {}
    for folder, report in reports.items():
        settings[folder] = {name: report["extraction"][name] for name in POOLING_SETTINGS}
        settings[folder] |= {name: report["flags"][name] for name in ("basis", "basis_rank", "geometry_control")}
        settings[folder]["tau"] = report["flags"].get("tau") or "by scene"
    differing = comparison.differing_settings(arms, settings)

    first = next(iter(differing.values()))
    sentences = []
    for arm, own in differing.items():
        for name in sorted(own):
            if own[name] != first[name]:
                sentences.append(f"{arm} differs from the first probe in having {name} {own[name]}")
    return sentences


def shared_metrics(reports: Sequence[Json]) -> list[str]:
    """The metrics that every probe has, apart from the ones for single trajectories."""
    lists = [report["summary"]["all"]["raw"] for report in reports]
    return [name for name in lists[0] if all(name in names for names in lists) and not name.startswith("world_r2_t")]


def compare_arms(
    arms: Mapping[str, Sequence[Path]],
    view: str,
    metrics: Sequence[str],
    layers: Sequence[int],
    scenes: np.ndarray,
    places: np.ndarray,
) -> Json:
    """Each arm's curves, its mean over `layers`, and the difference of that from the first arm's.

    `scenes` says which of the stored scenes to take, and `places` has the place of each that is taken.
    """
    draws = stats.resamples(len(set(places)))
    results = {}
    first: dict[str, tuple[np.ndarray, int]] = {}
    for name, seeds in arms.items():
        stored = [load_arrays(folder / "scores.safetensors") for folder in seeds]
        arm: Json = {"seeds": len(seeds), "curves": {}, "summary": {}, "difference": {}}
        for metric in metrics:
            by_scene = np.stack([arrays[f"{view}/{metric}"][:, scenes] for arrays in stored])
            tally = stats.by_place(by_scene, places)  # (seeds, L, places, 2)
            bounds = range_of(metric)
            by_layer = [stats.estimate(layer) for layer in tally.swapaxes(0, 1)]
            arm["curves"][metric] = [stats.within(result, *bounds) for result in by_layer]

            ours = stats.quotients(tally[:, layers], draws).mean(1)  # (seeds, draws)
            counted = stats.counted_places(tally[:, layers])  # a place with too few objects has no value
            theirs, their_counted = first.setdefault(metric, (ours, counted))
            mean, difference = stats.compare(ours, theirs, counted, bounds, their_counted)
            arm["summary"][metric] = {key: mean[key] for key in ("value", "low", "high")}
            arm["difference"][metric] = difference
        results[name] = arm
    return results
