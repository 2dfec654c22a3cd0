"""Where each visual token is in the scene: the median 3D point of the pixels that feed it.

Axes: S frames, k pixels along one side of a token.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from topofuse.backbones.base import Backbone, Layout
from topofuse.common.errors import UserError
from topofuse.data.cameras import unproject
from topofuse.data.points import depth_at
from topofuse.data.scenes import Camera, Clip

SIDE = 24  # k: a token is measured on an even grid of this many of its pixels across and down

# The channels of a token's measurement.
WORLD = slice(0, 3)
DEPTH = 3
IMAGE = slice(4, 6)  # x and y, as fractions of the frame's longer side


def _feeding_pixels(backbone: Backbone, layout: Layout, axis: int, pixels: int) -> np.ndarray:
    """For each row (axis 0) or column of tokens, evenly spread rows or columns of the view that feed it: (cells, k)."""
    reached = backbone.footprint(layout, axis, pixels).double().cumsum(1).numpy()
    quantiles = (np.arange(SIDE) + 0.5) / SIDE
    return np.stack([np.searchsorted(row, quantiles * row[-1]) for row in reached])


def _source_pixels(backbone: Backbone, sizes: Sequence[tuple[int, int]], layout: Layout) -> list[np.ndarray]:
    """For each frame, the flat index of the pixels that feed each token, or -1 for padding: (rows, columns, k*k)."""
    views = backbone.numbered_views(sizes, layout.video)
    rows = _feeding_pixels(backbone, layout, 0, views[0].height)[:, None, :, None]
    columns = _feeding_pixels(backbone, layout, 1, views[0].width)[None, :, None, :]
    return [np.asarray(view)[rows, columns].reshape(*layout.grid, SIDE * SIDE) - 1 for view in views]


def _measure_pixels(source: np.ndarray, size: tuple[int, int], depth_map: np.ndarray, camera: Camera) -> np.ndarray:
    """The channels above for these pixels of one frame, (..., 6), with NaN for what is unknown."""
    pixels, depth = depth_at(source, size, depth_map)
    measured = np.concatenate([unproject(pixels, depth, *camera), depth[..., None], pixels / max(size)], -1)
    measured[source < 0] = np.nan
    return measured


def measure(
    backbone: Backbone, clip: Clip, frames: int | None, sizes: Sequence[tuple[int, int]], layout: Layout
) -> Tensor:
    """The channels above for every token: (slots, rows, columns, 6). A token whose depth is mostly missing is NaN.

    `sizes` has the (width, height) of each of `clip.frames(frames)`.
    """
    depth_maps = clip.depths(frames)
    cameras = clip.cameras(frames)
    if cameras is None:
        raise UserError(f"{clip.scene_file} needs a world_to_camera for every frame of trajectory {clip.trajectory}")
    sources = _source_pixels(backbone, sizes, layout)

    slots = []
    for first in range(0, layout.frames, layout.stride):
        members = range(first, min(first + layout.stride, layout.frames))
        by_frame = [_measure_pixels(sources[i], sizes[i], depth_maps[i], cameras[i]) for i in members]
        pixels = torch.from_numpy(np.concatenate(by_frame, 2))  # (rows, columns, pixels, 6)
        tokens = pixels.nanmedian(2).values
        tokens[pixels[..., DEPTH].isnan().double().mean(2) > 0.5] = torch.nan
        slots.append(tokens)
    return torch.stack(slots).float()


def draw(grid: Tensor, most: int, rng: np.random.Generator) -> Tensor:
    """The flat indices of up to `most` tokens that have a point, spread evenly over the slots."""
    has_point = grid[..., DEPTH].isfinite().flatten(1).numpy()  # (slots, cells)
    # The slots take turns, each giving its tokens in a random order. A random fraction settles who goes first.
    turn = np.full(has_point.shape, np.inf)
    for slot, cells in enumerate(has_point):
        turn[slot, cells] = rng.permutation(cells.sum()) + rng.random(cells.sum())
    chosen = np.argsort(turn.ravel(), kind="stable")[: min(most, has_point.sum())]
    return torch.from_numpy(np.sort(chosen))
