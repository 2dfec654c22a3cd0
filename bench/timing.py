"""Clocks, peak memory, and the rows that every part of the benchmark returns."""

import gc
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor

from topofuse.common.json_files import Json

T = TypeVar("T")


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Watch:
    seconds: list[float] = field(default_factory=list)
    peak_gb: float = 0.0

    def time(self, action: Callable[[], T], per: int = 1) -> T:
        start = now()
        result = action()
        self.seconds.append((now() - start) / per)
        return result

    def summary(self) -> Json:
        low, median, high = np.percentile(self.seconds, [20, 50, 80]).tolist()
        return {"median": median, "p20": low, "p80": high, "runs": len(self.seconds), "peak_gb": self.peak_gb}


@contextmanager
def watching(device: torch.device) -> Iterator[Watch]:
    """The peak is of the tensors on a GPU, and of this process's resident memory on a CPU."""
    gc.collect()
    watch, over = Watch(), threading.Event()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        yield watch
        watch.peak_gb = torch.cuda.max_memory_allocated() / 1e9
        return

    def sample(process: psutil.Process) -> None:
        watch.peak_gb = process.memory_info().rss / 1e9
        while not over.wait(0.05):
            watch.peak_gb = max(watch.peak_gb, process.memory_info().rss / 1e9)

    sampler = threading.Thread(target=sample, args=(psutil.Process(),))
    sampler.start()
    try:
        yield watch
    finally:
        over.set()
        sampler.join()


def difference(ours: Sequence[Tensor | float], theirs: Sequence[Tensor | float]) -> float:
    """The largest relative error over pairs of outputs."""
    pairs = [(torch.as_tensor(a).float(), torch.as_tensor(b).float()) for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).max())


def row(ours: Watch, baseline: Watch, error: float, allowed: float, **more: object) -> Json:
    """A ratio counts only if both sides computed the same thing."""
    mine, theirs = ours.summary(), baseline.summary()
    if not error <= allowed:
        raise AssertionError(f"the outputs differ by {error:.2g}, and {allowed:.2g} is allowed: {mine} beside {theirs}")
    return {"ours": mine, "baseline": theirs, "ratio": theirs["median"] / mine["median"], "difference": error, **more}
