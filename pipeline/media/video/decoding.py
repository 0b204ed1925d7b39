"""Chooses frames of an encoded clip, and decodes them into one tensor."""

from collections.abc import Callable
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from pipeline.base.errors import BrokenSample
from pipeline.base.limits import CLIP_PIXELS
from pipeline.base.sample import Size
from pipeline.media.colour_spaces import Space, from_code_points, to_srgb
from pipeline.media.crop import Crop, Framing
from pipeline.media.image.decoding import Method, decode_frames
from pipeline.media.resize import Allocate, new_pixels
from pipeline.media.shape import Shape
from pipeline.media.video import animations
from pipeline.media.video.containers import is_animation, opened
from pipeline.media.video.scaling import Scaler, placed

_DOLBY_VISION = ("dvh1", "dvhe")  # the profiles that any player can show also state a curve

# Numbers from ITU-T H.273.
_UNSPECIFIED = 2
_TELEVISION_PRIMARIES = (5, 6, 7, 22)  # BT.601's and their like, which are close to BT.709's
_PAL = (5, 5)  # its curve is a gamma of 2.8 on paper, but it is made and shown like BT.709's
_BT709_PRIMARIES, _BT2020_PRIMARIES, _BT2020_MATRICES = 1, 9, (9, 10)


class Excerpt(NamedTuple):
    """Which frames to take."""

    frames: int | None  # None for all of them
    fps: float | None  # None for consecutive ones
    place: float  # where to start: 0 is the earliest possible frame, and 1 the latest
    start_seconds: float | None = None  # if given, it decides the start

    def choose(self, seconds: NDArray[np.float64]) -> NDArray[np.intp]:
        """Takes the frames' times. Returns the numbers of those nearest to start + i / fps."""
        clip = Shape.of_clip((0, 0), len(seconds), float(seconds[-1]))
        available = clip.frames_at(self.fps)
        count = self.frames or available
        if count > available:
            at_rate = f" at {self.fps:g} fps" if self.fps else ""
            raise BrokenSample(
                f"it has {available} frame(s){at_rate}, and its bucket needs {count}"
            )
        if self.fps is None or clip.fps is None:
            return np.arange(count) + self._first_frame(seconds, clip.frames - count + 1)
        moments = np.arange(count) / self.fps
        starts = int(seconds.searchsorted(seconds[-1] + 0.5 / clip.fps - moments[-1]))
        first = self._first_frame(seconds, max(1, starts))
        return _nearest(seconds, moments + (self.start_seconds or seconds[first]))

    def _first_frame(self, seconds: NDArray[np.float64], starts: int) -> int:
        """Chooses among the first `starts` frames, which leave room for the whole length."""
        if self.start_seconds is None:
            return min(starts - 1, int(starts * self.place))
        # The extra time is that of a frame after the last, which is the nearest to any later start.
        step = seconds[-1] / max(1, len(seconds) - 1)
        first = int(_nearest(np.append(seconds, seconds[-1] + step), self.start_seconds))
        if self.start_seconds and first >= starts:
            raise BrokenSample(
                f"it ends too soon to start at {self.start_seconds:.2f} s, as the sample's other "
                "clip does. Decode the shorter clip first"
            )
        return first


class DecodedClip(NamedTuple):
    video: torch.Tensor  # uint8, [3, frames, height, width]
    crop: Crop
    start_seconds: float


def decode(
    data: bytes,
    choose: Callable[[NDArray[np.float64]], NDArray[np.intp]],
    size: Size | None,
    framing: Framing,
    allocate: Allocate = new_pixels,
    colors: str = "srgb",
) -> DecodedClip:
    """Decodes the frames whose numbers `choose` returns, in ascending order. They may repeat."""
    if is_animation(data):
        seconds = animations.frame_times(data)
        chosen = choose(seconds)
        method = Method(colors=colors)
        pictures = decode_frames(data, chosen.tolist(), size, framing, method, allocate)
        return DecodedClip(pictures.image, pictures.crop, float(seconds[chosen[0]]))
    with opened(data, wants_alpha=colors == "srgb") as track:
        chosen = choose(track.seconds)
        numbers, firsts = np.unique(chosen, return_index=True)
        frames = track.frames(numbers.tolist())
        frame = next(frames)
        geometry = track.geometry(frame)
        space = _space_of(frame, track.codec_tag) if colors == "srgb" else None
        size = size or geometry.size
        CLIP_PIXELS.check(len(chosen) * size[0] * size[1], "Its frames' pixels", BrokenSample)
        video = allocate((3, len(chosen), *size))
        # In 8 bits, the curves of HDR and of linear light would show bands after the conversion.
        stored = np.empty(video.shape, np.uint16) if space else video
        with closing(Scaler(track, size, framing)) as scaler:
            for start, stop in pairwise([*firsts, len(chosen)]):
                if start > 0:
                    frame = next(frames)
                scaler.write(frame, stored[:, start:stop])
        if space:  # last, when there are the fewest pixels
            video[...] = to_srgb(space, stored)
        start_seconds = float(track.seconds[chosen[0]])
        crop, _ = placed(geometry, size, framing)
        return DecodedClip(torch.from_numpy(video), crop, start_seconds)


def _nearest(seconds: NDArray[np.float64], moments: ArrayLike) -> NDArray[np.intp]:
    # If two frames are equally near, take the earlier. The 1e-9 guards against rounding errors.
    return np.asarray(((seconds[:-1] + seconds[1:]) / 2 + 1e-9).searchsorted(moments))


def _space_of(frame: Any, codec_tag: str) -> Space | None:
    """Returns the colour space to convert from. Ordinary video counts as sRGB, and gives None."""
    primaries, curve = frame.color_primaries, frame.color_trc
    if codec_tag in _DOLBY_VISION and curve == _UNSPECIFIED:  # it would come out green and purple
        raise BrokenSample(
            "it is Dolby Vision profile 5, whose colours we cannot convert. Convert it to HDR10"
        )
    if (primaries, curve) == _PAL:
        return None
    if primaries in _TELEVISION_PRIMARIES:
        primaries = _BT709_PRIMARIES
    if primaries == _UNSPECIFIED and frame.colorspace in _BT2020_MATRICES:
        primaries = _BT2020_PRIMARIES
    space = from_code_points(primaries, curve)
    return None if space == Space() else space
