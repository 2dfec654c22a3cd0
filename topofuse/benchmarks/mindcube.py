"""MindCube: multiple-choice questions about a few views of one scene, asked and scored by its own protocol."""

from pathlib import Path, PurePosixPath

import numpy as np

from topofuse.benchmarks import replies
from topofuse.benchmarks.base import Benchmark, Found, Mean
from topofuse.benchmarks.item import Item, Scored
from topofuse.benchmarks.prompts import inline_options
from topofuse.benchmarks.rows import Row
from topofuse.benchmarks.scoring import by_letter
from topofuse.common import json_files
from topofuse.common.errors import UserError, warn
from topofuse.media.references import File, Media

MINDCUBE_PROMPT = (
    "[Task]\nYour task is to analyze the spatial arrangement of objects in the scene by examining the provided images, "
    "which show the scene from different viewpoints.\n[Answer Instruction]\nYou only need to provide *ONE* correct "
    "answer selecting from the options listed below. For example, if you think the correct answer is 'A. Above' from "
    "'A. Above B. Under C. Front D. Behind', your response should **only** be '<answer>A. Above</answer>'.\n\n"
    "[Question]\n{question}"
)
TASKS = ("around", "rotation", "translation", "among")
COUNTED = "counted"  # the label of the items in the overall score, which are all but those of translation


def read_mindcube(root: Path, split: str) -> Found:
    if split == "full":
        warn("the full MindCube file contains all 10,000 of its training items; --split tiny shares none with them")
    table_name = "raw/MindCube.jsonl" if split == "full" else "raw/MindCube_tinybench.jsonl"
    prefix = "" if (root / "raw").is_dir() else "data/"  # `root` may be the unpacked data/ itself
    table = File.find(root, prefix + table_name, "data.zip")
    if not table.exists():
        raise UserError(f"--data {root} holds no data/{table_name}, unpacked or in data.zip")

    for line, values in json_files.read_rows(table.source()):
        row = Row(f"{table}:{line}", values)
        name = row.id()
        question = row.text("question")
        paths = row.texts("images")
        images = tuple(File.find(root, prefix + path, "data.zip") for path in paths)

        # An item's task is a word in its id, and its scene is the folder of its images.
        task = next((task for task in TASKS if task in name.lower()), "other")
        scene = name
        if paths:
            scene = str(PurePosixPath(paths[0].replace("\\", "/")).parent)

        item = Item(
            id=name,
            task=task,
            scene=scene,
            prompt=MINDCUBE_PROMPT.format(question=question),
            answer=row.text("gt_answer"),
            media=Media(images),
            options=inline_options(question),
            labels=() if task == "translation" else (COUNTED,),
        )
        yield row, item


def score_mindcube(item: Item, reply: str) -> Scored:
    return by_letter(item, replies.mindcube_letter(reply))


def average_mindcube(mean: Mean) -> dict[str, np.ndarray]:
    return {"overall": mean(COUNTED)}


BENCHMARK = Benchmark(
    read=read_mindcube,
    score=score_mindcube,
    prompt=MINDCUBE_PROMPT,
    averaging="mean over items, translation left out",
    average=average_mindcube,
    splits=("tiny", "full"),
    hub_id="MLL-Lab/MindCube",
    tables=("data.zip",),
    max_new_tokens=4096,
    max_pixels=230_400,
    system=None,
    one_line=True,
)
