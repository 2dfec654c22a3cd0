"""The splits, the result files and the table of recipes/rooms.sh and recipes/marks.sh.

rooms_results.py split OUT                 from OUT/data, the folders OUT/training and OUT/test
rooms_results.py record MEASURED RUN FILE  one arm and seed: its right answers and its questions, for each place
rooms_results.py table RESULTS             writes table.md there, from those files alone
"""

import json
import sys
import zlib
from pathlib import Path

import numpy as np

from topofuse import cli
from topofuse.common import files, json_files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.data import cells, marks
from topofuse.reports import scores, stats, tables

CHOOSING_SHARE = 0.1  # of the training places
ASKED = 4  # of a held-out photo's questions

ARMS = {
    "untuned": "untuned",
    "plain": "plain LoRA",
    "read-outs": "read-outs",
    "fusion": "read-outs, encoder fused",
    "other-photo": "read-outs, another photo's features",
    "depth": "read-outs, true depth",
    "fusion-alone": "encoder fused, no read-out",
    "dirichlet": "encoder fused, Dirichlet for the dense read-out",
}
COMPARISONS = [
    ("read-outs", "plain"),
    ("fusion", "read-outs"),
    ("fusion", "other-photo"),
    ("fusion", "plain"),
    ("fusion", "fusion-alone"),
    ("fusion", "dirichlet"),
    ("depth", "fusion"),
    ("fusion", "untuned"),
]
SETS = {  # any other set of questions goes by its folder's name
    "choosing": "choosing places",
    "test": "held-out places",
    "other_scans": "other scans",
    "other_questions": "other questions",
}
MATCHED = ("steps", "batch_size", "lr", "lora_layers")


def split(out: Path) -> None:
    """Both folders train on the same places. One holds out the rest of the training places, and one the test places."""

    def rows_of(name: str) -> list[Json]:
        rows = [row for _, row in json_files.read_rows(out / "data" / name) if row["kind"] in (cells.KIND, marks.KIND)]
        if not rows:
            raise UserError(f"{out / 'data' / name} has no cells or marks; give scans with depth, and a new OUT")
        return [row | {"image_path": f"../data/{row['image_path']}"} for row in rows]

    def first_questions(rows: list[Json]) -> list[Json]:
        return [row for row in rows if int(row["id"].rpartition("_q")[2]) < ASKED]

    rows = rows_of("train.jsonl")
    places = sorted({row["group"] for row in rows}, key=lambda place: zlib.crc32(place.encode()))
    choosing = set(places[: max(round(CHOOSING_SHARE * len(places)), 1)])
    training = [row for row in rows if row["group"] not in choosing]
    held_out = {"training": [row for row in rows if row["group"] in choosing], "test": rows_of("val.jsonl")}
    for name, asked in held_out.items():
        files.write_rows(out / name / "train.jsonl", training)
        files.write_rows(out / name / "val.jsonl", first_questions(asked))


def record(measured: Path, run: Path, path: Path) -> None:
    result: Json = {"format": files.FORMAT, "sets": {}, "training": {}}
    for name in sorted(folder.name for folder in measured.glob("[!.]*/")):
        results = files.read_stored(measured / name / "results.json")
        if results["partial"]:
            raise UserError(f"{measured / name} answers only some of the questions")
        rows = files.read_log(measured / name / "predictions.jsonl")
        tally = stats.tally([row["place"] for row in rows], np.array([row["score"] for row in rows]))
        kept = {key: results.get(key) for key in ("items", "unparsed_share", *scores.FLOORS)}
        result["sets"][name] = kept | {"tally": tally.round(4).tolist()}
        result |= {"dtype": results["protocol"]["dtype"], "versions": results["versions"]}
    if (run / "run.json").exists():
        flags = files.read_stored(run / "run.json")["flags"]
        result["training"] = {
            name: flags[name] for name in (*MATCHED, "seed", "read_out", "read_depth", "read_depth_layers", "pairs")
        }
    files.write_text(path, json.dumps(result, separators=(",", ":")) + "\n")


def markdown(folder: Path) -> str:
    """Each arm's score, and the planned differences. Those are between the seeds that both arms have."""
    stored = {arm: sorted(folder.glob(f"{arm}-[0-9]*.json")) for arm in ARMS}
    by_arm = {arm: [files.read_stored(path) for path in paths] for arm, paths in stored.items() if paths}
    everything = [result for results in by_arm.values() for result in results]
    if len({str([each["training"][name] for name in MATCHED]) for each in everything if each["training"]}) > 1:
        raise UserError(f"{folder} must hold arms that trained the same layers for the same steps, at one rate")

    # For each set of questions: one of its records, and by arm and seed the score on each draw of places.
    examples: dict[str, Json] = {}
    draws: dict[str, dict[str, dict[int, np.ndarray]]] = {}
    for arm, results in by_arm.items():
        for result in results:
            for name, answered in result["sets"].items():
                if examples.setdefault(name, answered)["items"] != answered["items"]:
                    raise UserError(f"{folder} must hold results on one set of {SETS.get(name, name)}")
                tally = np.array(answered["tally"])
                by_seed = draws.setdefault(name, {}).setdefault(arm, {})
                by_seed[result["training"].get("seed", 0)] = 100 * stats.quotients(tally, stats.resamples(len(tally)))
    names = {name: SETS.get(name, name) for name in (*SETS, *sorted(draws)) if name in draws}

    def figures(ours: str, theirs: str) -> list[object]:
        """How many seeds both arms have, and then each set's difference, or an arm's own score against itself."""
        shared = {name: sorted(draws[name].get(ours, {}).keys() & draws[name].get(theirs, {}).keys()) for name in names}
        most = max(map(len, shared.values()))
        row: list[object] = [most]
        for name, seeds in shared.items():
            if not seeds:
                row.append("")
                continue
            mine, other = (np.array([draws[name][arm][seed] for seed in seeds]) for arm in (ours, theirs))
            level, change = stats.compare(mine, other, len(examples[name]["tally"]), (0, 100))
            text = stats.show_with_seeds(level, 1) if ours == theirs else stats.show_with_seeds(change, 1, "+")
            row.append(text if len(seeds) == most else f"{text}, {len(seeds)} of the seeds")
        return row

    titles = [f"{names[name]} ({int(np.sum(examples[name]['tally'], 0)[1])})" for name in names]
    levels: list[list[object]] = [["arm", "seeds", *titles]]
    for floor in scores.FLOORS:
        values = [examples[name][floor] for name in names]
        levels.append([floor.replace("_", " "), "", *("" if value is None else f"{value:.1f}" for value in values)])
    levels += [[ARMS[arm], *figures(arm, arm)] for arm in by_arm]

    differences: list[list[object]] = [["arm", "less", "seeds", *names.values()]]
    for ours, theirs in COMPARISONS:
        if ours in by_arm and theirs in by_arm:
            differences.append([ARMS[ours], ARMS[theirs], *figures(ours, theirs)])
    return "\n".join(tables.markdown(table) for table in (levels, differences) if len(table) > 1)


def main() -> None:
    match sys.argv[1:]:
        case ["split", out]:
            split(Path(out))
        case ["record", measured, run, path]:
            record(Path(measured), Path(run), Path(path))
        case ["table", results]:
            table = markdown(Path(results))
            files.write_text(Path(results) / "table.md", table)
            page = Path(results).resolve().with_suffix(".md")
            if page.exists() and "<!-- results -->" in json_files.read_text(page):
                tables.fill_block(page, "results", table)
            print(f"{table}\nIn brackets, a 95% interval over places; after ±, 2 SE over seeds. See {results}")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    cli.run(main)
