"""Fast decoding of a still, opaque WebP, by calling the libwebp that Pillow has loaded.

Pillow decodes every WebP as an animation, and copies the pixels several times. The direct call
gives the same pixels. Where it is unavailable or fails, the caller falls back to Pillow.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib import import_module

import numpy as np

from pipeline.base.sample import Size
from pipeline.media.resize import Pixels


@cache
def _decoder() -> Callable[[bytes, int, int, int, int], int | None] | None:
    try:
        # Except on Windows, the lookup also searches the libraries that _webp is linked to.
        decode = ctypes.CDLL(import_module("PIL._webp").__file__).WebPDecodeRGBInto
    except (ImportError, OSError, AttributeError):
        return None
    address, length = ctypes.c_void_p, ctypes.c_size_t
    decode.argtypes = ctypes.c_char_p, length, address, length, ctypes.c_int
    decode.restype = address
    return decode


def decode(data: bytes, size: Size) -> Pixels | None:
    """Returns RGB pixels, or None for an animation, a damaged file or a missing libwebp.

    A wrong `size` is safe, because libwebp never writes past the buffer length that it is passed.
    """
    decode_into = _decoder()
    if decode_into is None:
        return None
    pixels = np.empty((*size, 3), np.uint8)
    done = decode_into(data, len(data), pixels.ctypes.data, pixels.nbytes, 3 * size[1])
    return pixels if done else None
