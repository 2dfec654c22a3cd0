import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

# --- The identity basis ---


def _span(rows: Tensor) -> Tensor:
    """Orthonormal columns that span the rows, the leading directions first."""
    _, sizes, directions = torch.linalg.svd(rows.double(), full_matrices=False)
    return directions[sizes > 1e-6 * sizes[0]].T.float()


def class_directions(vectors: Tensor, labels: Tensor) -> Tensor:
    """The span of the centred class means: (N, D), (N,) -> (D, classes - 1)."""
    means = torch.stack([vectors[labels == label].double().mean(0) for label in labels.unique()])
    return _span(means - means.mean(0))


def identity_basis(vectors: Tensor, color: Tensor, shape: Tensor, method: str, rank: int | None) -> Tensor:
    """The directions that say which object a vector is: (N, D), (N,), (N,) -> orthonormal (D, k).

    prototypes (Eq. 4-5): layouts are random, so an identity's mean over scenes keeps what it is and loses where it was.
    logistic (Appendix I.2): the weights of a colour and a shape classifier.
    """
    if method == "prototypes":
        return class_directions(vectors, color * (shape.max() + 1) + shape)[:, :rank].contiguous()
    x = vectors.double().cpu()
    spread, rows = x.std(0).clamp(min=1e-12), [x[:1] * 0]
    for labels in (color.cpu(), shape.cpu()):
        if len(labels.unique()) > 1:
            classifier = LogisticRegression(C=0.1, max_iter=2000).fit((x - x.mean(0)) / spread, labels)
            rows.append(torch.nn.functional.normalize(torch.from_numpy(classifier.coef_) / spread, dim=1))
    return _span(torch.cat(rows))[:, :rank].contiguous().to(vectors.device)


def remove_basis(pooled: Tensor, basis: Tensor | None) -> Tensor:
    """Eq. 6, without forming the projector. (..., D), (D, k) -> (..., D)"""
    return pooled if basis is None else pooled - (pooled @ basis) @ basis.T
