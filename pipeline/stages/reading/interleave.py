"""The base of the reading stages, which take a sample from each of a few open shards in turn."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import Any

from pipeline.core.arguments import check_int
from pipeline.core.buffer import BACKLOG
from pipeline.core.checks import wrong_items
from pipeline.core.context import Context, Runner
from pipeline.core.declared import SAMPLES, SHARDS, DeclaredStage, State, Traits
from pipeline.core.errors import ArgumentError, DataError, log
from pipeline.core.expecting import Expecting
from pipeline.core.guards import StarvationGuard
from pipeline.core.nesting import first_leaf, real_samples, restore_members, unmarked
from pipeline.core.sample import ADDRESS, SOURCE, Sample, ShardSlice, is_shard, slice_of
from pipeline.core.threads import lazy
from pipeline.formats.tar_header import BLOCK
from pipeline.stages.reading.kept_shards import KeptShards
from pipeline.stages.reading.open_shard import OpenShard
from pipeline.stages.reading.restoring import read_again
from pipeline.stages.reading.shard import Shard
from pipeline.storage.file import HEAD_BYTES
from pipeline.storage.location import Location
from pipeline.storage.options import Storage

Handler = Callable[[Exception], Any]
_OPEN, _WAITING = "open", "waiting"
_WARN_ABOVE_SHARERS = 4
_WASTEFUL = (
    "{0} readers share each remote shard. Each reads all of it and keeps one sample in "
    "{0}. With split(byte_ranges=True) before {1}(), each reads only its own bytes of a plain tar."
)


class ReadingStage(DeclaredStage):
    """A reading stage. A subclass defines `open_shard`."""

    traits = Traits(takes=SHARDS, yields=SAMPLES, has_payload=False, holds=True, keeps_sizes=True)
    reads_ahead = True
    reads_tars = False  # whether it reads the tars themselves, not sidecars or record lists

    def __init__(
        self, interleave: int, handler: Handler | None, storage: Mapping[str, Any] | None
    ) -> None:
        super().__init__()
        if handler is not None and not callable(handler):
            raise ArgumentError(f"handler must be a function, not {handler!r}")
        self.interleave, self.handler = check_int("interleave", interleave), handler
        self._storage = None if storage is None else Storage.parse(storage)

    def open_shard(self, location: Location, head_bytes: int = HEAD_BYTES) -> Shard:
        raise NotImplementedError

    def start(self, shard: OpenShard) -> None:
        # A byte range may start far into the file, so load only enough of the head to detect the
        # file's format.
        is_cut = shard.part.by_bytes and shard.part.stride > 1
        shard.start(self.open_shard(shard.location, BLOCK if is_cut else HEAD_BYTES))

    def location_of(self, shard: Sample) -> Location:
        url = str(shard["url"])
        known: Location | None = slice_of(shard, "").shard_pass.location
        if known is None or known.url != url:  # from a stock source, or rewritten by a map
            known = Location(url, known.storage if known else Storage())
        return known if self._storage is None else replace(known, storage=self._storage)

    def config(self) -> State:
        return {"interleave": self.interleave}

    def for_survey(self, shards: int, is_in_mix: bool) -> "ReadingStage":
        sampler = copy(self)
        sampler.interleave, sampler.reads_ahead = shards, False
        return sampler

    def readmit(self, address: Any, states: list[State]) -> tuple[str, list[Any]]:
        is_shard = type(first_leaf(address)) is ShardSlice
        return _WAITING if is_shard else BACKLOG, list(map(unmarked, real_samples(address)))

    def run(self, items: Any, context: Context) -> Runner:
        return _Interleave(self, context)


class _Interleave(Expecting):
    def __init__(self, stage: ReadingStage, context: Context) -> None:
        super().__init__(context)
        self._stage, self._width = stage, stage.interleave
        self._open: deque[OpenShard] = deque()  # the next sample comes from the first
        self._waiting: deque[OpenShard] = deque()
        self._is_warm = False
        self._passes: dict[str, int] = context.state.get("passes", {})  # finished passes, by source
        self._stopped: bool = context.state.get("stopped", False)
        saved = [context.buffers[n].unrestored for n in (_OPEN, _WAITING) if n in context.buffers]
        self._kept = KeptShards(
            lambda shard: stage.open_shard(stage.location_of(shard)), [*chain(*saved)], self._width
        )

    @lazy
    def _shards(self) -> Iterator[Any]:
        return iter(self.upstream)

    def __iter__(self) -> Iterator[Sample]:
        shards, rotate = self._open, self._open.rotate
        guard = StarvationGuard("the shards hold no sample for this reader")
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
                rotate(-1)
                yield latest.pop()
        finally:
            for shard in (*shards, *self._waiting):
                shard.close()
            self._kept.close()
            self.__dict__.pop("_shards", None)

    def warm_up(self) -> None:
        if not self._is_warm:
            self._open.extend(map(self._opening, self.context.buffer(_OPEN).refill()))
            self._waiting.extend(map(self._opening, self.context.buffer(_WAITING).refill()))
            self._is_warm = True
        # Restore the backlog before opening shards. Restoring may leave a shard open at the very
        # place where reading continues.
        if not self.context.start_backlog(self.restore_samples):
            self._kept.release()
            self._fill()

    def _fill(self) -> None:
        while not self._stopped and len(self._open) < self._width and self._queue_up(1):
            coming = self._waiting[0].part
            if any(_must_wait_for(coming, shard.part) for shard in self._open):
                break
            self._open.append(self._waiting.popleft())
            self._count_passes(coming.shard_pass.source, coming.shard_pass.pass_number)
        for shard in self._open:
            self._start(shard)

    def _count_passes(self, source: str, finished: int) -> None:
        if (more := finished - self._passes.get(source, 0)) > 0:
            self._passes = {**self._passes, source: finished}
            self.context.counts["passes", source] += more

    def _queue_up(self, count: int) -> bool:
        """Takes shards from upstream until `count` are waiting. Returns False if too few remain."""
        while len(self._waiting) < count and (shard := next(self._shards, None)) is not None:
            if not is_shard(shard):
                what = f"a {type(shard).__name__} that is not a shard"
                raise wrong_items(self._stage.kind, SHARDS, what)
            self._waiting.append(self._opening(shard))
        return len(self._waiting) >= count

    def _opening(self, shard: Sample) -> OpenShard:
        part = slice_of(shard, self.context.link.source)
        return OpenShard(part, self._stage.location_of(shard), shard.get(SOURCE))

    def _start(self, shard: OpenShard) -> None:
        if shard.is_started:
            return
        if kept := self._kept.take_to_continue(shard.part):
            shard.start(kept)
        else:
            self._stage.start(shard)
        position, later = self.context.position, self.context.link.later
        sharers = 1 if shard.part.by_bytes else shard.part.stride
        if any(traits.splits for traits in later):
            sharers = position.world_size * position.workers
        is_wasteful = sharers > _WARN_ABOVE_SHARERS and self._stage.reads_tars and shard.is_remote
        if is_wasteful and position.worker == 0:
            warnings.warn(_WASTEFUL.format(sharers, self._stage.kind), stacklevel=1)

    def expect(self, items: int, room: int) -> int:
        if not self._open or not (each := self._open[0].sample_bytes):
            return 0
        items = min(items, max(1, room // each))
        turns = (
            len(range(at, items, len(self._open))) for at in range(min(items, len(self._open)))
        )
        lacking = sum(map(OpenShard.expect, self._open, turns))
        if lacking and self._waiting:
            self._start(self._waiting[0])
            self._waiting[0].expect(lacking)
        return items * each

    def _retire(self, guard: StarvationGuard) -> None:
        """Closes the shard that has just ended, and opens the next."""
        shard = self._open.popleft()
        shard.close()
        done = shard.part.shard_pass
        if shard.last is None:
            guard.miss_in(done)
        else:
            guard.misses = 0
        while self._stopped and self._open:
            self._open.pop().close()
        self._fill()
        if not self._open and not self._stopped:
            self._count_passes(done.source, done.pass_number + 1)
        if self._stage.reads_ahead:
            # Open shards in advance only once the first has ended, so that a rarely drawn source
            # costs little.
            self._queue_up(self._width)
            for _, coming in zip(range(self._width), self._waiting, strict=False):
                self._start(coming)

    def _skip_rest_of(self, shard: OpenShard, error: DataError) -> None:
        if self._stage.handler is None:
            raise error
        self._stopped = not self._stage.handler(error)
        self.context.counts["skipped_shards"] += 1
        log.warning("Skipped the rest of %s: %s", shard.location.name, error)

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        restore_shards = self.upstream.restore_samples
        return restore_members(addresses, lambda own: read_again(own, restore_shards, self._kept))

    def state_dict(self) -> State:
        # The unread part of an open shard changes with every sample, so record it only here.
        for name, shards in ((_OPEN, self._open), (_WAITING, self._waiting)):
            if self._is_warm:
                self.context.buffers[name].note_only([shard.rest() for shard in shards])
        return {"passes": self._passes, "stopped": self._stopped}


def _must_wait_for(coming: ShardSlice, current: ShardSlice) -> bool:
    """Whether `coming` may not be opened while `current` is open.

    One pass must end before the next begins, so that two copies of a sample are not interleaved.
    """
    new, old = coming.shard_pass, current.shard_pass
    is_same = new.uid == old.uid and coming.phase == current.phase
    return is_same or (new.source == old.source and new.pass_number != old.pass_number)
