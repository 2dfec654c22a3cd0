"""Whether runs can be compared, and a comparison of evaluation runs as Markdown, LaTeX, CSV and a plot.

An arm is one run, or several seeds of one. A figure is one of a benchmark's averages, or a task's score. A summary has
a result for each arm and figure: its value, low, high and two_se, and the same for its difference from the first arm.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from topofuse import benchmarks
from topofuse.benchmarks import BENCHMARKS
from topofuse.common import files
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.data.vsibench_rooms import room_in
from topofuse.reports import plots, stats, tables
from topofuse.reports.item_pages import Answers
from topofuse.reports.tables import Table

NOTE = (
    "Differences are from the first run, with 95% intervals from resampling the same places in both. "
    "A figure has none if it rests on one place, or if all its places agree. "
    "± is twice the standard error over seeds."
)


# --- What can be compared ---


def differing_settings(arms: Mapping[str, Sequence[Path]], settings: Mapping[Path, Json]) -> dict[str, Json]:
    """For each arm, its values of the settings that not all arms share. The seeds of one arm must share them all.

    A run may lack a setting, as `evaluate.py score` lacks most of a protocol. Its value is then None.
    """
    differing: dict[str, Json] = {arm: {} for arm in arms}
    for name in dict.fromkeys(name for own in settings.values() for name in own):
        values = {}
        for arm, seeds in arms.items():
            values[arm], *others = (settings[folder].get(name) for folder in seeds)
            if any(other != values[arm] for other in others):
                raise UserError(f"the runs of {arm} differ in their {name}, so they are not seeds of one arm")
        if len({str(value) for value in values.values()}) > 1:
            for arm, value in values.items():
                differing[arm][name] = value
    return differing


def check_results(arms: Mapping[str, Sequence[Path]], results: Mapping[Path, Json]) -> None:
    """The runs must have answered the same questions, and have had the same scorer."""
    first_folder, first = next(iter(results.items()))
    for folder, result in results.items():
        for key in ("scorer", "items", "prompts"):
            if result[key] != first[key]:
                problem = f"{folder} and {first_folder} differ in their {key}, so their scores cannot be compared"
                if key == "scorer":
                    problem += "; the command of the older run scores its stored replies anew"
                raise UserError(problem)
    for arm, seeds in arms.items():
        sources = {str(results[folder]["inputs"]) for folder in seeds}
        if len(sources) < len(seeds):
            raise UserError(f"some runs of {arm} are of one and the same model, so they are not seeds of it")


def _same_media(one: Json, other: Json) -> bool:
    """A digest goes on with that of the depth only where the model read it. One of another kind tells nothing."""
    digests = sorted(row["media_digest"] or "" for row in (one, other))
    if len({digest.rpartition(":")[0] for digest in digests}) > 1:
        return True
    return digests[1].startswith(digests[0])


def check_pictures(results: Mapping[Path, Json], rows: Mapping[Path, Mapping[str, Json]]) -> None:
    """The runs must have seen the same pictures, unless they were blind. `rows` has each run's predictions by id."""
    sighted = [folder for folder, result in results.items() if result["protocol"].get("control") != "blind"]
    for one, other in combinations(sighted, 2):
        differing = [name for name, row in rows[one].items() if not _same_media(row, rows[other][name])]
        if differing:
            problem = f"{other} and {one} differ in their media, at {len(differing)} items such as {differing[0]}"
            raise UserError(f"{problem}. Run the command of each again, and it answers anew where the pictures changed")


