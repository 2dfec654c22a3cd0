"""One row of a conversation file as turns and media, in whichever tool's layout it was written.

A row that cannot be read whole is refused, or else `Dialogue.unread` says what is left out.
"""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.data import spar_marks
from topofuse.media.images import IMAGE_SUFFIXES

IMAGE = "<image>"  # marks the place of an image, or of the one video, in a user turn
VIDEO = "<video>"
ROLES = {
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
}
TURN_KEYS = ("conversations", "messages")
MEDIA_KEYS = ("images", "image", "video", "videos")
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
TURN_FIELDS = frozenset({"from", "role", "value", "content", "loss", "weight", *REASONING_KEYS})
IMAGE_TAG = re.compile(r"<img>([^<>\n]+\.\w{3,4})</img>")  # Qwen-VL's way to name an image inside the text
GROUNDING_TAGS = ("<ref-object>", "<bbox>")  # ms-swift fills these in from a row's 'objects'
PART_SOURCES = ("image", "image_url", "video", "video_url", "url", "path")  # where a part may name its file

# How a key that is not read gives itself away as media: by its value's suffix, or by its own name.
OTHER_SUFFIXES = "mp4|m4v|mov|avi|mkv|webm|mpg|mpeg|wmv|flv|3gp|mts|wav|mp3|flac|ogg|m4a"
MEDIA_FILE = re.compile(rf"(?i)\.({'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)}|{OTHER_SUFFIXES})([?#]\S*)?\s*$")
MEDIA_KEY = re.compile(
    r"(?i)(imgs?|frames|media|audios?)$|.*(image|img|video|frame|media)s?_?(path|file|dir|folder|url)"
)

Turn = tuple[str, str | None]  # what the user says and the answer; None asks the model for it


@dataclass
class Dialogue:
    turns: list[Turn] = field(default_factory=list)
    system: str | None = None  # None leaves the model's usual system turn
    images: list[str] = field(default_factory=list)  # as the row names them
    video: list[str] = field(default_factory=list)  # one file or folder, or a list of frames
    marks: Any = None  # SPAR's, for `spar_marks.parse`
    unread: list[str] = field(default_factory=list)


def _listed(value: Any) -> list[Any]:
    if not value:
        return []
    return value if isinstance(value, list) else [value]


def _first_given(record: Json, *keys: str) -> Any:
    """A table that was exported has every key in every row, with null where it does not apply."""
    return next((record[key] for key in keys if record.get(key) is not None), None)


# --- Media ---


def _file_name(entry: Any) -> str:
    name = _first_given(entry, "path", "url") if isinstance(entry, dict) else entry
    if not isinstance(name, str):
        raise UserError(f"media paths must be text, not {entry!r:.200}")
    return name


def _is_frame(entry: Any) -> bool:
    return isinstance(entry, str) and PurePosixPath(entry).suffix.lower() in IMAGE_SUFFIXES - {".gif"}


def _videos(value: Any) -> list[list[str]]:
    """Each video as a list of one file or folder, or of its frames."""
    entries = _listed(value)
    if entries and all(map(_is_frame, entries)):
        return [entries]
    return [[_file_name(name) for name in _listed(entry)] for entry in entries]


def _one_of(record: Json, preferred: str, other: str, unread: list[str]) -> Any:
    if record.get(preferred) and record.get(other) and _listed(record[preferred]) != _listed(record[other]):
        unread.append(f"{other!r} beside {preferred!r}")
    return record.get(preferred) or record.get(other)


def _names_a_file(value: Any) -> bool:
    if isinstance(value, str):
        return "." in value and MEDIA_FILE.search(value) is not None
    if isinstance(value, dict):
        return any(map(_names_a_file, value.values()))
    return isinstance(value, list) and any(map(_names_a_file, value))


def names_media(key: str, value: Any) -> bool:
    """Whether a key that is not read looks as if it should be."""
    if _names_a_file(value):
        return True
    return any(isinstance(entry, str) for entry in _listed(value)) and MEDIA_KEY.match(key) is not None


class _Media:
    """A row's media, put in the order in which its parts come."""

    def __init__(self, record: Json, unread: list[str]) -> None:
        self.listed: dict[str, list[Any]] = {
            "image": [_file_name(entry) for entry in _listed(_one_of(record, "images", "image", unread))],
            "video": _videos(_one_of(record, "video", "videos", unread)),
        }
        self.placed: dict[str, list[Any]] = {"image": [], "video": []}

    def place(self, kind: str, part: Json) -> None:
        """A part names its own file, or else takes one of those that the row lists."""
        source = _first_given(part, *PART_SOURCES)
        index = part.get("index")
        if not isinstance(index, int):
            index = len(self.placed[kind])
        if source:
            self.placed[kind] += _videos(source) if kind == "video" else [_file_name(source)]
        elif 0 <= index < len(self.listed[kind]):
            self.placed[kind].append(self.listed[kind][index])
        else:
            raise UserError(f"a part of type {kind} names no file, and the row's '{kind}s' has none for it")

    def of(self, kind: str) -> list[Any]:
        placed = self.placed[kind]
        left_out = [entry for entry in self.listed[kind] if entry not in placed]
        if placed and left_out:
            raise UserError(f"'{kind}s' lists {left_out[0]!r:.200}, which no part of the conversation shows")
        return placed or self.listed[kind]


# --- Turns ---


