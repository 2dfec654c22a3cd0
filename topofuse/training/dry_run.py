"""Check a run without weights: its rows and tokens, what would be skipped, some samples, and the memory it needs."""

import re
import textwrap
import traceback
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure
from PIL.Image import Image
from tqdm import tqdm

from topofuse.backbones.base import Backbone
from topofuse.cache import feeding
from topofuse.common import files, outputs
from topofuse.common.errors import LeftOut, UserError, explain, warn
from topofuse.common.json_files import Json
from topofuse.data import points
from topofuse.data.conversations import Example, FrameSampling, MissingMedia, TrainingRow
from topofuse.media.images import Stills, spaced
from topofuse.media.resize import common_size
from topofuse.model.inputs import about_views, layout_of, tokenize, views_of
from topofuse.reports import plots, tables
from topofuse.training import memory
from topofuse.training.data import Conversations, Scenes, check_answerable
from topofuse.training.loader import Batching
from topofuse.training.memory import Length

MISSING_MEDIA = "missing media"
BAD_ROW = "bad row"
TOO_LONG = "too long"
LEFT_OUT = "left out"
SHEET_ROWS = 12
SHEET_FRAMES = 6


@dataclass
class Finding:
    """About one row."""

    task: str = "unknown"
    tokens: int = 0
    answer_tokens: int = 0
    problem: str | None = None
    reason: str = ""


Checked = list[tuple[TrainingRow, Finding]]


def inspect(
    backbone: Backbone, sampling: FrameSampling, max_tokens: int, row: TrainingRow, needs_depth: bool = False
) -> Finding:
    """The length that training will see. Of the images, only their headers are read."""
    try:
        video = backbone.clips_as == "video"
        check_answerable(backbone, row, sampling.frames)
        example = Example(row, sampling, video)
        chosen = [(frames, index) for frames, indices in example.shots for index in indices]
        sizes = [frames.size(index) for frames, index in chosen]
        if needs_depth:
            points.locate([frames.files[index] if isinstance(frames, Stills) else None for frames, index in chosen])
        sizes = [backbone.resize.size(size) for size in sizes]
        if sizes and backbone.shares_grid(video):
            sizes = [common_size(sizes)] * len(sizes)
        layout = layout_of(backbone, sizes, video)
        # One token stands for each frame, which spares the tokenizer thousands of placeholders.
        sample = tokenize(backbone, example.turns, replace(layout, grid=(1, 1), own_grids=()), example.system)
    except LeftOut as why:
        return Finding(row.task or "unknown", problem=LEFT_OUT, reason=str(why))
    except MissingMedia as error:
        return Finding(problem=MISSING_MEDIA, reason=explain(error))
    except (UserError, OSError) as error:
        return Finding(problem=BAD_ROW, reason=explain(error))
    tokens = len(sample.ids) + sum(rows * columns - 1 for rows, columns in layout.grids)
    if tokens > max_tokens:
        return Finding(example.task, problem=TOO_LONG, reason=f"{tokens} tokens, over --max-tokens {max_tokens}")
    return Finding(example.task, tokens, int(sample.answer.sum()))


def count(checked: Checked) -> dict[str, int]:
    """Tokens are those of the rows that would train."""
    findings = [finding for _, finding in checked]
    counts = {
        "rows": len(findings),
        "tokens": sum(finding.tokens for finding in findings),
        "answer tokens": sum(finding.answer_tokens for finding in findings),
        "longest": max(finding.tokens for finding in findings),
    }
    for problem in (MISSING_MEDIA, BAD_ROW, TOO_LONG, LEFT_OUT):
        counts[problem] = sum(finding.problem == problem for finding in findings)
    return counts


# --- Pictures ---


def chart(groups: list[Json], path: Path) -> None:
    """Rows and tokens of each task, in a colour for each source."""
    sources = list(dict.fromkeys(group["source"] for group in groups))
    colors = [f"C{sources.index(group['source'])}" for group in groups]
    figure = Figure((11, 1.2 + 0.25 * len(groups)), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2, sharey=True), ("rows", "tokens"), strict=True):
        bars = axes.barh(range(len(groups)), [group[name] for group in groups], color=colors)
        axes.bar_label(bars, fmt="{:,.0f}")
        axes.set(title=name, xmargin=0.15, ylim=(len(groups) - 0.4, -0.6))
    labels = [f"{group['source']}: {group['task']}"[:70] for group in groups]
    figure.axes[0].set_yticks(range(len(groups)), labels, parse_math=False)
    plots.save(figure, path)


