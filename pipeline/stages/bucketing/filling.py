"""A bucket goes out when it is full."""

from collections.abc import Hashable, Iterator

from pipeline.core.errors import ArgumentError
from pipeline.core.sample import Sample
from pipeline.stages.bucketing.holding import Holding
from pipeline.stages.bucketing.queue import Queue


class Filling(Holding):
    """Between batches no queue is due and no cap is reached, so the held samples are the state."""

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
        return self.batch(queue.lane.bucket, entries)

    def _by_age(self) -> list[Queue]:
        filled = [queue for queue in self.queues.values() if queue.entries]
        return sorted(filled, key=lambda queue: queue.entries[0][0])

    def _all_due(self) -> Iterator[list[Sample]]:
        for queue in self._by_age():
            while self._is_due(queue):
                yield self._emit(queue)
        while self.held >= self.options.buffer or self.held_bytes > self.options.max_bytes:
            fullest = max(self._by_age(), key=lambda queue: len(queue.entries) / queue.batch_size)
            if self.options.is_global and len(fullest.entries) < fullest.batch_size:
                raise ArgumentError(
                    f"bucket() holds {self.held} samples of {self.held_bytes} bytes and no global "
                    "batch is full, which may never be short. Raise buffer= or max_bytes=."
                )
            yield self._emit(fullest)

    def _leftovers(self) -> Iterator[list[Sample]]:
        options = self.options
        while queues := self._by_age():
            size, group = queues[0].batch_size, queues[0].lane.group
            joined = self._of_group(queues, group) if options.merge_leftovers else queues[:1]
            bucket, entries = joined[0].lane.bucket, joined[0].take_oldest(size)
            for other in joined[1:]:
                if more := other.take_oldest(size - len(entries)):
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
