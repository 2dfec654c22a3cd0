"""A device that computes on the CPU and has CUDA's rules: it mixes with no host tensor, and reading from it waits.

It is spelt cpu:1. PyTorch forgets that index, so we remember which storages are on it.
"""

import traceback
import weakref
from collections import Counter
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu:1")
HOST = torch.device("cpu")
# These need a value, or a shape that depends on values, so the host stands still until the device has caught up.
READS = {"item", "tolist", "cpu", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "equal"}
# CUDA lets these take tensors of both sides.
CROSSING = {
    "to",
    "copy_",
    "type_as",
    "view_as",
    "expand_as",
    "backward",
    "__set__",
    "_has_compatible_shallow_copy_type",
}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}


def tensors_in(*things):
    plain = [tuple(thing) if isinstance(thing, tuple) else thing for thing in things]  # opens named tuples too
    return [leaf for leaf in tree_leaves(plain) if isinstance(leaf, torch.Tensor)]


def line_that_called():
    for frame, number in traceback.walk_stack(None):
        path = frame.f_code.co_filename
        if "/torch/" not in path and path != __file__:
            return f"{'/'.join(Path(path).parts[-2:])}:{number}"


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakValueDictionary()
        self.faults = Counter()  # by line of code
        self.waits = Counter()

    def holds(self, tensor):
        return id(tensor.untyped_storage()) in self.storages

    def place(self, result):
        for tensor in tensors_in(result):
            self.storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return result

    def destination(self, name, args, kwargs):
        """The device that a call asks for, if it asks for one."""
        asked = [kwargs.get("device"), HOST if name == "cpu" else None, *(args[1:] if name == "to" else [])]
        for thing in asked:
            if isinstance(thing, torch.Tensor):
                return DEVICE if self.holds(thing) else HOST
            if isinstance(thing, str | torch.device):
                return torch.device(thing)

    def attribute(self, name, tensor, value):
        if not self.holds(tensor):
            return value
        return DEVICE if name == "device" else self.place(value)  # such as its gradient

    def inspect(self, name, args, inputs):
        on_host = [tensor for tensor in inputs if not self.holds(tensor)]
        if name in ("numpy", "__array__"):
            self.faults[f"{line_that_called()}: NumPy is given a tensor on the device"] += 1
        only_indices = name in INDEXING and self.holds(args[0]) and not any(map(torch.is_floating_point, on_host))
        if any(tensor.ndim for tensor in on_host) and name not in CROSSING and not only_indices:
            self.faults[f"{line_that_called()}: {name} mixes devices"] += 1
        masks = [t for t in tensors_in(args[1:2]) if name in INDEXING and t.dtype == torch.bool and self.holds(t)]
        if name in READS or masks:
            self.waits[line_that_called()] += 1

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self.attribute(func.__self__.__name__, args[0], func(*args))
        inputs = tensors_in(args, kwargs)
        is_there = any(map(self.holds, inputs))
        if is_there:
            self.inspect(name, args, inputs)

        result = func(*args, **kwargs)
        if name in ("copy_", "__set__"):
            return result
        if destination := self.destination(name, args, kwargs):
            is_there = destination == DEVICE
            if inputs and result is inputs[0] and self.holds(result) != is_there:
                result = result.clone()
        return self.place(result) if is_there else result
