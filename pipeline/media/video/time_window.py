"""A sample's `__window__`: the part of its clip that counts."""

import math
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.base.errors import BrokenSample
from pipeline.media.shape import Shape

Seconds = NDArray[np.float64]  # when each frame is shown, counted from the file's first frame

# Lists round the time of a scene's first frame, often to hundredths of a second.
_ROUNDING = 0.006
# A last scene often ends at the length that the container states, which includes longer sound.
_OVERHANG = 0.25
CLOCK_ERROR = 0.002  # between two timestamps that are stored in milliseconds
_BETWEEN_NUMBERS = re.compile(r"\s*[,;\s]\s*")


class TimeWindow(NamedTuple):
    start: float
    end: float

    @staticmethod
    def parse(value: Any) -> "TimeWindow | None":
        """Takes a `__window__`, which may be the text of a cell. An empty one gives None."""
        if not is_set(value):
            return None
        is_text = isinstance(value, str)
        numbers = _BETWEEN_NUMBERS.split(value.strip("[]() ")) if is_text else value
        with suppress(TypeError, ValueError):
            start, end = map(float, numbers)
            if 0 <= start < end < math.inf and not isinstance(value, bytes | dict | set):
                return TimeWindow(start, end)
        raise BrokenSample(
            f"its __window__ must be (start, end) in seconds, with 0 <= start < end, not "
            f"{value!r:.80}"
        )

    def frames_in(self, clip: Shape, seconds: Seconds | None = None) -> slice:
        """Returns the frames that begin in the window. Without their times, the rate is even."""
        if self.end > clip.duration + _OVERHANG:
            raise BrokenSample(f"{self} is outside its clip, which lasts {clip.duration:.2f} s")
        rate = clip.fps or 1
        bounds = [moment - min(_ROUNDING, 0.25 / rate) for moment in self]
        if seconds is None:
            first, stop = (min(math.ceil(bound * rate), clip.frames) for bound in bounds)
        else:
            first, stop = seconds.searchsorted(bounds).tolist()
        if first < stop:
            return slice(first, stop)
        if self.start >= clip.duration:
            raise BrokenSample(f"{self} has no frame of its clip")
        shown = max(0, first - 1)  # this frame stays for the whole window
        return slice(shown, shown + 1)

    def shape_in(self, clip: Shape, seconds: Seconds | None = None) -> Shape:
        part = self.frames_in(clip, seconds)
        even = clip._replace(frames=part.stop - part.start)
        if seconds is None or clip.fps is None:
            return even
        # A constant rate must give the same shape with the frames' times and without.
        span = float(seconds[part.stop - 1] - seconds[part.start])
        if abs(span - (even.frames - 1) / clip.fps) < CLOCK_ERROR:
            return even
        return Shape.of_clip(clip.size, even.frames, span)

    def __str__(self) -> str:
        return f"the window from {self.start:g} to {self.end:g} s"


def timing_of(seconds: Seconds) -> Shape:
    """Returns the length and the rate of a clip with these times. Its size is left at zero."""
    return Shape.of_times((0, 0), seconds)


def is_set(value: Any) -> bool:
    """Whether a `__window__` is not empty, as it is in a list's rows of images and whole clips."""
    return bool(value.strip()) if isinstance(value, str) else value is not None
