"""A training mix: files of conversations and folders of scenes, of each of which a fraction is drawn.

Reading a mix opens no media. A row is checked when it is used, and then a bad one is skipped by its id.
"""

import base64
import binascii
import hashlib
import json
import math
import os
import re
import sys
import zlib
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path

import numpy as np
from PIL.Image import Image
from tqdm import tqdm

from topofuse.common import files, json_files, ranks
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.data import dialogues, spar_marks
from topofuse.data.dialogues import IMAGE, VIDEO, Dialogue, Turn
from topofuse.data.scenes import Question, check_apart, fingerprint_questions, is_structure, read_file, read_questions
from topofuse.data.vsibench_rooms import room_in
from topofuse.media import open_frames
from topofuse.media.images import Blob, Frames, Stills, choose, frame_files, read_timed, spaced
from topofuse.media.references import File, local_path

VIDEO_FRAMES = 8  # the most that a video gives, unless another number is asked for
MARKED_FRAMES = 64  # of a folder, the most whose content counts in a row's mark
MARKED_BYTES = 2**16  # from each end of a file
PLACEHOLDER = re.compile(f"{IMAGE}|{VIDEO}")
USUAL_FRAME_TOKENS = 200  # only to sort the rows of a step by length

# The keys of the paper's mix. A row that has no others, and whose turns are text, holds nothing that would be left out.
PLAIN_KEYS = frozenset({"conversations", "images", "image", "video", "spar_info"})
LABEL_KEYS = frozenset({"id", "data_source", "scene_name", "question_type"})

SPAR_TYPE = re.compile(r"""["']type["']: *["']([^"']+)""")

# Data sets label things so too, but in a question these words mean the viewer, any thing or a measure.
NOT_NAMES = {
    *("camera", "video", "scene", "object", "objects", "misc", "unknown"),
    *(
        "point",
        "distance",
        "dimension",
        "length",
        "width",
        "height",
        "number",
        "order",
        "left",
        "right",
        "front",
        "back",
    ),
}

_as_json = json.JSONEncoder(check_circular=False).encode  # json.dumps, only faster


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
    min_frames: int = 4
    frame_interval: float = 2.0  # seconds


@dataclass(slots=True)
class TrainingRow:
    id: str  # source:row number. The `id` in a published row may be missing or repeated.
    source: str  # the name of its part
    root: Path
    content: str | Question  # JSON stays text until it is used, because every loader worker holds all rows
    clip: Hashable  # equal for rows that show the same pixels
    images: int = 0  # how many it lists
    has_video: bool = False
    task: str | None = None  # a row that cannot be read has none
    vsibench_room: str | None = None  # if its media names one

    @property
    def has_media(self) -> bool:
        return bool(self.images) or self.has_video or isinstance(self.content, Question)

    @property
    def question(self) -> Question:
        """Of a row from a folder of scenes."""
        assert isinstance(self.content, Question)
        return self.content

    def dialogue(self) -> Dialogue:
        assert isinstance(self.content, str)
        return dialogues.parse(json.loads(self.content))

    @property
    def length(self) -> int:
        """A guess at its tokens."""
        if isinstance(self.content, Question):
            return self.content.length
        text: object = ""
        with suppress(UserError):  # the loop skips the row, and says why
            text = self.dialogue().turns
        frames = VIDEO_FRAMES if self.has_video else self.images
        return frames * USUAL_FRAME_TOKENS + len(str(text)) // 4


# --- Reading a mix ---


def _is_plain(record: Json) -> bool:
    """Whether the row is one exchange like those of the paper's mix, whose media can be seen without parsing it."""
    for key in record.keys() - PLAIN_KEYS:
        if key not in LABEL_KEYS or "." in str(record[key]):
            return False
    if "image" in record and "images" in record:
        return False
    match record.get("conversations"):
        case [{"from": "human", "value": str(text)} as question, {"value": str()} as answer]:
            return len(question) == len(answer) == 2 and "<img>" not in text
    return False


def is_llava_row(record: Json) -> bool:
    """Whether it holds nothing but LLaVA's turns and media, which every release has read alike."""
    try:
        dialogue = dialogues.parse(record)
    except UserError:
        return _is_plain(record)
    said = [str(turn.get("value")) for turn in record.get("conversations") or [] if isinstance(turn, dict)]
    same_turns = [text for turn in dialogue.turns for text in turn] == said and "think>" not in "".join(said)
    other_media = "videos" in record or len(dialogue.video) > 1 or bool(dialogue.marks) != bool(record.get("spar_info"))
    return same_turns and dialogue.system is None and not other_media


