"""When each frame of a clip is shown, and which frames stand for the whole of it."""

from dataclasses import dataclass

import numpy as np

JITTER = 0.05  # seconds that a frame of a constant rate may be off, since time stamps are rounded
HELD = 1.0  # seconds that its last frame may stay longer than the others, as until the sound ends


@dataclass(frozen=True)
class Clock:
    """Times are in seconds from the first frame."""

    edges: np.ndarray  # when each frame appears, and then when the last one ends
    is_constant: bool

    @classmethod
    def at_rate(cls, length: int, rate: float) -> "Clock":
        return cls(np.arange(length + 1) / rate, is_constant=True)

    @classmethod
    def from_stamps(cls, starts: np.ndarray, end: float, rate: float) -> "Clock":
        """`rate` is kept if the stamps bear out that it is constant."""
        if len(starts) > 1:
            step = starts[-1] / (len(starts) - 1)
            off = np.abs(starts - step * np.arange(len(starts))).max()
            holds_last = end - starts[-1] > step + HELD
            if off > min(step / 2, JITTER) or holds_last:
                if end <= starts[-1]:  # the file does not say how long its last frame lasts
                    end = starts[-1] + np.median(np.diff(starts))
                return cls(np.append(starts, end), is_constant=False)
        return cls.at_rate(len(starts), rate)

    def evenly(self, span: range, count: int) -> list[int]:
        """The frames of `span` that are on screen at evenly spaced moments. One that is held may come several times."""
        edges = self.edges[span.start : span.stop + 1]
        starts = edges[:-1]
        last_moment = max(starts[-1], edges[-1] - np.median(np.diff(edges)))
        moments = np.linspace(starts[0], last_moment, count)
        on_screen = np.searchsorted(starts, moments + 1e-9, "right") - 1  # a moment may round to just before its frame
        return (span.start + on_screen).tolist()
