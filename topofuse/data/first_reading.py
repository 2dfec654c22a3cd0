"""How releases before 0.3 read a row of conversations. A run that one of them began goes on with it.

They knew one layout, dropped a system turn, and passed over every other key.
"""

from typing import Any

from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.data.dialogues import VIDEO, Dialogue, Turn

SPEAKERS = {"human": "human", "user": "human", "gpt": "gpt", "assistant": "gpt", "system": "system"}
RELEASES = ("0.1.", "0.2.")


def names(value: Any) -> list[str]:
    """The files that one key of a row names: none, one, or a list."""
    if not value:
        return []
    listed = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in listed):
        raise UserError(f"media paths must be text, not {value!r}")
    return listed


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


def parse(record: Json) -> Dialogue:
    turns = _turns(record.get("conversations"))
    images = names(record.get("images") or record.get("image"))
    video = names(record.get("video"))
    if len(video) > 1 or (video and images):
        raise UserError("a row takes images or one video, not more")
    if any(VIDEO in question for question, _ in turns[1:]):
        raise UserError(f"{VIDEO} belongs in the first turn of a row that has a 'video'")
    return Dialogue(turns, images=images, video=video, marks=record.get("spar_info"))
