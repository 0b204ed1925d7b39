"""Crop geometry for images and clips, under any EXIF orientation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.base.sample import Size
from pipeline.media.shape import TURNS, Box, turned

Region = tuple[float, float, float, float]  # a box whose edges may cut through pixels


class Framing(NamedTuple):
    """The crop and flip choices for one sample. The default is the largest centred box."""

    down: float = 0.5  # the box's position: 0 at the top, 1 at the bottom
    across: float = 0.5  # 0 at the left, 1 at the right
    area: float = 1.0  # as a share of the largest box that has the output's aspect ratio
    is_flipped: bool = False


class Turns(NamedTuple):
    """The steps that make stored pixels upright, in order: two mirrorings and a transposition."""

    left_right: bool
    top_bottom: bool
    transpose: bool


class Crop(NamedTuple):
    """A crop: `box` is cut from the upright picture, scaled to `size`, and flipped if asked."""

    original_size: Size
    box: Box
    size: Size
    is_flipped: bool
    lost_share: float  # of the picture's area

    @property
    def top_left(self) -> Size:
        """The crop's offset in the scaled and flipped picture, as SDXL's conditioning takes it."""
        height, width = self.size
        left, top, right, bottom = self.box
        margin = self.original_size[1] - right if self.is_flipped else left
        return round(top * height / (bottom - top)), round(margin * width / (right - left))

    def region_in(self, stored: Size, orientation: int) -> Region:
        """Returns the box in a picture as it is stored, which may have another resolution."""
        if orientation == 1 and stored == self.original_size:
            return self.box
        frame = turned(self.original_size, orientation)
        return in_proportion(stored_box(self.box, frame, orientation), frame, stored)


def crop_of(original_size: Size, size: Size | None, framing: Framing) -> Crop:
    """Returns the crop that fills `size`. With no size, the output has the original size."""
    height, width = original_size
    size = size or original_size
    scale = min(height / size[0], width / size[1]) * math.sqrt(framing.area)
    rows = round(size[0] * scale) or 1
    columns = round(size[1] * scale) or 1
    top = min(height - rows, int((height - rows + 1) * framing.down))
    left = min(width - columns, int((width - columns + 1) * framing.across))
    lost = cropped_share(original_size, size)
    lost += (1 - lost) * (1 - framing.area)
    box = left, top, left + columns, top + rows
    return Crop(original_size, box, size, framing.is_flipped, lost)


def cropped_share(size: Sequence[int], bucket: Sequence[int]) -> float:
    """The share of an image's area that is cut off after it is scaled to cover the bucket."""
    ratio = size[-2] * bucket[-1] / (size[-1] * bucket[-2])
    return 1 - (ratio if ratio < 1 else 1 / ratio)


def have_one_shape(size: Size, other: Size) -> bool:
    """Whether one picture may be a resized copy of the other.

    It allows for a pixel of rounding, and 2% more, since tools round sides to a multiple of 8.
    """
    return cropped_share(size, other) <= 0.02 + 1 / (min(*size, *other) + 1)


def enlargement(size: Sequence[int], bucket: Sequence[int]) -> float:
    """The factor by which an image is scaled to cover the bucket. A frame count is ignored."""
    return max(bucket[-2] / size[-2], bucket[-1] / size[-1])


def aligned(box: Region, size: Size, factor: int) -> Box:
    """Returns the nearest box inside the image whose edges are multiples of `factor`."""

    def span(start: float, stop: float, side: int) -> tuple[int, int]:
        length = min(round((stop - start) / factor), side // factor)
        first = min(round(start / factor), side // factor - length)
        return first * factor, (first + length) * factor

    left, top, right, bottom = box
    left, right = span(left, right, size[1])
    top, bottom = span(top, bottom, size[0])
    return left, top, right, bottom


def reduced_region(region: Region, factor: int) -> Region:
    left, top, right, bottom = region
    return left / factor, top / factor, right / factor, bottom / factor


def in_proportion(box: Box, size: Size, other: Size) -> Region:
    """Maps a box in a picture of `size` to the same part of a picture of size `other`."""
    left, right = (edge * other[1] / size[1] for edge in box[::2])
    top, bottom = (edge * other[0] / size[0] for edge in box[1::2])
    return left, top, right, bottom


def turns(orientation: int, is_flipped: bool) -> Turns:
    left_right, top_bottom, transpose = TURNS[orientation]
    if transpose:
        return Turns(left_right, top_bottom != is_flipped, True)
    return Turns(left_right != is_flipped, top_bottom, False)


def stored_box(upright: Box, stored_size: Size, orientation: int) -> Box:
    return _mirrored(_transposed(upright, orientation), stored_size, orientation)


def upright_box(stored: Box, stored_size: Size, orientation: int) -> Box:
    return _transposed(_mirrored(stored, stored_size, orientation), orientation)


def _transposed(box: Box, orientation: int) -> Box:
    left, top, right, bottom = box
    return (top, left, bottom, right) if orientation > 4 else box


def _mirrored(box: Box, size: Size, orientation: int) -> Box:
    left, top, right, bottom = box
    left_right, top_bottom, _ = TURNS[orientation]
    if left_right:
        left, right = size[1] - right, size[1] - left
    if top_bottom:
        top, bottom = size[0] - bottom, size[0] - top
    return left, top, right, bottom
