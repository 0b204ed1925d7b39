"""A bucket goes out when it is full."""

import warnings
from collections.abc import Hashable, Iterator
from operator import itemgetter

from pipeline.core.errors import ArgumentError
from pipeline.core.guards import StarvationGuard
from pipeline.core.sample import Sample
from pipeline.core.stage import Context, Stream
from pipeline.stages.bucketing.holding import Holding, Options
from pipeline.stages.bucketing.queue import Queue
from pipeline.stages.bucketing.rules import Rules


class Filling(Holding):
    """Between batches no queue is due and no cap is reached, so the held samples are the state."""

    def __init__(self, rules: Rules, options: Options, upstream: Stream, context: Context) -> None:
        super().__init__(rules, options, upstream, context)
        self._waits_until_full = options.drop_last and not options.is_global
        self._has_warned = False
        self._no_batch = StarvationGuard(
            "with drop_last=True, no bucket on this reader fills a batch. Lower the batch size, "
            "or raise buffer= and max_bytes="
        )

    def __iter__(self) -> Iterator[list[Sample]]:
        self.take_back_held()
        yield from self._all_due()
        buffer, max_bytes = self.options.buffer, self.options.max_bytes
        for queue in self.sort(self.upstream, only_notable=True):
            while self._is_due(queue):
                yield self._emit(queue)
            if self.held >= buffer or self.held_bytes > max_bytes:
                yield from self._all_due()
        yield from self._leftovers()

    def _is_due(self, queue: Queue) -> bool:
        waiting, distinct = len(queue.entries), len(queue.identities)
        if self._waits_until_full:
            return distinct >= queue.batch_size
        # A sample has come round again. A global batch cannot go short, so it waits a while
        # for others, and then holds repeats rather than never being trained on.
        has_repeats = (
            waiting >= 2 * queue.batch_size if self.options.is_global else waiting > distinct
        )
        return distinct >= queue.batch_size or has_repeats

    def _emit(self, queue: Queue) -> list[Sample]:
        entries = queue.take_distinct(queue.batch_size)
        if self.options.is_global and len(entries) < queue.batch_size:
            entries += queue.take_oldest(queue.batch_size - len(entries))
        self.release(entries)
        self._no_batch.misses = 0
        return self.batch(queue.lane.bucket, entries)

    def _by_age(self) -> list[Queue]:
        filled = [queue for queue in self.queues.values() if queue.entries]
        return sorted(filled, key=lambda queue: queue.entries[0][0])

    def _all_due(self) -> Iterator[list[Sample]]:
        for queue in self._by_age():
            while self._is_due(queue):
                yield self._emit(queue)
        while self.held >= self.options.buffer or self.held_bytes > self.options.max_bytes:
            if self._waits_until_full:
                self._make_room()
                continue
            fullest = max(self._by_age(), key=lambda queue: len(queue.entries) / queue.batch_size)
            if self.options.is_global and len(fullest.entries) < fullest.batch_size:
                raise ArgumentError(
                    f"bucket() holds {self.held} samples of {self.held_bytes} bytes and no global "
                    "batch is full, which may never be short. Raise buffer= or max_bytes=."
                )
            yield self._emit(fullest)

    def _make_room(self) -> None:
        """Drop what is least likely to be missed: copies first, then from the emptiest bucket."""
        queues = self._by_age()
        # Passes are counted by the newest sample: one that is dropped may have waited for many.
        self._no_batch.miss(max((queue.entries[-1] for queue in queues), key=itemgetter(0))[2])
        queue = max(queues, key=lambda queue: len(queue.entries) - len(queue.identities))
        if len(queue.entries) > len(queue.identities):
            distinct = queue.take_distinct(len(queue.identities))
            dropped = queue.entries
            queue.keep(distinct)
        else:
            queue = min(queues, key=lambda queue: len(queue.entries) / queue.batch_size)
            dropped = queue.take_oldest(1)
        self.release(dropped)
        self.drop("leftover", len(dropped))
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "bucket() is full and no batch is, so drop_last=True drops samples that wait; "
                "stats() counts them as leftover. Raise buffer= and max_bytes=, or use a smaller "
                "table or batch size.",
                stacklevel=1,
            )

    def _leftovers(self) -> Iterator[list[Sample]]:
        options = self.options
        while queues := self._by_age():
            size, group = queues[0].batch_size, queues[0].lane.group
            joined = self._of_group(queues, group) if options.merge_leftovers else queues[:1]
            take = Queue.take_oldest if options.is_global else Queue.take_distinct
            bucket, entries = joined[0].lane.bucket, take(joined[0], size)
            for other in joined[1:]:
                if more := take(other, size - len(entries)):
                    bucket, entries = "mixed", entries + more
            self.release(entries)
            if len(entries) < size and (options.drop_last or options.is_global):
                self.drop("leftover", len(entries))
            else:
                yield self.batch(bucket, entries)

    @staticmethod
    def _of_group(queues: list[Queue], group: Hashable) -> list[Queue]:
        ours = [queue for queue in queues if queue.lane.group == group]
        return sorted(ours, key=lambda queue: queue.lane.bucket != "portrait")

    def forget_empty_queues(self) -> None:
        self.queues = {queue.lane: queue for queue in self._by_age()}
