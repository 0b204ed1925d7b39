"""The `split` stage."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from pipeline.core.arguments import one_of
from pipeline.core.backlog import Backlog
from pipeline.core.errors import ArgumentError, StateError
from pipeline.core.guards import StarvationGuard
from pipeline.core.sample import ADDRESS, address_of, count_samples, is_shard, slice_of
from pipeline.core.stage import Context, Saved, Stage, Stream
from pipeline.core.stock import SHARED_SHARDS
from pipeline.stages.splitting.assigner import ShardAssigner, slot_of


class split(Stage):
    """This reader's share: over all ranks and workers, everything comes exactly once.

    It goes right after `shards`. With fewer shards than readers it shares out their samples.
    `by="node"` keeps each shard on one node in every pass, so that the node's cache stays warm.
    `by="local_rank"` keeps shard i on local rank i modulo the ranks per node.
    """

    kind = "split"

    def __init__(self, by: str = "rank") -> None:
        super().__init__()
        self.by = one_of("by", by, ("rank", "node", "local_rank"))

    def describe(self) -> dict[str, Any]:
        return {"by": self.by}

    def open(self, upstream: Stream, context: Context) -> Stream:
        return _Split(self.by, upstream, context)


class _SharedShard(dict[str, Any]):
    """Part of a shard. The stock tar reader's first act is `update`, so it can be stopped there."""

    def update(self, *others: Any, **fields: Any) -> None:
        if "stream" in fields:
            raise ArgumentError(SHARED_SHARDS)
        super().update(*others, **fields)


class _Split(Stream):
    def __init__(self, by: str, upstream: Stream, context: Context) -> None:
        super().__init__(upstream, context)
        self.divided = True
        self._by, self._slot = by, slot_of(context.position, by)
        self._assigner = ShardAssigner(self._slot.readers)
        self._backlog = Backlog(self)
        self._is_fresh = True

    def __iter__(self) -> Iterator[Any]:
        yield from self._backlog.drain(self, self.revive)
        items = iter(self.upstream) if self._slot.owners == 1 else self._owned()
        if self._slot.readers == 1:
            yield from items
            return
        # In whole rounds, so that readers of equal pace stand at the same place in the list.
        while self._deal_round(items):
            yield from self._backlog.drain(self, self.revive)

    def _owned(self) -> Iterator[Any]:
        guard = StarvationGuard(f"with split(by={self._by!r}), this {self._by} owns no shard")
        for item in self.upstream:
            address = slice_of(item, "") if is_shard(item) else address_of(item)
            if not address:
                raise ArgumentError(f"split(by={self._by!r}) goes right after shards()")
            if address[0].number % self._slot.owners == self._slot.owner:
                guard.misses = 0
                yield item
            else:
                self.counts["read"] -= count_samples(item)
                guard.miss(item)

    def _deal_round(self, items: Iterator[Any]) -> bool:
        assigner = self._assigner
        ahead = list(islice(items, 1))
        if not ahead:
            return False
        self._follow_shift()
        if not assigner.pieces:
            ahead = assigner.count_slices(ahead[0], items)
        rest = max(0, assigner.readers // assigner.pieces - len(ahead))
        for item in chain(ahead, islice(items, rest)):
            self.counts["read"] -= count_samples(item)  # the backlog counts those that stay
            for reader, address in assigner.deal(item):
                if reader == self._slot.reader:
                    shared = assigner.pieces > 1
                    self._backlog.add(_SharedShard(item, **{ADDRESS: address}) if shared else item)
        return True

    def _follow_shift(self) -> None:
        """Readers that resume at different places in a changed list must still count alike."""
        *_, source = self.lineage()
        if self._is_fresh and source.shift is not None:
            if self._slot.owners > 1:
                raise StateError(f"split(by={self._by!r}) cannot resume with another shard list")
            self._assigner.place += source.shift
        self._is_fresh = False

    def cursor(self) -> dict[str, Any]:
        return {"dealer": dict(vars(self._assigner))}

    def restore(self, saved: Saved) -> None:
        self._assigner = replace(self._assigner, **saved.cursor.get("dealer", {}))
        self._backlog.restore(saved)
