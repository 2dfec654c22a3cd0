"""What object vectors say about a scene: the identity basis, probes across scenes, and the shape of each scene's map.

Axes: C clips, n objects, N objects of many clips, D the decoder's width.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from topofuse.data.cameras import floor_axes
from topofuse.data.scenes import Clip
from topofuse.kernels.dirichlet import MIN_OBJECTS
from topofuse.topology.basis import _span, class_directions, remove_basis

NEIGHBOURS = 5
PENALTIES = np.logspace(-1, 6, 15).tolist()


@dataclass
class Truth:
    """What is known about the objects of some clips without the model, apart from `valid`."""

    valid: Tensor  # bool (C, n)
    color: Tensor  # (C, n), one number for each colour
    shape: Tensor
    coords: Tensor  # (C, n, 3), in the world; z is also the size
    floor: Tensor  # (C, n, 2), right of the first camera and ahead of it, less the trajectory index's mean
    trajectory: Tensor  # (C,)

    @classmethod
    def of(cls, clips: Sequence[Clip], valid: Tensor) -> "Truth":
        def padded(rows: list) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(valid.device)

        def numbered(part: int) -> Tensor:
            words = [[name.partition(" ")[part] for name in clip.names] for clip in clips]
            known = sorted({word for row in words for word in row})
            return padded([[known.index(word) for word in row] for row in words])

        floor = [floor_axes(np.array(clip.coords), clip.first_camera()[1]) for clip in clips]
        # Each index has its own radius. Left in, it would let vectors that only tell the index apart score as a map.
        means = {
            k: np.concatenate([xy for clip, xy in zip(clips, floor, strict=True) if clip.trajectory == k]).mean(0)
            for k in {clip.trajectory for clip in clips}
        }
        centred = padded([(xy - means[clip.trajectory]).tolist() for clip, xy in zip(clips, floor, strict=True)])
        trajectory = torch.tensor([clip.trajectory for clip in clips], device=valid.device)
        return cls(valid, numbered(0), numbered(2), padded([clip.coords for clip in clips]), centred, trajectory)


# --- Probes: fitted on some scenes, scored on others ---


def ridge(vectors: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """(N, D), (N, m) -> weights (D, m) and bias (m,), in float64 on the vectors' device.

    This is scikit-learn's RidgeCV on standardised features, here so that it can run on a GPU. Each target gets the
    penalty with the least leave-one-out error: a fixed one interpolates noise when N is near D.
    """
    x, y = vectors.double(), targets.double()
    mean, spread = x.mean(0), x.std(0, correction=0).clamp(min=1e-12)
    x, centred = (x - mean) / spread, y - y.mean(0)
    power, axes = torch.linalg.eigh(x @ x.T if len(x) <= x.shape[1] else x.T @ x)
    power, axes = power[power > 1e-9 * power[-1]], axes[:, power > 1e-9 * power[-1]]
    u = axes if len(x) <= x.shape[1] else x @ axes / power.sqrt()  # (N, r), the left singular vectors
    along, penalties = u.T @ centred, x.new_tensor(PENALTIES)
    kept = power[:, None] / (power[:, None] + penalties)  # (r, penalties)
    residual = centred[:, None] - torch.einsum("nr,rpm->npm", u, kept[..., None] * along[:, None])
    leverage = u.square() @ kept + 1 / len(x)
    best = penalties[(residual / (1 - leverage)[..., None]).square().sum(0).argmin(0)]  # (m,)
    weights = x.T @ (u @ (along / (power[:, None] + best))) / spread[:, None]
    return weights, y.mean(0) - mean @ weights


def probe_metrics(z: Tensor, truth: Truth, fit: Tensor, test: Tensor) -> dict[str, Tensor]:
    """Appendix B's probes, fitted on the objects in `fit` and scored on those in `test`, both bool (C, n).

    Each metric comes back as a (C, 2) tally: a numerator and a denominator per clip.
    """

    def tally(where: Tensor, numerator: Tensor, denominator: Tensor) -> Tensor:
        parts = torch.stack([numerator.double(), denominator.double()], 1)
        return parts.new_zeros(len(z), 2).index_put_((where.nonzero()[:, 0],), parts, accumulate=True)

    def explained(where: Tensor, predicted: Tensor, targets: Tensor, known: Tensor) -> Tensor:
        total = (targets[where] - targets[known].mean(0)).square().sum(1)  # R^2 against the fitted scenes' mean
        return tally(where, total - (targets[where] - predicted).square().sum(1), total)

    z = z - z[fit].mean(0)
    targets = torch.cat([truth.floor, truth.coords[..., 2:]], 2)
    weights, bias = ridge(z[fit], targets[fit])
    predicted = z[test].double() @ weights + bias
    scores = {
        "position_r2": explained(test, predicted[:, :2], truth.floor, fit),
        "size_r2": explained(test, predicted[:, 2:], truth.coords[..., 2:], fit),
    }
    # World axes show in the frames only through the trajectory's start angle, so each index has its own probe.
    for k in truth.trajectory.unique().tolist():
        known, unknown = (objects & (truth.trajectory == k)[:, None] for objects in (fit, test))
        if known.sum() >= MIN_OBJECTS:
            w, b = ridge(z[known], truth.coords[known][:, :2])
            scores[f"world_r2_t{k}"] = explained(unknown, z[unknown].double() @ w + b, truth.coords[..., :2], known)
            scores["world_r2"] = scores.get("world_r2", 0) + scores[f"world_r2_t{k}"]

    nearest = torch.cdist(z[test], z[fit]).topk(min(NEIGHBOURS, int(fit.sum())), largest=False).indices
    spaces = {}
    for name, labels in (("color", truth.color), ("shape", truth.shape)):
        right = labels[fit][nearest].mode(1).values == labels[test]
        scores[f"{name}_knn"] = tally(test, right, torch.ones_like(right))
        spaces[name] = class_directions(z[fit], labels[fit])
    spaces["position"] = _span(remove_basis(weights.T.float(), spaces["color"]))
    for name, space in spaces.items():
        scores[f"{name}_variance"] = tally(test, (z[test] @ space).square().sum(1), z[test].square().sum(1))
    return scores
