"""The fast way to decode a still, opaque WebP: the libwebp that Pillow has loaded, called directly.

Pillow decodes every WebP as an animation, and copies the pixels several times on their way to us.
The result is the same, and Pillow takes over wherever this way is closed.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib import import_module

import numpy as np

from pipeline.core.sample import Size
from pipeline.formats.resize import Pixels


@cache
def _decoder() -> Callable[[bytes, int, int, int, int], int | None] | None:
    try:
        # A symbol is also sought in what a library is linked to, though not on Windows.
        decode = ctypes.CDLL(import_module("PIL._webp").__file__).WebPDecodeRGBInto
    except (ImportError, OSError, AttributeError):
        return None
    address, length = ctypes.c_void_p, ctypes.c_size_t
    decode.argtypes = ctypes.c_char_p, length, address, length, ctypes.c_int
    decode.restype = address
    return decode


def decode(data: bytes, size: Size) -> Pixels | None:
    """RGB pixels, or None for an animation or damage. libwebp keeps to the room it is given."""
    if (decode_into := _decoder()) is None:
        return None
    pixels = np.empty((*size, 3), np.uint8)
    done = decode_into(data, len(data), pixels.ctypes.data, pixels.nbytes, 3 * size[1])
    return pixels if done else None
