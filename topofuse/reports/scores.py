"""From a benchmark's items and the replies to them to its figures: the rows of predictions.jsonl, and results.json."""

from collections.abc import Sequence

import numpy as np

from topofuse.benchmarks.base import EVERYTHING, Benchmark
from topofuse.benchmarks.item import Item
from topofuse.common import files
from topofuse.common.json_files import Json
from topofuse.reports import stats, tables

FLOORS = ("blind_floor", "flat_floor")
COLUMNS = ("score", "lenient", "chance", *FLOORS)


def prediction_row(benchmark: Benchmark, item: Item, reply: str) -> Json:
    """A row of predictions.jsonl. It holds enough for runs to be compared without the benchmark's files."""
    score, parsed = benchmark.score(item, reply) if item.answer else (None, True)
    row = {
        "id": item.id,
        "prediction": reply,
        "score": score,
        "parsed": parsed,
        "task": item.task,
        "scene": item.scene,
        "place": item.location,
        "labels": item.labels,
        "question": item.prompt,
        "answer": item.answer,
        "media_paths": [file.member or files.last_name(file.path) for file in item.media.files],
    }
    if item.options:
        row["options"] = item.options
    if item.also_right:
        row["also_right"] = item.also_right
    return row


def figures(
    benchmark: Benchmark, rows: Sequence[Json], values: Sequence[float], draws: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """The benchmark's averages and then each task's, from 0 to 100: on each draw of places, or as they are."""
    places = [row["place"] for row in rows]
    percentages = 100 * np.array(values, float)
    weights = np.ones((1, len(set(places)))) if draws is None else draws

    def mean(label: str) -> np.ndarray:
        has_label = np.array([label in (EVERYTHING, row["task"], *row["labels"]) for row in rows])
        return stats.quotients(stats.tally(places, percentages, has_label), weights)

    averages = benchmark.average(mean)
    tasks = {task: mean(task) for task in sorted({row["task"] for row in rows})}
    return {name: value for name, value in (averages | tasks).items() if name == "overall" or np.isfinite(value[0])}


def credible(result: Json) -> Json:
    """A score or a difference of scores, without its interval if that has no width.

    Where all places score alike, resampling them shows no spread, though there is some.
    """
    if result["low"] is not None and result["high"] - result["low"] < 1e-9:
        return result | {"low": None, "high": None}
    return result


def results(name: str, benchmark: Benchmark, everything: Sequence[Item], predictions: dict[str, str]) -> Json:
    """The figures of results.json, for those of the benchmark's items that have a prediction."""
    unscored = sum(not item.answer for item in everything if item.id in predictions)
    everything = [item for item in everything if item.answer]
    items = [item for item in everything if item.id in predictions]
    replies = [predictions[item.id] for item in items]
    rows = [prediction_row(benchmark, item, reply) for item, reply in zip(items, replies, strict=True)]

    # For each column of the table, each item's score.
    columns = {
        "score": [row["score"] for row in rows],
        "lenient": [benchmark.lenient(item, reply)[0] for item, reply in zip(items, replies, strict=True)],
        "chance": [1 / len(item.options) if item.options else 0 for item in items],
    }
    if any(item.blind_guess is not None for item in items):
        columns["blind_floor"] = [benchmark.score(item, item.blind_guess or "")[0] for item in items]
    if any(item.flat_guess is not None for item in items):
        columns["flat_floor"] = [benchmark.score(item, item.flat_guess or "")[0] for item in items]

    # A line for each average and each task.
    table: dict[str, Json] = {}
    for column, values in columns.items():
        for line, value in figures(benchmark, rows, values).items():
            table.setdefault(line, {})[column] = stats.finite(value[0])

    # Only options can be guessed at random, and only a single view is flat. A line with any other has no such figure.
    lacking = {
        "chance": [not item.options for item in items],
        "flat_floor": [item.flat_guess is None for item in items],
    }
    for column in lacking.keys() & columns.keys():
        for line, share in figures(benchmark, rows, lacking[column]).items():
            if share[0]:
                table[line][column] = None
    tasks = {item.task for item in items}
    for line in ("overall", *tasks):
        parsed = [row["parsed"] for row in rows if line in ("overall", row["task"])]
        table[line] |= {"count": len(parsed), "unparsed_share": 1 - sum(parsed) / len(parsed)}

    overall = table.pop("overall")
    answer_key = sorted((item.id, item.answer, item.scene, item.labels, *item.also_right) for item in items)
    return {
        "partial": len(items) < len(everything),
        "overall": overall.pop("score"),
        **overall,
        "of": len(everything),
        **({"unscored": unscored} if unscored else {}),
        "averaging": benchmark.averaging,
        "scorer": f"{name}/{benchmark.version}",
        "items": files.digest(answer_key),
        "prompts": files.digest(sorted((item.id, item.prompt) for item in items)),
        "averages": {line: values for line, values in table.items() if line not in tasks},
        "tasks": {line: values for line, values in table.items() if line in tasks},
    }


def as_text(results: Json) -> str:
    """The table of a results.json."""
    lines = {"overall": results | {"score": results["overall"]}} | results["averages"] | results["tasks"]
    columns = [column for column in COLUMNS if column in lines["overall"]]
    headings = [column.replace("_", " ") for column in columns]
    table: list[list[object]] = [[results["benchmark"], *headings, "unparsed", "items"]]
    for name, values in lines.items():
        row: list[object] = [name]
        for column in columns:
            row.append(None if values[column] is None else f"{values[column]:.1f}")
        row += [f"{values['unparsed_share']:.0%}", values["count"]] if "count" in values else ["", ""]
        table.append(row)

    return "\n".join([tables.text_table(table), f"overall is the {results['averaging']}.", *remarks(results)])


def remarks(results: Json) -> list[str]:
    """What a reader of the score must know."""
    lines = [f"The model is {results['model']}."] if results["model"] else []
    if results.get("blind_floor") is not None:
        lines.append(f"A guesser that sees no image scores {results['blind_floor']:.1f}, the blind floor.")
    if results.get("flat_floor") is not None:
        lines.append(f"A rule on place and size in the picture scores {results['flat_floor']:.1f}, the flat floor.")
    if results["seen"]:
        lines.append(f"NOT HELD OUT: {results['seen']} items are about places that the model trained on.")
    if results.get("unscored"):
        lines.append(f"{results['unscored']} questions have no answer, and are not scored.")
    if results["partial"]:
        unread = f"; {len(results['skipped'])} could not be read" if results["skipped"] else ""
        lines.append(f"PARTIAL: {results['count']} of the benchmark's {results['of']} items{unread}.")
    return lines
