"""The pieces of prompts that several benchmarks share."""

from topofuse.data import meaning
from topofuse.data.options import CHOOSE, lettered

__all__ = ["CHOOSE", "ONE_WORD", "VIDEO", "inline_options", "lettered"]

ONE_WORD = "Please answer the question using a single word or phrase."
VIDEO = "These are frames of a video."


def inline_options(question: str) -> tuple[str, ...]:
    """The options of a question that ends in 'A. Door B. Sofa', or four blank ones if it has no such list.

    The official scores do not depend on them: only chance and the lenient parser do.
    """
    # The list starts at the last "A.", since the question itself may contain one.
    starts = [match.start() for match in meaning.OPTION_A.finditer(question)]
    listing = question[max(starts, default=0) :]
    first_line = listing.partition("\n")[0]  # It may hold them all, above an instruction.
    return meaning.options_in(listing) or meaning.options_in(first_line) or ("", "", "", "")
