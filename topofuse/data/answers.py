import re
from collections.abc import Sequence

from topofuse.common.errors import UserError
from topofuse.data.scenes import Question

# Phrase -> (axis in the first camera's floor frame, the sign of a - b that makes the answer yes)
RELATIONS = {"to the left of": (0, -1), "to the right of": (0, 1), "in front of": (1, -1), "behind": (1, 1)}
RELATION_QUESTION = re.compile(rf"Is the (.+?) ({'|'.join(RELATIONS)}) the (.+?)\?")
DISTANCE_QUESTION = re.compile(r"Which is closer to the (.+?), the (.+?) or the (.+?)\?")
MAP_LINE = re.compile(r"\w+ \w+: \([^)]*\)?")  # of the cognitive-map baseline's reply


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.lower()))


def reply_tokens(baseline: str | None) -> int:
    """Room for an answer, and before it for the map that the cognitive-map baseline has learnt to write."""
    return 512 if baseline == "cogmap" else 16


def options(question: Question) -> tuple[str, ...]:
    if question.kind == "distance_order" and (match := DISTANCE_QUESTION.fullmatch(question.text)):
        return tuple(_words(name) for name in match.groups()[1:])
    if question.kind == "relative_position":
        return "yes", "no"
    raise UserError(f"question {question.id} is neither a relative_position nor a distance_order question")


def first_named(names: Sequence[str], reply: str) -> int | None:
    named = re.search(rf"\b({'|'.join(names)})\b", _words(MAP_LINE.sub("", reply)))
    return names.index(named[1]) if named else None


def choice(question: Question, reply: str) -> int | None:
    """Which option a reply names first: 0 for yes or the first object, 1 for no or the second, None for neither."""
    return first_named(options(question), reply)


def score(question: Question, reply: str) -> float:
    right = choice(question, question.answer)
    if right is None:
        raise UserError(f"question {question.id}: the answer {question.answer!r} is not one of its options")
    return float(choice(question, reply) == right)
