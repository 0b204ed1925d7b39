"""Chooses which frames to take from a clip, and from the clips that go with it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.base.errors import BrokenSample
from pipeline.media.shape import Shape
from pipeline.media.video.time_window import Seconds, TimeWindow, timing_of

Numbers = NDArray[np.intp]  # of frames, in ascending order. They may repeat.


class Excerpt(NamedTuple):
    """Which frames to take."""

    frames: int | None  # None for all of them
    fps: float | None  # None for consecutive ones
    place: float  # where to start: 0 is the earliest possible frame, and 1 the latest
    start_seconds: float | None = None  # if given, it decides the start
    window: TimeWindow | None = None

    def choose(self, seconds: Seconds) -> Numbers:
        """Takes the times of all frames. Returns those that are nearest to start + i / fps."""
        clip = whole = timing_of(seconds)
        part = slice(0, len(seconds))
        if self.window:
            clip, part = self.window.shape_in(whole, seconds), self.window.frames_in(whole, seconds)
        available = clip.frames_at(self.fps)
        count = self.frames or available
        if count <= available:
            chosen = self._among(seconds[part], clip, count)
        elif self.window and count <= self.window.shape_in(whole).frames_at(self.fps):
            # The rate drops in this window. An address gives only the mean rate, so frames repeat.
            moments = seconds[part.start] + np.arange(count) / (self.fps or whole.fps or 1)
            chosen = nearest_frames(seconds[part], moments)
        else:
            where = f" in {self.window}" if self.window else ""
            at_rate = f" at {self.fps:g} fps" if self.fps else ""
            raise BrokenSample(
                f"it has {available} frame(s){at_rate}{where}, and its bucket needs {count}"
            )
        return np.asarray(part.start + chosen)

    def _among(self, seconds: Seconds, clip: Shape, count: int) -> Numbers:
        if self.fps is None or clip.fps is None:
            return np.arange(count) + self._first_frame(seconds, clip.frames - count + 1)
        moments = np.arange(count) / self.fps
        starts = int(seconds.searchsorted(seconds[-1] + 0.5 / clip.fps - moments[-1]))
        first = self._first_frame(seconds, max(1, starts))
        return nearest_frames(seconds, moments + (self.start_seconds or seconds[first]))

    def _first_frame(self, seconds: Seconds, starts: int) -> int:
        """Chooses among the first `starts` frames, which leave room for the whole length."""
        if self.start_seconds is None:
            return min(starts - 1, int(starts * self.place))
        # The extra time is that of a frame after the last, which is the nearest to any later start.
        step = (seconds[-1] - seconds[0]) / max(1, len(seconds) - 1)
        first = int(nearest_frames(np.append(seconds, seconds[-1] + step), self.start_seconds))
        if self.start_seconds > seconds[0] and first >= starts:
            raise BrokenSample(
                f"it ends too soon to start at {self.start_seconds:.2f} s, as the sample's other "
                "clip does. Decode the shorter clip first, or both with fields="
            )
        return first


def shared_window(
    window: TimeWindow | None, clips: dict[str, Seconds]
) -> tuple[TimeWindow | None, str]:
    """Returns the part of the first clip for which all have frames, and the clip that ends it.

    A single frame lasts for ever.
    """
    durations = {name: timing_of(own).duration for name, own in clips.items()}
    shortest = next(iter(clips))
    start, end = window or (0.0, durations[shortest])
    for name, duration in durations.items():
        if 0 < duration < min(end, durations[shortest]):
            window, shortest = TimeWindow(start, duration), name
    return window, shortest


def frames_at(moments: Seconds, seconds: Seconds, window: TimeWindow | None) -> Numbers:
    """Returns a clip's frames for these moments, from inside the window."""
    part = slice(0, len(seconds))
    if window and len(seconds) > 1:
        part = window.frames_in(timing_of(seconds), seconds)
    return np.asarray(part.start + nearest_frames(seconds[part], moments))


def nearest_frames(seconds: Seconds, moments: ArrayLike) -> Numbers:
    # If two frames are equally near, take the earlier. The 1e-9 guards against rounding errors.
    return np.asarray(((seconds[:-1] + seconds[1:]) / 2 + 1e-9).searchsorted(moments))
