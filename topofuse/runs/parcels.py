"""How a loader worker's result reaches the main process.

PyTorch would give each tensor a file descriptor and room in /dev/shm, and both run out. A pipe has no such limits,
but copies pixels several times. So the pixels of a result go into one nameless file, which the receiver maps, and the
rest goes through the pipe.
"""

import io
import mmap
import os
import pickle
import tempfile
from itertools import accumulate, pairwise
from multiprocessing import reduction
from typing import Any, BinaryIO

import torch
from PIL import Image
from torch import Tensor

from topofuse.common.errors import warn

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
