"""What a user's row means, to evaluation and to training alike: its question, answer and media, and what is left over.

A key that is left over is only named, unless it would change the meaning. Then the row is bad.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import PureWindowsPath
from typing import Any

from topofuse.common import fields, json_files
from topofuse.common.errors import UserError
from topofuse.common.fields import Fields
from topofuse.common.table_files import Record, is_embedded
from topofuse.data import meaning, options
from topofuse.data.options import Options
from topofuse.media.images import IMAGE_SUFFIXES
from topofuse.media.references import Span

NO_VALUE = re.compile(r"nan|NaN|#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!)")  # from pandas or a formula
CLOCK_TIME = re.compile(r"(\d+:){0,2}\d+(\.\d*)?")
LETTER = re.compile(r"\(?[A-Ha-h][.)]?")

# How a key that is not read gives itself away as media: by its value's suffix, or by its own name.
OTHER_SUFFIXES = "mp4|m4v|mov|avi|mkv|webm|mpg|mpeg|wmv|flv|3gp|mts|wav|mp3|flac|ogg|m4a"
MEDIA_FILE = re.compile(rf"(?i)\.({'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)}|{OTHER_SUFFIXES})([?#]\S*)?\s*$")
MEDIA_KEY = re.compile(
    r"(?i)(imgs?|frames|media|audios?)$|.*(image|img|video|frame|media)s?_?(path|file|dir|folder|url)"
)
NEVER_SHOWN = re.compile(r"(?i)depth|mask|source|origin|(^|_)id$")  # keys whose files annotate the media, or name it


class Misleading(UserError):
    """A row that has the right form, and would ask or teach something else than it means. Format 1 trained on it."""


def listed(value: Any) -> list[Any]:
    if fields.is_empty(value):
        return []
    return value if isinstance(value, list) else [value]


# --- The question and its answer ---


def check_answer(answer: Any) -> None:
    if NO_VALUE.fullmatch(str(answer).strip()):
        raise Misleading(f"the answer is {answer}, which marks a missing value")


@dataclass(frozen=True)
class Asked:
    question: str  # behind its context
    options: Options
    answers: list[Any]  # any one is right; they have the types that the file gives them
    first_number: int | None  # where --columns says that the answer is an option's number

    @property
    def texts(self) -> list[str]:
        return [str(answer).strip() for answer in self.answers]

    @property
    def prompt(self) -> str:
        if not self.options.texts:
            return self.question
        return f"{self.question}\nOptions:\n{options.lettered(self.options.texts)}{options.CHOOSE}"

    def letter(self, counted_from: int | None, from_spreadsheet: bool = False) -> str:
        """Of the right option. `counted_from` is what the file's answers show, by `options.counted_from`."""
        first_number = counted_from if self.first_number is None else self.first_number
        is_text = isinstance(self.answers[0], str) and not from_spreadsheet
        return options.answer_letter(self.texts[0], self.options, first_number, is_text)


def asked(row: Fields) -> Asked:
    question = row.take("question")
    if question is None:
        found = ", ".join(row.record)
        raise UserError(f"'question' is missing or empty, among {found:.300}; --columns question=COLUMN names it")
    question = str(json_files.scalar(question, "'question'"))
    context = {key: text for key, text in row.given("context").items() if not isinstance(text, list | dict)}
    row.taken.update(context)
    offered = options.read(row)

    first_number = next((first for first in (0, 1) if row.given(f"answer_from_{first}")), None)
    field = "answer" if first_number is None else f"answer_from_{first_number}"
    for key in row.keys.get(field, ()):
        check_answer(row.record[key])
    # SQA3D and VQA keep each answer in a record of its own.
    given = [entry.get("answer") if isinstance(entry, dict) else entry for entry in listed(row.take(field))]
    answers = [json_files.scalar(answer, "'answer'") for answer in given]
    if first_number is not None and not offered.texts:
        raise UserError("the answer is the number of an option, and there are no options")
    if len(answers) > 1 and offered.texts:
        raise UserError(f"the answer {answers} must be the letter or the text of exactly one option")
    if len(answers) > 1 and not any(isinstance(answer, str) for answer in answers):
        advice = "write it as one text, or as a list of texts of which any is right"
        raise UserError(f"the answer {answers} may be one point or several numbers; {advice}")
    return Asked("\n".join([*map(str, context.values()), question]), offered, answers, first_number)


def with_numbered_answers(records: Iterator[Record]) -> Iterator[Record]:
    """Where a table's answers are the numbers of options, each row says so, since a row alone cannot show their start.

    A file of conversations passes through without being held.
    """
    first = list(islice(records, 1))
    if not first or "question" not in Fields(first[0].values).keys:
        yield from chain(first, records)
        return

    table = [*first, *records]
    choices = {}
    for index, record in enumerate(table):
        with suppress(UserError):  # the loop skips the row, and says why
            question = asked(Fields(record.values))
            if question.options.texts and question.answers and question.first_number is None:
                choices[index] = (question.texts[0], question.options)
    first_number = options.counted_from(list(choices.values()))

    for index, record in enumerate(table):
        if first_number is not None and index in choices:
            key = next(iter(Fields(record.values).given("answer")))
            columns = {f"answer_from_{first_number}": [fields.spelled(key)]}
            record = record._replace(values=fields.renamed(record.values, columns))
        yield record


