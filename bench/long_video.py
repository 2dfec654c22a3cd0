"""Eight frames of a long video, beside those of a short one. It is the only part that needs PyAV."""

from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

from bench.host import CPU, picture
from bench.setting import Setting
from bench.timing import difference, row, watching
from topofuse.common.json_files import Json
from topofuse.media.images import spaced
from topofuse.media.video import Video

RATE = 30  # frames a second


def write_piece(path: Path, seconds: int) -> None:
    """A pan over a picture, in H.264 with the encoder's own keyframe interval."""
    scene = np.asarray(picture(0, (640 + seconds * RATE, 360)))
    with av.open(path, "w") as container:
        stream: Any = container.add_stream("libx264", RATE, {"preset": "veryfast"}, width=640, height=360)
        for shift in range(seconds * RATE):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(scene[:, shift : shift + 640]))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def repeat_piece(piece: Path, seconds: int, times: int, path: Path) -> Path:
    with av.open(path, "w") as container:
        with av.open(piece) as source:
            stream = container.add_stream_from_template(source.streams.video[0])
        for number in range(times):
            with av.open(piece) as source:
                packets: Any = source.demux()
                for packet in packets:
                    if packet.size:
                        shift = round(number * seconds / packet.time_base)
                        packet.pts += shift
                        packet.dts += shift
                        packet.stream = stream
                        container.mux(packet)
    return path


def eight_frames(path: Path) -> list[Image.Image]:
    video = Video(path)
    return video.read(spaced(len(video), 8))


def video(setting: Setting) -> dict[str, Json]:
    seconds = setting.pick(24, 24, 1)
    piece = setting.scratch / "piece.mp4"
    write_piece(piece, seconds)
    watches = []
    for times in setting.pick((5, 50), (5, 50), (1, 3)):
        path = repeat_piece(piece, seconds, times, setting.scratch / f"{times}.mp4")
        with watching(CPU) as watch:
            for _ in range(5):
                frames = watch.time(partial(eight_frames, path))
        watches.append(watch)

    wanted = spaced(times * seconds * RATE, 8)
    with av.open(path) as container:
        decoded = enumerate(container.decode(video=0))
        expected = [torch.tensor(frame.to_ndarray(format="rgb24")) for index, frame in decoded if index in wanted]
    error = difference([torch.tensor(np.asarray(frame)) for frame in frames], expected)
    short, long = watches
    return {"long_video": row(long, short, error, 0)}
