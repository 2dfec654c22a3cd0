import shutil
import struct
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image, ImageCms

from helpers import ROOT, write_video
from topofuse.common.errors import UserError
from topofuse.media import load_frames, open_frames
from topofuse.media.resize import Resize


def levels(frames):
    return [round(np.asarray(frame).mean() / 8) for frame in frames]


CORNER = np.zeros((48, 64, 3), np.uint8)
CORNER[:16, :32] = 255  # no turn or mirror leaves it as it is


def assert_shows(frames, expected):
    (frame,) = frames
    assert frame.mode == "RGB" and np.shape(frame) == expected.shape
    assert np.abs(np.asarray(frame, float) - expected).mean() < 4


def test_a_folder_is_read_in_natural_order(tmp_path):
    for index in range(11):
        Image.new("L", (8, 8), 8 * index).save(tmp_path / f"frame{index}.PNG")
    (tmp_path / "Thumbs.db").write_text("")
    (tmp_path / "._frame1.PNG").write_text("")
    assert levels(load_frames(tmp_path, 4)) == [0, 3, 6, 10]
    assert levels(load_frames(str(tmp_path), 50)) == list(range(11))


@pytest.mark.parametrize(
    "stems",
    [
        ["9.875", "10.0", "10.05", "10.125", "10.25", "10.5"],
        ["t_9.900", "t_10.000", "t_10.100"],
        ["take1.2", "take1.9", "take1.10", "take1.11", "take2.1"],
        ["2024.1.9", "2024.1.11", "2024.2.1"],
    ],
)
def test_a_decimal_time_is_one_number_and_a_count_after_a_point_is_not(tmp_path, stems):
    for index, stem in enumerate(stems):
        Image.new("L", (8, 8), 8 * index).save(tmp_path / f"{stem}.png")
    assert levels(load_frames(tmp_path, None)) == list(range(len(stems)))


def test_a_folder_of_photos_and_videos_is_refused(tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "IMG_1.jpg")
    for name in ("IMG_2.MOV", "walk.mp4"):
        (tmp_path / name).write_text("")
    with pytest.raises(UserError, match=r"videos beside its images: IMG_2\.MOV, walk\.mp4"):
        load_frames(tmp_path, 4)


def test_an_image_comes_out_upright_in_rgb_on_white(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 10)).save(tmp_path / "phone.jpg", exif=exif)
    Image.new("RGBA", (4, 4), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((4, 4), 0x8080, np.uint16)).save(tmp_path / "deep.png")
    assert load_frames(tmp_path / "phone.jpg", 8)[0].size == open_frames(tmp_path / "phone.jpg").size(0) == (10, 30)
    assert load_frames(tmp_path / "clear.png", 1)[0].getpixel((0, 0)) == (255, 255, 255)
    assert load_frames(tmp_path / "deep.png", 1)[0].getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    "name, mode",
    [("a.png", "P"), ("a.png", "LA"), ("a.png", "1"), ("a.jpg", "CMYK"), ("a.jpg", "L"), ("a.tif", "CMYK"),
     ("a.webp", "RGBA"), ("a.avif", "RGB"), ("a.bmp", "RGB"), ("a.gif", "P"), ("A.JPEG", "YCbCr")],
)  # fmt: skip
def test_every_colour_mode_shows_the_same_picture(tmp_path, name, mode):
    Image.fromarray(CORNER).convert(mode).save(tmp_path / name)
    assert_shows(load_frames(tmp_path / name, 8), CORNER)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_all_eight_orientations(tmp_path, suffix):
    upright = CORNER
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1], upright.swapaxes(0, 1), np.rot90(upright),
              upright[::-1, ::-1].swapaxes(0, 1), np.rot90(upright, -1)]  # fmt: skip
    for orientation, pixels in enumerate(stored, 1):
        exif, path = Image.Exif(), tmp_path / f"{orientation}{suffix}"
        exif[0x0112] = orientation
        Image.fromarray(pixels).save(path, exif=exif)
        assert_shows(load_frames(path, 1), upright)
        assert open_frames(path).size(0) == (64, 48)