def make_row(source: str, number: int, root: Path, record: Json, unread: dict[str, str] | None = None) -> TrainingRow:
    """It runs for each of some hundred thousand rows before the first step, so it does the least that it can.

    What the row holds and training will leave out is noted in `unread`, with the first row that holds it.
    """
    name = f"{source}:{number}"
    images = record.get("images") or record.get("image")
    video = record.get("video")
    marks = record.get("spar_info")
    if not _is_plain(record):
        try:
            dialogue = dialogues.parse(record)
        except UserError:  # the loop skips the row, and says why
            return TrainingRow(name, source, root, _as_json(record), name)
        images = dialogue.images
        video = dialogue.video
        marks = dialogue.marks
        for what in dialogue.unread:
            if unread is not None:
                unread.setdefault(what, name)

    # One name and a list of one are the same media.
    images = [images] if images and not isinstance(images, list) else images or []
    video = [video] if video and not isinstance(video, list) else video or []
    clip: Hashable = name
    if images or video:
        shown = repr((source, images, video, marks))
        clip = hashlib.blake2b(shown.encode(), digest_size=16).digest()

    marked = SPAR_TYPE.search(str(marks)) if marks else None
    task = (
        marked[1] if marked else record.get("question_type") or ("video" if video else "images" if images else "text")
    )
    paths = [path for path in (*images, *video) if isinstance(path, str) and not path.startswith("data:")]
    room = room_in(" ".join(paths))
    return TrainingRow(
        name, source, root, _as_json(record), clip, len(images), bool(video), sys.intern(str(task)), room
    )


def scene_row(name: str, source: str, folder: Path, question: Question) -> TrainingRow:
    clip = question.clip
    room = room_in(f"{clip.scene_id} {clip.place}")
    return TrainingRow(name, source, folder, question, clip, task=question.kind or "none", vsibench_room=room)


def read_apart(folder: Path, split: str) -> list[Question]:
    """The questions of one split. A place that is in the other too is refused, whether or not that one is used."""
    questions = read_questions(folder, split)
    other = "val" if split == "train" else "train"
    others: dict[str, Question] = {}
    if (folder / f"{other}.jsonl").is_file():
        read_file(folder / f"{other}.jsonl", other, others, need_frames=False)
    check_apart(folder, [*questions, *others.values()])
    return questions


def _read_scenes(folder: Path, source: str, prefix: str, split: str) -> list[TrainingRow]:
    questions = [question for question in read_apart(folder, split) if question.text]
    if not questions:
        raise UserError(f"{folder} has clips but no questions in {split}.jsonl, and so no answer to learn")
    return [scene_row(prefix + question.id, source, folder, question) for question in questions]


def _read_file(part: Part, source: str, flag: str) -> list[TrainingRow]:
    if not part.path.is_file():
        raise UserError(f"{flag} {part.path} does not exist; a source is written PATH[,root=FOLDER][,share=0.6]")
    if not part.root.is_dir():
        raise UserError(f"{flag} {part.path}: the media root {part.root} is not a folder")
    unread: dict[str, str] = {}
    rows = [make_row(source, number, part.root, record, unread) for number, record in json_files.table_rows(part.path)]
    if ranks.RANK == 0:
        for what, name in unread.items():
            warn(f"{what} is not read, in {name} and any later rows that have it")
    return rows


def read(parts: list[Part], seed: int, held_out: bool = False) -> list[TrainingRow]:
    """floor(rows x share) rows of each part, drawn without replacement. `held_out` takes a folder's val.jsonl."""
    flag = "--eval-data" if held_out else "--data"
    rows: list[TrainingRow] = []
    names = [part.path.resolve().name for part in parts]
    for index, (part, name) in enumerate(zip(parts, names, strict=True)):
        source = name if names.count(name) == 1 else f"{name}#{index + 1}"
        if part.path.is_dir():
            prefix = "" if len(parts) == 1 else f"{source}:"  # alone, it logs the same ids as the other trainer
            found = _read_scenes(part.path, source, prefix, "val" if held_out else "train")
        else:
            found = _read_file(part, source, flag)
        count = math.floor(len(found) * part.share)
        if not count:
            raise UserError(f"{flag} {part.path}: a share of {float(part.share)} of its {len(found)} rows is no row")
        drawn = np.random.default_rng([seed, index]).permutation(len(found))[:count]
        rows += [found[number] for number in np.sort(drawn).tolist()]
    return rows


