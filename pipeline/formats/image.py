"""Encoded image to upright pixels, cropped and scaled."""

import math
from typing import NamedTuple

import numpy as np
import torch

from pipeline.core.errors import BrokenSample
from pipeline.core.limits import PIXELS
from pipeline.core.sample import Size
from pipeline.formats import crop, mask, resize
from pipeline.formats.crop import Crop, Framing, Region
from pipeline.formats.deep_grey import as_8_bits, is_deep_grey
from pipeline.formats.image_header import Header, opened, read_header
from pipeline.formats.jpeg import decode_scaled, reduced
from pipeline.formats.resize import Allocate, Pixels, inside, new_pixels

Colour = tuple[int, int, int]

_TOLERATED_ERROR = 255**2 / 10**3.55  # 35.5 dB PSNR


class Method(NamedTuple):
    filter: str = "bicubic"  # which gives RGB; "nearest" gives the stored values
    background: Colour = (255, 255, 255)
    scaled_decode: bool = True


class Decoded(NamedTuple):
    image: torch.Tensor  # [channels, height, width]
    crop: Crop
    orientation: int


def decode(
    data: bytes,
    size: Size | None,
    framing: Framing,
    method: Method,
    allocate: Allocate = new_pixels,
) -> Decoded:
    header = read_header(data)
    wanted = crop.crop_of(crop.turned(*header), size, framing)
    return _cut_out(data, header, wanted, method, allocate, may_move=True)


def decode_like(first: Decoded, data: bytes, method: Method, allocate: Allocate) -> torch.Tensor:
    """The very part of this image that `first` shows of its own, at the same size."""
    stored, orientation = read_header(data)
    # A tool that ignores EXIF draws the mask on the photo as it is stored, lying on its side.
    upright = first.crop.original_size
    lying = crop.turned(upright, first.orientation)
    if orientation == 1 and crop.cropped_share(stored, lying) < crop.cropped_share(stored, upright):
        orientation = first.orientation
    return _cut_out(
        data, Header(stored, orientation), first.crop, method, allocate, may_move=False
    ).image


def _cut_out(
    data: bytes, header: Header, wanted: Crop, method: Method, allocate: Allocate, may_move: bool
) -> Decoded:
    """With `may_move`, the box goes to the nearest whole pixels of a scaled decode."""
    stored, orientation = header
    PIXELS.check(stored[0] * stored[1], "Its pixels", BrokenSample)
    # Work as stored, and turn last: by then there are far fewer pixels.
    frame, size = (crop.turned(s, orientation) for s in (wanted.original_size, wanted.size))
    box = crop.stored_box(wanted.box, frame, orientation)
    region = crop.in_proportion(box, frame, stored)
    turns = crop.turns(orientation, wanted.is_flipped)
    if method.filter == "nearest":
        image = _turned(
            mask.nearest(_checked(mask.values_in(data), stored, 1), region, size), turns
        )
    else:
        pixels, factor = _pixels(data, stored, region, size, method)
        if may_move:
            region = box = crop.aligned(box, stored, factor)
            wanted = wanted._replace(box=crop.upright_box(box, stored, orientation))
        _checked(pixels, stored, factor)
        image = _bicubic(pixels, _reduced(region, factor), turns, allocate((3, *wanted.size)))
    return Decoded(image, wanted, orientation)


def _checked(pixels: Pixels, stored: Size, factor: int) -> Pixels:
    if pixels.shape[:2] != reduced(stored, factor):
        raise BrokenSample(f"its header says {stored}, but it decodes to {pixels.shape[:2]}")
    return pixels


def _reduced(region: Region, factor: int) -> Region:
    left, top, right, bottom = region
    return left / factor, top / factor, right / factor, bottom / factor


def _pixels(
    data: bytes, stored: Size, region: Region, size: Size, method: Method
) -> tuple[Pixels, int]:
    """The whole image, and the factor by which the decoder has already reduced it."""
    rows, columns = region[3] - region[1], region[2] - region[0]
    reduction = min(rows / size[0], columns / size[1]) if method.scaled_decode else 1
    # A small part may have far more detail than the image has on average.
    is_close_up = max(rows / stored[0], columns / stored[1]) < 0.9
    error = 0.0
    for factor in (8, 4, 2, 1):
        # One step less has about a tenth of the error, so there may be no point in trying it.
        if factor > 1 and (factor > reduction or (error := error / 10) > _TOLERATED_ERROR):
            continue
        if (pixels := decode_scaled(data, stored, factor)) is None:
            break
        seen = inside(pixels, _reduced(region, factor)) if is_close_up else pixels
        if factor == 1 or (error := _error_of_scaling(seen, factor, reduction)) <= _TOLERATED_ERROR:
            return pixels, factor
    return _any_format(data, method.background), 1


def _error_of_scaling(pixels: Pixels, factor: int, reduction: float) -> float:
    """A high estimate of the mean squared error that scaled decoding will leave in the result.

    It blurs fine detail, which shows as curvature between neighbouring pixels. The constants are
    fitted on photos, textures and rendered text; docs/performance.md has the check.
    """
    if min(pixels.shape[:2]) < 3:
        return math.inf
    green = pixels[..., 1]
    twice = 2 * green[1:-1:7, 1:-1:5].astype(np.float32)
    down = twice - green[:-2:7, 1:-1:5] - green[2::7, 1:-1:5]
    across = twice - green[1:-1:7, :-2:5] - green[1:-1:7, 2::5]
    curvature = float((down * down + across * across).mean())
    return curvature * factor / 150 / (reduction / factor) ** 4


def _any_format(data: bytes, background: Colour) -> Pixels:
    with opened(data) as image:
        if is_deep_grey(image):
            pixels = np.repeat(as_8_bits(image)[..., None], 3, axis=2)
            if "transparency" in image.info:
                pixels[np.asarray(image) == image.info["transparency"]] = background
            return pixels
        if not image.has_transparency_data:
            return np.array(image.convert("RGB"))
        layer = image.convert("RGBA")
        canvas = layer.convert("RGB")
        canvas.paste(background, (0, 0, *canvas.size))
        canvas.paste(layer, mask=layer)
        return np.array(canvas)


def _bicubic(
    pixels: Pixels, region: Region, turns: tuple[bool, bool, bool], planes: Pixels
) -> torch.Tensor:
    left_right, top_bottom, transpose = turns
    as_stored = new_pixels(planes.swapaxes(1, 2).shape) if transpose else planes
    resize.resize_into(as_stored, pixels, region, left_right, top_bottom)
    if transpose:
        planes[...] = as_stored.swapaxes(1, 2)
    return torch.from_numpy(planes)


def _turned(image: torch.Tensor, turns: tuple[bool, bool, bool]) -> torch.Tensor:
    left_right, top_bottom, transpose = turns
    if axes := [axis for axis, flip in ((2, left_right), (1, top_bottom)) if flip]:
        image = image.flip(axes)
    return image.transpose(1, 2) if transpose else image
