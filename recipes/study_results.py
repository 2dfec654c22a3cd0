"""The study's result files, and the table and figure that are made from them alone.

study_results.py map MEASURED RUN LAYERS PROBE OUT  the map metrics of the scenes in OUT/test, into MEASURED
study_results.py record MEASURED RUN LAYERS FILE    one arm and seed: a numerator and denominator for each place
study_results.py table RESULTS                      writes table.md and figure.png there
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from recipes.held_out_maps import Maps, Tallies
from topofuse import cli
from topofuse.cache.store import TensorCache
from topofuse.common import files, json_files
from topofuse.common.devices import pick_device
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.data.scenes import by_clip, read_questions
from topofuse.model import checkpoint
from topofuse.model.spec import Preprocessing
from topofuse.reports import plots, stats, tables

FLOORS = {"untuned": "untuned", "blind": "plain LoRA, blind", "warm-up": "warm-up alone"}
ARMS = FLOORS | {
    "plain": "plain LoRA",
    "dirichlet": "Dirichlet on masks",
    "shuffled": "shuffled control",
    "listed": "plain LoRA, names listed",
    "names": "Dirichlet on names",
    "fusion": "fusion, image encoder",
    "both": "fusion, then Dirichlet",
    "depth": "fusion, true depth",
    "other-depth": "fusion, another scene's depth",
    "distill": "distillation from depth",
    "read-out": "read-out",
    "depth-read-out": "true depth and read-out",
}
UNMATCHED = ("warm-up", "both")  # their files record another stage, or only the last of two
SECOND_COMPARISONS = [
    ("names", "listed"),
    ("depth", "other-depth"),
    ("fusion", "other-depth"),
    ("depth-read-out", "depth"),
    ("depth-read-out", "read-out"),
    ("dirichlet", "shuffled"),
    ("both", "fusion"),
    ("both", "dirichlet"),
]
ANSWERS = {
    "accuracy": "accuracy, %",
    "relative_position": "position, %",
    "distance_order": "distance, %",
    "rooms": "real rooms, %",
}
MAPS = {
    "ratio": "ratio",
    "image_ratio": "ratio in the picture",
    "rsa": "RSA",
    "image_rsa": "RSA in the picture",
    "partial_rsa": "partial RSA",
    "depth_gain_r2": "depth R² gained",
    "effective_rank": "effective rank",
    "position_r2": "position R²",  # shown where a result file has it; `map` does not measure it
    "names_ratio": "ratio of the names",
}
TRAINING = ("steps", "batch_size", "lr", "lambda_dir", "distill", "read_out", "pairs", "lora_layers", "seed", "dtype")

Draws = dict[str, np.ndarray]  # for each metric, (draws of places,); the first draw is the places as they are
Results = dict[str, dict[int, Draws]]  # by arm and seed


# --- One arm and seed ---


def measure_map(measured: Path, run: Path, layers: list[int], probe: Path, out: Path) -> None:
    """Measure the map with the dtype and the geometry control that the arm answered with."""
    flags = files.read_stored(measured / "eval/results.json")["flags"]
    control = Preprocessing(geometry_control=flags["geometry_control"])
    model = checkpoint.load(
        checkpoint.find(run, control), pick_device("auto"), flags["dtype"], TensorCache(out / "cache")
    )
    clips = list(by_clip(read_questions(out / "test", "all")))
    maps = Maps(model.backbone, clips, probe, layers)
    tallies = maps.tallies(maps.vectors(model))

    # The clips' tallies are summed by place, in the order of the places' names.
    order = np.argsort(maps.places, kind="stable")
    prefix = "names_" if maps.pooling.pool == "names" else ""
    kept = {}
    for name, tally in tallies.items():
        if prefix + name in MAPS:
            kept[prefix + name] = stats.by_place(tally[order], sorted(maps.places)).tolist()
    files.write_json(measured / f"{prefix}map.json", {"format": files.FORMAT, "tallies": kept})


def answer_tallies(folder: Path) -> Tallies:
    """In all and for each kind of question: (places, 2), in the order of the places' names."""
    if files.read_stored(folder / "results.json")["partial"]:
        raise UserError(f"{folder} answers only some of the questions")
    rows = files.read_log(folder / "predictions.jsonl")
    data = folder / files.read_stored(folder / "eval.json")["flags"]["data"]
    place_of = {clip.scene_id: clip.place for clip in by_clip(read_questions(data, "all"))}
    places = [place_of[row["scene"]] for row in rows]
    scores = 100 * np.array([row["score"] for row in rows], float)
    kinds = np.array([row["task"] for row in rows])
    by_kind = {kind: stats.tally(places, scores, kinds == kind) for kind in ANSWERS if kind in kinds}
    return {"accuracy": stats.tally(places, scores)} | by_kind


