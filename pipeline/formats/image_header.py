"""An image's size and orientation, without decoding it."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from pipeline.core.errors import BrokenSample
from pipeline.core.sample import Sample, Size
from pipeline.formats.kinds import (
    IMAGE_EXTENSIONS,
    UNDECODABLE_IMAGES,
    cannot_decode,
    field_extension,
    media_extension,
)

JPEG = b"\xff\xd8\xff"
_PNG = b"\x89PNG\r\n\x1a\n"
_MAGIC = (JPEG, _PNG, b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_ORIENTATION_TAG = 0x0112
_two_shorts = struct.Struct(">HH").unpack_from


class Header(NamedTuple):
    size: Size  # as stored
    orientation: int


def image_fields(sample: Sample) -> list[str]:
    """The fields that hold an encoded image: by their extension, else by their first bytes."""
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
        # Pillow turns a TIFF upright by itself.
        exif = b"" if image.format == "TIFF" else image.info.get("exif", b"")
        return image.height, image.width, _orientation(exif.removeprefix(b"Exif\0\0"))


def _jpeg(data: bytes) -> tuple[int, int, int] | None:
    at, orientation = 2, 0
    while data[at] == 0xFF:
        marker = data[at + 1]
        if marker in _FRAME_MARKERS:
            height, width = _two_shorts(data, at + 5)
            return height, width, orientation or 1
        if marker == 0xFF:  # padding
            at += 1
            continue
        stop = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == 0xE1 and not orientation and data.startswith(b"Exif\0\0", at + 4):
            orientation = _orientation(data[at + 10 : stop])
        at = stop
    return None


def _png(data: bytes) -> tuple[int, int, int] | None:
    if not data.startswith(_PNG) or data[12:16] != b"IHDR":
        return None
    width, height = struct.unpack_from(">II", data, 16)
    at = len(_PNG)
    while True:
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"eXIf":
            return height, width, _orientation(data[at + 8 : at + 8 + length])
        if kind in (b"IDAT", b"IEND"):
            return height, width, 1
        at += length + 12


def _orientation(tiff: bytes) -> int:
    """From an EXIF block. A damaged block is common, and leaves the image as it is."""
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (entries,) = struct.unpack_from(order + "H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, at + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


@cache
def _formats() -> list[str]:
    """Not all of Pillow's: some, such as EPS, hand the data to another program."""
    Image.init()
    wanted = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
    return [name for name in wanted if name in Image.OPEN]


@contextmanager
def opened(data: bytes) -> Iterator[Image.Image]:
    """Pillow's view of an image. Whatever goes wrong with it is a BrokenSample."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit
            with Image.open(io.BytesIO(data), formats=_formats()) as image:
                yield image
    except UnidentifiedImageError:
        if (extension := media_extension(data) or "") in UNDECODABLE_IMAGES:
            raise BrokenSample(f"it is {cannot_decode(extension)}") from None
        raise BrokenSample(f"not a readable image; it begins with {data[:16]!r}") from None
    except Exception as error:  # Pillow's decoders raise nearly anything
        raise BrokenSample(f"a broken image ({error})") from None
