"""Appendix B's probes: the truth about each object, and how much of it can be read from the object's vector.

A probe is fitted on some scenes and scored on others.
A metric comes back as a tally (C, 2), a numerator and a denominator for each clip, so that intervals can resample it.
Clips with fewer objects are padded with invalid ones.

Axes: C clips, n objects, N objects of many clips, D the decoder's width.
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
from topofuse.kernels.dirichlet import MIN_OBJECTS
from topofuse.topology.basis import class_directions, remove_basis, span
from topofuse.topology.pooling import NO_OBJECT, PooledObjects

NEIGHBOURS = 5  # that vote on an object's label
PENALTIES = np.logspace(-1, 6, 15).tolist()  # that ridge regression chooses from


# --- The truth: where the objects are, and what they are ---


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
    """For each label, the numbers (n,) of each clip's objects' values. Tokens have no labels."""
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

    # A label with one value among the valid objects tells none apart, and is left out.
    numbered = {}
    for label in sorted(values):
        if len(values[label]) > 1:
            number = {value: index for index, value in enumerate(sorted(values[label]))}
            unlabelled = len(number)
            numbered[label] = [
                np.array([number.get(row.get(label, ""), unlabelled) for row in rows]) for rows in by_clip
            ]
    return numbered


def ground_truth(clips: Sequence[Clip], objects: Sequence[PooledObjects], device: torch.device) -> GroundTruth:
    """Gather the clips' objects into padded tensors."""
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

    # Each trajectory index circles the scene at its own radius. Unless that offset is removed, vectors that know only
    # the index would score as a map.
    by_trajectory = defaultdict(list)
    for clip, found, xy in zip(clips, objects, floor, strict=True):
        by_trajectory[clip.trajectory].append(xy[found.index.numpy() != NO_OBJECT])
    means = {}
    for trajectory, parts in by_trajectory.items():
        together = np.concatenate(parts)
        means[trajectory] = together.mean(0) if len(together) else np.zeros(2)
    floor = [xy - means[clip.trajectory] for clip, xy in zip(clips, floor, strict=True)]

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


# --- The probes ---


def ridge(vectors: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """(N, D), (N, m) -> weights (D, m) and bias (m,), in float64 on the vectors' device.

    This is scikit-learn's RidgeCV on standardised features, here so that it can run on a GPU. Each target gets the
    penalty with the least leave-one-out error: a fixed one interpolates noise when N is near D.
    """
    x = vectors.double()
    mean = x.mean(0)
    spread = x.std(0, correction=0).clamp(min=1e-12)
    x = (x - mean) / spread
    target_mean = targets.double().mean(0)
    y = targets.double() - target_mean

    # The left singular vectors u (N, r) and the squared singular values, from the smaller Gram matrix.
    few_rows = len(x) <= x.shape[1]
    power, axes = torch.linalg.eigh(x @ x.T if few_rows else x.T @ x)
    kept = power > 1e-9 * power[-1]
    power = power[kept]
    u = axes[:, kept] if few_rows else x @ axes[:, kept] / power.sqrt()

    # Each penalty's leave-one-out error follows from its residuals and leverages.
    penalties = x.new_tensor(PENALTIES)
    along = u.T @ y  # (r, m)
    shrinkage = power[:, None] / (power[:, None] + penalties)  # (r, penalties)
    residual = y[:, None] - torch.einsum("nr,rpm->npm", u, shrinkage[..., None] * along[:, None])
    leverage = u.square() @ shrinkage + 1 / len(x)  # (N, penalties)
    errors = (residual / (1 - leverage)[..., None]).square().sum(0)  # (penalties, m)
    best = penalties[errors.argmin(0)]

    weights = x.T @ (u @ (along / (power[:, None] + best))) / spread[:, None]
    return weights, target_mean - mean @ weights


def tally(objects: Tensor, numerator: Tensor, denominator: Tensor) -> Tensor:
    """Sum two values (N,) of the objects in `objects`, bool (C, n), by clip: (C, 2)."""
    parts = torch.stack([numerator.double(), denominator.double()], 1)
    clip_of = objects.nonzero()[:, 0]
    return parts.new_zeros(len(objects), 2).index_put_((clip_of,), parts, accumulate=True)


def r_squared(predicted: Tensor, targets: Tensor, fit: Tensor, test: Tensor) -> Tensor:
    """R^2 for predictions (N, m) of the `test` objects' targets (C, n, m), against the `fit` ones' mean."""
    total = (targets[test] - targets[fit].mean(0)).square().sum(1)
    error = (targets[test] - predicted).square().sum(1)
    return tally(test, total - error, total)


def _world_probes(z: Tensor, truth: GroundTruth, fit: Tensor, test: Tensor) -> dict[str, Tensor]:
    """World axes show in the frames only through the trajectory's start angle, so each index has its own probe."""
    scores = {}
    targets = truth.coords[..., :2]
    for index in truth.trajectory.unique().tolist():
        members = (truth.trajectory == index)[:, None]
        if (fit & members).sum() >= MIN_OBJECTS:
            weights, bias = ridge(z[fit & members], targets[fit & members])
            predicted = z[test & members].double() @ weights + bias
            scores[f"world_r2_t{index}"] = r_squared(predicted, targets, fit & members, test & members)
    if scores:
        scores["world_r2"] = torch.stack(list(scores.values())).sum(0)
    return scores


def probe_metrics(z: Tensor, truth: GroundTruth, fit: Tensor, test: Tensor) -> dict[str, Tensor]:
    """Probes of vectors (C, n, D), fitted on the objects in `fit` and scored on those in `test`, both bool (C, n)."""
    z = z - z[fit].mean(0)

    # Where an object is, in the first camera's axes.
    weights, bias = ridge(z[fit], truth.position[fit])
    predicted = z[test].double() @ weights + bias  # (N, 3)
    scores = {"position_r2": r_squared(predicted[:, :2], truth.floor, fit, test)}
    scores[height_metric(truth)] = r_squared(predicted[:, 2:], truth.height, fit, test)
    if truth.rendered:
        scores |= _world_probes(z, truth, fit, test)

    # What it is, by a vote of its nearest neighbours.
    subspaces = {}
    if truth.labels:
        nearest = torch.cdist(z[test], z[fit]).topk(min(NEIGHBOURS, int(fit.sum())), largest=False).indices
        for label, values in truth.labels.items():
            right = values[fit][nearest].mode(1).values == values[test]
            scores[f"{label}_knn"] = tally(test, right, torch.ones_like(right))
            subspaces[label] = class_directions(z[fit], values[fit])

    # The fraction of the variance that lies along each label, and along position. As in the paper, position is taken
    # apart from the first label, which is colour there.
    first_label = next(iter(subspaces.values()), None)
    subspaces["position"] = span(remove_basis(weights.T.float(), first_label))
    for name, subspace in subspaces.items():
        scores[f"{name}_variance"] = tally(test, (z[test] @ subspace).square().sum(1), z[test].square().sum(1))
    return scores


def height_metric(truth: GroundTruth) -> str:
    """A rendered object rests on the floor, so its height is its size."""
    return "size_r2" if truth.rendered and truth.labels else "height_r2"


def probe_metric_names(truth: GroundTruth) -> list[str]:
    """The keys that `probe_metrics` can give for these scenes."""
    names = [f"{label}_knn" for label in truth.labels]
    names.append("position_r2")
    if truth.rendered:
        names.append("world_r2")
    names.append(height_metric(truth))
    names += [f"{name}_variance" for name in (*truth.labels, "position")]
    if truth.rendered:
        names += [f"world_r2_t{index}" for index in truth.trajectory.unique().tolist()]
    return names
