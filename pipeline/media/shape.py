"""The shape in which an image or a clip is shown: upright, in square pixels, without margins."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.base.errors import DataError
from pipeline.base.sample import Size

Box = tuple[int, int, int, int]  # left, top, right, bottom

# For each EXIF orientation, the steps that make the stored image upright, in order:
# (mirror left-right, mirror top-bottom, transpose).
TURNS = {
    1: (False, False, False),
    2: (True, False, False),
    3: (True, True, False),
    4: (False, True, False),
    5: (False, False, True),
    6: (False, True, True),
    7: (True, True, True),
    8: (True, False, True),
}
_ORIENTATIONS = {steps: orientation for orientation, steps in TURNS.items()}


class AmbiguousSize(DataError):
    """The sample is not broken, but has no single size. For example, its images differ in size."""


class Shape(NamedTuple):
    """The size and length of an image, a clip or an array. An image has one frame."""

    height: int
    width: int
    frames: int = 1
    fps: float | None = None  # the mean rate, or None if it counts as `frames` long at any rate
    is_clip: bool = False  # a clip may have one frame too

    @staticmethod
    def of_clip(size: Size, frames: int, span: float) -> "Shape":
        """`span` is the seconds from the first frame to the last.

        It leaves out the last frame's duration, because containers disagree on it.
        """
        fps = float(f"{(frames - 1) / span:.7g}") if span > 0 else None
        return Shape(*size, frames, fps, is_clip=True)

    @staticmethod
    def of_times(size: Size, seconds: NDArray[np.float64]) -> "Shape":
        return Shape.of_clip(size, len(seconds), float(seconds[-1] - seconds[0]))

    @staticmethod
    def from_stored(row: Sequence[Any]) -> "Shape":
        """The inverse of `stored`. Raises ValueError or TypeError if the row is invalid."""
        if len(row) == 2:
            shape = Shape(*row)
        else:
            frames, fps, height, width = row
            shape = Shape(height, width, frames, fps, is_clip=True)
        has_counts = all(type(n) is int and n > 0 for n in (*shape.size, shape.frames))
        fps = shape.fps
        has_rate = fps is None or (type(fps) in (int, float) and 0 < fps < math.inf)
        if not (has_counts and has_rate):
            raise ValueError(f"{row} is not a size")
        return shape

    def stored(self) -> tuple[Any, ...]:
        """Returns the numbers that sidecars, indexes and surveys store."""
        return (self.frames, self.fps, self.height, self.width) if self.is_clip else self.size

    @property
    def size(self) -> Size:
        return self.height, self.width

    @property
    def duration(self) -> float:
        """In seconds, if the last frame lasts as long as the others do on average."""
        return self.frames / self.fps if self.fps else 0.0

    @property
    def still(self) -> "Shape":
        """The shape of one frame, as an image."""
        return Shape(self.height, self.width) if self.is_clip else self

    def frames_at(self, fps: float | None) -> int:
        """Returns how many frames the clip yields when it is sampled at `fps`."""
        if fps is None or self.fps is None:
            return self.frames
        ratio = fps / self.fps
        # The first count allows sampling until half a frame after the last frame. The second is
        # the clip's duration times `fps`, which can be larger if the clip's own rate is lower.
        return max(int((self.frames - 0.5) * ratio) + 1, int(round(self.frames * ratio, 1)))


class Aperture(NamedTuple):
    """The margins that a container tells a player to cut off each frame, in stored pixels."""

    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0
    # If an mp4 states no shape for its pixels, FFmpeg derives one from the track's size. That is
    # wrong if the track has the size that is left within the margins.
    misleads_ffmpeg: bool = False

    def box_in(self, stored: Size) -> Box:
        """Returns the part of a frame that is shown. Margins that leave nothing are ignored."""
        height, width = stored
        if self.left + self.right >= width or self.top + self.bottom >= height:
            return 0, 0, width, height
        return self.left, self.top, width - self.right, height - self.bottom


def size_of_box(box: Box) -> Size:
    left, top, right, bottom = box
    return bottom - top, right - left


def turned(size: Size, orientation: int) -> Size:
    """Converts a stored size to the upright size, or back."""
    return (size[1], size[0]) if orientation > 4 else size


def orientation_of(a: float, b: float, c: float, d: float) -> int:
    """The EXIF orientation of a display matrix, which shows (x, y) at (ax + cy, bx + dy)."""
    return _ORIENTATIONS[(b < 0, c < 0, True) if abs(b) > abs(a) else (a < 0, d < 0, False)]


def shown_size(stored: Size, pixel_aspect: float, orientation: int) -> Size:
    """The size that a player shows: upright, with the width adjusted for non-square pixels."""
    return turned((stored[0], max(1, round(stored[1] * pixel_aspect))), orientation)
