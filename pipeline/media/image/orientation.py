"""Reads an image's orientation from the same places as Pillow's `exif_transpose`.

EXIF takes priority over XMP. An orientation is 1 to 8, or None if a block does not state one.
"""

import re
import struct
import zlib

from pipeline.base.limits import HEADER_BYTES

ORIENTATION_TAG = 0x0112
_IN_XMP = re.compile(rb'tiff:Orientation(?:="|>)(\d)')
_XMP_KEYWORD, _RAW_EXIF_KEYWORD = b"XML:com.adobe.xmp", b"Raw profile type exif"


def _valid(value: int) -> int:
    return value if 1 <= value <= 8 else 1


def in_exif(block: bytes) -> int | None:
    """Returns None for a damaged block too. Those are common, and the image is still usable."""
    tiff = block.removeprefix(b"Exif\0\0")
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (entries,) = struct.unpack_from(order + "H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, at + 8)
                return _valid(value)
    except struct.error:
        pass
    return None


def in_xmp(packet: bytes) -> int | None:
    match = _IN_XMP.search(packet)
    return _valid(int(match[1])) if match else None


def in_png_text(kind: bytes, chunk: bytes) -> tuple[int | None, int | None]:
    """Returns the EXIF orientation and the XMP orientation in a tEXt, zTXt or iTXt chunk."""
    keyword, _, text = chunk.partition(b"\0")
    if keyword not in (_XMP_KEYWORD, _RAW_EXIF_KEYWORD, b"exif"):
        return None, None
    try:
        is_compressed = kind == b"zTXt" or (kind == b"iTXt" and text[0] == 1)
        if kind != b"tEXt":  # flags come first, and in iTXt also a language and a translation
            text = text[1:] if kind == b"zTXt" else text[2:].split(b"\0", 2)[2]
        if is_compressed:
            text = zlib.decompressobj().decompress(text, HEADER_BYTES.value)
        if keyword == _RAW_EXIF_KEYWORD:  # ImageMagick writes three header lines, then hex digits
            text = bytes.fromhex(text.split(b"\n", 3)[3].decode())
    except (IndexError, ValueError, zlib.error):
        return None, None
    return (None, in_xmp(text)) if keyword == _XMP_KEYWORD else (in_exif(text), None)
