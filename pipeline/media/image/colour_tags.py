"""Finds what an image file says about its colours, and converts them to sRGB.

Little CMS converts from an ICC profile, with the perceptual intent, which is Pillow's default.
`colour_spaces` converts from primaries and a curve. Both take an image's pixels in 8 bits.
"""

import hashlib
import io
import struct
import zlib
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from PIL import Image, ImageCms
from PIL.ImageCms import ImageCmsTransform

from pipeline.media import colour_spaces
from pipeline.media.colour_spaces import Space, from_code_points, from_png_chunks
from pipeline.media.image.chunks import png_chunks
from pipeline.media.image.signatures import JPEG, PNG, START_OF_SCAN
from pipeline.media.resize import Pixels

# Turns planes, [3, height, width] or [4, height, width] for CMYK, into three planes of sRGB.
Conversion = Callable[[Pixels], Pixels]

_ICC_IN_JPEG = b"ICC_PROFILE\0"
_segment_at = struct.Struct(">BBH").unpack_from
# As in browsers, a profile that was made for other channels is ignored. An RGB profile suits grey.
_PROFILE_MODES = {"L": ("L", "RGB"), "P": ("RGB",), "RGB": ("RGB",), "CMYK": ("CMYK",)}
_MODES = {b"GRAY": "L", b"RGB ": "RGB", b"CMYK": "CMYK"}
# The largest profiles in use, for printing, have under 4 MB. libpng ignores those over this size.
_MOST_PROFILE_BYTES = 8_000_000
_TAG_TABLE_END = 132 + 12 * 100  # Little CMS reads at most 100 tags
_MOST_TRANSFORMS = 64
_transforms: dict[bytes, ImageCmsTransform | None] = {}  # by the profile's digest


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
        transform = transform_for(stated)
        if transform and transform.input_mode in _PROFILE_MODES[mode]:
            return partial(_transformed, transform)
    elif isinstance(stated, Space) and stated != Space():
        return partial(colour_spaces.to_srgb, stated)
    return None


def _in_jpeg(data: bytes) -> bytes | None:
    at = 2
    parts = []
    while at + 4 <= len(data):
        lead, marker, length = _segment_at(data, at)
        if lead != 0xFF or marker == START_OF_SCAN:
            break
        if marker == 0xE2 and data.startswith(_ICC_IN_JPEG, at + 4):
            parts.append(data[at + 4 + len(_ICC_IN_JPEG) : at + 2 + length])
        at += 1 if marker == 0xFF else 2 + length  # 0xFF is padding
    if not parts:
        return None
    # Each part begins with its number and the number of parts.
    return b"".join(part[2:] for part in sorted(parts)) or None


def _in_png(data: bytes) -> bytes | Space | None:
    """Looks at the chunks in the order of priority that the PNG specification gives."""
    chunks: dict[bytes, bytes] = {}
    for kind, place in png_chunks(data):
        if kind == b"IDAT":
            break
        if kind in (b"cICP", b"iCCP", b"sRGB", b"gAMA", b"cHRM"):
            chunks.setdefault(kind, data[place][8:-4])
    if len(chunks.get(b"cICP", b"")) == 4:
        primaries, curve, _, is_full_range = chunks[b"cICP"]
        return from_code_points(primaries, curve, bool(is_full_range))
    if b"iCCP" in chunks:
        packed = chunks[b"iCCP"].partition(b"\0")[2][1:]  # after the name and the method
        try:
            return zlib.decompressobj().decompress(packed, _MOST_PROFILE_BYTES + 1)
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


def transform_for(profile: bytes) -> ImageCmsTransform | None:
    """Returns None if the profile is sRGB. Also if it is damaged, since viewers then ignore it."""
    digest = hashlib.sha256(profile).digest()
    try:
        return _transforms[digest]
    except KeyError:
        if len(_transforms) >= _MOST_TRANSFORMS:
            _transforms.clear()
        transform = _transforms[digest] = _new_transform(profile)
        return transform


def _new_transform(profile: bytes) -> ImageCmsTransform | None:
    mode = _MODES.get(profile[16:20])
    if mode is None or len(profile) > _MOST_PROFILE_BYTES:
        return None
    # Hide the optional floating-point tables. Their parts may overlap, so they can unpack to
    # thousands of times the profile's size.
    profile = profile[:_TAG_TABLE_END].replace(b"D2B", b"d2b") + profile[_TAG_TABLE_END:]
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    return None if _changes_nothing(transform) else transform


def _changes_nothing(transform: ImageCmsTransform) -> bool:
    """Recognises sRGB by its effect, as it comes in many profiles that differ in their rounding."""
    if transform.input_mode == "CMYK":
        return False
    colours: list[tuple[int, ...]] = [(level,) * 3 for level in range(256)]
    if transform.input_mode == "RGB":
        # Next to a bright channel, a dark one magnifies the rounding. So none of these is dark.
        colours += product((64, 128, 192, 255), repeat=3)
    planes = np.array(colours, np.uint8).T[:, None]
    return bool(np.abs(_transformed(transform, planes).astype(int) - planes).max() <= 2)


def _transformed(transform: ImageCmsTransform, planes: Pixels) -> Pixels:
    """Converts [channels, height, width] to three channels. Grey is read from the first."""
    mode = transform.input_mode
    bands = [Image.fromarray(plane) for plane in planes[: Image.getmodebands(mode)]]
    converted = transform.apply(Image.merge(mode, bands))
    return np.stack([np.asarray(band) for band in converted.split()])
