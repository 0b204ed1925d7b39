"""Requests a remote file's bytes before they are needed, within one budget for the process.

This is for a parser that goes forward through a file. If the ranges are known in advance, see
`planned.py`.
"""

import math
import os
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.base.limits import READ_AHEAD_BYTES
from pipeline.storage.file import HEAD_BYTES, File

LEAST_BYTES = 16 << 10
_LARGEST_REQUEST = 4 << 20
_MOST_REQUESTS = 8  # of one stream at a time


@dataclass(eq=False)
class _StreamKey:
    """Identifies one run through a file, of which there may be several at once."""

    file: File


class _Request(NamedTuple):
    length: int
    data: Future[bytes]


class _Budget:
    """Tracks, in `claims`, the bytes that each active stream has requested ahead."""

    def __init__(self) -> None:
        self.claims: dict[_StreamKey, int] = {}
        os.register_at_fork(after_in_child=self.claims.clear)

    def even_share(self) -> int:
        return READ_AHEAD_BYTES.value // max(1, len(self.claims))

    def left_for(self, stream: _StreamKey) -> int:
        """Returns the part of the budget that the other streams have not claimed.

        This can be less than an even share, because a stream that started when there were few
        streams may still hold more than its share.
        """
        claims = self.claims.copy()
        others = sum(claims.values()) - claims.get(stream, 0)
        return max(0, READ_AHEAD_BYTES.value - others)

    def is_crowded(self) -> bool:
        """Whether an even share may be too small to keep a stream from waiting."""
        return bool(self.claims) and self.even_share() < _LARGEST_REQUEST

    def release(self, file: File) -> None:
        """Stops counting the streams of a file that has been closed.

        A stream can outlive its file: the traceback of an error that someone keeps refers to it.
        """
        for stream in self.claims.copy():
            if stream.file is file:
                self.claims.pop(stream, None)


budget = _Budget()


class ReadAhead:
    """Decides how much of a file is read for one parser, and how far ahead.

    Only this class changes its attributes. The parser reports what it knows through methods.

    Args:
        least: A request for needed bytes also asks for this many more.
        is_on: If False, nothing is read beyond that.
        may_skip: Whether the parser skips bytes. If so, reading ahead grows slowly.
    """

    def __init__(
        self, least: int = LEAST_BYTES, *, is_on: bool = True, may_skip: bool = False
    ) -> None:
        self.least = least
        self.is_on = is_on
        self.may_skip = may_skip
        self.stop = sys.maxsize  # reading ahead ends here
        self.requested = 0  # the offset up to which bytes have been requested
        self._needed = 0  # the offset up to which bytes are sure to be used

    def end_at(self, stop: int) -> None:
        self.stop = stop

    def add_at_most(self, least: int) -> None:
        """Lowers the bytes that are added to a request, for a parser that will read little."""
        self.least = min(self.least, least)

    def expect(self, end: int) -> None:
        """Notes that the bytes up to `end` will be used, so that they arrive in one request."""
        self._needed = max(self._needed, end)

    def expect_nothing(self) -> None:
        self._needed = 0

    def chunks(self, file: File, offset: int) -> Iterator[bytes]:
        """Yields the file from `offset`. Requests start small, because some callers read little."""
        size, head = file.info.size, file.info.head
        end = math.inf if size < 0 else size
        pending: deque[_Request] = deque()
        position = max(offset, len(head))
        self.requested = position
        stream = _StreamKey(file)
        budget.claims[stream] = 0
        try:
            if offset < len(head):
                yield head[offset:]
            while pending or self.requested < end:
                spare = self._spare_bytes(stream, position, used=position - offset)
                while self.requested < end and len(pending) < _MOST_REQUESTS:
                    length = self._next_length(position, spare)
                    if not length:
                        break
                    pending.append(_Request(length, file.submit(self.requested, length)))
                    self.requested += length
                position += pending[0].length
                if stream in budget.claims:  # another thread may have closed the file
                    budget.claims[stream] = self.requested - position
                if not pending[0].data.result():
                    return
                # The chunk is not put in a variable, which would keep it in memory after the yield.
                yield pending.popleft().data.result()
        finally:
            budget.claims.pop(stream, None)
            for request in pending:
                request.data.cancel()

    def _spare_bytes(self, stream: _StreamKey, position: int, used: int) -> int:
        """Returns how many bytes may be requested beyond those that are needed."""
        if not self.is_on:
            return 0
        ramp = used if self.may_skip else max(4 * used, 8 * HEAD_BYTES)
        spare = min(ramp, budget.even_share())
        # Reading ahead less than the needed member would save no waiting.
        worthwhile = self._needed - position
        if spare >= worthwhile:  # checked first, because `left_for` goes through all streams
            spare = min(spare, budget.left_for(stream))
        return spare if spare >= worthwhile else 0

    def _next_length(self, position: int, spare: int) -> int:
        """Returns the length of the next request, or 0 if none should be made yet.

        The needed bytes are fetched in one request if they fit. The `spare` bytes of read-ahead are
        spread over a few requests.
        """
        needed = max(position + 1, self._needed)
        goal = min(needed + spare, self.stop)
        total = goal - position
        step = max(HEAD_BYTES, min(total // 2, 8 * HEAD_BYTES), total // 4)
        length = min(step, goal - self.requested)
        if self.requested < needed:
            length = max(length, needed + self.least - self.requested)
        elif length < min(step, _LARGEST_REQUEST) and goal < self.stop:
            return 0
        return max(0, min(length, _LARGEST_REQUEST))
