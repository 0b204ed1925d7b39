"""Decodes frames of a clip, an animation or an image into one tensor."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.base.errors import BrokenSample
from pipeline.base.limits import CLIP_PIXELS
from pipeline.media.colour_spaces import Space, from_code_points, to_srgb
from pipeline.media.image import decoding as image
from pipeline.media.image.decoding import Decoded, Method, Placing
from pipeline.media.resize import Allocate, new_pixels
from pipeline.media.video import animations
from pipeline.media.video.containers import is_animation, opened
from pipeline.media.video.excerpts import Numbers, nearest_frames
from pipeline.media.video.scaling import Scaler, placed
from pipeline.media.video.time_window import Seconds, TimeWindow
from pipeline.media.video.track import UNSPECIFIED, Track, errors_as_broken

_DOLBY_VISION = ("dvh1", "dvhe")  # the profiles that any player can show also state a curve

# Numbers from ITU-T H.273.
_TELEVISION_PRIMARIES = (5, 6, 7, 22)  # BT.601's and their like, which are close to BT.709's
_PAL = (5, 5)  # its curve is a gamma of 2.8 on paper, but it is made and shown like BT.709's
_BT709_PRIMARIES, _BT2020_PRIMARIES, _BT2020_MATRICES = 1, 9, (9, 10)


class OpenClip(NamedTuple):
    """A clip, an animation or an image, whose frames can be decoded by one method."""

    data: bytes
    method: Method
    seconds: Seconds = np.zeros(1)
    track: Track | None = None

    @property
    def is_still(self) -> bool:
        return self.track is None and len(self.seconds) == 1

    def decode(self, chosen: Numbers, placing: Placing, allocate: Allocate = new_pixels) -> Decoded:
        """Returns these frames, as [channels, frames, height, width]."""
        if self.track:
            with errors_as_broken():
                return _decode_track(
                    self.track, self.seconds[chosen], placing, self.method, allocate
                )
        if not self.is_still:
            return image.decode_frames(self.data, chosen.tolist(), placing, self.method, allocate)
        if len(chosen) == 1:
            still = image.decode(
                self.data, placing, self.method, lambda shape: allocate((3, 1, *shape[1:]))[:, 0]
            )
            return still._replace(pixels=still.pixels[:, None])
        still = image.decode(self.data, placing, self.method)
        return still._replace(pixels=still.pixels[:, None].repeat(1, len(chosen), 1, 1))


@contextmanager
def open_clip(
    data: bytes, method: Method, window: TimeWindow | None = None, wants_sound: bool = False
) -> Iterator[OpenClip]:
    if is_animation(data):
        yield OpenClip(data, method, animations.frame_times(data))
        return
    wants_alpha = method.colors == "srgb" or method.filter == "nearest"
    with opened(data, window, wants_alpha, wants_sound) as (track, seconds):
        yield OpenClip(data, method, seconds, track)


def _decode_track(
    track: Track, moments: Seconds, placing: Placing, method: Method, allocate: Allocate
) -> Decoded:
    chosen = nearest_frames(track.seconds, moments)  # the track may have only a window's frames
    if not np.allclose(track.seconds[chosen], moments, rtol=0, atol=1e-6):
        raise BrokenSample("its frames are not where its index says")
    numbers, firsts, counts = np.unique(chosen, return_index=True, return_counts=True)
    frames = track.frames(numbers.tolist())
    frame = next(frames)
    geometry = track.geometry(frame)
    placing = placing._replace(size=placing.size or geometry.size)
    crop, orientation, _ = placed(geometry, placing)
    height, width = crop.size
    CLIP_PIXELS.check(len(chosen) * height * width, "Its frames' pixels", BrokenSample)
    with closing(Scaler(track, placing)) as scaler:
        if method.filter == "nearest":
            masks = [_mask_of(track, scaler, own, placing) for own in chain([frame], frames)]
            if len({(mask.shape, mask.dtype) for mask in masks}) > 1:
                raise BrokenSample("its pixels change their format, so its values cannot be kept")
            repeated = [masks[at] for at in numbers.searchsorted(chosen)]
            return Decoded(torch.stack(repeated, 1), crop, orientation)
        space = _space_of(frame, track.codec_tag) if method.colors == "srgb" else None
        video = allocate((3, len(chosen), height, width))
        # In 8 bits, the curves of HDR and of linear light would show bands after the conversion.
        stored = np.empty(video.shape, np.uint16) if space else video
        for own, first, count in zip(chain([frame], frames), firsts, counts, strict=True):
            scaler.write(own, stored[:, first : first + count])
    if space:  # last, when there are the fewest pixels
        video[...] = to_srgb(space, stored)
    return Decoded(torch.from_numpy(video), crop, orientation)


def _mask_of(track: Track, scaler: Scaler, frame: Any, placing: Placing) -> torch.Tensor:
    crop, orientation, _ = placed(track.geometry(frame), placing)
    return image.nearest(scaler.values_of(frame), crop, orientation)


def _space_of(frame: Any, codec_tag: str) -> Space | None:
    """Returns the colour space to convert from. Ordinary video counts as sRGB, and gives None."""
    primaries, curve = frame.color_primaries, frame.color_trc
    if codec_tag in _DOLBY_VISION and curve == UNSPECIFIED:  # it would come out green and purple
        raise BrokenSample(
            "it is Dolby Vision profile 5, whose colours we cannot convert. Convert it to HDR10"
        )
    if (primaries, curve) == _PAL:
        return None
    if primaries in _TELEVISION_PRIMARIES:
        primaries = _BT709_PRIMARIES
    if primaries == UNSPECIFIED and frame.colorspace in _BT2020_MATRICES:
        primaries = _BT2020_PRIMARIES
    space = from_code_points(primaries, curve)
    return None if space == Space() else space
