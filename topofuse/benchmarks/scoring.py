"""The scoring that benchmarks share: of one reply, of a guess, and the average of several figures."""

import re
import statistics
from collections.abc import Iterable
from string import ascii_uppercase as LETTERS

import numpy as np

from topofuse.benchmarks import replies
from topofuse.benchmarks.item import Item, Scored
from topofuse.data import meaning

MOTION_TASK = "view_change_infer"  # the task of SPAR-Bench whose answer is a camera motion
NO_MOTION = "move_left:0"


def by_letter(item: Item, letter: str | None) -> Scored:
    """Right or wrong. A reply counts as read if its letter names one of the options."""
    offered = tuple(LETTERS[: len(item.options)])
    return float(letter == item.answer.upper()), letter in offered


def by_number(item: Item, value: float | None) -> Scored:
    if value is None:
        return 0.0, False
    return replies.relative_accuracy(value, float(item.answer)), True


def by_motion(item: Item, reply: str) -> Scored:
    """The mean relative accuracy over the five axes of a camera motion."""
    predicted = replies.motion(reply)
    true = replies.motion(item.answer)
    if predicted is None or true is None:
        return 0.0, False
    # The roles are swapped, as in SPAR-Bench's public code: the error is relative to the prediction.
    accuracies = map(replies.relative_accuracy, true, predicted)
    return statistics.mean(accuracies), True


def _by_meaning(answer: str, reply: str) -> Scored:
    """A quantity gets its mean relative accuracy, and words are right or wrong."""
    true = meaning.quantity(answer)
    if true is None:
        return float(meaning.says(reply, answer)), bool(reply.strip())
    said = meaning.first_quantity(reply)
    value = said.in_unit_of(true) if said else None
    if value is None:
        return 0.0, False
    return replies.relative_accuracy(value, true.value), True


def score_leniently(item: Item, reply: str) -> Scored:
    """Score what a person would take the reply to mean. The gap to the official score is the cost of its format."""
    if tagged := re.search(r"(?is)<answer>(.*?)(</answer>|$)", reply):
        reply = tagged[1].strip()
    if item.options:
        return by_letter(item, replies.lenient_letter(reply, item.options))
    if item.task == MOTION_TASK:
        without_spaces = re.sub(r"\s", "", reply)
        return by_motion(item, without_spaces.rstrip("."))
    return max(_by_meaning(answer, reply) for answer in (item.answer, *item.also_right))


def average(values: Iterable[np.ndarray]) -> np.ndarray:
    """The plain mean of those figures that are not NaN, so that a subset which lacks a task still has a score."""
    stacked = np.stack(list(values))
    with np.errstate(invalid="ignore"):
        return np.nansum(stacked, 0) / np.isfinite(stacked).sum(0)
