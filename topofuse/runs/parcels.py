"""How a loader worker's result reaches the main process.

PyTorch would give each tensor a file descriptor and room in /dev/shm, and both run out. A pipe has no such limits,
but copies pixels several times. So the pixels of a result go into one nameless file, which the receiver maps, and the
rest goes through the pipe.
"""

import io
import mmap
import os
import pickle
import sys
import tempfile
from itertools import accumulate, pairwise
from multiprocessing import reduction
from typing import Any, BinaryIO

import torch
from PIL import Image
from torch import Tensor

LARGE = 2**16  # bytes; fewer are not worth a file


def _image(pixels: memoryview, size: tuple[int, int]) -> Image.Image:
    return Image.frombytes("RGB", size, pixels)


def _tensor(pixels: memoryview, shape: torch.Size) -> Tensor:
    return torch.frombuffer(pixels, dtype=torch.uint8).view(shape)


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """Hand pixels over as buffers, which pickle can leave out of its stream."""
        if type(thing) is Image.Image and thing.mode == "RGB" and 3 * thing.width * thing.height >= LARGE:
            return _image, (pickle.PickleBuffer(thing.tobytes()), thing.size)
        if type(thing) is Tensor and thing.dtype == torch.uint8 and thing.numel() >= LARGE:
            return _tensor, (pickle.PickleBuffer(thing.contiguous().numpy()), thing.shape)
        return NotImplemented


def _nameless_file() -> BinaryIO:
    if sys.platform == "linux":  # in memory, and outside the limit of /dev/shm
        return open(os.memfd_create("pixels"), "w+b")
    return tempfile.TemporaryFile()


class Parcel:
    """A value on its way. It can be opened once, while its sender lives."""

    def __init__(self, value: object) -> None:
        stream = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []

        def stays_in_stream(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < LARGE:
                return True
            buffers.append(buffer)
            return False

        _Pickler(stream, 5, buffer_callback=stays_in_stream).dump(value)
        self.pickled = stream.getvalue()
        self.sizes = [buffer.raw().nbytes for buffer in buffers]
        self.file = None
        if buffers:
            with _nameless_file() as file:
                file.writelines(buffer.raw() for buffer in buffers)
                file.flush()
                self.file = reduction.DupFd(file.fileno())

    def open(self) -> Any:
        mapped = memoryview(bytearray())
        if self.file:
            with open(self.file.detach(), "rb") as file:
                mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        edges = accumulate(self.sizes, initial=0)
        return pickle.loads(self.pickled, buffers=[mapped[start:end] for start, end in pairwise(edges)])
