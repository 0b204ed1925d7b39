"""Fast JPEG decoding with TurboJPEG, for the kinds of JPEG that it is known to handle.

simplejpeg sizes its buffer for the scale that we ask for. A lossless JPEG ignores that scale and
overruns the buffer, which kills the process. So only the kinds listed here as safe go to
simplejpeg, and Pillow decodes the rest.

A JPEG is reduced while it is decoded, as far as that causes no visible loss. The choice depends
only on the file and the crop, so a sample looks the same after a resume.
"""

import math
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from pipeline.base.sample import Size
from pipeline.media.crop import Region, reduced_region
from pipeline.media.resize import Pixels, inside

# Baseline, extended and progressive: the DCT frames with Huffman coding.
_SCALABLE_FRAMES = (0xC0, 0xC1, 0xC2)
_QUANTISATION = 0xDB
# Tables, application data and comments. Every decoder skips these by their stated length.
_BEFORE_THE_FRAME = frozenset((0xC4, _QUANTISATION, 0xDD, *range(0xE0, 0xF0), 0xFE))
# The sampling factors, as two hex digits for each component: horizontal, then vertical.
_SAMPLINGS = {
    bytes.fromhex(factors)
    for factors in (
        *("11", "21", "12", "22"),  # grey
        *("111111", "211111", "221111", "121111", "411111"),  # 4:4:4, 4:2:2, 4:2:0, 4:4:0, 4:1:1
        *("121212", "221212"),  # 4:4:4 and 4:2:2 as ffmpeg writes them
    )
}
_TOLERATED_ERROR = 255**2 / 10**3.55  # 35.5 dB PSNR. It is the unit of the estimated errors.
# By factor, the errors for which an estimate from finer pixels may decide otherwise than the real
# one. That would move the crop. At full size, the decoder interpolates the colours differently.
_TOO_CLOSE_TO_CALL = {2: (0.85, 1.05), 4: (0.95, 1.02), 8: (0.95, 1.02)}


class Scaled(NamedTuple):
    pixels: Pixels  # of the whole image
    factor: int = 1  # by which the pixels are reduced
    grid: int = 1  # the largest acceptable factor. The crop may be aligned to multiples of it.


class _JpegFrame(NamedTuple):
    start: int  # the offset of the frame header in the file
    size: Size
    is_grey: bool
    quantisation: bytes  # the first table, which is for luma