def first_rows(rows: list[TrainingRow]) -> dict[str, list[TrainingRow]]:
    """The first rows of each source. To look at the media of all would take minutes on a shared file system."""
    found: dict[str, list[TrainingRow]] = {}
    for source, of_source in groupby(rows, attrgetter("source")):
        found.setdefault(source, list(islice(of_source, 20)))
    return found


def _source(row: TrainingRow, name: str) -> Path | Blob:
    """The file that a row names, or the image that it holds as a data: URL."""
    if name.startswith("data:") and ";base64," in name:
        try:
            return Blob(base64.b64decode(name.partition(";base64,")[2]), f"in {row.id}")
        except (binascii.Error, ValueError) as error:
            raise UserError(f"a data: URL is not valid base64: {error}") from error
    path = local_path(row.root, name)
    if not os.path.exists(path):
        raise MissingMedia(f"{str(path)[:300]} does not exist")
    return path


def _media_names(row: TrainingRow) -> list[str]:
    if isinstance(row.content, Question):
        return []
    dialogue = row.dialogue()
    return dialogue.images + dialogue.video


def scene_names(row: TrainingRow) -> list[str]:
    """What in a row may tell which scene it shows: the scene's id, or the paths of its media as they are written."""
    if isinstance(row.content, Question):
        return [row.content.clip.scene_id, row.content.clip.place]
    try:
        return _media_names(row)
    except UserError:  # the row will not train
        return []


def _media_sizes(row: TrainingRow) -> list[object]:
    try:
        sources = [_source(row, name) for name in _media_names(row)]
        return [File(source).stamp() for source in sources if isinstance(source, Path)]
    except UserError:  # the loop skips the row, and says why
        return []


def media_mark(row: TrainingRow) -> str:
    """A short digest of a row's media, by which a change is noticed on resuming. Of a large file it reads the ends."""
    if isinstance(row.content, Question):
        sources: list[Path | Blob] = [row.content.clip.folder]
    else:
        sources = [_source(row, name) for name in _media_names(row)]

    checksum = 0
    for source in sources:
        if not isinstance(source, Path):  # it is part of the row's text
            continue
        paths = frame_files(source) if source.is_dir() else [source]
        checksum = zlib.crc32(str(len(paths)).encode(), checksum)
        for path in (paths[index] for index in spaced(len(paths), MARKED_FRAMES)):
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                head = file.read(MARKED_BYTES)
                file.seek(max(size - MARKED_BYTES, len(head)))
                checksum = zlib.crc32(str(size).encode() + head + file.read(), checksum)
    return f"{checksum:08x}"


def repeated(held_out: list[TrainingRow], training: list[TrainingRow]) -> set[str]:
    """The ids of the held-out conversations that training has too: the same turns about the same media."""

    def turns(row: TrainingRow) -> Hashable:
        with suppress(UserError):  # it cannot be read, and so neither trains nor is measured
            if isinstance(row.content, str):
                said = [text for turn in row.dialogue().turns for text in turn]
                return tuple(" ".join(PLACEHOLDER.sub(" ", text or "").split()) for text in said)
        return None

    def media(row: TrainingRow) -> Hashable:
        with suppress(UserError, OSError):
            return media_mark(row), str(row.dialogue().marks)
        return id(row)

    ids: dict[Hashable, dict[Hashable, list[str]]] = {}  # by turns, and then by media
    for row in held_out:
        if said := turns(row):
            ids.setdefault(said, {}).setdefault(media(row), []).append(row.id)

    found: set[str] = set()
    for row in tqdm(training if ids else [], "comparing with --eval-data", delay=5, leave=False):
        if by_media := ids.get(turns(row)):  # only then is its media read
            found.update(by_media.get(media(row), []))
    return found


def fingerprint(rows: list[TrainingRow]) -> str:
    """Every row's text, and enough of the media to tell one root from another."""
    questions = [row.content for row in rows if isinstance(row.content, Question)]
    texts = [row.content for row in rows if isinstance(row.content, str)]
    sizes = [_media_sizes(row) for first in first_rows(rows).values() for row in first]
    return files.digest(texts, sizes, fingerprint_questions(questions) if questions else None)


# --- One row ---


def names_in(text: str, names: Sequence[str]) -> list[tuple[int, list[int]]]:
    """In the text's order, the last character of each name, and the objects that have that name.

    Only whole words count, and the longest name that fits.
    """
    spelled = [name.casefold() for name in names]
    longest_first = sorted(
        {name for name in spelled if name.strip() and name not in NOT_NAMES and not is_structure(name)},
        key=len,
        reverse=True,
    )
    if not longest_first:
        return []
    pattern = rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)"
    found = []
    for match in re.finditer(pattern, text, re.IGNORECASE):
        found.append((match.end() - 1, [index for index, name in enumerate(spelled) if name == match[0].casefold()]))
    return found