def test_other_transparencies_depths_and_profiles(tmp_path):
    Image.new("P", (4, 4)).save(tmp_path / "palette.png", transparency=0)
    Image.new("RGB", (4, 4), (1, 2, 3)).save(tmp_path / "keyed.png", transparency=(1, 2, 3))
    Image.new("LA", (4, 4), (0, 128)).save(tmp_path / "half.png")
    Image.new("F", (4, 4), 0.5).save(tmp_path / "float.tif")
    # A profile whose red and blue primaries have changed places: a viewer shows stored red as blue.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "mine".encode("utf-16-be"))
    Image.new("RGB", (4, 4), (255, 0, 0)).save(tmp_path / "profile.png", icc_profile=profile)
    shown = {"palette": [255] * 3, "keyed": [255] * 3, "half": [127] * 3, "float": [128] * 3, "profile": [0, 0, 255]}
    for path in tmp_path.iterdir():
        assert load_frames(path, 1)[0].getpixel((0, 0)) == pytest.approx(shown[path.stem], abs=1), path


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.tif"])
def test_an_animation_is_a_clip(tmp_path, name):
    first, *rest = (Image.new("RGB", (16, 16), (8 * index,) * 3) for index in range(10))
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=100, lossless=True)
    assert levels(load_frames(tmp_path / name, 4)) == [0, 3, 6, 9]


def test_an_iphones_photo_opens_upright(tmp_path):
    """The file stores red to the left of blue, and says to turn it a quarter clockwise."""
    (photo,) = load_frames(shutil.copy(ROOT / "tests/data/turned.heic", tmp_path / "IMG_1.HEIC"), 4)
    assert photo.size == (64, 96)
    assert np.allclose([photo.getpixel((32, 10)), photo.getpixel((32, 85))], [(220, 30, 30), (30, 30, 220)], atol=8)
    (tmp_path / "cut.heic").write_bytes((tmp_path / "IMG_1.HEIC").read_bytes()[:500])
    with pytest.raises(UserError, match=r"cannot read the image .*cut\.heic"):
        load_frames(tmp_path / "cut.heic", 1)


def test_what_would_be_misread_is_refused(tmp_path):
    (tmp_path / "scan").mkdir()
    for name in ("scan/frame_0.jpg", "scan/sceneDepth_0.png"):
        Image.new("L", (4, 4)).save(tmp_path / name)
    Image.new("F", (4, 4), 3.5).save(tmp_path / "metres.tif")
    (tmp_path / "phone.DNG").write_bytes(b"")
    (tmp_path / "notes.txt").write_text("hello\n" * 999)
    for name, cause in [("scan", "mixes series"), ("metres.tif", "not shades"), ("phone.DNG", "export it as JPEG"),
                        ("notes.txt", "no video stream")]:  # fmt: skip
        with pytest.raises(UserError, match=cause):
            load_frames(tmp_path / name, 4)


@pytest.mark.parametrize(
    "name, codec",
    [("a.mp4", "libx264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4"), ("a.mkv", "libx264"), ("a.ts", "libx264")],
)
def test_a_video_gives_real_frames_up_to_its_last(tmp_path, name, codec):
    assert levels(load_frames(write_video(tmp_path / name, 30, codec=codec), 4)) == [0, 9, 19, 29]
    assert levels(load_frames(write_video(tmp_path / name, 3, codec=codec), 8)) == [0, 1, 2]


def encode(path, picture, codec, pix_fmt, times=(0,), setup=lambda stream: None, **options):
    av = pytest.importorskip("av")
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 30, width=picture.shape[1], height=picture.shape[0], pix_fmt=pix_fmt)
        setup(stream)
        for time in times:
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(picture), "rgba" if picture.shape[2] == 4 else "rgb24"
            )
            frame.pts, frame.time_base = time, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("turns", [0, 1, 2, 3])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_phones_rotation_flag(tmp_path, turns, mirrored):
    stored = np.rot90(CORNER[:, ::-1] if mirrored else CORNER, -turns)

    # The display matrix goes into the track's header by hand, as older releases of PyAV cannot write one.
    path = encode(tmp_path / "phone.mov", stored, "libx264", "yuv420p")
    cos, sin = [(1, 0), (0, 1), (-1, 0), (0, -1)][turns]
    flip = -1 if mirrored else 1
    matrix = np.array([flip * cos, -sin, 0, flip * sin, cos, 0, 0, 0, 2**14]) * 2**16
    content = bytearray(path.read_bytes())
    struct.pack_into(">9i", content, content.rindex(b"tkhd") + 44, *matrix)
    path.write_bytes(content)
    assert_shows(load_frames(path, 1), CORNER)


