"""Decode chosen frames of a video file. Only they are kept in memory, and the file's stated length is not trusted."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import dropwhile
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from topofuse.common import limits
from topofuse.common.errors import UserError
from topofuse.media.colours import CODES, Codes, check_convertible
from topofuse.media.images import Blob, readable, to_rgb
from topofuse.media.timing import Clock

WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's default decoders drop WebM's transparency
REORDERED = 32  # the most places between where a frame is stored and where it is shown
HIDDEN_FRAMES = {"vp8"}  # codecs in which an ordinary packet may hold no picture, so that frames must be counted


def _apply_display_matrix(image: Image.Image, matrix: bytes) -> Image.Image:
    """Turn and mirror a frame. The matrix says that the pixel at (x, y) is shown at (a x + c y, b x + d y)."""
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(b) > abs(a):  # the frame is stored on its side
        image = image.transpose(Image.Transpose.TRANSPOSE)
        across = c
        down = b
    else:
        across = a
        down = d
    if across < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if down < 0:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image


def _as_shown(frame: av.VideoFrame, stream: av.VideoStream, converter: VideoReformatter) -> Image.Image:
    """A frame as a player shows it: with square pixels, in sRGB on white, and turned by its display matrix."""
    pixel_aspect = stream.sample_aspect_ratio or 1
    width = max(round(frame.width * pixel_aspect), 1)
    size = (width, frame.height)
    limits.check_image("a frame", size)

    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    pixel_format = "rgba" if has_alpha else "rgb24"
    image = Image.fromarray(converter.reformat(frame, format=pixel_format).to_ndarray())
    tagged: Any = frame if hasattr(frame, "color_trc") else stream.codec_context  # PyAV 15's frames have no codes
    image.info[CODES] = Codes(tagged.color_primaries, tagged.color_trc)
    image = to_rgb(image)
    image = image.resize(size, Image.Resampling.BICUBIC)

    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    return _apply_display_matrix(image, bytes(matrix))


@dataclass(frozen=True)
class _Timeline:
    """What the packets say of the frames. Times are in the stream's own units."""

    count: int
    times: np.ndarray  # ascending, of those frames that have one
    end: int  # when the last of them ends
    keyframes: np.ndarray  # the times of the frames at which decoding can start
    jumps_back: bool  # as in recordings that were joined, whose frames are then not in the order of their times

    @property
    def span(self) -> int:
        return int(self.times[-1] - self.times[0]) if len(self.times) else 0

    @property
    def names_every_frame(self) -> bool:
        """Whether each frame has a time of its own, and is shown in that order."""
        return len(self.times) == self.count and bool(np.diff(self.times).all()) and not self.jumps_back


def _read_timeline(packets: Iterator[av.Packet]) -> _Timeline:
    count = 0
    times = []
    last = (-math.inf, 0)  # the start and the end of the frame that is shown last
    keyframes = []
    for packet in packets:
        if packet.size and not packet.is_discard:
            count += 1
            if packet.pts is not None:
                times.append(packet.pts)
                last = max(last, (packet.pts, packet.pts + (packet.duration or 0)))
                if packet.is_keyframe:
                    keyframes.append(packet.pts)
    # A codec moves a frame by a few places at most.
    moved = np.abs(np.argsort(times) - np.arange(len(times)))
    jumps_back = keyframes != sorted(keyframes) or bool((moved > REORDERED).any())
    return _Timeline(count, np.sort(times), last[1], np.sort(keyframes), jumps_back)


def _frame_rate(stream: av.VideoStream, count: int, span: float) -> float:
    """Frames a second. Time stamps are rounded, so the stated rate is kept unless they clearly contradict it."""
    stated = float(stream.average_rate or stream.guessed_rate or 1)
    if not span:
        return stated
    seconds = float(span * (stream.time_base or 1))
    timed = (count - 1) / seconds
    return stated if math.isclose(stated, timed, rel_tol=0.02) else timed


