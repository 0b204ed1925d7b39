"""Reads an image's size and orientation from its header, and skims a file for that header."""

import io
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from pipeline.base.errors import BrokenSample
from pipeline.base.sample import Size
from pipeline.media.file_types import UNDECODABLE_IMAGES, cannot_decode, media_extension
from pipeline.media.image.orientation import ORIENTATION_TAG, in_exif, in_png_text, in_xmp
from pipeline.media.shape import Shape

EXTENSIONS = frozenset(
    "jpg jpeg jpe jfif mpo png apng webp gif bmp tif tiff avif jp2 ppm pgm pbm".split()  # noqa: SIM905
)
START = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n\x1a\n|GIF8[79]a|II\*\0|MM\0\*|.{8}WEBP", re.S)
JPEG = b"\xff\xd8\xff"
PNG = b"\x89PNG\r\n\x1a\n"
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
START_OF_SCAN = 0xDA
_XMP_IN_JPEG = b"http://ns.adobe.com/xap/1.0/\0"
_CHUNK = struct.Struct(">I4s")  # a PNG chunk's length and type. Data and a 4-byte CRC follow.
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_WEBP_HAS_MORE = 0b1110  # the VP8X flags for EXIF, XMP and animation
_chunk_start = _CHUNK.unpack_from
_two_shorts = struct.Struct(">HH").unpack_from


class Header(NamedTuple):
    size: Size  # as stored
    orientation: int


def measure(field: str, data: bytes) -> Shape:
    return Shape(*upright_size(data))


def upright_size(data: bytes) -> Size:
    height, width, orientation = _read(data)
    return (width, height) if orientation > 4 else (height, width)


def read_header(data: bytes) -> Header:
    height, width, orientation = _read(data)
    return Header((height, width), orientation)


def _read(data: bytes) -> tuple[int, int, int]:
    try:
        found = _jpeg(data) if data.startswith(JPEG) else _png(data)
    except (IndexError, struct.error):
        found = None
    if found and found[0] and found[1]:
        return found
    with opened(data) as image:
        # Pillow rotates a TIFF as it decodes, so report orientation 1. Later versions also obey
        # XMP, but `image.size` allows only for the TIFF's own tag.
        if image.format == "TIFF" and (turn := image.getexif().get(ORIENTATION_TAG)):
            has_tag = ORIENTATION_TAG in getattr(image, "tag_v2", ())
            is_swapped = turn in (5, 6, 7, 8) and not has_tag
            return (*(image.size if is_swapped else image.size[::-1]), 1)
        return image.height, image.width, _orientation_of(image)


def _orientation_of(image: Image.Image) -> int:
    exif, xmp = image.info.get("exif"), image.info.get("xmp")
    return (exif and in_exif(exif)) or (isinstance(xmp, bytes) and in_xmp(xmp)) or 1


def _jpeg(data: bytes) -> tuple[int, int, int] | None:
    at, size, exif, xmp = 2, None, None, None
    while data[at] == 0xFF and (marker := data[at + 1]) != START_OF_SCAN:
        if marker == 0xFF:  # padding
            at += 1
            continue
        stop = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == 0xE1:
            if data.startswith(b"Exif\0\0", at + 4):
                exif = exif or in_exif(data[at + 4 : stop])
            elif data.startswith(_XMP_IN_JPEG, at + 4):
                xmp = in_xmp(data[at + 4 : stop])
        elif size is None and marker in _FRAME_MARKERS:
            size = _two_shorts(data, at + 5)
        at = stop
        if at + 4 > len(data):  # truncated, which the decoder will report
            break
    return None if size is None else (size[0], size[1], exif or xmp or 1)


def _scan_start(data: bytes) -> int | None:
    """Returns the offset of a JPEG's first scan, which is where its header ends.

    If `data` ends within the header, returns the offset of the next segment to read. Returns None
    if `_jpeg` finds no size in the header, so that Pillow must parse the file.
    """
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != START_OF_SCAN:
        at += 1 if data[at + 1] == 0xFF else 2 + (data[at + 2] << 8 | data[at + 3])
    return at if at + 4 > len(data) or all((_jpeg(data) or (0,))[:2]) else None


