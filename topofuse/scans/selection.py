"""What an import keeps of its scans: the frames that become clips."""

import numpy as np

from topofuse.data.cameras import to_camera
from topofuse.media.images import spaced
from topofuse.scans.scan import Frame, Scan


def cut(scan: Scan, frames: int, clips: int) -> list[list[Frame]]:
    """Up to `clips` clips that share no frame. Each is spread evenly over one stretch of the scan."""
    if len(scan.frames) <= frames:
        return [scan.frames]
    usable = _facing_objects(scan, at_least=frames)
    chosen = []
    for stretch in np.array_split(usable, min(clips, len(usable) // frames)):
        numbers = stretch[spaced(len(stretch), frames)]
        chosen.append([scan.frames[number] for number in numbers])
    return chosen


def _facing_objects(scan: Scan, at_least: int) -> np.ndarray:
    """The numbers of the frames that have some object's centre in view. Poses tell that, so no pixels are read."""
    everything = np.arange(len(scan.frames))
    if not scan.objects:
        return everything
    centres = np.stack([thing.position for thing in scan.objects])  # (n, 3)

    # The principal point stands in for half the image's size, which only the image file knows.
    has_in_view = []
    for frame in scan.frames:
        in_camera = to_camera(centres, frame.world_to_camera)  # (n, 3)
        half_view = frame.intrinsics[:2, 2] / np.diag(frame.intrinsics)[:2]  # the tangents of the two half-angles
        inside = np.abs(in_camera[:, :2]) < in_camera[:, 2:] * half_view
        has_in_view.append(inside.all(1).any())
    facing = np.flatnonzero(has_in_view)
    if len(facing) >= at_least:
        return facing
    if not len(facing):
        return everything

    # They are too few for a clip, so the frames nearest to them in time fill it up.
    away = np.full(len(everything), len(everything))
    for number in facing:
        away = np.minimum(away, np.abs(everything - number))
    return np.sort(np.argsort(away, kind="stable")[:at_least])
