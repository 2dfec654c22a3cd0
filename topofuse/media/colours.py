"""Colour that a file declares by the code numbers of ITU-T H.273, as videos, AVIF, HEIC and newer PNGs do."""

import re
from functools import lru_cache
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from topofuse.common.errors import UserError

CODES = "topofuse.codes"  # the key of an image's `info` that has its codes, until `to_rgb` has converted it
HDR = (16, 18)  # the transfer functions PQ and HLG
WIDE = (9, 11, 12)  # the primaries of BT.2020, DCI-P3 and Display P3
SRGB_PRIMARIES = 1
SRGB_TRANSFER = 13

# Pillow reads neither a PNG's cICP chunk nor an AVIF's colr box. Both come ahead of the pixels.
HEADER_BYTES = 65_536
DECLARATIONS = {
    "PNG": (re.compile(rb"(?s)\0\0\0\x04cICP(.)(.)"), b"IDAT"),
    "AVIF": (re.compile(rb"(?s)\0\0\0\x13colrnclx\0(.)\0(.)"), b"mdat"),
}


class Codes(NamedTuple):
    primaries: int
    transfer: int

    @property
    def need_converting(self) -> bool:
        """Other codes are so near to sRGB that players show them as they are."""
        return self.transfer in HDR or self.primaries in WIDE


def declared(image: Image.Image, file: BinaryIO) -> Codes | None:
    """The codes of an image that was opened from this file."""
    if profile := image.info.get("nclx_profile"):  # of a HEIC
        return Codes(profile["color_primaries"], profile["transfer_characteristics"])
    if image.format not in DECLARATIONS:
        return None
    pattern, start_of_pixels = DECLARATIONS[image.format]
    header = file.read(HEADER_BYTES).partition(start_of_pixels)[0]
    found = pattern.search(header)  # The picture's own comes ahead of a gain map's.
    return Codes(ord(found[1]), ord(found[2])) if found else None


def check_convertible(what: object, codes: Codes) -> None:
    import av  # Few images need PyAV, which a GPU machine may lack.

    # lmms-eval holds PyAV at a release that cannot convert.
    if codes.need_converting and not hasattr(av.video.reformatter, "ColorPrimaries"):
        raise UserError(f"{what} needs PyAV 18 or later for its colours; this is {av.__version__}")


@lru_cache(maxsize=6)  # Each takes 50 MB, and a dataset seldom mixes more kinds.
def _table(codes: Codes) -> np.ndarray:
    """Every 8-bit colour in sRGB, (2 ** 24, 3), by its red, green and blue as one number.

    FFmpeg takes seconds to prepare for each file, and gets hues wrong if it has to leave YUV in the same step. So it
    converts all colours once. A smaller table would not do: interpolation blurs the edge where HDR turns white.
    """
    import av

    check_convertible("a wide-gamut or HDR image", codes)
    every = np.indices((256, 256, 256), np.uint8).reshape(3, 4096, 4096)
    frame = av.VideoFrame.from_ndarray(np.stack(list(every), axis=-1), "rgb24")
    frame.color_primaries, frame.color_trc = codes

    # PyAV's shared converter keeps threads, and would hang in a loader worker that was forked after its use.
    converter = av.video.reformatter.VideoReformatter()
    transfer = SRGB_TRANSFER if codes.transfer in HDR else None
    shown = converter.reformat(frame, dst_color_primaries=SRGB_PRIMARIES, dst_color_trc=transfer)
    return shown.to_ndarray().reshape(-1, 3)


def in_srgb(image: Image.Image, codes: Codes) -> Image.Image:
    red, green, blue = (np.asarray(band, np.uint32) for band in image.convert("RGB").split())
    return Image.fromarray(_table(codes).take(red << 16 | green << 8 | blue, axis=0))
