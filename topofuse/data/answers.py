"""The options of a question about a scene, and which of them a reply names."""

import re
import unicodedata
from collections.abc import Sequence

from topofuse.data.scenes import Question

# Phrase -> (axis in the first camera's floor frame, the sign of a - b that makes the answer yes)
RELATIONS = {"to the left of": (0, -1), "to the right of": (0, 1), "in front of": (1, -1), "behind": (1, 1)}
RELATION_QUESTION = re.compile(rf"Is the (.+?) ({'|'.join(RELATIONS)}) the (.+?)\?")
DISTANCE_QUESTION = re.compile(r"Which is closer to the (.+?), the (.+?) or the (.+?)\?")
NO_REPLY = "(no reply)"  # not empty, since SPAR-Bench takes an empty reply for a right one
STILL_REASONING = "(no reply yet)"
MAP_LINE = re.compile(r"[^\n]+?: \([-\d., ]*(?:\)|$)")  # "red cube: (1.2, 7.5, 0.4)", perhaps cut short


def words(text: str) -> str:
    """A text without its case, its punctuation and a leading article."""
    found = re.findall(r"\w+", unicodedata.normalize("NFC", text).lower())
    if len(found) > 1 and found[0] in ("the", "a", "an"):
        found = found[1:]
    return " ".join(found)


def without_map(reply: str) -> str:
    """The reply without the cognitive map, which a model that was trained to write one puts ahead of its answer."""
    return MAP_LINE.sub("", reply)


def final_reply(text: str, writes_map: bool) -> str:
    """What a scorer gets to see of a model's text: not its reasoning, and not the map that it was trained to write."""
    reply = text.rpartition("</think>")[2]  # some templates put the opening tag into the prompt
    if "<think>" in reply:
        return STILL_REASONING
    return (without_map(reply) if writes_map else reply).strip()


def options(question: Question) -> tuple[str, ...]:
    """The options that its row lists, or that its kind implies. A number or free text has none."""
    if question.options:
        return question.options
    if question.kind == "distance_order" and (match := DISTANCE_QUESTION.fullmatch(question.text)):
        return words(match[2]), words(match[3])
    if question.kind == "relative_position" or words(question.answer) in ("yes", "no"):
        return "yes", "no"
    return ()


def first_named(names: Sequence[str], reply: str) -> int | None:
    """The option that a reply names first. Where two start at one word, the longer wins."""
    reply = without_map(reply).strip()
    if reply in names:
        return names.index(reply)
    said = f" {words(reply)} "
    mentions = []
    for index, name in enumerate(map(words, names)):
        if name and f" {name} " in said:
            mentions.append((said.index(f" {name} "), -len(name), index))
    return min(mentions)[2] if mentions else None


def choice(question: Question, reply: str) -> int | None:
    """The index of the option that a reply names first, or None."""
    return first_named(options(question), reply)
