"""The benchmarks: for each, a reader, a scorer and an averaging rule, joined in one entry of BENCHMARKS.

Prompts and scores follow the protocol of the SpatialStack paper, and for MindCube its own. A scorer returns the
item's score from 0 to 1, and whether it could read the reply.
"""

import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from string import ascii_uppercase as LETTERS

import numpy as np

from topofuse.benchmarks import replies
from topofuse.benchmarks.base import Item
from topofuse.benchmarks.rows import Row, read_rows
from topofuse.common import json_files
from topofuse.common.errors import UserError, warn
from topofuse.data import answers
from topofuse.data.scenes import read_questions
from topofuse.media.references import File, Media, user_media

CHOOSE = "Answer with the option's letter from the given choices directly."
ONE_WORD = "Please answer the question using a single word or phrase."
VIDEO = "These are frames of a video."

Scored = tuple[float, bool]
Mean = Callable[[str], np.ndarray]  # the mean score of the items with this task or label; NaN if there are none
Found = Iterator[tuple[Row, Item]]
EVERYTHING = "*"  # the label that every item has


def average(values: Iterable[np.ndarray]) -> np.ndarray:
    """The plain mean of those figures that exist, so that a subset which lacks a task still has a score."""
    stacked = np.stack(list(values))
    with np.errstate(invalid="ignore"):
        return np.nansum(stacked, 0) / np.isfinite(stacked).sum(0)


def files(root: Path, *patterns: str) -> list[Path]:
    """The files of the first pattern that matches any. --data may also name one file."""
    for found in ([root] if root.is_file() else sorted(root.glob(pattern)) for pattern in patterns):
        if found:
            return found
    raise UserError(f"--data {root} holds no {' or '.join(patterns)}")


def lettered(options: Sequence[str]) -> str:
    return "".join(f"{letter}. {option}\n" for letter, option in zip(LETTERS, options, strict=False))


def inline_options(question: str) -> tuple[str, ...]:
    """The options of a question that ends in 'A. Door B. Sofa'. Only chance and the lenient parser use them."""
    start = [match.start() for match in re.finditer(r"(?<!\S)\(?A[.):]\s", question)]
    parts = re.split(r"(?<!\S)\(?[A-F][.):]\s", question[start[-1] :])[1:] if start else []
    return tuple(part.strip().split("\n")[0] for part in parts) if len(parts) > 1 else ("",) * 4


def by_letter(item: Item, letter: str | None) -> Scored:
    return float(letter == item.answer.upper()), letter in tuple(LETTERS[: len(item.options)])


def by_number(item: Item, value: float | None) -> Scored:
    return (0.0, False) if value is None else (replies.relative_accuracy(value, float(item.answer)), True)


def numeric(row: Row, key: str) -> str:
    if replies.number(row.text(key)) is None:
        raise UserError(f"{row.where}: {key!r} must be a number, not {row.text(key)!r}")
    return row.text(key)


def score_leniently(item: Item, reply: str) -> Scored:
    """What a reader would take the reply to mean. The gap to the official score is the cost of its format."""
    if item.options:
        return by_letter(item, replies.lenient_letter(reply, item.options))
    if replies.number(item.answer) is not None:
        return by_number(item, replies.lenient_number(reply))
    if item.task == "view_change_infer":
        return score_sparbench(item, re.sub(r"\s", "", reply).rstrip("."))
    return float(re.findall(r"\w+", reply.lower()) == re.findall(r"\w+", item.answer.lower())), bool(reply.strip())


def chance(items: Sequence[Item]) -> list[float]:
    """A uniform guess among the options; for a number, always its task's median; for a camera motion, none at all."""
    numbers = [item for item in items if not item.options and replies.number(item.answer) is not None]
    median = {
        task: statistics.median(float(i.answer) for i in numbers if i.task == task)
        for task in {i.task for i in numbers}
    }
    guesses = {item.id: f"{median[item.task]:f}" for item in numbers}
    return [1 / len(i.options) if i.options else score_leniently(i, guesses.get(i.id, "move_left:0"))[0] for i in items]


# --- VSI-Bench ---

VSI_NUMERIC = ("object_counting", "object_abs_distance", "object_size_estimation", "room_size_estimation")
VSI_CHOICE = ("object_rel_distance", "route_planning", "obj_appearance_order")
VSI_DIRECTION = tuple(f"object_rel_direction_{level}" for level in ("easy", "medium", "hard"))


