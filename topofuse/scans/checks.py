"""Whether a scan's poses, intrinsics, depth and objects fit together and, if they do not, the likely cause.

Each measure scores a few thinned-out frames from 0 to 1. Where a score is low, the usual mistakes are undone one at
a time, and the one that mends it is named. Nothing is corrected: that is for whoever knows the capture.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from topofuse.data.cameras import project, to_camera, unproject
from topofuse.scans import shots
from topofuse.scans.masks import box_rays, crossing
from topofuse.scans.scan import Scan, Thing, rescaled
from topofuse.scans.shots import Shot

PREVIEWS = 32  # most frames of a scan that are looked at
WIDTH = 64  # pixels along the longer side of a thinned-out frame
LEAST_PIXELS = 12  # of those, for an object or an overlap to count
SAME_SIDE = 0.5  # the least cosine between the axes of two cameras that see the same surfaces
LOW = 0.3  # A score below this is always a fault.
SUSPECT = 0.66  # A score below this is one if undoing a mistake mends it.
MENDED = 0.25  # An undone mistake is named if it raises the score by this much.
USUAL_DEPTH = (0.2, 50.0)  # metres, for a scan's median
USUAL_SIZE = (0.02, 30.0)  # metres, for the median of the boxes' longest sides
DEPTH_FACTORS = (1000, 100, 10, 5, 4, 2, 0.5, 0.25, 0.2, 0.1, 0.01, 0.001)
LINE_STEP = 8  # thinned-out pixels between the five that are tested for lying on one plane
FLAT_WITHIN = 0.005  # the fraction of their depth by which they may miss it
EMPTY_DEPTH = "the depth files hold no depth. Likely cause: every value is 0 or 65535, which mean missing"
OPENGL = np.diag([1.0, -1, -1, 1])


@dataclass(frozen=True)
class Preview:
    """A frame as the files gave it, thinned out to (h, w) pixels."""

    image_size: tuple[int, int]  # (width, height) before thinning
    exif_turns: int  # clockwise quarter turns, from what a viewer shows to the pixels that were calibrated
    size: tuple[int, int]  # (w, h)
    intrinsics: np.ndarray  # (3, 3), in the thinned-out pixels
    world_to_camera: np.ndarray
    depth: np.ndarray | None
    mask: np.ndarray | None


Measure = Callable[[Sequence[Preview], Sequence[Thing]], float | None]  # None means that there is no evidence.


def preview_of(shot: Shot) -> Preview:
    scale = min(WIDTH / max(shot.size), 1)
    size = (max(round(shot.size[0] * scale), 1), max(round(shot.size[1] * scale), 1))
    return Preview(
        image_size=shot.size,
        exif_turns=shot.turns,
        size=size,
        intrinsics=rescaled(shot.intrinsics, shot.size, size),
        world_to_camera=shot.world_to_camera,
        depth=None if shot.depth is None else shots.resized(shot.depth, size),
        mask=None if shot.mask is None else shots.resized(shot.mask, size),
    )


def diagnose(scan: Scan, previews: Sequence[Preview]) -> str | None:
    """What is wrong with a scan. One mistake upsets several checks, so only the first that fails speaks."""
    for check in CHECKS:
        fault = check(scan, previews)
        if fault:
            return fault
    return None


def has_empty_depth(previews: Sequence[Preview]) -> bool:
    depths = [preview.depth for preview in previews if preview.depth is not None]
    return bool(depths) and not any(depth.any() for depth in depths)


# --- Measures of fit ---


def _depths_through(thing: Thing, preview: Preview, grown: float) -> tuple[np.ndarray, np.ndarray]:
    """Where each pixel's ray enters and leaves the object's box, grown by this many metres: (h, w) twice."""
    assert thing.box is not None
    x = np.arange(preview.size[0])[None] + 0.5
    y = np.arange(preview.size[1])[:, None] + 0.5
    eye, rays = box_rays(thing.box, x, y, preview.intrinsics, preview.world_to_camera)
    enter, leave = crossing(eye, rays, thing.box.size + 2 * grown)
    return np.maximum(enter, 0), leave


def _sightings(previews: Sequence[Preview], objects: Sequence[Thing]) -> Iterator[tuple[Preview, Thing, np.ndarray]]:
    """Each object in each given mask that shows it well, with its pixels (h, w)."""
    for preview in previews:
        if preview.mask is None:
            continue
        pixels = np.bincount(preview.mask.ravel())[1:]
        for index in np.flatnonzero(pixels >= LEAST_PIXELS).tolist():
            yield preview, objects[index], preview.mask == index + 1


def _centres_on_masks(previews: Sequence[Preview], objects: Sequence[Thing]) -> float | None:
    """How often an object projects onto its mask. The centre of a half-hidden one need not, so its box may do."""
    hits = []
    for preview, thing, pixels in _sightings(previews, objects):
        if thing.box is None:
            hits.append(_centre_is_near(thing, preview, pixels))
        else:
            enter, leave = _depths_through(thing, preview, grown=0.1)
            hits.append(bool((enter < leave)[pixels].mean() > 0.6))
    return float(np.mean(hits)) if hits else None


def _centre_is_near(thing: Thing, preview: Preview, pixels: np.ndarray) -> bool:
    if to_camera(thing.position, preview.world_to_camera)[2] <= 0:
        return False
    centre = project(thing.position[None], preview.intrinsics, preview.world_to_camera)[0, :2]
    places = np.argwhere(pixels)[:, ::-1]  # (m, 2), as x and y
    low = places.min(0)
    high = places.max(0) + 1
    slack = (high - low).max() / 2

    # Where the frame cuts the object off, its centre may be anywhere beyond that edge.
    above_low = (centre > low - slack) | (low == 0)
    below_high = (centre < high + slack) | (high == preview.size)
    return bool((above_low & below_high).all())


def _depth_in_boxes(previews: Sequence[Preview], objects: Sequence[Thing]) -> float | None:
    """The fraction of the boxes in view that hold a surface in some frame. It serves where no masks are given."""
    with_depth = [preview for preview in previews if preview.depth is not None and preview.mask is None]
    boxed = [thing for thing in objects if thing.box is not None]
    if not with_depth or not boxed:
        return None
    filled = []
    for thing in boxed[:: len(boxed) // 32 + 1]:
        fractions = []
        for preview in with_depth:
            assert preview.depth is not None
            if to_camera(thing.position, preview.world_to_camera)[2] <= 0:
                continue
            enter, leave = _depths_through(thing, preview, grown=0.03)
            in_view = (enter < leave) & (preview.depth > 0)
            if in_view.sum() >= LEAST_PIXELS:
                inside = (enter <= preview.depth) & (preview.depth <= leave)
                fractions.append(inside[in_view].mean())
        if fractions:
            filled.append(max(fractions) > 0.1)  # Real objects fill little of their boxes, and hide each other.
    return float(np.mean(filled)) if filled else None


def _depth_between_frames(previews: Sequence[Preview], objects: Sequence[Thing]) -> float | None:
    """How often the next frame finds a surface where this frame put one. It needs no objects."""
    with_depth = [preview for preview in previews if preview.depth is not None]
    scores = []
    for preview, following in itertools.pairwise(with_depth):
        assert preview.depth is not None and following.depth is not None
        rows, columns = np.nonzero(preview.depth)
        pixels = np.column_stack([columns, rows]) + 0.5
        points = unproject(pixels, preview.depth[rows, columns], preview.intrinsics, preview.world_to_camera)
        points = points[to_camera(points, following.world_to_camera)[:, 2] > 1e-6]
        landed = project(points, following.intrinsics, following.world_to_camera)  # (m, 3)
        landed = landed[((landed[:, :2] >= 0) & (landed[:, :2] < following.size)).all(1)]

        found = following.depth[landed[:, 1].astype(int), landed[:, 0].astype(int)]
        known = found > 0
        if preview.world_to_camera[2, :3] @ following.world_to_camera[2, :3] < SAME_SIDE:
            known = landed[:, 2] < 1.05 * found  # From another side, most points are hidden behind what is found.
        if known.sum() >= max(0.1 * len(rows), LEAST_PIXELS):
            scores.append(np.mean(np.abs(landed[known, 2] / found[known] - 1) < 0.05))
    return float(np.mean(scores)) if scores else None


def _anything_in_view(previews: Sequence[Preview], objects: Sequence[Thing]) -> float | None:
    """Whether any object is in front of any camera and inside its frame. Boxes alone allow no better test."""
    if not objects or any(preview.mask is not None for preview in previews):
        return None
    for thing in objects:
        for preview in previews:
            enter, leave = _depths_through(thing, preview, grown=0.1)
            if (enter < leave).any():
                return 1.0
    return 0.0


MEASURES: dict[str, Measure] = {
    "the objects' centres miss their masks": _centres_on_masks,
    "the boxes miss the surfaces that the depth shows": _depth_in_boxes,
    "neighbouring frames disagree on where surfaces are": _depth_between_frames,
    "no object is in view": _anything_in_view,
}


# --- The usual mistakes ---


def _undone(scan: Scan, preview: Preview) -> dict[str, Preview]:
    """The preview with each mistake undone, by a description of the mistake."""
    pose = preview.world_to_camera
    inverse = np.linalg.inv(pose @ scan.levelling) @ np.linalg.inv(scan.levelling)  # of the matrix in the file
    opposite = "the poses are inverted: camera_to_world and world_to_camera are swapped"
    opengl = "the cameras have OpenGL's axes: negate the second and third columns of camera_to_world"
    mended = {
        opposite: replace(preview, world_to_camera=inverse),
        opengl: replace(preview, world_to_camera=OPENGL @ pose),
        f"{opposite}, and {opengl}": replace(preview, world_to_camera=OPENGL @ inverse),
    }
    if preview.depth is not None:
        for factor in DEPTH_FACTORS:
            mended[_wrong_unit(scan, factor)] = replace(preview, depth=preview.depth * factor)
    for factor in (2, 0.5):
        cause = f"the focal length in the intrinsics should be about {factor:g} times as long"
        mended[cause] = replace(preview, intrinsics=preview.intrinsics @ np.diag([factor, factor, 1]))
    return mended


def _wrong_unit(scan: Scan, factor: float) -> str:
    return f"depth_unit should be about {scan.depth_unit * factor:.2g}, or poses and objects are not in metres"


def _likely_cause(scan: Scan, previews: Sequence[Preview], measure: Measure, score: float) -> str:
    """The mistakes whose undoing mends this score, or an empty text."""
    trials: dict[str, list[Preview]] = {}
    for preview in previews:
        for cause, mended in _undone(scan, preview).items():
            trials.setdefault(cause, []).append(mended)

    scores = {}
    for cause, mended_previews in trials.items():
        mended_score = measure(mended_previews, scan.objects)
        if mended_score is not None and mended_score > max(score + MENDED, 0.5):
            scores[cause] = mended_score

    # Two mistakes can look the same, above all in a single view. The commoner one is named first.
    best = [cause for cause in scores if scores[cause] > max(scores.values()) - 0.02]
    return "; or ".join(best[:2])


# --- Checks, each of which returns a fault or None ---


def _check_intrinsics(scan: Scan, previews: Sequence[Preview]) -> str | None:
    preview = previews[0]
    place = preview.intrinsics[:2, 2] / preview.size  # The middle of the image is (0.5, 0.5).
    if np.abs(place - 0.5).max() < 0.15:
        return None
    width, height = preview.image_size
    meant_width, meant_height = 2 * place * preview.image_size
    return (
        f"the principal point is far from the middle of the image. Likely cause: the intrinsics are for about "
        f"{meant_width:.0f} x {meant_height:.0f} pixels, and the image has {width} x {height}"
    )


def _check_lengths(scan: Scan, previews: Sequence[Preview]) -> str | None:
    sizes = [thing.box.size.max() for thing in scan.objects if thing.box is not None]
    if sizes and not USUAL_SIZE[0] <= np.median(sizes) <= USUAL_SIZE[1]:
        return f"a typical box is {np.median(sizes):.3g} m long. Likely cause: poses and objects are not in metres"

    depths = [preview.depth[preview.depth > 0] for preview in previews if preview.depth is not None]
    if not depths:
        return None
    known = np.concatenate(depths)
    if not len(known):  # The import itself needs depth only to derive masks.
        return EMPTY_DEPTH if scan.objects and all(preview.mask is None for preview in previews) else None
    if not USUAL_DEPTH[0] <= np.median(known) <= USUAL_DEPTH[1]:
        return (
            f"the median depth is {np.median(known):.3g} m. Likely cause: depth_unit, which is {scan.depth_unit:g}, "
            "is not the metres that a value of 1 stands for"
        )
    return None


def _flat_lines(depth: np.ndarray) -> np.ndarray:
    """For each line of five pixels, across or down, whether it lies on a plane. There, 1 / depth changes evenly."""
    inverse = 1 / np.where(depth > 0, depth, np.nan)
    flat = [np.zeros(0, bool)]
    for plane in (inverse, inverse.T):
        if len(plane) > 4 * LINE_STEP:
            lines = sliding_window_view(plane, 4 * LINE_STEP + 1, axis=0)[..., ::LINE_STEP]  # (rows, columns, 5)
            even = np.linspace(lines[..., 0], lines[..., -1], 5, axis=-1)
            flat.append((np.abs(lines / even - 1) < FLAT_WITHIN).all(-1).ravel())
    return np.concatenate(flat)


def _check_depth_axis(scan: Scan, previews: Sequence[Preview]) -> str | None:
    """Distances along the rays bend every wall and floor, which are flat again once those are turned into depth."""
    lines = 0
    flat_as_given = 0
    flat_if_mended = 0
    for preview in previews:
        if preview.depth is None:
            continue
        rows, columns = np.indices(preview.depth.shape) + 0.5
        rays = np.stack([columns, rows, np.ones_like(rows)], -1) @ np.linalg.inv(preview.intrinsics).T  # (h, w, 3)
        as_given = _flat_lines(preview.depth)
        mended = _flat_lines(preview.depth / np.linalg.norm(rays, axis=-1))
        lines += len(as_given)
        flat_as_given += int(as_given.sum())
        flat_if_mended += int(mended.sum())
    if flat_if_mended <= max(0.01 * lines, 5 * flat_as_given, LEAST_PIXELS):
        return None
    return (
        "flat surfaces bulge towards the camera. Likely cause: the depth is the distance along each ray, and must be "
        "that along the camera's axis; divide it by the length of ((x - cx) / fx, (y - cy) / fy, 1)"
    )


def _check_usual_mistakes(scan: Scan, previews: Sequence[Preview]) -> str | None:
    for symptom, measure in MEASURES.items():
        score = measure(previews, scan.objects)
        if score is not None and score < SUSPECT:
            cause = _likely_cause(scan, previews, measure, score)
            if cause:
                return f"{symptom}. Likely cause: {cause}"
    return None


def _check_fit(scan: Scan, previews: Sequence[Preview]) -> str | None:
    for symptom, measure in MEASURES.items():
        score = measure(previews, scan.objects)
        if score is not None and score < LOW:
            return f"{symptom}. No usual mistake explains it: check that poses, objects and files belong together"
    return None


def _check_depth_scale(scan: Scan, previews: Sequence[Preview]) -> str | None:
    """Compares the depth under each given mask with how far away its object is."""
    factors = []
    for preview, thing, pixels in _sightings(previews, scan.objects):
        if preview.depth is None or not preview.depth[pixels].any():
            continue
        measured = np.median(preview.depth[pixels & (preview.depth > 0)])
        expected = to_camera(thing.position, preview.world_to_camera)[2]
        if thing.box is not None:  # The surface may be anywhere within the box.
            corners = to_camera(thing.box.corners(), preview.world_to_camera)[:, 2]
            expected = np.clip(measured, corners.min(), corners.max())
        factors.append(expected / measured)
    if not factors or 0.7 < np.median(factors) < 1.45:
        return None
    cause = _wrong_unit(scan, float(np.median(factors)))
    return f"the depth under the masks does not match the objects' distances. Likely cause: {cause}"


def _check_box_sizes(scan: Scan, previews: Sequence[Preview]) -> str | None:
    """Some tools give half of a box's lengths. Its mask then reaches far beyond it."""
    as_given: list[float] = []
    doubled: list[float] = []
    for preview, thing, pixels in _sightings(previews, scan.objects):
        if thing.box is None:
            continue
        larger = replace(thing, box=replace(thing.box, size=2 * thing.box.size))
        for covered, version in ((as_given, thing), (doubled, larger)):
            enter, leave = _depths_through(version, preview, grown=0)
            covered.append((enter < leave)[pixels].mean())
    if as_given and np.median(as_given) < 0.5 and np.median(doubled) > 0.85:
        return (
            "the masks reach far beyond their boxes. Likely cause: 'size' holds half lengths, and must hold whole ones"
        )
    return None


