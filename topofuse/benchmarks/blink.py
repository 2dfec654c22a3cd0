"""BLINK: its three spatial tasks, which are multiple-choice questions about one image or a few."""

from pathlib import Path
from string import ascii_uppercase as LETTERS

import numpy as np

from topofuse.benchmarks import replies
from topofuse.benchmarks.base import Benchmark, Found, Mean
from topofuse.benchmarks.item import Item, Scored
from topofuse.benchmarks.rows import files, read_rows
from topofuse.benchmarks.scoring import average, by_letter
from topofuse.media.references import Media

BLINK_TASKS = ("Multi-view_Reasoning", "Relative_Depth", "Spatial_Relation")
BLINK_PROMPT = (
    "Return exactly one uppercase option letter from the given choices ({letters}). Do not output any explanation, "
    "punctuation, or extra text.\n{prompt}"
)


def read_blink(root: Path, split: str) -> Found:
    for task in BLINK_TASKS:
        for row in read_rows(files(root, f"{task}/val-*.parquet")):
            name = row.id("idx")
            options = row.texts("choices")
            answer = row.text("answer").strip("()")
            letters = ", ".join(LETTERS[: len(options)])
            item = Item(
                id=name,
                task=task,
                scene=name,
                prompt=BLINK_PROMPT.format(letters=letters, prompt=row.text("prompt")),
                answer=answer,
                media=row.images or Media(),
                options=options,
            )
            yield row, item


def score_blink(item: Item, reply: str) -> Scored:
    return by_letter(item, replies.leading_letter(reply))


def average_blink(mean: Mean) -> dict[str, np.ndarray]:
    return {"overall": average(mean(task) for task in BLINK_TASKS)}


BENCHMARK = Benchmark(
    read=read_blink,
    score=score_blink,
    prompt=BLINK_PROMPT,
    averaging="mean of the three task means",
    average=average_blink,
    splits=("val",),
    hub_id="BLINK-Benchmark/BLINK",
    tables=tuple(f"{task}/val-*" for task in BLINK_TASKS),
    max_new_tokens=1024,
)