def read_vsibench(root: Path, split: str) -> Found:
    paths = files(root, "test.jsonl", "test_*.parquet")
    root, pruned = paths[0].parent, None
    if (root / "pruned_ids.txt").is_file():
        pruned = set(json_files.read_text(root / "pruned_ids.txt").split())
    elif (root / "test_pruned.parquet").is_file():
        pruned = {row.id() for row in read_rows([root / "test_pruned.parquet"])}
    for row in read_rows(paths):
        task, dataset, options = row.text("question_type"), row.text("dataset"), row.texts("options")
        if task in VSI_NUMERIC:
            prompt, answer, options = f"{VIDEO}\n{row.text('question')}\n{ONE_WORD}", numeric(row, "ground_truth"), ()
        elif task in VSI_CHOICE + VSI_DIRECTION and options:
            prompt, answer = (
                "\n".join([VIDEO, row.text("question"), "Options:", *options, CHOOSE]),
                row.text("ground_truth"),
            )
        else:
            raise UserError(f"{row.where}: {task!r} is no question_type of VSI-Bench, or lacks its options")
        kept = row.values.get("pruned") is False if pruned is None else row.id() not in pruned
        if kept or split == "full":
            scene = f"{dataset}/{row.id('scene_name')}"
            video = Media((File.find(root, f"{scene}.mp4", f"{dataset}.zip"),), clip=True)
            texts, labels = tuple(option.partition(". ")[2] for option in options), (f"debiased {task}",) * kept
            yield row, Item(row.id(), task, scene, prompt, answer, video, texts, labels)


def score_vsibench(item: Item, reply: str) -> Scored:
    token = replies.first_token(reply)
    return by_letter(item, token.upper()) if item.options else by_number(item, replies.number(token))


def average_vsibench(mean: Mean) -> dict[str, np.ndarray]:
    def of_eight(prefix: str) -> np.ndarray:
        direction = average(mean(prefix + task) for task in VSI_DIRECTION)
        return average([direction, *(mean(prefix + task) for task in VSI_NUMERIC + VSI_CHOICE)])

    direction = average(map(mean, VSI_DIRECTION))
    return {"overall": of_eight(""), "debiased": of_eight("debiased "), "object_rel_direction": direction}


# --- CV-Bench ---


def read_cvbench(root: Path, split: str) -> Found:
    rows = list(read_rows(files(root, "test_?d.parquet", "test_?d.jsonl")))
    unique = len({row.id("idx") for row in rows}) == len(rows)
    for row in rows:
        name, source = row.id("idx") if unique else f"{row.text('type')}-{row.id('idx')}", row.text("source")
        prompt = f"{VIDEO}\n{row.text('question')}\nOptions:\n{lettered(row.texts('choices'))}{CHOOSE}"
        image = row.images or Media((File(root / row.text("filename", "no filename")),))
        scene, answer = f"{source}/{row.text('source_filename', name)}", row.text("answer").strip("()")
        yield row, Item(name, row.text("task"), scene, prompt, answer, image, row.texts("choices"), (source,))


def average_cvbench(mean: Mean) -> dict[str, np.ndarray]:
    flat, deep = average([mean("ADE20K"), mean("COCO")]), mean("Omni3D")
    return {"overall": average([flat, deep]), "2D": flat, "3D": deep}


# --- MindCube ---

MINDCUBE_PROMPT = (
    "[Task]\nYour task is to analyze the spatial arrangement of objects in the scene by examining the provided images, "
    "which show the scene from different viewpoints.\n[Answer Instruction]\nYou only need to provide *ONE* correct "
    "answer selecting from the options listed below. For example, if you think the correct answer is 'A. Above' from "
    "'A. Above B. Under C. Front D. Behind', your response should **only** be '<answer>A. Above</answer>'.\n\n"
    "[Question]\n{question}"
)


def read_mindcube(root: Path, split: str) -> Found:
    if split == "full":
        warn("the full MindCube file contains all 10,000 of its training items; --split tiny shares none with them")
    name = "data/raw/MindCube.jsonl" if split == "full" else "data/raw/MindCube_tinybench.jsonl"
    inside = "" if (root / "raw").is_dir() else "data/"  # --data may be the unpacked data/ itself
    table = File.find(root, inside + name.removeprefix("data/"), "data.zip")
    if table.stamp() is None:
        raise UserError(f"--data {root} holds no {name}, unpacked or in data.zip")
    for line, values in json_files.read_rows(table.source()):
        row = Row(f"{table}:{line}", values)
        name, question = row.id(), row.text("question")
        task = next((s for s in ("around", "rotation", "translation", "among") if s in name.lower()), "other")
        images = Media(tuple(File.find(root, inside + path, "data.zip") for path in row.texts("images")))
        scene = str(PurePosixPath(row.texts("images")[0].replace("\\", "/")).parent) if images.files else name
        prompt, labels = MINDCUBE_PROMPT.format(question=question), ("counted",) * (task != "translation")
        yield row, Item(name, task, scene, prompt, row.text("gt_answer"), images, inline_options(question), labels)


