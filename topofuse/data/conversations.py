"""A training mix: files of conversations and folders of scenes, of each of which a fraction is drawn.

Reading a mix opens no media. A row is checked when it is used, and then a bad one is skipped by its id.
"""

import hashlib
import json
import math
import os
import re
import sys
import zlib
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path

import numpy as np
from PIL.Image import Image
from tqdm import tqdm

from topofuse.common import fields, files, limits, table_files
from topofuse.common.errors import UserError
from topofuse.common.fields import Columns
from topofuse.common.json_files import Json
from topofuse.data import dialogues, own_rows, spar_marks
from topofuse.data.dialogues import IMAGE, PLACEHOLDER, Dialogue, Turn
from topofuse.data.scenes import Question, check_apart, fingerprint_questions, is_structure, read_file, read_questions
from topofuse.data.vsibench_rooms import room_in
from topofuse.media import open_frames
from topofuse.media.images import Blob, Frames, Stills, choose, frame_files, read_timed, spaced
from topofuse.media.references import File, local_path, open_clip

VIDEO_FRAMES = 8  # the most that a video gives, unless another number is asked for
MARKED_FRAMES = 64  # of a folder, the most whose content counts in a row's mark
MARKED_BYTES = 2**16  # from each end of a file
LONGEST_PATH = 1024  # a longer name is an image itself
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
    videos: int = 0
    task: str | None = None  # a row that cannot be read has none
    vsibench_room: str | None = None  # if its media names one
    table: Path | None = field(default=None, compare=False)  # its file, which may hold its images

    @property
    def has_media(self) -> bool:
        return bool(self.images or self.videos) or isinstance(self.content, Question)

    @property
    def question(self) -> Question:
        """Of a row from a folder of scenes."""
        assert isinstance(self.content, Question)
        return self.content

    def dialogue(self) -> Dialogue:
        assert isinstance(self.content, str)
        return dialogues.parse(json.loads(self.content))

    @property
    def usual_frames(self) -> int:
        """A guess at a conversation's frames, without opening its video."""
        return self.images + VIDEO_FRAMES * self.videos

    @property
    def length(self) -> int:
        """A guess at its tokens."""
        if isinstance(self.content, Question):
            return self.content.length
        text: object = ""
        with suppress(UserError):  # the loop skips the row, and says why
            text = self.dialogue().turns
        return self.usual_frames * USUAL_FRAME_TOKENS + len(str(text)) // 4


# --- Reading a mix ---


def _is_plain(record: Json) -> bool:
    """Whether the row is one exchange like those of the paper's mix, whose media can be seen without parsing it."""
    for key in record.keys() - PLAIN_KEYS:
        if key not in LABEL_KEYS or "." in str(record[key]):
            return False
    if ("image" in record) + ("images" in record) + ("video" in record) > 1:
        return False
    match record.get("conversations"):
        case [{"from": "human", "value": str(text)} as question, {"value": str()} as answer]:
            return len(question) == len(answer) == 2 and "<img>" not in text
    return False


def _without_marks(text: str) -> str:
    return PLACEHOLDER.sub("", text)


def is_llava_row(record: Json) -> bool:
    """Whether it holds nothing but LLaVA's turns and media, which every release has read alike."""
    try:
        dialogue = dialogues.parse(record)
    except UserError:
        return _is_plain(record)
    said = [str(turn.get("value")) for turn in record.get("conversations") or [] if isinstance(turn, dict)]
    now = [text or "" for turn in dialogue.turns for text in turn]
    same_turns = [_without_marks(text) for text in now] == list(map(_without_marks, said))
    other_media = "videos" in record or any(len(video.names) > 1 for video in dialogue.videos)
    other_marks = bool(dialogue.marks) != bool(record.get("spar_info"))
    unmarked = bool(dialogue.images) and not any(IMAGE in text for text in said)
    is_other = other_media or other_marks or unmarked or dialogue.beyond_format_1 or "think>" in "".join(said)
    return same_turns and dialogue.system is None and not is_other


@cache
def _prefix(root: Path) -> str:
    return f"\0{root.resolve().as_posix()}/"


