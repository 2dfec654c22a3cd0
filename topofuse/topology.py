"""The latent map of a scene: which tokens stand for each object, and how well their vectors mirror the layout."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from scipy.stats import rankdata
from torch import Tensor

from topofuse import samples
from topofuse.backbones import Backbone, Grid
from topofuse.errors import UserError
from topofuse.kernels.dirichlet import MAX_OBJECTS, MIN_OBJECTS, pooled_dirichlet_ratio, scene_graph
from topofuse.samples import Objects, Sample
from topofuse.synspat import Clip


def coverage(masks: Sequence[Image.Image], objects: int, grid: Grid) -> Tensor:
    """The share of each token's cell that each object fills: (n, S, rows * columns)."""
    labels = torch.from_numpy(np.stack([np.asarray(mask, np.int32) for mask in masks]))  # (S, H, W)

    def overlap(cells: int, pixels: int) -> Tensor:  # (cells, pixels); a pixel on a border is shared between cells
        edges, left = torch.arange(cells + 1)[:, None] * pixels / cells, torch.arange(pixels)
        return (edges[1:].minimum(left + 1) - edges[:-1].maximum(left)).clamp(min=0) * cells / pixels

    rows, columns = overlap(grid[0], labels.shape[1]), overlap(grid[1], labels.shape[2])
    return torch.stack([rows @ (labels == index + 1).float() @ columns.T for index in range(objects)]).flatten(2)


def mask_pooling(covered: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Eq. 1-2 as weights (n, S * cells), and which objects are valid.

    An object is averaged over the frames in which it passes the threshold. Counting the others as zeros would scale
    its vector by how often it is seen.
    """
    covered = covered * (covered >= threshold)
    totals = covered.sum(2, keepdim=True)  # (n, S, 1)
    seen = (totals > 0).sum(1, keepdim=True)  # (n, 1, 1)
    return (covered / totals.clamp(min=1e-12) / seen.clamp(min=1)).flatten(1), seen.flatten() > 0


def scene_sample(
    backbone: Backbone, clip: Clip, frames: int | None, threshold: float, question: str = "", answer: str | None = None
) -> Sample:
    """A clip and a question, with each object's pooling weights over the tokens."""
    if len(clip.names) > MAX_OBJECTS:
        raise UserError(f"scene {clip.scene_id} has {len(clip.names)} objects, and the limit is {MAX_OBJECTS}")
    sample = samples.about_clip(backbone, clip.frames(frames), question, answer)
    masks = backbone.resize(clip.masks(frames), Image.Resampling.NEAREST)
    weights = torch.zeros(len(clip.names), len(sample.ids))
    weights[:, sample.visual], valid = mask_pooling(coverage(masks, len(clip.names), sample.grid), threshold)
    sample.objects = Objects(weights, torch.tensor(clip.coords), valid)
    return sample


def counts(sample: Sample) -> bool:
    """Whether the sample's scene has enough valid objects to have a ratio."""
    return sample.objects is not None and int(sample.objects.valid.sum()) >= MIN_OBJECTS


def remove_basis(pooled: Tensor, basis: Tensor | None) -> Tensor:
    """Eq. 6, without forming the projector. (..., D), (D, k) -> (..., D)"""
    return pooled if basis is None else pooled - (pooled @ basis) @ basis.T


def map_metrics(pooled: Tensor, coords: Tensor, valid: Tensor, basis: Tensor | None = None) -> dict[str, Tensor]:
    """Per clip, from object vectors (B, n, D): the ratio, RSA and effective rank, each (B,) and NaN where undefined."""
    batch, n, _ = pooled.shape
    graph = scene_graph(coords, valid)  # (B, n, n)
    pairs = (valid[:, :, None] & valid[:, None]).triu(1)

    # The paper divides the energy by its mean over shuffled rows. That mean has a closed form, and the quotient is
    # the loss R over the mean edge weight. Below 1, near objects are nearer in the model than chance would put them.
    loss = pooled_dirichlet_ratio(pooled, torch.eye(n).expand(batch, n, n), coords, valid, basis=basis)
    ratio = loss / ((graph * pairs).sum((1, 2)) / pairs.sum((1, 2)))

    # Eq. 18-19: Spearman's correlation between uncentred cosines and edge weights.
    z = remove_basis(pooled, basis).double() * valid[..., None]
    unit = torch.nn.functional.normalize(z, dim=2)
    order = []
    for similarity in (unit @ unit.mT, graph):
        rank = torch.from_numpy(rankdata(similarity.masked_fill(~pairs, torch.inf).flatten(1), axis=1))
        order.append((rank - (pairs.sum((1, 2))[:, None] + 1) / 2) * pairs.flatten(1))
    rsa = (order[0] * order[1]).sum(1) / (order[0].norm(dim=1) * order[1].norm(dim=1))

    # exp(entropy) of the centred singular values: 1 for a line, 2 for an even sheet.
    centred = (z - z.sum(1, keepdim=True) / valid.sum(1).clamp(min=1)[:, None, None]) * valid[..., None]
    spectrum = torch.linalg.eigvalsh(centred @ centred.mT).clamp(min=0).sqrt()
    effective_rank = torch.special.entr(spectrum / spectrum.sum(1, keepdim=True)).sum(1).exp()

    metrics = {"ratio": ratio, "rsa": rsa, "effective_rank": effective_rank}
    return {name: value.float().masked_fill(valid.sum(1) < MIN_OBJECTS, torch.nan) for name, value in metrics.items()}
