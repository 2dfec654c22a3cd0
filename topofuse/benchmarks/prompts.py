"""The pieces of prompts that several benchmarks share."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

CHOOSE = "Answer with the option's letter from the given choices directly."
ONE_WORD = "Please answer the question using a single word or phrase."
VIDEO = "These are frames of a video."


def lettered(options: Sequence[str]) -> str:
    """One line for each option: 'A. Door', 'B. Sofa' and so on."""
    return "".join(f"{letter}. {option}\n" for letter, option in zip(LETTERS, options, strict=False))


def inline_options(question: str) -> tuple[str, ...]:
    """The options of a question that ends in 'A. Door B. Sofa', or four blank ones if it has no such list.

    The official scores do not depend on them: only chance and the lenient parser do.
    """
    unknown = ("", "", "", "")
    openings = list(re.finditer(r"(?<!\S)\(?A[.):]\s", question))
    if not openings:
        return unknown
    listing = question[openings[-1].start() :]  # from the last "A.", since the question itself may contain one
    options = re.split(r"(?<!\S)\(?[A-F][.):]\s", listing)[1:]
    if len(options) < 2:
        return unknown
    return tuple(option.strip().split("\n")[0] for option in options)