# --- BLINK ---

BLINK_TASKS = ("Multi-view_Reasoning", "Relative_Depth", "Spatial_Relation")
BLINK_PROMPT = (
    "Return exactly one uppercase option letter from the given choices ({letters}). Do not output any explanation, "
    "punctuation, or extra text.\n{prompt}"
)


def read_blink(root: Path, split: str) -> Found:
    for task in BLINK_TASKS:
        for row in read_rows(files(root, f"{task}/val-*.parquet")):
            name, options, answer = row.id("idx"), row.texts("choices"), row.text("answer").strip("()")
            prompt = BLINK_PROMPT.format(letters=", ".join(LETTERS[: len(options)]), prompt=row.text("prompt"))
            yield row, Item(name, task, name, prompt, answer, row.images or Media(), options)


# --- SPAR-Bench ---

SPAR_LEVELS = {
    "low": [f"{what}_prediction_{who}{mv}" for what in ("depth", "distance")
    for who in ("oc", "oo") for mv in ("", "_mv")],
    "middle": ["position_matching", "camera_motion_infer"],  # the public code leaves view_change_infer out of it
    "high": [
        "obj_spatial_relation_oo", "obj_spatial_relation_oc_mv", "obj_spatial_relation_oo_mv", "spatial_imagination_oc",
        "spatial_imagination_oo", "spatial_imagination_oc_mv", "spatial_imagination_oo_mv", "distance_infer_center_oo",
        "distance_infer_center_oo_mv",
    ],
}  # fmt: skip
SPAR_BOXES = (
    "The values represent the bounding box coordinates normalized to a 0-1000 scale, with the top-left corner as the "
    "origin of the image."
)
SPAR_ENDINGS = (
    dict.fromkeys(SPAR_LEVELS["low"], ONE_WORD)
    | dict.fromkeys(SPAR_LEVELS["middle"], f"{SPAR_BOXES}\n{CHOOSE}")
    | dict.fromkeys(SPAR_LEVELS["high"], f"\n{CHOOSE}")
    | {"view_change_infer": "\n"}
)


def read_sparbench(root: Path, split: str) -> Found:
    for row in read_rows(files(root, "data/test-*.parquet", "test-*.parquet")):
        name, task, question = row.id(), row.text("task"), row.text("question")
        if task not in SPAR_ENDINGS:
            raise UserError(f"{row.where}: {task!r} is no task of SPAR-Bench")
        answer = numeric(row, "answer") if task in SPAR_LEVELS["low"] else row.text("answer")
        options = inline_options(question) if SPAR_ENDINGS[task].endswith(CHOOSE) else ()
        yield row, Item(name, task, name, f"\n{question}\n{SPAR_ENDINGS[task]}", answer, row.images or Media(), options)


def score_sparbench(item: Item, reply: str) -> Scored:
    if item.options:  # the public code counts an empty reply as right
        return by_letter(item, reply[0].upper()) if reply else (1.0, False)
    if item.task != "view_change_infer":
        return by_number(item, replies.spar_number(reply, last=item.task.endswith("_mv")))
    predicted, true = replies.motion(reply), replies.motion(item.answer)
    if predicted is None or true is None:
        return 0.0, False
    return statistics.mean(
        map(replies.relative_accuracy, true, predicted)
    ), True  # roles swapped, as in the public code


def average_sparbench(mean: Mean) -> dict[str, np.ndarray]:
    return {name: average(map(mean, tasks)) for name, tasks in ({"overall": SPAR_ENDINGS} | SPAR_LEVELS).items()}


# --- Our own scenes, and a user's questions ---


def read_synspat(root: Path, split: str) -> Found:
    for q in read_questions(root, split):
        answers.score(q, "")  # refuses a question that cannot be scored
        clip = Media((File(q.clip.folder),), clip=True)
        yield Row(str(root), {}), Item(q.id, q.kind, q.clip.scene_id, q.text, q.answer, clip, answers.options(q))


def score_synspat(item: Item, reply: str) -> Scored:
    named = answers.first_named(item.options, reply)
    return float(named == answers.first_named(item.options, item.answer)), named is not None