def _png(data: bytes) -> tuple[int, int, int] | None:
    if not data.startswith(PNG) or data[12:16] != b"IHDR":
        return None
    width, height = struct.unpack_from(">II", data, 16)
    at, exif, xmp = len(PNG), None, None
    while at + 8 <= len(data):  # to the end, since metadata may follow the pixels
        length, kind = _chunk_start(data, at)
        if kind == b"eXIf":
            exif = in_exif(data[at + 8 : at + 8 + length])
        elif kind in (b"tEXt", b"zTXt", b"iTXt"):
            as_exif, as_xmp = in_png_text(kind, data[at + 8 : at + 8 + length])
            exif, xmp = exif or as_exif, xmp or as_xmp
        elif kind == b"IEND":
            break
        at += length + 12
    return height, width, exif or xmp or 1


def colour_chunks(data: bytes) -> dict[bytes, slice]:
    """Returns where a PNG's chunks about its colour space are, by their kind."""
    at, found = len(PNG), dict[bytes, slice]()
    while data.startswith(PNG) and at + 8 <= len(data):
        length, kind = _chunk_start(data, at)
        if kind == b"IDAT":
            break
        if kind in (b"cICP", b"iCCP", b"sRGB", b"gAMA", b"cHRM"):
            found.setdefault(kind, slice(at, at + length + 12))
        at += length + 12
    return found


def _without_colour_chunks(data: bytes) -> bytes:
    """Pillow refuses a PNG if one of these chunks is large or damaged, while viewers show it."""
    places = list(colour_chunks(data).values())
    if not places:
        return data
    head = bytearray(data[: places[-1].stop])
    for place in reversed(places):
        del head[place]
    return b"".join((head, memoryview(data)[places[-1].stop :]))


@cache
def _formats() -> list[str]:
    """The formats that Pillow may open. Some of the others, such as EPS, run another program."""
    Image.init()
    wanted = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
    return [name for name in wanted if name in Image.OPEN]


@contextmanager
def opened(data: bytes) -> Iterator[Image.Image]:
    """Opens an image with Pillow. Any error inside the `with` block becomes a BrokenSample."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # PIXELS is our limit
            with Image.open(io.BytesIO(_without_colour_chunks(data)), formats=_formats()) as image:
                yield image
    except UnidentifiedImageError:
        if (extension := media_extension(data) or "") in UNDECODABLE_IMAGES:
            raise BrokenSample(f"it is {cannot_decode(extension)}") from None
        raise BrokenSample(f"not a readable image; it begins with {data[:16]!r}") from None
    except Exception as error:  # Pillow's decoders raise nearly anything
        raise BrokenSample(f"a broken image ({error})") from None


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
    while (at := _scan_start(start)) is not None:
        if at + 4 <= len(start):
            return start
        if len(start) == size:
            break
        start = read(0, at + 4096)
    return None


def _skim_png(read: Callable[[int, int], bytes], size: int) -> bytes | None:
    """Returns the chunks before the pixels, or None if metadata may follow the pixels.

    Writers give every IDAT chunk but the last the same length. So we can compute where the last one
    starts, and check that only IEND follows it.
    """
    at = len(PNG)
    while (chunk := _CHUNK.unpack(read(at, 8)))[1] != b"IDAT":
        at += chunk[0] + 12
    start, end = read(0, at), size - len(_PNG_END)
    last = end - 1 - (end - 1 - at) % (chunk[0] + 12)
    is_last = read(last, 8) == _CHUNK.pack(end - last - 12, b"IDAT")
    return start if is_last and read(end, 12) == _PNG_END else None


def _skim_webp(start: bytes, size: int) -> bytes | None:
    """Returns a PNG header with the WebP's size, because Pillow cannot open part of a WebP."""
    kind, (length,) = start[12:16], struct.unpack_from("<I", start, 4)
    if not start.startswith(b"RIFF") or length + 8 != size:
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
    return PNG + _CHUNK.pack(13, b"IHDR") + struct.pack(">II", width, height)
