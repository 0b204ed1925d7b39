"""Fast JPEG decoding with TurboJPEG, for the kinds of JPEG that it is known to handle.

simplejpeg sizes its buffer for the scale that we ask for. A lossless JPEG ignores that scale and
overruns the buffer, which kills the process. So only the kinds listed here as safe go to
simplejpeg, and Pillow decodes the rest.
"""

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from pipeline.base.sample import Size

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


class Frame(NamedTuple):
    start: int  # the offset of the frame header in the file
    size: Size
    is_grey: bool
    bits_per_pixel: float
    quantisation_step: float  # the mean of the first quantisation table, which is for luma


def reduced(size: Size, factor: int) -> Size:
    return -(-size[0] // factor), -(-size[1] // factor)


def scalable_frame(data: bytes, size: Size) -> Frame | None:
    """Returns the JPEG's frame header if it is of a safe kind and states `size`, else None."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, table = 2, b""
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
    bits_per_pixel = 8 * (len(data) - at) / (height * width)
    return Frame(at, size, components == 1, bits_per_pixel, sum(table) / 64)


def starts_grey(data: bytes, frame: Frame) -> bool:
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
    return bool((top == top[..., :1]).all())


def decode_scaled(data: bytes, frame: Frame, factor: int) -> NDArray[np.uint8]:
    """Returns RGB or grey pixels, reduced by 1, 2, 4 or 8. Raises ValueError on any damage."""
    height, width = reduced(frame.size, factor)
    pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(
        data, "GRAY" if frame.is_grey else "RGB", min_height=height, min_width=width
    )
    if pixels.shape[:2] != (height, width):
        raise ValueError("the decoder chose a different scale")
    return pixels