def read_custom(path: Path, split: str) -> Found:
    if not path.is_file():
        raise UserError(f"--data {path} must be a .jsonl file with media, question, options and answer in each row")
    for number, row in enumerate(read_rows([path]), 1):
        name, answer, options = (
            row.id("id", str(number)),
            row.text("answer").strip(),
            row.texts("options"),
        )
        if all(option.startswith(f"{letter}. ") for letter, option in zip(LETTERS, options, strict=False)):
            options = tuple(option[3:] for option in options)
        prompt = f"{row.text('question')}\n" + (f"Options:\n{lettered(options)}{CHOOSE}" if options else ONE_WORD)
        if options:
            meant = {
                c
                for c, text in zip(LETTERS, options, strict=False)
                if answer.lower() in (c.lower(), f"({c.lower()})", text.lower(), f"{c}. {text}".lower())
            }
            if len(meant) != 1 or len(options) > len(LETTERS):
                raise UserError(
                    f"{row.where}: the answer {answer!r} must be the letter or the text of exactly one option"
                )
            answer = meant.pop()
        paths = [entry.replace("\\", "/") for entry in row.texts("media")]
        if not paths:
            raise UserError(f"{row.where}: 'media' is missing; to ask without it, use --blind")
        shown, scene = user_media([path.parent / entry for entry in paths]), row.id("scene", " ".join(paths))
        yield row, Item(name, row.text("task", "all"), scene, prompt, answer, shown, options)


@dataclass(frozen=True)
class Benchmark:
    read: Callable[[Path, str], Found]
    score: Callable[[Item, str], Scored]
    prompt: str  # as results.json states it
    averaging: str = "mean over items"
    average: Callable[[Mean], dict[str, np.ndarray]] = lambda mean: {"overall": mean(EVERYTHING)}
    lenient: Callable[[Item, str], Scored] = score_leniently
    splits: tuple[str, ...] = ("test",)  # the first is the default
    hub_id: str | None = None
    tables: tuple[str, ...] = ()  # what to download to score, and what more to run
    media: tuple[str, ...] = ()
    max_new_tokens: int = 16
    frames: int | None = 32
    max_pixels: int | None = None
    system: str | None = "You are a helpful assistant."  # for a public benchmark; None leaves it to the chat template
    one_line: bool = False  # whitespace in a reply is collapsed before it is scored
    version: int = 1  # raise it when a score can change: `compare` refuses to mix versions


BENCHMARKS = {
    "vsibench": Benchmark(
        read_vsibench, score_vsibench,
        f"{VIDEO}\n{{question}}\n then either Options:\n{{options}}\n{CHOOSE} or {ONE_WORD}",
        "mean of eight task means, the three direction levels counting as one", average_vsibench,
        splits=("full", "debiased"), hub_id="nyu-visionx/VSI-Bench",
        tables=("test*", "pruned_ids.txt"), media=("*.zip",),
    ),
    "cvbench": Benchmark(
        read_cvbench, lambda item, reply: by_letter(item, replies.first_capital(reply)),
        f"{VIDEO}\n{{question}}\nOptions:\n{{options}}\n{CHOOSE}", "mean of 2D (the mean of ADE20K and COCO) and 3D",
        average_cvbench, hub_id="nyu-visionx/CV-Bench", tables=("test_?d.parquet",),
    ),
    "mindcube": Benchmark(
        read_mindcube, lambda item, reply: by_letter(item, replies.mindcube_letter(reply)), MINDCUBE_PROMPT,
        "mean over items, translation left out", lambda mean: {"overall": mean("counted")}, splits=("tiny", "full"),
        hub_id="MLL-Lab/MindCube", tables=("data.zip",), max_new_tokens=4096, max_pixels=230_400, system=None,
        one_line=True,
    ),
    "blink": Benchmark(
        read_blink, lambda item, reply: by_letter(item, replies.leading_letter(reply)), BLINK_PROMPT,
        "mean of the three task means", lambda mean: {"overall": average(map(mean, BLINK_TASKS))}, splits=("val",),
        hub_id="BLINK-Benchmark/BLINK", tables=tuple(f"{task}/val-*" for task in BLINK_TASKS), max_new_tokens=1024,
    ),
    "sparbench": Benchmark(
        read_sparbench, score_sparbench, "\n{question}\n then its task's instruction", "mean of the 20 task means",
        average_sparbench, hub_id="jasonzhango/SPAR-Bench", tables=("data/test-*",), max_new_tokens=100,
    ),
    "synspat": Benchmark(
        read_synspat, score_synspat, "{question}", lenient=score_synspat, splits=("val", "train", "all"), frames=None
    ),
    "custom": Benchmark(
        read_custom, score_leniently, f"{{question}}\n then either Options:\n{{options}}\n{CHOOSE} or {ONE_WORD}"
    ),
}  # fmt: skip


def read(benchmark: Benchmark, root: Path, split: str) -> list[Item]:
    if not root.exists():
        raise UserError(f"--data {root} does not exist")
    items: dict[str, Item] = {}
    for row, item in benchmark.read(root, split):
        if item.id in items:
            raise UserError(f"{row.where}: the id {item.id!r} is used twice")
        items[item.id] = item
    if not items:
        raise UserError(f"--data {root} has no questions in the split {split!r}")
    return list(items.values())
