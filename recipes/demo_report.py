"""The table, summary.json and page that end recipes/demo.sh, from what the scripts wrote: demo_report.py OUT LAYERS"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from safetensors.numpy import load_file

from topofuse import cli
from topofuse.common import files
from topofuse.common.json_files import Json
from topofuse.data.cameras import floor_axes
from topofuse.data.scenes import Clip, by_clip, read_questions
from topofuse.reports import pages, plots, probe_plots, stats, tables
from topofuse.runs import activations
from topofuse.topology.basis import remove_basis
from topofuse.topology.maps import recovered_map

ARMS = {"blind": "plain LoRA, no image", "plain": "plain LoRA", "dirichlet": "Dirichlet", "fusion": "fusion"}
METRICS = {"accuracy": "accuracy, %", "rooms": "real rooms, %", "ratio": "ratio", "rsa": "RSA"}
QUESTIONS_SHOWN = 6

Tallies = dict[str, np.ndarray]  # for each metric, (scenes, 2)


# --- The figures ---


def accuracy(folder: Path) -> np.ndarray:
    rows = files.read_log(folder / "predictions.jsonl")
    return stats.tally([row["scene"] for row in rows], 100 * np.array([row["score"] for row in rows], float))


def map_tallies(probe: Path, view: str, layers: list[int]) -> Tallies:
    """Of the held-out scenes, in the order of val.jsonl."""
    held_out = np.array(list(activations.read_report(probe)["scene_splits"].values())) == "val"
    scores = load_file(probe / "scores.safetensors")
    return {name: scores[f"{view}/{name}"][layers].mean(0)[held_out] for name in ("ratio", "rsa")}


def measure(out: Path, arm: str, layers: list[int]) -> Tallies:
    tallies = {"accuracy": accuracy(out / f"eval-{arm}")}
    if (out / f"rooms-{arm}").exists():
        tallies["rooms"] = accuracy(out / f"rooms-{arm}")
    if arm != "blind":  # every arm has the starting model's identity directions removed
        tallies |= map_tallies(out / f"probe-{arm}", "other", layers)
    return tallies


def difference(ours: np.ndarray, theirs: np.ndarray) -> Json:
    draws = stats.resamples(len(ours))
    return stats.interval(stats.quotients(ours, draws) - stats.quotients(theirs, draws), len(ours))


def summarise(tallies: dict[str, Tallies], layers: list[int]) -> Json:
    summary: Json = {"format": files.FORMAT, "scenes": len(tallies["plain"]["accuracy"]), "layers": layers}
    summary["questions"] = int(tallies["plain"]["accuracy"][:, 1].sum())
    for arm, metrics in tallies.items():
        summary[arm] = {name: stats.estimate(tally) for name, tally in metrics.items()}
        if arm != "plain":
            plain = tallies["plain"]
            summary[f"{arm}_minus_plain"] = {name: difference(tally, plain[name]) for name, tally in metrics.items()}
    return summary


def table(summary: Json) -> list[list[object]]:
    """Plain LoRA, and each other arm's difference from it."""
    names = [name for name in METRICS if name in summary["plain"]]

    def cells(results: Json, sign: str) -> list[str]:
        return [
            stats.show(results[name], 1 if "%" in METRICS[name] else 3, sign) if name in results else ""
            for name in names
        ]

    rows: list[list[object]] = [["", *(METRICS[name] for name in names)], [ARMS["plain"], *cells(summary["plain"], "")]]
    for arm, title in ARMS.items():
        if arm != "plain":
            rows.append([f"{title}: change", *cells(summary[f"{arm}_minus_plain"], "+")])
    return rows


def findings(summary: Json) -> list[str]:
    """Each sentence follows from an interval."""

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
        said.append(
            f"With {method}, the map is {the_map}, and the answers are {change(arm, 'accuracy', 'worse', 'better')}."
        )
    return said


# --- One scene ---


@dataclass
class Example:
    clip: Clip
    ratios: tuple[float, float]  # before and after


def typical_scene(out: Path, after: np.ndarray, layers: list[int]) -> Example:
    """Of the held-out scenes that show the most objects, the one whose ratio changed by the median amount."""
    clips = list(by_clip(read_questions(out / "data", "val")))
    before = map_tallies(out / "probe-base", "spatial", layers)["ratio"]
    counts = np.array([int(activations.read_objects(out / "probe-base", clip).valid.sum()) for clip in clips])
    candidates = sorted(np.flatnonzero(counts == counts.max()), key=lambda index: after[index, 0] - before[index, 0])
    index = candidates[len(candidates) // 2]
    return Example(clips[index], (before[index, 0], after[index, 0]))


def draw(out: Path, example: Example, layer: int) -> Path:
    clip = example.clip
    objects = activations.read_objects(out / "probe-base", clip)
    basis = activations.read_bases(out / "probe-base")[layer]
    names = [clip.names[index] for index in objects.index[objects.valid]]
    true = floor_axes(objects.coords(clip), clip.first_camera()[1])[
        objects.valid.numpy()
    ]  # the camera looks up the page

    figure = Figure((12, 3.4), layout="constrained")
    photo, layout, *maps = figure.subplots(1, 4)
    photo.imshow(clip.frames(1)[0])
    photo.set(title="What the model sees", xticks=[], yticks=[])
    layout.set_title("The true layout, from above")
    probe_plots.draw_map(layout, true, true, names, large=True)
    titles = {"base": "Its map before", "dirichlet": "After the Dirichlet loss"}
    for axes, (arm, title), ratio in zip(maps, titles.items(), example.ratios, strict=True):
        vectors = activations.read_layer(out / f"probe-{arm}", [clip], layer)[0, objects.valid]  # (n, D)
        axes.set_title(f"{title}: ratio {ratio:.2f}")
        probe_plots.draw_map(axes, recovered_map(remove_basis(vectors, basis), true), true, names, large=True)
    return plots.save(figure, out / "scene.png")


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
    tallies = {arm: measure(out, arm, layers) for arm in ARMS}
    summary = summarise(tallies, layers)
    files.write_json(out / "summary.json", summary)

    legend = (
        f"{summary['questions']} questions about {summary['scenes']} held-out scenes, with 95% intervals. "
        "Chance is 50%, a ratio of 1 (lower is sharper) and an RSA of 0."
    )
    example = typical_scene(out, tallies["dirichlet"]["ratio"], layers)
    layer = layers[len(layers) // 2]
    caption = (
        f"A map is the first two principal components of the objects' vectors at layer {layer}, turned and scaled to "
        "fit. Grey lines lead to the true places. Of the held-out scenes with the most objects, this is the one whose "
        "ratio changed by the median amount."
    )
    pages.page(
        out / "index.html",
        "topofuse demo",
        {
            "Results": [table(summary), legend, " ".join(findings(summary))],
            "One scene": [draw(out, example, layer), caption, answers(out, example.clip)],
        },
    )
    print(tables.text_table(table(summary)), "", legend, *findings(summary), "", f"Open {out / 'index.html'}", sep="\n")


if __name__ == "__main__":
    cli.run(main)
