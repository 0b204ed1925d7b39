"""Loads the files of many samples at once, for a stage that takes them one by one."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from pipeline.base.batch_address import for_each_sample
from pipeline.base.sample import Sample, as_sample, payload_bytes
from pipeline.runtime.context import Context, Report
from pipeline.storage.remote.transport import in_background

CONCURRENCY, MAX_BYTES = 32, 256 << 20


class _Pending(NamedTuple):
    item: Any
    loads: dict[int, Future[Any]]  # by the id of a sample
    lengths: list[int]  # the bytes of each load, or 0 if unknown
    reports: list[Report]


def _unknown_length(sample: Sample) -> int:
    return 0


class LoadsAhead:
    """Runs `load` in the background, for the samples ahead of the one that the stage is at.

    The upstream reports for an item are held back until that item is yielded. Otherwise a saved
    state would skip the items that were only loaded ahead.
    """

    def __init__(
        self,
        context: Context,
        load: Callable[[Sample], Awaitable[Any]],
        concurrency: int = CONCURRENCY,
        max_bytes: int = MAX_BYTES,
        length_of: Callable[[Sample], int] = _unknown_length,
    ) -> None:
        context.due = []
        self._context = context
        self._load = load
        self._concurrency = concurrency
        self._max_bytes = max_bytes
        self._length_of = length_of
        self._requests = asyncio.Semaphore(concurrency)
        self._largest = 0  # bytes of the largest load so far: the estimate for an unknown length
        self._current: dict[int, Future[Any]] = {}

    def __iter__(self) -> Iterator[Any]:
        """Yields the upstream's items, each once its loads have started."""
        upstream = self._context.upstream
        assert upstream is not None
        for pending in self._in_order((item, upstream.reports()) for item in upstream):
            self._context.pass_on(pending.reports)
            yield pending.item
        self._context.pass_on(upstream.reports())

    def restored(
        self, items: Sequence[Any], convert: Callable[[Sample], Sample | None]
    ) -> list[Any]:
        """Converts the samples of items that were restored. An item that is None stays None."""
        started = self._in_order((item, []) for item in items if item is not None)
        converted = []
        for item in items:
            if item is not None:
                item = for_each_sample(next(started).item, convert)
            converted.append(item)
        return converted

    def result(self, sample: Sample) -> Any:
        """Waits for the sample's load. For one outside the current item, it starts that first."""
        load = self._current.get(id(sample)) or in_background(self._in_turn(sample))
        loaded = load.result()
        if not self._length_of(sample):
            self._largest = max(self._largest, payload_bytes(loaded), 1)
        return loaded

    async def _in_turn(self, sample: Sample) -> Any:
        async with self._requests:
            return await self._load(sample)

    def _in_order(self, items: Iterator[tuple[Any, list[Report]]]) -> Iterator[_Pending]:
        window: deque[_Pending] = deque()
        try:
            while True:
                # Refill in groups, which takes less CPU time than starting samples one by one.
                if len(window) <= 3 * self._concurrency // 2:
                    self._refill(window, items)
                if not window:
                    return
                self._current = window[0].loads
                yield window[0]
                self._current = {}  # the ids are free for other samples once the item is gone
                window.popleft()
        finally:
            self._current = {}
            for pending in window:
                for load in pending.loads.values():
                    load.cancel()

    def _refill(self, window: deque[_Pending], items: Iterator[tuple[Any, list[Report]]]) -> None:
        if self._has_room(window):
            for item, reports in items:
                window.append(self._begin(item, reports))
                if not self._has_room(window):
                    return

    def _has_room(self, window: deque[_Pending]) -> bool:
        if not window:
            return True
        lengths = [length for pending in window for length in pending.lengths]
        expected = sum(lengths) + lengths.count(0) * (self._largest or self._max_bytes)
        # Queue twice `concurrency` loads, so that requests continue while the consumer waits for
        # the oldest item and processes it.
        if len(lengths) >= 2 * self._concurrency:
            return False
        return expected * (1 + 1 / len(window)) <= self._max_bytes

    def _begin(self, item: Any, reports: list[Report]) -> _Pending:
        loads, lengths = {}, []
        for sample in item if isinstance(item, list) else [item]:
            as_sample(sample, f"{self._context.name}()")
            loads[id(sample)] = in_background(self._in_turn(sample))
            lengths.append(self._length_of(sample))
        return _Pending(item, loads, lengths, reports)