def _clock(stream: av.VideoStream, timeline: _Timeline, rate: float) -> Clock | None:
    flags = av.format.Flags(stream.container.format.flags)
    if av.format.Flags.no_timestamps in flags:  # a bare stream, whose rate is a guess
        return None
    if timeline.jumps_back:  # its stamps span only one of the recordings that were joined
        return Clock.at_rate(timeline.count, float(stream.average_rate or stream.guessed_rate or rate))
    if len(timeline.times) < timeline.count or not timeline.span:
        return Clock.at_rate(timeline.count, rate)
    tick = stream.time_base or Fraction(1)
    edges = (np.append(timeline.times, timeline.end) - timeline.times[0]) * float(tick.numerator) / tick.denominator
    return Clock.from_stamps(edges[:-1], edges[-1], rate)


def _decoder(stream: av.VideoStream) -> Any:
    """The stream's own decoder, or one that keeps its transparency if it has any."""
    codec = stream.codec_context.name
    has_alpha = "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE"))
    if codec in WITH_ALPHA and has_alpha:
        return av.CodecContext.create(WITH_ALPHA[codec], "r")
    return stream.codec_context


def _decoded_frames(packets: Iterator[av.Packet], decoder: Any) -> Iterator[av.VideoFrame]:
    for packet in packets:
        yield from decoder.decode(packet)


