"""Comparing evaluation runs: whether they can be compared, and the result as Markdown, LaTeX, CSV and a plot."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from topofuse.common import files
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.reports import plots, stats, tables
from topofuse.reports.tables import Table

# --- The same questions and scorer, about the same pictures ---


ADVICE = {"scorer": "; the command of the older run scores its stored replies anew"}


def check_results(arms: Mapping[str, Sequence[Path]], results: Mapping[Path, Json]) -> None:
    """The runs must have answered the same questions, and an arm's by the same protocol."""
    first_folder, first = next(iter(results.items()))
    for folder, result in results.items():
        for key in ("scorer", "items", "prompts"):
            if key not in result or result[key] != first[key]:
                problem = f"{folder} and {first_folder} differ in their {key}, so their scores cannot be compared"
                raise UserError(problem + ADVICE.get(key, ""))
    for name, seeds in arms.items():
        if any(results[folder]["protocol"] != results[seeds[0]]["protocol"] for folder in seeds):
            raise UserError(f"the runs of {name} differ in their protocol, so they are not seeds of one arm")
        sources = [str(results[folder].get("inputs")) for folder in seeds]
        if len(set(sources)) < len(seeds):
            warn(f"some runs of {name} are of one and the same model, so its ± understates the spread over seeds")


def _same_media(one: Json, other: Json) -> bool:
    """A digest goes on with that of the depth only where the model read it. One of another kind tells nothing."""
    digests = sorted(row["media_digest"] or "" for row in (one, other))
    if len({digest.rpartition(":")[0] for digest in digests}) > 1:
        return True
    return digests[1].startswith(digests[0])


def check_pictures(results: Mapping[Path, Json], rows: Mapping[Path, Mapping[str, Json]]) -> None:
    """`rows` has each run's predictions by id. A blind run saw no pictures, so it goes with any."""
    sighted = [folder for folder, result in results.items() if result["protocol"].get("control") != "blind"]
    for one, other in combinations(sighted, 2):
        differing = [name for name, row in rows[one].items() if not _same_media(row, rows[other][name])]
        if differing:
            problem = f"{other} and {one} differ in their media, at {len(differing)} items such as {differing[0]}"
            raise UserError(f"{problem}. Run the command of each again, and it answers anew where the pictures changed")


# --- The tables and the plot ---
#
# An arm is one run, or several seeds of one. A figure is one of a benchmark's averages, or a task's score. The summary
# has a result for each arm and figure: its value, low, high and two_se, and the same for its difference from the first
# arm.


NOTE = (
    "Differences are from the first run, with 95% intervals from resampling the same scenes in both. "
    "A figure has none if it rests on one scene, or if all its scenes agree. "
    "± is twice the standard error over seeds."
)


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

    scores.set(title=title, xlabel="score, with its 95% interval over scenes", ylim=(len(names) - 0.5, -0.5))
    scores.set_yticks(range(len(names)), names, parse_math=False)
    differences.set(title="Paired difference from the first run", xlabel="points")
    differences.axvline(0, color="black", lw=0.8, ls=":")
    handles, labels = scores.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    plots.save(figure, path)


def _spread(result: Json) -> str:
    """Twice the standard error over seeds, if there is one."""
    if result["two_se"] is None:
        return ""
    return f" ± {result['two_se']:.1f}"


def _score_cell(result: Json) -> str:
    without_interval = result | {"low": None}
    return stats.show(without_interval, digits=1) + _spread(result)


def _difference_cell(result: Json) -> str:
    difference = result["difference"]
    return stats.show(difference, digits=1, sign="+") + _spread(difference)


def _wide_table(summary: dict[str, Json], settings: dict[str, Json]) -> Table:
    """The table for people: a row of scores for each arm, and under all but the first a row of differences."""
    first_arm = next(iter(summary))
    table = [["run", *settings[first_arm], *summary[first_arm]]]
    for arm, row in summary.items():
        scores = [_score_cell(result) for result in row.values()]
        table.append([arm, *settings[arm].values(), *scores])
        if arm != first_arm:
            blanks = [""] * len(settings[arm])
            differences = [_difference_cell(result) for result in row.values()]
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


def comparison(out: Path, title: str, summary: dict[str, Json], settings: dict[str, Json]) -> None:
    """Write the tables and the plot into `out`, and print the table.

    `summary` has each arm's figures, and `settings` what else differs between the arms.
    """
    table = _wide_table(summary, settings)
    files.write_text(out / "table.md", f"{title}\n\n{tables.markdown(table)}\n{NOTE}\n")
    files.write_text(out / "table.tex", tables.latex(table))
    tables.write_csv(out / "table.csv", _long_table(summary, settings))
    _plot(out / "compare.png", title, summary)

    # A terminal is narrow, so there the figures run down the page.
    transposed = list(zip(*tables.one_line_cells(table), strict=True))
    print(f"{title}\n{tables.text_table(transposed)}\n{NOTE}\nTables and plot: {out}")
