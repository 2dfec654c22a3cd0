"""Work that is done ahead of the model: loading and resizing in worker processes, and the cache's disk in a thread."""

import atexit
import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar, cast

from torch.utils.data import DataLoader, Dataset

from topofuse.common.errors import UserError
from topofuse.common.workers import end_with_parent
from topofuse.model.inputs import Sample
from topofuse.model.preparing import Preparer
from topofuse.model.vlm import Vlm
from topofuse.runs.parcels import Parcel


class HasSamples(Protocol):
    @property
    def samples(self) -> Sequence[Sample]: ...


Loaded = TypeVar("Loaded")
Work = TypeVar("Work", bound=HasSamples)


def _start_worker(leaving: ctypes.c_bool, _: int) -> None:
    """A scheduler sends SIGTERM to every process of a job. Workers outlast it, so that the trainer can save."""

    def on_sigterm(*_: object) -> None:
        if leaving.value:
            os._exit(0)

    signal.signal(signal.SIGTERM, on_sigterm)
    end_with_parent()


def _sent(load: Callable[[Any], object], thing: object) -> Parcel:
    try:
        return Parcel(load(thing))
    except UserError as error:  # PyTorch would put a whole traceback into its message
        return Parcel(error)


def _received(parcel: Parcel) -> Any:
    loaded = parcel.open()
    if isinstance(loaded, UserError):
        raise loaded
    return loaded


def ahead(load: Callable[[Any], Loaded], things: Sequence[Any], workers: int) -> Iterator[Loaded]:
    """`map(load, things)`, computed a little in advance by worker processes."""
    if not workers:
        return map(load, things)
    leaving = multiprocessing.RawValue(ctypes.c_bool)
    atexit.register(setattr, leaving, "value", True)  # SIGTERM is also how Python ends its workers when it exits
    start = partial(_start_worker, leaving)
    send = partial(_sent, load)
    sent = DataLoader(cast(Dataset, things), None, collate_fn=send, num_workers=workers, worker_init_fn=start)
    return map(_received, sent)


def _load_and_prepare(load: Callable[[Any], Work], preparer: Preparer, thing: object) -> tuple[Work, dict[str, str]]:
    work = load(thing)
    return work, preparer(work.samples)


def feed(
    model: Vlm, load: Callable[[Any], Work], things: Sequence[Any], workers: int, layers_key: str | None = None
) -> Iterator[Work]:
    """`ahead`, for work whose samples go through `model`. They arrive hashed and resized, and their entries read."""
    if not workers:
        yield from map(load, things)
        return
    cache = model.features.cache
    loaded = ahead(partial(_load_and_prepare, load, Preparer(model, layers_key)), things, workers)
    with cache.in_background():
        waiting = None
        for work, cached in loaded:
            cache.read_ahead(cached)
            if waiting:
                yield waiting
            waiting = work
        if waiting:
            yield waiting
