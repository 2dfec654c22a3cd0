"""A depth map or a mask as one plane of numbers, from an image, an npy, an npz or an EXR. Nothing is unpickled."""

import io
import math
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO

import numpy as np

from topofuse.common import limits
from topofuse.common.errors import UserError
from topofuse.media.images import UNREAD_SUFFIXES, Blob, open_images, readable

NAMES = {"depth": ("depth", "depths", "z"), "mask": ("mask", "masks")}  # of the plane, in a file that holds several


def read(source: Path | Blob, what: str) -> np.ndarray:
    """The values (height, width) of a "depth" or a "mask"."""
    suffix = Path(str(source)).suffix.lower()
    if suffix not in (".npy", ".npz", ".exr"):
        return _from_image(source, suffix, what)
    try:
        if suffix == ".exr":
            return _from_exr(source, what)
        if suffix == ".npz":
            return _from_npz(source, what)
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source.data) as file:
            return _from_npy(file)
    except (ValueError, RuntimeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"cannot read the {what} {source}: {error}") from error


def _from_image(source: Path | Blob, suffix: str, what: str) -> np.ndarray:
    if suffix in UNREAD_SUFFIXES:  # The advice for photos, to export a JPEG, would destroy these values.
        raise UserError(f"cannot read the {what} {source}: save its values as a 16-bit PNG, a TIFF, an npy or an EXR")
    image = open_images([source])[0]
    if len(image.getbands()) != 1 or (what == "depth" and image.mode in ("P", "1")):
        raise UserError(f"the {what} {source} has the colour mode {image.mode}; save its values as one grey channel")
    return np.asarray(image)


def _from_npy(file: IO[bytes]) -> np.ndarray:
    """The header is checked first, since NumPy sets aside as much memory as it claims."""
    major, _ = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.kind not in "buif":
        raise UserError(f"it holds values of the type {dtype}, and must hold plain numbers")
    sides = shape if len(shape) == 2 else [side for side in shape if side != 1]
    if len(sides) != 2 or not math.prod(sides):
        raise UserError(f"it has the shape {list(shape)}, and must be one frame of height x width")
    limits.check_image("it", (sides[1], sides[0]))
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False).reshape(sides)


def _from_npz(source: Path | Blob, what: str) -> np.ndarray:
    with zipfile.ZipFile(readable(source)) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        with archive.open(members[_chosen(members, what)]) as file:
            return _from_npy(file)


def _from_exr(source: Path | Blob, what: str) -> np.ndarray:
    import OpenEXR  # Only this format needs it.

    with OpenEXR.File(str(source), header_only=True) as file:
        pixels = 0
        for part in file.parts:
            low, high = part.header["dataWindow"]
            width, height = (high.astype(int) - low + 1).tolist()
            limits.check_image("it", (width, height))
            pixels += width * height * len(part.header["channels"])
        limits.check("it", pixels, limits.SAMPLE_PIXELS, "values in all its channels")
    with OpenEXR.File(str(source), separate_channels=True) as file:
        if not file.parts:  # This is how the library reports pixels that it could not read.
            raise UserError("it is damaged or cut short")
        channels = {name: channel.pixels for part in file.parts for name, channel in part.channels.items()}

    # Renderers often write one value to all of R, G and B.
    planes = [values for name, values in channels.items() if name.rpartition(".")[2] != "A"]
    if planes and all(np.array_equal(values, planes[0], equal_nan=True) for values in planes):
        return planes[0]
    return channels[_chosen(channels, what)]


def _chosen(names: Collection[str], what: str) -> str:
    """The only plane, or the only one with a usual name. An EXR's are called layer.channel."""
    fitting = [name for name in names if len(names) == 1 or set(name.lower().split(".")) & set(NAMES[what])]
    # A Z beside an X is a component of a normal or a position, and no depth.
    fitting = [name for name in fitting if not (name.endswith(".Z") and name.removesuffix("Z") + "X" in names)]
    if len(fitting) != 1:
        raise UserError(f"it holds {', '.join(sorted(names)[:8]) or 'nothing'}; keep only one, or call one {what!r}")
    return fitting[0]