def different_views(
    arms: Mapping[str, Sequence[Path]], results: Mapping[Path, Json], rows: Mapping[Path, Mapping[str, Json]]
) -> str | None:
    """A sentence to put first if the arms were shown the same pictures differently. Blind and scored runs saw none."""
    protocols = {}
    for arm, (folder, *_) in arms.items():
        protocol = results[folder]["protocol"]
        if protocol.get("control") != "blind" and protocol["resize"] != "unknown":
            protocols[arm] = protocol

    differing = set()
    for one, other in combinations(protocols, 2):
        same_settings = all(protocols[one][key] == protocols[other][key] for key in ("resize", "frames", "clips_as"))
        for name, row in rows[arms[one][0]].items():
            digests = {row["view_digest"], rows[arms[other][0]][name]["view_digest"]}
            # Where a row has no digest, the settings are all there is to go by.
            is_same = same_settings if None in digests else len(digests) == 1
            if not is_same:
                differing.add(name)
    if not differing:
        return None
    each = [
        f"{arm}: --resize {it['resize']}, {it['frames']} frames as {it['clips_as']}" for arm, it in protocols.items()
    ]
    problem = f"The arms saw different views of {len(differing)} items ({'; '.join(each)})"
    return f"{problem}, so a difference need not be the models'."


# --- Reading the runs ---


def read_results(arms: dict[str, list[Path]]) -> dict[Path, Json]:
    results = {}
    for seeds in arms.values():
        for folder in seeds:
            if not (folder / "results.json").is_file():
                raise UserError(f"{folder} has no results.json; run `evaluate.py run` to the end first, with answers")
            results[folder] = files.read_stored(folder / "results.json")
    check_results(arms, results)
    return results


def read_answers(results: dict[Path, Json]) -> dict[Path, dict[str, Json]]:
    """The rows of each run that were scored, by id."""
    rows = {}
    for folder, result in results.items():
        logged = [row for row in files.read_log(folder / "predictions.jsonl") if row["score"] is not None]
        rows[folder] = {row["id"]: row for row in logged if row["id"] not in result["skipped"]}
        if len(rows[folder]) != result["count"]:
            raise UserError(f"the predictions in {folder} are not those of its results.json; run its command again")
    check_pictures(results, rows)
    return rows


def places_of(results: dict[Path, Json], rows: dict[Path, dict[str, Json]]) -> dict[str, str]:
    """Each item's place. Stored rows may lack it: then the benchmark tells, if it is still there, and else nothing."""
    places = {name: row["place"] for by_id in rows.values() for name, row in by_id.items() if row["place"]}
    if places:
        return places
    folder, result = next(iter(results.items()))
    benchmark = BENCHMARKS[result["benchmark"]]
    if benchmark.hub_id:
        return {name: room_in(row["scene"]) or row["scene"] for name, row in rows[folder].items()}
    data = folder / files.read_stored(folder / "eval.json")["flags"]["data"]
    if data.exists():
        places = {item.id: item.location for item in benchmarks.read(benchmark, data, result["split"])}
    if places.keys() >= rows[folder].keys():
        return places
    warn(f"{folder} does not record its items' places, and its --data has moved, so there are no intervals")
    return dict.fromkeys(rows[folder], "unknown")


def changed_pairs(arms: dict[str, list[Path]], rows: dict[Path, dict[str, Json]]) -> list[tuple[Answers, Answers]]:
    """Each run of the later arms, behind the first arm's run that it is held against. Seeds are paired in order."""
    runs = []
    for arm, seeds in arms.items():
        names = [f"{arm} ({number + 1})" for number in range(len(seeds))] if len(seeds) > 1 else [arm]
        runs.append([Answers(name, folder, rows[folder]) for name, folder in zip(names, seeds, strict=True)])
    first, *later = runs
    return [(first[number % len(first)], run) for seeds in later for number, run in enumerate(seeds)]


# --- The tables and the plot ---


def _plot_points(axes: Axes, results: list[Json], y: np.ndarray, arm: str, colour: str) -> None:
    """A dot at each result's value, and a line over its interval."""
    values = np.array([result["value"] for result in results], float)
    lows = np.array([result["low"] for result in results], float)
    highs = np.array([result["high"] for result in results], float)
    axes.plot(values, y, "o", color=colour, label=plots.literal(arm))
    axes.hlines(y, lows, highs, colour)


