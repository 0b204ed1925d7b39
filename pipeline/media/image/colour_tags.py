"""Finds what an image file says about its colours, and chooses the conversion to sRGB."""

import struct
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from pipeline.media import colour_spaces
from pipeline.media.colour_spaces import Space, from_code_points, from_png_chunks
from pipeline.media.image import icc
from pipeline.media.image.header import JPEG, PNG, START_OF_SCAN, colour_chunks
from pipeline.media.resize import Pixels

# Turns planes, [3, height, width] or [4, height, width] for CMYK, into three planes of sRGB.
Conversion = Callable[[Pixels], Pixels]

_ICC_IN_JPEG = b"ICC_PROFILE\0"
# As in browsers, a profile that was made for other channels is ignored. An RGB profile suits grey.
_PROFILE_MODES = {"L": ("L", "RGB"), "P": ("RGB",), "RGB": ("RGB",), "CMYK": ("CMYK",)}


def conversion_for(data: bytes, mode: str, profile: Any = None) -> Conversion | None:
    """Returns None if the file is sRGB, or does not say what it is.

    `mode` is "L", "P", "RGB" or "CMYK". `profile` is the one that Pillow has found. A JPEG or a
    PNG does not need it.
    """
    if data.startswith(JPEG):
        stated: bytes | Space | None = _in_jpeg(data)
    elif data.startswith(PNG):
        stated = _in_png(data)
    else:
        stated = profile or _in_avif(data)
    if isinstance(stated, bytes):
        transform = icc.transform_for(stated)
        if transform and transform.input_mode in _PROFILE_MODES[mode]:
            return partial(icc.to_srgb, transform)
    elif isinstance(stated, Space) and stated != Space():
        return partial(colour_spaces.to_srgb, stated)
    return None


def _in_jpeg(data: bytes) -> bytes | None:
    at, parts = 2, []
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != START_OF_SCAN:
        if data[at + 1] == 0xFF:  # padding
            at += 1
            continue
        stop = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if data[at + 1] == 0xE2 and data.startswith(_ICC_IN_JPEG, at + 4):
            parts.append(data[at + 4 + len(_ICC_IN_JPEG) : stop])
        at = stop
    # Each part begins with its number and the number of parts.
    return b"".join(part[2:] for part in sorted(parts)) or None


def _in_png(data: bytes) -> bytes | Space | None:
    """Looks at the chunks in the order of priority that the PNG specification gives."""
    chunks = {kind: data[place][8:-4] for kind, place in colour_chunks(data).items()}
    if len(chunks.get(b"cICP", b"")) == 4:
        primaries, curve, _, is_full_range = chunks[b"cICP"]
        return from_code_points(primaries, curve, bool(is_full_range))
    if b"iCCP" in chunks:
        packed = chunks[b"iCCP"].partition(b"\0")[2][1:]  # after the name and the method
        try:
            return zlib.decompressobj().decompress(packed, icc.MOST_BYTES + 1)
        except zlib.error:
            pass
    if b"sRGB" in chunks:
        return None
    (gamma,) = _png_numbers(chunks.get(b"gAMA", b""), 1)
    return from_png_chunks(gamma, _png_numbers(chunks.get(b"cHRM", b""), 8))


def _png_numbers(chunk: bytes, count: int) -> tuple[float, ...]:
    """Returns zeros for a chunk that is absent or damaged."""
    if len(chunk) != 4 * count:
        return (0.0,) * count
    return tuple(number / 100_000 for number in struct.unpack(f">{count}I", chunk))


def _in_avif(data: bytes) -> Space | None:
    """Reads the first `colr` box among the images' properties, which is the main image's."""
    properties = data.find(b"ipco") if data[4:8] == b"ftyp" else -1
    if properties < 4:
        return None
    end = properties - 4 + int.from_bytes(data[properties - 4 : properties], "big")
    at = data.find(b"colrnclx", properties, min(end, len(data) - 4))
    return None if at < 0 else from_code_points(*struct.unpack_from(">HH", data, at + 8))
