"""One sample that is to be packed."""

from typing import NamedTuple

Members = dict[str, str | bytes]  # by field: a URL to read, or the bytes themselves

# In place of an extension that the path lacks. The file's first bytes will tell it.
UNKNOWN_EXTENSION = "?"


class Item(NamedTuple):
    key: str
    members: Members
