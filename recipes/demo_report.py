"""The table, summary.json and page that end recipes/demo.sh: demo_report.py OUT LAYERS

Axes: L layers, C held-out scenes, n objects, D the decoder's width.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from recipes.held_out_maps import Maps, Tallies
from recipes.study_results import ANSWERS, answer_tallies
from topofuse import cli
from topofuse.cache.store import TensorCache
from topofuse.common import files
from topofuse.common.devices import pick_device
from topofuse.common.json_files import Json
from topofuse.data import cells
from topofuse.data.cameras import floor_axes
from topofuse.data.scenes import by_clip, read_questions
from topofuse.model import checkpoint
from topofuse.model.vlm import Vlm
from topofuse.reports import pages, plots, probe_plots, probe_stats, scores, stats, tables
from topofuse.topology import activations
from topofuse.topology.basis import remove_basis
from topofuse.topology.maps import recovered_map
from topofuse.training.checkpoints import RUN_MANIFEST

ARMS = {"plain": "plain LoRA", "dirichlet": "Dirichlet", "other-scene": "another scene fused", "fusion": "fusion"}
COMPARISONS = [("dirichlet", "plain"), ("other-scene", "plain"), ("fusion", "plain"), ("fusion", "other-scene")]
METRICS = {"accuracy": "accuracy, %", "rooms": "real rooms, %", "ratio": "ratio", "rsa": "RSA"}
QUESTIONS_SHOWN = 4


# --- The figures ---


def load(run: Path, cache: Path) -> Vlm:
    dtype = files.read_stored(run / RUN_MANIFEST)["flags"]["dtype"]
    return checkpoint.load(checkpoint.find(run), pick_device("auto"), dtype, TensorCache(cache))


def level(name: str, tally: np.ndarray) -> Json:
    result = stats.estimate(tally)
    if name in ANSWERS:
        return scores.credible(stats.within(result, 0, 100))
    return stats.within(result, *probe_stats.range_of(name))


def difference(name: str, ours: np.ndarray, theirs: np.ndarray) -> Json:
    draws = stats.resamples(len(ours))
    places = stats.counted_places(np.stack([ours, theirs]))
    result = stats.interval(stats.quotients(ours, draws) - stats.quotients(theirs, draws), places)
    if name in ANSWERS:
        return scores.credible(stats.within(result, -100, 100))
    return result


def key(*arms: str) -> str:
    """An arm's name in summary.json, or that of two arms' difference."""
    return "_minus_".join(arms).replace("-", "_")


def summarise(tallies: dict[str, Tallies], layers: list[int]) -> Json:
    summary: Json = {"format": files.FORMAT, "scenes": len(tallies["plain"]["accuracy"]), "layers": layers}
    summary["questions"] = int(tallies["plain"]["accuracy"][:, 1].sum())
    for arm, metrics in tallies.items():
        summary[key(arm)] = {name: level(name, tally) for name, tally in metrics.items()}
    for ours, theirs in COMPARISONS:
        shared = [name for name in tallies[ours] if name in tallies[theirs]]
        changes = {name: difference(name, tallies[ours][name], tallies[theirs][name]) for name in shared}
        summary[key(ours, theirs)] = changes
    return summary


def table(summary: Json) -> list[list[object]]:
    """Plain LoRA, and each other arm's difference from it."""
    names = [name for name in METRICS if name in summary["plain"]]

    def shown(results: Json, sign: str) -> list[str]:
        texts = []
        for name in names:
            digits = 1 if name in ANSWERS else 3
            texts.append(stats.show(results[name], digits, sign) if name in results else "")
        return texts

    rows: list[list[object]] = [["", *(METRICS[name] for name in names)]]
    rows.append([ARMS["plain"], *shown(summary["plain"], "")])
    for arm, title in ARMS.items():
        if arm != "plain":
            rows.append([f"{title}: change", *shown(summary[key(arm, "plain")], "+")])
    return rows


