"""The table, summary.json and page that end recipes/demo.sh: demo_report.py OUT LAYERS

Axes: L layers, C held-out scenes, n objects, D the decoder's width.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from recipes.held_out_maps import Maps, Tallies
from recipes.study_results import ANSWERS, answer_tallies
from topofuse import cli
from topofuse.cache.store import TensorCache
from topofuse.common import files
from topofuse.common.devices import pick_device
from topofuse.common.json_files import Json
from topofuse.data.cameras import floor_axes
from topofuse.data.scenes import Clip, by_clip, read_questions
from topofuse.model import checkpoint
from topofuse.model.vlm import Vlm
from topofuse.reports import pages, plots, probe_plots, probe_stats, scores, stats, tables
from topofuse.topology import activations
from topofuse.topology.basis import remove_basis
from topofuse.topology.maps import recovered_map
from topofuse.training.checkpoints import RUN_MANIFEST

ARMS = {"blind": "plain LoRA, no image", "plain": "plain LoRA", "dirichlet": "Dirichlet", "fusion": "fusion"}
METRICS = {"accuracy": "accuracy, %", "rooms": "real rooms, %", "ratio": "ratio", "rsa": "RSA"}
QUESTIONS_SHOWN = 6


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


def summarise(tallies: dict[str, Tallies], layers: list[int]) -> Json:
    summary: Json = {"format": files.FORMAT, "scenes": len(tallies["plain"]["accuracy"]), "layers": layers}
    summary["questions"] = int(tallies["plain"]["accuracy"][:, 1].sum())
    for arm, metrics in tallies.items():
        summary[arm] = {name: level(name, tally) for name, tally in metrics.items()}
        if arm != "plain":
            changes = {name: difference(name, tally, tallies["plain"][name]) for name, tally in metrics.items()}
            summary[f"{arm}_minus_plain"] = changes
    return summary


def table(summary: Json) -> list[list[object]]:
    """Plain LoRA, and each other arm's difference from it."""
    names = [name for name in METRICS if name in summary["plain"]]

    def cells(results: Json, sign: str) -> list[str]:
        texts = []
        for name in names:
            digits = 1 if name in ANSWERS else 3
            texts.append(stats.show(results[name], digits, sign) if name in results else "")
        return texts

    rows: list[list[object]] = [["", *(METRICS[name] for name in names)]]
    rows.append([ARMS["plain"], *cells(summary["plain"], "")])
    for arm, title in ARMS.items():
        if arm != "plain":
            rows.append([f"{title}: change", *cells(summary[f"{arm}_minus_plain"], "+")])
    return rows


def findings(summary: Json) -> list[str]:
    """What each arm changed, in words. A change counts only if its interval excludes zero."""

    def change(arm: str, name: str, lower: str, higher: str) -> str:
        result = summary[f"{arm}_minus_plain"][name]
        if result["high"] is not None and result["high"] < 0:
            return lower
        if result["low"] is not None and result["low"] > 0:
            return higher
        return "not measurably different"

    said = [f"Without the image, the answers are {change('blind', 'accuracy', 'worse, so the model sees', 'better')}."]
    for arm, method in {"dirichlet": "the Dirichlet loss", "fusion": "fusion"}.items():
        the_map = change(arm, "ratio", "sharper", "more blurred")
        the_answers = change(arm, "accuracy", "worse", "better")
        said.append(f"With {method}, the map is {the_map}, and the answers are {the_answers}.")
        beyond_flat = change(arm, "partial_rsa", "more blurred", "sharper")
        said.append(f"Apart from what a flat picture explains, that map is {beyond_flat}.")
    return said


def about_rooms(out: Path, plain: Tallies) -> list[str]:
    """What the column of real rooms rests on, if there is one."""
    if "rooms" not in plain:
        return []
    folder = out / "rooms-plain"
    results = files.read_stored(folder / "results.json")
    places = len(plain["rooms"])
    return [
        f"The real rooms are {results['count']} other questions about {places} places. A guesser that sees no image "
        f"gets {results['blind_floor']:.1f}% of them, and {folder / 'index.html'} has plain LoRA's answers."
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


def answers(out: Path, clip: Clip) -> list[list[object]]:
    by_arm = []
    for arm in ARMS:
        rows = files.read_log(out / f"eval-{arm}/predictions.jsonl")
        by_arm.append([row for row in rows if row["scene"] == clip.scene_id][:QUESTIONS_SHOWN])
    lines: list[list[object]] = [["question", "true answer", *ARMS.values()]]
    for rows_of_question in zip(*by_arm, strict=True):
        replies = [f"{row['prediction']} {'✓' if row['score'] else '✗'}" for row in rows_of_question]
        lines.append([rows_of_question[0]["question"], rows_of_question[0]["answer"], *replies])
    return lines


def main() -> None:
    out = Path(sys.argv[1])
    layers = cli.layers(sys.argv[2])
    probe = out / "probe-base"
    clips = list(by_clip(read_questions(out / "data", "val")))
    maps = Maps(checkpoint.find(out / "plain").backbone, clips, probe, layers)

    # Each arm's answers and, if it sees the image, its map.
    tallies: dict[str, Tallies] = {}
    vectors = {}
    for arm in ARMS:
        folders = {"accuracy": out / f"eval-{arm}", "rooms": out / f"rooms-{arm}"}
        tallies[arm] = {name: answer_tallies(folder)["accuracy"] for name, folder in folders.items() if folder.exists()}
        if arm != "blind":
            vectors[arm] = maps.vectors(load(out / arm, out / "cache"))
            for name, tally in maps.tallies(vectors[arm]).items():
                tallies[arm][name] = stats.by_place(tally, maps.places)
    summary = summarise(tallies, layers)
    files.write_json(out / "summary.json", summary)

    # One scene's map, before and after the Dirichlet loss.
    probed = torch.stack([activations.read_layer(probe, clips, layer) for layer in layers])
    before = Stage("Its map before", probed, maps.tallies(probed)["ratio"][:, 0])
    after = Stage("After the Dirichlet loss", vectors["dirichlet"], maps.tallies(vectors["dirichlet"])["ratio"][:, 0])
    change = after.ratios - before.ratios
    counts = maps.truth.valid.sum(1).numpy()
    fullest = sorted(np.flatnonzero(counts == counts.max()), key=lambda index: change[index])
    scene = int(fullest[len(fullest) // 2])
    picture = draw(maps, scene, [before, after], out / "scene.png")
    layer = layers[len(layers) // 2]
    caption = (
        f"A map is the first two principal components of the objects' vectors at layer {layer}, turned and scaled to "
        "fit. Grey lines lead to the true places. Of the held-out scenes with the most objects, this is the one whose "
        "ratio changed by the median amount."
    )

    # The page, and its first section again for the terminal.
    legend = (
        f"{summary['questions']} questions about {summary['scenes']} held-out scenes, with 95% intervals. "
        "Chance is 50%, a ratio of 1 (lower is sharper) and an RSA of 0."
    )
    figures = table(summary)
    verdicts = findings(summary)
    rooms = about_rooms(out, tallies["plain"])
    pages.page(
        out / "index.html",
        "topofuse demo",
        {
            "Results": [figures, legend, " ".join(verdicts), *rooms],
            "One scene": [picture, caption, answers(out, maps.clips[scene])],
        },
    )
    print(tables.text_table(figures), "", legend, *verdicts, *rooms, sep="\n")
    print(f"\nOpen {out / 'index.html'}")


if __name__ == "__main__":
    cli.run(main)
