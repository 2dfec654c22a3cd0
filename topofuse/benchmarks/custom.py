"""A user's own questions: a table with media, a question, perhaps options, and an answer in each row."""

import os
import re
from pathlib import Path

from topofuse.benchmarks import meaning, options
from topofuse.benchmarks.base import MODELS_OWN, Benchmark, Found
from topofuse.benchmarks.item import Item
from topofuse.benchmarks.prompts import CHOOSE, ONE_WORD, lettered
from topofuse.benchmarks.rows import Row, read_rows
from topofuse.benchmarks.scoring import score_leniently
from topofuse.common import json_files, spreadsheets
from topofuse.common.errors import UserError, warn
from topofuse.media.references import File, Media, local_path, user_media

SUFFIXES = (".json", ".jsonl", ".parquet", *spreadsheets.SUFFIXES)
IMAGE_KEYS = ("images", "image", "image_path")
VIDEO_KEYS = ("video", "videos", "video_path")
PLACEHOLDERS = re.compile(r"^(\s*<(image|video)>)+\s*|(\s*<(image|video)>)+\s*$")  # media goes in front in any case
LONGEST_PATH = 4096


def _unpack_cells(row: Row) -> None:
    """Turn the lists that cells hold as text into lists. An answer such as [1, 2] may be one point, and stays text."""
    for key in ("media", *IMAGE_KEYS, *VIDEO_KEYS, *options.KEYS):
        if key in row.values:
            row.values[key] = spreadsheets.unpacked(row.values[key])
    listed = spreadsheets.unpacked(row.values.get("answer"))
    if row.from_spreadsheet and isinstance(listed, list) and all(isinstance(entry, str) for entry in listed):
        row.values["answer"] = listed


def _media_key(row: Row) -> str:
    if row.values.get("media"):
        return "media"
    keys = [key for key in (*IMAGE_KEYS, *VIDEO_KEYS) if row.values.get(key)]
    paths = [key for key in keys if max(map(len, row.texts(key))) <= LONGEST_PATH]
    if keys and not paths:
        raise UserError(f"{row.where}: {keys[0]!r} holds an encoded image; save it as a file, and give its path")
    if not paths:
        raise UserError(
            f"{row.where}: 'media' is missing, and so are 'image' and 'video'; to ask without it, use --blind"
        )
    if len({row.texts(key) for key in paths}) > 1:
        raise UserError(f"{row.where}: {paths[0]!r} and {paths[1]!r} both name media; put what to show in 'media'")
    return paths[0]


def _media(row: Row, folder: Path) -> tuple[Media, str]:
    """The media, and its names as one text."""
    key = _media_key(row)
    names = [name.replace("\\", "/") for name in row.texts(key)]
    if row.from_spreadsheet and len(names) == 1 and not os.path.exists(folder / names[0]):
        names = re.split(r"\s*[;|\n]\s*|(?<=\.\w{3}),\s*|(?<=\.\w{4}),\s*", names[0])
    try:
        paths = [local_path(folder, name) for name in names]
    except UserError as error:
        raise UserError(f"{row.where}: {error}") from error
    if key in VIDEO_KEYS and len(paths) > 1:  # a list of frames
        return Media(tuple(map(File, paths)), clip=True), " ".join(names)
    return user_media(paths), " ".join(names)


def _answers(row: Row, has_options: bool) -> list[str]:
    """The row's answers. A reply is right if it is any one of them."""
    given = row.texts("answer") or [None]
    answers = [str(json_files.scalar(answer, f"{row.where}: 'answer'")).strip() for answer in given]
    if has_options and len(answers) > 1:
        raise UserError(f"{row.where}: the answer {answers} must be the letter or the text of exactly one option")
    if len(answers) > 1 and not any(isinstance(entry, str) for entry in row.values["answer"]):
        advice = "write it as one text, or as a list of texts of which any is right"
        raise UserError(f"{row.where}: the answer {row.values['answer']} may be one point or several numbers; {advice}")
    for answer in answers:
        if meaning.has_decimal_comma(answer) and not has_options:
            advice = "write a number with a decimal point, or a list with a space after each comma"
            raise UserError(f"{row.where}: the answer {answer!r} may be one number or several; {advice}")
    return answers


def read_custom(path: Path, split: str) -> Found:
    if not path.is_file() or path.suffix.lower() not in SUFFIXES:
        rows = "with media, question, options and answer in each row"
        raise UserError(f"--data {path} must be a .jsonl, .json, .csv or .tsv file {rows}")
    without_options = []
    for number, row in enumerate(read_rows([path]), 1):
        _unpack_cells(row)
        question = PLACEHOLDERS.sub("", row.text("question"))
        offered, labels = options.read(row)
        answer, *also_right = _answers(row, bool(offered))
        if offered:
            prompt = f"{question}\nOptions:\n{lettered(offered)}{CHOOSE}"
            answer = options.answer_letter(row, answer, offered, labels)
        else:
            prompt = f"{question}\n{ONE_WORD}"
            if re.fullmatch("[A-H]", answer) and not also_right:
                offered = meaning.options_in(question)
                if not offered:
                    without_options.append(row.where)

        media, media_names = _media(row, path.parent)
        item = Item(
            id=row.id("id", default=str(number)),
            media=media,
            scene=row.id("scene", default=media_names),
            place=row.id("group", default="").casefold(),
            task=row.text("task", default="all"),
            prompt=prompt,
            answer=answer,
            options=offered,
            also_right=tuple(also_right),
        )
        yield row, item
    if without_options:
        some_rows = f"{len(without_options)} rows, such as {without_options[0]},"
        problem = f"{some_rows} have a letter for an answer and no options"
        warn(f"{problem}. Options are read from 'options', 'choices', or the columns A, B and so on")


BENCHMARK = Benchmark(
    read=read_custom,
    score=score_leniently,
    prompt=f"{{question}}\n then either Options:\n{{options}}\n{CHOOSE} or {ONE_WORD}",
    system=MODELS_OWN,
    version=2,
    clips_as=None,
    resize=None,
)
