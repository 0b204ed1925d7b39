"""Sends a file to a remote store, in one request or in parts, and retries each request."""

import asyncio
import io
from collections import deque
from dataclasses import replace

from pipeline.base.errors import PipelineError, log
from pipeline.storage.location import Location
from pipeline.storage.remote.retry import RetryPolicy
from pipeline.storage.remote.transport import Multipart, Part, seconds_to_send, wait_for

_PART_BYTES = 8 << 20  # S3 takes no less than 5 MiB, and Cloud Storage multiples of 256 KiB
_PARTS_IN_FLIGHT = 3  # each is held in memory until it has arrived
_SECONDS_TO_ABORT = 5.0  # someone may have pressed Ctrl-C, or the store may be down


def part_size(number: int) -> int:
    """S3 takes 10,000 parts, so they must grow. They do so late, because R2 wants them equal."""
    if number <= 5000:
        return _PART_BYTES
    if number <= 7500:
        return 8 * _PART_BYTES
    return 32 * _PART_BYTES


async def put_object(location: Location, data: bytes) -> None:
    retries = RetryPolicy(location)
    seconds = seconds_to_send(len(data))
    await retries.send(lambda: retries.transport.put(location.url, data), seconds)


class RemoteUpload:
    """Cuts what is written into parts. It blocks only while too many of them are on their way."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._sender = _PartSender(location)
        self._buffer = io.BytesIO()
        self._number = 1  # of the part in the buffer
        self._offset = 0

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            room = part_size(self._number) - self._buffer.tell()
            if room:
                self._buffer.write(rest[:room])
                rest = rest[room:]
            else:  # a full part waits for one more byte, so that the last part is never empty
                wait_for(self._sender.add(self._take_part(is_last=False)))

    def commit(self) -> None:
        last = self._take_part(is_last=True)
        if last.number == 1:
            wait_for(put_object(self._location, last.data))
        else:
            wait_for(self._sender.finish(last))

    def abort(self) -> None:
        if self._number > 1:
            wait_for(self._sender.abort())

    def _take_part(self, is_last: bool) -> Part:
        part = Part(self._number, self._offset, self._buffer.getvalue(), is_last)
        self._buffer = io.BytesIO()
        self._number += 1
        self._offset += len(part.data)
        return part


class _PartSender:
    """The asynchronous side of a `RemoteUpload`. It runs on the I/O thread."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._starting: asyncio.Task[Multipart] | None = None
        self._sending: deque[asyncio.Task[None]] = deque()

    async def add(self, part: Part) -> None:
        """Starts to send the part once there is room. Raises if an earlier part has failed."""
        if self._starting is None:
            self._starting = asyncio.create_task(self._start())
        sending = self._sending
        while sending and (len(sending) >= _PARTS_IN_FLIGHT or sending[0].done()):
            await sending.popleft()
        previous = sending[-1] if sending else None
        sending.append(asyncio.create_task(self._send(part, previous)))

    async def finish(self, last: Part) -> None:
        await self.add(last)
        while self._sending:
            await self._sending.popleft()
        multipart = await self._started()
        await RetryPolicy(self._location).send(multipart.complete, multipart.seconds_to_complete)

    async def abort(self) -> None:
        """It raises nothing, so as not to hide the error that led here."""
        if self._starting is None:
            return
        for task in self._sending:
            task.cancel()
        await asyncio.gather(*self._sending, return_exceptions=True)
        self._sending.clear()
        storage = replace(self._location.storage, deadline=_SECONDS_TO_ABORT)
        try:
            retries = RetryPolicy(replace(self._location, storage=storage))
            multipart = await retries.within(self._starting, _SECONDS_TO_ABORT)
            await retries.attempt(multipart.abort, _SECONDS_TO_ABORT)
        except (PipelineError, asyncio.TimeoutError) as error:
            log.debug("Could not abort the upload of %s: %s", self._location.name, error)

    async def _start(self) -> Multipart:
        retries = RetryPolicy(self._location)
        return await retries.send(lambda: retries.transport.start_upload(self._location.url), 0)

    async def _started(self) -> Multipart:
        assert self._starting is not None
        return await asyncio.shield(self._starting)  # `abort` needs it, after cancelling the parts

    async def _send(self, part: Part, previous: asyncio.Task[None] | None) -> None:
        multipart = await self._started()
        if multipart.is_sequential and previous is not None:
            await previous
        retries = RetryPolicy(self._location)
        seconds = seconds_to_send(len(part.data))
        await retries.send(lambda: multipart.send(part), seconds, part.offset)
