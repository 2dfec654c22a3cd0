"""Masks from boxes, and centres from masks, for scans that come with only one of the two."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from topofuse.common.errors import UserError
from topofuse.data.cameras import eye_of, unproject
from topofuse.media.images import spaced
from topofuse.scans import shots
from topofuse.scans.boxes import Box, image_window
from topofuse.scans.scan import Scan, Thing, rescaled
from topofuse.scans.shots import Shot

MARGIN = 0.02  # metres by which a depth point may miss its box, since a tight box has the surface on its faces
PLACING_FRAMES = 64  # enough frames to place the objects that they show
PLACING_POINTS = 2000  # most points of one object that are taken from one frame


# --- Rays and boxes ---


def box_rays(
    box: Box, x: np.ndarray, y: np.ndarray, intrinsics: np.ndarray, world_to_camera: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The eye (3, 1, 1) and the rays (3, h, w) through pixels x (1, w) and y (h, 1), in the box's own axes.

    The point at a pixel is eye + depth * ray.
    """
    eye = box.axes @ (eye_of(world_to_camera) - box.centre)
    to_box = box.axes @ world_to_camera[:3, :3].T @ np.linalg.inv(intrinsics)
    to_box = to_box.astype(np.float32)[..., None, None]  # (3, 3, 1, 1)
    rays = to_box[:, 0] * x + (to_box[:, 1] * y + to_box[:, 2])
    return eye.astype(np.float32)[:, None, None], rays


def crossing(eye: np.ndarray, rays: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The depths (h, w) at which each of `box_rays` enters and leaves a box. One that misses it leaves first."""
    half = (size / 2).astype(np.float32)[:, None, None]
    with np.errstate(divide="ignore", invalid="ignore"):  # A ray along a face gives inf or NaN, which compare well.
        one_side = (-half - eye) / rays
        other_side = (half - eye) / rays
    return np.minimum(one_side, other_side).max(0), np.maximum(one_side, other_side).min(0)


def _window_rays(
    box: Box, intrinsics: np.ndarray, world_to_camera: np.ndarray, size: tuple[int, int]
) -> tuple[tuple[slice, slice], np.ndarray, np.ndarray]:
    """The part of the image in which a box can appear, and `box_rays` for that part alone."""
    width, height = size
    rows, columns = image_window(box.corners(), intrinsics, world_to_camera, width, height)
    x = np.arange(width, dtype=np.float32)[None, columns] + 0.5
    y = np.arange(height, dtype=np.float32)[rows, None] + 0.5
    eye, rays = box_rays(box, x, y, intrinsics, world_to_camera)
    return (rows, columns), eye, rays


# --- Masks ---


def mask_of(shot: Shot, objects: Sequence[Thing]) -> np.ndarray:
    """The shot's own mask (height, width), or else one that is derived from the objects' boxes."""
    if shot.mask is not None:
        return shot.mask
    boxes = {index + 1: thing.box for index, thing in enumerate(objects) if thing.box is not None}
    if shot.depth is None:
        return _projected_boxes(shot, boxes)
    return shots.resized(_points_in_boxes(shot, shot.depth, boxes), shot.size)


def _projected_boxes(shot: Shot, boxes: dict[int, Box]) -> np.ndarray:
    """Each pixel goes to the first box that its ray enters."""
    width, height = shot.size
    mask = np.zeros((height, width), np.uint16)
    nearest = np.full((height, width), np.inf, np.float32)
    for value, box in boxes.items():
        window, eye, rays = _window_rays(box, shot.intrinsics, shot.world_to_camera, shot.size)
        enter, leave = crossing(eye, rays, box.size)
        wins = (enter > 0) & (enter <= leave) & (enter < nearest[window])
        nearest[window][wins] = enter[wins]
        mask[window][wins] = value
    return mask


def _points_in_boxes(shot: Shot, depth: np.ndarray, boxes: dict[int, Box]) -> np.ndarray:
    """Each depth point goes to the smallest box that holds it, so that a pillow is not lost to its bed."""
    height, width = depth.shape
    intrinsics = rescaled(shot.intrinsics, shot.size, (width, height))
    depth = np.ascontiguousarray(depth)
    mask = np.zeros((height, width), np.uint16)
    largest_first = sorted(boxes, key=lambda value: -boxes[value].size.prod())
    for value in largest_first:
        box = _catchment(boxes[value])
        window, eye, rays = _window_rays(box, intrinsics, shot.world_to_camera, (width, height))
        inside = depth[window] > 0
        for axis in range(3):
            along = eye[axis] + depth[window] * rays[axis]
            inside &= np.abs(along) <= float(box.size[axis] / 2)
        mask[window][inside] = value
    return mask


def _catchment(box: Box) -> Box:
    """The box, grown by the margin on all sides but the bottom. That is raised, to leave out what it stands on."""
    vertical = int(np.abs(box.axes[:, 2]).argmax())
    up = box.axes[vertical] * np.sign(box.axes[vertical, 2])
    size = box.size + 2 * MARGIN
    if box.size[vertical] < 4 * MARGIN:  # A rug would have nothing left.
        return Box(box.centre, size, box.axes)
    size[vertical] = box.size[vertical]
    return Box(box.centre + MARGIN * up, size, box.axes)


# --- Centres ---


def with_centres(scan: Scan) -> Scan:
    """The scan, with each object that has no centre placed at the median of its masked depth points."""
    has_masks = any(frame.mask is not None for frame in scan.frames)
    for index, thing in enumerate(scan.objects):
        if not has_masks and (thing.box is None or thing.centre is None):
            raise UserError(f"object {index} ({thing.name}) needs a mask, or a box with a centre and a size")

    objects = list(scan.objects)
    for index, parts in _masked_points(scan).items():
        thing = objects[index]
        if not parts:
            raise UserError(f"object {index} ({thing.name}) has no centre, and no frame has depth under its mask")
        centre = np.median(np.concatenate(parts), axis=0)
        box = None if thing.box is None else replace(thing.box, centre=centre)
        objects[index] = replace(thing, centre=centre, box=box)
    return replace(scan, objects=objects)


def _masked_points(scan: Scan) -> dict[int, list[np.ndarray]]:
    """For each object without a centre, its world points (m, 3) in each frame that was read and shows it."""
    points: dict[int, list[np.ndarray]] = {}
    for index, thing in enumerate(scan.objects):
        if thing.centre is None:
            points[index] = []
    usable = [frame for frame in scan.frames if frame.mask is not None and frame.depth is not None]
    if not points or not usable:
        return points

    # Evenly spaced frames come first. The others are read only while some object has not been found.
    first = spaced(len(usable), PLACING_FRAMES)
    others = sorted(set(range(len(usable))) - set(first))
    for done, number in enumerate(first + others):
        wanted = [index for index in points if done < len(first) or not points[index]]
        if not wanted:
            break
        shot = shots.load(scan, usable[number])
        for index in wanted:
            found = _points_under(shot, index + 1)
            if len(found):
                points[index].append(found)
    return points


def _points_under(shot: Shot, value: int) -> np.ndarray:
    assert shot.mask is not None and shot.depth is not None
    depth = shots.resized(shot.depth, shot.size)
    rows, columns = np.nonzero((shot.mask == value) & (depth > 0))
    kept = spaced(len(rows), PLACING_POINTS)
    pixels = np.column_stack([columns[kept], rows[kept]]) + 0.5
    return unproject(pixels, depth[rows[kept], columns[kept]], shot.intrinsics, shot.world_to_camera)
