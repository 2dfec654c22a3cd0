"""The names that the fields of a user's row go by, and which of a row's keys have not been read.

Every key is read, or known to be harmless, or named in a warning. `--columns` gives any column to any field.
"""

import ast
import json
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

from topofuse.common import ranks
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json

# Each field's names, as patterns. Where a row has several of them, the earlier one counts.
NAMES = {
    "id": ("id", "question_id", "qid", "uid", "index", "idx"),
    "task": ("task", "question_type", "category", "type"),
    "scene": ("scene",),
    "group": ("group", "scene_id", "scene_name"),
    "context": ("situation", "hint", "context"),
    "question": ("question",),
    "options": ("options", "choices", "candidates"),
    "option": (r"((option|choice)_?)?\(?[a-z]\)?", r"(option_?|choice_?|a)1?\d"),  # one in each column
    "answer": ("answer", "answers", "gt_answer", "ground_truth"),
    "answer_from_0": ("answer_from_0",),  # the number of the right option
    "answer_from_1": ("answer_from_1",),
    "media": ("media",),
    "images": ("images", "image", "image_path"),
    "further_image": (r"(image|img)_?\d{1,3}",),
    "video": ("video", "videos", "video_path"),
    "start": ("start", "start_time", "video_start"),
    "end": ("end", "end_time", "video_end"),
    "clip": ("clip",),
    "messages": ("conversations", "messages", "conversation", "texts"),
    "system": ("system", "system_prompt"),
}
SERIES = {"option": "options", "further_image": "images"}  # columns that together make another field
MEDIA = ("media", "images", "further_image", "video")
LISTS = (*MEDIA, "options", "clip", "messages")  # a cell may hold these as the text of a list
LABELS = ("id", "task", "scene", "group")  # they sort rows, and change nothing that a model is shown
HARMLESS = frozenset(
    {"note", "notes", "comment", "source", "data_source", "dataset", "license", "split", "width", "height"}
)
IGNORE = "ignore"  # in --columns, for columns that are to be left out
QUOTED = r"'[^']*'|\"[^\"]*\""

Columns = dict[str, list[str]]  # --columns: the user's own columns for each field


@lru_cache(maxsize=4096)
def spelled(key: str) -> str:
    """'Question ID' as question_id."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


@lru_cache(maxsize=4096)
def _lookup(key: str) -> tuple[str, int] | None:
    """A key's field, and its place among that field's names."""
    for field, names in NAMES.items():
        for place, name in enumerate(names):
            if re.fullmatch(name, spelled(key)):
                return field, place
    return None


def field_of(key: str) -> str | None:
    found = _lookup(key)
    return found[0] if found else None


@lru_cache(maxsize=256)
def _by_field(keys: tuple[str, ...]) -> dict[str, list[str]]:
    by_field: dict[str, list[str]] = {}
    for (field, _), key in sorted((found, key) for key in keys if (found := _lookup(key))):
        by_field.setdefault(field, []).append(key)
    return by_field


def is_empty(value: Any) -> bool:
    """An exported table has every key in every row, with null or NaN where it does not apply."""
    return value in (None, "", [], {}) or value != value


def unpacked(cell: Any) -> Any:
    """The list or dict that a cell holds, as JSON or as pandas writes it. Any other cell stays as it is."""
    if not isinstance(cell, str) or cell[:1] + cell[-1:] not in ("[]", "{}"):
        return cell
    if re.fullmatch(rf"\[({QUOTED})(\s+({QUOTED}))+\]", cell):  # NumPy prints an array without commas
        cell = f"[{','.join(re.findall(QUOTED, cell))}]"
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue  # it is text that only looks so
    return cell


class Fields:
    """A row's values by field. It remembers which keys were taken, so that the others can be named."""

    def __init__(self, record: Json) -> None:
        self.record = record
        self.keys = _by_field(tuple(record))
        self.taken: set[str] = set()

    def given(self, field: str) -> Json:
        """The field's values that are not empty, by key, without taking them."""
        values = {key: self.record[key] for key in self.keys.get(field, ())}
        if field in LISTS:
            values = {key: unpacked(value) for key, value in values.items()}
        return {key: value for key, value in values.items() if not is_empty(value)}

    def take(self, field: str) -> Any:
        """The field's value, or None. A further name with another value stays unread."""
        given = self.given(field)
        first = next(iter(given.values()), None)
        self.taken.update(key for key, value in given.items() if value == first)
        return first

    def take_all(self, field: str) -> Json:
        given = self.given(field)
        self.taken.update(given)
        return given

    def unread(self) -> Json:
        return {key: value for key, value in self.record.items() if key not in self.taken and not is_empty(value)}


# --- --columns ---


def parse_columns(texts: Sequence[str] | None) -> Columns:
    """From words such as question=Q and options=a0,a1,a2."""
    known = [field for field in (*NAMES, IGNORE) if field not in SERIES]
    columns: Columns = {}
    for text in texts or []:
        name, _, listed = text.partition("=")
        field = field_of(name) or name
        if field not in known or not all(map(str.strip, listed.split(","))):
            raise UserError(f"write FIELD=COLUMN[,COLUMN...], not {text!r}; the fields are {', '.join(known)}")
        columns.setdefault(field, []).extend(map(spelled, listed.split(",")))
    return columns


def renamed(record: Json, columns: Columns) -> Json:
    """The row with the user's columns under their fields' own names, in place of what went by those names."""
    by_name = {spelled(key): value for key, value in record.items()}
    mapped: Json = {}
    for field, names in columns.items():
        values = {name: by_name[name] for name in names if name in by_name}
        filled = [value for value in values.values() if not is_empty(value)]
        if not values or field == IGNORE:
            continue
        if len(names) == 1:
            mapped[field] = values[names[0]]
        elif field == "options":
            mapped[field] = values
        elif field in ("question", "context", *LABELS):
            mapped[field] = ("_" if field in LABELS else "\n").join(map(str, filled))
        else:
            mapped[field] = filled

    used = {name for names in columns.values() for name in names}
    kept = {}
    for key, value in record.items():
        own_field = field_of(key) or ""
        if spelled(key) not in used and SERIES.get(own_field, own_field) not in mapped:
            kept[key] = value
    return kept | mapped


def check_columns(columns: Columns, found: Collection[str]) -> None:
    """`found` has the keys of all the rows that were read."""
    names = {spelled(key) for key in found}
    for field, wanted in columns.items():
        for name in wanted:
            if name not in names:
                raise UserError(f"--columns {field}={name}: no row has that column, only {', '.join(sorted(found))}")


def warn_of_unread(first_rows: dict[str, str]) -> None:
    """`first_rows` has, for each thing that is left out, the first row that holds it."""
    by_row: dict[str, list[str]] = {}
    for what, where in first_rows.items():
        by_row.setdefault(where, []).append(what)
    if ranks.RANK > 0:
        return
    for where, things in by_row.items():
        problem = f"{', '.join(things)} {'are' if len(things) > 1 else 'is'} not read, in {where} and any later rows"
        warn(f"{problem}. --columns FIELD=COLUMN reads a column, and {IGNORE}=COLUMN leaves it out")
