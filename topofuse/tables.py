"""A comparison of evaluation runs as Markdown, CSV, LaTeX and a plot. A name stays plain text in each."""

import csv
import io
import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from topofuse import folders, plots, records, stats
from topofuse.plots import Table, cell
from topofuse.records import Json

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
         ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "[": "{[}", "]": "{]}", "*": "{*}"}  # fmt: skip


def _cells(table: Table) -> list[list[str]]:
    return [[" ".join(cell(value).split()) for value in row] for row in table]


def markdown(table: Table) -> str:
    header, *rows = ([re.sub(r"([\\`*_<>|&$~]|\](?=\())", r"\\\1", text) for text in row] for row in _cells(table))
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, [":--", *["--:"] * (len(header) - 1)], *rows))


def fill_block(page: Path, name: str, text: str) -> None:
    """Replace what stands between <!-- name --> and <!-- end --> in a page of the docs."""
    before, mark, rest = records.read_text(page).partition(f"<!-- {name} -->\n")
    folders.write_text(page, f"{before}{mark}{text}{rest[rest.index('<!-- end -->') :]}")


def latex(table: Table) -> str:
    def escape(text: str) -> str:
        return "".join(LATEX.get(c, f"\\{c}" if c in "&%$#_{}" else c) for c in text)

    header, *rows = (" & ".join(map(escape, row)) + " \\\\\n" for row in _cells(table))
    opening = "\\begin{tabular}{l" + "r" * (len(table[0]) - 1) + "}\n"
    return "\\hline\n".join([opening, header, "".join(rows), "\\end{tabular}\n"])


def write_csv(path: Path, table: Table) -> None:
    """A spreadsheet would run text that starts like a formula, so that gets a leading apostrophe."""
    text = io.StringIO()
    for row in table:
        csv.writer(text, lineterminator="\n").writerow(
            f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value for value in row
        )
    folders.write_text(path, text.getvalue())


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
    folders.write_text(out / "table.md", f"{title}\n\n{markdown(table)}\n{NOTE}\n")
    folders.write_text(out / "table.tex", latex(table))
    write_csv(out / "table.csv", long)
    _plot(out / "compare.png", title, summary)
    print(f"{title}\n{plots.text_table(list(zip(*_cells(table), strict=True)))}\n{NOTE}\nTables and plot: {out}")
