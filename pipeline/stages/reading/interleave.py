"""Samples from a few open shards in turn."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, ClassVar

from pipeline.core.arguments import check_int
from pipeline.core.backlog import Backlog
from pipeline.core.errors import ArgumentError, DataError, log
from pipeline.core.guards import StarvationGuard
from pipeline.core.sample import ADDRESS, Address, Sample, ShardSlice, is_shard, slice_of
from pipeline.core.stage import Context, Journal, Saved, Stage, Stream
from pipeline.core.threads import lazy
from pipeline.stages.reading.open_shard import OpenShard
from pipeline.stages.reading.restoring import revive_samples
from pipeline.stages.reading.shard import Shard
from pipeline.storage.location import Location, Storage

Handler = Callable[[Exception], Any]


class Reader(Stage):
    gives_payload: ClassVar[bool] = False

    def __init__(
        self, interleave: int, handler: Handler | None, storage: Mapping[str, Any] | None
    ) -> None:
        super().__init__()
        if handler is not None and not callable(handler):
            raise ArgumentError(f"handler must be a function, not {handler!r}")
        self.interleave, self.handler = check_int("interleave", interleave), handler
        self._storage = None if storage is None else Storage.parse(storage)

    @abstractmethod
    def open_shard(self, location: Location) -> Shard: ...

    def location_of(self, shard: Sample) -> Location:
        url = str(shard["url"])
        known: Location | None = slice_of(shard, "").shard_pass.location
        if known is None or known.url != url:  # from a stock source, or rewritten by a map
            known = Location(url, known.storage if known else Storage())
        return known if self._storage is None else replace(known, storage=self._storage)

    def describe(self) -> dict[str, Any]:
        return {"interleave": self.interleave}

    def open(self, upstream: Stream, context: Context) -> Stream:
        return _Interleave(self, upstream, context)


class _Interleave(Stream):
    def __init__(self, stage: Reader, upstream: Stream, context: Context) -> None:
        super().__init__(upstream, context)
        self.has_payload = stage.gives_payload
        self._stage, self._width = stage, context.survey_width or stage.interleave
        self._open: deque[OpenShard] = deque()  # the first has the turn
        self._waiting: deque[OpenShard] = deque()
        self._restored: dict[str, list[ShardSlice]] = {}
        self._backlog = Backlog(self)
        self._read = 0
        self._passes: dict[str, int] = {}  # those finished, by source
        self._stopped = False

    @lazy
    def _shards(self) -> Iterator[Any]:
        return iter(self.upstream)

    def __iter__(self) -> Iterator[Sample]:
        shards, rotate = self._open, self._open.rotate
        guard = StarvationGuard("the shards hold no sample for this reader")
        try:
            yield from self._backlog.drain(self, self.revive)
            self.warm_up()
            while shards:
                opened = shards[0]
                try:
                    sample = next(opened.samples, None)
                except DataError as error:
                    self._give_up_on(opened, error)
                    sample = None
                if sample is None:
                    self._retire(guard)
                    continue
                opened.last = sample[ADDRESS]
                rotate(-1)
                self._read += 1
                yield sample
        finally:
            for opened in (*shards, *self._waiting):
                opened.close()
            self.__dict__.pop("_shards", None)

    def warm_up(self) -> None:
        for shelf, shards in (("open", self._open), ("waiting", self._waiting)):
            shards.extend(map(self._opening, self.revive_held(self._restored.pop(shelf, []))))
        self._fill()

    def _fill(self) -> None:
        while not self._stopped and len(self._open) < self._width and self._line_up(1):
            coming = self._waiting[0].shard_slice
            if any(_clash(coming, opened.shard_slice) for opened in self._open):
                break
            self._open.append(self._waiting.popleft())
            self._count_passes(coming.shard_pass.source, coming.shard_pass.pass_number)
        for opened in self._open:
            self._start(opened)

    def _count_passes(self, source: str, finished: int) -> None:
        if (more := finished - self._passes.get(source, 0)) > 0:
            self._passes = {**self._passes, source: finished}
            self.counts["passes", source] += more

    def _line_up(self, count: int) -> bool:
        while len(self._waiting) < count and (shard := next(self._shards, None)) is not None:
            if not is_shard(shard):
                raise ArgumentError(
                    f"{self._stage.kind} takes shards, which are dicts with a 'url', and got "
                    f"a {type(shard).__name__} that is not one. Put it after shards() and split()."
                )
            self._waiting.append(self._opening(shard))
        return len(self._waiting) >= count

    def _opening(self, shard: Sample) -> OpenShard:
        return OpenShard(slice_of(shard, self.context.source), self._stage.location_of(shard))

    def _start(self, opened: OpenShard) -> None:
        if opened.shard is None:
            opened.start(self._stage.open_shard(opened.location))

    def _retire(self, guard: StarvationGuard) -> None:
        opened = self._open.popleft()
        opened.close()
        if opened.last is None:
            guard.miss_in(opened.shard_slice.shard_pass)
        else:
            guard.misses = 0
        while self._stopped and self._open:
            self._open.pop().close()
        self._fill()
        if not self._open and not self._stopped:
            self._count_passes(
                opened.shard_slice.shard_pass.source, opened.shard_slice.shard_pass.pass_number + 1
            )
        if not self.context.survey_width:
            # Only from now on, so that a source that is hardly drawn from costs little.
            self._line_up(self._width)
            for _, coming in zip(range(self._width), self._waiting, strict=False):
                self._start(coming)

    def _give_up_on(self, opened: OpenShard, error: DataError) -> None:
        if self._stage.handler is None:
            raise error
        self._stopped = not self._stage.handler(error)
        self.counts["skipped_shards"] += 1
        log.warning("Skipped the rest of %s: %s", opened.location.name, error)

    def revive(self, addresses: Sequence[Address]) -> list[Sample | None]:
        def open_shard(shard: Sample) -> closing[Shard]:
            return closing(self._stage.open_shard(self._stage.location_of(shard)))

        return revive_samples(addresses, self.upstream, open_shard)

    def cursor(self) -> dict[str, Any]:
        self.counts["read"] += self._read
        self._read = 0
        return {"passes": self._passes, "stopped": self._stopped}

    def shelves(self) -> dict[str, Journal | list[Any]]:
        shards = {"open": self._open, "waiting": self._waiting}
        pieces = {shelf: [opened.rest() for opened in shards[shelf]] for shelf in shards}
        return {**super().shelves(), **pieces, **self._restored}

    def restore(self, saved: Saved) -> None:
        self._passes = saved.cursor.get("passes", {})
        self._stopped = saved.cursor.get("stopped", False)
        self._restored = {shelf: saved.shelves.get(shelf, []) for shelf in ("open", "waiting")}
        self._backlog.restore(saved)


def _clash(coming: ShardSlice, current: ShardSlice) -> bool:
    """One pass ends before the next begins, so that no sample meets itself."""
    ours, theirs = coming.shard_pass, current.shard_pass
    is_same = ours.uid == theirs.uid and coming.phase == current.phase
    return is_same or (ours.source == theirs.source and ours.pass_number != theirs.pass_number)
