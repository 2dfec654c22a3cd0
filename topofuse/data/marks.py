"""Lettered circles drawn on a picture, at which a question can point, as in BLINK's Relative Depth.

A mark's index is its letter's, and its point is (x, y) in fractions of the picture.
"""

import re

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from topofuse.data.options import CHOOSE, lettered

KIND = "nearer_mark"
LETTERS = "ABCDEF"
NAMES = re.compile(rf"labeled by ([{LETTERS}]) and ([{LETTERS}])\b")
OPTIONS = ("A", "B")  # of every question: the mark that it names first, and the other
UNIT = 1 / 500  # of the picture's longer side
RADIUS = 6.25  # units, on average
LIFT = 23.5  # units from a circle up to its label, on average
GAP = 48  # units between two marks, so that no label hides another's circle
MOST_SPREAD = 1.1  # between the depths under a circle; beyond it the mark lies on an edge
TRIES = 200


def _choices(first: int, second: int) -> list[str]:
    return [f"{LETTERS[mark]} is closer" for mark in (first, second)]


def question(first: int, second: int) -> str:
    """BLINK's words, with the options as --benchmark custom lists them."""
    text = f"Two points are circled on the image, labeled by {LETTERS[first]} and {LETTERS[second]} beside each circle."
    return f"{text} Which point is closer to the camera?\nOptions:\n{lettered(_choices(first, second))}{CHOOSE}"


def mentions(text: str) -> list[tuple[int, int]]:
    """Where each of the two letters first stands, and its mark."""
    match = NAMES.search(text)
    return [(match.start(group), LETTERS.index(match[group])) for group in (1, 2)] if match else []


def choices(text: str) -> list[str]:
    """What OPTIONS stand for in this question. A question in other words has none."""
    named = [mark for _, mark in mentions(text)]
    return _choices(*named) if named and text == question(*named) else []


def labels(size: tuple[int, int], points: np.ndarray) -> np.ndarray:
    """Where the marks' letters are, in a picture of this (width, height)."""
    return points - (0, LIFT * UNIT * max(size) / size[1])


def as_mask(size: tuple[int, int], points: np.ndarray) -> Image.Image:
    """For a picture of this (width, height), a point's index + 1 in a square as large as a circle."""
    mask = Image.new("L", size)
    reach = RADIUS * UNIT * max(size)
    for number, (x, y) in enumerate(points * size, 1):
        ImageDraw.Draw(mask).rectangle((x - reach, y - reach, x + reach, y + reach), fill=number)
    return mask


def _under(depth: np.ndarray, point: np.ndarray) -> np.ndarray:
    column, row = (point * depth.shape[::-1]).astype(int)
    reach = round(4 * UNIT * max(depth.shape))
    return depth[max(row - reach, 0) : row + reach + 1, max(column - reach, 0) : column + reach + 1]


def scatter(depth: np.ndarray, rng: Generator) -> np.ndarray | None:
    """For each letter, a random point that has one depth: (letters, 2). None where the map has too few of those."""
    units = np.array(depth.shape[::-1]) / (UNIT * max(depth.shape))  # the picture's width and height
    points: list[np.ndarray] = []
    for point in rng.uniform((0.02, 0.08), 0.98, (TRIES, 2)).round(4):
        is_whole = all(point * units >= (RADIUS, LIFT + RADIUS)) and all((1 - point) * units >= RADIUS)
        under = _under(depth, point)
        is_free = all(np.linalg.norm((point - other) * units) >= GAP for other in points)
        if is_whole and is_free and under.min() > 0 and under.max() <= MOST_SPREAD * under.min():
            points.append(point)
        if len(points) == len(LETTERS):
            return rng.permutation(np.stack(points))
    return None


def log_depths(depth: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Each mark's log depth less the picture's mean. In the map, 0 and NaN stand for missing depth."""
    return np.log([np.median(_under(depth, point)) for point in points]) - np.log(depth[depth > 0]).mean()


def drawn(picture: Image.Image, points: np.ndarray, rng: Generator) -> Image.Image:
    """A red circle at each point, under a white letter on black. Their size varies from picture to picture."""
    unit = UNIT * max(picture.size)
    radius = (RADIUS + rng.uniform(-0.75, 0.75)) * unit
    line = max(round(rng.uniform(1.6, 3.2) * unit), 1)
    lift = (LIFT + rng.uniform(-2.5, 2.5)) * unit
    size = rng.uniform(12, 18) * unit  # of the letters
    half_height = rng.uniform(0.55, 0.7) * size
    weight = rng.uniform(0, 0.3) * unit
    font = ImageFont.load_default(max(size, 1))

    marked = picture.copy()
    pen = ImageDraw.Draw(marked)
    for letter, (x, y) in zip(LETTERS, points * picture.size, strict=False):
        pen.circle((x, y), radius, outline="red", width=line)
        pen.rectangle((x - size / 2, y - lift - half_height, x + size / 2, y - lift + half_height), fill="black")
        pen.text((x, y - lift), letter, "white", font, anchor="mm", stroke_width=weight)
    return marked
