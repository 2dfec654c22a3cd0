import torch
from scipy.stats import rankdata
from torch import Tensor

from topofuse.kernels.dirichlet import MIN_OBJECTS, pooled_dirichlet_ratio, scene_graph
from topofuse.topology.basis import remove_basis

# --- The map of each scene ---


def map_metrics(pooled: Tensor, coords: Tensor, valid: Tensor, basis: Tensor | None = None) -> dict[str, Tensor]:
    """From object vectors (C, n, D), each clip's metrics as (C, 2) tallies: (value, 1), or (0, 0) where undefined."""
    clips, n, _ = pooled.shape
    graph, count = scene_graph(coords, valid).double(), valid.sum(1)  # (C, n, n), (C,)
    pairs = (valid[:, :, None] & valid[:, None]).triu(1)

    # The paper divides the energy by its mean over shuffled rows. That mean has a closed form, and the quotient is
    # the loss R over the mean edge weight. Below 1, near objects are nearer in the model than chance would put them.
    themselves = torch.eye(n, device=pooled.device).expand(clips, n, n)
    loss = pooled_dirichlet_ratio(pooled, themselves, coords, valid, basis=basis)
    ratio = loss / ((graph * pairs).sum((1, 2)) / pairs.sum((1, 2)))

    # Eq. 18-19: Spearman's correlation between uncentred cosines and edge weights.
    z = remove_basis(pooled, basis).double() * valid[..., None]
    unit = torch.nn.functional.normalize(z, dim=2)
    order = []
    for similarity in (unit @ unit.mT, graph):
        rank = z.new_tensor(rankdata(similarity.masked_fill(~pairs, torch.inf).flatten(1).cpu(), axis=1))
        order.append((rank - (pairs.sum((1, 2))[:, None] + 1) / 2) * pairs.flatten(1))
    rsa = (order[0] * order[1]).sum(1) / (order[0].norm(dim=1) * order[1].norm(dim=1))

    # exp(entropy) of the components' shares of variance: 1 for a line, 2 for an even sheet.
    centred = (z - z.sum(1, keepdim=True) / count.clamp(min=1)[:, None, None]) * valid[..., None]
    power, components = torch.linalg.eigh(centred @ centred.mT)
    spectrum = power.clamp(min=0)
    effective_rank = torch.special.entr(spectrum / spectrum.sum(1, keepdim=True)).sum(1).exp()

    # Theorem 1: do the two leading components span the Laplacian's second and third eigenvectors? Two, as scenes are
    # flat. The constant vector and invalid objects are lifted to the top of the spectrum, out of the way.
    lifted = torch.diag_embed(graph.sum(2) + 2 * n * ~valid) - graph + 2 * n * (valid[:, :, None] & valid[:, None])
    shared = (components[..., -2:].mT @ torch.linalg.eigh(lifted).eigenvectors[..., :2]).square().sum((1, 2)) / 2
    chance = 2 / (count - 1)  # of two random planes
    eigenmap = ((shared - chance) / (1 - chance)).masked_fill(count <= MIN_OBJECTS, torch.nan)

    tallies = {}
    for name, value in {"ratio": ratio, "rsa": rsa, "effective_rank": effective_rank, "eigenmap": eigenmap}.items():
        defined = value.isfinite() & (count >= MIN_OBJECTS)
        tallies[name] = torch.stack([value.where(defined, 0), defined.double()], 1)
    return tallies
