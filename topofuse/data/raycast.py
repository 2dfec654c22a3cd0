"""Cubes, spheres and cylinders on a grey floor, seen through a pinhole camera: one ray per pixel, with shadows."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from topofuse.data.cameras import eye_of, project
from topofuse.data.scenes import COLORS

FIELD_OF_VIEW = math.radians(60)
NEAR = 1e-3
BACKGROUND, SHADOW = 155, 118
LIGHT = np.array([0.35, 0.55, 1.0]) / math.hypot(0.35, 0.55, 1.0)  # towards the sun


@dataclass(frozen=True)
class Solid:
    name: str
    shape: str
    color: str
    size: float
    world_position: tuple[float, float, float]  # of the centre; z is up


def intrinsics(size: int) -> np.ndarray:
    """Pixel (row, column) covers [column, column + 1] x [row, row + 1]."""
    focal = size / 2 / math.tan(FIELD_OF_VIEW / 2)
    return np.array([[focal, 0, size / 2], [0, focal, size / 2], [0, 0, 1]])


def intersect(solid: Solid, origin: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """The t at which origin + t * direction enters the solid, or inf. Both are (3, ...) and broadcast.

    Every shape is an intersection of slabs and one round part, so a ray is inside it between the latest entry and
    the earliest exit.
    """
    origin = origin - np.array(solid.world_position, np.float32)[:, None, None]
    round_axes = {"cube": 0, "cylinder": 2, "sphere": 3}[solid.shape]
    enter, leave = np.float32(0), np.float32(np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):  # a miss comes out as inf or NaN
        if round_axes:
            o, d = origin[:round_axes], direction[:round_axes]
            a, b, c = (d * d).sum(0), (o * d).sum(0), (o * o).sum(0) - solid.size**2
            root = np.sqrt(b * b - a * c)
            enter, leave = np.maximum(enter, (-b - root) / a), (-b + root) / a
        for o, d in zip(origin[round_axes:], direction[round_axes:], strict=True):
            near, far = (-solid.size - o) / d, (solid.size - o) / d
            enter, leave = np.maximum(enter, np.minimum(near, far)), np.minimum(leave, np.maximum(near, far))
    return np.where(enter < leave, enter, np.inf)


def shade(solid: Solid, points: np.ndarray) -> np.ndarray:
    """The colours (m, 3) of surface points (m, 3). Light wraps round, so that faces turned from it still differ."""
    normal = (points - solid.world_position) / solid.size
    if solid.shape == "cube":
        normal = np.sign(normal) * (np.abs(normal).argmax(1)[:, None] == np.arange(3))
    elif solid.shape == "cylinder":
        normal = np.where(normal[:, 2:] > np.hypot(normal[:, :1], normal[:, 1:2]), (0, 0, 1), normal * (1, 1, 0))
    return ((0.72 + 0.33 * normal @ LIGHT)[:, None] * COLORS[solid.color]).clip(0, 255).astype(np.uint8)


def window(corners: np.ndarray, camera: np.ndarray, size: int) -> tuple[slice, slice]:
    """The rows and columns in which the hull of these points can appear."""
    depth = corners @ camera[2, :3] + camera[2, 3] - NEAR
    ahead, behind = depth > 0, depth <= 0
    if not ahead.any():
        return slice(0), slice(0)
    share = (depth[ahead, None] / (depth[ahead, None] - depth[behind]))[..., None]  # cut the hull at the near plane
    cut = corners[ahead, None] + share * (corners[behind] - corners[ahead, None])
    x, y, _ = project(np.vstack([corners[ahead], cut.reshape(-1, 3)]), intrinsics(size), camera).T
    rows, columns = (slice(*np.clip([np.floor(v.min()), np.ceil(v.max())], 0, size).astype(int)) for v in (y, x))
    return rows, columns


def render(solids: list[Solid], camera: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One frame (size, size, 3), its mask, and its depth along the camera's axis, which is inf above the horizon.

    Rays are cast only where an object or its shadow can fall.
    """
    eye = eye_of(camera).astype(np.float32)[:, None, None]
    to_world = (camera[:3, :3].T @ np.linalg.inv(intrinsics(size))).astype(np.float32)[..., None, None]
    centres = np.arange(size, dtype=np.float32) + 0.5

    def rays(rows: slice, columns: slice) -> np.ndarray:  # (3, h, w), of camera depth 1, so that t is depth
        return to_world[:, 0] * centres[columns] + (to_world[:, 1] * centres[rows, None] + to_world[:, 2])

    image, mask = np.full((size, size, 3), BACKGROUND, np.uint8), np.zeros((size, size), np.uint8)
    depth = np.full((size, size), np.inf, np.float32)
    boxes = [solid.world_position + solid.size * np.array([*itertools.product((-1, 1), repeat=3)]) for solid in solids]
    for solid, box in zip(solids, boxes, strict=True):
        area = window(box - box[:, 2:] * LIGHT / LIGHT[2], camera, size)
        direction = rays(*area)
        floor = eye - direction * eye[2] / np.minimum(direction[2], -1e-6)
        dark = np.isfinite(intersect(solid, floor, LIGHT.astype(np.float32)[:, None, None])) & (direction[2] < -1e-6)
        image[area][dark] = SHADOW
    for index, (solid, box) in enumerate(zip(solids, boxes, strict=True)):
        area = window(box, camera, size)
        direction = rays(*area)
        t = intersect(solid, eye, direction)
        nearest = t < depth[area]
        depth[area][nearest], mask[area][nearest] = t[nearest], index + 1
        image[area][nearest] = shade(solid, (eye[:, 0] + direction[:, nearest] * t[nearest]).T)
    down = -(to_world[2, 0] * centres + (to_world[2, 1] * centres[:, None] + to_world[2, 2]))
    return image, mask, np.where((mask == 0) & (down > 1e-6), eye[2] / np.maximum(down, 1e-6), depth)
