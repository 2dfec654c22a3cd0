"""Work that is done ahead of the model: loading and resizing in worker processes, and the cache's disk in a thread."""

import atexit
import ctypes
import io
import mmap
import multiprocessing
import os
import pickle
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from multiprocessing import reduction
from typing import Any, BinaryIO, Protocol, TypeVar, cast

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from topofuse.cache.features import geometry_keys, vision_entries
from topofuse.cache.frozen_layers import FrozenLayers
from topofuse.common.errors import UserError, warn
from topofuse.common.ranks import end_with_parent
from topofuse.fusion import patch_grid
from topofuse.geometry import stretched
from topofuse.media.pixels import Resized
from topofuse.model.inputs import Sample
from topofuse.model.vlm import Vlm

# --- How a worker's result reaches the main process ---
#
# PyTorch would give each tensor a file descriptor and room in /dev/shm, and both run out. A pipe has no such limits,
# but copies pixels several times. So the pixels of a result go into one nameless file, which the receiver maps, and the
# rest goes through the pipe.


LARGE = 2**16  # bytes; fewer are not worth a file


def _image(pixels: memoryview, size: tuple[int, int], info: dict) -> Image.Image:
    image = Image.frombytes("RGB", size, pixels)
    image.info = info
    return image


def _tensor(pixels: memoryview, shape: torch.Size) -> Tensor:
    return torch.frombuffer(pixels, dtype=torch.uint8).view(shape)


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """Hand pixels over as buffers, which pickle can leave out of its stream."""
        if type(thing) is Image.Image and thing.mode == "RGB" and 3 * thing.width * thing.height >= LARGE:
            return _image, (pickle.PickleBuffer(thing.tobytes()), thing.size, thing.info)
        if type(thing) is Tensor and thing.dtype == torch.uint8 and thing.numel() >= LARGE:
            return _tensor, (pickle.PickleBuffer(thing.contiguous().numpy().data), thing.shape)
        return NotImplemented


def _nameless_file() -> BinaryIO:
    if create := getattr(os, "memfd_create", None):  # in memory, and outside the limit of /dev/shm
        return open(create("pixels"), "w+b")
    return tempfile.TemporaryFile()


class Parcel:
    """A value on its way. It can be opened once, while its sender lives."""

    use_files = True  # until one has failed in this process

    def __init__(self, value: object) -> None:
        self.file: Any = None
        self.sizes: list[int] = []
        if Parcel.use_files:
            pixels = self._pickle_without_pixels(value)
            try:
                self._attach(pixels)
                return
            except OSError as error:  # as when TMPDIR is too long for the socket that passes the file on
                Parcel.use_files = False
                warn(f"a loader worker sends its pixels the slow way, through a pipe: {error}")
        self.pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def _pickle_without_pixels(self, value: object) -> list[memoryview]:
        pixels = []

        def stays_in_stream(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < LARGE:
                return True
            pixels.append(buffer.raw())
            return False

        stream = io.BytesIO()
        _Pickler(stream, 5, buffer_callback=stays_in_stream).dump(value)
        self.pickled = stream.getvalue()
        return pixels

    def _attach(self, pixels: list[memoryview]) -> None:
        if not pixels:
            return
        with _nameless_file() as file:
            file.writelines(pixels)
            file.flush()
            self.file = reduction.DupFd(file.fileno())
        self.sizes = [part.nbytes for part in pixels]

    def open(self) -> Any:
        if not self.file:
            return pickle.loads(self.pickled)
        with open(self.file.detach(), "rb") as file:
            mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        edges = accumulate(self.sizes, initial=0)
        return pickle.loads(self.pickled, buffers=[mapped[start:end] for start, end in pairwise(edges)])


# --- What a worker does to samples ahead of their step ---
#
# It hashes their frames, looks up which entries the cache has, and resizes the frames for those that it lacks. None of
# this is binding: whatever turns out to be missing, the step does itself.


@dataclass(frozen=True)
class Needed:
    """Entries that a step will ask for together, and how to make the pixels for them if the cache lacks one."""

    kind: str
    keys: list[str]
    frames: Sequence[Image.Image]
    resize: Callable[[Sequence[Image.Image]], Tensor | None]


class Preparer:
    """It holds no weights. `frozen` is the frozen-layer cache, if the run uses one."""

    def __init__(self, model: Vlm, frozen: FrozenLayers | None = None) -> None:
        self.backbone = model.backbone
        self.contents = model.features.cache.contents()
        self.tower_key = model.features.tower_key
        self.layer_keys = frozen.keys if frozen else None
        self.fused_below = bool(frozen and frozen.fused_below)
        self.geometry_layers = model.geometry_layers
        if model.geometry:
            self.encoder_key = model.features.encoder_key(model.geometry)
            self.patch = model.geometry.patch

    def entries(self, sample: Sample, has: Callable[[str, str], bool]) -> Iterator[Needed]:
        """The encoders' features that the step will need. Stored states of the frozen layers may spare it some."""
        starts_above = False
        if self.layer_keys:
            keys = self.layer_keys(sample)
            starts_above = has("clip", keys.clip) and (has("text", keys.text) or has("keys", keys.keys))

        if not starts_above:
            for entry in vision_entries(self.tower_key, sample):
                yield Needed(
                    "vision", [entry.key], entry.frames, partial(self.backbone.pixel_bytes, layout=entry.layout)
                )
        if self.geometry_layers and not (starts_above and self.fused_below):
            by_layer = geometry_keys(self.encoder_key, sample, self.geometry_layers)
            resize = partial(
                stretched, patches=patch_grid(sample.layout.grid), patch=self.patch, seen=self.backbone.seen
            )
            yield Needed("geometry", list(by_layer.values()), sample.shown_to_encoder, resize)

    def __call__(self, samples: Iterable[Sample]) -> dict[str, str]:
        """Fills in each sample's `resized`. Returns the kind of each entry that the cache has for them, by its key."""
        cached: dict[str, str] = {}

        def has(kind: str, key: str) -> bool:
            if key not in cached and self.contents.has(kind, key):
                cached[key] = kind
            return key in cached

        previous = None
        for sample in samples:
            if not sample.frames or sample.stock_text:  # the stock model takes nothing from the cache
                continue
            # The questions about one clip share its frames, and so the work on them.
            if previous and previous.frames is sample.frames and previous.geometry_frames is sample.geometry_frames:
                sample.pixels = previous.pixels
                sample.geometry_pixels = previous.geometry_pixels
                sample.resized = previous.resized
            previous = sample

            for needed in self.entries(sample, has):
                missing = [key for key in needed.keys if not has(needed.kind, key)]
                if missing and needed.keys[0] not in sample.resized:
                    pixels = needed.resize(needed.frames)
                    if pixels is not None:
                        sample.resized[needed.keys[0]] = Resized(needed.frames, [pixels])
        return cached


# --- Running the workers ---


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
    model: Vlm, load: Callable[[Any], Work], things: Sequence[Any], workers: int, frozen: FrozenLayers | None = None
) -> Iterator[Work]:
    """`ahead`, for work whose samples go through `model`. They arrive hashed and resized, and their entries read."""
    if not workers:
        yield from map(load, things)
        return
    cache = model.features.cache
    loaded = ahead(partial(_load_and_prepare, load, Preparer(model, frozen)), things, workers)
    with cache.in_background():
        waiting = None
        for work, cached in loaded:
            cache.read_ahead(cached)
            if waiting:
                yield waiting
            waiting = work
        if waiting:
            yield waiting
