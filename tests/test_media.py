import numpy as np
import pytest
from PIL import Image

from helpers import write_video
from topofuse.errors import UserError
from topofuse.media import Resize, load_frames, open_frames


def levels(frames):
    return [round(np.asarray(frame).mean() / 8) for frame in frames]


def test_a_folder_is_read_in_natural_order(tmp_path):
    for index in range(11):
        Image.new("L", (8, 8), 8 * index).save(tmp_path / f"frame{index}.PNG")
    (tmp_path / "Thumbs.db").write_text("")
    (tmp_path / "._frame1.PNG").write_text("")
    assert levels(load_frames(tmp_path, 4)) == [0, 3, 6, 10]
    assert levels(load_frames(str(tmp_path), 50)) == list(range(11))


def test_an_image_comes_out_upright_in_rgb_on_white(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 10)).save(tmp_path / "phone.jpg", exif=exif)
    Image.new("RGBA", (4, 4), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((4, 4), 0x8080, np.uint16)).save(tmp_path / "deep.png")
    assert load_frames(tmp_path / "phone.jpg", 8)[0].size == open_frames(tmp_path / "phone.jpg").size(0) == (10, 30)
    assert load_frames(tmp_path / "clear.png", 1)[0].getpixel((0, 0)) == (255, 255, 255)
    assert load_frames(tmp_path / "deep.png", 1)[0].getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("name, codec", [("a.mp4", "libx264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4")])
def test_a_video_gives_real_frames_up_to_its_last(tmp_path, name, codec):
    assert levels(load_frames(write_video(tmp_path / name, 30, codec=codec), 4)) == [0, 9, 19, 29]
    assert levels(load_frames(write_video(tmp_path / name, 3, codec=codec), 8)) == [0, 1, 2]


def test_a_video_with_a_rotation_flag_comes_out_upright(tmp_path):
    picture = np.zeros((48, 64, 3), np.uint8)
    picture[:, :16] = 255  # stored with its left edge lit; turned a quarter clockwise, that is the top
    (frame,) = load_frames(write_video(tmp_path / "phone.mp4", 1, picture=picture, rotation=-90), 1)
    assert frame.size == (48, 64) and np.asarray(frame)[:12].min() > 200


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
    assert [image.size for image in resize([Image.new("RGB", size), Image.new("RGB", (50, 70))])] == [view, view]
    assert resize.size(size) == view
