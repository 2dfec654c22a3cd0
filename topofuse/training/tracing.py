"""Run a model on the meta device, where tensors have shapes and no values, and count the bytes that are alive."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakTensorKeyDictionary

META = torch.device("meta")
SMALL = 2**16  # elements


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """On the meta device PyTorch would form the whole matrix of scores. A GPU's kernels, like this one, never do."""
    if attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype)
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return attend(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _describe(value: Any) -> Any:
    """All of an argument that can decide the shape of a result."""
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return type(value), value


class Tracer(TorchDispatchMode):
    """Counts each storage on the meta device from when an operation makes it until it is freed.

    Models branch on ids, positions and grid sizes. So where no weights enter, the values of integer tensors, and of
    small ones, are followed on the CPU.
    """

    def __init__(self) -> None:
        super().__init__()
        self.alive: dict[int, int] = {}  # the bytes of each storage
        self.now = 0
        self.peak = 0
        self.values: Any = WeakTensorKeyDictionary()
        self.shapes: dict[tuple, Any] = {}

    def count(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if tensor.is_meta and id(storage) not in self.alive:
            self.alive[id(storage)] = storage.nbytes()
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._free, id(storage))

    def _free(self, key: int) -> None:
        self.now -= self.alive.pop(key)

    def _on_cpu(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return torch.device("cpu")
        return self.values[leaf] if isinstance(leaf, Tensor) and leaf.is_meta else leaf

    def _with_values(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """An operation whose inputs are all known."""
        try:
            result = func(*args, **kwargs)
        except (NotImplementedError, RuntimeError):  # its result, or the shape of that, depends on the values
            real = func(*tree_map(self._on_cpu, args), **tree_map(self._on_cpu, kwargs))
            if kwargs.get("device", META) != META:
                return real
            result = tree_map(lambda leaf: leaf.to(META) if isinstance(leaf, Tensor) else leaf, real)
        else:
            on_meta = [tensor for tensor in _tensors(result) if tensor.is_meta]
            if not on_meta or any(tensor.is_floating_point() and tensor.numel() > SMALL for tensor in on_meta):
                return result
            real = func(*tree_map(self._on_cpu, args), **tree_map(self._on_cpu, kwargs))
        self.values.update(zip(_tensors(result), _tensors(real), strict=True))
        return result

    def _without_values(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """PyTorch works out most shapes in slow Python, and layers repeat. So new tensors' shapes are remembered."""
        if func.is_view or func._schema.is_mutable or func is torch.ops.aten._unsafe_view.default:
            return func(*args, **kwargs)
        call = (func, _describe(args), _describe(tuple(kwargs.items())))
        if call in self.shapes:
            shape, strides, dtype = self.shapes[call]
            return torch.empty_strided(shape, strides, dtype=dtype, device=META)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.shapes[call] = _describe(result)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if all(not tensor.is_meta or tensor in self.values for tensor in _tensors([args, *kwargs.values()])):
            result = self._with_values(func, args, kwargs)
        elif func is torch.ops.aten.index.Tensor and all(index in self.values for index in _tensors(args[1])):
            result = func(
                args[0], tree_map(self._on_cpu, args[1])
            )  # as in hidden[visual], where the mask sets the shape
        else:
            result = self._without_values(func, args, kwargs)
        for tensor in _tensors(result):
            self.count(tensor)
        return result


class _ThroughTheCpu(TorchFunctionMode):
    """`torch.tensor(data, device="meta")` would drop its data before the tracer could see it."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == META and not _tensors(args):
            return func(*args, **kwargs | {"device": "cpu"}).to(META)
        return func(*args, **kwargs)


@contextmanager
def tracing() -> Iterator[Tracer]:
    with mock.patch.object(F, "scaled_dot_product_attention", _fused_attention), _ThroughTheCpu(), Tracer() as tracer:
        yield tracer