def _sheet_entry(backbone: Backbone, sampling: FrameSampling, row: TrainingRow) -> tuple[str, list[Image]]:
    """A row's text, and its frames with their marks, after the resize and in the token grid's shape."""
    video = backbone.clips_as == "video"
    example = Example(row, sampling, video)
    sample = about_views(backbone, example.turns, views_of(backbone, example.images(), video), video, example.system)
    heading = f"{row.id} ({example.task}): {len(sample.ids)} tokens"
    for (rows, columns), slots in Counter(sample.layout.grids).items():
        heading += f", {slots} x {rows} x {columns} visual"
    text = " ".join(f"Q: {question} A: {answer}" for question, answer in example.turns)
    if example.system:
        text = f"System: {example.system} {text}"

    wanted = [mark.image for mark in example.marks] + spaced(len(sample.frames), SHEET_FRAMES)  # marked ones first
    shown = sorted(list(dict.fromkeys(wanted))[:SHEET_FRAMES])
    frames = []
    for index in shown:
        rows, columns = sample.layout.grids[index // sample.layout.stride]
        frames.append(sample.frames[index].resize((max(200 * columns // rows, 1), 200)))
    return f"{heading}\n{textwrap.fill(text, 170, max_lines=3)}", frames


def contact_sheet(backbone: Backbone, sampling: FrameSampling, rows: list[TrainingRow], path: Path) -> None:
    entries = []
    for row in rows:
        try:
            entries.append(_sheet_entry(backbone, sampling, row))
        except UserError as error:
            warn(f"{row.id} is left off the contact sheet, and training would skip it: {error}")
    if entries:
        plots.contact_sheet(entries, SHEET_FRAMES, path)


def _rows_to_show(by_task: dict[tuple[str, str], Checked]) -> list[TrainingRow]:
    """The first usable row of each task, taking the sources in turn so that none crowds out the others."""
    turns: Counter[str] = Counter()
    candidates = []
    for key in sorted(by_task):
        usable = [row for row, finding in by_task[key] if not finding.problem]
        if usable:
            turns[usable[0].source] += 1
            candidates.append((turns[usable[0].source], key, usable[0]))
    chosen = sorted(candidates, key=lambda candidate: candidate[0])[:SHEET_ROWS]
    return [row for _, _, row in sorted(chosen, key=lambda candidate: candidate[1])]


# --- The report ---


def _print_table(summary: Json) -> None:
    columns = list(summary["total"])
    table: list[list[object]] = [["source and task", *columns]]
    for source, counts in summary["sources"].items():
        table.append([source, *counts.values()])
        for group in summary["tasks"]:
            if group["source"] == source:
                table.append([f"  {group['task']}", *(group[column] for column in columns)])
    table.append(["total", *summary["total"].values()])
    print(tables.text_table(table))


def check(data: Conversations | Scenes, batching: Batching, out: Path, flags: outputs.Flags) -> list[Length]:
    """Writes OUT/dry-run/, which does not stand in the way of the real run. Returns the rows that would train."""
    backbone, rows, sampling = data.backbone, data.rows, data.sampling
    look_at = partial(inspect, backbone, sampling, batching.max_tokens, needs_depth=data.needs_depth)
    findings = feeding.ahead(look_at, rows, batching.workers)
    checked = list(zip(rows, tqdm(findings, "checking", len(rows), unit="row"), strict=True))
    by_source = defaultdict(list)
    by_task = defaultdict(list)
    problems = []
    leaks = data.in_vsibench
    for row, finding in checked:
        by_source[row.source].append((row, finding))
        by_task[row.source, finding.task].append((row, finding))
        if finding.problem:
            problems.append({"id": row.id, "problem": finding.problem, "reason": finding.reason})

    summary: Json = {
        "steps": batching.steps,
        "total": count(checked),
        "sources": {source: count(members) for source, members in by_source.items()},
        "tasks": [{"source": source, "task": task} | count(by_task[source, task]) for source, task in sorted(by_task)],
        "problems": problems,
        "vsibench": {"rows": len(leaks), "rooms": len(set(leaks.values())), "ids": leaks},
    }
    folder = out / outputs.DRY_RUN
    report = folder / "report.json"
    files.write_json(report, outputs.describe(flags, folder) | summary)
    chart(summary["tasks"], folder / "mix.png")
    contact_sheet(backbone, sampling, _rows_to_show(by_task), folder / "samples.png")

    _print_table(summary)
    print(
        f"\n{len(leaks)} rows show a room of VSI-Bench, or another scan of one; {data.left_out.total()} are left out."
    )
    print(f"{batching.steps} steps of {batching.batch_size} samples. Report, chart and contact sheet: {folder}")
    for problem in problems[:20]:
        warn(f"{problem['id']}: {problem['reason']}")
    if problems:
        warn(f"training would skip {len(problems)} of {len(rows)} rows; {report} lists them all")
    if leaks and not data.left_out:
        warn(f"training on those {len(leaks)} rows would inflate the model's score on VSI-Bench; {report} lists them")
    return [Length(row, finding.tokens, finding.answer_tokens) for row, finding in checked if not finding.problem]


def add_memory(out: Path, estimator: memory.Estimator, setup: memory.Setup) -> None:
    """Print the estimate, and add it to the report."""
    if not estimator.lengths:
        return
    estimate = None
    try:
        estimate = memory.report(estimator, setup)
    except RuntimeError as error:
        if not re.search(r"(?i)\b(register_)?meta\b", str(error)):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not re.search(r"[/\\](torch|training)[/\\]", frame.filename)]
        where = f"{Path(own[-1].filename).name}:{own[-1].lineno}"
        warn(f"no estimate of the memory: {where} needs the values of tensors, and on the meta device they have none")
    path = out / outputs.DRY_RUN / "report.json"
    files.write_json(path, files.read_stored(path) | {"memory": estimate})