def findings(summary: Json) -> list[str]:
    """What each arm changed, in words. A change counts only if its interval excludes zero."""

    def change(arms: tuple[str, str], name: str, lower: str, higher: str) -> str:
        result = summary[key(*arms)][name]
        if result["high"] is not None and result["high"] < 0:
            return lower
        if result["low"] is not None and result["low"] > 0:
            return higher
        return "not measurably different"

    shaped, _, fused, controlled = COMPARISONS
    beyond_flat = change(shaped, "partial_rsa", "more blurred", "sharper")
    return [
        f"With the Dirichlet loss, the map is {change(shaped, 'ratio', 'sharper', 'more blurred')}, "
        f"and the answers are {change(shaped, 'accuracy', 'worse', 'better')}.",
        f"Apart from what a flat picture explains, that map is {beyond_flat}.",
        f"With fusion, the answers are {change(fused, 'accuracy', 'worse', 'better')}. "
        f"Beside those with another scene's geometry, they are {change(controlled, 'accuracy', 'worse', 'better')}.",
    ]


def about_rooms(out: Path, plain: Tallies) -> list[str]:
    """What the column of real rooms rests on, if there is one."""
    if "rooms" not in plain:
        return []
    folder = out / "rooms-plain"
    results = files.read_stored(folder / "results.json")
    places = len(plain["rooms"])
    return [
        f"The real rooms are {results['count']} other questions about {places} places. A rule on place in the "
        f"picture gets {results['flat_floor']:.1f}% of them, and {folder / 'index.html'} has plain LoRA's answers."
    ]


# --- One scene ---


class Stage(NamedTuple):
    """The held-out scenes' maps, before or after training."""

    title: str
    vectors: Tensor  # (L, C, n, D)
    ratios: np.ndarray  # (C,)


def draw(maps: Maps, index: int, stages: list[Stage], path: Path) -> Path:
    """One scene, and its map at the middle layer in each stage."""
    clip = maps.clips[index]
    valid = maps.truth.valid[index]
    names = [clip.names[number] for number in valid.nonzero()[:, 0]]
    true = floor_axes(maps.truth.coords[index, valid].numpy(), clip.first_camera()[1])  # the camera looks up the page
    middle = len(maps.layers) // 2

    figure = Figure((12, 3.25))
    # An automatic layout would resize the panels after the names have been placed in them.
    figure.subplots_adjust(left=0.005, bottom=0.01, right=0.99, top=0.91, wspace=0.04)
    photo, layout, *panels = figure.subplots(1, 2 + len(stages))
    photo.imshow(clip.frames(1)[0])
    photo.set(title="What the model sees", xticks=[], yticks=[])
    layout.set_title("The true layout, from above")
    probe_plots.draw_map(layout, true, true, names, large=True)
    for axes, stage in zip(panels, stages, strict=True):
        z = remove_basis(stage.vectors[middle, index, valid], maps.bases[maps.layers[middle]])  # (n, D)
        axes.set_title(f"{stage.title}: ratio {stage.ratios[index]:.2f}")
        probe_plots.draw_map(axes, recovered_map(z, true), true, names, large=True)
    return plots.save(figure, path)


# --- Some questions ---


