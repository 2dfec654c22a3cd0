"""Ways of reading an answer out of a reply. The public scorers' rules are kept exactly, quirks included."""

import math
import re
from collections.abc import Sequence
from string import ascii_uppercase

# As the public code computes them in floats: an error of exactly 20% or 45% fails its own tolerance.
TOLERANCES = (0.5, 0.44999999999999996, 0.4, 0.35, 0.30000000000000004, 0.25, 0.19999999999999996,
              0.15000000000000002, 0.10000000000000009, 0.050000000000000044)  # fmt: skip
WORDS = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty"
)
MOTION_AXES = (("move_right", "move_left"), ("move_up", "move_down"), ("move_forward", "move_backward"),
               ("rotate_right", "rotate_left"), ("rotate_up", "rotate_down"))  # fmt: skip


def relative_accuracy(prediction: float, truth: float) -> float:
    """The share of the ten tolerances that the relative error meets. Against a truth of 0 the error is absolute."""
    error = abs(prediction - truth) / (abs(truth) or 1)
    return sum(error <= tolerance for tolerance in TOLERANCES) / len(TOLERANCES)


def number(text: str) -> float | None:
    try:
        return value if math.isfinite(value := float(text)) else None
    except ValueError:
        return None


def first_token(reply: str) -> str:
    return reply.split(" ")[0].rstrip(".").strip()


def first_capital(reply: str) -> str | None:
    """Even inside a word, so "Answer: C" gives A."""
    for phrase in ("The best answer is", "The correct answer is", "The answer is", "The answer"):
        reply = reply.replace(phrase, "")
    return match[0] if (match := re.search("[A-F]", reply)) else None


def leading_letter(reply: str) -> str | None:
    return match[1].upper() if (match := re.match(r"[(\s]*([A-Za-z])", reply)) else None


def mindcube_letter(reply: str) -> str | None:
    """The first rule that matches anything decides, by its last match."""
    tagged = match[0] if (match := re.search(r"<Answer>[^<]*", reply)) else ""
    rules = [
        (r"([A-E])\.", reply),
        *((rule, tagged) for rule in (r"[Mm]y answer is ([A-E])", r"[Tt]he answer is ([A-E])", r"\b([A-E])\b")),
        (r"(?:^|\n)(?:Answer: )?([A-E])(?=\s|$)", reply),
        (r"[*\"]([A-E])[*\"]", reply),
        (r"\bAnswer:?\s*([A-E])\b", reply),
        (r"[Mm]y answer is ([A-E])", reply),
        (r"answer is ([A-E])", reply),
    ]
    for rule, text in rules:
        if found := re.findall(rule, text):
            return found[-1]
    return next((match[0] for line in reply.split("\n")[::-1] if (match := re.search(r"\b[A-E]\b", line))), None)


def spar_number(reply: str, last: bool) -> float | None:
    found = re.findall(r"(?<!\^)(?:\d+\.\d+|\d+)", reply)
    return float(found[-1 if last else 0]) if found else None


def motion(text: str) -> list[float] | None:
    """'move_left:0.4,...' as five signed values. Keys are not trimmed, and one malformed piece spoils it all."""
    amounts = {}
    for piece in text.split(","):
        key, _, amount = piece.partition(":")
        if (value := number(amount)) is None:
            return None
        amounts[key] = value
    return [amounts.get(plus, 0) - amounts.get(minus, 0) for plus, minus in MOTION_AXES]


def lenient_letter(reply: str, options: Sequence[str]) -> str | None:
    """A stated answer; else a lone letter; else a letter standing as a word; else the one option that is quoted."""
    letters = ascii_uppercase[: len(options)]
    if stated := re.findall(rf"(?i:answer)(?: is)?[\s:>*(\[]*([{letters}])\b", reply):
        return stated[-1]
    if lone := re.fullmatch(rf"\W*([{letters}])\W*", reply.upper()):
        return lone[1]
    article = r"(?:^|(?<=[.!?] ))A (?!(?:is|was|because|seems|looks|appears|since|as)\b)[a-z]"
    if standing := re.search(rf"\b(?!{article}|I [a-z])([{letters}])\b", reply):  # not the words "A" and "I"
        return standing[1]
    quoted = [
        i for i, text in enumerate(options) if text and re.search(rf"(?<!\w){re.escape(text)}(?!\w)", reply, re.I)
    ]
    return letters[quoted[0]] if len(quoted) == 1 else None


def lenient_number(reply: str) -> float | None:
    """The first number anywhere, in digits or as an English word up to twenty."""
    words = WORDS.split()
    match = re.search(rf"-?(?:\d{{1,3}}(?:,\d{{3}})+|\d*\.\d+|\d+)|\b(?:{'|'.join(words)})\b", reply.lower())
    return (
        None if not match else float(words.index(match[0])) if match[0] in words else number(match[0].replace(",", ""))
    )
