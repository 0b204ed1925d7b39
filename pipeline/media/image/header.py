"""Reads an image's size and orientation from its header, and skims a file for that header.

The orientation comes from the same places as in Pillow's `exif_transpose`, where EXIF takes
priority over XMP. It is 1 to 8, or None if a block does not state one.
"""

import re
import struct
import zlib
from collections.abc import Callable

from pipeline.base.sample import Size
from pipeline.media.image.chunks import CHUNK_HEADER, PNG_END, without_metadata
from pipeline.media.image.opening import opened
from pipeline.media.image.signatures import JPEG, PNG, START_OF_SCAN
from pipeline.media.shape import Shape, turned

_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_XMP_IN_JPEG = b"http://ns.adobe.com/xap/1.0/\0"
_XMP_KEYWORD, _RAW_EXIF_KEYWORD = b"XML:com.adobe.xmp", b"Raw profile type exif"
_IN_XMP = re.compile(rb'tiff:Orientation(?:="|>)(\d)')
_ORIENTATION_TAG = 0x0112
_MOST_TEXT_BYTES = 32 << 20  # Photoshop writes megabytes of XMP
_WEBP_HAS_MORE = 0b1110  # the VP8X flags for EXIF, XMP and animation
_two_shorts = struct.Struct(">HH").unpack_from


def measure(field: str, data: bytes) -> Shape:
    return Shape(*upright_size(data))


def upright_size(data: bytes) -> Size:
    size, orientation = read_header(data)
    return turned(size, orientation)


def read_header(data: bytes) -> tuple[Size, int]:
    """Returns the size as stored, and the orientation."""
    try:
        found = _jpeg(data) if data.startswith(JPEG) else _png(data) or _webp(data, len(data))
    except (IndexError, struct.error):
        found = None
    if found:
        return found
    with opened(without_metadata(data)) as image:
        size = image.height, image.width
        turn = image.getexif().get(_ORIENTATION_TAG) if image.format == "TIFF" else None
        if turn:
            # Pillow rotates a TIFF as it decodes, so report orientation 1. Later versions also obey
            # XMP, but `image.size` allows only for the TIFF's own tag.
            if turn in (5, 6, 7, 8) and _ORIENTATION_TAG not in getattr(image, "tag_v2", ()):
                size = size[::-1]
            return size, 1
        exif, xmp = image.info.get("exif"), image.info.get("xmp")
        orientation = _in_exif(exif) if exif else None
        if orientation is None and isinstance(xmp, bytes):
            orientation = _in_xmp(xmp)
        return size, orientation or 1


def _jpeg(data: bytes) -> tuple[Size, int] | None:
    at = 2
    size = exif = xmp = None
    while data[at] == 0xFF:
        marker = data[at + 1]
        if marker == START_OF_SCAN:
            break
        if marker == 0xFF:  # padding
            at += 1
            continue
        stop = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == 0xE1:
            if data.startswith(b"Exif\0\0", at + 4):
                exif = exif or _in_exif(data[at + 4 : stop])
            elif data.startswith(_XMP_IN_JPEG, at + 4):
                xmp = _in_xmp(data[at + 4 : stop])
        elif size is None and marker in _FRAME_MARKERS:
            size = _two_shorts(data, at + 5)
        at = stop
        if at + 4 > len(data):  # truncated, which the decoder will report
            break
    if size is None or 0 in size:
        return None
    return size, exif or xmp or 1


def _png(data: bytes) -> tuple[Size, int] | None:
    if not data.startswith(PNG) or data[12:16] != b"IHDR":
        return None
    width, height = struct.unpack_from(">II", data, 16)
    at = len(PNG)
    exif = xmp = None
    while at + 8 <= len(data):  # to the end, since metadata may follow the pixels
        length, kind = CHUNK_HEADER.unpack_from(data, at)
        if kind == b"eXIf":
            exif = _in_exif(data[at + 8 : at + 8 + length])
        elif kind in (b"tEXt", b"zTXt", b"iTXt"):
            as_exif, as_xmp = _in_png_text(kind, data[at + 8 : at + 8 + length])
            exif, xmp = exif or as_exif, xmp or as_xmp
        elif kind == b"IEND":
            break
        at += length + 12
    return ((height, width), exif or xmp or 1) if height and width else None


