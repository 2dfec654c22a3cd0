"""SPAR-Bench: twenty tasks at three levels, answered with a number, a letter or a camera motion.

In a task's name, "oc" is object to camera, "oo" is object to object, and "mv" is multi-view.
"""

from pathlib import Path

import numpy as np

from topofuse.benchmarks import replies
from topofuse.benchmarks.base import Benchmark, Found, Mean
from topofuse.benchmarks.item import Item, Scored
from topofuse.benchmarks.prompts import CHOOSE, ONE_WORD, inline_options
from topofuse.benchmarks.rows import files, numeric, read_rows
from topofuse.benchmarks.scoring import MOTION_TASK, average, by_letter, by_motion, by_number
from topofuse.common.errors import UserError
from topofuse.media.references import Media

SPAR_LEVELS = {
    "low": [
        "depth_prediction_oc",
        "depth_prediction_oc_mv",
        "depth_prediction_oo",
        "depth_prediction_oo_mv",
        "distance_prediction_oc",
        "distance_prediction_oc_mv",
        "distance_prediction_oo",
        "distance_prediction_oo_mv",
    ],
    # The public code leaves view_change_infer out of this level, so it counts only in the overall score.
    "middle": [
        "position_matching",
        "camera_motion_infer",
    ],
    "high": [
        "obj_spatial_relation_oo",
        "obj_spatial_relation_oc_mv",
        "obj_spatial_relation_oo_mv",
        "spatial_imagination_oc",
        "spatial_imagination_oo",
        "spatial_imagination_oc_mv",
        "spatial_imagination_oo_mv",
        "distance_infer_center_oo",
        "distance_infer_center_oo_mv",
    ],
}
SPAR_BOXES = (
    "The values represent the bounding box coordinates normalized to a 0-1000 scale, with the top-left corner as the "
    "origin of the image."
)
# Every task, with the instruction that ends its prompt.
SPAR_ENDINGS = (
    dict.fromkeys(SPAR_LEVELS["low"], ONE_WORD)
    | dict.fromkeys(SPAR_LEVELS["middle"], f"{SPAR_BOXES}\n{CHOOSE}")
    | dict.fromkeys(SPAR_LEVELS["high"], f"\n{CHOOSE}")
    | {MOTION_TASK: "\n"}
)


def read_sparbench(root: Path, split: str) -> Found:
    for row in read_rows(files(root, "data/test-*.parquet", "test-*.parquet")):
        name = row.id()
        task = row.text("task")
        question = row.text("question")
        if task not in SPAR_ENDINGS:
            raise UserError(f"{row.where}: {task!r} is no task of SPAR-Bench")
        ending = SPAR_ENDINGS[task]
        item = Item(
            id=name,
            task=task,
            scene=name,
            prompt=f"\n{question}\n{ending}",
            answer=numeric(row, "answer") if task in SPAR_LEVELS["low"] else row.text("answer"),
            media=row.images or Media(),
            options=inline_options(question) if ending.endswith(CHOOSE) else (),
        )
        yield row, item


def score_sparbench(item: Item, reply: str) -> Scored:
    if item.options:
        if not reply:
            return 1.0, False  # the public code counts an empty reply as right
        return by_letter(item, reply[0].upper())
    if item.task == MOTION_TASK:
        return by_motion(item, reply)
    multi_view = item.task.endswith("_mv")
    return by_number(item, replies.spar_number(reply, last=multi_view))


def average_sparbench(mean: Mean) -> dict[str, np.ndarray]:
    averages = {"overall": average(mean(task) for task in SPAR_ENDINGS)}
    for level, tasks in SPAR_LEVELS.items():
        averages[level] = average(mean(task) for task in tasks)
    return averages


BENCHMARK = Benchmark(
    read=read_sparbench,
    score=score_sparbench,
    prompt="\n{question}\n then its task's instruction",
    averaging="mean of the 20 task means",
    average=average_sparbench,
    hub_id="jasonzhango/SPAR-Bench",
    tables=("data/test-*",),
    max_new_tokens=100,
)
