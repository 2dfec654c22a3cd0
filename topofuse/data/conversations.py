"""A training mix: annotation files in the conversation format and folders of rendered scenes, each with a share.

Reading a mix opens no media. A row is checked when it is used, and then a bad one is skipped by its id.
"""

import argparse
import json
import math
import os
import re
from collections.abc import Hashable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from topofuse import media
from topofuse.common import files, json_files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.data import spar_marks
from topofuse.data.scenes import Question, fingerprint_questions, read_questions
from topofuse.media.images import Stills, spaced
from topofuse.media.references import File

IMAGE = "<image>"  # marks the place of an image, or of the one video, in a user turn

Turn = tuple[str, str | None]  # what the user says and the answer; None asks the model for it


@dataclass(frozen=True)
class Part:
    """One SOURCE of --data."""

    path: Path
    root: Path  # media paths in the rows start here
    share: Fraction

    @classmethod
    def parse(cls, text: str) -> "Part":
        """A flag type: PATH[,root=FOLDER][,share=0.6]"""
        path, *rest = re.split(r",(root|share)=", text)
        options = dict(zip(rest[::2], rest[1::2], strict=True))
        share = options.get("share", "1")
        if not re.fullmatch(r"(\d*\.)?\d+", share) or not 0 < Fraction(share) <= 1:
            raise argparse.ArgumentTypeError(f"share must be above 0 and at most 1, as in share=0.6; got {text!r}")
        return cls(Path(path).expanduser(), Path(options.get("root", Path(path).parent)).expanduser(), Fraction(share))


VIDEO = "<video>"
USUAL_FRAMES, USUAL_FRAME_TOKENS = 8, 200  # only to sort the rows of a step by length
SPEAKERS = {"human": "human", "user": "human", "gpt": "gpt", "assistant": "gpt", "system": "system"}


@dataclass(frozen=True, slots=True)
class Row:
    id: str  # source:row number. The `id` in a published row may be missing or repeated.
    source: str
    root: Path
    content: str | Question  # JSON stays text until it is used: every loader worker holds all rows
    clip: Hashable  # equal for rows that show the same pixels
    length: int  # a guess at its tokens


def make_row(name: str, number: int, root: Path, record: Json) -> Row:
    images, video = record.get("images") or record.get("image"), record.get("video")
    frames = USUAL_FRAMES if video else len(images) if isinstance(images, list) else int(bool(images))
    clip = files.digest(name, images, video, record.get("spar_info")) if frames else f"{name}:{number}"
    length = frames * USUAL_FRAME_TOKENS + len(str(record.get("conversations"))) // 4
    return Row(f"{name}:{number}", name, root, json.dumps(record), clip, length)


def read(parts: list[Part], seed: int) -> list[Row]:
    """floor(rows x share) rows of each part, drawn without replacement."""
    rows: list[Row] = []
    names = [part.path.resolve().name for part in parts]
    for index, (part, name) in enumerate(zip(parts, names, strict=True)):
        name = name if names.count(name) == 1 else f"{name}#{index + 1}"
        if part.path.is_dir():
            prefix = f"{name}:" if len(parts) > 1 else ""  # alone, it logs the same ids as train_dirichlet.py
            found = [
                Row(prefix + q.id, name, part.path, q, q.clip, q.length) for q in read_questions(part.path, "train")
            ]
        elif not part.path.is_file():
            raise UserError(f"--data {part.path} does not exist; a source is written PATH[,root=FOLDER][,share=0.6]")
        elif not part.root.is_dir():
            raise UserError(f"--data {part.path}: the media root {part.root} is not a folder")
        else:
            found = [make_row(name, n, part.root, row) for n, row in json_files.read_table(part.path)]
        count = math.floor(len(found) * part.share)
        if not count:
            raise UserError(f"--data {part.path}: a share of {float(part.share)} of its {len(found)} rows is no row")
        rows += [found[i] for i in np.sort(np.random.default_rng([seed, index]).permutation(len(found))[:count])]
    return rows


def first_rows(rows: list[Row]) -> dict[str, list[Row]]:
    """Of each source. To look at the media of all rows would take minutes on a shared file system."""
    sources = dict.fromkeys(row.source for row in rows)
    return {source: [row for row in rows if row.source == source][:20] for source in sources}


def _media_sizes(row: Row) -> list[object]:
    record = json.loads(row.content) if isinstance(row.content, str) else {}
    try:
        return [File(path).stamp() for key in ("images", "image", "video") for path in _paths(row, record.get(key))]
    except UserError:  # the loop skips the row, and says why
        return []


