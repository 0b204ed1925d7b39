"""Choosing how far libjpeg-turbo may reduce a JPEG as it decodes, without visible loss.

The choice depends on the file and the crop alone, so a sample looks the same after a resume.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.core.sample import Size
from pipeline.formats.crop import Region, reduced_region
from pipeline.formats.jpeg import Frame, decode_scaled, scalable_frame, starts_grey
from pipeline.formats.resize import Pixels, inside

_TOLERATED_ERROR = 255**2 / 10**3.55  # 35.5 dB PSNR. The errors below are multiples of it.


class Scaled(NamedTuple):
    pixels: Pixels  # of the whole image
    factor: int = 1  # by which they are reduced
    grid: int = 1  # the largest factor that would do. The crop may move to its whole pixels.


def decode(data: bytes, stored: Size, region: Region, reduction: float) -> Scaled | None:
    """`region` is to be reduced that much in all. None for another kind of file, or for damage."""
    if (frame := scalable_frame(data, stored)) is None:
        return None
    # A small part may have far more detail than the image has on average.
    rows, columns = region[3] - region[1], region[2] - region[0]
    is_close_up = max(rows / stored[0], columns / stored[1]) < 0.9
    decoded: dict[int, Pixels] = {}

    def at(factor: int) -> Pixels:
        if factor not in decoded:
            decoded[factor] = decode_scaled(data, frame, factor)
        return decoded[factor]

    def error_at(factor: int, step: int) -> float:
        """From pixels that are `step` times as fine."""
        seen = at(factor // step)
        if is_close_up:
            left, top, right, bottom = (int(e) * step for e in reduced_region(region, factor))
            seen = inside(seen, (left, top, right, bottom))
        return _curvature(seen, step) * factor / 150 / (reduction / factor) ** 4 / _TOLERATED_ERROR

    error = 0.0
    try:
        for factor in (8, 4, 2):
            # One step less has about a tenth of the error, so there may be no point in trying it.
            if factor > reduction or (error := error / 10) > 1:
                continue
            # Most of a decode's cost is the same at any scale, so avoid one that is thrown away.
            skips = factor not in decoded and _is_likely_to_blur(data, frame, factor, reduction)
            step = 2 if skips else 1
            error = error_at(factor, step)
            if skips and 0.85 < error < 1.05:  # too near to judge by other pixels than its own
                error = error_at(factor, 1)
            if error <= 1:
                return Scaled(at(factor // step), factor // step, factor)
        return Scaled(at(1))
    except ValueError:
        return None


def _is_likely_to_blur(data: bytes, frame: Frame, factor: int, reduction: float) -> bool:
    """A guess before decoding, fitted on the same images as the estimate. It never costs detail."""
    detail = frame.bits_per_pixel * math.sqrt(frame.quantisation_step)  # alike at every quality
    error: float = (detail / 8) ** 2 * (factor / 2) ** 1.2 / (reduction / factor) ** 4
    # What is grey may be text, which blurs four times as much as its bytes suggest.
    return error > 1 or (4 * error > 1 and starts_grey(data, frame))


def _curvature(pixels: Pixels, step: int) -> float:
    """The mean squared curvature between neighbouring squares of `step` pixels a side.

    Scaled decoding blurs fine detail, and this is a measure of it. The constants that make it a
    high estimate of the error are fitted on photos, textures and text, and docs/performance.md has
    the check.
    """
    green = pixels[..., pixels.shape[2] // 2]
    height, width = (side // step for side in green.shape)
    if min(height, width) < 3:
        return math.inf

    def squares(down: int, across: int) -> NDArray[np.float32]:
        """Of every seventh row and fifth column, from this corner on."""
        part = green[down * step :, across * step :][: (height - 2) * step, : (width - 2) * step]
        total = part[:: 7 * step, :: 5 * step].astype(np.float32)
        for row, column in list(np.ndindex(step, step))[1:]:
            total += part[row :: 7 * step, column :: 5 * step]
        return total

    twice = 2 * squares(1, 1)
    down, across = twice - squares(0, 1) - squares(2, 1), twice - squares(1, 0) - squares(1, 2)
    return float((down * down + across * across).mean()) / step**4
