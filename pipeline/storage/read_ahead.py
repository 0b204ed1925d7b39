"""Keeping requests in flight ahead of the reader, within one budget for the process."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

from pipeline.core.limits import READ_AHEAD_BYTES
from pipeline.storage.file import HEAD_BYTES, File

_LARGEST = 4 << 20
_DEPTH = 8


class _Budget:
    """What each active reader has asked for and not yet used up."""

    def __init__(self) -> None:
        self.claims: dict[int, int] = {}
        os.register_at_fork(after_in_child=self.claims.clear)

    def share(self, reader: int) -> int:
        # Readers that began when there were few may still hold more than their share.
        claims, total = self.claims.copy(), READ_AHEAD_BYTES.value
        others = sum(claims.values()) - claims.get(reader, 0)
        return min(total // max(1, len(claims)), total - others)


_budget = _Budget()


def read_ahead(file: File, offset: int) -> Iterator[bytes]:
    """The file from `offset` on. Requests start small, since some readers want only a little."""
    size, head = file.info.size, file.info.head
    pending: deque[tuple[int, Future[bytes]]] = deque()
    reader, start = id(pending), offset
    _budget.claims[reader] = 0
    try:
        if offset < len(head):
            yield head[offset:]
            offset = len(head)
        while pending or size < 0 or offset < size:
            claimed = sum(length for length, _ in pending)
            used = offset - claimed - start
            allowed = min(_budget.share(reader), max(4 * used, 8 * HEAD_BYTES))
            step = min(_LARGEST, max(HEAD_BYTES, allowed // 4))
            while (size < 0 or offset < size) and len(pending) < _DEPTH:
                if pending and claimed + step > allowed:
                    break
                pending.append((step, file.submit(offset, step)))
                offset, claimed = offset + step, claimed + step
            _budget.claims[reader] = claimed
            chunk = pending[0][1].result()
            pending.popleft()
            if not chunk:
                return
            yield chunk
    finally:
        _budget.claims.pop(reader, None)
        for _, future in pending:
            future.cancel()
