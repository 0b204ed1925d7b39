"""Reads only the parts of a large tar member that give the size of its image, clip or array."""

import struct
from collections.abc import Callable
from functools import partial

from pipeline.formats.tar.samples import Window, bytes_at
from pipeline.media.arrays.fields import head_of, starts_with_its_size
from pipeline.media.image.header import JPEG, PNG, image_fields, jpeg_scan_start
from pipeline.media.kinds import SOUND_EXTENSIONS, field_extension
from pipeline.media.sizes import json_fields
from pipeline.media.video import mp4
from pipeline.media.video.containers import container_of

LARGE_BYTES = 64 << 10
_START_BYTES = 4 << 10
_CHUNK = struct.Struct(">I4s")  # a PNG chunk's length and type. Data and a 4-byte CRC follow.
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_WEBP_HAS_MORE = 0b1110  # the VP8X flags for EXIF, XMP and animation


def skim(window: Window, shard_bytes: int, field: str, offset: int, size: int) -> bytes | None:
    """Returns a few bytes from which the same size is found as from the whole member.

    Returns None if the whole member must be read. That is the case for small members, for JSON, for
    images whose orientation may be stored anywhere, and for clips whose packets must be counted.
    """
    if size < LARGE_BYTES or offset + size > shard_bytes or any(json_fields({field: b""})):
        return None

    def read(at: int, length: int) -> bytes:
        return bytes_at(window, offset + at, max(0, min(length, size - at)))

    start = read(0, _START_BYTES)
    try:
        if start.startswith(JPEG):
            return _jpeg(partial(read, 0), start, size)
        if start.startswith(PNG) and start[12:16] == b"IHDR":
            return _png(read, size)
        if start[8:12] == b"WEBP":
            return _webp(start, size)
    except struct.error:
        return None
    if field_extension(field) not in SOUND_EXTENSIONS and (container := container_of(start)):
        return mp4.without_frames(read, size) if container == "mov" else None
    if image_fields({field: start}):
        return None
    if starts_with_its_size(field):
        return head_of(field, partial(read, 0), start, size)
    return start[:512]


def _jpeg(first_bytes: Callable[[int], bytes], start: bytes, size: int) -> bytes | None:
    """Returns the file up to its first scan. That part holds the size and the orientation."""
    while (at := jpeg_scan_start(start)) is not None:
        if at + 4 <= len(start):
            return start
        if len(start) == size:
            break
        start = first_bytes(at + _START_BYTES)
    return None


def _png(read: mp4.Read, size: int) -> bytes | None:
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


def _webp(start: bytes, size: int) -> bytes | None:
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
