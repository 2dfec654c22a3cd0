"""Long videos, large folders and large files of rows cost little more than small ones, and give the same as ever."""

import hashlib
import json
import random

import numpy as np
import pytest

from helpers import noise, rows, script, write_rows
from topofuse.common import files, json_files
from topofuse.common.errors import UserError
from topofuse.media import images, load_frames, references

av = pytest.importorskip("av")
video = pytest.importorskip("topofuse.media.video")

OPEN_GOP = {"x264-params": "open-gop=1:keyint=12:bframes=3:b-adapt=0:scenecut=0"}
CLOSED_GOP = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}
VIDEOS = {  # file: codec, options, and whether it must be sought in
    "closed.mp4": ("libx264", CLOSED_GOP, True),
    "open.mp4": ("libx264", OPEN_GOP, True),
    "open.mkv": ("libx264", OPEN_GOP, True),
    "closed.ts": ("libx264", CLOSED_GOP, True),
    "hevc.mov": ("libx265", {"x265-params": "keyint=12:log-level=none"}, True),
    "vp9.webm": ("libvpx-vp9", {"g": "12", "deadline": "realtime"}, True),
    "plain.avi": ("mpeg4", {"g": "12"}, True),
    "vp8.webm": ("libvpx", {"g": "12", "deadline": "realtime"}, False),
    "reordered.avi": ("mpeg4", {"g": "12", "bf": "2"}, False),
    "reordered.mpg": ("mpeg2video", {"g": "12", "bf": "2"}, False),
    "refreshed.mp4": ("libx264", {"x264-params": "intra-refresh=1:keyint=12"}, False),
    "bare.h264": ("libx264", CLOSED_GOP, False),
}


def write_pan(path, codec, options, count=200):
    scene = np.asarray(noise(1, (40, 6))[0].resize((64 + count, 48)))
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, options, width=64, height=48, pix_fmt="yuv420p")
        for shift in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(scene[:, shift : shift + 64]))))
        container.mux(stream.encode())
    return path


def decoded_in_order(path):
    with av.open(path) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@pytest.mark.parametrize("name", VIDEOS)
@pytest.mark.slow
def test_seeking_gives_the_frames_that_decoding_from_the_start_does(tmp_path, monkeypatch, name):
    codec, options, must_seek = VIDEOS[name]
    path = write_pan(tmp_path / name, codec, options)
    expected = decoded_in_order(path)
    decoded, frames_of = [], video._decoded_frames
    monkeypatch.setattr(video, "_decoded_frames", lambda *args: (decoded.append(1) or x for x in frames_of(*args)))

    opened, rng = video.Video(path), random.Random(0)
    for indices in [[0, 199], [11, 12, 13], [96], *(sorted(rng.sample(range(200), 3)) for _ in range(12))]:
        decoded.clear()
        assert np.array_equal(opened.read(indices), [expected[index] for index in indices])
        assert len(decoded) < 60 or not must_seek


def test_a_video_that_starts_with_frames_that_cannot_be_decoded_is_counted_through(tmp_path):
    whole = write_pan(tmp_path / "whole.mkv", "libx264", OPEN_GOP)
    with av.open(whole) as source, av.open(tmp_path / "cut.mkv", "w") as cut:
        stream = cut.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size]
        for packet in packets[[index for index, each in enumerate(packets) if each.is_keyframe][2] :]:
            packet.stream = stream
            cut.mux(packet)
    expected = decoded_in_order(tmp_path / "cut.mkv")
    assert len(expected) < len(video.Video(tmp_path / "cut.mkv"))
    assert np.array_equal(load_frames(tmp_path / "cut.mkv", 2), [expected[0], expected[-1]])


def test_joined_recordings_whose_times_jump_back_keep_the_order_of_the_file(tmp_path):
    joined = b""
    for start in (10, 200, 100):
        with av.open(tmp_path / "piece.ts", "w") as container:
            stream = container.add_stream("libx264", 25, CLOSED_GOP, width=64, height=48, pix_fmt="yuv420p")
            for index, picture in enumerate(noise(30, (64, 48), seed=start)):
                frame = av.VideoFrame.from_image(picture)
                frame.pts = start + index
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        joined += (tmp_path / "piece.ts").read_bytes()
    (tmp_path / "joined.ts").write_bytes(joined)
    expected, opened = decoded_in_order(tmp_path / "joined.ts"), video.Video(tmp_path / "joined.ts")
    for index in (5, 40, 66, 75):
        assert np.array_equal(opened.read([index]), [expected[index]])


def test_a_folder_is_sorted_once_and_a_change_in_it_is_seen_at_once(tmp_path, monkeypatch):
    for name, frame in zip(("10", "2", "3"), noise(3), strict=True):
        frame.save(tmp_path / f"{name}.png")
    keyed, key = [], images._natural_order
    monkeypatch.setattr(images, "_natural_order", lambda path: keyed.append(path) or key(path))
    images.frame_files(tmp_path).clear()
    assert [path.stem for path in images.frame_files(tmp_path)] == ["2", "3", "10"] and len(keyed) == 3
    (tmp_path / "3.png").rename(tmp_path / "1.png")
    assert [path.stem for path in images.frame_files(tmp_path)] == ["1", "2", "10"]


def test_evaluation_looks_at_a_folders_files_once_for_all_its_questions(smolvlm, data, tmp_path, monkeypatch):
    clip = data / rows(data / "train.jsonl")[0]["image_path"]
    asked = [{"media": str(clip), "question": f"Is cube {n} red?", "answer": "yes"} for n in range(5)]
    stamped, stamp = [], references.Media.digest
    monkeypatch.setattr(references.Media, "digest", lambda self: stamped.append(self) or stamp(self))
    flags = dict(benchmark="custom", data=write_rows(tmp_path / "asked.jsonl", asked), max_new_tokens=1, workers=0)
    script("evaluate run", model=smolvlm, out=tmp_path / "out", **flags)
    assert len(stamped) == 1


def test_an_array_read_row_by_row_is_read_or_refused_as_json_loads_would(tmp_path):
    rng = random.Random(0)
    whole = ' [\r\n {"a": [1, "]"]} ,\t{"b": {"c": "é, {"}},{}\n]\n'
    texts = [whole, "[]", " [ ] ", "", "{}", "[{},]", "[{}] x", "[{}{}]", "[{}]\x0c", "[,{}]"]
    for _ in range(300):
        at = rng.randrange(len(whole))
        texts.append(whole[:at] + rng.choice(["", ",", "]", "[", " ", "{}"]) + whole[at + rng.randrange(2) :])
    for text in texts:
        (tmp_path / "rows.json").write_text(text, encoding="utf-8", newline="")
        try:
            expected = json.loads(text)
        except ValueError:
            expected = None
        if isinstance(expected, dict):  # JSON Lines of one row
            expected = [expected]
        if isinstance(expected, list) and all(isinstance(row, dict) for row in expected):
            assert list(json_files.table_rows(tmp_path / "rows.json")) == list(enumerate(expected, 1))
        else:
            with pytest.raises(UserError, match=r"rows\.json"):
                list(json_files.table_rows(tmp_path / "rows.json"))


@pytest.mark.parametrize("count", [0, 1, 256, 257, 1000])
def test_a_long_list_keeps_the_digest_that_stored_runs_have(count):
    values = [{"b": "é", "a": [index]} for index in range(count)]
    inner = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).digest()
    assert files.digest(values) == hashlib.sha256(inner).hexdigest()[:32]
