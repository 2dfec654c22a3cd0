"""Colour that is declared by the code numbers of ITU-T H.273, in images and in videos."""

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from helpers import ROOT
from topofuse.media import load_frames
from topofuse.media.images import as_shown

av = pytest.importorskip("av", minversion="18")

# (primaries, transfer), a stored colour, and that colour in sRGB.
P3 = ((12, 13), (200, 90, 70), (216, 81, 62))
PQ_WHITE = ((9, 16), (148, 148, 148), (253, 253, 253))  # 203 nits
SRGB = ((1, 13), (200, 90, 70), (200, 90, 70))


def write_png(path, codes, colour):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([*codes, 0, 1]))
    Image.new("RGB", (32, 32), colour).save(path, pnginfo=chunks)


def retag(path, data, codes):
    at = data.index(b"colrnclx") + 8
    path.write_bytes(data[:at] + bytes([0, codes[0], 0, codes[1]]) + data[at + 4 :])


def write_avif(path, codes, colour):
    Image.new("RGB", (32, 32), colour).save(path, quality=100)
    retag(path, path.read_bytes(), codes)


def write_mp4(path, codes, colour):
    """With BT.709's matrix from RGB to YUV, which is not FFmpeg's default."""
    frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), colour, np.uint8), "rgb24")
    frame = frame.reformat(format="yuv444p", dst_colorspace=1, dst_color_range=1)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"qp": "0"}, width=32, height=32, pix_fmt="yuv444p")
        stream.codec_context.colorspace = 1
        stream.codec_context.color_primaries, stream.codec_context.color_trc = codes
        container.mux(stream.encode(frame))
        container.mux(stream.encode())


WRITERS = {"a.png": write_png, "a.avif": write_avif, "a.mp4": write_mp4}


def shown(path, codes, colour):
    WRITERS[path.name](path, codes, colour)
    return load_frames(path, 1)[0]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "case",
    [pytest.param(P3, marks=pytest.mark.slow), SRGB, pytest.param(PQ_WHITE, marks=pytest.mark.slow)],
    ids=["P3", "sRGB", "PQ"],
)
def test_a_declared_colour_comes_out_in_srgb_once(tmp_path, name, case):
    codes, stored, expected = case
    image = shown(tmp_path / name, codes, stored)
    assert np.allclose(image.getpixel((9, 9)), expected, atol=3)
    assert as_shown(image).tobytes() == image.tobytes()
    if name != "a.mp4":
        assert as_shown(Image.open(tmp_path / name)).tobytes() == image.tobytes()


@pytest.mark.slow
def test_an_hdr_video_has_the_hues_of_an_hdr_photo(tmp_path):
    photo, video = (shown(tmp_path / name, (9, 16), (60, 110, 90)) for name in ("a.png", "a.mp4"))
    assert np.allclose(photo.getpixel((9, 9)), video.getpixel((9, 9)), atol=4)


@pytest.mark.slow
def test_a_heic_is_converted_as_a_png_is(tmp_path):
    original = ROOT / "tests/data/turned.heic"
    retag(tmp_path / "a.heic", original.read_bytes(), (9, 16))
    plain, hdr = (load_frames(path, 1)[0] for path in (original, tmp_path / "a.heic"))
    assert hdr.getpixel((0, 0)) == shown(tmp_path / "a.png", (9, 16), plain.getpixel((0, 0))).getpixel((0, 0))
    assert hdr.tobytes() != plain.tobytes()
