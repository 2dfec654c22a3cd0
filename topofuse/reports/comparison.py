from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from topofuse.common import files
from topofuse.common.json_files import Json
from topofuse.reports import plots, stats, tables
from topofuse.reports.tables import _cells, latex, markdown, write_csv

NOTE = (
    "Differences are from the first run, with 95% intervals from resampling the same scenes in both. "
    "± is twice the standard error over seeds."
)


def _plot(path: Path, title: str, summary: dict[str, Json]) -> None:
    names = list(next(iter(summary.values())))
    figure = Figure((11, 1.5 + len(names) * (0.2 + 0.1 * len(summary))), layout="constrained")
    scores, differences = figure.subplots(1, 2, sharey=True)
    for index, (arm, row) in enumerate(summary.items()):
        y = np.arange(len(names)) + 0.6 * (index / (len(summary) - 1) - 0.5) * (1 - 1 / len(summary))
        panels = [(scores, [row[name] for name in names]), (differences, [row[name]["difference"] for name in names])]
        for axes, points in panels[: 2 if index else 1]:
            value, low, high = (np.array([point[key] for point in points], float) for key in ("value", "low", "high"))
            axes.plot(value, y, "o", color=f"C{index}", label=plots.literal(arm))
            axes.hlines(y, low, high, f"C{index}")
    scores.set(title=title, xlabel="score, with its 95% interval over scenes", ylim=(len(names) - 0.5, -0.5))
    scores.set_yticks(range(len(names)), names, parse_math=False)
    differences.set(title="Paired difference from the first run", xlabel="points")
    differences.axvline(0, color="black", lw=0.8, ls=":")
    figure.legend(*scores.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    plots.save(figure, path)


def comparison(out: Path, title: str, summary: dict[str, Json], settings: dict[str, Json]) -> None:
    """`summary` has each arm's figures, and `settings` what else differs between the arms."""

    def spread(result: Json) -> str:
        return "" if result["two_se"] is None else f" ± {result['two_se']:.1f}"

    first = next(iter(summary))
    table: list[list[object]] = [["run", *settings[first], *summary[first]]]
    keys = ("value", "low", "high", "two_se")
    long: list[list[object]] = [["run", *settings[first], "figure", *keys, *(f"difference_{key}" for key in keys)]]
    for arm, row in summary.items():
        cells = [stats.show(result | {"low": None}, 1) + spread(result) for result in row.values()]
        table.append([arm, *settings[arm].values(), *cells])
        if arm != first:
            cells = [stats.show(result["difference"], 1, "+") + spread(result["difference"]) for result in row.values()]
            table.append([f"{arm}: difference", *[""] * len(settings[arm]), *cells])
        for name, result in row.items():
            long.append(
                [arm, *settings[arm].values(), name, *(r[key] for r in (result, result["difference"]) for key in keys)]
            )
    files.write_text(out / "table.md", f"{title}\n\n{markdown(table)}\n{NOTE}\n")
    files.write_text(out / "table.tex", latex(table))
    write_csv(out / "table.csv", long)
    _plot(out / "compare.png", title, summary)
    print(f"{title}\n{tables.text_table(list(zip(*_cells(table), strict=True)))}\n{NOTE}\nTables and plot: {out}")
