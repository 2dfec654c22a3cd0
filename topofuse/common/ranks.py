"""Processes under torchrun. Under plain python there is one rank, and nothing here communicates.

PyTorch is imported only where it is used, so that the scripts that need no model start at once.
"""

import atexit
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar, cast

if TYPE_CHECKING:
    import torch

K = TypeVar("K")
T = TypeVar("T")

UNDER_TORCHRUN = "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ
RANK = int(os.environ["RANK"]) if UNDER_TORCHRUN else 0
WORLD = int(os.environ["WORLD_SIZE"]) if UNDER_TORCHRUN else 1
TIMEOUT = timedelta(hours=2)  # long enough to wait on a slow save; a rank that dies ends the job at once
LINGER = 0.5  # seconds that a rank waits before Python shuts down


# A thread of Gloo's frees a collective's tensors just after the collective returns, and needs the GIL for that.
# If Python is shutting down by then, a finished job aborts. The threads cannot be joined while DeepSpeed has the group.
if UNDER_TORCHRUN:
    atexit.register(time.sleep, LINGER)


@contextmanager
def joined(device_name: str) -> Iterator["torch.device"]:
    """Pick this rank's device and, under torchrun, join the other ranks."""
    import torch
    import torch.distributed as dist

    from topofuse.common.devices import pick_device

    device = pick_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # or convolutions in float32 would keep only ten bits of each input
    if UNDER_TORCHRUN:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    yield device
    if UNDER_TORCHRUN:  # not on an error, where it could wait on ranks that are waiting on this one
        dist.destroy_process_group()


def extend_timeout(group: "torch.distributed.ProcessGroup") -> None:
    """A group that a library makes does not inherit ours, and under NCCL would give up after ten minutes."""
    from torch.distributed import distributed_c10d as c10d

    set_timeout = getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout  # its name in older releases
    set_timeout(TIMEOUT, group)


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order. Also a barrier."""
    values = [value] * WORLD
    if WORLD > 1:
        import torch.distributed as dist

        dist.all_gather_object(values, value)
    return values


def merged(mine: dict[K, T]) -> dict[K, T]:
    """Every rank's entries in one dict."""
    entries: dict[K, T] = {}
    for part in gather(mine):
        entries.update(part)
    return entries


def my_share(things: list[T]) -> list[T]:
    """This rank's part of a list that is the same on all ranks."""
    return things[RANK::WORLD]


def barrier() -> None:
    gather(None)


def first(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 while the others wait, and give its result to all."""
    result = action() if RANK == 0 else None
    return cast(T, gather(result)[0])


def say(message: str) -> None:
    """Print once, however many ranks there are."""
    if RANK == 0:
        print(message, flush=True)


# --- Worker processes ---


def end_with_parent() -> None:
    """Call this in a worker process, which would otherwise wait for ever once its script has been killed."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