def reduced(size: Size, factor: int) -> Size:
    return -(-size[0] // factor), -(-size[1] // factor)


def _scalable_frame(data: bytes, size: Size) -> _JpegFrame | None:
    """Returns the JPEG's frame header if it is of a safe kind and states `size`, else None."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at = 2
    table = b""
    try:
        while True:
            lead, marker, length = struct.unpack_from(">BBH", data, at)
            if lead != 0xFF or length < 2:
                return None
            if marker not in _BEFORE_THE_FRAME:
                break
            if marker == _QUANTISATION:
                table = table or data[at + 5 : at + 69]
            at += 2 + length
        bits, height, width, components = struct.unpack_from(">BHHB", data, at + 4)
    except struct.error:
        return None
    sampling = data[at + 11 : at + 10 + 3 * components : 3]
    if not (
        marker in _SCALABLE_FRAMES
        and (bits, length, (height, width)) == (8, 8 + 3 * components, size)
        and len(sampling) == components
        and sampling in _SAMPLINGS
    ):
        return None
    return _JpegFrame(at, size, components == 1, table)


def _starts_grey(data: bytes, frame: _JpegFrame) -> bool:
    """Whether the first rows have no colour. Grey scans are often saved with three channels."""
    if frame.is_grey:
        return True
    # Decode a copy whose header claims 16 rows, with enough data for them at 8 bits a pixel.
    height_at = frame.start + 5
    rest = data[height_at + 2 : height_at + 1024 + 16 * frame.size[1]]
    try:
        top = simplejpeg.decode_jpeg(
            data[:height_at] + struct.pack(">H", 16) + rest, min_height=1, min_width=1, strict=False
        )
    except ValueError:
        return False
    values: bytes = top.tobytes()
    return values[::3] == values[1::3] == values[2::3]


def _decode_scaled(data: bytes, frame: _JpegFrame, factor: int) -> Pixels:
    """Returns RGB or grey pixels, reduced by 1, 2, 4 or 8. Raises ValueError on any damage."""
    height, width = reduced(frame.size, factor)
    pixels: Pixels = simplejpeg.decode_jpeg(
        data, "GRAY" if frame.is_grey else "RGB", min_height=height, min_width=width
    )
    if pixels.shape[:2] != (height, width):
        raise ValueError("the decoder chose a different scale")
    return pixels


def decode(data: bytes, stored: Size, region: Region, reduction: float) -> Scaled | None:
    """Decodes a JPEG at a reduced size, as far as the estimated error allows.

    `reduction` is the total factor from `region` to the output. Returns None if the file is
    damaged, or is not a kind of JPEG that is safe to decode this way.
    """
    frame = _scalable_frame(data, stored)
    if frame is None:
        return None
    try:
        if reduction < 2:
            return Scaled(_decode_scaled(data, frame, 1))
        return _smallest_sharp(data, frame, region, reduction)
    except ValueError:
        return None


def _smallest_sharp(data: bytes, frame: _JpegFrame, region: Region, reduction: float) -> Scaled:
    # A small crop may have far more detail than the whole image, so it is measured on its own.
    left, top, right, bottom = region
    is_close_up = max((bottom - top) / frame.size[0], (right - left) / frame.size[1]) < 0.9
    decoded: dict[int, Pixels] = {}

    def at(factor: int) -> Pixels:
        if factor not in decoded:
            decoded[factor] = _decode_scaled(data, frame, factor)
        return decoded[factor]

    def error_at(factor: int, step: int) -> float:
        """Estimates the error at `factor`, from a decode with `step` times that resolution."""
        seen = at(factor // step)
        if is_close_up:
            left, top, right, bottom = (int(e) * step for e in reduced_region(region, factor))
            seen = inside(seen, (left, top, right, bottom))
        return _curvature(seen, step) * factor / 150 / (reduction / factor) ** 4 / _TOLERATED_ERROR

    error = 0.0
    for factor in (8, 4, 2):
        error /= 10  # halving the factor leaves about a tenth of the error
        if factor > reduction or error > 1:
            continue
        # A decode costs nearly the same at any scale. So if this factor is likely to fail,
        # decode at twice the resolution, and estimate the error from those pixels.
        is_risky = factor not in decoded and _is_likely_to_blur(data, frame, factor, reduction)
        step = 2 if is_risky else 1
        error = error_at(factor, step)
        low, high = _TOO_CLOSE_TO_CALL[factor]
        if is_risky and low < error < high:
            error = error_at(factor, 1)
        if error <= 1:
            return Scaled(at(factor // step), factor // step, factor)
    return Scaled(at(1))


def _is_likely_to_blur(data: bytes, frame: _JpegFrame, factor: int, reduction: float) -> bool:
    """Guesses, before decoding, whether `factor` will fail the error estimate.

    The constants are fitted on the same images as those in `error_at`. A wrong guess never costs
    detail, because the estimate still runs. At a larger factor it says yes sooner, since a finer
    decode then adds little, while a second one still takes as long as the first.
    """
    bits_per_pixel = 8 * (len(data) - frame.start) / math.prod(frame.size)
    detail = bits_per_pixel * math.sqrt(sum(frame.quantisation) / 64)  # similar at any quality
    error: float = (detail / 8) ** 2 * (factor / 2) ** 1.7 / (reduction / factor) ** 4
    # A grey image may be text, which blurs four times as much as its file size suggests.
    return error > 1 or (4 * error > 1 and _starts_grey(data, frame))


def _curvature(pixels: Pixels, step: int) -> float:
    """The mean squared second difference between neighbouring squares of 1 or 2 pixels a side.

    This measures the fine detail that scaled decoding blurs. The constants in `error_at` turn it
    into a cautious estimate of the error. They are fitted on photos, textures and text, and
    docs/performance.md#scaled-decoding has the results.
    """
    green = pixels[..., pixels.shape[2] // 2]
    height, width = reduced((green.shape[0], green.shape[1]), step)
    if min(height, width) < 3:
        return math.inf
    # Three squares in a column or a row, around every seventh square down and every fifth across.
    rows, columns = (height - 2) * step, (width - 2) * step
    top, left, middle, right, bottom = (
        _sums_of_squares(green[y : y + rows, x : x + columns], step)
        for y, x in ((0, step), (step, 0), (step, step), (step, 2 * step), (2 * step, step))
    )
    twice = middle + middle
    down, across = twice - top - bottom, twice - left - right
    return int(np.add.reduce(down * down + across * across, None)) / down.size / step**4


def _sums_of_squares(part: Pixels, step: int) -> NDArray[np.int32]:
    """Sums the squares of `step` x `step` pixels in every seventh row and fifth column of them."""
    total = part[:: 7 * step, :: 5 * step].astype(np.int32)
    if step == 1:
        return total
    for row, column in ((0, 1), (1, 0), (1, 1)):
        more = part[row :: 7 * step, column :: 5 * step].astype(np.int32)
        total[: more.shape[0], : more.shape[1]] += more
    # A square at the edge may have one row or column. An encoder fills it with copies.
    if part.shape[0] % (7 * step) == 1:
        total[-1] *= 2
    if part.shape[1] % (5 * step) == 1:
        total[:, -1] *= 2
    return total
