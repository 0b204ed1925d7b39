"""The fast way to decode a JPEG, for the kinds that TurboJPEG is known to handle.

simplejpeg sizes its buffer for the scale that we ask for. A lossless JPEG ignores that scale and
overruns the buffer, which kills the process. So we list what is safe, and Pillow gets the rest.
"""

import struct

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from pipeline.core.sample import Size

# Baseline, extended and progressive: the DCT frames with Huffman coding.
_SCALABLE_FRAMES = (0xC0, 0xC1, 0xC2)
# Tables, application data and comments. Every decoder steps over these by their stated length.
_BEFORE_THE_FRAME = frozenset((0xC4, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE))
# Each component's sampling factors, a hex digit across and one down.
_SAMPLINGS = {
    bytes.fromhex(factors)
    for factors in (
        *("11", "21", "12", "22"),  # grey
        *("111111", "211111", "221111", "121111", "411111"),  # 4:4:4, 4:2:2, 4:2:0, 4:4:0, 4:1:1
        *("121212", "221212"),  # 4:4:4 and 4:2:2 as ffmpeg writes them
    )
}


def reduced(size: Size, factor: int) -> Size:
    return -(-size[0] // factor), -(-size[1] // factor)


def is_scalable(data: bytes, size: Size) -> bool:
    """Whether the frame that the decoder will find is of a safe kind, and of this size."""
    if not data.startswith(b"\xff\xd8"):
        return False
    at = 2
    try:
        while True:
            lead, marker, length = struct.unpack_from(">BBH", data, at)
            if lead != 0xFF or length < 2:
                return False
            if marker not in _BEFORE_THE_FRAME:
                break
            at += 2 + length
        bits, height, width, components = struct.unpack_from(">BHHB", data, at + 4)
    except struct.error:
        return False
    sampling = data[at + 11 : at + 10 + 3 * components : 3]
    return (
        marker in _SCALABLE_FRAMES
        and (bits, length, (height, width)) == (8, 8 + 3 * components, size)
        and len(sampling) == components
        and sampling in _SAMPLINGS
    )


def decode_scaled(data: bytes, size: Size, factor: int) -> NDArray[np.uint8] | None:
    """RGB pixels, reduced by 1, 2, 4 or 8. None for another kind, or for any sign of damage."""
    if not is_scalable(data, size):
        return None
    height, width = reduced(size, factor)
    try:
        pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(data, min_height=height, min_width=width)
    except ValueError:
        return None
    return pixels if pixels.shape[:2] == (height, width) else None
