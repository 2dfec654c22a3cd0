"""VSI-Bench: questions about videos of rooms, answered with a letter or a number."""

from pathlib import Path

import numpy as np

from topofuse.benchmarks import replies
from topofuse.benchmarks.base import Benchmark, Found, Mean
from topofuse.benchmarks.item import Item, Scored
from topofuse.benchmarks.prompts import CHOOSE, ONE_WORD, VIDEO
from topofuse.benchmarks.rows import files, numeric, read_rows
from topofuse.benchmarks.scoring import average, by_letter, by_number
from topofuse.common import json_files
from topofuse.common.errors import UserError
from topofuse.data.vsibench_rooms import room_in
from topofuse.media.references import File, Media

VSI_NUMERIC = ("object_counting", "object_abs_distance", "object_size_estimation", "room_size_estimation")
VSI_CHOICE = ("object_rel_distance", "route_planning", "obj_appearance_order")
VSI_DIRECTION = ("object_rel_direction_easy", "object_rel_direction_medium", "object_rel_direction_hard")


def _pruned_ids(folder: Path) -> set[str] | None:
    """The ids that the debiased subset leaves out, or None if no file lists them."""
    listing = folder / "pruned_ids.txt"
    if listing.is_file():
        return set(json_files.read_text(listing).split())
    table = folder / "test_pruned.parquet"
    if table.is_file():
        return {row.id() for row in read_rows([table])}
    return None


def read_vsibench(root: Path, split: str) -> Found:
    paths = files(root, "test.jsonl", "test_*.parquet")
    folder = paths[0].parent
    pruned = _pruned_ids(folder)
    for row in read_rows(paths):
        task = row.text("question_type")
        dataset = row.text("dataset")
        options = row.texts("options")
        if task in VSI_NUMERIC:
            prompt = "\n".join([VIDEO, row.text("question"), ONE_WORD])
            answer = numeric(row, "ground_truth")
            options = ()
        elif task in VSI_CHOICE + VSI_DIRECTION and options:
            prompt = "\n".join([VIDEO, row.text("question"), "Options:", *options, CHOOSE])
            answer = row.text("ground_truth")
        else:
            raise UserError(f"{row.where}: {task!r} is no question_type of VSI-Bench, or lacks its options")

        # Without a list of pruned ids, the row's own column says whether it is in the debiased subset.
        debiased = row.values.get("pruned") is False if pruned is None else row.id() not in pruned
        if split != "full" and not debiased:
            continue

        scene = f"{dataset}/{row.id('scene_name')}"
        video = File.find(folder, f"{scene}.mp4", f"{dataset}.zip")
        item = Item(
            id=row.id(),
            task=task,
            scene=scene,
            place=room_in(scene) or scene,  # ScanNet scanned some rooms twice
            prompt=prompt,
            answer=answer,
            media=Media((video,), clip=True),
            options=tuple(option.partition(". ")[2] for option in options),  # "A. left" becomes "left"
            labels=(f"debiased {task}",) if debiased else (),
        )
        yield row, item


def score_vsibench(item: Item, reply: str) -> Scored:
    token = replies.first_token(reply)
    if item.options:
        return by_letter(item, token.upper())
    return by_number(item, replies.number(token))


def _mean_of_eight(mean: Mean, prefix: str) -> np.ndarray:
    """The mean over tasks, in which the three levels of the direction task count as one."""
    direction = average(mean(prefix + task) for task in VSI_DIRECTION)
    others = [mean(prefix + task) for task in VSI_NUMERIC + VSI_CHOICE]
    return average([direction, *others])


def average_vsibench(mean: Mean) -> dict[str, np.ndarray]:
    return {
        "overall": _mean_of_eight(mean, prefix=""),
        "debiased": _mean_of_eight(mean, prefix="debiased "),
        "object_rel_direction": average(mean(task) for task in VSI_DIRECTION),
    }


BENCHMARK = Benchmark(
    read=read_vsibench,
    score=score_vsibench,
    prompt=f"{VIDEO}\n{{question}}\n then either Options:\n{{options}}\n{CHOOSE} or {ONE_WORD}",
    averaging="mean of eight task means, the three direction levels counting as one",
    average=average_vsibench,
    splits=("full", "debiased"),
    hub_id="nyu-visionx/VSI-Bench",
    tables=("test*", "pruned_ids.txt"),
    media=("*.zip",),
)
