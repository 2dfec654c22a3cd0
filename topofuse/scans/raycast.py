"""Cubes, spheres and cylinders on a grey floor, seen through a pinhole camera: one ray per pixel, with shadows."""

import math
from dataclasses import dataclass

import numpy as np

from topofuse.data.cameras import eye_of
from topofuse.data.scenes import COLORS
from topofuse.scans.boxes import CORNER_SIGNS, image_window

FIELD_OF_VIEW = math.radians(60)
BACKGROUND = 155  # the grey of the floor and the sky
SHADOW = 118
LIGHT = np.array([0.35, 0.55, 1.0]) / math.hypot(0.35, 0.55, 1.0)  # towards the sun
LEVEL = 1e-6  # A ray that sinks more slowly than this never meets the floor.

# A shape is round in its first few axes, and lies between two planes in each of the others.
ROUND_AXES = {"cube": 0, "cylinder": 2, "sphere": 3}


@dataclass(frozen=True)
class Solid:
    name: str
    shape: str
    color: str
    size: float  # radius or half-edge
    world_position: tuple[float, float, float]  # of the centre; z is up


def intrinsics(size: int) -> np.ndarray:
    """Pixel (row, column) covers [column, column + 1] x [row, row + 1]."""
    focal = size / 2 / math.tan(FIELD_OF_VIEW / 2)
    return np.array([[focal, 0, size / 2], [0, focal, size / 2], [0, 0, 1]])


def intersect(solid: Solid, origin: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """The t at which origin + t * direction enters the solid, or inf. Both are (3, h, w), or broadcast to that.

    Every shape is an intersection of slabs and one round part, so a ray is inside it between the latest entry and
    the earliest exit.
    """
    origin = origin - np.array(solid.world_position, np.float32)[:, None, None]
    round_axes = ROUND_AXES[solid.shape]
    enter = np.float32(0)
    leave = np.float32(np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):  # A miss comes out as inf or NaN.
        if round_axes:
            # The ray meets the round surface where a t^2 + 2 b t + c = 0.
            start = origin[:round_axes]
            step = direction[:round_axes]
            a = (step * step).sum(0)
            b = (start * step).sum(0)
            c = (start * start).sum(0) - solid.size**2
            root = np.sqrt(b * b - a * c)
            enter = np.maximum(enter, (-b - root) / a)
            leave = (-b + root) / a
        for axis in range(round_axes, 3):
            one_side = (-solid.size - origin[axis]) / direction[axis]
            other_side = (solid.size - origin[axis]) / direction[axis]
            enter = np.maximum(enter, np.minimum(one_side, other_side))
            leave = np.minimum(leave, np.maximum(one_side, other_side))
    return np.where(enter < leave, enter, np.inf)


def shade(solid: Solid, points: np.ndarray) -> np.ndarray:
    """The colours (m, 3) of surface points (m, 3). Light wraps round, so that faces turned from it still differ."""
    normal = (points - solid.world_position) / solid.size  # For a sphere, this is the normal already.
    if solid.shape == "cube":
        face = np.abs(normal).argmax(1)
        normal = np.sign(normal) * np.eye(3)[face]
    elif solid.shape == "cylinder":
        on_lid = normal[:, 2:] > np.hypot(normal[:, :1], normal[:, 1:2])
        normal = np.where(on_lid, (0, 0, 1), normal * (1, 1, 0))
    brightness = 0.72 + 0.33 * normal @ LIGHT  # (m,)
    colors = brightness[:, None] * COLORS[solid.color]
    return colors.clip(0, 255).astype(np.uint8)


def render(solids: list[Solid], camera: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One frame (size, size, 3), its mask, and its depth along the camera's axis, which is inf above the horizon.

    Rays are cast only where an object or its shadow can fall.
    """
    eye = eye_of(camera).astype(np.float32)[:, None, None]  # (3, 1, 1)
    pixel_to_ray = camera[:3, :3].T @ np.linalg.inv(intrinsics(size))
    pixel_to_ray = pixel_to_ray.astype(np.float32)[..., None, None]  # (3, 3, 1, 1)
    centres = np.arange(size, dtype=np.float32) + 0.5

    def rays(rows: slice, columns: slice) -> np.ndarray:
        """Directions (3, h, w) in the world. Each gains 1 in depth, so that a ray's t is its depth."""
        return pixel_to_ray[:, 0] * centres[columns] + (pixel_to_ray[:, 1] * centres[rows, None] + pixel_to_ray[:, 2])

    image = np.full((size, size, 3), BACKGROUND, np.uint8)
    mask = np.zeros((size, size), np.uint8)
    depth = np.full((size, size), np.inf, np.float32)
    corners = [solid.world_position + solid.size * CORNER_SIGNS for solid in solids]  # (8, 3) each

    # A point of the floor is in shadow if its way to the sun leads through a solid.
    to_sun = LIGHT.astype(np.float32)[:, None, None]
    for solid, hull in zip(solids, corners, strict=True):
        shadow_of_hull = hull - hull[:, 2:] * LIGHT / LIGHT[2]
        area = image_window(shadow_of_hull, intrinsics(size), camera, size, size)
        direction = rays(*area)
        on_floor = eye - direction * eye[2] / np.minimum(direction[2], -LEVEL)
        dark = np.isfinite(intersect(solid, on_floor, to_sun)) & (direction[2] < -LEVEL)
        image[area][dark] = SHADOW

    # Each solid takes the pixels at which it is the nearest so far.
    for index, solid in enumerate(solids):
        area = image_window(corners[index], intrinsics(size), camera, size, size)
        direction = rays(*area)
        t = intersect(solid, eye, direction)
        nearest = t < depth[area]
        points = eye[:, 0] + direction[:, nearest] * t[nearest]  # (3, m)
        depth[area][nearest] = t[nearest]
        mask[area][nearest] = index + 1
        image[area][nearest] = shade(solid, points.T)

    # The other pixels show the floor, if their rays sink.
    rise = pixel_to_ray[2, 0] * centres + (pixel_to_ray[2, 1] * centres[:, None] + pixel_to_ray[2, 2])
    shows_floor = (mask == 0) & (-rise > LEVEL)
    floor_depth = eye[2] / np.maximum(-rise, LEVEL)
    return image, mask, np.where(shows_floor, floor_depth, depth)
