"""Is the map 3D, and is it of this room?

Visual tokens carry their place in the image, and objects that are close in a room are close in the picture. So a low
ratio alone does not show 3D. Rooms also resemble each other: the floor is near, and the top of the picture is far.

image_ratio, image_rsa, image_eigenmap   the map metrics, against distances in the picture
partial_rsa                              the RSA that remains when those distances are partialled out
flat_depth_r2, depth_gain_r2             depth from the picture's cues alone, and what the vectors add to that
other_room_ratio, other_room_rsa         for tokens: the ratio and partial RSA against another place's depth
own_room_rsa                             how much higher the partial RSA is with this place's own depth

Axes: C clips, n objects, S frames, D the decoder's width.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from topofuse.data.cameras import to_camera
from topofuse.data.other_scenes import OtherScenes, clip_names
from topofuse.data.points import DEPTH, IMAGE, WORLD
from topofuse.data.scenes import VISIBLE, Clip
from topofuse.topology.basis import remove_basis
from topofuse.topology.maps import centred_ranks, cosines, map_metrics, per_clip_tally, valid_pairs
from topofuse.topology.pooling import NO_OBJECT, PooledObjects
from topofuse.topology.probes import GroundTruth, padded, r_squared, ridge

FLAT_METRICS = ("image_ratio", "image_rsa", "image_eigenmap", "partial_rsa", "flat_depth_r2", "depth_gain_r2")
ROOM_METRICS = ("other_room_ratio", "other_room_rsa", "own_room_rsa")


@dataclass
class Controls:
    """What a flat picture says about each object: a mean over the frames that show it, as its vector is."""

    image: Tensor  # (C, n, 2): x and y, as fractions of the frame's longer side
    time: Tensor  # (C, n, 1): the number of the frame
    area: Tensor  # (C, n, 1): the fraction of the frame that it fills
    depth: Tensor  # (C, n, 1): what those cues are asked to predict
    other_room: Tensor | None = None  # (C, n, 3): for tokens, the same tokens' points in another place, or NaN

    @property
    def metrics(self) -> tuple[str, ...]:
        return FLAT_METRICS if self.other_room is None else FLAT_METRICS + ROOM_METRICS


# --- Gathering the cues ---


def _object_cues(clip: Clip, objects: PooledObjects, frames: int | None) -> np.ndarray:
    """From the masks: (n, 5), the columns being x, y, time, area and depth."""
    masks = clip.masks(frames)
    cameras = clip.cameras(frames) or [clip.first_camera()] * len(masks)
    centres = objects.coords(clip)
    mask_values = objects.index.numpy() + 1
    bins = len(clip.names) + 1

    by_frame = []
    for time, (image, (_, pose)) in enumerate(zip(masks, cameras, strict=True)):
        mask = np.asarray(image)
        y, x = np.nonzero(mask)
        owners = mask[y, x]
        count = np.bincount(owners, minlength=bins)[mask_values]
        x_sum = np.bincount(owners, x + 0.5, minlength=bins)[mask_values]
        y_sum = np.bincount(owners, y + 0.5, minlength=bins)[mask_values]
        scale = np.maximum(count, 1) * max(mask.shape)
        depth = to_camera(centres, pose)[:, 2]
        columns = [x_sum / scale, y_sum / scale, np.full(len(count), time), count / mask.size, depth]
        by_frame.append(np.stack(columns, 1))

    cues = np.stack(by_frame)  # (S, n, 5)
    weights = np.minimum(cues[..., 3:4], VISIBLE)  # every frame that shows it counts the same, and a glimpse for less
    return (cues * weights).sum(0) / np.maximum(weights.sum(0), 1e-30)


def _token_cues(grid: Tensor, index: Tensor) -> Tensor:
    """The same five columns for tokens, which are all equally large."""
    tokens = grid.flatten(0, 2)[index]
    slot = index // (grid.shape[1] * grid.shape[2])
    area = torch.ones(len(index))
    return torch.column_stack([tokens[:, IMAGE], slot, area, tokens[:, DEPTH]])


def _same_tokens(objects: PooledObjects, other: PooledObjects | None) -> Tensor:
    """The points (n, 3) of the tokens that lie in another clip where these lie in theirs."""
    if objects.token_grid is None or other is None or other.token_grid is None:
        return torch.full((len(objects.index), 3), torch.nan)
    own_shape = objects.token_grid.shape[:3]
    own_places = torch.unravel_index(objects.index, own_shape)  # each token's slot, row and column
    places = []
    for place, own, theirs in zip(own_places, own_shape, other.token_grid.shape[:3], strict=True):
        places.append(((place + 0.5) * theirs / own).long())
    return other.token_grid[tuple(places)][:, WORLD]


def _other_rooms(clips: Sequence[Clip], objects: Sequence[PooledObjects]) -> list[Tensor]:
    """For each clip, the points of its tokens in a clip of another place."""
    usable = {clip: found for clip, found in zip(clips, objects, strict=True) if found.token_grid is not None}
    others = OtherScenes(list(usable), clip_names, seed=0)
    points = []
    for clip, found in zip(clips, objects, strict=True):
        other = next(others.unrelated(clip), None)
        points.append(_same_tokens(found, usable[other] if other else None))
    return points


def gather(
    clips: Sequence[Clip], objects: Sequence[PooledObjects], frames: int | None, device: torch.device
) -> Controls:
    rows: list[np.ndarray | Tensor] = []
    for clip, found in tqdm(zip(clips, objects, strict=True), "locating objects", len(clips), unit="clip", delay=2):
        if (found.index == NO_OBJECT).all():
            rows.append(torch.zeros(len(found.valid), 5))
        elif found.token_grid is None:
            rows.append(_object_cues(clip, found, frames))
        else:
            rows.append(_token_cues(found.token_grid, found.index))
    image, time, area, depth = padded(rows, torch.float32, device).split([2, 1, 1, 1], 2)
    controls = Controls(image, time, area, depth)
    if any(found.token_grid is not None for found in objects):
        controls.other_room = padded(_other_rooms(clips, objects), torch.float32, device)
    return controls


# --- The controls that need no fitting ---


def _closeness_ranks(points: Tensor, pairs: Tensor) -> Tensor:
    """The pairs' ranks by closeness. Distances are rounded, so that equal ones on a grid tie on every processor."""
    distance = (points[:, :, None] - points[:, None]).double().norm(dim=3)
    return centred_ranks(-distance.round(decimals=5), pairs)


