"""Chooses how far libjpeg-turbo may reduce a JPEG while decoding it, without visible loss.

The choice depends only on the file and the crop, so a sample looks the same after a resume.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.base.sample import Size
from pipeline.media.crop import Region, reduced_region
from pipeline.media.image.jpeg import Frame, decode_scaled, scalable_frame, starts_grey
from pipeline.media.resize import Pixels, inside

_TOLERATED_ERROR = 255**2 / 10**3.55  # 35.5 dB PSNR. It is the unit of the errors below.


class Scaled(NamedTuple):
    pixels: Pixels  # of the whole image
    factor: int = 1  # by which the pixels are reduced
    grid: int = 1  # the largest acceptable factor. The crop may be aligned to multiples of it.


def decode(data: bytes, stored: Size, region: Region, reduction: float) -> Scaled | None:
    """Decodes a JPEG at a reduced size, as far as the estimated error allows.

    `reduction` is the total factor from `region` to the output. Returns None if the file is
    damaged, or is not a kind of JPEG that is safe to decode this way.
    """
    if (frame := scalable_frame(data, stored)) is None:
        return None
    # A small crop may have far more detail than the whole image, so it is measured on its own.
    rows, columns = region[3] - region[1], region[2] - region[0]
    is_close_up = max(rows / stored[0], columns / stored[1]) < 0.9
    decoded: dict[int, Pixels] = {}

    def at(factor: int) -> Pixels:
        if factor not in decoded:
            decoded[factor] = decode_scaled(data, frame, factor)
        return decoded[factor]

    def error_at(factor: int, step: int) -> float:
        """Estimates the error at `factor`, from a decode with `step` times that resolution."""
        seen = at(factor // step)
        if is_close_up:
            left, top, right, bottom = (int(e) * step for e in reduced_region(region, factor))
            seen = inside(seen, (left, top, right, bottom))
        return _curvature(seen, step) * factor / 150 / (reduction / factor) ** 4 / _TOLERATED_ERROR

    error = 0.0
    try:
        for factor in (8, 4, 2):
            # Halving the factor leaves about a tenth of the error. Skip it if that is too much.
            if factor > reduction or (error := error / 10) > 1:
                continue
            # A decode costs nearly the same at any scale. So if this factor is likely to fail,
            # decode at twice the resolution, and estimate the error from those pixels.
            is_risky = factor not in decoded and _is_likely_to_blur(data, frame, factor, reduction)
            step = 2 if is_risky else 1
            error = error_at(factor, step)
            if is_risky and 0.85 < error < 1.05:  # too close to call from the finer pixels
                error = error_at(factor, 1)
            if error <= 1:
                return Scaled(at(factor // step), factor // step, factor)
        return Scaled(at(1))
    except ValueError:
        return None


def _is_likely_to_blur(data: bytes, frame: Frame, factor: int, reduction: float) -> bool:
    """Guesses, before decoding, whether `factor` will fail the error estimate.

    The constants are fitted on the same images as those in `error_at`. A wrong guess never costs
    detail, because the estimate still runs.
    """
    detail = frame.bits_per_pixel * math.sqrt(frame.quantisation_step)  # similar at any quality
    error: float = (detail / 8) ** 2 * (factor / 2) ** 1.2 / (reduction / factor) ** 4
    # A grey image may be text, which blurs four times as much as its file size suggests.
    return error > 1 or (4 * error > 1 and starts_grey(data, frame))


def _curvature(pixels: Pixels, step: int) -> float:
    """The mean squared second difference between neighbouring squares of `step` x `step` pixels.

    This measures the fine detail that scaled decoding blurs. The constants in `error_at` turn it
    into a cautious estimate of the error. They are fitted on photos, textures and text, and
    docs/performance.md#quality has the results.
    """
    green = pixels[..., pixels.shape[2] // 2]
    height, width = (side // step for side in green.shape)
    if min(height, width) < 3:
        return math.inf

    def squares(down: int, across: int) -> NDArray[np.float32]:
        """Sums the squares in every seventh row and fifth column, from this offset on."""
        part = green[down * step :, across * step :][: (height - 2) * step, : (width - 2) * step]
        total = part[:: 7 * step, :: 5 * step].astype(np.float32)
        for row, column in list(np.ndindex(step, step))[1:]:
            total += part[row :: 7 * step, column :: 5 * step]
        return total

    twice = 2 * squares(1, 1)
    down, across = twice - squares(0, 1) - squares(2, 1), twice - squares(1, 0) - squares(1, 2)
    return float((down * down + across * across).mean()) / step**4
