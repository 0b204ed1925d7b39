"""Loads the files of many samples at once, for a stage that takes them one by one."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Any

from pipeline.base.batch_address import for_each_sample
from pipeline.base.sample import Sample, as_sample, payload_bytes
from pipeline.runtime.context import Context
from pipeline.stages.working_ahead import WorksAhead
from pipeline.storage.remote.transport import in_background

# Enough requests to hide a store's latency, and a cap on the memory of their results.
CONCURRENCY, MAX_BYTES = 32, 256 << 20

_Loads = dict[int, Future[Any]]  # by the id of a sample


def _unknown_length(sample: Sample) -> int:
    return 0


class LoadsAhead(WorksAhead[_Loads]):
    """Runs `load` in the background, for the samples ahead of the one that the stage is at."""

    def __init__(
        self,
        context: Context,
        load: Callable[[Sample], Awaitable[Any]],
        concurrency: int = CONCURRENCY,
        max_bytes: int = MAX_BYTES,
        length_of: Callable[[Sample], int] = _unknown_length,
    ) -> None:
        super().__init__(context, concurrency, max_bytes)
        self._load = load
        self._length_of = length_of
        self._requests = asyncio.Semaphore(concurrency)

    def begin(self, item: Any) -> tuple[_Loads, list[int]]:
        loads, lengths = {}, []
        for sample in item if isinstance(item, list) else [item]:
            as_sample(sample, f"{self.context.name}()")
            loads[id(sample)] = in_background(self._in_turn(sample))
            lengths.append(self._length_of(sample))
        return loads, lengths

    def cancel(self, work: _Loads) -> None:
        for load in work.values():
            load.cancel()

    def restored(
        self, items: Sequence[Any], convert: Callable[[Sample], Sample | None]
    ) -> list[Any]:
        """Converts the samples of items that were restored. An item that is None stays None."""
        started = self.over(item for item in items if item is not None)
        converted = []
        for item in items:
            if item is not None:
                item = for_each_sample(next(started), convert)
            converted.append(item)
        return converted

    def result(self, sample: Sample) -> Any:
        """Waits for the sample's load. For one outside the current item, it starts that first."""
        load = (self.current or {}).get(id(sample)) or in_background(self._in_turn(sample))
        loaded = load.result()
        if not self._length_of(sample):
            self.note_length(payload_bytes(loaded))
        return loaded

    async def _in_turn(self, sample: Sample) -> Any:
        async with self._requests:
            return await self._load(sample)
