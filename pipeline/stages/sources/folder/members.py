"""The members of a loose sample, and how they are loaded."""

import re
from contextlib import suppress
from typing import Any

from pipeline.base.errors import DataError
from pipeline.base.limits import SAMPLE_BYTES
from pipeline.base.sample import field_extension
from pipeline.base.text import whole_text
from pipeline.formats.members import as_caption
from pipeline.media.kinds import extension_for
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.spellings import load_listed

Members = dict[str, str | bytes]  # by field: a URL to read, or the bytes themselves

# Used when a path has no extension. The real one is detected from the file's first bytes.
UNKNOWN_EXTENSION = "?"


async def load_members(
    members: Members, storage: Storage, time_window: Any = None
) -> dict[str, bytes]:
    """Loads the members, one request at a time, and converts text files to UTF-8.

    Invalid text stays as it is. `collate` drops and counts such a sample, as it does for a tar.
    """
    loaded, total = {}, 0
    for field, data in members.items():
        if isinstance(data, str):
            location = Location(data, storage)
            data = await load_listed(location, time_window)
            total += len(data)
            SAMPLE_BYTES.check(total, f"The bytes of the sample that {location.name} is part of")
            if is_text(field):
                with suppress(DataError):
                    text = whole_text(data, location.name)
                    data = (as_caption(text) if field_extension(field) == "txt" else text).encode()
        loaded[_with_extension(field, data)] = data
    return loaded


def as_field_name(name: str) -> str:
    """Returns a column's or a folder's name as the `mask` of a field such as `mask.png`."""
    return re.sub(r"[^\w-]", "_", name.lower())


def is_text(field: str) -> bool:
    return field_extension(field) in ("txt", "json")


def _with_extension(field: str, data: bytes) -> str:
    if field_extension(field) != UNKNOWN_EXTENSION:
        return field
    return field.removesuffix(UNKNOWN_EXTENSION) + (extension_for(data) or "bin")
