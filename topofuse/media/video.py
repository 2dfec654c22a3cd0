"""Chosen frames of a video file. Only they are kept in memory, and the stated length is not trusted."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import dropwhile
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

from topofuse.common import limits
from topofuse.common.errors import UserError
from topofuse.media.images import Blob, readable, to_rgb

HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG
TO_SRGB = {"dst_color_trc": ColorTrc.IEC61966_2_1, "dst_color_primaries": ColorPrimaries.BT709}
WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's default decoders drop WebM's transparency


def _as_shown(frame: av.VideoFrame, stream: av.VideoStream, converter: VideoReformatter) -> Image.Image:
    """With square pixels, turned and mirrored by the display matrix, in sRGB and on white."""
    size = max(round(frame.width * (stream.sample_aspect_ratio or 1)), 1), frame.height
    limits.check_image("a frame", size)
    clear = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    colours: dict[str, Any] = TO_SRGB if frame.color_trc in HDR else {}
    pixels = converter.reformat(frame, format="rgba" if clear else "rgb24", **colours).to_ndarray()
    image = to_rgb(Image.fromarray(pixels)).resize(size, Image.Resampling.BICUBIC)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # x, y is shown at a x + c y, b x + d y
    image, across, down = (image.transpose(Image.Transpose.TRANSPOSE), c, b) if abs(b) > abs(a) else (image, a, d)
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if across < 0 else image
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if down < 0 else image


class Video:
    def __init__(self, path: Path | Blob) -> None:
        """Count and time the frames by walking the packets, which decodes nothing."""
        self.path, self.length = path, 0
        self._size: tuple[int, int] | None = None
        first, last = math.inf, -math.inf
        with self._open() as (packets, stream):
            limits.check_image(f"a frame of {path}", (stream.width, stream.height))
            for packet in packets:
                if packet.size and not packet.is_discard:
                    self.length += 1
                    if packet.pts is not None:
                        first, last = min(first, packet.pts), max(last, packet.pts)
            stated = float(stream.average_rate or stream.guessed_rate or 1)
            timed = (self.length - 1) / float((last - first) * (stream.time_base or 1)) if last > first else stated
        self.rate = stated if math.isclose(stated, timed, rel_tol=0.02) else timed  # time stamps are rounded
        if not self.length:
            raise UserError(f"the video {path} has no frames")

    def __len__(self) -> int:
        return self.length

    def size(self, index: int) -> tuple[int, int]:
        self._size = self._size or self.read([0])[0].size
        return self._size

    @contextmanager
    def _open(self) -> Iterator[tuple[Iterator[av.Packet], av.VideoStream]]:
        """The main video stream, and its packets from the first that can be decoded."""
        options = {"protocol_whitelist": "file", "max_pixels": str(limits.IMAGE_PIXELS)}  # a playlist gets no network
        try:
            with av.open(readable(self.path), "r", options=options, metadata_errors="replace") as container:
                stream = container.streams.best("video")
                if (
                    not isinstance(stream, av.VideoStream)
                    or not stream.codec_context
                    or container.format.name == "tty"  # FFmpeg would film a text file
                    or stream.disposition & av.stream.Disposition.attached_pic
                ):
                    raise UserError(f"{self.path} has no video stream that can be decoded")
                yield dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream)), stream
        except av.FFmpegError as error:
            raise UserError(f"cannot read the video {self.path}: {error.strerror}") from error

    def _decode(self, wanted: set[int]) -> tuple[dict[int, Image.Image], int]:
        """Those of the wanted frames that exist, and how many frames were passed."""
        # Our own converter: PyAV's shared one keeps threads, and would hang in a loader worker forked after its use.
        found, count, converter = {}, 0, VideoReformatter()
        with self._open() as (packets, stream):
            decoder: Any = stream.codec_context
            if decoder.name in WITH_ALPHA and "1" in map(stream.metadata.get, ("alpha_mode", "ALPHA_MODE")):
                decoder = av.CodecContext.create(WITH_ALPHA[decoder.name], "r")
            for count, frame in enumerate((frame for packet in packets for frame in decoder.decode(packet)), 1):
                if count - 1 in wanted:
                    image = found[count - 1] = _as_shown(frame, stream, converter)
                    limits.check_sample(str(self.path), len(wanted), len(wanted) * image.width * image.height)
                if len(found) == len(wanted):
                    break
        return found, count

    def read(self, indices: Sequence[int]) -> list[Image.Image]:
        """The frames at these ascending indices, as a player shows them."""
        limits.check_sample(str(self.path), len(indices))
        found, count = self._decode(set(indices))
        if not count:
            raise UserError(f"the video {self.path} is damaged: none of its frames decodes")
        if len(found) < len(indices):  # some packets hold no picture, so the same spacing goes over those that do
            indices = [index * (count - 1) // (self.length - 1) for index in indices]
            found, _ = self._decode(set(indices))
        return [found[index] for index in indices]


@lru_cache(maxsize=4096)
def _open_version(path: Path, size: int, modified: int) -> Video:
    return Video(path)


def open_video(path: Path | Blob) -> Video:
    """Many rows name one video, and its frames are counted once."""
    if isinstance(path, Blob):
        return Video(path)
    status = path.stat()
    return _open_version(path.resolve(), status.st_size, status.st_mtime_ns)
