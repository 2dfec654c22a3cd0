"""A user's own questions: a table with a question in each row, and perhaps media, options and an answer."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from topofuse.benchmarks.base import MODELS_OWN, Benchmark, Found
from topofuse.benchmarks.item import Item
from topofuse.benchmarks.prompts import CHOOSE, ONE_WORD
from topofuse.benchmarks.rows import Row
from topofuse.benchmarks.scoring import score_leniently
from topofuse.common import fields, json_files, table_files
from topofuse.common.errors import UserError, warn
from topofuse.common.fields import Columns, Fields
from topofuse.data import meaning, options, own_rows
from topofuse.data.dialogues import IMAGE, PLACEHOLDER
from topofuse.data.own_rows import Asked
from topofuse.media.references import Embedded, File, Media, local_path, user_media

OUTER_PLACEHOLDERS = re.compile(r"^(\s*<(image|video)>)+\s*|(\s*<(image|video)>)+\s*$")
THOUSANDS_OR_DECIMALS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}(?![\d.,])\D*")


@contextmanager
def _in_row(where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def _label(row: Fields, field: str, default: str) -> str:
    """A list under one of the field's other names, such as MindCube's category, is no label, and stays unread."""
    for key, value in row.given(field).items():
        if key == field or not isinstance(value, list | dict):
            row.taken.add(key)
            return json_files.as_id(json_files.scalar(value, repr(key), may_be_blank=True))
    return default


def _ids(rows: list[Fields]) -> list[str]:
    """The file's own, or else the rows' numbers. A column such as NExT-QA's qid repeats, and so is no id."""
    for key in rows[0].keys.get("id", ()) if rows else ():
        values = [row.record.get(key) for row in rows]
        ids = list(map(json_files.as_id, values))
        if fields.spelled(key) == "id":
            break
        if len(set(ids)) == len(ids) and not any(map(fields.is_empty, values)):
            for row in rows:
                row.taken.add(key)
            return ids

    ids = []
    for number, row in enumerate(rows, 1):
        own = {key: value for key, value in row.given("id").items() if fields.spelled(key) == "id"}
        row.taken.update(own)
        ids.append(json_files.as_id(next(iter(own.values()), number)))
    return ids


def _media(row: Fields, table: Path) -> tuple[Media, list[str]]:
    """The media, and its names as the row has them."""
    is_video = False
    if row.given("media"):  # it says which of the row's files to show
        names = list(map(own_rows.file_name, own_rows.listed(row.take("media"))))
    elif not (names := own_rows.images(row)):
        names = list(map(own_rows.file_name, own_rows.listed(row.take("video"))))
        is_video = True

    files = [
        Embedded.of(table, name) if table_files.is_embedded(name) else File(local_path(table.parent, name))
        for name in names
    ]
    if len(files) == 1 and not files[0].member:
        media = user_media([files[0].path])
    else:
        media = Media(tuple(files), clip=is_video and bool(files))
    if media.clip:
        media = replace(media, span=own_rows.span(row))
    return media, names


def _scene(row: Fields, media: Media, names: list[str]) -> str:
    """Where the row does not say, its media's names stand for the scene. VLMEvalKit has them beside the images."""
    if any(file.member for file in media.files):
        paths = [name for value in row.take_all("images").values() for name in own_rows.listed(value)]
        paths = [name for name in paths if isinstance(name, str) and not table_files.is_embedded(name)]
        names = paths or [file.member or name for file, name in zip(media.files, names, strict=True)]
    return _label(row, "scene", " ".join(names).replace("\\", "/"))


def _prompt(asked: Asked, media: Media) -> str:
    """Media goes in front, unless marks within the question or its options say where."""
    bare = replace(asked, question=OUTER_PLACEHOLDERS.sub("", asked.question))
    prompt = bare.prompt
    if PLACEHOLDER.search(prompt):
        prompt, marks = PLACEHOLDER.subn(IMAGE, asked.prompt)
        wanted = 1 if media.clip else len(media.files)
        if media.files and marks != wanted:
            raise UserError(f"it has {marks} {IMAGE} marks for {'one clip' if media.clip else f'{wanted} images'}")
    return prompt if asked.options.texts else f"{prompt}\n{ONE_WORD}"


def _check_numbers(answers: list[str], delimiter: str | None) -> None:
    for answer in answers:
        if meaning.has_decimal_comma(answer):
            advice = "write a number with a decimal point, or a list with a space after each comma"
            raise UserError(f"the answer {answer!r} may be one number or several; {advice}")
        if delimiter == ";" and THOUSANDS_OR_DECIMALS.fullmatch(answer):
            problem = f"in a file with semicolons, the answer {answer!r} may have decimals or thousands"
            raise UserError(f"{problem}; write such a number as 1125 or 1.1250, or save the file as xlsx")


def _item(row: Fields, name: str, asked: Asked, table: Path, delimiter: str | None, counted_from: int | None) -> Item:
    answer, *also_right = asked.texts or [""]
    offered = asked.options.texts
    if offered and answer:
        answer = asked.letter(counted_from, from_spreadsheet=delimiter is not None)
    elif not offered:
        _check_numbers(asked.texts, delimiter)
        if re.fullmatch("[A-H]", answer) and not also_right:
            offered = meaning.options_in(OUTER_PLACEHOLDERS.sub("", asked.question))

    media, names = _media(row, table)
    scene = _scene(row, media, names) or name
    return Item(
        id=name,
        media=media,
        scene=scene,
        place=_label(row, "group", "").casefold(),
        task=_label(row, "task", "all"),
        prompt=_prompt(asked, media),
        answer=answer,
        options=offered,
        also_right=tuple(also_right),
    )


def read_custom(path: Path, split: str, columns: Columns | None = None) -> Found:
    if not path.is_file():
        raise UserError(f"--data {path} must be a file with a question in each row: {', '.join(table_files.SUFFIXES)}")
    found: set[str] = set()
    records = list(table_files.read_own(path, path.parent, columns or {}, found))
    fields.check_columns(columns or {}, found)
    rows = [Fields(record.values) for record in records]

    # Only all the rows together show which column is an id, and where the numbers of options start.
    questions = []
    for record, row in zip(records, rows, strict=True):
        with _in_row(f"{path}:{record.number}"):
            questions.append(own_rows.asked(row))
    choices = [(asked.texts[0], asked.options) for asked in questions if asked.options.texts and asked.answers]
    counted_from = options.counted_from(choices)

    unread: dict[str, str] = {}
    without_options = []
    for record, row, name, asked in zip(records, rows, _ids(rows), questions, strict=True):
        where = f"{path}:{record.number}"
        with _in_row(where):
            item = _item(row, name, asked, path, record.delimiter, counted_from)
            shown = [file.name if isinstance(file, Embedded) else str(file) for file in item.media.files]
            for what in own_rows.left_over(row, shown, item.prompt, "" if item.options else item.answer):
                unread.setdefault(what, where)
        if re.fullmatch("[A-H]", item.answer) and not (item.options or item.also_right):
            without_options.append(where)
        yield Row(where, record.values), item

    fields.warn_of_unread(unread)
    if without_options:
        some_rows = f"{len(without_options)} rows, such as {without_options[0]},"
        warn(f"{some_rows} have a letter for an answer and no options; --columns options=COLUMN,... names them")


BENCHMARK = Benchmark(
    read=read_custom,
    score=score_leniently,
    prompt=f"{{question}}\n then either Options:\n{{options}}\n{CHOOSE} or {ONE_WORD}",
    system=MODELS_OWN,
    version=4,
    clips_as=None,
    resize=None,
)
