"""Reads an image's size and orientation from its header, and skims a file for that header.

The orientation comes from the same places as in Pillow's `exif_transpose`, where EXIF takes
priority over XMP. It is 1 to 8, or None if a block does not state one.
"""

import io
import re
import struct
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any

from PIL import Image, UnidentifiedImageError

from pipeline.base.errors import BrokenSample, PipelineError
from pipeline.base.limits import PIXELS
from pipeline.base.sample import Size
from pipeline.media.file_types import starts, why_unreadable
from pipeline.media.shape import Shape

EXTENSIONS = frozenset(
    "jpg jpeg jpe jfif jif pjpeg pjp mpo png apng webp gif bmp tif tiff avif "  # noqa: SIM905
    "jp2 j2k jpf jpx ppm pgm pbm pnm".split()
)
_NETPBM_SIZE = rb"\n(?:#[^\n]*\n)*\d+\s\d+\n"
START = starts(
    {
        "jpg": rb"\xff\xd8\xff",
        "png": rb"\x89PNG\r\n\x1a\n",
        "gif": rb"GIF8[79]a",
        "webp": rb"RIFF....WEBP",
        "tif": rb"II\*\0|MM\0\*|II\+\0\x08\0\0\0",
        "bmp": rb"BM....\0\0\0\0",
        # An AVIF may have HEIF's general brand, and list its own among the others.
        "avif": rb"\0...ftyp(?:m[is]f1(?:....){1,6}?)?avi[fs]",
        "jp2": rb"\0\0\0\x0cjP  \r\n",
        "j2k": rb"\xff\x4f\xff\x51\0",
        "pbm": b"P4" + _NETPBM_SIZE,
        "pgm": b"P5" + _NETPBM_SIZE,
        "ppm": b"P6" + _NETPBM_SIZE,
    }
)
JPEG = b"\xff\xd8\xff"
PNG = b"\x89PNG\r\n\x1a\n"
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
START_OF_SCAN = 0xDA
_XMP_IN_JPEG = b"http://ns.adobe.com/xap/1.0/\0"
_XMP_KEYWORD, _RAW_EXIF_KEYWORD = b"XML:com.adobe.xmp", b"Raw profile type exif"
_IN_XMP = re.compile(rb'tiff:Orientation(?:="|>)(\d)')
_ORIENTATION_TAG = 0x0112
_CHUNK = struct.Struct(">I4s")  # a PNG chunk's length and type. Data and a 4-byte CRC follow.
_CHUNKS_OF_PIXELS = (b"IDAT", b"tRNS", b"acTL", b"fcTL", b"fdAT")
_MOST_TEXT_BYTES = 32 << 20  # Photoshop writes megabytes of XMP
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_WEBP_HAS_MORE = 0b1110  # the VP8X flags for EXIF, XMP and animation
_two_shorts = struct.Struct(">HH").unpack_from


def measure(field: str, data: bytes) -> Shape:
    return Shape(*upright_size(data))


def upright_size(data: bytes) -> Size:
    size, orientation = read_header(data)
    return size[::-1] if orientation > 4 else size


def read_header(data: bytes) -> tuple[Size, int]:
    """Returns the size as stored, and the orientation."""
    try:
        found = _jpeg(data) if data.startswith(JPEG) else _png(data) or _webp(data, len(data))
    except (IndexError, struct.error):
        found = None
    if found:
        return found
    with opened(data) as image:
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
        length, kind = _CHUNK.unpack_from(data, at)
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


def png_chunks(data: bytes) -> Iterator[tuple[bytes, slice]]:
    """Yields each chunk's kind, and where it is with its length and CRC."""
    at = len(PNG)
    while at + 8 <= len(data):
        length, kind = _CHUNK.unpack_from(data, at)
        if kind == b"IEND" or not kind.isalpha():
            return
        yield kind, slice(at, at + length + 12)
        at += length + 12


def without_metadata(png: bytes) -> bytes:
    """Pillow refuses a PNG if a profile or a text is large or damaged, while viewers show it.

    We read the colours and the orientation ourselves, so Pillow needs none of these chunks.
    """
    view, kept, at = memoryview(png), io.BytesIO(), 0
    for kind, place in png_chunks(png):
        if kind not in _CHUNKS_OF_PIXELS and kind[:1].islower():  # which marks it as optional
            kept.write(view[at : place.start])
            at = place.stop
    if at == 0:
        return png
    kept.write(view[at:])
    return kept.getvalue()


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
        file = io.BytesIO(without_metadata(data) if data.startswith(PNG) else data)
        with _without_bomb_warnings(), Image.open(file, formats=_formats()) as image:
            _use_one_thread(image, data)
            yield image
    except PipelineError:
        raise
    except Exception as error:  # Pillow's decoders raise nearly anything
        raise BrokenSample(_why_refused(data, error)) from None


@contextmanager
def _without_bomb_warnings() -> Iterator[None]:
    """PIXELS is our limit. On threads, `catch_warnings` would undo others' changes of filters."""
    filters: Any = warnings.filters
    ours = "ignore", None, Image.DecompressionBombWarning, None, 0
    filters.insert(0, ours)
    try:
        yield
    finally:
        with suppress(ValueError):  # someone has reset the filters
            filters.remove(ours)


def _why_refused(data: bytes, error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        match = START.match(data)
        if match is None:
            return why_unreadable(data, "image")
        if match.lastgroup == "avif" and "AVIF" not in _formats():
            return "it is an AVIF image, which needs Pillow 11.3 or later"
        return f"a broken image (Pillow cannot read its {match.lastgroup} header)"
    if isinstance(error, MemoryError):  # also for a row of over 2**31 bits
        return "it is too large or too wide for Pillow"
    if isinstance(error, Image.DecompressionBombError):
        return (
            f"it has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels. If that is expected, "
            f"raise PIL.Image.MAX_IMAGE_PIXELS and {PIXELS.variable}"
        )
    return f"a broken image ({str(error) or type(error).__name__})"


def _use_one_thread(image: Image.Image, data: bytes) -> None:
    """Pillow gives an AVIF a thread for each core. Its setting for that is the whole process's."""
    if type(image).__module__ == "PIL.AvifImagePlugin":
        vars(image)["_decoder"] = import_module("PIL._avif").AvifDecoder(data, "auto", 1)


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
        length, kind = _CHUNK.unpack(read(at, 8))
        if kind == b"IDAT":
            break
        at += length + 12
    start = read(0, at)
    end = size - len(PNG_END)
    last = end - 1 - (end - 1 - at) % (length + 12)
    is_last = read(last, 8) == _CHUNK.pack(end - last - 12, b"IDAT")
    return start if is_last and read(end, 12) == PNG_END else None


def _skim_webp(start: bytes, size: int) -> bytes | None:
    """Returns a PNG header with the WebP's size, because a WebP must have the length it states."""
    found = _webp(start, size)
    if found is None:
        return None
    (height, width), _ = found
    return PNG + _CHUNK.pack(13, b"IHDR") + struct.pack(">II", width, height)