def _webp(start: bytes, size: int) -> tuple[Size, int] | None:
    """Reads the start of a still WebP of `size` bytes. Leaves one with EXIF or XMP to Pillow."""
    riff, length, webp, kind = struct.unpack_from("<4sI4s4s", start)
    if (riff, length + 8, webp) != (b"RIFF", size, b"WEBP"):
        return None
    if kind == b"VP8 " and start[23:26] == b"\x9d\x01\x2a":
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", start, 26))
    elif kind == b"VP8L" and start[20] == 0x2F:
        (bits,) = struct.unpack_from("<I", start, 21)
        width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    elif kind == b"VP8X" and not start[20] & _WEBP_HAS_MORE:
        width, height = (int.from_bytes(start[at : at + 3], "little") + 1 for at in (24, 27))
    else:
        return None
    return ((height, width), 1) if height and width else None


def _valid(value: int) -> int:
    return value if 1 <= value <= 8 else 1


def _in_exif(block: bytes) -> int | None:
    """Returns None for a damaged block too. Those are common, and the image is still usable."""
    tiff = block.removeprefix(b"Exif\0\0")
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (entries,) = struct.unpack_from(order + "H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, at + 8)
                return _valid(value)
    except struct.error:
        pass
    return None


def _in_xmp(packet: bytes) -> int | None:
    match = _IN_XMP.search(packet)
    return _valid(int(match[1])) if match else None


def _in_png_text(kind: bytes, chunk: bytes) -> tuple[int | None, int | None]:
    """Returns the EXIF orientation and the XMP orientation in a tEXt, zTXt or iTXt chunk."""
    keyword, _, text = chunk.partition(b"\0")
    if keyword not in (_XMP_KEYWORD, _RAW_EXIF_KEYWORD, b"exif"):
        return None, None
    try:
        is_compressed = kind == b"zTXt" or (kind == b"iTXt" and text[0] == 1)
        if kind == b"zTXt":  # after a flag
            text = text[1:]
        elif kind == b"iTXt":  # after two flags, a language and a translation
            text = text[2:].split(b"\0", 2)[2]
        if is_compressed:
            text = zlib.decompressobj().decompress(text, _MOST_TEXT_BYTES)
        if keyword == _RAW_EXIF_KEYWORD:  # ImageMagick writes three header lines, then hex digits
            text = bytes.fromhex(text.split(b"\n", 3)[3].decode())
    except (IndexError, ValueError, zlib.error):
        return None, None
    return (None, _in_xmp(text)) if keyword == _XMP_KEYWORD else (_in_exif(text), None)


def skim(field: str, read: Callable[[int, int], bytes], start: bytes, size: int) -> bytes | None:
    """Returns the header, or None for a file whose orientation may be stored anywhere."""
    try:
        if start.startswith(JPEG):
            return _skim_jpeg(read, start, size)
        if start.startswith(PNG) and start[12:16] == b"IHDR":
            return _skim_png(read, size)
        if start[8:12] == b"WEBP":
            return _skim_webp(start, size)
    except struct.error:
        pass
    return None


def _skim_jpeg(read: Callable[[int, int], bytes], start: bytes, size: int) -> bytes | None:
    """Returns the file up to its first scan. That part holds the size and the orientation."""
    at = 2
    while True:
        if at + 4 > len(start):
            if len(start) == size:
                return None
            start = read(0, at + 4096)
        elif start[at] != 0xFF or start[at + 1] == START_OF_SCAN:
            return start if _jpeg(start) else None  # else Pillow must parse the whole file
        elif start[at + 1] == 0xFF:  # padding
            at += 1
        else:
            at += 2 + (start[at + 2] << 8 | start[at + 3])


def _skim_png(read: Callable[[int, int], bytes], size: int) -> bytes | None:
    """Returns the chunks before the pixels, or None if metadata may follow the pixels.

    Writers give every IDAT chunk but the last the same length. So we can compute where the last one
    starts, and check that only IEND follows it.
    """
    at = len(PNG)
    while True:
        length, kind = CHUNK_HEADER.unpack(read(at, 8))
        if kind == b"IDAT":
            break
        at += length + 12
    start = read(0, at)
    end = size - len(PNG_END)
    last = end - 1 - (end - 1 - at) % (length + 12)
    is_last = read(last, 8) == CHUNK_HEADER.pack(end - last - 12, b"IDAT")
    return start if is_last and read(end, 12) == PNG_END else None


def _skim_webp(start: bytes, size: int) -> bytes | None:
    """Returns a PNG header with the WebP's size, because a WebP must have the length it states."""
    found = _webp(start, size)
    if found is None:
        return None
    (height, width), _ = found
    return PNG + CHUNK_HEADER.pack(13, b"IHDR") + struct.pack(">II", width, height)
