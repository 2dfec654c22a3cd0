"""Processes under torchrun. Under plain python there is one rank, and nothing here communicates."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from topofuse.common.errors import UserError

K = TypeVar("K")
T = TypeVar("T")

UNDER_TORCHRUN = "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ
RANK = int(os.environ["RANK"]) if UNDER_TORCHRUN else 0
WORLD = int(os.environ["WORLD_SIZE"]) if UNDER_TORCHRUN else 1


@contextmanager
def joined(device_flag: str) -> Iterator[torch.device]:
    """Pick this rank's device and, under torchrun, join the other ranks."""
    if device_flag == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda: PyTorch sees no GPU")
    device = torch.device("cpu")
    if device_flag != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if UNDER_TORCHRUN:
        # Long enough for ranks to wait on a slow save. A rank that dies ends the job through torchrun, at once.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    yield device
    if UNDER_TORCHRUN:  # not on an error, where it could wait on ranks that are waiting on this one
        dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order. Also a barrier."""
    values = [value] * WORLD
    if WORLD > 1:
        dist.all_gather_object(values, value)
    return values


def merged(mine: dict[K, T]) -> dict[K, T]:
    """Every rank's entries in one dict."""
    return {key: value for part in gather(mine) for key, value in part.items()}


def barrier() -> None:
    gather(None)


def first(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 while the others wait, and give its result to all."""
    return gather(action() if RANK == 0 else None)[0]  # type: ignore[return-value]


def say(message: str) -> None:
    if RANK == 0:
        print(message, flush=True)
