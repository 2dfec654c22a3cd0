"""A training mix: files of conversations and folders of scenes, of each of which a fraction is drawn.

Reading a mix opens no media. A row is checked when it is used, and then a bad one is skipped by its id.
"""

import hashlib
import json
import math
import os
from collections.abc import Hashable
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from topofuse.common import files, json_files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.data import spar_marks
from topofuse.data.scenes import Question, fingerprint_questions, read_questions
from topofuse.media import open_frames
from topofuse.media.images import Frames, Stills, spaced
from topofuse.media.references import File

IMAGE = "<image>"  # marks the place of an image, or of the one video, in a user turn
VIDEO = "<video>"
SPEAKERS = {"human": "human", "user": "human", "gpt": "gpt", "assistant": "gpt", "system": "system"}
MEDIA_KEYS = ("images", "image", "video")
VIDEO_FRAMES = 8  # the most that a video gives, unless another number is asked for
USUAL_FRAME_TOKENS = 200  # only to sort the rows of a step by length

_as_json = json.JSONEncoder(check_circular=False).encode  # json.dumps, only faster

Turn = tuple[str, str | None]  # what the user says and the answer; None asks the model for it


class MissingMedia(UserError):
    pass


@dataclass(frozen=True)
class Part:
    """One file or folder of a mix."""

    path: Path
    root: Path  # media paths in its rows start here
    share: Fraction  # of its rows, to be drawn


@dataclass(frozen=True)
class FrameSampling:
    """Section C.1: a frame for every few seconds of a video, within bounds."""

    frames: int | None  # the most; None is VIDEO_FRAMES of a video, and all the frames of a scene
    min_frames: int
    frame_interval: float  # seconds


@dataclass(slots=True)
class Row:
    id: str  # source:row number. The `id` in a published row may be missing or repeated.
    source: str  # the name of its part
    root: Path
    content: str | Question  # JSON stays text until it is used, because every loader worker holds all rows
    clip: Hashable  # equal for rows that show the same pixels

    @property
    def length(self) -> int:
        """A guess at its tokens."""
        if isinstance(self.content, Question):
            return self.content.length
        record = json.loads(self.content)
        images = record.get("images") or record.get("image")
        if record.get("video"):
            frames = VIDEO_FRAMES
        elif isinstance(images, list):
            frames = len(images)
        else:
            frames = 1 if images else 0
        return frames * USUAL_FRAME_TOKENS + len(str(record.get("conversations"))) // 4


# --- Reading a mix ---


def make_row(source: str, number: int, root: Path, record: Json) -> Row:
    """It runs for each of some hundred thousand rows before the first step, so it does the least that it can."""
    name = f"{source}:{number}"
    images = record.get("images") or record.get("image")
    video = record.get("video")
    clip: Hashable = name
    if images or video:
        shown = repr((source, images, video, record.get("spar_info")))
        clip = hashlib.blake2b(shown.encode(), digest_size=16).digest()
    return Row(name, source, root, _as_json(record), clip)


def _read_part(part: Part, source: str, alone: bool) -> list[Row]:
    if part.path.is_dir():
        prefix = "" if alone else f"{source}:"  # alone, it logs the same ids as the other trainer
        questions = [question for question in read_questions(part.path, "train") if question.text]
        if not questions:
            raise UserError(f"--data {part.path} has clips but no questions in train.jsonl, and so no answer to learn")
        return [Row(prefix + q.id, source, part.path, q, q.clip) for q in questions]
    if not part.path.is_file():
        raise UserError(f"--data {part.path} does not exist; a source is written PATH[,root=FOLDER][,share=0.6]")
    if not part.root.is_dir():
        raise UserError(f"--data {part.path}: the media root {part.root} is not a folder")
    return [make_row(source, number, part.root, record) for number, record in json_files.table_rows(part.path)]


def read(parts: list[Part], seed: int) -> list[Row]:
    """floor(rows x share) rows of each part, drawn without replacement."""
    rows: list[Row] = []
    names = [part.path.resolve().name for part in parts]
    for index, (part, name) in enumerate(zip(parts, names, strict=True)):
        source = name if names.count(name) == 1 else f"{name}#{index + 1}"
        found = _read_part(part, source, alone=len(parts) == 1)
        count = math.floor(len(found) * part.share)
        if not count:
            raise UserError(f"--data {part.path}: a share of {float(part.share)} of its {len(found)} rows is no row")
        drawn = np.random.default_rng([seed, index]).permutation(len(found))[:count]
        rows += [found[number] for number in np.sort(drawn).tolist()]
    return rows


def first_rows(rows: list[Row]) -> dict[str, list[Row]]:
    """The first rows of each source. To look at the media of all would take minutes on a shared file system."""
    found: dict[str, list[Row]] = {}
    for source, of_source in groupby(rows, attrgetter("source")):
        found.setdefault(source, list(islice(of_source, 20)))
    return found


def _paths(row: Row, value: Any) -> list[Path]:
    """The files that one key of a row names: none, one, or a list."""
    if not value:
        return []
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise UserError(f"media paths must be text, not {value!r}")
    paths = [row.root / name.replace("\\", "/") for name in names]
    for path in paths:
        if not os.path.exists(path):
            raise MissingMedia(f"{str(path)[:300]} does not exist")
    return paths


