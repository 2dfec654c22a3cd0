"""The identity basis: the directions that say what an object is, and which drown out where it is.

Axes: N objects of many clips, D the decoder's width, k directions.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor


def span(rows: Tensor) -> Tensor:
    """Orthonormal columns that span the rows, the leading directions first."""
    _, sizes, directions = torch.linalg.svd(rows.double(), full_matrices=False)
    return directions[sizes > 1e-6 * sizes[0]].T.float()


def class_directions(vectors: Tensor, classes: Tensor) -> Tensor:
    """The span of the centred class means: (N, D), (N,) -> (D, classes - 1)."""
    means = torch.stack([vectors[classes == value].double().mean(0) for value in classes.unique()])
    return span(means - means.mean(0))


def _logistic(vectors: Tensor, labels: Sequence[Tensor]) -> Tensor:
    """Appendix I.2: the weights of a classifier for each label."""
    x = vectors.double().cpu()
    spread = x.std(0).clamp(min=1e-12)
    rows = [torch.zeros_like(x[:1])]
    for values in labels:
        if len(values.unique()) > 1:
            classifier = LogisticRegression(C=0.1, max_iter=2000).fit((x - x.mean(0)) / spread, values.cpu())
            rows.append(F.normalize(torch.from_numpy(classifier.coef_) / spread, dim=1))
    return span(torch.cat(rows)).to(vectors.device)


def _adjusted(vectors: Tensor, labels: Sequence[Tensor], position: Tensor) -> Tensor:
    """What the labels add to a vector once its position is accounted for.

    In a real room what an object is says where it is, so class means hold position, and removing them erases the map.
    Here the vectors are regressed on the labels and the position together, and only the labels' coefficients count.
    """
    indicators = [F.one_hot(values.unique(return_inverse=True)[1]).double() for values in labels]  # each (N, values)
    design = torch.cat([*indicators, position.double()], 1)
    design = design - design.mean(0)
    coefficients = torch.linalg.pinv(design, rtol=1e-8) @ (vectors.double() - vectors.double().mean(0))

    rows = []
    for indicator in indicators:
        values = indicator.shape[1]
        own = coefficients[:values]  # (values, D)
        coefficients = coefficients[values:]
        # Weighting by how often a value occurs leaves the span as it is, and puts the best known directions first.
        counts = indicator.sum(0)[:, None]
        mean = (own * counts).sum(0) / counts.sum()
        rows.append((own - mean) * counts.sqrt())
    return span(torch.cat(rows))


def fit_basis(vectors: Tensor, labels: Sequence[Tensor], position: Tensor, method: str, rank: int | None) -> Tensor:
    """From vectors (N, D), each label's values (N,) and camera-frame positions (N, 3): orthonormal (D, k).

    With no label there is no identity, and k is 0.
    """
    if not labels or not len(vectors):
        return vectors.new_zeros(vectors.shape[1], 0)
    if method == "prototypes":
        # Eq. 4-5. Where layouts are random, an identity's mean over scenes keeps what it is and loses where it was.
        _, identities = torch.stack(list(labels), 1).unique(dim=0, return_inverse=True)
        basis = class_directions(vectors, identities)
    elif method == "logistic":
        basis = _logistic(vectors, labels)
    else:
        basis = _adjusted(vectors, labels, position)
    return basis[:, :rank].contiguous()


def remove_basis(pooled: Tensor, basis: Tensor | None) -> Tensor:
    """Eq. 6, without forming the projector. (..., D), (D, k) -> (..., D)"""
    return pooled if basis is None else pooled - (pooled @ basis) @ basis.T
