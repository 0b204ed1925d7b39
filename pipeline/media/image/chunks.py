"""Goes through the chunks of a PNG, and leaves out those that a decoder does not need."""

import io
import struct
from collections.abc import Iterator

from pipeline.media.image.signatures import PNG

CHUNK_HEADER = struct.Struct(">I4s")  # the length and the type. Data and a 4-byte CRC follow.
_CHUNKS_OF_PIXELS = (b"IDAT", b"tRNS", b"acTL", b"fcTL", b"fdAT")
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


def png_chunks(data: bytes) -> Iterator[tuple[bytes, slice]]:
    """Yields each chunk's kind, and where it is with its length and CRC."""
    at = len(PNG)
    while at + 8 <= len(data):
        length, kind = CHUNK_HEADER.unpack_from(data, at)
        if kind == b"IEND" or not kind.isalpha():
            return
        yield kind, slice(at, at + length + 12)
        at += length + 12


def without_metadata(data: bytes) -> bytes:
    """Returns a PNG with only the chunks that its pixels need, and any other file as it is.

    Pillow refuses a PNG if a profile or a text is large or damaged, while viewers show it. We read
    the colours and the orientation ourselves, so a decoder needs none of these chunks.
    """
    if not data.startswith(PNG):
        return data
    view, kept, at = memoryview(data), io.BytesIO(), 0
    for kind, place in png_chunks(data):
        if kind not in _CHUNKS_OF_PIXELS and kind[:1].islower():  # which marks it as optional
            kept.write(view[at : place.start])
            at = place.stop
    if at == 0:
        return data
    kept.write(view[at:])
    return kept.getvalue()
