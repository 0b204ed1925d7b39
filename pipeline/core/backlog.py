"""Items that a stream owes before it goes on."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from pipeline.core.sample import ShardSlice, address_of, count_samples
from pipeline.core.stage import Saved, Stream

SHELF = "backlog"
_REVIVED_AT_ONCE = 256


class Backlog:
    """A queue that is saved as addresses, and revived a little at a time as its turn comes.

    A resume on fewer readers can hand one of them many buffers' worth; this keeps memory capped.
    Samples count as read when they leave.
    """

    def __init__(self, owner: Stream) -> None:
        self._journal = owner.journal(SHELF)
        self._loaded: deque[Any] = deque()
        self._addresses: deque[Any] = deque()
        self._first_slot = 0

    def restore(self, saved: Saved) -> None:
        self._addresses.extend(saved.shelves.get(SHELF, ()))

    def add(self, item: Any) -> None:
        assert not self._addresses, "drain what was restored first"
        if self._journal is not None:
            self._journal[self._first_slot + len(self._loaded)] = address_of(item)
        self._loaded.append(item)

    def drain(self, owner: Stream, revive: Callable[[Sequence[Any]], list[Any]]) -> Iterator[Any]:
        while self._loaded or self._addresses:
            if not self._loaded:
                self._load(owner, revive)
            item = self._loaded.popleft()
            if self._journal is not None:
                self._journal[self._first_slot] = None
            self._first_slot += 1
            if item is not None:
                owner.counts["read"] += count_samples(item)
                yield item

    def _load(self, owner: Stream, revive: Callable[[Sequence[Any]], list[Any]]) -> None:
        addresses = list(islice(self._addresses, _REVIVED_AT_ONCE))
        for item in revive(addresses):
            address = self._addresses.popleft()
            self._loaded.append(item)
            if item is None:
                owner.counts["read"] += not isinstance(address, ShardSlice)
                owner.lose_on_resume(address)
