"""An 8 x 8 grid over a picture, whose cells a question can point at without naming anything.

Columns are A to H from the left, and rows 1 to 8 from the top. A cell's index runs along the rows.
"""

import re
from itertools import pairwise, product

import numpy as np
from PIL import Image

KIND = "nearer_cell"
SIDE = 8
COLUMNS = "ABCDEFGH"
NAME = re.compile(rf"\b([{COLUMNS}])([1-{SIDE}])\b")
MOST_SPREAD = 1.22  # between the depths of a cell's quarters; beyond it the cell lies on an edge, and has no one depth


def name(cell: int) -> str:
    return f"{COLUMNS[cell % SIDE]}{cell // SIDE + 1}"


def question(first: int, second: int) -> str:
    return f"Is cell {name(first)} nearer than {name(second)}?"


def mentions(text: str) -> list[tuple[int, int]]:
    """In the text's order, the last character of each cell's name, and that cell."""
    return [(match.end() - 1, (int(match[2]) - 1) * SIDE + COLUMNS.index(match[1])) for match in NAME.finditer(text)]


def as_mask(size: tuple[int, int]) -> Image.Image:
    """For a picture of this (width, height), each pixel's cell + 1."""
    numbers = np.arange(1, SIDE**2 + 1, dtype=np.uint8).reshape(SIDE, SIDE)
    return Image.fromarray(numbers).resize(size, Image.Resampling.NEAREST)


def log_depths(depth: np.ndarray) -> np.ndarray:
    """Each cell's log depth less the picture's mean, (64,), or NaN. In the map, 0 and NaN stand for missing depth."""
    rows, columns = (pairwise(np.linspace(0, pixels, 2 * SIDE + 1).round().astype(int)) for pixels in depth.shape)
    medians = []
    for (top, bottom), (left, right) in product(rows, columns):
        quarter = depth[top:bottom, left:right]
        known = quarter[quarter > 0]
        medians.append(np.median(known) if 2 * known.size > quarter.size else np.nan)
    quarters = np.log(medians).reshape(SIDE, 2, SIDE, 2).transpose(0, 2, 1, 3).reshape(SIDE**2, 4)

    is_flat = np.ptp(quarters, axis=1) <= np.log(MOST_SPREAD)
    mean = np.nanmean(quarters) if is_flat.any() else 0
    return np.where(is_flat, quarters.mean(1) - mean, np.nan)
