"""The `split_batches` stage."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pipeline.base.batch_address import as_batch, nested_address_of, was_read
from pipeline.base.errors import ArgumentError
from pipeline.base.sample import SOURCE, Sample
from pipeline.chain.declarations import State
from pipeline.chain.position import Position
from pipeline.chain.roles import SplittingStage
from pipeline.chain.traits import BATCHES, EVERY_READER, MAP_TRAITS
from pipeline.chain.validation import wrong_items
from pipeline.runtime.buffer import BACKLOG
from pipeline.runtime.context import Context, Stream
from pipeline.runtime.counts import LEFT_BUFFERS
from pipeline.stages.builtin_stage import BuiltinStage


class split_batches(BuiltinStage, SplittingStage):
    """Yields this rank's equal slice of each global batch. This is the late split.

    Put it after `bucket(global_batch_size=)` or `batch`, and after any `mix`. Put `fetch` after it.

    Every reader runs all the earlier stages and builds the same global batches. So all ranks get
    the same shape, and the global batches do not depend on the number of ranks. See
    docs/distributed.md#the-late-split.

    Example:
        >>> addresses = wds.DataPipeline(wp.shards("data/"), wp.read_addresses())
        >>> table = wp.Buckets.preset("pixart-256")
        >>> data = addresses.compose(wp.bucket(table, global_batch_size=8), wp.split_batches())
        >>> [len(batch) for batch in wp.Loader(data, steps=2, rank=3, world_size=4)]
        [2, 2]
    """

    kind = "split_batches"
    traits = replace(
        MAP_TRAITS, takes=BATCHES, splits=EVERY_READER, keeps_in_step=f"{kind}()", is_surveyed=False
    )

    def run(self, items: Stream, context: Context) -> Iterator[list[Sample]]:
        if not context.link.shares_state:
            return _with_own_state(items, context)
        context.due = []
        return _with_shared_state(items, context)

    def readmit(self, address: Any, states: list[State]) -> tuple[str, list[Any]]:
        return BACKLOG, [as_batch(address)]

    def progress(self, state: State) -> int:
        return int(state.get("seen", 0))

    def is_level(self, states: dict[int, State], layout: Position) -> bool:
        furthest = max(map(self.progress, states.values()))
        for reader, state in states.items():
            seen = self.progress(state)
            worker = reader // layout.world_size
            if seen + (worker - seen) % layout.workers < furthest:
                return False
        return True

    def replay(
        self, items: Iterator[Any], states: list[State], layout: Position, decided: State
    ) -> Iterator[list[tuple[int, Any]]]:
        ranks = layout.world_size
        for number, batch in enumerate(items, self.progress(states[0])):
            first = number % layout.workers * ranks
            yield [(first + r, nested_address_of(_slice(batch, r, ranks))) for r in range(ranks)]


def _with_shared_state(batches: Stream, context: Context) -> Iterator[list[Sample]]:
    """Yields this reader's slices, when all workers share one state.

    Each batch reports only the changes that it caused. `Loader` applies them in order.
    """
    position = context.position
    turn = 0
    for batch in batches:
        own = _slice(batch, position.rank, position.world_size)
        reports = batches.reports()
        if turn == position.worker:
            context.pass_on(reports)
            context.counts["read"] -= len(batch) - len(own)
            _count_sources(batch, context)
            yield own
        turn = (turn + 1) % position.workers
    if turn == position.worker:  # only the worker whose turn is next reports the end
        context.pass_on(batches.reports())


def _with_own_state(batches: Stream, context: Context) -> Iterator[list[Sample]]:
    """Yields this reader's slices, when each worker needs its own state.

    That is the case if a later stage may combine batches, because workers then advance at different
    rates.
    """
    position, state = context.position, context.state
    for batch in context.drain_backlog(batches.restore_samples):
        for sample in batch:
            context.counts["read" if was_read(sample) else "repeated"] += 1
        yield batch
    for batch in batches:
        own = _slice(batch, position.rank, position.world_size)
        seen = state.get("seen", 0)
        state["seen"] = seen + 1
        context.counts["read"] -= len(batch)
        if seen % position.workers == position.worker:
            context.counts["read"] += len(own)
            _count_sources(batch, context)
            yield own


def _count_sources(batch: list[Sample], context: Context) -> None:
    """Each rank counts an equal share of the global batch, so that all get the same passes."""
    if context.is_mixed:
        for source, samples in Counter(sample.get(SOURCE) for sample in batch).items():
            context.counts[LEFT_BUFFERS, source] += samples / context.position.world_size


def _slice(batch: Any, rank: int, ranks: int) -> list[Sample]:
    if not isinstance(batch, list):
        raise wrong_items("split_batches", BATCHES, f"a {type(batch).__name__}")
    size = size_on_a_rank(len(batch), ranks)
    return batch[rank * size : (rank + 1) * size]


def size_on_a_rank(global_size: int, ranks: int) -> int:
    size, rest = divmod(global_size, ranks)
    if rest:
        raise ArgumentError(
            f"A global batch of {global_size} does not divide among {ranks} ranks. If it is the "
            "last batch from batch(), pass drop_last=True."
        )
    return size