def record(measured: Path, run: Path, layers: list[int], path: Path) -> None:
    tallies = answer_tallies(measured / "eval")
    if (measured / "rooms").exists():
        tallies["rooms"] = answer_tallies(measured / "rooms")["accuracy"]
    for stored in sorted(measured.glob("*map.json")):
        tallies |= {name: np.array(tally) for name, tally in files.read_stored(stored)["tallies"].items()}
    results = files.read_stored(measured / "eval/results.json")
    flags = files.read_stored(run / "run.json")["flags"] if (run / "run.json").exists() else {}
    result = {
        "format": files.FORMAT,
        "questions": results["items"],
        "unparsed_share": results["unparsed_share"],
        "layers": layers,
        "dtype": results["protocol"]["dtype"],
        "versions": results["versions"],
        "training": {name: flags[name] for name in TRAINING if name in flags},
        "tallies": {name: tally.round(4).tolist() for name, tally in tallies.items()},
    }
    files.write_text(path, json.dumps(result, separators=(",", ":")) + "\n")


# --- All of them ---


def read(folder: Path) -> tuple[Results, dict[str, int]]:
    """Every arm on the same resamples, and how many places have each metric."""
    stored = {
        (arm, int(path.stem.removeprefix(f"{arm}-"))): files.read_stored(path)
        for arm in ARMS
        for path in sorted(folder.glob(f"{arm}-[0-9]*.json"))
    }
    if len({(result["questions"], *result["layers"]) for result in stored.values()}) != 1:
        raise UserError(f"{folder} must hold results on one set of questions and layers")
    trained = [each["training"] for (arm, _), each in stored.items() if each["training"] and arm not in UNMATCHED]
    if len({(each["steps"], each["lr"], each["batch_size"]) for each in trained}) > 1:
        raise UserError(f"{folder} must hold arms that trained for the same steps, at one rate and batch size")
    rooms = {str(np.array(each["tallies"]["rooms"])[:, 1]) for each in stored.values() if "rooms" in each["tallies"]}
    if len(rooms) > 1:
        raise UserError(f"{folder} must hold results on one set of real rooms")

    results: Results = {}
    places: dict[str, int] = {}
    for (arm, seed), result in stored.items():
        tallies = {name: np.array(tally) for name, tally in result["tallies"].items()}
        draws = {name: stats.quotients(tally, stats.resamples(len(tally))) for name, tally in tallies.items()}
        results.setdefault(arm, {})[seed] = draws
        for name, tally in tallies.items():
            places[name] = min(stats.counted_places(tally), places.get(name, len(tally)))
    return results, places


def _by_seed(seeds: dict[int, Draws], name: str) -> dict[int, np.ndarray]:
    return {seed: draws[name] for seed, draws in seeds.items() if name in draws}


def _cell(result: Json, name: str, sign: str = "") -> str:
    if name in ANSWERS:
        return stats.show_with_seeds(result, 1, sign)
    return stats.show_with_seeds(result, 2 if name == "effective_rank" else 3, sign)


def _level(seeds: dict[int, Draws], name: str) -> str:
    values = np.array([draws[0] for draws in _by_seed(seeds, name).values()])
    if not len(values):
        return ""
    return _cell({"value": stats.finite(values.mean()), "low": None, "two_se": stats.two_se(values)}, name)


