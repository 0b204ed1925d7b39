"""Fast PNG decoding with libspng, from the `png` extra, for the files that it is known to handle.

Those are whole stills with 8 bits of grey, RGB or RGBA. It gives Pillow's pixels for them, and the
caller takes Pillow for all others, so the extra changes only the speed.

imagecodecs is the binding because it releases the GIL, which pyspng does not. Its other decoder,
libpng, is as fast, but crashes Python after some thousand damaged files.
"""

import zlib
from collections.abc import Callable
from functools import cache
from importlib import import_module

import numpy as np

from pipeline.media.image.chunks import PNG_END, png_chunks
from pipeline.media.image.signatures import PNG
from pipeline.media.resize import Pixels

_DEPTH_AND_COLOURS = slice(24, 26)  # in the header
_PLAIN = (b"\x08\x00", b"\x08\x02", b"\x08\x06")


@cache
def _decoder() -> Callable[[bytes], Pixels] | None:
    try:
        codecs = import_module("imagecodecs")
    except ImportError:
        return None
    return codecs.spng_decode if codecs.SPNG.available else None


def decode(data: bytes) -> Pixels | None:
    """Takes a file `without_metadata`, whose stated size has been checked.

    Returns [height, width, channels], or None.
    """
    if not (data.startswith(PNG) and data[_DEPTH_AND_COLOURS] in _PLAIN):
        return None
    decoder = _decoder()
    if decoder is None or _is_animated(data) or not _has_only_whole_pixels(data):
        return None
    try:
        return np.atleast_3d(decoder(data))
    except (RuntimeError, MemoryError):  # Pillow decides whether the damage matters
        return None


def _is_animated(data: bytes) -> bool:
    """Each frame of an animation comes here, so this looks only at the chunks before the pixels."""
    for kind, _ in png_chunks(data):
        if kind in (b"acTL", b"IDAT"):
            return kind == b"acTL"
    return False


def _has_only_whole_pixels(data: bytes) -> bool:
    """libspng stops at the last row, so it checks the CRC of each chunk but the last."""
    chunks = list(png_chunks(data))
    if len(chunks) < 2 or any(kind != b"IDAT" for kind, _ in chunks[1:]):
        return False
    _, place = chunks[-1]
    last = memoryview(data)[place]
    has_right_crc = zlib.crc32(last[4:-4]) == int.from_bytes(last[-4:], "big")
    return has_right_crc and data.startswith(PNG_END, place.stop)
