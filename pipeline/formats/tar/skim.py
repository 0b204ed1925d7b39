"""Reads only the parts of a large tar member that give its shape."""

from pipeline.formats.tar.samples import Window, bytes_at
from pipeline.media.kinds import skimmed
from pipeline.media.stated import is_json

LARGE_BYTES = 64 << 10


def skim(window: Window, shard_bytes: int, field: str, offset: int, size: int) -> bytes | None:
    """Returns a few bytes in place of the member, or None if the whole member must be read."""
    if size < LARGE_BYTES or offset + size > shard_bytes or is_json(field):
        return None

    def read(at: int, length: int) -> bytes:
        return bytes_at(window, offset + at, max(0, min(length, size - at)))

    return skimmed(field, read, size)
