"""What every kind of storage gives: a file that reads exact ranges of one version."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple
from zlib import crc32

from pipeline.core.errors import StorageError
from pipeline.core.threads import lazy
from pipeline.storage.location import Location

HEAD_BYTES = 64 << 10


class Info(NamedTuple):
    size: int  # -1 for a stream whose end is not known
    tag: str  # changes when the content does
    head: bytes  # its first bytes: HEAD_BYTES, unless it was opened with fewer


@dataclass
class Demand:
    """What a parser wants of a file. It may change this while it reads."""

    least: int = 16 << 10  # the bytes that come along with any that are needed
    stop: int = sys.maxsize  # reading ahead ends here
    reads_ahead: bool = True
    may_skip: bool = False  # so reading ahead must start slowly
    needed: int = 0  # the offset up to which bytes are sure to be used
    asked: int = 0  # the offset up to which they have been requested


class File(ABC):
    """Opening starts the work and returns at once; `info` waits for it."""

    is_local = False
    has_ranges = True  # if not, only reading from start to end is cheap

    def __init__(self, location: Location) -> None:
        self.location = location

    @property
    def name(self) -> str:
        return self.location.name

    @property
    @abstractmethod
    def info(self) -> Info: ...

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """Exactly these bytes of the version in `info`; fewer only where the file ends."""

    def submit(self, offset: int, length: int) -> Future[bytes]:
        """`read`, in the background where that helps."""
        future: Future[bytes] = Future()
        future.set_result(self.read(offset, length))
        return future

    def chunks(self, offset: int = 0, demand: Demand | None = None) -> Iterator[bytes]:
        """Everything from `offset` on."""
        while chunk := self.read(offset, 4 * HEAD_BYTES):
            yield chunk
            offset += len(chunk)

    def close(self) -> None:  # noqa: B027 - most files hold nothing between reads
        """Stop whatever runs in the background."""


def replaced(location: Location) -> StorageError:
    return StorageError(
        f"{location.name} was replaced while it was being read{location.trail}. "
        "Write new data under new names."
    )


class InlineFile(File):
    is_local = True

    @lazy
    def info(self) -> Info:
        content = self.location.content or b""
        return Info(len(content), f"{crc32(content):08x}", content[:HEAD_BYTES])

    def read(self, offset: int, length: int) -> bytes:
        return (self.location.content or b"")[offset : offset + length]
