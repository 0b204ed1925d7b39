"""Chooses frames of an encoded clip, and decodes them into one tensor."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from pipeline.base.errors import BrokenSample
from pipeline.base.limits import CLIP_PIXELS
from pipeline.base.sample import Size
from pipeline.media.colour_spaces import to_srgb
from pipeline.media.crop import Crop, Framing
from pipeline.media.resize import Allocate, new_pixels
from pipeline.media.video.colours import space_of
from pipeline.media.video.containers import opened
from pipeline.media.video.scaling import Scaler, placed
from pipeline.media.video.track import Track


class Window(NamedTuple):
    """Which frames to take."""

    frames: int | None  # None for all of them
    fps: float | None  # None for consecutive ones
    place: float  # where to start: 0 is the earliest possible frame, and 1 the latest
    start_seconds: float | None = None  # if given, it decides the start


class DecodedClip(NamedTuple):
    video: torch.Tensor  # uint8, [3, frames, height, width]
    crop: Crop
    start_seconds: float


def decode(
    data: bytes,
    window: Window,
    size: Size | None,
    framing: Framing,
    allocate: Allocate = new_pixels,
    colors: str = "srgb",
) -> DecodedClip:
    return decode_chosen(data, partial(_frames_in, window), size, framing, allocate, colors)


def decode_chosen(
    data: bytes,
    choose: Callable[[Track], NDArray[np.intp]],
    size: Size | None,
    framing: Framing,
    allocate: Allocate = new_pixels,
    colors: str = "srgb",
) -> DecodedClip:
    """Decodes the frames whose numbers `choose` returns, in ascending order. They may repeat."""
    with opened(data, wants_alpha=colors == "srgb") as track:
        chosen = choose(track)
        numbers, firsts = np.unique(chosen, return_index=True)
        frames = track.frames(numbers.tolist())
        geometry = track.geometry(frame := next(frames))
        space = space_of(frame, track.codec_tag) if colors == "srgb" else None
        size = size or geometry.size
        CLIP_PIXELS.check(len(chosen) * size[0] * size[1], "Its frames' pixels", BrokenSample)
        video = allocate((3, len(chosen), *size))
        # In 8 bits, the curves of HDR and of linear light would show bands after the conversion.
        stored = np.empty(video.shape, np.uint16) if space else video
        with closing(Scaler(track, size, framing)) as scaler:
            for start, stop in pairwise([*firsts, len(chosen)]):
                scaler.write(next(frames) if start else frame, stored[:, start:stop])
        if space:  # last, when there are the fewest pixels
            video[...] = to_srgb(space, stored)
        start_seconds = float(track.seconds[chosen[0]])
        crop, _ = placed(geometry, size, framing)
        return DecodedClip(torch.from_numpy(video), crop, start_seconds)


def _frames_in(window: Window, track: Track) -> NDArray[np.intp]:
    """Returns the numbers of the frames nearest to start + i / fps."""
    seconds, clip, fps = track.seconds, track.shape((0, 0)), window.fps
    count = window.frames or clip.frames_at(fps)
    if count > (has := clip.frames_at(fps)):
        at_rate = f" at {fps:g} fps" if fps else ""
        raise BrokenSample(f"it has {has} frame(s){at_rate}, and its bucket needs {count}")
    if fps is None or clip.fps is None:
        return np.arange(count) + _first_frame(window, seconds, clip.frames - count + 1)
    moments = np.arange(count) / fps
    starts = int(seconds.searchsorted(seconds[-1] + 0.5 / clip.fps - moments[-1]))
    first = _first_frame(window, seconds, max(1, starts))
    return _nearest(seconds, moments + (window.start_seconds or seconds[first]))


def _first_frame(window: Window, seconds: NDArray[np.float64], starts: int) -> int:
    """Chooses among the first `starts` frames, which leave room for the whole length."""
    if window.start_seconds is None:
        return min(starts - 1, int(starts * window.place))
    # The extra time is that of a frame after the last, which is the nearest to any later start.
    step = seconds[-1] / max(1, len(seconds) - 1)
    first = int(_nearest(np.append(seconds, seconds[-1] + step), window.start_seconds))
    if window.start_seconds and first >= starts:
        raise BrokenSample(
            f"it ends too soon to start at {window.start_seconds:.2f} s, as the sample's other "
            "clip does. Decode the shorter clip first"
        )
    return first


def _nearest(seconds: NDArray[np.float64], moments: ArrayLike) -> NDArray[np.intp]:
    # If two frames are equally near, take the earlier. The 1e-9 guards against rounding errors.
    return np.asarray(((seconds[:-1] + seconds[1:]) / 2 + 1e-9).searchsorted(moments))
