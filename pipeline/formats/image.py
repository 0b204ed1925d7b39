"""Encoded image to upright RGB pixels at a bucket's size."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import interpolate

from pipeline.core.errors import BrokenSample
from pipeline.core.limits import PIXELS
from pipeline.core.sample import Size
from pipeline.formats import crop
from pipeline.formats.crop import Box
from pipeline.formats.deep_grey import as_8_bits, is_deep_grey
from pipeline.formats.image_header import opened, read_header
from pipeline.formats.jpeg import decode_scaled, reduced

Pixels = NDArray[np.uint8]
Colour = tuple[int, int, int]

_TOLERATED_ERROR = 255**2 / 10**3.55  # 35.5 dB PSNR


class Decoded(NamedTuple):
    image: torch.Tensor  # uint8, [3, height, width]
    original_size: Size
    box: Box


def decode(
    data: bytes, bucket: Size | None, place: float, background: Colour, scaled_decode: bool
) -> Decoded:
    """Scale to cover `bucket` and crop at `place`; with no bucket, keep the whole image."""
    stored, orientation = read_header(data)
    PIXELS.check(stored[0] * stored[1], "Its pixels", BrokenSample)
    size = crop.turned(stored, orientation)
    # Work as stored, and turn last: by then there are far fewer pixels.
    box = crop.stored_box(crop.cover_box(size, bucket or size, place), stored, orientation)
    target = crop.turned(bucket or size, orientation)
    reduction = min((box[3] - box[1]) / target[0], (box[2] - box[0]) / target[1])
    pixels, factor = _pixels(data, stored, reduction if scaled_decode else 1, background)
    if pixels.shape[:2] != reduced(stored, factor):
        raise BrokenSample(f"its header says {stored}, but it decodes to {pixels.shape[:2]}")
    box = crop.aligned(box, stored, factor)
    left, top, right, bottom = (edge // factor for edge in box)
    image = _resized(pixels[top:bottom, left:right], target)
    return Decoded(_upright(image, orientation), size, crop.upright_box(box, stored, orientation))


def _pixels(data: bytes, size: Size, reduction: float, background: Colour) -> tuple[Pixels, int]:
    """The image, and the factor by which the decoder has already reduced it."""
    error = 0.0
    for factor in (8, 4, 2, 1):
        # One step less has about a tenth of the error, so there may be no point in trying it.
        if factor > 1 and (factor > reduction or (error := error / 10) > _TOLERATED_ERROR):
            continue
        pixels = decode_scaled(data, size, factor)
        if pixels is None:
            break
        if (
            factor == 1
            or (error := _error_of_scaling(pixels, factor, reduction)) <= _TOLERATED_ERROR
        ):
            return pixels, factor
    return _any_format(data, background), 1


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


def _resized(pixels: Pixels, size: Size) -> torch.Tensor:
    # torch's vectorised kernel wants uint8 that is contiguous with channels last.
    image = torch.from_numpy(np.ascontiguousarray(pixels)[None]).permute(0, 3, 1, 2)
    if pixels.shape[:2] != size:
        image = interpolate(image, size, mode="bicubic", antialias=True)
    return image[0]


def _upright(image: torch.Tensor, orientation: int) -> torch.Tensor:
    left_right, top_bottom, transpose = crop.TURNS[orientation]
    if axes := [axis for axis, flip in ((2, left_right), (1, top_bottom)) if flip]:
        image = image.flip(axes)
    return image.transpose(1, 2) if transpose else image
