"""A user's own questions: a JSON Lines file with media, question, options and answer in each row."""

from pathlib import Path
from string import ascii_uppercase as LETTERS

from topofuse.benchmarks.base import MODELS_OWN, Benchmark, Found
from topofuse.benchmarks.item import Item
from topofuse.benchmarks.prompts import CHOOSE, ONE_WORD, lettered
from topofuse.benchmarks.rows import Row, read_rows
from topofuse.benchmarks.scoring import score_leniently
from topofuse.common.errors import UserError
from topofuse.media.references import user_media


def _without_letters(options: tuple[str, ...]) -> tuple[str, ...]:
    """Options that were written as "A. left" and "B. right" lose their letters, since the prompt adds them again."""
    for letter, option in zip(LETTERS, options, strict=False):
        if not option.startswith(f"{letter}. "):
            return options
    return tuple(option[len("A. ") :] for option in options)


def _answer_letter(row: Row, answer: str, options: tuple[str, ...]) -> str:
    """The letter of the option that the answer names, as "B", "(B)", "right" or "B. right", in upper or lower case."""
    meant = []
    for letter, text in zip(LETTERS, options, strict=False):
        spellings = (letter, f"({letter})", text, f"{letter}. {text}")
        if answer.lower() in map(str.lower, spellings):
            meant.append(letter)
    if len(meant) != 1 or len(options) > len(LETTERS):
        raise UserError(f"{row.where}: the answer {answer!r} must be the letter or the text of exactly one option")
    return meant[0]


def read_custom(path: Path, split: str) -> Found:
    if not path.is_file():
        raise UserError(f"--data {path} must be a .jsonl file with media, question, options and answer in each row")
    for number, row in enumerate(read_rows([path]), 1):
        name = row.id("id", default=str(number))
        answer = row.text("answer").strip()
        options = _without_letters(row.texts("options"))
        question = row.text("question")
        if options:
            prompt = f"{question}\nOptions:\n{lettered(options)}{CHOOSE}"
            answer = _answer_letter(row, answer, options)
        else:
            prompt = f"{question}\n{ONE_WORD}"

        media_names = [entry.replace("\\", "/") for entry in row.texts("media")]
        if not media_names:
            raise UserError(f"{row.where}: 'media' is missing; to ask without it, use --blind")
        item = Item(
            id=name,
            media=user_media([path.parent / entry for entry in media_names]),
            scene=row.id("scene", default=" ".join(media_names)),
            task=row.text("task", default="all"),
            prompt=prompt,
            answer=answer,
            options=options,
        )
        yield row, item


BENCHMARK = Benchmark(
    read=read_custom,
    score=score_leniently,
    prompt=f"{{question}}\n then either Options:\n{{options}}\n{CHOOSE} or {ONE_WORD}",
    system=MODELS_OWN,
    clips_as=None,
    resize=None,
)