def mentions(text: str, names: Sequence[str]) -> list[tuple[int, int]]:
    """`names_in`, for the names that stand for one object."""
    return [(end, objects[0]) for end, objects in names_in(text, names) if len(objects) == 1]


def frame_count(length: int, rate: float, sampling: FrameSampling) -> int:
    """How many frames to take from a video of this many. Halves round to the even number."""
    wanted = round(length / rate / sampling.frame_interval)
    return min(max(wanted, sampling.min_frames), sampling.frames or VIDEO_FRAMES)


def _place_frames(questions: list[str], count: int) -> list[str]:
    """A video's frames take the place of <video>, else of the first turn's <image>, and else go in front."""
    first, *later = questions
    if any(VIDEO in question for question in questions):
        return [question.replace(VIDEO, IMAGE * count) for question in questions]
    if IMAGE in first:
        return [first.replace(IMAGE, IMAGE * count), *later]
    return [IMAGE * count + first, *later]


class Example:
    """A row with its frames chosen and its placeholders expanded, but nothing decoded yet."""

    frames: Frames
    indices: list[int]  # of the chosen frames
    turns: list[Turn]
    system: str | None = None
    task: str

    def __init__(self, row: TrainingRow, sampling: FrameSampling, as_video: bool = False) -> None:
        """With `as_video`, the frames of a scene share one placeholder."""
        self.row = row
        self.marks: list[spar_marks.Mark] = []
        if isinstance(row.content, Question):
            self._from_scene(row.content, sampling, as_video)
        else:
            self._from_dialogue(row.dialogue(), json.loads(row.content).get("question_type"), sampling)

    def _from_scene(self, question: Question, sampling: FrameSampling, as_video: bool) -> None:
        self.frames = open_frames(question.clip.folder)
        self.indices = spaced(len(self.frames), sampling.frames)
        self.turns = [(IMAGE * (1 if as_video else len(self.indices)) + question.text, question.answer or None)]
        self.task = question.kind or "no question"

    def _from_dialogue(self, dialogue: Dialogue, task: object, sampling: FrameSampling) -> None:
        questions = [question for question, _ in dialogue.turns]
        sources = [_source(self.row, name) for name in dialogue.images + dialogue.video]
        if dialogue.video:
            self.frames = open_frames(sources[0]) if len(sources) == 1 else Stills(sources)
            self.indices = choose(self.frames, frame_count(len(self.frames), self.frames.rate, sampling))
            questions = _place_frames(questions, len(self.indices))
            self.task = "video"
        else:  # images are never subsampled or reordered, because questions cite them by number
            self.frames = Stills(sources)
            self.indices = list(range(len(sources)))
            self.task = "images" if sources else "text"
        if any(VIDEO in question for question in questions):
            raise UserError(f"{VIDEO} belongs in a row that has a 'video'")

        questions[0] = questions[0].replace(IMAGE + "\n", IMAGE)
        self.turns = [(question, answer) for question, (_, answer) in zip(questions, dialogue.turns, strict=True)]
        self.system = dialogue.system
        self.task = str(task or self.task)
        if dialogue.marks:
            self.task, self.marks = spar_marks.parse(dialogue.marks, len(self.indices))

    def images(self) -> list[Image]:
        images = read_timed(self.frames, self.indices)
        for mark in self.marks:
            spar_marks.paint(images[mark.image], mark)
        return images


def media_paths(rows: list[TrainingRow]) -> list[Path]:
    """The frame folder or the files of each of the first rows of each source."""
    paths = []
    for first in first_rows(rows).values():
        for row in first:
            if isinstance(row.content, Question):
                paths.append(row.content.clip.folder)
            else:
                paths += [row.root / name for name in scene_names(row)]
    return paths


def check_sources(rows: list[TrainingRow], sampling: FrameSampling) -> None:
    """Refuse a source if none of its first rows can be used, which is what a wrong media root looks like."""
    for source, first in first_rows(rows).items():
        problems = []
        for row in first:
            try:
                Example(row, sampling)
                break
            except UserError as error:
                problems.append(error)
        else:
            advice = "; check its root=" if isinstance(problems[0], MissingMedia) else ""
            raise UserError(f"{first[0].id}: {problems[0]}. None of the first rows of {source} can be used{advice}")
