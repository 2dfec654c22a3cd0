"""--distill: how far the decoder's visual tokens are from being as alike to each other as a geometry encoder's are.

Axes: N visual tokens of a sample, R rows drawn of them, D the decoder's width, C the encoder's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_ROWS = 512
FEWEST_TOKENS = 3  # a row then has two other tokens to correlate


def default_layer(depth: int) -> int:
    """The decoder layer at 70% of the depth."""
    return max(round(0.7 * depth) - 1, 0)


def _standardised_cosines(tokens: Tensor, rows: Tensor) -> Tensor:
    """The cosines of these rows' tokens with all the others, (R, N). Each row has mean 0 and length 1."""
    unit = F.normalize(tokens.float(), dim=1)
    cosines = unit[rows] @ unit.T
    others = rows[:, None] != torch.arange(len(tokens), device=rows.device)
    mean = (cosines * others).sum(1, keepdim=True) / (len(tokens) - 1)
    # A row whose cosines differ only by rounding, as where all depth is missing, stays near 0.
    return F.normalize((cosines - mean) * others, dim=1, eps=1e-3)


def disagreement(student: Tensor, teacher: Tensor, seed: int) -> Tensor:
    """1 less the mean over rows of Pearson's correlation between the cosines of (N, D) and those of (N, C).

    Where there are many tokens, the rows are drawn by the seed.
    """
    if len(student) < FEWEST_TOKENS:
        return student.sum().float() * 0
    drawn = torch.randperm(len(student), generator=torch.Generator().manual_seed(seed))[:MOST_ROWS]
    rows = drawn.to(student.device, non_blocking=True)
    correlations = (_standardised_cosines(student, rows) * _standardised_cosines(teacher, rows)).sum(1)  # (R,)
    return 1 - correlations.mean()
