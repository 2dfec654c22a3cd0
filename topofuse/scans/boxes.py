"""Oriented 3D boxes: their corners, the gap between two of them, and where one can appear in an image."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from topofuse.common.json_files import Json
from topofuse.data.cameras import project

CORNER_SIGNS = np.array(list(itertools.product((-1, 1), repeat=3)))  # (8, 3)
NEAR = 1e-3  # A camera sees nothing that is closer than this.


@dataclass(frozen=True)
class Box:
    centre: np.ndarray  # (3,)
    size: np.ndarray  # (3,): full lengths along the box's own axes
    axes: np.ndarray  # (3, 3): each row is one of the box's axes, in the world

    def corners(self) -> np.ndarray:
        return self.centre + (CORNER_SIGNS * self.size / 2) @ self.axes  # (8, 3)

    def as_json(self) -> Json:
        return {"centre": self.centre.tolist(), "size": self.size.tolist(), "axes": self.axes.tolist()}

    @classmethod
    def from_json(cls, stored: Json) -> "Box":
        return cls(np.array(stored["centre"]), np.array(stored["size"]), np.array(stored["axes"]))


def yaw_axes(yaw: float) -> np.ndarray:
    """The axes (3, 3) of an upright box that is turned anticlockwise from x by `yaw` radians."""
    cos = math.cos(yaw)
    sin = math.sin(yaw)
    return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def fit_upright(points: np.ndarray) -> Box:
    """The upright box round these points (n, 3) that has the smallest footprint, to within half a degree."""
    yaws = np.radians(np.arange(0, 90, 0.5))
    areas = []
    for yaw in yaws:
        on_floor = yaw_axes(yaw)[:2] @ points.T  # (2, n)
        areas.append(np.ptp(on_floor, axis=1).prod())

    # A round object fits equally well at every yaw. Taking the first near-best one keeps rounding from deciding.
    near_best = np.array(areas) <= 1.001 * min(areas)
    axes = yaw_axes(yaws[near_best.argmax()])
    local = points @ axes.T
    middle = (local.min(0) + local.max(0)) / 2
    return Box(middle @ axes, np.ptp(local, axis=0), axes)


def gap(first: Box, second: Box) -> float:
    """The distance between the closest points of two boxes, which is 0 where they touch or overlap."""
    from scipy.optimize import lsq_linear  # SciPy is too slow to import for --help.

    # A point of a box is its centre plus a mix of its half-edges, with weights from -1 to 1. The closest pair of
    # points is therefore a least-squares problem in six bounded weights.
    first_edges = first.axes.T * first.size / 2  # (3, 3)
    second_edges = second.axes.T * second.size / 2
    edges = np.hstack([first_edges, -second_edges])  # (3, 6)
    solution = lsq_linear(edges, second.centre - first.centre, bounds=(-1, 1), method="bvls", max_iter=100)
    return float(np.linalg.norm(solution.fun))


def image_window(
    corners: np.ndarray, intrinsics: np.ndarray, world_to_camera: np.ndarray, width: int, height: int
) -> tuple[slice, slice]:
    """The rows and columns in which the hull of these points (n, 3) can appear."""
    depth = corners @ world_to_camera[2, :3] + world_to_camera[2, 3] - NEAR
    ahead = depth > 0
    behind = depth <= 0
    if not ahead.any():
        return slice(0), slice(0)

    # A point behind the camera has no projection, so the hull is cut where it crosses the near plane.
    fraction = depth[ahead, None] / (depth[ahead, None] - depth[behind])  # (ahead, behind)
    crossings = corners[ahead, None] + fraction[..., None] * (corners[behind] - corners[ahead, None])
    outline = np.vstack([corners[ahead], crossings.reshape(-1, 3)])
    pixels = project(outline, intrinsics, world_to_camera)
    return _span(pixels[:, 1], height), _span(pixels[:, 0], width)


def _span(positions: np.ndarray, length: int) -> slice:
    start = np.clip(np.floor(positions.min()), 0, length)
    stop = np.clip(np.ceil(positions.max()), 0, length)
    return slice(int(start), int(stop))
