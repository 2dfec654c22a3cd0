"""Give a vision-language model 3D spatial sense. docs/interface.md lists what later releases keep.

model = topofuse.load("out/fused")
model.ask("room.mp4", "What is left of the sofa?")
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

__version__ = "0.8.0"
__all__ = ["UserError", "load"]

from topofuse.common.errors import UserError

if TYPE_CHECKING:
    import torch

    from topofuse.model.api import Model


# A wheel has the scripts inside the package. A checkout has them beside it, where `python -m topofuse.probe` must find
# them too. So must `kernels`, where a clone has turned its symlink into a text file.
_package = os.path.dirname(os.path.abspath(__file__))
_kernels = os.path.join(_package, "kernels")
if os.path.islink(_kernels) or os.path.isfile(_kernels):
    __path__.append(os.path.dirname(_package))


def load(
    model: str | os.PathLike,
    device: "str | torch.device" = "auto",
    dtype: "str | torch.dtype" = "auto",
    resize: str | None = None,
    cache_dir: str | os.PathLike | None = None,
    *,
    clips_as: str | None = None,
    cache_size: float = 100,
    geometry_control: str | None = None,
    code: str | os.PathLike | Sequence[str | os.PathLike] | None = None,
) -> "Model":
    """Open a hub id, a model folder, or a run or checkpoint of either trainer.

    `resize`, `clips_as` and `geometry_control` default to what a checkpoint was trained with; `resize="stock"` lets the
    processor tile still images. `code` is the Python file that has its operator or encoder, if they are your own.
    `cache_dir` keeps up to `cache_size` GiB of the encoders' features from one program to the next.
    Mistakes raise `topofuse.UserError`.
    """
    from topofuse.model import api  # this imports PyTorch, which takes seconds
    from topofuse.model.spec import Preprocessing

    return api.load(
        model, device, dtype, Preprocessing(resize, clips_as, geometry_control), cache_dir, cache_size, code
    )