def fingerprint(rows: list[Row]) -> str:
    """Every row's text, and enough of the media to tell one root from another."""
    questions = [row.content for row in rows if isinstance(row.content, Question)]
    texts = [row.content for row in rows if isinstance(row.content, str)]
    sizes = [_media_sizes(row) for first in first_rows(rows).values() for row in first]
    return files.digest(texts, sizes, fingerprint_questions(questions) if questions else None)


def frame_count(length: int, rate: float, args: argparse.Namespace) -> int:
    """Section C.1: a frame every few seconds, within bounds. Halves round to the even number."""
    return min(max(round(length / rate / args.frame_interval), args.min_frames), args.frames or 8)


def _turns(conversation: Any) -> list[Turn]:
    try:
        said = [(SPEAKERS[turn["from"].strip().lower()], turn["value"]) for turn in conversation]
    except (TypeError, KeyError, AttributeError) as error:
        raise UserError('\'conversations\' must be a list of {"from": "human" or "gpt", "value": text}') from error
    if said and said[0][0] != "human":
        said = said[1:]
    if not said or [speaker for speaker, _ in said] != ["human", "gpt"] * (len(said) // 2):
        raise UserError("'conversations' must alternate between human and gpt, and end with gpt")
    if not all(isinstance(value, str | int | float) and str(value).strip() for _, value in said):
        raise UserError("a turn's 'value' is empty or not text")
    return [(str(question), str(answer)) for (_, question), (_, answer) in zip(said[::2], said[1::2], strict=True)]


def _paths(row: Row, value: Any) -> list[Path]:
    names = [value] if value and not isinstance(value, list) else value or []
    if not all(isinstance(name, str) for name in names):
        raise UserError(f"media paths must be text, not {value!r}")
    paths = [row.root / name.replace("\\", "/") for name in names]
    if missing := [path for path in paths if not os.path.exists(path)]:
        raise MissingMedia(f"{str(missing[0])[:300]} does not exist")
    return paths


class Example:
    """A row with its frames chosen and its placeholders expanded, but nothing decoded yet."""

    def __init__(self, row: Row, args: argparse.Namespace) -> None:
        self.row = row
        self.marks: list[spar_marks.Mark] = []
        if isinstance(row.content, Question):
            question, self.task = row.content, row.content.kind
            self.frames = media.open_frames(question.clip.folder)
            self.indices = spaced(len(self.frames), args.frames)
            self.turns: list[Turn] = [(IMAGE * len(self.indices) + question.text, question.answer)]
            return

        record = json.loads(row.content)
        (first, answer), *later = _turns(record.get("conversations"))
        images, videos = _paths(row, record.get("images") or record.get("image")), _paths(row, record.get("video"))
        if len(videos) + bool(images) > 1:
            raise UserError("a row takes images or one video, not more")
        if videos:
            self.frames = media.open_frames(videos[0])
            self.indices = spaced(len(self.frames), frame_count(len(self.frames), self.frames.rate, args))
            tag, run = VIDEO if VIDEO in first else IMAGE, IMAGE * len(self.indices)
            first = first.replace(tag, run) if tag in first else run + first
        else:  # never subsampled or reordered: questions cite the images by number
            self.frames, self.indices = Stills(images), list(range(len(images)))
        self.turns = [(first.replace(IMAGE + "\n", IMAGE), answer), *later]
        if any(VIDEO in question for question, _ in self.turns):
            raise UserError(f"{VIDEO} belongs in the first turn of a row that has a 'video'")

        self.task = str(record.get("question_type") or ("video" if videos else "images" if images else "text"))
        if record.get("spar_info"):
            self.task, self.marks = spar_marks.parse(record["spar_info"], len(self.indices))

    def images(self) -> list[Image]:
        images = self.frames.read(self.indices)
        for mark in self.marks:
            spar_marks.paint(images[mark.image], mark)
        return images


class MissingMedia(UserError):
    pass


def check_sources(rows: list[Row], args: argparse.Namespace) -> None:
    """Refuse a source if none of its first rows can be used, which is what a wrong media root looks like."""
    for source, first in first_rows(rows).items():
        problems = []
        for row in first:
            try:
                Example(row, args)
                break
            except UserError as error:
                problems.append(f"{row.id}: {error}")
        else:
            raise UserError(f"{problems[0]}. None of the first rows of {source} can be used; check its root=")
