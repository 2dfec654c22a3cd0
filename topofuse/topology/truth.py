"""What is known about the pooled objects of some clips without the model: where they are, and what they are.

Axes: C clips, n objects. Clips with fewer objects are padded with invalid ones.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from topofuse.common.errors import UserError
from topofuse.data.cameras import eye_of, floor_axes
from topofuse.data.scenes import Clip, is_rendered
from topofuse.topology.pooling import NO_OBJECT, PooledObjects


@dataclass
class GroundTruth:
    valid: Tensor  # bool (C, n)
    labels: dict[str, Tensor]  # for each label, such as colour or category, the number of its value: (C, n)
    coords: Tensor  # (C, n, 3), in the world
    floor: Tensor  # (C, n, 2), right of the first camera and ahead of it, less the trajectory index's mean
    height: Tensor  # (C, n, 1): of a rendered object above the floor, which is its size; else above the first camera
    trajectory: Tensor  # (C,)
    rendered: bool = True  # only then do scenes share their world axes

    @property
    def position(self) -> Tensor:
        """(C, n, 3): right, ahead and up."""
        return torch.cat([self.floor, self.height], 2)

    def identity(self, chosen: Tensor) -> list[Tensor]:
        """Each label's values (N,) for the objects in `chosen`, bool (C, n)."""
        return [values[chosen] for values in self.labels.values()]

    def majority_fraction(self, label: str) -> float:
        """The accuracy of always guessing a label's most common value."""
        values = self.labels[label][self.valid]
        return int(values.bincount().max()) / len(values)


def padded(rows: Sequence[np.ndarray | Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """One array (n, ...) for each clip -> (C, n, ...)."""
    return pad_sequence([torch.as_tensor(row, dtype=dtype) for row in rows], batch_first=True).to(device)


def _numbered_labels(clips: Sequence[Clip], objects: Sequence[PooledObjects]) -> dict[str, list[np.ndarray]]:
    """Tokens have no labels. A label with one value among the valid objects tells none apart, and is left out."""
    if any(found.token_grid is not None for found in objects):
        return {}
    by_clip = []
    values = defaultdict(set)
    for clip, found in zip(clips, objects, strict=True):
        known = [*clip.labels(), {}]  # NO_OBJECT takes the last
        by_clip.append([known[index] for index in found.index.tolist()])
        for index in found.index[found.valid].tolist():
            for label, value in known[index].items():
                values[label].add(value)
    if "position" in values:
        raise UserError(
            "an object's label cannot be called \"position\", which the probe's own metrics are named after"
        )

    numbered = {}
    for label in sorted(values):
        if len(values[label]) > 1:
            number = {value: index for index, value in enumerate(sorted(values[label]))}
            unlabelled = len(number)
            numbered[label] = [
                np.array([number.get(row.get(label, ""), unlabelled) for row in rows]) for rows in by_clip
            ]
    return numbered


def _centre_by_trajectory(clips: Sequence[Clip], floor: list[np.ndarray], exists: list[np.ndarray]) -> list[np.ndarray]:
    """Each trajectory index has its own radius. Left in, it lets vectors that only know the index score as a map."""
    points = defaultdict(list)
    for clip, xy, keep in zip(clips, floor, exists, strict=True):
        points[clip.trajectory].append(xy[keep])
    means = {}
    for trajectory, parts in points.items():
        together = np.concatenate(parts)
        means[trajectory] = together.mean(0) if len(together) else np.zeros(2)
    return [xy - means[clip.trajectory] for clip, xy in zip(clips, floor, strict=True)]


def ground_truth(clips: Sequence[Clip], objects: Sequence[PooledObjects], device: torch.device) -> GroundTruth:
    rendered = is_rendered(clips)
    coords = []
    floor = []
    height = []
    for clip, found in zip(clips, objects, strict=True):
        _, pose = clip.first_camera()
        points = found.coords(clip)  # (n, 3)
        coords.append(points)
        floor.append(floor_axes(points, pose))
        height.append(points[:, 2:] if rendered else points[:, 2:] - eye_of(pose)[2])
    floor = _centre_by_trajectory(clips, floor, [found.index.numpy() != NO_OBJECT for found in objects])

    labels = _numbered_labels(clips, objects)
    return GroundTruth(
        valid=padded([found.valid for found in objects], torch.bool, device),
        labels={label: padded(rows, torch.long, device) for label, rows in labels.items()},
        coords=padded(coords, torch.float32, device),
        floor=padded(floor, torch.float32, device),
        height=padded(height, torch.float32, device),
        trajectory=torch.tensor([clip.trajectory for clip in clips], device=device),
        rendered=rendered,
    )
