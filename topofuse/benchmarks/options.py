"""The options of a user's question, however they are written, and which of them its answer names."""

import re
from itertools import takewhile
from string import ascii_uppercase as LETTERS

from topofuse.benchmarks import meaning
from topofuse.benchmarks.rows import Row
from topofuse.common.errors import UserError

KEYS = ("options", "choices")
# What parts the options in one text, from the surest down: "A. left B. right", lines, bars, semicolons and commas.
SEPARATORS = (r"[,;|]?\s+(?=\(?[B-Z][.):]\s)", r"\n", r"\|", r";", r",(?!\d{3}\b)")


def _without_letters(options: list[str]) -> list[str]:
    """Options that were written as "A. left", "A) left" or "(a) left" lose their letters, which the prompt adds."""
    bare = []
    for letter, option in zip(LETTERS, options, strict=False):
        lettered = re.fullmatch(rf"(?is)\s*(?:\(?{letter}\)\s*|{letter}[.:]\s+|{letter}\.(?=\w\w))(.+)", option)
        if not lettered:
            return options
        bare.append(lettered[1])
    return bare


def _split(text: str) -> list[str]:
    for separator in SEPARATORS:
        pieces = [piece.strip() for piece in re.split(separator, text) if piece.strip()]
        if len(pieces) > 1:
            return pieces
    return [text]


def _in_columns(row: Row) -> list[str]:
    """From the keys A, B, ... or option_a, option_b, ... A question may leave the last ones empty."""
    by_letter = {}
    for key, value in row.values.items():
        named = re.fullmatch(r"(?:(?:OPTION|CHOICE)[ _]?)?([A-Z])", key.upper())
        if named and value not in (None, "") and value == value:  # pandas writes NaN for an empty cell
            by_letter[named[1]] = row.text(key)
    if not {"A", "B"} & by_letter.keys():  # such as x and y
        return []
    letters = list(takewhile(by_letter.__contains__, LETTERS))
    after_gap = LETTERS[len(letters) + 1 : len(letters) + 2]
    if len(letters) < 2 or after_gap in by_letter:
        raise UserError(f"{row.where}: the option {LETTERS[len(letters)]} is empty")
    return [by_letter[letter] for letter in letters]


def read(row: Row) -> tuple[tuple[str, ...], dict[str, int]]:
    """The options, and the index of each by the key that a dict gives it."""
    key = next((key for key in KEYS if row.values.get(key)), None)
    given = row.values.get(key) if key else None
    labels = {}
    if key is None:
        options = _in_columns(row)
    elif isinstance(given, dict):
        names = [name for name, text in given.items() if text not in (None, "")]
        if all(len(name) == 1 for name in names):
            names.sort(key=str.upper)
        labels = {meaning.folded(name): index for index, name in enumerate(names)}
        options = [Row(row.where, given).text(name) for name in names]
    elif isinstance(given, str):
        options = _split(given)
    else:
        options = list(row.texts(key))
    if len(options) > len(LETTERS):
        raise UserError(f"{row.where}: it has {len(options)} options, and there are {len(LETTERS)} letters")
    return tuple(_without_letters(options)), labels


def _may_be_an_index(row: Row) -> bool:
    """Whether a number need not be an option's text. It is, where JSON gives the answer and the options one type."""
    listed = next((row.values[key] for key in KEYS if row.values.get(key)), None)
    answer = row.values.get("answer")
    if isinstance(listed, list) and all(isinstance(option, int | float) for option in listed):
        return False
    return row.from_spreadsheet or not isinstance(answer, str)


def answer_letter(row: Row, answer: str, options: tuple[str, ...], labels: dict[str, int]) -> str:
    """The letter of the option that the answer names: as "B", "(B)", "right" or "B. right", in either case."""
    said = meaning.folded(answer)
    meant = {labels[said]} if said in labels else set()
    for index, (letter, text) in enumerate(zip(LETTERS.lower(), options, strict=False)):
        label = rf"\(?{letter}[.):]?"
        option = re.escape(meaning.folded(text))
        if re.fullmatch(rf"{label}|{option}|\(?{letter}[.):] ?{option}", said):
            meant.add(index)
    if not meant:  # true for "yes", and 2.0 for "2"
        meant = {index for index, text in enumerate(options) if meaning.is_same(answer, text)}
    if len(meant) != 1:
        raise UserError(f"{row.where}: the answer {answer!r} must be the letter or the text of exactly one option")

    (index,) = meant
    if re.fullmatch(r"\d{1,2}(\.0)?", said) and not labels and _may_be_an_index(row):
        number = int(float(said))
        if {number, number - 1} & set(range(len(options))) - {index}:
            problem = f"the answer {answer} may be the text of option {LETTERS[index]}, or the number of another"
            raise UserError(f"{row.where}: {problem}. It must name exactly one option; write its letter")
    return LETTERS[index]
