"""Loads the members of one sample from loose files."""

from collections.abc import Callable

from pipeline.base.errors import DataError
from pipeline.base.limits import MEMBER_BYTES, SAMPLE_BYTES
from pipeline.base.text import whole_text
from pipeline.media.kinds import field_extension, media_extension
from pipeline.storage.access import load_object
from pipeline.storage.location import Location

Members = dict[str, str | bytes]  # by field: a URL to read, or the bytes themselves

# Used when a path has no extension. The real one is detected from the file's first bytes.
UNKNOWN_EXTENSION = "?"


async def load_members(
    members: Members, locate: Callable[[str], Location], keep_bad_text: bool = False
) -> dict[str, bytes]:
    """Loads the members, one request at a time, and converts text files to UTF-8."""
    loaded, total = {}, 0
    for field, data in members.items():
        if isinstance(data, str):
            location = locate(data)
            data = await load_object(location, MEMBER_BYTES)
            total += len(data)
            SAMPLE_BYTES.check(total, f"The bytes of the sample that {location.name} is part of")
            if field_extension(field) in ("txt", "json"):
                data = _as_utf8(data, location, keep_bad_text)
        loaded[_with_extension(field, data)] = data
    return loaded


def _as_utf8(data: bytes, location: Location, keep_bad_text: bool) -> bytes:
    try:
        return whole_text(data, location.name).encode()
    except DataError:
        if keep_bad_text:
            return data
        raise


def _with_extension(field: str, data: bytes) -> str:
    if field_extension(field) != UNKNOWN_EXTENSION:
        return field
    return field.removesuffix(UNKNOWN_EXTENSION) + (media_extension(data) or "bin")
