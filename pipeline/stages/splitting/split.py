"""The `split` stage."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from pipeline.base.arguments import check_optional_int, one_of
from pipeline.base.batch_address import nested_address_of
from pipeline.base.errors import ArgumentError
from pipeline.base.sample import ADDRESS, address_of, count_samples, is_shard, parent_of, slice_of
from pipeline.chain.declarations import Change, Decisions, State
from pipeline.chain.links import DecidingStage, Link
from pipeline.chain.position import Position
from pipeline.chain.roles import SplittingStage, form_of, in_form
from pipeline.chain.traits import EVERY_READER, HOLDER_TRAITS
from pipeline.interop.stock import SHARED_SHARDS
from pipeline.runtime.buffer import BACKLOG
from pipeline.runtime.context import Context, Runner
from pipeline.runtime.guards import StarvationGuard
from pipeline.stages.builtin_stage import BuiltinStage
from pipeline.stages.sources.walk import Slices
from pipeline.stages.splitting.assigner import ShardAssigner, slot_of


class split(BuiltinStage, SplittingStage, DecidingStage):
    """Yields this reader's share of the shards or samples. This is the early split.

    Put it straight after the source. In each pass, every sample goes to exactly one reader. With
    fewer shards than readers, several readers share a shard and divide its samples. See
    docs/distributed.md.

    Args:
        by: Which readers may get a shard. With "rank", any reader may. "node" keeps each shard on
            the same node in every pass, so that the node's cache stays warm. "local_rank" keeps
            shard i on local rank i modulo the number of ranks per node.
        byte_ranges: Whether readers that share a plain tar or a Parquet file always read only their
            own range of it. By default they do so if there are more than four of them. See
            docs/distributed.md#the-early-split.
        slice_samples: Deals slices of about this many consecutive samples, from all over all
            shards, in place of whole shards. By default it does so only if a later synchronised
            `bucket` needs it. See docs/distributed.md#slices.

    Example:
        >>> data = wds.DataPipeline(wp.shards("data/", passes=1), wp.split(), wp.read_tars())
        >>> [len(list(wp.Loader(data, rank=rank, world_size=2))) for rank in (0, 1)]
        [320, 320]
    """

    kind = "split"

    def __init__(
        self, by: str = "rank", *, byte_ranges: bool = False, slice_samples: int | None = None
    ) -> None:
        super().__init__()
        self.by = one_of("by", by, ("rank", "node", "local_rank"))
        self.byte_ranges = bool(byte_ranges)
        self.traits = replace(
            HOLDER_TRAITS,
            slice_samples=check_optional_int("slice_samples", slice_samples) or 0,
            splits=EVERY_READER,
            ties_to_nodes=by != "rank",
        )

    def config(self) -> State:
        # All options share one key. Older states would lack a separate key for a newer option, and
        # a missing key is accepted as matching any value.
        by = self.by
        if self.byte_ranges:
            by += ", in byte ranges"
        if self.traits.slice_samples:
            by += f", in slices of {self.traits.slice_samples}"
        return {"by": by}

    def decide(self, link: Link, decisions: Decisions) -> None:
        # These follow from the chain alone. They are decisions so that a run that began without
        # them goes on without them: its readers have already dealt some of the data that way.
        may_cut = any(later.reads_whole_shards for later in link.later)
        rotates = any(later.follows_schedule for later in link.later)
        decisions.setdefault(link.name, {"may_cut": may_cut, "rotates": rotates})

    def on_change(self, then: State, now: State) -> Change:
        return Change.REFUSE if then else Change.KEEP

    def run(self, items: Any, context: Context) -> Runner:
        if self.traits.slice_samples and not any(later.reads for later in context.link.later):
            raise ArgumentError(
                "split(slice_samples=) cuts shards. Put it after shards() or walk_index(), and "
                "before read_tars(), read_addresses() or read_records()."
            )
        return _Split(self, context)

    def readmit(self, address: Any, states: list[State]) -> tuple[str, list[Any]]:
        return BACKLOG, in_form(address, states)

    def merge_states(self, states: list[State]) -> State:
        """Keeps the form of the items. A reader may save again before a new one has passed."""
        merged: State = {}
        for state in states:
            merged.update(state)
        merged.pop("dealer", None)
        return merged

    def progress(self, state: State) -> int:
        return int(state.get("dealer", {}).get("seen", 0))

    def is_level(self, states: dict[int, State], layout: Position) -> bool:
        return len({self.progress(state) for state in states.values()}) == 1

    def replay(
        self, items: Iterator[Any], states: list[State], layout: Position, decided: State
    ) -> Iterator[list[tuple[int, Any]]]:
        saved = [state.get("dealer", {}) for state in states]
        everyone = layout.world_size * layout.workers
        assigner = ShardAssigner(everyone, saved[0], self.byte_ranges, decided)
        assigner.slices = max(state.get("pieces", 0) for state in saved)
        if not assigner.slices:
            first = next(items, None)
            if first is None:
                return
            items = chain(assigner.count_slices(first, items), items)
        for item in items:
            readers = [turn % assigner.readers for turn in assigner.assign(item)]
            if is_shard(item):
                yield [
                    (reader, assigner.slice(item, phase)) for phase, reader in enumerate(readers)
                ]
            else:
                yield [(readers[0], nested_address_of(item))]


class _SharedShard(dict[str, Any]):
    """A shard that several readers share, which a stock stage must not read in full.

    `wds.tarfile_to_samples` begins by calling `update(stream=...)` on the shard, so that call
    raises.
    """

    def update(self, *others: Any, **fields: Any) -> None:
        if "stream" in fields:
            raise ArgumentError(SHARED_SHARDS)
        super().update(*others, **fields)


class _Split(Runner):
    def __init__(self, stage: split, context: Context) -> None:
        super().__init__(context)
        self._by = stage.by
        self._byte_ranges = stage.byte_ranges
        self._slot = slot_of(context.position, stage.by)
        saved = context.state.get("dealer", {})
        self._assigner = ShardAssigner(
            self._slot.readers, saved, stage.byte_ranges, context.decided
        )
        # Straight after a source of slices, a reader need not look at the slices of the others.
        source = self.upstream.runner
        self._source = source if isinstance(source, Slices) else None
        if self._source and self._slot.owners > 1:
            self._source.keep_only(self._slot.owner, self._slot.owners)

    def __iter__(self) -> Iterator[Any]:
        yield from self._backlog()
        items = iter(self.upstream) if self._slot.owners == 1 else self._owned()
        if self.context.flow.may_nest:
            items = map(self._note_form, items)
        if self._slot.readers == 1 and not self._byte_ranges:
            yield from items
            return
        # Assign a whole round at a time, so that readers of equal speed have the same position in
        # the shard list.
        while self._assign_round(items):
            yield from self._backlog()
            if self._source and self._assigner.slices == 1:
                yield from self._own_slices(self._source, items)
                return

    def _own_slices(self, source: Slices, items: Iterator[Any]) -> Iterator[Any]:
        """Skips from one of this reader's slices to the next, at a cost that does not grow."""
        assigner, reader = self._assigner, self._slot.reader
        while True:
            assigner.skip(source.skip(assigner.items_before_turn_of(reader)))
            item = next(items, None)
            if item is None:
                return
            # The first slice of a new pass may belong to any reader.
            if assigner.assign(item).start % assigner.readers == reader:
                yield item

    def _backlog(self) -> Iterator[Any]:
        for item in self.context.drain_backlog(self.restore_samples):
            self.context.counts["read"] += count_samples(item)
            yield item

    def _note_form(self, item: Any) -> Any:
        self.context.state |= form_of(item, bool(self.context.flow.batch_size))
        return item

    def _owned(self) -> Iterator[Any]:
        """Yields the items that belong to this reader's node or local rank."""
        guard = StarvationGuard(f"with split(by={self._by!r}), this {self._by} owns no shard")
        for item in self.upstream:
            address = slice_of(item, "") if is_shard(item) else address_of(item)
            if not address:
                raise ArgumentError(f"split(by={self._by!r}) must come straight after shards()")
            number = address[0].number
            if address[0].is_folder:
                stored, _ = parent_of(address)
                number = stored[3]
            if number % self._slot.owners == self._slot.owner:
                guard.misses = 0
                yield item
            else:
                self.context.counts["read"] -= count_samples(item)
                guard.miss(item)

    def _assign_round(self, items: Iterator[Any]) -> bool:
        """Assigns about one slice to every reader, and puts this reader's in the backlog.

        Returns False if no items were left.
        """
        assigner = self._assigner
        backlog = self.context.buffer(BACKLOG)
        ahead = list(islice(items, 1))
        if not ahead:
            return False
        if not assigner.slices:
            ahead = assigner.count_slices(ahead[0], items, self._max_idle_passes())
        rest = max(0, assigner.readers // assigner.slices - len(ahead))
        for item in chain(ahead, islice(items, rest)):
            # `_backlog` adds back this reader's items when it yields them.
            self.context.counts["read"] -= count_samples(item)
            turns = assigner.assign(item)
            phase = (self._slot.reader - turns.start) % assigner.readers
            if phase < len(turns):
                backlog.append(self._part_of(item, phase))
        return True

    def _part_of(self, item: Any, phase: int) -> Any:
        if not is_shard(item):
            if self._byte_ranges:
                raise ArgumentError(
                    "split(byte_ranges=True) cuts shards. Put it before the reading stage."
                )
            return item
        part = self._assigner.slice(item, phase)
        if part.stride > 1:
            return _SharedShard(item, **{ADDRESS: part})
        # Mark uncut shards as byte ranges too, so that a sample has the same number, and so the
        # same seeds, on any layout.
        return item | {ADDRESS: part} if part.cut and ADDRESS in item else item

    def _max_idle_passes(self) -> float:
        """Returns how many passes without a new shard show that all shards have been seen."""
        links = self.context.link.earlier
        if links[0].branches:
            return math.inf  # a mix may not have drawn from a rare source yet
        # A shuffle may delay a shard beyond its pass, but is unlikely to do so 8 times in a row.
        return 8 if any(link.traits.holds or link.traits.may_regroup for link in links) else 2

    def state_dict(self) -> State:
        return self.context.state | {"dealer": self._assigner.state_dict()}
