"""Float32 linear layers and bfloat16 attention on AMD's processors, where they are much of a step.

PyTorch gives both to MKL, which uses its widest instructions only on Intel's. oneDNN, which PyTorch also holds and
already uses for products in bfloat16, goes by what the processor can do.
"""

import platform
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

SMALLEST = 2**16  # weights; oneDNN prepares a kernel for each new shape, which a smaller layer does not repay
MOST_SCORES = 2**20  # queries x keys; the backward pass keeps them for each head, which SDPA does not

# `attend` rounds the scores to bfloat16, which a model with large ones cannot bear. Simulated on SmolVLM-256M, that
# raises the error that attention leaves in the last state from 0.75% to 0.95%. Other families have not been measured.
SMALL_SCORES = ("idefics3", "smolvlm")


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


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """transformers' SDPA as two plain products, which round the scores as its eager attention does."""
    rows, _, queries, width = query.shape
    key_heads, keys = key.shape[1:3]
    is_special = options.get("dropout") or options.get("position_bias") is not None
    if is_special or not query.is_cpu or queries == 1 or queries * keys > MOST_SCORES:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)

    mask = attention_mask
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if mask is None and is_causal:
        mask = torch.ones(queries, keys, dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(query.dtype).min)

    # One head of keys at a time, with all the queries that share it, so that its scores stay in the processor's cache.
    scaled = (query * (options.get("scaling") or width**-0.5)).reshape(rows, key_heads, -1, width)
    outputs = []
    for q, k, v in zip(scaled.unbind(1), key.unbind(1), value.unbind(1), strict=True):
        scores = (q @ k.mT).unflatten(1, (-1, queries))
        weights = (scores if mask is None else scores + mask).softmax(-1)
        outputs.append((weights.flatten(1, 2) @ v).unflatten(1, (-1, queries)).transpose(1, 2))
    return torch.cat(outputs, 2), None


def speed_up_attention(model: Any) -> bool:
    """Give `attend` to a stock model for which it is faster and accurate enough. Returns whether this is one."""
    is_bfloat16_on_cpu = model.device.type == "cpu" and model.dtype == torch.bfloat16
    if not (is_bfloat16_on_cpu and model.config.model_type in SMALL_SCORES and is_faster()):
        return False
    AttentionInterface.register("products", attend)
    AttentionMaskInterface.register("products", sdpa_mask)
    model.set_attn_implementation("products")
    return True
