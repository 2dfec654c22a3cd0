"""The pieces of prompts that several benchmarks share."""

from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from topofuse.benchmarks import meaning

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
    # The list starts at the last "A.", since the question itself may contain one.
    starts = [match.start() for match in meaning.OPTION_A.finditer(question)]
    listing = question[max(starts, default=0) :]
    first_line = listing.partition("\n")[0]  # It may hold them all, above an instruction.
    return meaning.options_in(listing) or meaning.options_in(first_line) or ("", "", "", "")