def _located(root: Path, names: list[object]) -> str:
    """The names as paths, so that sources with different roots agree on a file. One `Path` each would be too slow."""
    listed = "\0".join(["", *map(str, names)]).replace("\\", "/").replace("\0./", "\0")

    # \0 stands ahead of each name. Ahead of an absolute one it is \1 for a moment, so that the root is not put there.
    listed = listed.replace("\0/", "\1/")
    listed = listed.replace("\0", _prefix(root))
    return listed.replace("\1", "\0")


def make_row(
    source: str, number: int, root: Path, record: Json, unread: dict[str, str] | None = None, table: Path | None = None
) -> TrainingRow:
    """It runs for each of some hundred thousand rows before the first step, so it does the least that it can.

    What the row holds and training will leave out is noted in `unread`, with the first row that holds it.
    """
    name = f"{source}:{number}"
    images = record.get("images") or record.get("image")
    video = record.get("video")
    videos = 1 if video else 0
    marks = record.get("spar_info")
    arrangement: list[object] = []  # what else decides the frames
    if not _is_plain(record):
        try:
            dialogue = dialogues.parse(record)
        except UserError:  # the loop skips the row, and says why
            return TrainingRow(name, source, root, _as_json(record), name, table=table)
        images = dialogue.images
        video = [name for each in dialogue.videos for name in each.names]
        videos = len(dialogue.videos)
        arrangement = [each.span for each in dialogue.videos if each.span]
        marks = dialogue.marks
        if len(dialogue.videos) + bool(images) > 1:  # the marks decide the order of their frames
            arrangement = [dialogue.videos, PLACEHOLDER.findall(str(dialogue.turns))]
        for what in dialogue.unread:
            if unread is not None:
                unread.setdefault(what, name)

    # One name and a list of one are the same media.
    images = [images] if images and not isinstance(images, list) else images or []
    video = [video] if video and not isinstance(video, list) else video or []
    marked = SPAR_TYPE.search(str(marks)) if marks else None
    clip: Hashable = name
    if images or video:
        is_unpainted = spar_marks.is_empty(marks) or (marked and marked[1] in spar_marks.UNMARKED)
        shown = repr((_located(root, images), _located(root, video), None if is_unpainted else marks, *arrangement))
        clip = hashlib.blake2b(shown.encode(), digest_size=16).digest()

    task = (
        marked[1] if marked else record.get("question_type") or ("video" if video else "images" if images else "text")
    )
    paths = [path for path in (*images, *video) if isinstance(path, str) and len(path) < LONGEST_PATH]
    room = room_in(" ".join(paths))
    return TrainingRow(
        name, source, root, _as_json(record), clip, len(images), videos, sys.intern(str(task)), room, table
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


def _read_file(part: Part, source: str, flag: str, columns: Columns, keys: set[str]) -> list[TrainingRow]:
    if not part.path.is_file():
        raise UserError(f"{flag} {part.path} does not exist; a source is written PATH[,root=FOLDER][,share=0.6]")
    if not part.root.is_dir():
        raise UserError(f"{flag} {part.path}: the media root {part.root} is not a folder")
    unread: dict[str, str] = {}
    records = own_rows.with_numbered_answers(table_files.read_own(part.path, part.root, columns, keys))
    rows = [make_row(source, record.number, part.root, record.values, unread, part.path) for record in records]
    fields.warn_of_unread(unread)
    return rows


def read(parts: list[Part], seed: int, held_out: bool = False, columns: Columns | None = None) -> list[TrainingRow]:
    """floor(rows x share) rows of each part, drawn without replacement. `held_out` takes a folder's val.jsonl."""
    flag = "--eval-data" if held_out else "--data"
    rows: list[TrainingRow] = []
    keys: set[str] = set()
    names = [part.path.resolve().name for part in parts]
    for index, (part, name) in enumerate(zip(parts, names, strict=True)):
        source = name if names.count(name) == 1 else f"{name}#{index + 1}"
        if part.path.is_dir():
            prefix = "" if len(parts) == 1 else f"{source}:"  # alone, it logs the same ids as the other trainer
            found = _read_scenes(part.path, source, prefix, "val" if held_out else "train")
        else:
            found = _read_file(part, source, flag, columns or {}, keys)
        count = math.floor(len(found) * part.share)
        if not count:
            raise UserError(f"{flag} {part.path}: a share of {float(part.share)} of its {len(found)} rows is no row")
        drawn = np.random.default_rng([seed, index]).permutation(len(found))[:count]
        rows += [found[number] for number in np.sort(drawn).tolist()]
    if columns and not held_out:
        fields.check_columns(columns, keys)
    return rows


def first_rows(rows: list[TrainingRow]) -> dict[str, list[TrainingRow]]:
    """The first rows of each source. To look at the media of all would take minutes on a shared file system."""
    found: dict[str, list[TrainingRow]] = {}
    for source, of_source in groupby(rows, attrgetter("source")):
        found.setdefault(source, list(islice(of_source, 20)))
    return found


def _path(row: TrainingRow, name: str) -> Path:
    path = local_path(row.root, name)
    if not os.path.exists(path):
        raise MissingMedia(f"{str(path)[:300]} does not exist")
    return path


def _source(row: TrainingRow, name: str) -> Path | Blob:
    """The file that a row names, or the image that its table holds."""
    if table_files.is_embedded(name):
        return Blob(table_files.embedded_bytes(name, row.table), f"in {row.id}")
    return _path(row, name)


def _media_names(row: TrainingRow) -> list[str]:
    if isinstance(row.content, Question):
        return []
    return row.dialogue().media_names


def _files(row: TrainingRow) -> list[Path]:
    """Without the images inside its table, for which the row's own text stands."""
    return [_path(row, name) for name in _media_names(row) if not table_files.is_embedded(name)]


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
        return [File(path).stamp() for path in _files(row)]
    except UserError:  # the loop skips the row, and says why
        return []


def media_mark(row: TrainingRow) -> str:
    """A short digest of a row's media, by which a change is noticed on resuming. Of a large file it reads the ends."""
    sources = [row.content.clip.folder] if isinstance(row.content, Question) else _files(row)
    checksum = 0
    for source in sources:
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
            dialogue = row.dialogue()
            inside = [table_files.embedded_digest(name) for name in dialogue.images if table_files.is_embedded(name)]
            return media_mark(row), str((dialogue.marks, inside, [video.span for video in dialogue.videos]))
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


class Example:
    """A row with its frames chosen and its placeholders expanded, but nothing decoded yet."""

    shots: list[tuple[Frames, list[int]]]  # each video or run of images, in the order shown, and its chosen frames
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
        frames = open_frames(question.clip.folder)
        indices = spaced(len(frames), sampling.frames)
        self.shots = [(frames, indices)]
        self.turns = [(IMAGE * (1 if as_video else len(indices)) + question.text, question.answer or None)]
        self.task = question.kind or "no question"

    def _from_dialogue(self, dialogue: Dialogue, task: object, sampling: FrameSampling) -> None:
        questions = [question for question, _ in dialogue.turns]
        images = iter(dialogue.images)
        videos = iter(dialogue.videos)
        self.shots = []
        counts = []  # of the frames that take each mark's place
        for mark, run in groupby(PLACEHOLDER.findall("".join(questions))):
            length = len(list(run))
            if mark == IMAGE:  # images are never subsampled or reordered, because questions cite them by number
                stills = Stills([_source(self.row, name) for name in islice(images, length)])
                self.shots.append((stills, list(range(length))))
                counts += [1] * length
                continue
            for video in islice(videos, length):
                frames = open_clip([_source(self.row, name) for name in video.names], video.span)
                indices = choose(frames, frame_count(len(frames), frames.rate, sampling))
                self.shots.append((frames, indices))
                counts.append(len(indices))
        limits.check_sample("the row", sum(counts))

        remaining = iter(counts)
        questions = [PLACEHOLDER.sub(lambda _: IMAGE * next(remaining), question) for question in questions]
        questions[0] = questions[0].replace(IMAGE + "\n", IMAGE)
        self.turns = [(question, answer) for question, (_, answer) in zip(questions, dialogue.turns, strict=True)]
        self.system = dialogue.system
        self.task = str(task or ("video" if dialogue.videos else "images" if counts else "text"))
        if dialogue.marks:
            self.task, self.marks = spar_marks.parse(dialogue.marks, sum(counts))

    def images(self) -> list[Image]:
        images: list[Image] = []
        for frames, indices in self.shots:
            images += read_timed(frames, indices)
            limits.check_sample("the row", len(images), sum(image.width * image.height for image in images))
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
                paths += [row.root / name for name in scene_names(row) if not table_files.is_embedded(name)]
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
