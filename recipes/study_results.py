"""The study's result files, and the table and figure that are made from them alone.

study_results.py record MEASURED RUN LAYERS FILE    one arm and seed: a numerator and denominator for each scene
study_results.py table RESULTS                      writes table.md and figure.png there
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from safetensors.numpy import load_file

from topofuse import cli
from topofuse.common import files, json_files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.reports import plots, stats, tables

ARMS = {
    "untuned": "untuned", "blind": "plain LoRA, blind", "warm-up": "warm-up alone", "plain": "plain LoRA",
    "dirichlet": "Dirichlet", "shuffled": "shuffled control", "fusion": "fusion", "both": "fusion, then Dirichlet",
}  # fmt: skip
ACCURACY = {"accuracy": "accuracy, %", "relative_position": "position, %", "distance_order": "distance, %"}
LATENT = {"ratio": "ratio", "rsa": "RSA", "effective_rank": "effective rank", "position_r2": "position R²"}
SECOND_COMPARISONS = [("dirichlet", "shuffled"), ("both", "fusion"), ("both", "dirichlet")]
TRAINING = ("steps", "batch_size", "lr", "lambda_dir", "lora_layers", "seed", "dtype")

Draws = dict[str, dict[str, np.ndarray]]  # arm -> metric -> (seeds, draws of scenes)


def record(measured: Path, run: Path, layers: list[int], path: Path) -> None:
    results = files.read_stored(measured / "eval/results.json")
    if results["partial"]:
        raise UserError(f"{measured} answers only some of the questions")
    rows = files.read_log(measured / "eval/predictions.jsonl")
    scenes, scores = [row["scene"] for row in rows], 100 * np.array([row["score"] for row in rows], float)
    tallies = {
        name: stats.tally(scenes, scores, np.array([name in ("accuracy", row["task"]) for row in rows]))
        for name in ACCURACY
    }  # each (scenes, 2), in the order of their ids
    if (measured / "probe").exists():
        order = np.argsort(list(files.read_stored(measured / "probe/report.json")["scene_splits"]))
        stored = load_file(measured / "probe/scores.safetensors")
        tallies |= {name: stored[f"spatial/{name}"][layers].mean(0)[order] for name in LATENT}
    flags = files.read_stored(run / "run.json")["flags"] if (run / "run.json").exists() else {}
    result = {
        "format": files.FORMAT, "questions": results["items"], "unparsed_share": results["unparsed_share"],
        "layers": layers, "dtype": results["protocol"]["dtype"], "versions": results["versions"],
        "training": {name: flags[name] for name in TRAINING if name in flags},
        "tallies": {name: tally.round(4).tolist() for name, tally in tallies.items()},
    }  # fmt: skip
    files.write_text(path, json.dumps(result, separators=(",", ":")) + "\n")


def read(folder: Path) -> tuple[Draws, int]:
    """Every arm on the same resamples, and the number of scenes."""
    found = {arm: [files.read_stored(path) for path in sorted(folder.glob(f"{arm}-*.json"))] for arm in ARMS}
    every = [result for seeds in found.values() for result in seeds]
    if len({(result["questions"], *result["layers"]) for result in every}) != 1:
        raise UserError(f"{folder} must hold results on one set of questions and layers")
    scenes = len(every[0]["tallies"]["accuracy"])
    return {
        arm: {
            name: stats.quotients(np.array([result["tallies"][name] for result in seeds]), stats.resamples(scenes))
            for name in seeds[0]["tallies"]
        }
        for arm, seeds in found.items()
        if seeds
    }, scenes


def _cell(result: Json, name: str, sign: str = "") -> str:
    digits = 1 if name in ACCURACY else 2 if name == "effective_rank" else 3
    spread = "" if result["two_se"] is None else f" ± {result['two_se']:.{digits}f}"
    return stats.show(result, digits, sign) + spread


def markdown(folder: Path) -> str:
    draws, scenes = read(folder)
    titles = ACCURACY | LATENT
    levels: list[list[object]] = [["arm", "seeds", *titles.values()]]
    for arm, metrics in draws.items():
        means = {name: stats.over_seeds(values[:, 0]) for name, values in metrics.items()}
        cells = {name: _cell(m | {"value": m["mean"], "low": None, "high": None}, name) for name, m in means.items()}
        levels.append([ARMS[arm], means["accuracy"]["seeds"], *(cells.get(name, "") for name in titles)])
    differences: list[list[object]] = [["difference", *titles.values()]]
    for ours, theirs in [*((arm, "plain") for arm in ARMS if arm != "plain"), *SECOND_COMPARISONS]:
        if ours in draws and theirs in draws:
            cells = {n: _cell(stats.paired(draws[ours][n], draws[theirs][n], scenes), n, "+") for n in draws[ours]}
            differences.append([f"{ARMS[ours]} - {ARMS[theirs]}", *(cells.get(name, "") for name in titles)])
    return f"{tables.markdown(levels)}\n{tables.markdown(differences)}"


def figure(folder: Path) -> None:
    draws, scenes = read(folder)
    titles = {"accuracy": "accuracy, %\n(chance is 50)", "ratio": "Dirichlet ratio\n(lower is smoother)"}
    titles |= {"rsa": "RSA with the true layout", "position_r2": LATENT["position_r2"]}
    drawn = Figure((12, 3.2), layout="constrained")
    for axes, (name, title) in zip(drawn.subplots(1, len(titles), sharey=True), titles.items(), strict=True):
        for y, (arm, metrics) in enumerate(draws.items()):
            if name in metrics:
                mean = stats.interval(metrics[name].mean(0), scenes)
                colour = "grey" if arm in ("untuned", "blind", "warm-up") else f"C{y - 3}"
                axes.plot([mean["low"], mean["high"]], [y, y], color=colour)
                axes.plot(mean["value"], y, "o", color=colour)
                axes.plot(metrics[name][:, 0], [y] * len(metrics[name]), "|", color="black")
        axes.set(title=title, ylim=(len(draws) - 0.5, -0.5), yticks=range(len(draws)))
        axes.set_yticklabels(ARMS[arm] for arm in draws)
    drawn.supxlabel(f"Mean over seeds, with its 95% interval over {scenes} test scenes. A tick is one seed.", size=10)
    plots.save(drawn, folder / "figure.png")


def main() -> None:
    match sys.argv[1:]:
        case ["record", measured, run, layers, path]:
            record(Path(measured), Path(run), cli.layers(layers), Path(path))
        case ["table", results]:
            folder, page = Path(results), Path(results).parent.with_suffix(".md")
            table = markdown(folder)
            figure(folder)
            files.write_text(folder / "table.md", table)
            if page.exists() and f"<!-- {folder.name} -->" in json_files.read_text(page):
                tables.fill_block(page, folder.name, table)
            print(f"{table}\nIn brackets, a 95% interval over scenes; after ±, 2 SE over seeds. See {folder}")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    cli.run(main)