class Video:
    """The frames of a video file."""

    def __init__(self, path: Path | Blob) -> None:
        """Count and time the frames by walking the packets, which decodes nothing."""
        self.path = path
        self._size: tuple[int, int] | None = None
        with self._open() as (packets, stream):
            limits.check_image(f"a frame of {path}", (stream.width, stream.height))
            self.timeline = _read_timeline(packets)
            self.length = self.timeline.count
            self.rate = _frame_rate(stream, self.length, self.timeline.span)
            self.clock = _clock(stream, self.timeline, self.rate)
        if not self.length:
            raise UserError(f"the video {path} has no frames")

    def __len__(self) -> int:
        return self.length

    def size(self, index: int) -> tuple[int, int]:
        """The first frame's size stands for every frame's."""
        if self._size is None:
            (first,) = self.read([0])
            self._size = first.size
        return self._size

    @contextmanager
    def _open(self) -> Iterator[tuple[Iterator[av.Packet], av.VideoStream]]:
        """The packets of the main video stream, from the first that can be decoded, and that stream."""
        options = {
            "protocol_whitelist": "file",  # so that a playlist cannot reach the network
            "max_pixels": str(limits.IMAGE_PIXELS),
        }
        try:
            with av.open(readable(self.path), "r", options=options, metadata_errors="replace") as container:
                stream = container.streams.best("video")
                if (
                    not isinstance(stream, av.VideoStream)
                    or not stream.codec_context
                    or container.format.name == "tty"  # FFmpeg would render a text file as a video
                    or stream.disposition & av.stream.Disposition.attached_pic  # the cover of an audio file
                ):
                    raise UserError(f"{self.path} has no video stream that can be decoded")
                codes = Codes(stream.codec_context.color_primaries, stream.codec_context.color_trc)
                check_convertible(f"the wide-gamut or HDR video {self.path}", codes)
                packets = dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
                yield packets, stream
        except av.FFmpegError as error:
            raise UserError(f"cannot read the video {self.path}: {error.strerror}") from error

    def _shown(
        self, frame: av.VideoFrame, stream: av.VideoStream, converter: VideoReformatter, count: int
    ) -> Image.Image:
        """The frame as a player shows it. It is refused if a sample of `count` such frames would be too large."""
        image = _as_shown(frame, stream, converter)
        limits.check_sample(str(self.path), count, count * image.width * image.height)
        return image

    def _runs(self, wanted: set[int]) -> dict[int, int]:
        """What has to be decoded: from the index of a keyframe to that of the last wanted frame that depends on it."""
        starts = np.union1d(np.searchsorted(self.timeline.times, self.timeline.keyframes), [0])
        runs = {0: 0}  # the first frame shows whether the count starts where the packets do
        for index in sorted(wanted):
            start = starts[np.searchsorted(starts, index, "right") - 1]
            runs[int(start)] = index
        return runs

    def _frames_from(self, start: int, stream: av.VideoStream, decoder: Any) -> Iterator[av.VideoFrame]:
        """Jump to the keyframe with this index, and decode on from there."""
        time = int(self.timeline.times[start])
        # Some containers seek by the order of decoding, and land late. So aim a few frames early.
        container: Any = stream.container
        container.seek(int(self.timeline.times[max(start - REORDERED, 0)]), stream=stream)
        decoder.flush_buffers()
        packets = container.demux(stream)
        packets = dropwhile(lambda packet: not packet.is_keyframe or packet.pts is None or packet.pts < time, packets)
        # Frames that are stored behind a keyframe and shown ahead of it need the previous one.
        return dropwhile(lambda frame: frame.pts is not None and frame.pts < time, _decoded_frames(packets, decoder))

    def _seek(self, wanted: set[int]) -> dict[int, Image.Image] | None:
        """The wanted frames, each decoded from its keyframe. None if frames do not come out as the packets promise."""
        converter = VideoReformatter()
        found = {}
        with self._open() as (packets, stream):
            untimed = stream.container.format.name == "avi" and stream.codec_context.has_b_frames  # it has no times
            if untimed or stream.codec_context.name in HIDDEN_FRAMES or not self.timeline.names_every_frame:
                return None
            decoder = _decoder(stream)
            for start, last in self._runs(wanted).items():
                frames = self._frames_from(start, stream, decoder) if start else _decoded_frames(packets, decoder)
                for index in range(start, last + 1):
                    frame = next(frames, None)
                    if frame is None or frame.pts != self.timeline.times[index]:
                        return None
                    if index in wanted:
                        found[index] = self._shown(frame, stream, converter, len(wanted))
        return found

    def _decode(self, wanted: set[int]) -> tuple[dict[int, Image.Image], int]:
        """Those of the wanted frames that exist, and how many frames were decoded, from the start, to find them."""
        # PyAV's shared converter keeps threads, and would hang in a loader worker that was forked after its use.
        converter = VideoReformatter()
        found = {}
        count = 0
        with self._open() as (packets, stream):
            for index, frame in enumerate(_decoded_frames(packets, _decoder(stream))):
                count = index + 1
                if index in wanted:
                    found[index] = self._shown(frame, stream, converter, len(wanted))
                if len(found) == len(wanted):
                    break
        return found, count

    def read(self, indices: Sequence[int]) -> list[Image.Image]:
        """The frames at these ascending indices, as a player shows them."""
        limits.check_sample(str(self.path), len(indices))
        if found := self._seek(set(indices)):
            return [found[index] for index in indices]
        found, count = self._decode(set(indices))
        if not count:
            raise UserError(f"the video {self.path} is damaged: none of its frames decodes")
        if len(found) < len(indices):
            # Some packets held no picture, so the same spacing is spread over those that did.
            indices = [index * (count - 1) // (self.length - 1) for index in indices]
            found, _ = self._decode(set(indices))
        return [found[index] for index in indices]


@lru_cache(maxsize=512)
def _open_version(path: Path, size: int, modified: int) -> Video:
    """`size` and `modified` are only part of the cache's key, so that a changed file is opened again."""
    return Video(path)


def open_video(path: Path | Blob) -> Video:
    """Open a video. Many rows of a dataset name the same file, so its frames are counted only once."""
    if isinstance(path, Blob):
        return Video(path)
    status = path.stat()
    return _open_version(path.resolve(), status.st_size, status.st_mtime_ns)
