"""A clip's length and upright size."""

import math
from typing import NamedTuple

from pipeline.base.sample import Size
from pipeline.media.crop import TURNS, Box, turned

_ORIENTATIONS = {steps: orientation for orientation, steps in TURNS.items()}


class Clip(NamedTuple):
    frames: int
    fps: float | None  # the mean rate, or None if the clip counts as `frames` long at any rate
    height: int
    width: int

    @staticmethod
    def of(frames: int, span: float, size: Size) -> "Clip":
        """Builds a Clip from `span`, the seconds from the first frame to the last.

        The span leaves out the last frame's duration, because containers disagree on it.
        """
        return Clip(frames, float(f"{(frames - 1) / span:.7g}") if span > 0 else None, *size)

    @property
    def size(self) -> Size:
        return self.height, self.width

    @property
    def is_sound(self) -> bool:
        """Whether the values are valid. Use it on a Clip loaded from a sidecar or an index."""
        has_rate = self.fps is None or (type(self.fps) in (int, float) and 0 < self.fps < math.inf)
        return has_rate and all(type(n) is int and n > 0 for n in (self.frames, *self.size))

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


def as_clip(size: Size | Clip) -> Clip:
    """Returns the size as a Clip. An image becomes a clip of one frame."""
    return size if isinstance(size, Clip) else Clip(1, None, *size)


def orientation_of(a: float, b: float, c: float, d: float) -> int:
    """The EXIF orientation of a display matrix, which shows (x, y) at (ax + cy, bx + dy)."""
    return _ORIENTATIONS[(b < 0, c < 0, True) if abs(b) > abs(a) else (a < 0, d < 0, False)]


def shown_size(stored: Size, pixel_aspect: float, orientation: int) -> Size:
    """The size that a player shows: upright, with the width adjusted for non-square pixels."""
    return turned((stored[0], max(1, round(stored[1] * pixel_aspect))), orientation)
