"""Which device and dtype a model runs in, and what `auto` means for each."""

import os
import re
import shutil
import subprocess
import warnings

import torch

from topofuse.common.errors import UserError, warn
from topofuse.kernels.dispatch import triton_runs_on

DTYPES = ("float32", "bfloat16")
ON_PURPOSE = "To run on the CPU, pass --device cpu"


def _has_nvidia_gpu() -> bool:
    """Whether the driver lists one. That does not depend on how PyTorch was built."""
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return "GPU 0" in listing or "version mismatch" in listing


def _cuda_works() -> bool:
    """False where there is no GPU. One that is there and cannot be used is an error, of which PyTorch only warns."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return False
    if not (complaints or torch.cuda.device_count() or _has_nvidia_gpu()):
        return False

    if complaints:
        cause = " ".join(str(complaints[0].message).split())
    elif torch.version.cuda:
        cause = f"it was built for CUDA {torch.version.cuda}, which the driver may be too old for"
    else:
        cause = "it was built without CUDA"
    advice = "Update the driver, or install a build of PyTorch that fits it"
    raise UserError(f"there is a GPU, and PyTorch cannot use it: {cause}. {advice}. {ON_PURPOSE}")


def _prepare_gpu(device: torch.device) -> None:
    """Find out now what would otherwise fail once the weights have loaded."""
    if device.index >= torch.cuda.device_count():
        raise UserError(f"there is no {device}, as PyTorch sees {torch.cuda.device_count()} GPUs; start fewer ranks")
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        raise UserError(f"{device} cannot be used: {str(error).splitlines()[0]}. {ON_PURPOSE}") from error
    if triton_runs_on(device) and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise UserError("Triton needs a C compiler, and there is none; install gcc, or set CC")

    # From the H100 on, attention would go to cuDNN, which takes up to a second to plan for each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)


def pick_device(name: str | torch.device) -> torch.device:
    """`auto` is CUDA where there is one. Under torchrun, each rank gets its own GPU."""
    name = str(name)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise UserError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu":
        return torch.device("cpu")
    if not _cuda_works():
        if name == "auto":
            return torch.device("cpu")
        raise UserError(f"--device {name}: PyTorch sees no GPU")
    device = torch.device(name) if ":" in name else torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    _prepare_gpu(device)
    return device


def pick_dtype(name: str | torch.dtype, device: torch.device) -> str:
    """`auto` is bfloat16 on a GPU that has fused attention for it, and float32 elsewhere."""
    name = str(name).removeprefix("torch.")
    if name not in ("auto", *DTYPES):
        raise UserError(f"--dtype must be auto, float32 or bfloat16, not {name!r}")
    if device.type != "cuda":
        return "float32" if name == "auto" else name
    is_old = torch.cuda.get_device_capability(device) < (8, 0)
    if name == "auto":
        return "float32" if is_old else "bfloat16"
    if is_old and name == "bfloat16":
        warn(f"{describe(device)} has no fused attention in bfloat16, so long samples will need far more memory")
    return name


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu (threads: {torch.get_num_threads()})"
