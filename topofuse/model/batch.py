from dataclasses import dataclass, field, replace

from torch import Tensor

from topofuse.fusion import Patches
from topofuse.model.inputs import Objects


@dataclass
class Batch:
    """Padded samples. Attention is causal, so padding on the right needs no mask."""

    ids: Tensor  # (B, T)
    positions: Tensor  # (..., B, T)
    visual: Tensor  # bool (B, T)
    predictors: Tensor  # (M,) indices into B*T: the tokens whose next token is in the loss
    targets: Tensor  # (M,) those next tokens
    objects: Objects
    questions: Tensor  # (B,) how many samples each row stands for: more than one in a pack
    mask: Tensor | None  # bool: (B, T), False at padding on the left; or with packs (B, 1, T, T), who sees whom
    vision: Tensor  # (N, D), one row per visual token
    geometry: list[Patches] = field(default_factory=list)  # one per sample, on a fused model
    start: tuple[int, Tensor] | None = None  # in place of those two: a layer, and the state (B, T, D) that enters it

    def head(self, cut: int) -> "Batch":
        """Of one row, the tokens up to a place that is behind its frames and ahead of its questions."""
        ids, positions, visual = self.ids[:, :cut], self.positions[..., :cut], self.visual[:, :cut]
        return replace(self, ids=ids, positions=positions, visual=visual, mask=None)

    def tail(self, cut: int) -> "Batch":
        """The other tokens, to be run against the keys of `head`."""
        ids, positions, visual = self.ids[:, cut:], self.positions[..., cut:], self.visual[:, cut:]
        mask = None if self.mask is None else self.mask[:, :, cut:]
        return replace(self, ids=ids, positions=positions, visual=visual, mask=mask, geometry=[])