def _paired(results: Results, ours: str, theirs: str, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Each (seeds, draws), for the seeds that both arms have. A floor has one, and stands against them all."""
    mine = _by_seed(results[ours], name)
    other = _by_seed(results[theirs], name)
    if ours in FLOORS and mine and other:
        return np.array([*mine.values()]), np.array([*other.values()])
    seeds = sorted(mine.keys() & other.keys())
    if not seeds:
        return None
    return np.array([mine[seed] for seed in seeds]), np.array([other[seed] for seed in seeds])


def _difference(results: Results, ours: str, theirs: str, name: str, places: int) -> str:
    pair = _paired(results, ours, theirs, name)
    if not pair:
        return ""
    bounds = (0, 100) if name in ANSWERS else stats.UNBOUNDED
    _, change = stats.compare(*pair, places, bounds)
    return _cell(change, name, "+")


def _tables(results: Results, titles: dict[str, str], places: dict[str, int]) -> list[str]:
    """Each arm's level, and then the planned differences. Empty rows and columns are left out."""
    names = [name for name in titles if any(_by_seed(seeds, name) for seeds in results.values())]
    levels: list[list[object]] = [["arm", "seeds", *(titles[name] for name in names)]]
    for arm, seeds in results.items():
        cells = [_level(seeds, name) for name in names]
        if any(cells):
            levels.append([ARMS[arm], len(seeds), *cells])

    differences: list[list[object]] = [["difference", *(titles[name] for name in names)]]
    against_plain = [(arm, "plain") for arm in ARMS if arm != "plain"]
    for ours, theirs in against_plain + SECOND_COMPARISONS:
        if ours in results and theirs in results:
            cells = [_difference(results, ours, theirs, name, places[name]) for name in names]
            if any(cells):
                differences.append([f"{ARMS[ours]} - {ARMS[theirs]}", *cells])
    return [tables.markdown(table) for table in (levels, differences) if len(table) > 1]


def markdown(folder: Path, titles: tuple[dict[str, str], ...] = (ANSWERS, MAPS)) -> str:
    results, places = read(folder)
    return "\n".join(table for each in titles for table in _tables(results, each, places))


def figure(folder: Path) -> None:
    results, places = read(folder)
    arms = [arm for arm in results if arm not in FLOORS and arm != "plain"]
    if "plain" not in results or not arms:
        return
    titles = {name: ANSWERS[name] for name in ("accuracy", "distance_order", "rooms")}
    titles |= {"ratio": "ratio (lower is sharper)", "partial_rsa": MAPS["partial_rsa"]}
    drawn = Figure((13, 1.4 + 0.35 * len(arms)), layout="constrained")
    for axes, (name, title) in zip(drawn.subplots(1, len(titles), sharey=True), titles.items(), strict=True):
        axes.axvline(0, color="grey", lw=0.8)
        for y, arm in enumerate(arms):
            if pair := _paired(results, arm, "plain", name):
                ours, plain = pair
                _, change = stats.compare(ours, plain, places[name])
                axes.plot([change["low"], change["high"]], [y, y], color=f"C{y}")
                axes.plot(change["value"], y, "o", color=f"C{y}")
                axes.plot(ours[:, 0] - plain[:, 0], [y] * len(ours), "|", color="black")
        axes.set(title=title, ylim=(len(arms) - 0.5, -0.5), yticks=range(len(arms)))
        axes.set_yticklabels(ARMS[arm] for arm in arms)
    drawn.supxlabel("Change from plain LoRA, with its 95% interval over places. A tick is one seed.", size=10)
    plots.save(drawn, folder / "figure.png")


def main() -> None:
    match sys.argv[1:]:
        case ["map", measured, run, layers, probe, out]:
            measure_map(Path(measured), Path(run), cli.layers(layers), Path(probe), Path(out))
        case ["record", measured, run, layers, path]:
            record(Path(measured), Path(run), cli.layers(layers), Path(path))
        case ["table", results]:
            folder = Path(results)
            page = folder.resolve().parent.with_suffix(".md")
            table = markdown(folder)
            figure(folder)
            files.write_text(folder / "table.md", table)
            if page.exists() and f"<!-- {folder.name} -->" in json_files.read_text(page):
                tables.fill_block(page, folder.name, markdown(folder, (ANSWERS,)))
            print(f"{table}\nIn brackets, a 95% interval over places; after ±, 2 SE over seeds. See {folder}")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    cli.run(main)
