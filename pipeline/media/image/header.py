"""Reads an image's size and orientation without decoding its pixels."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from pipeline.base.errors import BrokenSample
from pipeline.base.sample import Sample, Size
from pipeline.media.image.orientation import ORIENTATION_TAG, in_exif, in_png_text, in_xmp
from pipeline.media.kinds import (
    IMAGE_EXTENSIONS,
    UNDECODABLE_IMAGES,
    cannot_decode,
    field_extension,
    media_extension,
)

JPEG = b"\xff\xd8\xff"
PNG = b"\x89PNG\r\n\x1a\n"
_MAGIC = (JPEG, PNG, b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
START_OF_SCAN = 0xDA
_XMP_IN_JPEG = b"http://ns.adobe.com/xap/1.0/\0"
_chunk_start = struct.Struct(">I4s").unpack_from
_two_shorts = struct.Struct(">HH").unpack_from


class Header(NamedTuple):
    size: Size  # as stored
    orientation: int


def image_fields(sample: Sample) -> list[str]:
    """Returns the fields that hold an encoded image.

    Fields are recognised by their extension. If none has an image's extension, they are recognised
    by their first bytes.
    """
    found = [
        name
        for name, value in sample.items()
        if type(value) is bytes
        and (
            name in IMAGE_EXTENSIONS or ("." in name and field_extension(name) in IMAGE_EXTENSIONS)
        )
    ]
    return found or [
        name
        for name, value in sample.items()
        if type(value) is bytes and (value.startswith(_MAGIC) or value[8:12] == b"WEBP")
    ]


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


def jpeg_scan_start(data: bytes) -> int | None:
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
