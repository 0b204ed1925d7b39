"""Runs a reading stage, which takes a sample from each of a few open shards in turn."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from pipeline.base.batch_address import restore_members
from pipeline.base.errors import DataError, log
from pipeline.base.sample import (
    ADDRESS,
    BY_TURNS,
    IN_RANGES,
    SOURCE,
    Sample,
    ShardSlice,
    label,
    slice_of,
)
from pipeline.base.threads import lazy
from pipeline.chain.declarations import State
from pipeline.runtime.context import Context
from pipeline.runtime.guards import StarvationGuard
from pipeline.runtime.look_ahead import Expecting
from pipeline.stages.reading.known import Known, KnownShards
from pipeline.stages.reading.restoring import Restorer
from pipeline.stages.reading.shard import LACKS_FILE, SHORT_HEAD, ShardOpener, as_shard
from pipeline.stages.reading.shard_versions import START_BYTES
from pipeline.stages.reading.slice_reader import SliceReader
from pipeline.storage.file import HEAD_BYTES

_OPEN, WAITING = "open", "waiting"  # the names of the buffers of shards in a state
# With n readers, one that shares a single sample gets it in one pass out of n, on average.
_EMPTY_PASSES_PER_READER = 25


class Interleave(Expecting):
    def __init__(self, stage: ShardOpener, context: Context) -> None:
        super().__init__(context)
        self._stage = stage
        self._width = stage.interleave
        self._open: deque[SliceReader] = deque()  # the next sample comes from the first
        self._waiting: deque[SliceReader] = deque()
        self._is_warm = False
        self._stopped: bool = context.state.get("stopped", False)
        self._restorer = Restorer(stage, context)
        self._known = KnownShards()

    @lazy
    def _shards(self) -> Iterator[Any]:
        return iter(self.upstream)

    def __iter__(self) -> Iterator[Sample]:
        shards = self._open
        readers = self.context.position.world_size * self.context.position.workers
        guard = StarvationGuard(
            "the shards hold no sample for this reader", _EMPTY_PASSES_PER_READER * readers
        )
        # Holds the sample being yielded. A plain variable would keep it alive until the next one is
        # drawn.
        latest: list[Any] = []
        try:
            yield from self.context.drain_backlog(self.restore_samples)
            self.warm_up()
            while shards:
                shard = shards[0]
                try:
                    latest.append(next(shard.samples, None))
                except DataError as error:
                    self._skip_rest_of(shard, error)
                    latest.append(None)
                if latest[0] is None:
                    latest.clear()
                    self._retire(guard)
                    continue
                shard.last = latest[0][ADDRESS]
                self.num_yielded += 1
                shards.rotate(-1)
                if LACKS_FILE in latest[0]:
                    self._drop(latest.pop(), guard)
                    continue
                guard.misses = 0
                yield latest.pop()
        finally:
            for shard in shards + self._waiting:
                shard.close()
            self.__dict__.pop("_shards", None)

    def warm_up(self) -> None:
        if not self._is_warm:
            self._open.extend(map(self._opening, self.context.buffer(_OPEN).refill()))
            self._waiting.extend(map(self._opening, self.context.buffer(WAITING).refill()))
            self._is_warm = True
        # A long backlog comes first, and shards that were opened now would only wait.
        if not self.context.start_backlog(self.restore_samples):
            self._fill()

    def _fill(self) -> None:
        while not self._stopped and len(self._open) < self._width and self._queue_up(1):
            coming = self._waiting[0].part
            if any(_must_wait_for(coming, shard.part) for shard in self._open):
                break
            self._open.append(self._waiting.popleft())
        for shard in self._open:
            self._start(shard)

    def _queue_up(self, count: int) -> bool:
        """Takes shards from upstream until `count` are waiting. Returns False if too few remain."""
        while len(self._waiting) < count:
            shard = next(self._shards, None)
            if shard is None:
                return False
            self._waiting.append(self._opening(as_shard(shard, self.context.link)))
        return True

    def _opening(self, shard: Sample) -> SliceReader:
        part = slice_of(shard, self.context.link.source)
        return SliceReader(part, self._stage.location_of(shard), shard.get(SOURCE))

    def _start(self, shard: SliceReader) -> None:
        if shard.shard is not None:
            return
        part = shard.part
        if part.cut in (BY_TURNS, IN_RANGES):
            # A range may start far into the file, so its head must only show the file's format.
            is_cut = part.cut == IN_RANGES and part.stride > 1
            head_bytes = START_BYTES if is_cut else HEAD_BYTES
            shard.start(self._stage.open_shard(shard.location, head_bytes, Known()))
        else:
            known = self._known.get(part.shard_pass, shard.location.url)
            shard.start(self._stage.open_shard(shard.location, SHORT_HEAD, known))

    def expect(self, items: int, room: int) -> int:
        each = self._open[0].sample_bytes if self._open else 0
        if not each:
            return 0
        items = min(items, max(1, room // each))
        lacking = 0
        for at, shard in enumerate(islice(self._open, items)):
            turns = len(range(at, items, len(self._open)))
            lacking += shard.expect(turns)
        if lacking and self._waiting:
            self._start(self._waiting[0])
            self._waiting[0].expect(lacking)
        return items * each

    def _drop(self, sample: Sample, guard: StarvationGuard) -> None:
        if not self.context.dropped:  # a plain DataLoader has no stats()
            log.warning("Rows without a file are left out, such as %s", label(sample))
        self.context.counts["read"] += 1
        self.context.drop("no file", sample)
        guard.complaint = "no row that this reader gets has a file"
        guard.miss(sample)

    def _retire(self, guard: StarvationGuard) -> None:
        """Closes the shard that has just ended, and opens the next."""
        shard = self._open.popleft()
        shard.close()
        if shard.last is None:
            guard.miss_in(shard.part.shard_pass)
        while self._stopped and self._open:
            self._open.pop().close()
        self._fill()
        # Open shards in advance only once the first has ended, so that a rarely drawn source costs
        # little.
        self._queue_up(self._width)
        for coming in islice(self._waiting, self._width):
            self._start(coming)

    def _skip_rest_of(self, shard: SliceReader, error: DataError) -> None:
        if self._stage.handler is None:
            raise error
        self._stopped = not self._stage.handler(error)
        self.context.counts["skipped_shards"] += 1
        log.warning("Skipped the rest of %s: %s", shard.location.name, error)

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        restore = partial(self._restorer.restore, restore_shards=self.upstream.restore_samples)
        return restore_members(addresses, restore)

    def state_dict(self) -> State:
        # The unread part of an open shard changes with every sample, so record it only here.
        if self._is_warm:
            self.context.buffers[_OPEN].note_only([shard.rest() for shard in self._open])
            self.context.buffers[WAITING].note_only([shard.rest() for shard in self._waiting])
        return {"stopped": self._stopped}


def _must_wait_for(coming: ShardSlice, current: ShardSlice) -> bool:
    """Whether `coming` may not be opened while `current` is open.

    One pass must end before the next begins, so that two copies of a sample are not interleaved.
    """
    new, old = coming.shard_pass, current.shard_pass
    is_same = new.uid == old.uid and coming.phase == current.phase
    return is_same or (new.source == old.source and new.pass_number != old.pass_number)
