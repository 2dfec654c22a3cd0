"""Check a training mix without weights: rows and tokens by source and task, what would be skipped, and some samples."""

import argparse
import textwrap
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from topofuse.backbones.base import Backbone
from topofuse.common import files
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.data import conversations
from topofuse.media.images import spaced
from topofuse.model.inputs import NO_FRAMES, conversation, tokenize
from topofuse.reports import plots, tables
from topofuse.runs import loader, outputs

PROBLEMS = ("missing media", "bad row", "too long")
SHEET_ROWS, SHEET_FRAMES = 12, 6


@dataclass
class Finding:
    task: str = "unknown"
    tokens: int = 0
    answer_tokens: int = 0
    problem: str | None = None
    reason: str = ""


def inspect(backbone: Backbone, args: argparse.Namespace, row: conversations.Row) -> Finding:
    """The length that training will see. Of the images, only their headers are read."""
    try:
        example = conversations.Example(row, args)
        count, layout = len(example.indices), NO_FRAMES
        if count:
            size, *_ = [example.frames.size(index) for index in example.indices]
            layout = backbone.layout(backbone.resize.size(size), count, video=False)
        sample = tokenize(backbone, example.turns, replace(layout, grid=(1, 1)))  # spares thousands of pads
    except (UserError, OSError) as error:
        return Finding(problem=PROBLEMS[0 if isinstance(error, conversations.MissingMedia) else 1], reason=str(error))
    tokens = len(sample.ids) + count * (layout.cells - 1)
    if tokens > args.max_tokens:
        return Finding(
            example.task, problem=PROBLEMS[2], reason=f"{tokens} tokens, over --max-tokens {args.max_tokens}"
        )
    return Finding(example.task, tokens, int(sample.answer.sum()))


def tally(findings: list[Finding]) -> dict[str, int]:
    """Tokens are those of the rows that would train."""
    return {
        "rows": len(findings),
        "tokens": sum(found.tokens for found in findings),
        "answer tokens": sum(found.answer_tokens for found in findings),
        "longest": max(found.tokens for found in findings),
    } | {problem: sum(found.problem == problem for found in findings) for problem in PROBLEMS}


def chart(groups: list[Json], path: Path) -> None:
    sources = list(dict.fromkeys(group["source"] for group in groups))
    figure = Figure((11, 1.2 + 0.25 * len(groups)), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2, sharey=True), ("rows", "tokens"), strict=True):
        colors = [f"C{sources.index(group['source'])}" for group in groups]
        axes.bar_label(axes.barh(range(len(groups)), [group[name] for group in groups], color=colors), fmt="{:,.0f}")
        axes.set(title=name, xmargin=0.15, ylim=(len(groups) - 0.4, -0.6))
    labels = [f"{group['source']}: {group['task']}"[:70] for group in groups]
    figure.axes[0].set_yticks(range(len(groups)), labels, parse_math=False)
    plots.save(figure, path)


def contact_sheet(backbone: Backbone, args: argparse.Namespace, rows: list[conversations.Row], path: Path) -> None:
    """Frames with their marks, after the resize and at the token grid's shape, under the text."""
    entries = []
    for row in rows:
        try:
            example = conversations.Example(row, args)
            sample = conversation(backbone, example.turns, example.images())
        except UserError as error:
            warn(f"{row.id} is left off the contact sheet, and training would skip it: {error}")
            continue
        (gh, gw), count = sample.layout.grid, len(sample.frames)
        shown = sorted(
            [*dict.fromkeys([mark.image for mark in example.marks] + spaced(count, SHEET_FRAMES))][:SHEET_FRAMES]
        )
        text = " ".join(f"Q: {question} A: {answer}" for question, answer in example.turns)
        heading = f"{row.id} ({example.task}): {len(sample.ids)} tokens" + f", {count} x {gh} x {gw} visual" * bool(
            count
        )
        frames = [sample.frames[index].resize((200 * gw // gh, 200)) for index in shown]
        entries.append((f"{heading}\n{textwrap.fill(text, 170, max_lines=3)}", frames))
    if entries:
        plots.contact_sheet(entries, SHEET_FRAMES, path)


def check(backbone: Backbone, rows: list[conversations.Row], args: argparse.Namespace) -> None:
    """Writes OUT/dry-run/, which does not stand in the way of the real run."""
    findings = list(
        tqdm(loader.ahead(partial(inspect, backbone, args), rows, args.workers), "checking", len(rows), unit="row")
    )
    members = defaultdict(list)
    for row, found in zip(rows, findings, strict=True):
        members[row.source, found.task].append((row, found))
    groups = [{"source": s, "task": t} | tally([found for _, found in members[s, t]]) for s, t in sorted(members)]
    sources = {
        source: tally([found for row, found in zip(rows, findings, strict=True) if row.source == source])
        for source in dict.fromkeys(row.source for row in rows)
    }
    total = tally(findings)
    problems = [
        {"id": row.id, "problem": found.problem, "reason": found.reason}
        for row, found in zip(rows, findings, strict=True)
        if found.problem
    ]

    out = args.out / outputs.DRY_RUN
    summary = {"steps": args.steps, "total": total, "sources": sources, "tasks": groups, "problems": problems}
    files.write_json(out / "report.json", outputs.describe(args, out) | summary)
    chart(groups, out / "mix.png")
    # The first usable row of each task, taking the sources in turn so that none crowds out the others.
    usable = [[row for row, found in members[key] if not found.problem] for key in sorted(members)]
    firsts = [group[0] for group in usable if group]
    turn = [sum(other.source == row.source for other in firsts[:i]) for i, row in enumerate(firsts)]
    contact_sheet(
        backbone, args, [firsts[i] for i in sorted(np.argsort(turn, kind="stable")[:SHEET_ROWS])], out / "samples.png"
    )

    table: list[list[object]] = [["source and task", *total]]
    for source, counts in sources.items():
        table += [[source, *counts.values()]]
        table += [
            [f"  {group['task']}", *(group[name] for name in total)] for group in groups if group["source"] == source
        ]
    print(tables.text_table([*table, ["total", *total.values()]]))
    print(f"\n{args.steps} steps of {args.batch_size} samples. Report, chart and contact sheet: {out}")
    for problem in problems[:20]:
        warn(f"{problem['id']}: {problem['reason']}")
    if problems:
        warn(f"training would skip {len(problems)} of {len(rows)} rows; {out / 'report.json'} lists them all")
