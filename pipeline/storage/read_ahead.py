"""Keeping requests in flight ahead of the reader, within one budget for the process."""

import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

from pipeline.core.limits import READ_AHEAD_BYTES
from pipeline.storage.file import HEAD_BYTES, Demand, File

_LARGEST = 4 << 20
_DEPTH = 8


class _Budget:
    """What each active reader has asked for and not yet used up."""

    def __init__(self) -> None:
        self.claims: dict[int, int] = {}
        os.register_at_fork(after_in_child=self.claims.clear)

    def even_share(self) -> int:
        return READ_AHEAD_BYTES.value // max(1, len(self.claims))

    def left_for(self, reader: int) -> int:
        """Readers that began when there were few may still hold more than their share."""
        claims = self.claims.copy()
        others = sum(claims.values()) - claims.get(reader, 0)
        return max(0, READ_AHEAD_BYTES.value - others)

    def is_crowded(self) -> bool:
        """Whether an even share may be too little to keep a reader from waiting."""
        return bool(self.claims) and self.even_share() < _LARGEST


budget = _Budget()


def read_ahead(file: File, offset: int, demand: Demand) -> Iterator[bytes]:
    """The file from `offset` on. Requests start small, since some readers want only a little."""
    size, head = file.info.size, file.info.head
    end = math.inf if size < 0 else size
    pending: deque[tuple[int, Future[bytes]]] = deque()
    reader, start = id(pending), offset
    budget.claims[reader] = 0
    try:
        demand.asked = given = max(offset, len(head))
        if offset < len(head):
            yield head[offset:]
        while pending or demand.asked < end:
            used = given - start
            ramp = used if demand.may_skip else max(4 * used, 8 * HEAD_BYTES)
            spare, worthwhile = min(ramp, budget.even_share()), demand.needed - given
            if spare >= worthwhile:  # part of the next member would save no wait
                spare = min(spare, budget.left_for(reader))
            if spare < worthwhile or not demand.reads_ahead:
                spare = 0
            while demand.asked < end and len(pending) < _DEPTH:
                if not (length := _next_request(demand, given, spare)):
                    break
                pending.append((length, file.submit(demand.asked, length)))
                demand.asked += length
            budget.claims[reader] = demand.asked - given - pending[0][0]
            if not pending[0][1].result():
                return
            given += pending[0][0]
            yield pending.popleft()[1].result()  # under no name, which would keep it in memory
    finally:
        budget.claims.pop(reader, None)
        for _, future in pending:
            future.cancel()


def _next_request(demand: Demand, given: int, spare: int) -> int:
    """Its length, or 0. What is needed comes in one piece, and the rest in a few."""
    needed = max(given + 1, demand.needed)
    goal = min(needed + spare, demand.stop)
    total = goal - given
    step = max(HEAD_BYTES, min(total // 2, 8 * HEAD_BYTES), total // 4)
    length = min(step, goal - demand.asked)
    if demand.asked < needed:
        length = max(length, needed + demand.least - demand.asked)
    elif length < min(step, _LARGEST) and goal < demand.stop:
        return 0
    return max(0, min(length, _LARGEST))