def _remove_component(ranks: Tensor, direction: Tensor) -> Tensor:
    unit = F.normalize(direction, dim=1) * (direction.norm(dim=1, keepdim=True) > 1e-6)
    return ranks - (ranks * unit).sum(1, keepdim=True) * unit


def partial_rsa(z: Tensor, coords: Tensor, valid: Tensor, controls: Controls) -> Tensor:
    """Spearman's correlation of cosines with closeness in 3D, given closeness in the picture and in time: (C,)."""
    pairs = valid_pairs(valid)
    in_model = centred_ranks(cosines(z), pairs)
    in_scene = _closeness_ranks(coords, pairs)
    in_image = _closeness_ranks(controls.image, pairs)
    in_time = _remove_component(_closeness_ranks(controls.time, pairs), in_image)
    for explained in (in_image, in_time):
        in_model = _remove_component(in_model, explained)
        in_scene = _remove_component(in_scene, explained)

    # Vectors that the picture explains in full score 0. A scene that it explains in full cannot tell the two apart.
    correlation = (in_model * in_scene).sum(1) / (in_model.norm(dim=1).clamp(min=1e-3) * in_scene.norm(dim=1))
    return correlation.masked_fill(in_scene.norm(dim=1) < 1e-3, torch.nan)


def map_controls(
    pooled: Tensor, coords: Tensor, valid: Tensor, controls: Controls, basis: Tensor | None, tau: float | None = None
) -> dict[str, Tensor]:
    """From object vectors (C, n, D), a tally (C, 2) for each control. Only the `valid` objects count."""
    flat = map_metrics(pooled, controls.image, valid, basis)  # without tau, which is no length in a picture
    scores = {f"image_{name}": flat[name] for name in ("ratio", "rsa", "eigenmap")}
    z = remove_basis(pooled, basis)
    scores["partial_rsa"] = per_clip_tally(partial_rsa(z, coords, valid, controls), valid)

    if controls.other_room is not None:
        in_both = valid & controls.other_room.isfinite().all(2)
        other_points = controls.other_room.nan_to_num()
        with_own = partial_rsa(z, coords, in_both, controls)
        with_other = partial_rsa(z, other_points, in_both, controls)
        scores["other_room_ratio"] = map_metrics(pooled, other_points, in_both, basis, tau)["ratio"]
        scores["other_room_rsa"] = per_clip_tally(with_other, in_both)
        scores["own_room_rsa"] = per_clip_tally(with_own - with_other, in_both)
    return scores


def of_clips(controls: Controls, chosen: Tensor) -> Controls:
    """The part that belongs to some clips, bool (C,)."""
    parts = {name: value[chosen] for name, value in vars(controls).items() if value is not None}
    return Controls(**parts)


# --- The control that is fitted ---


def depth_probe(z: Tensor, truth: GroundTruth, controls: Controls, fit: Tensor, test: Tensor) -> dict[str, Tensor]:
    """The R^2 of depth from position in the picture, area and labels, and how much the vectors (C, n, D) add to it."""
    # The cues include products, or the vectors would get credit for what is merely not linear.
    x, y = (controls.image - 0.5).split(1, 2)
    log_area = controls.area.clamp(min=VISIBLE).log()
    apparent_distance = controls.area.clamp(min=VISIBLE).rsqrt()  # proportional to depth, for things of one size
    cues = [x, y, x * x, x * y, y * y, y**3, x * x * y, log_area, log_area**2, log_area * y, apparent_distance]
    cues += [F.one_hot(values).float() for values in truth.labels.values()]
    features = torch.cat(cues, 2).double()
    weights, bias = ridge(features[fit], controls.depth[fit])
    from_cues = features @ weights + bias  # (C, n, 1)

    # The vectors are asked only for what the cues get wrong.
    weights, bias = ridge(z[fit], (controls.depth - from_cues)[fit])
    from_both = from_cues[test] + z[test].double() @ weights + bias

    flat = r_squared(from_cues[test], controls.depth, fit, test)
    gain = r_squared(from_both, controls.depth, fit, test)
    gain[:, 0] -= flat[:, 0]
    return {"flat_depth_r2": flat, "depth_gain_r2": gain}