@pytest.mark.slow
def test_hdr_is_converted_or_else_refused(tmp_path):
    def as_pq(stream):
        stream.codec_context.color_trc = 16
        stream.codec_context.color_primaries = 9

    path = encode(tmp_path / "hdr.mp4", np.full((48, 64, 3), 64, np.uint8), "libx264", "yuv420p10le", setup=as_pq)
    if int(pytest.importorskip("av").__version__.split(".")[0]) < 18:
        with pytest.raises(UserError, match="HDR video"):
            load_frames(path, 1)
    else:  # a PQ level of 1/4 is 5 nits, which is darker than the same level in sRGB
        assert 10 < np.asarray(load_frames(path, 1)[0]).mean() < 58


def test_ten_bits_full_range_wide_pixels_and_transparency(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    clear = np.dstack([0 * CORNER, 255 - CORNER[..., :1]])
    for path in (
        encode(tmp_path / "deep.mp4", CORNER, "libx264", "yuv420p10le"),
        encode(tmp_path / "full.avi", CORNER, "mjpeg", "yuvj420p"),
        encode(tmp_path / "wide.mp4", CORNER[:, ::2], "libx264", "yuv420p", setup=widen),
        encode(tmp_path / "clear.mov", clear, "png", "rgba"),
        encode(tmp_path / "clear.webm", clear, "libvpx-vp9", "yuva420p"),
    ):
        assert_shows(load_frames(path, 1), CORNER)


def test_a_stated_length_is_not_trusted(tmp_path):
    live = encode(tmp_path / "screen.webm", CORNER, "libvpx", "yuv420p", range(0, 300, 15), live="1")  # states none
    assert (len(open_frames(live)), open_frames(live).rate) == (20, pytest.approx(2))
    data = bytearray(write_video(tmp_path / "a.avi", 30, codec="mpeg4").read_bytes())
    for chunk, offset in ((b"avih", 24), (b"strh", 40)):
        struct.pack_into("<I", data, data.index(chunk) + offset, 9000)
    (tmp_path / "boasting.avi").write_bytes(data)
    assert levels(load_frames(tmp_path / "boasting.avi", 4)) == [0, 9, 19, 29]


def test_unreadable_media_is_named(tmp_path):
    video = write_video(tmp_path / "cut.mp4", 30)
    video.write_bytes(video.read_bytes()[:500])
    (tmp_path / "text.png").write_text("hello")
    (tmp_path / "empty").mkdir()
    for name in ("cut.mp4", "text.png", "empty", "absent.jpg"):
        with pytest.raises(UserError, match=name):
            load_frames(tmp_path / name, 4)


@pytest.mark.parametrize(
    "size, unit, view",
    [((640, 480), 32, (512, 384)), ((640, 480), 28, (504, 392)), ((1296, 968), 28, (504, 392)),
     ((480, 640), 32, (512, 512)), ((2000, 20), 32, (512, 32))],
)  # fmt: skip
def test_the_training_resize(size, unit, view):
    resize = Resize("crop:518", unit)
    assert [image.size for image in resize([Image.new("RGB", size), Image.new("RGB", size)])] == [view, view]
    assert resize.size(size) == view


def test_a_mistyped_exif_tag_does_not_stop_a_photo_from_being_turned(tmp_path):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # a resolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.new("RGB", (16, 8)).save(tmp_path / "photo.jpg", exif=exif, dpi=(72, 72))
    assert load_frames(tmp_path / "photo.jpg", 1)[0].size == (8, 16)


@pytest.mark.parametrize("name", ["a.gif", "a.webp"])
def test_an_animations_rate_counts_a_held_frame_once(tmp_path, name):
    first, *rest = (Image.new("RGB", (16, 16), (8 * index,) * 3) for index in range(21))
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=[3000] + [100] * 20, lossless=True)
    assert open_frames(tmp_path / name).rate == pytest.approx(21 / 5)
