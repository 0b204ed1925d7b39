"""Reads a range of a remote object, checking its position, length and version.

Every byte of a remote file is read through `Transfer`.
"""

import re
import time
from contextlib import suppress
from typing import NamedTuple

from pipeline.base.errors import StorageError
from pipeline.storage.file import replaced
from pipeline.storage.location import Location
from pipeline.storage.remote.retry import RetryPolicy
from pipeline.storage.remote.transport import HttpStatusError, Reply

# A transfer that receives less than this within the stall time counts as stalled, and reconnects.
_HEALTHY_BYTES = 32 << 10
# For an empty object, some servers give the last byte as -1.
_CONTENT_RANGE = re.compile(r"bytes (?P<first>\d+)-(?P<last>\d+|-1)/(?P<size>\d+|\*)")


class Version(NamedTuple):
    size: int  # -1 if the server does not say
    tag: str
    has_ranges: bool
    is_gzipped: bool = False  # for storage only, as its Content-Encoding says


def _version_in(reply: Reply) -> tuple[int, Version]:
    """Returns the offset at which the reply's body starts, and the version of the object."""
    headers = reply.headers
    tag = headers.get("etag") or headers.get("last-modified") or ""
    is_gzipped = headers.get("content-encoding") == "gzip"
    if reply.status != 206:
        has_ranges = headers.get("accept-ranges") == "bytes"
        return 0, Version(int(headers.get("content-length", -1)), tag, has_ranges, is_gzipped)
    match = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    if match is None:
        raise OSError("got a partial reply without a Content-Range header")
    first, last = int(match["first"]), int(match["last"])
    # A body that is too short shows when it ends. Of one that is too long, no part can be trusted.
    if int(headers.get("content-length", 0)) > last + 1 - first:
        raise OSError(f"got {headers['content-length']} bytes for the range {first}-{last}")
    size = -1 if match["size"] == "*" else int(match["size"])
    return first, Version(size, tag, True, is_gzipped)


async def find_version(location: Location) -> Version:
    retries = RetryPolicy(location)

    async def ask() -> Version:
        # If HEAD is refused, try GET. A refused HEAD has no body to say why, and a signed URL may
        # allow only GET.
        with suppress(HttpStatusError):
            reply = await retries.transport.head(location.url)
            reply.close()
            _, version = _version_in(reply)
            if version.has_ranges and version.size >= 0:
                return version
        try:
            reply = await retries.transport.get(location.url, 0, 1, "")
        except HttpStatusError as refusal:
            if refusal.status == 416:
                return Version(0, "", True)
            raise
        reply.close()
        _, version = _version_in(reply)
        return version._replace(has_ranges=reply.status == 206)

    return await retries.attempt(ask)


class Transfer:
    """Reads bytes [offset, stop) of one version of an object.

    If a reply breaks, the next request continues from the byte that was reached. If `version` is
    None, the first reply sets it, so that a small object takes only one request.
    """

    def __init__(
        self, location: Location, version: Version | None, offset: int, stop: int | None
    ) -> None:
        self.version, self.offset = version, offset
        self._location, self._stop = location, stop
        self._reply: Reply | None = None
        self._unwanted = 0  # bytes to discard before `offset`, if the server ignored the range
        self._is_unmeasured = False  # the reply does not state the object's size

    async def read(self, count: int) -> bytes:
        """Returns the next `count` bytes, or fewer only at the end of the object."""
        retries = RetryPolicy(self._location)
        parts: list[bytes] = []
        goal = self.offset + count
        while True:
            try:
                await self._receive(parts, goal, retries)
                return b"".join(parts)
            except Exception as error:
                self.close()
                is_past_the_end = isinstance(error, HttpStatusError) and error.status == 416
                if is_past_the_end and self.version is None:
                    return b""  # an empty object has no first byte
                await retries.recover(error, self.offset)

    def close(self) -> None:
        if self._reply is not None:
            self._reply.close()
            self._reply = None

    async def _receive(self, parts: list[bytes], goal: int, retries: RetryPolicy) -> None:
        if self._reply is None:
            await retries.within(self._connect(retries))
        assert self._reply and self._reply.read and self.version
        size = self.version.size
        goal = goal if size < 0 else min(goal, size)
        due, healthy = time.monotonic() + retries.stall, 0
        while self.offset < goal:
            wanted = min(self._unwanted or goal - self.offset, 8 << 20)
            data = await retries.within(self._reply.read(wanted), due - time.monotonic())
            if not data:
                if size < 0 and not self._unwanted:
                    return
                raise OSError("the reply ended early")
            healthy += len(data)
            if healthy >= _HEALTHY_BYTES:
                due, healthy = time.monotonic() + retries.stall, 0
                if not self._unwanted:
                    retries.progress()
            if self._unwanted:
                self._unwanted -= len(data)
            else:
                parts.append(data)
                self.offset += len(data)
        if self._is_unmeasured and self.offset == size:
            more = await retries.within(self._reply.read(1))
            if more:
                raise StorageError(f"The reply goes on after the {size} bytes that were stated.")

    async def _connect(self, retries: RetryPolicy) -> None:
        pinned = self.version
        self._reply = await retries.transport.get(
            self._location.url, self.offset, self._stop, pinned.tag if pinned else ""
        )
        start, version = _version_in(self._reply)
        if pinned and pinned.tag and version.tag and version.tag != pinned.tag:
            raise replaced(self._location)
        if pinned and min(pinned.size, version.size) >= 0 and version.size != pinned.size:
            if pinned.tag and version.tag:
                raise OSError(f"the reply gives the size as {version.size}, not {pinned.size}")
            raise replaced(self._location)
        if start > self.offset:
            raise OSError(f"got a reply from offset {start} instead of {self.offset}")
        self.version = pinned or version
        self._unwanted = self.offset - start
        self._is_unmeasured = version.size < 0