def draw_questions(out: Path, path: Path) -> Path:
    """A question about each of the first scenes, with its two cells outlined, and below them each arm's reply."""
    replies = {arm: {row["id"]: row for row in files.read_log(out / f"eval-{arm}/predictions.jsonl")} for arm in ARMS}
    clips = by_clip([question for question in read_questions(out / "data", "val") if question.text])
    figure = Figure((12, 4.4))
    figure.subplots_adjust(left=0.005, bottom=0.25, right=0.995, top=0.93, wspace=0.04)
    for axes, clip in zip(figure.subplots(1, QUESTIONS_SHOWN), clips, strict=False):
        about_it = [row for row in replies["plain"].values() if row["scene"] == clip.scene_id]
        disputed = [row for row in about_it if any(replies[arm][row["id"]]["score"] != row["score"] for arm in ARMS)]
        asked = (disputed or about_it)[0]
        axes.imshow(clip.frames(1)[0], extent=(0, cells.SIDE, cells.SIDE, 0))
        for _, cell in cells.mentions(asked["question"]):
            row, column = divmod(cell, cells.SIDE)
            axes.add_patch(Rectangle((column, row), 1, 1, fill=False, edgecolor="white", linewidth=2))
            axes.text(column + 0.5, row + 0.5, cells.name(cell), color="white", ha="center", va="center")

        lines = [f"true answer: {asked['answer']}"]
        for arm, title in ARMS.items():
            reply = replies[arm][asked["id"]]
            lines.append(f"{title}: {reply['prediction'][:20]} {'✓' if reply['score'] else '✗'}")
        axes.set(title=asked["question"], xticks=[], yticks=[])
        axes.set_xlabel("\n".join(lines), loc="left", parse_math=False)
    return plots.save(figure, path)


def main() -> None:
    out = Path(sys.argv[1])
    layers = cli.layers(sys.argv[2])
    probe = out / "probe-base"
    clips = list(by_clip(read_questions(out / "data", "val")))
    maps = Maps(checkpoint.find(out / "plain").backbone, clips, probe, layers)

    # Each arm's answers and its map.
    tallies: dict[str, Tallies] = {}
    vectors = {}
    for arm in ARMS:
        folders = {"accuracy": out / f"eval-{arm}", "rooms": out / f"rooms-{arm}"}
        tallies[arm] = {name: answer_tallies(folder)["accuracy"] for name, folder in folders.items() if folder.exists()}
        vectors[arm] = maps.vectors(load(out / arm, out / "cache"))
        for name, tally in maps.tallies(vectors[arm]).items():
            tallies[arm][name] = stats.by_place(tally, maps.places)
    results = files.read_stored(out / "eval-plain/results.json")
    summary = summarise(tallies, layers) | {floor: results[floor] for floor in scores.FLOORS}
    files.write_json(out / "summary.json", summary)

    # One scene's map, before and after the Dirichlet loss.
    probed = torch.stack([activations.read_layer(probe, clips, layer) for layer in layers])
    before = Stage("Its map before", probed, maps.tallies(probed)["ratio"][:, 0])
    after = Stage("After the Dirichlet loss", vectors["dirichlet"], maps.tallies(vectors["dirichlet"])["ratio"][:, 0])
    change = after.ratios - before.ratios
    counts = maps.truth.valid.sum(1).numpy()
    fuller = sorted(np.flatnonzero(counts >= np.median(counts)), key=lambda index: change[index])
    scene = int(fuller[len(fuller) // 2])
    picture = draw(maps, scene, [before, after], out / "scene.png")
    layer = layers[len(layers) // 2]
    caption = (
        f"A map is the first two principal components of the objects' vectors at layer {layer}, turned and scaled to "
        "fit. Grey lines lead to the true places. Of the fuller half of the held-out scenes, this is the one whose "
        "ratio changed by the median amount."
    )

    # The page, and its first section again for the terminal.
    legend = (
        f"{summary['questions']} questions about {summary['scenes']} held-out scenes, with 95% intervals. "
        "Chance is 50%, a ratio of 1 (lower is sharper) and an RSA of 0. "
        f"A rule on place in the picture gets {summary['flat_floor']:.1f}%."
    )
    figures = table(summary)
    verdicts = findings(summary)
    rooms = about_rooms(out, tallies["plain"])
    pages.page(
        out / "index.html",
        "topofuse demo",
        {
            "Results": [figures, legend, " ".join(verdicts), *rooms],
            "Some questions": [
                draw_questions(out, out / "questions.png"),
                "For each of the first held-out scenes, the first question, if any, on which the arms disagree.",
            ],
            "One scene's map": [picture, caption],
        },
    )
    print(tables.text_table(figures), "", legend, *rooms, *verdicts, sep="\n")
    print(f"\nOpen {out / 'index.html'}")


if __name__ == "__main__":
    cli.run(main)
