"""ScanNet's .sens: a header, and then each frame's pose, colour and depth. Pixels stay on disk until they are used."""

import io
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from topofuse.common import limits
from topofuse.common.errors import UserError
from topofuse.scans import scan
from topofuse.scans.scan import Frame

VERSION = 4
START = struct.Struct("<IQ")  # the version, and the length of the sensor's name
CAMERAS = struct.Struct("<64f")  # four 4x4 matrices: the colour camera's intrinsics and extrinsics, then the depth's
STREAMS = struct.Struct("<2i4IfQ")  # two compressions, two sizes, depth values per metre, and the number of frames
FRAME = struct.Struct("<16f4Q")  # camera to world, two times, and the bytes of colour and of depth that follow

COLOUR_SUFFIXES = {1: ".png", 2: ".jpg"}  # by compression
RAW_DEPTH = 0
ZLIB_DEPTH = 1


@dataclass(frozen=True, slots=True)
class Part:
    """Some bytes of a .sens. Those of a frame's colour are a whole image file."""

    path: Path
    name: str
    offset: int
    length: int

    def __str__(self) -> str:
        return f"{self.path}/{self.name}"

    def read_bytes(self) -> bytes:
        limits.check(str(self), self.length, limits.FILE_BYTES, "bytes")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.length)


@dataclass(frozen=True, slots=True)
class Depth:
    """One frame's bare 16-bit values, which are handed on as an npy file."""

    stored: Part
    shape: tuple[int, int]
    compression: int

    def __str__(self) -> str:
        return str(self.stored)

    def read_bytes(self) -> bytes:
        data = self.stored.read_bytes()
        length = 2 * math.prod(self.shape)
        if self.compression == ZLIB_DEPTH:
            try:
                data = zlib.decompressobj().decompress(data, length + 1)
            except zlib.error as error:
                raise UserError(f"{self} is damaged: {error}") from error
        if len(data) != length:
            raise UserError(f"{self} is damaged: it does not hold {self.shape[1]} x {self.shape[0]} values")
        file = io.BytesIO()
        np.save(file, np.frombuffer(data, "<u2").reshape(self.shape))
        return file.getvalue()


def _next(file: BinaryIO, layout: struct.Struct) -> tuple:
    data = file.read(layout.size)
    if len(data) < layout.size:
        raise UserError(f"{file.name} is cut short; download it again")
    return layout.unpack(data)


def read(path: Path, alignment: np.ndarray) -> tuple[list[Frame], float]:
    """Every frame in the aligned world, and the metres that a depth value of 1 stands for."""
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        version, name_length = _next(file, START)
        if version != VERSION:
            raise UserError(f"{path} is not a .sens of version {VERSION}")
        file.seek(min(file.tell() + name_length, file_bytes))
        matrices = np.reshape(_next(file, CAMERAS), (4, 4, 4))
        colour_kind, depth_kind, _, _, width, height, per_metre, count = _next(file, STREAMS)

        if colour_kind not in COLOUR_SUFFIXES or depth_kind not in (RAW_DEPTH, ZLIB_DEPTH):
            raise UserError(f"{path} must hold JPEG or PNG colour, and raw or zlib depth, as ScanNet's own files do")
        if not 0 < per_metre < math.inf:
            raise UserError(f"{path} is damaged: it has {per_metre:g} depth values to a metre")
        limits.check_image(f"the depth of {path}", (width, height))
        scan.check_counts(count, 0)
        intrinsics = scan.checked_intrinsics(matrices[0, :3, :3], f"the colour intrinsics in {path}")
        depth_intrinsics = scan.checked_intrinsics(matrices[2, :3, :3], f"the depth intrinsics in {path}")
        shape = (height, width)

        frames = []
        for number in range(count):
            *pose, _, _, colour_bytes, depth_bytes = _next(file, FRAME)
            start = file.tell()
            end = start + colour_bytes + depth_bytes
            if end > file_bytes:
                raise UserError(f"{path} is cut short in frame {number:,} of {count:,}; download it again")
            file.seek(end)

            image = Part(path, f"color/{number}{COLOUR_SUFFIXES[colour_kind]}", start, colour_bytes)
            depth = Depth(Part(path, f"depth/{number}.npy", start + colour_bytes, depth_bytes), shape, depth_kind)
            camera_to_world = scan.checked_pose(np.reshape(pose, (4, 4)), f"the pose of frame {number} in {path}")
            world_to_camera = scan.inverted(alignment @ camera_to_world)
            frames.append(Frame(image, intrinsics, world_to_camera, depth, None, depth_intrinsics))
    return frames, 1 / per_metre