def _plot(path: Path, title: str, summary: dict[str, Json]) -> None:
    """One row for each figure, with the arms' scores on the left and their differences on the right."""
    first_arm = next(iter(summary))
    names = list(summary[first_arm])
    arms = len(summary)
    height = 1.5 + len(names) * (0.2 + 0.1 * arms)
    figure = Figure((11, height), layout="constrained")
    scores, differences = figure.subplots(1, 2, sharey=True)

    for index, (arm, row) in enumerate(summary.items()):
        # The arms are spread out within a row, so that their intervals do not overlap.
        offset = 0.6 * (index / (arms - 1) - 0.5) * (1 - 1 / arms)
        y = np.arange(len(names)) + offset
        colour = f"C{index}"
        _plot_points(scores, [row[name] for name in names], y, arm, colour)
        if arm != first_arm:
            _plot_points(differences, [row[name]["difference"] for name in names], y, arm, colour)

    scores.set(title=title, xlabel="score, with its 95% interval over places", ylim=(len(names) - 0.5, -0.5))
    scores.set_yticks(range(len(names)), names, parse_math=False)
    differences.set(title="Paired difference from the first run", xlabel="points")
    differences.axvline(0, color="black", lw=0.8, ls=":")
    handles, labels = scores.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    plots.save(figure, path)


def _wide_table(summary: dict[str, Json], settings: dict[str, Json]) -> Table:
    """The table for people: a row of scores for each arm, and under all but the first a row of differences."""
    first_arm = next(iter(summary))
    table = [["run", *settings[first_arm], *summary[first_arm]]]
    for arm, row in summary.items():
        scores = [stats.show_with_seeds(result | {"low": None}, digits=1) for result in row.values()]
        table.append([arm, *settings[arm].values(), *scores])
        if arm != first_arm:
            blanks = [""] * len(settings[arm])
            differences = [stats.show_with_seeds(result["difference"], digits=1, sign="+") for result in row.values()]
            table.append([f"{arm}: difference", *blanks, *differences])
    return table


def _long_table(summary: dict[str, Json], settings: dict[str, Json]) -> Table:
    """The table for programs: a row of unrounded numbers for each arm and figure."""
    first_arm = next(iter(summary))
    keys = ("value", "low", "high", "two_se")
    difference_keys = [f"difference_{key}" for key in keys]
    table = [["run", *settings[first_arm], "figure", *keys, *difference_keys]]
    for arm, row in summary.items():
        for name, result in row.items():
            score = [result[key] for key in keys]
            difference = [result["difference"][key] for key in keys]
            table.append([arm, *settings[arm].values(), name, *score, *difference])
    return table


def comparison(
    out: Path,
    title: str,
    summary: dict[str, Json],
    settings: dict[str, Json],
    preface: str | None = None,
    floors: Json | None = None,
) -> None:
    """Write the tables and the plot into `out`, and print the table.

    `summary` has each arm's figures, and `settings` what else differs between the arms. `preface` goes ahead of all.
    `floors` has, by the name of a floor, its value for each figure.
    """
    heading = f"{preface}\n\n{title}" if preface else title
    table = _wide_table(summary, settings)
    for floor, values in (floors or {}).items():
        if values:
            cells = [f"{values[str(name)]:.1f}" if name in values else "" for name in table[0][1:]]
            table = [*table, [floor.replace("_", " "), *cells]]
    files.write_text(out / "table.md", f"{heading}\n\n{tables.markdown(table)}\n{NOTE}\n")
    files.write_text(out / "table.tex", tables.latex(table))
    tables.write_csv(out / "table.csv", _long_table(summary, settings))
    _plot(out / "compare.png", title, summary)

    # A terminal is narrow, so there the figures run down the page.
    transposed = list(zip(*tables.one_line_cells(table), strict=True))
    print(f"{heading}\n{tables.text_table(transposed)}\n{NOTE}\nTables and plot: {out}")
