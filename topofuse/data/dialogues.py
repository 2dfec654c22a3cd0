"""One row of a conversation file as turns and media, in whichever tool's layout it was written.

A row that cannot be read whole is refused, or else `Dialogue.unread` says what is left out.
"""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from topofuse.common import fields
from topofuse.common.errors import UserError
from topofuse.common.fields import Fields, is_empty
from topofuse.common.json_files import Json
from topofuse.common.table_files import is_embedded
from topofuse.data import own_rows, spar_marks
from topofuse.data.own_rows import Misleading, file_name, listed
from topofuse.media.images import IMAGE_SUFFIXES
from topofuse.media.references import Span

IMAGE = "<image>"  # marks the place of an image, or of a video, in a user turn
VIDEO = "<video>"
PLACEHOLDER = re.compile(f"{IMAGE}|{VIDEO}")
ROLES = {
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
}
PAIRS = (("human", "assistant"), ("user", "assistant"), ("question", "answer"))  # ms-swift, The Cauldron, and others
PART_KINDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "video": "video",
    "video_url": "video",
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TURN_FIELDS = frozenset({"from", "role", "value", "content", *REASONING_KEYS})
LOSS_KEYS = ("loss", "weight", "loss_weight", "loss_scale", "loss_mask")  # at 1 or true, they change nothing
UNWANTED_KEYS = ("label", "kto_tag", *LOSS_KEYS)  # of a row, whose answer is one to avoid if they are 0 or false
IMAGE_TAG = re.compile(r"<img>([^<>\n]+\.\w{3,4})</img>")  # Qwen-VL's way to name an image inside the text
GROUNDING_TAGS = ("<ref-object>", "<bbox>")  # ms-swift fills these in from a row's 'objects'
PART_SOURCES = ("image", "image_url", "video", "video_url", "url", "path", "value")  # where a part names its file

# What a run of format 1 took from a row, and the marks for which it skipped one.
FORMAT_1_KEYS = frozenset({"conversations", "messages", "images", "image", "video", "videos"})
FORMAT_1_MARKS = ("weight=0", "loss_scale=0", "loss=False", "label=False", "kto_tag=False")

Turn = tuple[str, str | None]  # what the user says and the answer; None asks the model for it


class Video(NamedTuple):
    names: tuple[str, ...]  # one file or folder, or its frames
    span: Span | None = None


@dataclass
class Dialogue:
    turns: list[Turn] = field(default_factory=list)
    system: str | None = None  # None leaves the model's usual system turn
    images: list[str] = field(default_factory=list)  # as the row names them
    videos: list[Video] = field(default_factory=list)
    marks: Any = None  # SPAR's, for `spar_marks.parse`
    unread: list[str] = field(default_factory=list)
    beyond_format_1: bool = False  # whether a run of that format skipped the row, or left out some of it

    @property
    def media_names(self) -> list[str]:
        return self.images + [name for video in self.videos for name in video.names]


def _first_given(record: Json, *keys: str) -> Any:
    """A table that was exported has every key in every row, with null where it does not apply."""
    return next((record[key] for key in keys if record.get(key) is not None), None)


# --- Media ---


def _is_frame(entry: Any) -> bool:
    return isinstance(entry, str) and PurePosixPath(entry).suffix.lower() in IMAGE_SUFFIXES - {".gif"}


def _videos(value: Any, keys: Fields) -> list[Video]:
    """`keys` are those of the row or the part, which may name a stretch."""
    entries = listed(value)
    if entries and all(map(_is_frame, entries)):
        entries = [entries]
    span = own_rows.span(keys) if entries else None
    if span and len(entries) > 1:
        raise UserError("the row has one start and end for several videos; give each its own, in a part")
    return [Video(tuple(map(file_name, listed(entry))), span) for entry in entries]


