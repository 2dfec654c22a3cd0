"""Float32 linear layers on AMD's processors, where they are over half of a step.

PyTorch gives them to MKL, which uses its widest instructions only on Intel's. oneDNN, which PyTorch also holds and
already uses for bfloat16, goes by what the processor can do.
"""

import platform
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SMALLEST = 2**16  # weights; oneDNN prepares a kernel for each new shape, which a smaller layer does not repay


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class Linear(torch.autograd.Function):
    """`F.linear`."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _linear(inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        of_inputs, of_weight, of_bias = context.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        return (
            _linear(gradient, weight.T) if of_inputs else None,
            _linear(rows.T, inputs.reshape(len(rows), -1).T) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    is_plain = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    linear = Linear.apply if is_plain and inputs.numel() else F.linear
    return linear(inputs, layer.weight, layer.bias)


def is_faster() -> bool:
    """AVX-512 is what MKL leaves unused."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and torch.backends.mkldnn.is_available() and "AuthenticAMD" in _processor()


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    return listing.read_text() if listing.exists() else platform.processor()


def speed_up(model: nn.Module) -> None:
    """Give oneDNN the model's large float32 layers, on a processor where that is faster."""
    if not is_faster():
        return
    for layer in model.modules():
        if type(layer) is not nn.Linear:
            continue
        if layer.weight.numel() >= SMALLEST and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            vars(layer)["forward"] = partial(_forward, layer)
