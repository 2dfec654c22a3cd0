"""Ways of reading an answer out of a reply. The public scorers' rules are kept exactly, quirks included."""

import math
import re
import unicodedata
from collections.abc import Sequence
from string import ascii_uppercase

from topofuse.data import meaning

# 50% down to 5%, as the public code computes them in floats: an error of exactly 20% or 45% fails its own tolerance.
TOLERANCES = (
    0.5,
    0.44999999999999996,
    0.4,
    0.35,
    0.30000000000000004,
    0.25,
    0.19999999999999996,
    0.15000000000000002,
    0.10000000000000009,
    0.050000000000000044,
)
# The positive and the negative direction of each axis of a camera motion.
MOTION_AXES = (
    ("move_right", "move_left"),
    ("move_up", "move_down"),
    ("move_forward", "move_backward"),
    ("rotate_right", "rotate_left"),
    ("rotate_up", "rotate_down"),
)


def relative_accuracy(prediction: float, truth: float) -> float:
    """The fraction of the ten tolerances that the relative error meets. Against a truth of 0 the error is absolute."""
    error = abs(prediction - truth) / (abs(truth) or 1)
    return sum(error <= tolerance for tolerance in TOLERANCES) / len(TOLERANCES)


def number(text: str) -> float | None:
    """The whole text as a finite number, or None."""
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def first_token(reply: str) -> str:
    """VSI-Bench's rule: what stands before the first space, without a full stop."""
    return reply.split(" ")[0].rstrip(".").strip()


def first_capital(reply: str) -> str | None:
    """CV-Bench's rule: the first capital from A to F. It counts even inside a word, so "Answer: C" gives A."""
    for phrase in ("The best answer is", "The correct answer is", "The answer is", "The answer"):
        reply = reply.replace(phrase, "")
    match = re.search("[A-F]", reply)
    return match[0] if match else None


def leading_letter(reply: str) -> str | None:
    """BLINK's rule: the letter that the reply starts with, after any spaces and opening brackets."""
    match = re.match(r"[(\s]*([A-Za-z])", reply)
    return match[1].upper() if match else None


def mindcube_letter(reply: str) -> str | None:
    """MindCube's rule: the first of these patterns that matches anything decides, by its last match."""
    tag = re.search(r"<Answer>[^<]*", reply)
    tagged = tag[0] if tag else ""
    rules = [
        (r"([A-E])\.", reply),
        (r"[Mm]y answer is ([A-E])", tagged),
        (r"[Tt]he answer is ([A-E])", tagged),
        (r"\b([A-E])\b", tagged),
        (r"(?:^|\n)(?:Answer: )?([A-E])(?=\s|$)", reply),
        (r"[*\"]([A-E])[*\"]", reply),
        (r"\bAnswer:?\s*([A-E])\b", reply),
        (r"[Mm]y answer is ([A-E])", reply),
        (r"answer is ([A-E])", reply),
    ]
    for pattern, text in rules:
        found = re.findall(pattern, text)
        if found:
            return found[-1]

    # Failing those, take the first lone letter of the last line that has one.
    for line in reversed(reply.split("\n")):
        match = re.search(r"\b[A-E]\b", line)
        if match:
            return match[0]
    return None


def spar_number(reply: str, last: bool) -> float | None:
    """SPAR-Bench's rule: the first or the last number. An exponent, as in "m^2", is not one."""
    found = re.findall(r"(?<!\^)(?:\d+\.\d+|\d+)", reply)
    if not found:
        return None
    return float(found[-1] if last else found[0])


def motion(text: str) -> list[float] | None:
    """'move_left:0.4,...' as five signed values. Keys are not trimmed, and one malformed piece spoils it all."""
    amounts = {}
    for piece in text.split(","):
        key, _, amount = piece.partition(":")
        value = number(amount)
        if value is None:
            return None
        amounts[key] = value
    return [amounts.get(plus, 0) - amounts.get(minus, 0) for plus, minus in MOTION_AXES]


def _quoted_options(reply: str, options: Sequence[str]) -> tuple[set[int], str]:
    """The options whose text the reply holds, and the reply without those texts.

    The longest go first, so that "front-left" is not also "left", and the A of "Point A" is not also a letter.
    """
    quoted = set()
    for index in sorted(range(len(options)), key=lambda index: -len(options[index])):
        option = unicodedata.normalize("NFKC", options[index]).strip().removesuffix(".")
        words = re.split(r"(?<=\w)[\s-]+(?=\w)", option)
        if not words[0]:
            continue
        text = r"[\s-]+".join(map(re.escape, words))
        pattern = re.compile(rf"(?i)(?<![\w-])(?<!\d[.,])(?<!\bnot ){text}(?!-?\w|(?<=\d)[.,]\d)")
        if pattern.search(reply):
            quoted.add(index)
            if not re.fullmatch("[A-Za-z]", options[index]):
                reply = pattern.sub("\N{OBJECT REPLACEMENT CHARACTER}", reply)
    return quoted, reply


def lenient_letter(reply: str, options: Sequence[str]) -> str | None:
    """The option that a person would take the reply to choose. The rules are tried from the surest down."""
    letters = ascii_uppercase[: len(options)]
    reply = unicodedata.normalize("NFKC", reply)

    # The reply is an option's text to the letter, or a letter and nothing else: "(b)".
    said = meaning.folded(reply)
    exact = [index for index, text in enumerate(options) if len(text) > 1 and meaning.folded(text) == said]
    if len(exact) == 1:
        return letters[exact[0]]
    lone = re.fullmatch(rf"\W*([{letters}])\W*", reply.upper())
    if lone:
        return lone[1]

    # The reply states its answer: "The answer is (B)".
    quoted, rest = _quoted_options(reply, options)
    stated = re.findall(rf"(?i:answer)(?: is)?[\s:>*(\[]*([{letters}])\b", rest)
    if stated:
        return stated[-1]

    # A letter stands as a word, and is neither the English word "A" or "I" nor the loser of a comparison.
    article = (
        r"(?:^|(?<=[.!?] ))A (?!(?:is|was|because|seems|looks|appears|since|as)\b)[a-z\N{OBJECT REPLACEMENT CHARACTER}]"
    )
    standing = re.search(rf"\b(?<!\bthan )(?!{article}|I [a-z])([{letters}])\b", rest)
    if standing:
        return standing[1]

    # The reply means the same as exactly one option, or quotes exactly one.
    same = {index for index, text in enumerate(options) if text and meaning.is_same(reply, text)}
    chosen = same or quoted
    return letters[chosen.pop()] if len(chosen) == 1 else None
