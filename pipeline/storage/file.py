"""The interface of every store: a file that reads exact ranges of one version."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple
from zlib import crc32

from pipeline.base.errors import Replaced
from pipeline.base.threads import lazy
from pipeline.storage.location import Location

HEAD_BYTES = 64 << 10


class Info(NamedTuple):
    size: int  # -1 for a stream of unknown length
    tag: str  # changes when the content does
    head: bytes  # the first HEAD_BYTES, or fewer if `open_file` was asked for fewer


class File(ABC):
    """An open file. Opening never blocks: the first use of `info` waits for it to finish."""

    is_local = False
    has_ranges = True  # without ranges, only reading from start to end is cheap

    def __init__(self, location: Location) -> None:
        self.location = location

    @property
    def name(self) -> str:
        return self.location.name

    @property
    @abstractmethod
    def info(self) -> Info: ...

    @property
    def size(self) -> int:
        return self.info.size

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """Returns these bytes of the version in `info`, or fewer only at the end of the file."""

    def submit(self, offset: int, length: int) -> Future[bytes]:
        """Like `read`, but returns a future. Remote files read in the background."""
        future: Future[bytes] = Future()
        future.set_result(self.read(offset, length))
        return future

    def chunks(self, offset: int = 0) -> Iterator[bytes]:
        """Yields the file in chunks, from `offset` to the end."""
        while chunk := self.read(offset, 4 * HEAD_BYTES):
            yield chunk
            offset += len(chunk)

    def reopened(self) -> "File":
        """Returns the same version of a file that has been read, without opening it again."""
        return self

    def close(self) -> None:  # noqa: B027 - most files hold nothing between reads
        """Stops any work that runs in the background."""


def from_offset(chunks: Iterable[bytes], offset: int) -> Iterator[bytes]:
    """Yields the chunks without their first `offset` bytes."""
    for chunk in chunks:
        if offset < len(chunk):
            yield chunk[offset:]
        offset = max(0, offset - len(chunk))


def tag_of_ends(head: bytes, tail: bytes) -> str:
    """Returns the version of a file on disk. Unlike its time, it is the same for a fresh copy."""
    return f"{crc32(tail, crc32(head)):08x}"


def replaced(location: Location) -> Replaced:
    return Replaced(
        f"{location.name} was replaced while it was being read{location.trail}. "
        "Write new data under new names."
    )


class InlineFile(File):
    """A file whose bytes are in memory, in `location.content`."""

    is_local = True

    @lazy
    def info(self) -> Info:
        content = self.location.content or b""
        return Info(len(content), f"{crc32(content):08x}", content[:HEAD_BYTES])

    def read(self, offset: int, length: int) -> bytes:
        return (self.location.content or b"")[offset : offset + length]