def _check_up(scan: Scan, previews: Sequence[Preview]) -> str | None:
    """One view cannot tell a sideways camera from a sideways world, so both readings are offered."""
    if scan.up_is_known:
        return None
    poses = np.stack([frame.world_to_camera for frame in scan.frames])  # (n, 4, 4)
    turns = (previews[0].exif_turns + shots.turns_to_upright(scan.frames)) % 4
    if np.median(np.abs(poses[:, 2, 2])) > shots.STEEP:
        symptom = "the cameras look straight up or down. If they did not"
    elif turns:
        symptom = (
            f"the frames were turned {90 * turns} degrees clockwise, as the poses say. If they were upright before"
        )
    else:
        return None

    image_up = -(poses @ scan.levelling)[:, 1, :3].mean(0)  # in the files' world

    # Cameras turn about the true up. If the given one holds steadier than the image's, they were held sideways.
    if np.linalg.norm(poses[:, :3, 2].mean(0)) > np.linalg.norm(image_up) + 0.05:
        return None
    axis = np.abs(image_up).argmax()
    suggested = [0, 0, 0]
    suggested[axis] = int(np.sign(image_up[axis]))
    fault = f"{symptom}, the likely cause is that 'up' should be {suggested}"
    if turns == 2:
        fault += ", or that the cameras have OpenGL's axes"
    return fault


CHECKS = (
    _check_intrinsics,
    _check_lengths,
    _check_depth_axis,
    _check_box_sizes,
    _check_usual_mistakes,
    _check_depth_scale,
    _check_up,
    _check_fit,
)
