"""A file on a remote store. It reads ranges of one version, through the disk cache if enabled."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from copy import copy
from dataclasses import replace
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import TypeVar

from pipeline.base.compression import whole_content
from pipeline.base.errors import NotFound, warn
from pipeline.base.limits import Limit
from pipeline.storage.cache import BLOCK_BYTES, DiskCache, disk_cache, identity
from pipeline.storage.file import HEAD_BYTES, File, Info
from pipeline.storage.location import Location
from pipeline.storage.reads.read_ahead import ReadAhead, budget
from pipeline.storage.remote.transfer import Transfer, Version, find_version
from pipeline.storage.remote.transport import Denied, in_background, result_of
from pipeline.storage.urls import with_single_slashes

T = TypeVar("T")
_CLOCK_MARGIN = 60  # seconds, for a tick of the store's clock and for its difference from ours


class RemoteObject:
    """The asynchronous side of a `RemoteFile`. It runs on the I/O thread."""

    def __init__(self, location: Location, version: Version) -> None:
        self.location = location
        self.version = version
        self._stream_lock = asyncio.Lock()
        self._streaming: Transfer | None = None
        self._stream_end = math.inf
        self._block_locks: dict[int, asyncio.Lock] = {}

    @staticmethod
    async def find(location: Location) -> "RemoteObject":
        async def at(place: Location) -> RemoteObject:
            return RemoteObject(place, await find_version(place))

        for place in location.places():
            try:
                return await _in_either_spelling(place, at)
            except NotFound:
                if not location.fallbacks:
                    raise
        raise location.not_found_anywhere()

    async def read(self, offset: int, length: int) -> bytes:
        size = self.version.size
        storage = self.location.storage
        # Clamp the range, because OSS answers a range past the end with the whole object.
        stop = offset + length if size < 0 else min(offset + length, size)
        if stop <= offset:
            return b""
        if storage.cache_dir is None or not self._can_be_cached():
            return await self._download(offset, stop)
        cache = disk_cache(storage.cache_dir, storage.cache_bytes)
        numbers = range(offset // BLOCK_BYTES, (stop - 1) // BLOCK_BYTES + 1)
        blocks = [await self._block(cache, number) for number in numbers]
        start = offset % BLOCK_BYTES
        return b"".join(blocks)[start : start + stop - offset]

    def _can_be_cached(self) -> bool:
        """Whether the object has a size, and a tag that any replacement would change."""
        if not self.version.tag:
            store = "/".join(self.location.name.split("/")[:3])
            warn(f"Files from {store} have no version, so are not cached")
            return False
        return self.version.size >= 0 and not _is_now(self.version.tag)

    async def _block(self, cache: DiskCache, number: int) -> bytes:
        key = identity(self.location), self.version.size, self.version.tag, number
        # The lock makes reads that share a block download it only once.
        async with self._block_locks.setdefault(number, asyncio.Lock()):
            data = await asyncio.to_thread(cache.get, key)
            if data is None:
                start = number * BLOCK_BYTES
                data = await self._download(start, min(start + BLOCK_BYTES, self.version.size))
                await asyncio.to_thread(cache.put, key, data)
            return data

    async def _download(self, offset: int, stop: int) -> bytes:
        if self.version.has_ranges:
            with closing(Transfer(self.location, self.version, offset, stop)) as transfer:
                return await transfer.read(stop - offset)
        # The server has no ranges, so keep one reply open while the reads are consecutive.
        async with self._stream_lock:
            if offset >= self._stream_end:  # reading ahead goes past an end that was not stated
                return b""
            if self._streaming is None or self._streaming.offset != offset:
                self.close()
                self._streaming = Transfer(self.location, self.version, offset, None)
            try:
                data = await self._streaming.read(stop - offset)
            except BaseException:
                self.close()
                raise
            if len(data) < stop - offset:
                self._stream_end = offset + len(data)
            return data

    def close(self) -> None:
        if self._streaming is not None:
            self._streaming.close()

    async def close_after_reads(self) -> None:
        """A cancelled read may still start. If it found the reply closed, it would ask again."""
        async with self._stream_lock:
            self.close()


async def _in_either_spelling(location: Location, read: Callable[[Location], Awaitable[T]]) -> T:
    """Reads the object `a//b`, or `a/b` if there is none. A careless join can make either one."""
    other = with_single_slashes(location.url)
    try:
        return await read(location)
    except (NotFound, Denied):  # a role that may not list is refused what does not exist
        if other != location.url:
            with suppress(NotFound):
                return await read(replace(location, url=other))
        raise


def _is_now(tag: str) -> bool:
    """Whether the tag is a time so recent that another write could get the same one."""
    for seconds_in in (
        float,
        lambda text: parsedate_to_datetime(text).timestamp(),
        lambda text: datetime.fromisoformat(text).timestamp(),
    ):
        with suppress(ValueError, OverflowError):
            return bool(abs(time.time() - seconds_in(tag)) < _CLOCK_MARGIN)
    return False


async def _open(location: Location, head_bytes: int) -> tuple[RemoteObject, bytes]:
    # A caller that wants only a short head will read little more, so a request is worth saving.
    # The reply with the head usually states the version too.
    has_one_place = not location.fallbacks and with_single_slashes(location.url) == location.url
    if 0 < head_bytes < HEAD_BYTES and has_one_place and not location.storage.cache_dir:
        with closing(Transfer(location, None, 0, head_bytes)) as transfer:
            head = await transfer.read(head_bytes)
        version = transfer.version
        if version and version.has_ranges and version.tag and version.size > head_bytes:
            return RemoteObject(location, version), head
    remote = await RemoteObject.find(location)
    return remote, await remote.read(0, head_bytes)


class RemoteFile(File):
    def __init__(self, location: Location, head_bytes: int) -> None:
        super().__init__(location)
        self._opening = in_background(_open(location, head_bytes))
        self._reads: set[Future[bytes]] = set()
        self._is_closed = False

    @property
    def info(self) -> Info:
        remote, head = self._opening.result()
        self.location = remote.location
        self.has_ranges = remote.version.has_ranges
        return Info(remote.version.size, remote.version.tag, head)

    def read(self, offset: int, length: int) -> bytes:
        return result_of(self.submit(offset, length))

    def submit(self, offset: int, length: int) -> Future[bytes]:
        remote, _ = self._opening.result()
        future = in_background(remote.read(offset, length))
        self._reads.add(future)
        future.add_done_callback(self._reads.discard)
        if self._is_closed:
            future.cancel()
        return future

    def chunks(self, offset: int = 0) -> Iterator[bytes]:
        return ReadAhead(least=HEAD_BYTES).chunks(self, offset)

    def reopened(self) -> "RemoteFile":
        twin = copy(self)
        twin._reads = set()
        twin._is_closed = False
        return twin

    def close(self) -> None:
        self._is_closed = True
        budget.release(self)
        for future in self._reads.copy():  # another thread may be waiting for one
            future.cancel()
        if not self._opening.cancel() and not self.has_ranges:
            remote, _ = self._opening.result()
            in_background(remote.close_after_reads())


async def read_object(location: Location, limit: Limit) -> bytes:
    """Returns the whole object, decompressed if it was compressed only to be stored."""
    most = limit.value + 1

    async def download(place: Location) -> tuple[bytes, Version | None]:
        with closing(Transfer(place, None, 0, None)) as transfer:
            return await transfer.read(most), transfer.version

    version: Version | None
    if location.fallbacks or location.storage.cache_dir:
        with closing(await RemoteObject.find(location)) as remote:
            data, version = await remote.read(0, most), remote.version
    else:
        data, version = await _in_either_spelling(location, download)
    # Some servers give this encoding to every file that is named like a compressed one.
    if version and version.is_gzipped and not location.name.endswith("gz"):
        return await asyncio.to_thread(whole_content, iter([data]), data, location.name, limit)
    return data
