"""The shape of each scene's map: do objects that are close in the scene have close vectors? Nothing here is fitted.

Axes: C clips, n objects, D the decoder's width.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.linalg import orthogonal_procrustes
from scipy.stats import rankdata
from torch import Tensor

from topofuse.kernels.dirichlet import MIN_OBJECTS, pooled_dirichlet_ratio, scene_graph
from topofuse.topology.basis import remove_basis

MAP_METRICS = ("ratio", "rsa", "eigenmap", "effective_rank")


def valid_pairs(valid: Tensor) -> Tensor:
    """Each pair of valid objects once: bool (C, n) -> bool (C, n, n)."""
    return (valid[:, :, None] & valid[:, None]).triu(1)


def centred_ranks(values: Tensor, pairs: Tensor) -> Tensor:
    """Within each clip, the ranks of the pairs' values less their mean, and 0 elsewhere: (C, n, n) -> (C, n*n)."""
    ranks = rankdata(values.masked_fill(~pairs, torch.inf).flatten(1).cpu(), axis=1)
    mean_rank = (pairs.sum((1, 2))[:, None] + 1) / 2
    return (torch.from_numpy(ranks).to(values.device) - mean_rank) * pairs.flatten(1)


def cosines(z: Tensor) -> Tensor:
    """Eq. 18, which does not centre the vectors: (C, n, D) -> (C, n, n)."""
    unit = F.normalize(z.double(), dim=2)
    return unit @ unit.mT


def per_clip_tally(values: Tensor, valid: Tensor) -> Tensor:
    """A value for each clip as a tally (C, 2): (value, 1), or (0, 0) where it is undefined."""
    defined = values.isfinite() & (valid.sum(1) >= MIN_OBJECTS)
    return torch.stack([values.double().where(defined, 0), defined.double()], 1)


def _ratio(
    pooled: Tensor, coords: Tensor, valid: Tensor, basis: Tensor | None, tau: float | None, graph: Tensor
) -> Tensor:
    """The paper divides the energy by its mean over shuffled rows. That mean has a closed form, and the quotient is
    the loss R over the mean edge weight. Below 1, near objects are nearer in the model than chance would put them."""
    clips, n, _ = pooled.shape
    themselves = torch.eye(n, device=pooled.device).expand(clips, n, n)
    loss = pooled_dirichlet_ratio(pooled, themselves, coords, valid, basis=basis, tau=tau)
    pairs = valid_pairs(valid)
    mean_edge = (graph * pairs).sum((1, 2)) / pairs.sum((1, 2))
    return loss / mean_edge


def _eigenmap(components: Tensor, graph: Tensor, valid: Tensor) -> Tensor:
    """Theorem 1: do the two leading components span the Laplacian's second and third eigenvectors? Two, as scenes are
    flat. 0 is chance, and 1 is full agreement."""
    n = valid.shape[1]
    count = valid.sum(1)
    # The constant vector and the invalid objects are lifted to the top of the spectrum, out of the way.
    both_valid = valid[:, :, None] & valid[:, None]
    lifted = torch.diag_embed(graph.sum(2) + 2 * n * ~valid) - graph + 2 * n * both_valid
    eigenmap = torch.linalg.eigh(lifted).eigenvectors[..., :2]  # (C, n, 2)
    shared = (components[..., -2:].mT @ eigenmap).square().sum((1, 2)) / 2
    chance = 2 / (count - 1)  # of two random planes
    return ((shared - chance) / (1 - chance)).masked_fill(count <= MIN_OBJECTS, torch.nan)


def map_metrics(
    pooled: Tensor, coords: Tensor, valid: Tensor, basis: Tensor | None = None, tau: float | None = None
) -> dict[str, Tensor]:
    """From object vectors (C, n, D) and their places (C, n, 2 or 3), the tally (C, 2) of each of MAP_METRICS."""
    if basis is not None and not basis.shape[1]:
        basis = None
    graph = scene_graph(coords, valid, tau).double()  # (C, n, n)
    z = remove_basis(pooled, basis).double() * valid[..., None]
    mean = z.sum(1, keepdim=True) / valid.sum(1).clamp(min=1)[:, None, None]
    centred = (z - mean) * valid[..., None]
    variances, components = torch.linalg.eigh(centred @ centred.mT)  # in rising order
    values = {"ratio": _ratio(pooled, coords, valid, basis, tau, graph)}

    # Eq. 19: RSA is Spearman's correlation between cosines and edge weights.
    pairs = valid_pairs(valid)
    in_model = centred_ranks(cosines(z), pairs)
    in_scene = centred_ranks(graph, pairs)
    values["rsa"] = (in_model * in_scene).sum(1) / (in_model.norm(dim=1) * in_scene.norm(dim=1))

    values["eigenmap"] = _eigenmap(components, graph, valid)

    # The effective rank is exp(entropy) of the components' fractions of the variance: 1 for a line, 2 for a disc.
    variances = variances.clamp(min=0)
    fractions = variances / variances.sum(1, keepdim=True)
    values["effective_rank"] = torch.special.entr(fractions).sum(1).exp()
    return {name: per_clip_tally(value, valid) for name, value in values.items()}


def recovered_map(z: Tensor, true: np.ndarray) -> np.ndarray:
    """Eq. 7 for one scene: the first two components of (n, D), laid over the true places (n, 2) without bending."""
    u, sizes, _ = torch.linalg.svd((z - z.mean(0)).double(), full_matrices=False)
    points = (u * sizes)[:, :2].numpy()
    rotation, agreement = orthogonal_procrustes(points, true - true.mean(0))
    scale = agreement / max((points**2).sum(), 1e-30)
    return points @ rotation * scale + true.mean(0)
