"""Which device and dtype a model runs in, and what `auto` means for each."""

import os
import re

import torch

from topofuse.common.errors import UserError

DTYPES = ("float32", "bfloat16")


def pick_device(name: str | torch.device) -> torch.device:
    """`auto` is CUDA where there is one. Under torchrun, each rank gets its own GPU."""
    name = str(name)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise UserError(f"--device {name}: PyTorch sees no GPU")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if ":" in name:
        return torch.device(name)
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def pick_dtype(name: str | torch.dtype, device: torch.device) -> str:
    """`auto` is bfloat16 on CUDA, and float32 elsewhere."""
    name = str(name).removeprefix("torch.")
    if name == "auto":
        return "bfloat16" if device.type == "cuda" else "float32"
    if name not in DTYPES:
        raise UserError(f"--dtype must be auto, float32 or bfloat16, not {name!r}")
    return name
