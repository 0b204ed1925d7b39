"""Tells whether a shard is still the one that was indexed, even if it has been copied since."""

from pipeline.formats.indexes.index import Stamp
from pipeline.storage.file import HEAD_BYTES, File, tag_of_ends


def why_changed(file: File, stamp: Stamp) -> str:
    """Returns how the file differs from the stamp, or "" if it does not."""
    info = file.info
    if info.size != stamp.size:
        return f"{info.size} bytes, not {stamp.size}"
    if info.tag and info.tag == stamp.version:
        return ""
    # A copy on another store has another version too, so only the bytes can tell.
    if stamp.ends and checksum_of_ends(file) not in ("", stamp.ends):
        return "it has different bytes"
    return ""


def checksum_of_ends(file: File) -> str:
    """Returns the version that the file would have on disk, or "" if its end is out of reach."""
    size, version, head = file.info
    if file.is_local:
        return version
    if size < 0 or not file.has_ranges:
        return ""
    head += file.read(len(head), HEAD_BYTES - len(head))
    tail = file.read(max(len(head), size - HEAD_BYTES), HEAD_BYTES)
    return tag_of_ends(head, tail)


class RunningStamp:
    """Takes a file's bytes as they are written, and gives the stamp that it will have."""

    def __init__(self) -> None:
        self._size = 0
        self._head = b""
        self._tail = b""

    def add(self, chunk: bytes) -> None:
        self._size += len(chunk)
        room = HEAD_BYTES - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[max(room, len(chunk) - HEAD_BYTES) :])[-HEAD_BYTES:]

    def result(self) -> Stamp:
        return Stamp(self._size, "", tag_of_ends(self._head, self._tail))
