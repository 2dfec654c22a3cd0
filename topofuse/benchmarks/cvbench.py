"""CV-Bench: multiple-choice questions about one image, in a 2D and a 3D half."""

from pathlib import Path

import numpy as np

from topofuse.benchmarks import replies
from topofuse.benchmarks.base import Benchmark, Found, Mean
from topofuse.benchmarks.item import Item, Scored
from topofuse.benchmarks.prompts import CHOOSE, VIDEO, lettered
from topofuse.benchmarks.rows import files, read_rows
from topofuse.benchmarks.scoring import average, by_letter
from topofuse.media.references import File, Media


def read_cvbench(root: Path, split: str) -> Found:
    rows = list(read_rows(files(root, "test_?d.parquet", "test_?d.jsonl")))
    ids_are_unique = len({row.id("idx") for row in rows}) == len(rows)
    for row in rows:
        name = row.id("idx")
        if not ids_are_unique:  # each half numbers its own rows, so "2D" or "3D" goes in front
            name = f"{row.text('type')}-{name}"
        source = row.text("source")
        question = row.text("question")
        options = row.texts("choices")
        image = row.images
        if image is None:  # a JSON Lines row names a file, where a parquet row holds the image itself
            image = Media((File(root / row.text("filename", "no filename")),))
        item = Item(
            id=name,
            scene=f"{source}/{row.text('source_filename', name)}",
            prompt=f"{VIDEO}\n{question}\nOptions:\n{lettered(options)}{CHOOSE}",
            answer=row.text("answer").strip("()"),
            task=row.text("task"),
            media=image,
            options=options,
            labels=(source,),
        )
        yield row, item


def score_cvbench(item: Item, reply: str) -> Scored:
    return by_letter(item, replies.first_capital(reply))


def average_cvbench(mean: Mean) -> dict[str, np.ndarray]:
    score_2d = average([mean("ADE20K"), mean("COCO")])
    score_3d = mean("Omni3D")
    return {"overall": average([score_2d, score_3d]), "2D": score_2d, "3D": score_3d}


BENCHMARK = Benchmark(
    read=read_cvbench,
    score=score_cvbench,
    prompt=f"{VIDEO}\n{{question}}\nOptions:\n{{options}}\n{CHOOSE}",
    averaging="mean of 2D (the mean of ADE20K and COCO) and 3D",
    average=average_cvbench,
    hub_id="nyu-visionx/CV-Bench",
    tables=("test_?d.parquet",),
)