def scene_names(row: Row) -> list[str]:
    """What in a row may tell which scene it shows: the scene's id, or the paths of its media as they are written."""
    if isinstance(row.content, Question):
        return [row.content.clip.scene_id, row.content.clip.place]
    record = json.loads(row.content)
    names = []
    for key in MEDIA_KEYS:
        value = record.get(key)
        names += value if isinstance(value, list) else [value]
    return [name for name in names if isinstance(name, str)]


def _media_sizes(row: Row) -> list[object]:
    record = json.loads(row.content) if isinstance(row.content, str) else {}
    try:
        return [File(path).stamp() for key in MEDIA_KEYS for path in _paths(row, record.get(key))]
    except UserError:  # the loop skips the row, and says why
        return []


def fingerprint(rows: list[Row]) -> str:
    """Every row's text, and enough of the media to tell one root from another."""
    questions = [row.content for row in rows if isinstance(row.content, Question)]
    texts = [row.content for row in rows if isinstance(row.content, str)]
    sizes = [_media_sizes(row) for first in first_rows(rows).values() for row in first]
    return files.digest(texts, sizes, fingerprint_questions(questions) if questions else None)


# --- One row ---


def frame_count(length: int, rate: float, sampling: FrameSampling) -> int:
    """How many frames to take from a video of this many. Halves round to the even number."""
    wanted = round(length / rate / sampling.frame_interval)
    return min(max(wanted, sampling.min_frames), sampling.frames or VIDEO_FRAMES)


def _turns(conversation: Any) -> list[Turn]:
    try:
        speakers = [SPEAKERS[turn["from"].strip().lower()] for turn in conversation]
        values = [turn["value"] for turn in conversation]
    except (TypeError, KeyError, AttributeError) as error:
        raise UserError('\'conversations\' must be a list of {"from": "human" or "gpt", "value": text}') from error
    if speakers and speakers[0] != "human":
        del speakers[0], values[0]
    if not speakers or speakers != ["human", "gpt"] * (len(speakers) // 2):
        raise UserError("'conversations' must alternate between human and gpt, and end with gpt")
    if not all(isinstance(value, str | int | float) and str(value).strip() for value in values):
        raise UserError("a turn's 'value' is empty or not text")
    return [(str(question), str(answer)) for question, answer in zip(values[::2], values[1::2], strict=True)]


def _place_frames(text: str, count: int) -> str:
    """A video's frames take the place of <video>, else of <image>, and else go in front of the text."""
    for placeholder in (VIDEO, IMAGE):
        if placeholder in text:
            return text.replace(placeholder, IMAGE * count)
    return IMAGE * count + text


class Example:
    """A row with its frames chosen and its placeholders expanded, but nothing decoded yet."""

    frames: Frames
    indices: list[int]  # of the chosen frames
    turns: list[Turn]
    task: str

    def __init__(self, row: Row, sampling: FrameSampling) -> None:
        self.row = row
        self.marks: list[spar_marks.Mark] = []
        if isinstance(row.content, Question):
            self._from_scene(row.content, sampling)
        else:
            self._from_conversation(json.loads(row.content), sampling)

    def _from_scene(self, question: Question, sampling: FrameSampling) -> None:
        self.frames = open_frames(question.clip.folder)
        self.indices = spaced(len(self.frames), sampling.frames)
        self.turns = [(IMAGE * len(self.indices) + question.text, question.answer)]
        self.task = question.kind

    def _from_conversation(self, record: Json, sampling: FrameSampling) -> None:
        (question, answer), *later = _turns(record.get("conversations"))
        images = _paths(self.row, record.get("images") or record.get("image"))
        videos = _paths(self.row, record.get("video"))
        if len(videos) > 1 or (videos and images):
            raise UserError("a row takes images or one video, not more")

        if videos:
            self.frames = open_frames(videos[0])
            self.indices = spaced(len(self.frames), frame_count(len(self.frames), self.frames.rate, sampling))
            question = _place_frames(question, len(self.indices))
            self.task = "video"
        else:  # images are never subsampled or reordered, because questions cite them by number
            self.frames = Stills(images)
            self.indices = list(range(len(images)))
            self.task = "images" if images else "text"

        self.turns = [(question.replace(IMAGE + "\n", IMAGE), answer), *later]
        if any(VIDEO in text for text, _ in self.turns):
            raise UserError(f"{VIDEO} belongs in the first turn of a row that has a 'video'")
        self.task = str(record.get("question_type") or self.task)
        if record.get("spar_info"):
            self.task, self.marks = spar_marks.parse(record["spar_info"], len(self.indices))

    def images(self) -> list[Image]:
        images = self.frames.read(self.indices)
        for mark in self.marks:
            spar_marks.paint(images[mark.image], mark)
        return images


def check_sources(rows: list[Row], sampling: FrameSampling) -> None:
    """Refuse a source if none of its first rows can be used, which is what a wrong media root looks like."""
    for source, first in first_rows(rows).items():
        problems = []
        for row in first:
            try:
                Example(row, sampling)
                break
            except UserError as error:
                problems.append(f"{row.id}: {error}")
        else:
            raise UserError(f"{problems[0]}. None of the first rows of {source} can be used; check its root=")