class _Media:
    """A row's media, put in the order in which its parts come."""

    def __init__(self, row: Fields) -> None:
        images = own_rows.images(row)
        videos = row.take("video")
        if not images and not videos:
            either = list(map(file_name, listed(row.take("media"))))
            if all(_is_frame(name) or is_embedded(name) for name in either):
                images = either
            else:
                videos = either
        self.row = row
        self.listed: dict[str, list[Any]] = {"image": images, "video": _videos(videos, row)}
        self.placed: dict[str, list[Any]] = {"image": [], "video": []}

    def place(self, kind: str, part: Fields) -> None:
        """A part names its own file, or else takes one of those that the row lists."""
        source = _first_given(part.record, *PART_SOURCES)
        index = part.record.get("index")
        if not isinstance(index, int):
            index = len(self.placed[kind])
        if source:
            found: list[Any] = _videos(source, part) if kind == "video" else [file_name(source)]
        elif 0 <= index < len(self.listed[kind]):
            found = [self.listed[kind][index]]
        else:
            raise UserError(f"a part of type {kind} names no file, and the row's '{kind}s' has none for it")
        if kind == "video" and (span := own_rows.span(part) or own_rows.span(self.row)):
            found = [video._replace(span=span) for video in found]
        self.placed[kind] += found

    def of(self, kind: str) -> list[Any]:
        placed = self.placed[kind]
        shown = [entry.names if kind == "video" else entry for entry in placed]
        for entry in self.listed[kind] if placed else []:
            name = entry.names if kind == "video" else entry
            if name not in shown:
                raise UserError(f"'{kind}s' lists {name!r:.200}, which no part of the conversation shows")
        return placed or self.listed[kind]


# --- Turns ---


