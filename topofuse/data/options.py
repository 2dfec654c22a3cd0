"""The options of a user's question, however they are written, and which of them its answer names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from string import ascii_uppercase as LETTERS
from typing import Any

from topofuse.common import json_files
from topofuse.common.errors import UserError
from topofuse.common.fields import Fields, is_empty, spelled
from topofuse.data import meaning

CHOOSE = "Answer with the option's letter from the given choices directly."
SMALL_NUMBER = re.compile(r"\d{1,2}(\.0)?")
DECIMALS_IN_A_ROW = re.compile(r"\d,\d+ ?[^\W\d]+,\d")  # "1,5 m,2,5 m"


@dataclass(frozen=True)
class Options:
    texts: tuple[str, ...] = ()
    labels: dict[str, int] = field(default_factory=dict)  # the index of each by the key that a dict gives it
    first_number: int | None = None  # where their columns are numbered, as a0 or option1 are
    are_numbers: bool = False  # in JSON's own type


def lettered(options: Sequence[str]) -> str:
    """One line for each option: 'A. Door', 'B. Sofa' and so on."""
    return "".join(f"{letter}. {option}\n" for letter, option in zip(LETTERS, options, strict=False))


def _text(option: Any) -> str:
    return str(json_files.scalar(option, "an option"))


def _in_columns(row: Fields) -> list[str]:
    """The keys such as A, (A), option_a, option1 or a0, in order. A question may leave the last ones empty."""
    by_letter = {}
    by_number = {}
    has_a0 = "a0" in map(spelled, row.record)  # without it, a1 and a2 may as well be several people's answers
    for key, value in row.given("option").items():
        name = spelled(key).rstrip(")")
        number = re.search(r"\d+", name)
        if not isinstance(value, str | int | float):
            continue
        if not number:
            by_letter[name[-1].upper()] = key
        elif has_a0 or not name.startswith("a"):
            by_number[int(number[0])] = key
    first_number = 0 if 0 in by_number or has_a0 else 1
    for place, key in by_number.items():
        by_letter[LETTERS[place - first_number]] = key
    if not {"A", "B"} & by_letter.keys():  # such as x and y
        return []
    letters = list(takewhile(by_letter.__contains__, LETTERS))
    after_gap = LETTERS[len(letters) + 1 : len(letters) + 2]
    if len(letters) < 2 or after_gap in by_letter:
        raise UserError(f"the option {LETTERS[len(letters)]} is empty")
    return [by_letter[letter] for letter in letters]


def _in_text(text: str) -> list[str]:
    options = meaning.split_options(text)
    by_commas = not any(re.search(separator, text) for separator in meaning.SEPARATORS)
    has_repeats = len(set(options)) < len(options)
    if by_commas and len(options) > 1 and (" / " in text or DECIMALS_IN_A_ROW.search(text) or has_repeats):
        raise UserError(f"it is unclear which commas part the options {text!r:.200}; part them by |")
    return options


def read(row: Fields) -> Options:
    given = row.take("options")
    names: list[str] = []
    labels = {}
    if given is None:
        names = _in_columns(row)
        row.taken.update(names)
        options = [_text(row.record[name]) for name in names]
    elif isinstance(given, dict):
        given = {str(name): text for name, text in given.items()}
        names = [name for name, text in given.items() if not is_empty(text)]
        if all(len(name) == 1 for name in names):
            names.sort(key=str.upper)
        labels = {meaning.folded(name): index for index, name in enumerate(names)}
        options = [_text(given[name]) for name in names]
    elif isinstance(given, list):
        options = list(map(_text, given))
    else:
        options = _in_text(_text(given))
    if len(options) == 1:
        raise UserError(f"it has the one option {options[0]!r}; give several as a list, or parted by |")
    if len(options) > len(LETTERS):
        raise UserError(f"it has {len(options)} options, and there are {len(LETTERS)} letters")

    numbered = re.fullmatch(r"\D*([01])", names[0]) if names else None
    are_numbers = isinstance(given, list) and all(isinstance(option, int | float) for option in given)
    return Options(tuple(meaning.without_letters(options)), labels, int(numbered[1]) if numbered else None, are_numbers)


def _meant(answer: str, options: Options) -> set[int]:
    """The options that the answer names: as "B", "(B)", "right" or "B. right", in either case."""
    said = meaning.folded(answer)
    meant = {options.labels[said]} if said in options.labels else set()
    for index, (letter, text) in enumerate(zip(LETTERS.lower(), options.texts, strict=False)):
        label = rf"\(?{letter}[.):]?"
        option = re.escape(meaning.folded(text))
        if re.fullmatch(rf"{label}|{option}|\(?{letter}[.):] ?{option}", said):
            meant.add(index)
    # true for "yes", and 2.0 for "2"
    return meant or {index for index, text in enumerate(options.texts) if meaning.is_same(answer, text)}


def counted_from(questions: Sequence[tuple[str, Options]]) -> int | None:
    """0 or 1, if these answers are the numbers of their options, and it is clear where those start."""
    if not questions or not all(SMALL_NUMBER.fullmatch(answer) for answer, _ in questions):
        return None
    if 2 * sum(bool(_meant(answer, options)) for answer, options in questions) > len(questions):
        return None  # most are an option's own text
    possible = {0, 1}
    for answer, options in questions:
        possible = {first for first in possible if 0 <= float(answer) - first < len(options.texts)}
    if len(possible) > 1:
        possible = {first for first in possible if all(options.first_number == first for _, options in questions)}
    return possible.pop() if possible else None


def answer_letter(answer: str, options: Options, first_number: int | None, is_text: bool) -> str:
    """The right option's letter. `is_text` says that JSON has the answer as text, and so not as an option's number."""
    count = len(options.texts)
    number = int(float(answer)) if SMALL_NUMBER.fullmatch(answer) else None
    if first_number is not None:
        if number is None or not 0 <= number - first_number < count:
            raise UserError(f"the answer {answer!r} is not a number from {first_number} to {first_number + count - 1}")
        return LETTERS[number - first_number]

    advice = ""
    if number is not None:
        advice = "; if it is an option's number, give --columns answer_from_0=COLUMN or answer_from_1=COLUMN"
    meant = _meant(answer, options)
    if len(meant) != 1:
        raise UserError(f"the answer {answer!r} must be the letter or the text of exactly one option{advice}")
    (index,) = meant

    # A small number may be an option's text or an index. It is the text where JSON gives it the options' own type.
    if number is not None and not (answer in options.labels or options.are_numbers or is_text):
        as_index = {number, number - 1} & set(range(count))  # counted from 0, or from 1
        if as_index - {index}:
            problem = f"the answer {answer} may be the text of option {LETTERS[index]}, or the number of another"
            raise UserError(f"{problem}. It must name exactly one option, so write its letter{advice}")
    return LETTERS[index]
