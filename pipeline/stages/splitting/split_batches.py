"""The `split_batches` stage."""

from collections.abc import Iterator
from typing import Any

from pipeline.core.errors import ArgumentError
from pipeline.core.sample import Sample
from pipeline.core.stage import Context, Stage, Stream


class split_batches(Stage):
    """This rank's equal slice of each global batch; its workers take turns.

    It goes after `bucket(global_batch_size=)` and any `mix`, and before `fetch`. Every worker runs
    all that stands before it, so the global batches are the same on any number of ranks.
    """

    kind = "split_batches"

    def open(self, upstream: Stream, context: Context) -> Stream:
        if context.survey_width:
            return upstream
        if upstream.divided:
            raise ArgumentError("split() and split_batches() together would lose data. Keep one.")
        if upstream.per_rank_batches:
            raise ArgumentError(
                "Before split_batches(), bucket() takes global_batch_size=, not batch_size, "
                "which is per rank"
            )
        return _Slices(upstream, context)


class _Slices(Stream):
    """Each batch reports only its own changes. Loader adds them up, in turn, to one state."""

    def __init__(self, upstream: Stream, context: Context) -> None:
        super().__init__(upstream, context)
        self.divided = self.per_rank_batches = True

    def __iter__(self) -> Iterator[list[Sample]]:
        position, turn = self.context.position, 0
        for batch in self.upstream:
            size = self._slice_size(batch)
            if turn == position.worker:
                self.counts["read"] -= len(batch) - size
                yield batch[position.rank * size : (position.rank + 1) * size]
            else:
                self.upstream.reports()  # another worker sends these
            turn = (turn + 1) % position.workers
        if turn != position.worker:
            self._upstream = None  # another worker reports how the stream ended

    def _slice_size(self, batch: Any) -> int:
        if not isinstance(batch, list):
            raise ArgumentError("split_batches() takes batches, as lists. Put bucket() before it.")
        size, rest = divmod(len(batch), ranks := self.context.position.world_size)
        if rest:
            raise ArgumentError(
                f"A global batch of {len(batch)} does not divide among {ranks} ranks"
            )
        return size