def _as_messages(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _messages(record: Json) -> tuple[list[Any], set[str]]:
    """The row's turns as a list of messages, and the keys that they came from."""
    for key in TURN_KEYS:  # LLaVA, ShareGPT; OpenAI, TRL, ms-swift
        if record.get(key):
            return _listed(record[key]), {key}
    if record.get("prompt") is not None:  # TRL
        messages = _as_messages(record["prompt"], "user") + _as_messages(record.get("completion"), "assistant")
        return messages, {"prompt", "completion"}

    # LLaMA-Factory's Alpaca layout, and ms-swift's query and response.
    asked = [str(record[key]) for key in ("instruction", "input", "query") if record.get(key)]
    if not asked:
        raise UserError("the row has no 'conversations' or 'messages'")
    messages = []
    for pair in [*_listed(record.get("history")), ["\n".join(asked), _first_given(record, "output", "response")]]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError("'history' must be a list of [question, answer]")
        messages += _as_messages(pair[0], "user") + _as_messages(pair[1], "assistant")
    return messages, {"instruction", "input", "query", "history", "output", "response"}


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
    if role == "assistant" and (
        message.get("loss") is False or 0 in (message.get("weight"), message.get("loss_scale"))
    ):
        raise UserError("an answer is marked as outside the loss, and here every answer is in it")
    return role


def _part_text(part: Any, role: str, media: _Media, unread: list[str]) -> str:
    """A part's text, or the placeholder of its media."""
    if isinstance(part, str):
        return part
    kind = PART_KINDS.get(str(part.get("type"))) if isinstance(part, dict) else None
    if kind is None:
        raise UserError(f"a part must have the type text, image or video, unlike {part!r:.80}")
    for key, value in part.items():
        if value is not None and key not in ("type", "text", "index", *PART_SOURCES):
            unread.append(f"{key!r} in a part")
    if kind == "text":
        if not isinstance(part.get("text"), str | int | float):
            raise UserError("a part of type text has no 'text'")
        return str(part["text"])
    if role != "user":
        raise UserError(f"only the user's turns can show media, and a turn of the {role} does")
    media.place(kind, part)
    return IMAGE if kind == "image" else VIDEO


def _text(message: Json, role: str, media: _Media, unread: list[str]) -> str:
    content = _first_given(message, "value", "content")
    if isinstance(content, list):
        content = "".join(_part_text(part, role, media, unread) for part in content)
    if role == "system" and content is None:
        return ""
    if not isinstance(content, str | int | float) or not (str(content).strip() or role == "system"):
        raise UserError("a turn's 'value' or 'content' is empty or not text")
    text = str(content)
    if role == "user":
        for name in IMAGE_TAG.findall(text):
            media.place("image", {"image": name})
        text = IMAGE_TAG.sub(IMAGE, text)
    if reasoning := _first_given(message, *REASONING_KEYS):
        return f"<think>\n{reasoning}\n</think>\n\n{text}"
    return text


def _check_turn_keys(message: Json, unread: list[str]) -> None:
    for key, value in message.items():
        if key in TURN_FIELDS or not value:
            continue
        if key in MEDIA_KEYS or names_media(key, value):
            raise UserError(f"a turn names media in {key!r}; list it in the row's 'images' or 'video', or as a part")
        unread.append(f"{key!r} in a turn")


def _read_turns(dialogue: Dialogue, messages: list[Any], media: _Media) -> None:
    roles = [_role(message) for message in messages]
    texts = [_text(message, role, media, dialogue.unread) for message, role in zip(messages, roles, strict=True)]
    for message in messages:
        _check_turn_keys(message, dialogue.unread)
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


def _check_other_keys(dialogue: Dialogue, record: Json, read: set[str]) -> None:
    for key, value in record.items():
        if key in read or not value:
            continue
        if key in ("audio", "audios"):
            raise UserError(f"the row has {key!r}, which the model cannot take")
        if key in (*TURN_KEYS, "tools", "rejected_response", "system_prompt"):
            dialogue.unread.append(repr(key))
        elif names_media(key, value) and (dialogue.images or dialogue.video):
            dialogue.unread.append(f"{key!r}, which names a media file,")
        elif names_media(key, value):
            raise UserError(f"{key!r} names a media file, but media is read from 'images' or 'video'; rename the key")


def _check_answer_is_meant(dialogue: Dialogue, record: Json) -> None:
    """Files for other kinds of training have the same turns, and say elsewhere that they are not to be copied."""
    for key in ("label", "kto_tag"):
        if record.get(key) is False:
            raise UserError(f"{key!r} is false, which marks the answer as one to avoid")
    if record.get("objects") and any(tag in str(dialogue.turns) for tag in GROUNDING_TAGS):
        raise UserError("<ref-object> and <bbox> are not filled in from 'objects'; write their text into the turns")


def parse(record: Json) -> Dialogue:
    dialogue = Dialogue(marks=spar_marks.info_of(record))
    media = _Media(record, dialogue.unread)
    messages, turn_keys = _messages(record)
    _read_turns(dialogue, messages, media)
    system_key = "system" if record.get("system") else "system_prompt"
    _read_system_key(dialogue, record.get(system_key))
    _check_answer_is_meant(dialogue, record)

    dialogue.images = media.of("image")
    videos = media.of("video")
    if len(videos) > 1 or (videos and dialogue.images):
        raise UserError("a row takes images or one video, not more")
    dialogue.video = videos[0] if videos else []
    _check_other_keys(dialogue, record, read={*turn_keys, *MEDIA_KEYS, system_key, "spar_info"})

    if not any(IMAGE in question for question, _ in dialogue.turns):
        question, answer = dialogue.turns[0]
        dialogue.turns[0] = (IMAGE * len(dialogue.images) + question, answer)
    return dialogue