# --- Media ---


def file_name(entry: Any) -> str:
    name = entry.get("path") or entry.get("url") if isinstance(entry, dict) else entry
    if not isinstance(name, str):
        raise UserError(f"media paths must be text, not {entry!r:.200}")
    return name


def images(row: Fields) -> list[str]:
    """Those of 'images', and then those of image_1, image_2 and so on."""
    names = [file_name(entry) for entry in listed(row.take("images"))]
    further = row.take_all("further_image")
    in_order = sorted(further, key=lambda key: int(re.sub(r"\D", "", key)))
    more = [file_name(entry) for key in in_order for entry in listed(further[key])]
    return names + [name for name in more if name not in names]


def _seconds(value: Any) -> float:
    if not CLOCK_TIME.fullmatch(str(value).strip()):
        raise Misleading(f"{value!r:.80} is no time in a video; write seconds, as 75.5, or 1:15.5")
    return sum(float(piece) * 60**place for place, piece in enumerate(reversed(str(value).split(":"))))


def span(row: Fields) -> Span | None:
    """The stretch of its video that a row or a part names, if it does."""
    clip = next(iter(row.given("clip").values()), None)
    if isinstance(clip, list) and len(clip) == 2:
        start, end = row.take("clip")
    else:
        given = [*row.given("start").values(), *row.given("end").values()]
        if not any(re.match(r"\s*-?\.?\d", str(value)) for value in given):  # such as the two ends of a route
            return None
        start, end = row.take("start"), row.take("end")
    if start is None and end is None:
        return None
    first = _seconds(start or 0)
    last = math.inf if end is None else _seconds(end)
    if last <= first:
        raise Misleading(f"the stretch of the video ends at {end}, and starts at {start or 0}")
    return first, last


# --- What is left over ---


def _files_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if is_embedded(value) or ("." in value and MEDIA_FILE.search(value)):
            yield value
    elif isinstance(value, dict | list):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _files_in(entry)


def names_media(key: str, value: Any) -> bool:
    """Whether a key that is not read looks as if it should be."""
    if any(_files_in(value)):
        return True
    return any(isinstance(entry, str) for entry in listed(value)) and MEDIA_KEY.match(key) is not None


def _is_further(name: str, shown: Sequence[str]) -> bool:
    """Whether this is another file than those shown. Beside an image that the table holds, a path is only its name."""
    if is_embedded(name):
        return name not in shown
    stem = PureWindowsPath(name).stem  # it takes either slash
    return not any(is_embedded(other) or PureWindowsPath(other).stem == stem for other in shown)


def _check_no_options_are_left(unread: dict[str, Any], question: str, answer: str) -> None:
    is_letter = LETTER.fullmatch(answer) is not None
    if not (is_letter or options.SMALL_NUMBER.fullmatch(answer)) or meaning.options_in(question):
        return
    texts = [key for key, value in unread.items() if isinstance(value, str) and not meaning.quantity(value[:100])]
    stems = Counter(key[:-1] for key in texts)
    suspects = [key for key in texts if stems[key[:-1]] > 1]  # such as opa and opb
    if is_letter and len(texts) > 1:
        suspects = suspects or texts
    for key, value in unread.items():
        is_list = isinstance(value, list) and len(value) > 1 and all(isinstance(entry, str) for entry in value)
        if fields.field_of(key) == "options" or (is_letter and is_list):
            suspects.append(key)
    entries = [entry for key in suspects for entry in listed(unread[key])]
    if not all(str(entry) in question for entry in entries):
        problem = f"the answer {answer!r} may name an option, and {', '.join(suspects)} would not be shown"
        names = ",".join(suspects)
        advice = f"give --columns options={names} beside a 'question', write them into the turn, or give ignore={names}"
        raise Misleading(f"{problem}; {advice}")


def left_over(row: Fields, shown: Sequence[str], question: str, answer: str) -> list[str]:
    """The keys to name in a warning. `shown` has the names of the row's media."""
    unread = {key: value for key, value in row.unread().items() if fields.spelled(key) not in fields.HARMLESS}
    for key, value in unread.items():
        advice = f"give --columns with {key} among images=, video= or ignore="
        if not shown and names_media(key, value):
            raise UserError(f"{key!r} names a media file, and is not read; {advice}")
        is_overruled = row.taken.intersection(row.keys.get("media", ())) and fields.field_of(key) in ("images", "video")
        if is_overruled or NEVER_SHOWN.search(key):
            continue
        if any(_is_further(name, shown) for name in _files_in(value)):
            raise Misleading(f"{key!r} names a further media file, which would not be shown; {advice}")
    if unread:
        _check_no_options_are_left(unread, question, answer)
    return [repr(key) for key in unread]
