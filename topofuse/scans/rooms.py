"""A scene's objects as questions see them: which can be named, and what VSI-Bench's definitions say about them."""

import math
import re
from collections.abc import Sequence

import numpy as np

from topofuse.data.scenes import is_structure, spoken
from topofuse.scans import boxes
from topofuse.scans.boxes import Box
from topofuse.scans.scan import Thing

# These are the labels that data sets give to what has no name.
UNASKED = {"object", "objects", "misc", "unknown", "unlabeled", "unlabelled", ""}

# For each level of direction question: (answer, from, to), in degrees anticlockwise from straight ahead.
SECTORS = {
    "easy": [("left", 0, 180), ("right", 180, 360)],
    "medium": [("left", 0, 135), ("right", 225, 360), ("back", 135, 225)],
    "hard": [("front-left", 0, 90), ("front-right", 270, 360), ("back-left", 90, 180), ("back-right", 180, 270)],
}


def _instances(names: dict[int, str]) -> dict[str, list[int]]:
    """The objects that have each name, for the names that are clear. "chair" is not, beside an "office chair"."""
    by_words: dict[str, list[int]] = {}
    for index, name in names.items():
        # Names that differ only in case or punctuation are one name, to a reader and to the scorer.
        words = " ".join(re.findall(r"[^\W_]+", name.casefold()))
        by_words.setdefault(words, []).append(index)
    endings: set[str] = set()
    for words in by_words:
        parts = words.split()
        endings.update(" ".join(parts[start:]) for start in range(1, len(parts)))

    clear = {}
    for words, indices in by_words.items():
        if words not in UNASKED and words not in endings and not is_structure(words):
            clear[spoken(names[indices[0]])] = indices
    return clear


class Room:
    """Objects are known by their index. `complete` says whether every instance of each name is among them."""

    def __init__(self, objects: Sequence[Thing], complete: bool = True) -> None:
        self.objects = objects
        self.complete = complete

        # Published scans list some objects twice, with the same name and box, and those count once.
        first: dict[str, int] = {}
        for index, thing in enumerate(objects):
            identity = repr(thing.as_json()) if thing.box else str(index)
            first.setdefault(identity, index)
        distinct = {index: objects[index] for index in first.values()}

        self.instances = _instances({index: thing.name for index, thing in distinct.items()})
        self.categories = _instances({index: thing.category or thing.name for index, thing in distinct.items()})
        self.unique = [indices[0] for indices in self.instances.values() if len(indices) == 1]
        self._gaps: dict[tuple[int, int], float] = {}

    def name(self, index: int) -> str:
        return spoken(self.objects[index].name)

    def centre(self, index: int) -> np.ndarray:
        return self.objects[index].position

    def has_box(self, index: int) -> bool:
        return self.objects[index].box is not None

    def box(self, index: int) -> Box:
        """An object without a box counts as the point at its centre."""
        return self.objects[index].box or Box(self.centre(index), np.zeros(3), np.eye(3))

    def centimetres(self, index: int) -> int:
        """An object's size: the longest side of its box."""
        return round(100 * float(self.box(index).size.max()))

    def gap(self, first: int, second: int) -> float:
        """The distance between the closest points of two objects' boxes."""
        pair = (min(first, second), max(first, second))
        if pair not in self._gaps:
            self._gaps[pair] = boxes.gap(self.box(pair[0]), self.box(pair[1]))
        return self._gaps[pair]

    def nearest(self, anchor: int, indices: Sequence[int]) -> int:
        return min(indices, key=lambda index: self.gap(anchor, index))

    def bearing(self, standing: int, facing: int, point: np.ndarray) -> float:
        """The floor angle to a point for someone who stands at one object and faces another, from 0 up to 360."""
        ahead = self.centre(facing) - self.centre(standing)
        towards = point - self.centre(standing)
        angle = math.atan2(towards[1], towards[0]) - math.atan2(ahead[1], ahead[0])
        return math.degrees(angle) % 360


def direction(bearing: float, level: str) -> tuple[str, float]:
    """The answer for this bearing, and how many degrees it is from becoming another."""
    for answer, start, end in SECTORS[level]:
        if start <= bearing <= end:
            return answer, min(bearing - start, end - bearing)
    raise ValueError(f"a bearing is from 0 to 360 degrees, not {bearing}")
