"""The choice between a Triton kernel and its PyTorch reference, and the checks that all kernels share."""

import functools
import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

Backend: TypeAlias = Literal["auto", "triton", "torch"]

HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON:
    import triton
    import triton.language as tl
else:  # Triton is built for Linux only; elsewhere the kernels are defined but never launched.
    triton = tl = None


def jit(kernel: Callable[..., Any]) -> Any:
    return triton.jit(kernel) if HAS_TRITON else kernel


@functools.cache
def triton_runs_on(device: torch.device) -> bool:
    """Triton supports NVIDIA's GPUs from the A100's generation on."""
    return HAS_TRITON and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def use_triton(backend: Backend, first: Tensor, *others: Tensor | None) -> bool:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    if any(other is not None and other.device != first.device for other in others):
        raise ValueError("all tensors must be on one device")
    if backend != "triton":
        return backend == "auto" and triton_runs_on(first.device)
    if not HAS_TRITON:
        raise ValueError("backend='triton' needs the triton package")
    if not first.is_cuda and not triton.knobs.runtime.interpret:
        raise ValueError("backend='triton' needs CUDA tensors, or TRITON_INTERPRET=1 set before Python starts")
    return True


def on_device_of(tensor: Tensor) -> AbstractContextManager:
    """Triton launches on the current device. torch.compile sets that itself, and cannot trace `device_of`."""
    return nullcontext() if torch.compiler.is_compiling() else torch.cuda.device_of(tensor)


def check_float(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}")


def row_blocks(width: int) -> tuple[int, int]:
    """(BLOCK, number of blocks) for a row. Rows of up to 4096 elements are one block, held in registers."""
    block = min(triton.next_power_of_2(width), 4096)
    return block, triton.cdiv(width, block)
