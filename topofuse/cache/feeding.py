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

from topofuse.backbones.base import Backbone
from topofuse.cache import features
from topofuse.cache.frozen_layers import first_trained_layer, is_fused_above, is_fused_below
from topofuse.cache.store import Contents
from topofuse.common.errors import UserError, warn
from topofuse.common.ranks import end_with_parent
from topofuse.fusion import FusionConfig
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
class _Geometry:
    key: str
    config: FusionConfig
    patch: int


class Preparer:
    """It holds no weights. `layers_key` is that of the frozen-layer cache, if the run uses one."""

    def __init__(self, model: Vlm, layers_key: str | None) -> None:
        self.backbone: Backbone = model.backbone
        self.contents: Contents = model.features.cache.contents()
        self.tower_key = model.features.tower_key
        self.layers_key = layers_key
        self.geometry = None
        if model.geometry and model.fusion:
            key = model.features.encoder_key(model.geometry)
            self.geometry = _Geometry(key, model.fusion.config, model.geometry.patch)
        first = first_trained_layer(model)
        self.fused_below = is_fused_below(model, first)
        # Whether a step needs the encoder's features even where it starts above the frozen layers.
        self.always_encodes = model.teacher is not None or is_fused_above(model, first)
        if model.teacher:
            config = FusionConfig.last_layer_of(model.teacher.depth)
            self.geometry = _Geometry(model.features.encoder_key(model.teacher), config, model.teacher.patch)

    def __call__(self, samples: Iterable[Sample]) -> dict[str, str]:
        """Fills in each sample's `resized`. Returns the kind of each entry that the cache has for them, by its key."""
        cached: dict[str, str] = {}
        previous = None
        for sample in samples:
            if not sample.frames:
                continue
            if previous and previous.frames is sample.frames and previous.geometry_frames is sample.geometry_frames:
                sample.pixels = previous.pixels
                sample.geometry_pixels = previous.geometry_pixels
                sample.resized = previous.resized
            previous = sample
            if not self._has_lower_layers(sample, cached):
                self._for_tower(sample, cached)
                self._for_encoder(sample, cached)
            elif self.always_encodes:
                self._for_encoder(sample, cached)
        return cached

    def _has(self, kind: str, key: str, cached: dict[str, str]) -> bool:
        if key not in cached and self.contents.has(kind, key):
            cached[key] = kind
        return key in cached

    def _has_lower_layers(self, sample: Sample, cached: dict[str, str]) -> bool:
        """Whether the step can start above the encoders."""
        if not self.layers_key:
            return False
        names = features.layer_keys(self.layers_key, sample, self.fused_below)
        if not self._has("clip", names.clip, cached):
            return False
        return self._has("text", names.text, cached) or self._has("keys", names.keys, cached)

    def _for_tower(self, sample: Sample, cached: dict[str, str]) -> None:
        for entry in features.vision_entries(self.tower_key, sample):
            if entry.key in sample.resized or self._has("vision", entry.key, cached):
                continue
            pixels = self.backbone.pixel_bytes(entry.frames, entry.layout)
            if pixels is not None:
                sample.resized[entry.key] = Resized(entry.frames, [pixels])

    def _for_encoder(self, sample: Sample, cached: dict[str, str]) -> None:
        if not self.geometry:
            return
        keys = list(features.geometry_keys(self.geometry.key, sample, self.geometry.config).values())
        missing = [key for key in keys if not self._has("geometry", key, cached)]
        if missing and keys[0] not in sample.resized:
            frames = sample.shown_to_encoder
            patches = self.geometry.config.patch_grid(sample.layout.grid)
            pixels = stretched(frames, patches, self.geometry.patch, self.backbone.seen)
            sample.resized[keys[0]] = Resized(frames, [pixels])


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