def _as_messages(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _unpaired(entry: Any, dialogue: Dialogue) -> list[Any]:
    """A question and its answer in one entry as two messages. Any other entry is one already."""
    if not isinstance(entry, dict) or _first_given(entry, "from", "role") is not None:
        return [entry]
    for question, answer in PAIRS:
        if question in entry and answer in entry:
            dialogue.beyond_format_1 = True
            others = {key: value for key, value in entry.items() if key not in (question, answer)}
            return [
                {"role": "user", "content": entry[question]},
                others | {"role": "assistant", "content": entry[answer]},
            ]
    return [entry]


def _question_messages(row: Fields) -> list[Any]:
    """A row as `--benchmark custom` takes it. Of several right answers, the first is learnt."""
    asked = own_rows.asked(row)
    if not asked.answers:
        raise UserError("the row has no 'answer' to learn; --columns answer=COLUMN names it")
    answer = asked.texts[0]
    if asked.options.texts:
        answer = asked.letter(counted_from=None)  # `own_rows.with_numbered_answers` has seen the whole file
    return _as_messages(asked.prompt, "user") + _as_messages(answer, "assistant")


def _messages(row: Fields, dialogue: Dialogue) -> list[Any]:
    """The row's turns as a list of messages."""
    record = row.record
    if turns := row.take("messages"):  # LLaVA, ShareGPT; OpenAI, TRL, ms-swift; The Cauldron
        return [message for entry in listed(turns) for message in _unpaired(entry, dialogue)]

    # TRL, or a table of questions. Some of those have a 'prompt' too, with nothing that completes it.
    if record.get("prompt") is not None and ("completion" in record or not row.given("question")):
        row.taken |= {"prompt", "completion"}
        return _as_messages(record["prompt"], "user") + _as_messages(record.get("completion"), "assistant")
    asked = [str(record[key]) for key in ("instruction", "input", "query") if record.get(key)]
    answer = _first_given(record, "output", "response")
    if row.given("question") and (not asked or answer is None):
        dialogue.beyond_format_1 = True
        return _question_messages(row)

    # LLaMA-Factory's Alpaca layout, and ms-swift's query and response.
    if not asked:
        found = ", ".join(record)
        raise UserError(f"the row has no 'conversations', 'messages' or 'question', only {found:.300}; see --columns")
    row.taken |= {"instruction", "input", "query", "history", "output", "response"}
    messages = []
    for pair in [*listed(fields.unpacked(record.get("history"))), ["\n".join(asked), answer]]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError("'history' must be a list of [question, answer]")
        messages += _as_messages(pair[0], "user") + _as_messages(pair[1], "assistant")
    return messages


def _role(message: Any) -> str:
    if not isinstance(message, dict):
        raise UserError('a turn must be like {"from": "human", "value": text} or {"role": "user", "content": text}')
    name = _first_given(message, "from", "role")
    role = ROLES.get(str(name).strip().lower())
    if role is None:
        raise UserError(
            f"a turn is from {name!r}; the roles that are read are system, user or human, and assistant or gpt"
        )
    if message.get("tool_calls"):
        raise UserError("a turn has 'tool_calls', which cannot be trained on")
    return role


def _check_not_zero(key: str, value: Any, meaning: str) -> None:
    """Tools have many names for the key that takes an answer out of the loss, and all set it to 0 or false."""
    for entry in listed(value):
        if str(entry).lower() in ("0", "0.0", "false"):
            mark = f"{key}={entry}".removesuffix(".0")
            kind = UserError if mark in FORMAT_1_MARKS else Misleading
            raise kind(f"{key!r} is {entry}, which marks the answer as {meaning}")


def _note_other_keys(dialogue: Dialogue, others: Json, role: str, within: str) -> None:
    """`others` are the keys of a turn or a part that have not been read."""
    for key, value in others.items():
        if is_empty(value) or key in fields.HARMLESS or fields.field_of(key) == "id":
            continue
        if role == "assistant":
            _check_not_zero(key, value, "outside the loss, and here every answer is in it")
        if within == "turn" and (fields.field_of(key) in fields.MEDIA or own_rows.names_media(key, value)):
            raise UserError(f"a turn names media in {key!r}; list it in the row's 'images' or 'video', or as a part")
        if key not in LOSS_KEYS or value not in (0, 1):
            dialogue.unread.append(f"{key!r} in a {within}")


def _part_text(part: Any, role: str, media: _Media, dialogue: Dialogue) -> str:
    """A part's text, or the placeholder of its media."""
    if isinstance(part, str):
        return part
    kind = PART_KINDS.get(str(part.get("type"))) if isinstance(part, dict) else None
    if kind is None:
        raise UserError(f"a part must have the type text, image or video, unlike {part!r:.80}")
    dialogue.beyond_format_1 |= part.get("value") is not None
    keys = Fields(part)
    keys.taken |= {"type", "text", *PART_SOURCES}
    if kind == "text":
        text = _first_given(part, "text", "value")
        if not isinstance(text, str | int | float):
            raise UserError("a part of type text has no 'text'")
    elif role == "user":
        media.place(kind, keys)
        text = IMAGE if kind == "image" else VIDEO
    else:
        raise UserError(f"only the user's turns can show media, and a turn of the {role} does")
    _note_other_keys(dialogue, keys.unread(), role, "part")
    return str(text)


def _text(message: Json, role: str, media: _Media, dialogue: Dialogue) -> str:
    _note_other_keys(dialogue, {key: message[key] for key in message if key not in TURN_FIELDS}, role, "turn")
    content = _first_given(message, "value", "content")
    if isinstance(content, list):
        content = "".join(_part_text(part, role, media, dialogue) for part in content)
    if role == "system" and content is None:
        return ""
    if not isinstance(content, str | int | float) or not (str(content).strip() or role == "system"):
        raise UserError("a turn's 'value' or 'content' is empty or not text")
    if role == "assistant":
        own_rows.check_answer(content)
    elif content != content:
        raise Misleading("a turn's text is NaN, which marks a missing value")
    text = str(content)
    if role == "user":
        for name in IMAGE_TAG.findall(text):
            media.place("image", Fields({"image": name}))
        text = IMAGE_TAG.sub(IMAGE, text)
    if reasoning := _first_given(message, *REASONING_KEYS):
        return f"<think>\n{reasoning}\n</think>\n\n{text}"
    return text


def _read_turns(dialogue: Dialogue, messages: list[Any], media: _Media) -> None:
    roles: list[str] = []
    texts: list[str] = []
    for message in messages:
        role = _role(message)
        text = _text(message, role, media, dialogue)
        if role == "user" and roles[-1:] == ["user"]:  # some tools send the media in a turn of its own
            texts[-1] += f"\n{text}"
            dialogue.beyond_format_1 = True
        else:
            roles.append(role)
            texts.append(text)
    if roles[:1] == ["system"]:
        del roles[0]
        dialogue.system = texts.pop(0)
    if roles[:1] == ["assistant"]:  # SpatialStack's loader drops it too
        del roles[0], texts[0]
        dialogue.unread.append("an opening turn of the assistant")
    if not roles or roles != ["user", "assistant"] * (len(roles) // 2):
        raise UserError(
            "after any system turn, the turns must alternate between user and assistant, and end in an answer"
        )
    dialogue.turns = list(zip(texts[::2], texts[1::2], strict=True))


def _read_system_key(dialogue: Dialogue, system: Any) -> None:
    """LLaMA-Factory and ms-swift keep the system turn beside the others. An empty one is none."""
    if system and not isinstance(system, str):
        raise UserError("'system' must be text")
    if system and dialogue.system and system != dialogue.system:
        dialogue.unread.append("'system' beside a system turn")
    text = dialogue.system or system or ""
    dialogue.system = text if text.strip() else None


# --- A row ---


def _check_other_keys(dialogue: Dialogue, row: Fields) -> None:
    record = row.record
    for key in ("audio", "audios"):
        if record.get(key):
            raise UserError(f"the row has {key!r}, which the model cannot take")
    for key in record.keys() & UNWANTED_KEYS:  # files for other kinds of training have the same turns
        _check_not_zero(key, record[key], "one to avoid")
    if record.get("objects") and any(tag in str(dialogue.turns) for tag in GROUNDING_TAGS):
        raise UserError("<ref-object> and <bbox> are not filled in from 'objects'; write their text into the turns")

    for label in fields.LABELS:
        row.take_all(label)
    if dialogue.marks:
        row.taken |= {"spar_info", *spar_marks.MARK_KEYS}
    questions = "\n".join(question for question, _ in dialogue.turns)
    _, answer = dialogue.turns[-1]
    dialogue.unread += own_rows.left_over(row, dialogue.media_names, questions, str(answer).strip())


def _place_marks(dialogue: Dialogue) -> None:
    """Leave one mark for each video. Media that has no mark goes in front."""
    questions = [question for question, _ in dialogue.turns]
    videos = len(dialogue.videos)
    if not any(IMAGE in question for question in questions):
        questions[0] = IMAGE * len(dialogue.images) + questions[0]
    if videos and not any(VIDEO in question for question in questions):
        if IMAGE in questions[0] and not dialogue.images:  # it stands for the video
            questions[0] = questions[0].replace(IMAGE, VIDEO)
        else:
            questions[0] = VIDEO * videos + questions[0]
    if videos == questions[0].count(VIDEO) == 1 and any(VIDEO in question for question in questions[1:]):
        questions[1:] = [re.sub(f"{VIDEO}\n?", "", question) for question in questions[1:]]  # it is shown once
        dialogue.beyond_format_1 = True

    text = "".join(questions)
    if VIDEO in text and not videos:
        raise UserError(f"{VIDEO} belongs in a row that has a 'video'")
    for mark, count, things in ((VIDEO, videos, "videos"), (IMAGE, len(dialogue.images), "images")):
        if text.count(mark) != count:
            raise UserError(f"the text has {text.count(mark)} {mark} placeholders for {count} {things}")
    dialogue.turns = [(question, answer) for question, (_, answer) in zip(questions, dialogue.turns, strict=True)]


def parse(record: Json) -> Dialogue:
    row = Fields(record)
    dialogue = Dialogue(marks=spar_marks.info_of(record))
    media = _Media(row)
    _read_turns(dialogue, _messages(row, dialogue), media)
    dialogue.images = media.of("image")
    dialogue.videos = media.of("video")

    is_mixed = len(dialogue.videos) + bool(dialogue.images) > 1
    has_new_keys = any(fields.field_of(key) for key in row.taken - FORMAT_1_KEYS)
    dialogue.beyond_format_1 |= is_mixed or has_new_keys or any(video.span for video in dialogue.videos)

    _read_system_key(dialogue, row.take("system"))
    _check_other_keys(dialogue, row)
    _place_marks(dialogue)
    return dialogue
