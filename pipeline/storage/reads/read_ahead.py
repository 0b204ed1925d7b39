"""Requests a remote file's bytes before they are needed, within one budget for the process."""

import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

from pipeline.base.limits import READ_AHEAD_BYTES
from pipeline.storage.file import HEAD_BYTES, File, ReadAheadHints

_LARGEST = 4 << 20
_DEPTH = 8


class _Budget:
    """Tracks, in `claims`, the bytes that each active stream has requested ahead."""

    def __init__(self) -> None:
        self.claims: dict[int, int] = {}
        os.register_at_fork(after_in_child=self.claims.clear)

    def even_share(self) -> int:
        return READ_AHEAD_BYTES.value // max(1, len(self.claims))

    def left_for(self, stream: int) -> int:
        """Returns the part of the budget that the other streams have not claimed.

        This can be less than an even share, because a stream that started when there were few
        streams may still hold more than its share.
        """
        claims = self.claims.copy()
        others = sum(claims.values()) - claims.get(stream, 0)
        return max(0, READ_AHEAD_BYTES.value - others)

    def is_crowded(self) -> bool:
        """Whether an even share may be too small to keep a stream from waiting."""
        return bool(self.claims) and self.even_share() < _LARGEST


budget = _Budget()


def read_ahead(file: File, offset: int, demand: ReadAheadHints) -> Iterator[bytes]:
    """Yields the file from `offset`. Requests start small, because some callers read little."""
    size, head = file.info.size, file.info.head
    end = math.inf if size < 0 else size
    pending: deque[tuple[int, Future[bytes]]] = deque()
    stream, start = id(pending), offset
    budget.claims[stream] = 0
    try:
        demand.asked = position = max(offset, len(head))
        if offset < len(head):
            yield head[offset:]
        while pending or demand.asked < end:
            used = position - start
            ramp = used if demand.may_skip else max(4 * used, 8 * HEAD_BYTES)
            spare, worthwhile = min(ramp, budget.even_share()), demand.needed - position
            # Reading ahead less than the needed member would save no waiting.
            if spare >= worthwhile:
                spare = min(spare, budget.left_for(stream))
            if spare < worthwhile or not demand.reads_ahead:
                spare = 0
            while demand.asked < end and len(pending) < _DEPTH:
                if not (length := _next_request(demand, position, spare)):
                    break
                pending.append((length, file.submit(demand.asked, length)))
                demand.asked += length
            budget.claims[stream] = demand.asked - position - pending[0][0]
            if not pending[0][1].result():
                return
            position += pending[0][0]
            # The chunk is not put in a variable, which would keep it in memory after the yield.
            yield pending.popleft()[1].result()
    finally:
        budget.claims.pop(stream, None)
        for _, future in pending:
            future.cancel()


def _next_request(demand: ReadAheadHints, position: int, spare: int) -> int:
    """Returns the length of the next request, or 0 if none should be made yet.

    The needed bytes are fetched in one request if they fit. The `spare` bytes of read-ahead are
    spread over a few requests.
    """
    needed = max(position + 1, demand.needed)
    goal = min(needed + spare, demand.stop)
    total = goal - position
    step = max(HEAD_BYTES, min(total // 2, 8 * HEAD_BYTES), total // 4)
    length = min(step, goal - demand.asked)
    if demand.asked < needed:
        length = max(length, needed + demand.least - demand.asked)
    elif length < min(step, _LARGEST) and goal < demand.stop:
        return 0
    return max(0, min(length, _LARGEST))
