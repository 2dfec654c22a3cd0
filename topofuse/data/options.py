"""The options of a user's question, however they are written, and which of them its answer names."""

import re
from itertools import takewhile
from string import ascii_uppercase as LETTERS

from topofuse.benchmarks import meaning
from topofuse.benchmarks.rows import Row
from topofuse.common.errors import UserError

KEYS = ("options", "choices", "candidates")


def _in_columns(row: Row) -> list[str]:
    """From keys such as A, (A), option_a or option1. A question may leave the last ones empty."""
    by_letter = {}
    by_number = {}
    for key, value in row.values.items():
        if value in (None, "") or value != value:  # pandas writes NaN for an empty cell
            continue
        if named := re.fullmatch(r"(?:(?:OPTION|CHOICE)[ _]?)?\(?([A-Z])\)?", key.upper()):
            if isinstance(value, str | int | float):
                by_letter[named[1]] = row.text(key)
        elif named := re.fullmatch(r"(?:OPTION|CHOICE)[ _]?(1?\d)", key.upper()):
            by_number[int(named[1])] = row.text(key)
    first_number = 0 if 0 in by_number else 1
    for number, text in by_number.items():
        by_letter[LETTERS[number - first_number]] = text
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
        given = {str(name): text for name, text in given.items()}
        names = [name for name, text in given.items() if text not in (None, "")]
        if all(len(name) == 1 for name in names):
            names.sort(key=str.upper)
        labels = {meaning.folded(name): index for index, name in enumerate(names)}
        options = [Row(row.where, given).text(name) for name in names]
    elif isinstance(given, str):
        options = meaning.split_options(given)
    else:
        options = list(row.texts(key))
    if len(options) == 1:
        raise UserError(f"{row.where}: it has the one option {options[0]!r}; give several as a list, or parted by |")
    if len(options) > len(LETTERS):
        raise UserError(f"{row.where}: it has {len(options)} options, and there are {len(LETTERS)} letters")
    return tuple(meaning.without_letters(options)), labels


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

    # A small number may be an option's text or an index. It is the text where JSON gives it the options' own type.
    listed = next((row.values[key] for key in KEYS if row.values.get(key)), None)
    options_are_numbers = isinstance(listed, list) and all(isinstance(option, int | float) for option in listed)
    answer_is_text = isinstance(row.values.get("answer"), str) and not row.from_spreadsheet
    if re.fullmatch(r"\d{1,2}(\.0)?", said) and not (labels or options_are_numbers or answer_is_text):
        number = int(float(said))
        as_index = {number, number - 1} & set(range(len(options)))  # counted from 0, or from 1
        if as_index - {index}:
            problem = f"the answer {answer} may be the text of option {LETTERS[index]}, or the number of another"
            raise UserError(f"{row.where}: {problem}. It must name exactly one option; write its letter")
    return LETTERS[index]
