"""The default mode of `bucket`: it yields a batch as soon as a bucket is full."""

import math
from collections.abc import Iterator
from operator import attrgetter

from pipeline.base.errors import ArgumentError, warn
from pipeline.base.sample import REPEAT, Sample
from pipeline.media.shape import Shape
from pipeline.runtime.context import Context
from pipeline.runtime.guards import StarvationGuard
from pipeline.stages.bucketing.lending import Lending
from pipeline.stages.bucketing.modes.queues import Queue, QueueRunner, Released
from pipeline.stages.bucketing.rules import BucketKey, Rules


class WhenFull(QueueRunner):
    """Needs no state beyond the held samples, since they determine which batch is next."""

    def __init__(self, rules: Rules, context: Context) -> None:
        super().__init__(rules, context)
        # If a sample arrives again while its copy from an earlier pass still waits, the queue is
        # yielded as a short batch. With drop_last, the queue keeps waiting. A global batch cannot
        # be short, so its queue waits until it holds two batches' worth. The batch then includes
        # copies, which is better than never training on that bucket.
        self._patience = math.inf if rules.drop_last else 0
        if rules.is_global:
            self._patience = 2
        self._has_warned = False
        self._no_batch = StarvationGuard(
            "with drop_last=True, no bucket on this reader fills a batch. Lower the batch size, "
            "or raise buffer= and max_bytes="
        )

    @property
    def _is_full(self) -> bool:
        return len(self.placed) >= self.rules.buffer or self.buffer.nbytes > self.rules.max_bytes

    def __iter__(self) -> Iterator[list[Sample]]:
        for _ in self.sort(self.context.buffer("held").refill()):
            pass
        yield from self._all_due()
        for queue in self.sort(self.upstream, self._patience):
            while queue.is_due(self._patience):
                yield self._emit(queue)
            if self._is_full:
                yield from self._all_due()
        yield from self._leftovers()

    def _emit(self, queue: Queue) -> list[Sample]:
        slots = queue.take_distinct(queue.batch_size)
        if self.rules.is_global and len(slots) < queue.batch_size:
            slots |= queue.take_oldest(queue.batch_size - len(slots))
        self._no_batch.misses = 0
        return self.batch(queue.key.bucket, self.release(slots))

    def _all_due(self) -> Iterator[list[Sample]]:
        """Yields every batch that is due, and then brings the buffer back under its caps."""
        for queue in self.by_age():
            while queue.is_due(self._patience):
                yield self._emit(queue)
        while self._is_full:
            if self.rules.drop_last and not self.rules.is_global:
                self._make_room()
                continue
            fullest = max(self.by_age(), key=attrgetter("fullness"))
            if self.rules.is_global and fullest.fullness < 1:
                raise ArgumentError(
                    f"bucket() holds {len(self.buffer.items)} samples of {self.buffer.nbytes} "
                    "bytes, but no bucket fills a global batch, and a global batch cannot be "
                    "short. Raise buffer= or max_bytes=."
                )
            yield self._emit(fullest)

    def _make_room(self) -> None:
        """Drops the samples that matter least: copies first, then from the emptiest bucket."""
        queues = self.by_age()
        # The guard needs the current pass. The dropped sample may be many passes old, so it gets
        # the newest sample instead.
        self._no_batch.miss(self.buffer.items[max(queue.newest for queue in queues)])
        queue = max(queues, key=attrgetter("copies"))
        if queue.copies:
            distinct = queue.take_distinct(len(queue.identities))
            dropped = queue.take_oldest()
            queue.waiting = distinct
            queue.identities = set(distinct.values())
        else:
            dropped = min(queues, key=attrgetter("fullness")).take_oldest(1)
        self.release(dropped, "leftover")
        if not self._has_warned:
            self._has_warned = True
            warn(
                "bucket() is full, but no bucket holds a whole batch, so drop_last=True drops "
                "waiting samples. stats() counts them as leftover. Raise buffer= and max_bytes=, "
                "or use a smaller table or batch size."
            )

    def _leftovers(self) -> Iterator[list[Sample]]:
        """Empties the queues at the end of a finite stream."""
        rules = self.rules
        pads = rules.is_global and not rules.drop_last
        take = Queue.take_oldest if rules.is_global else Queue.take_distinct
        while queues := self.by_age():
            if pads and not rules.merge_leftovers:
                yield self._last_global_batch(queues)
                continue
            size = queues[0].batch_size
            joined = queues[:1]
            if rules.merge_leftovers:
                joined = [queue for queue in queues if queue.key.group == queues[0].key.group]
                joined.sort(key=lambda queue: queue.key.bucket != "portrait")
            bucket = joined[0].key.bucket
            slots = take(joined[0], size)
            for other in joined[1:]:
                if len(slots) < size:
                    bucket = "mixed"
                    slots |= take(other, size - len(slots))
            if len(slots) < size and rules.drop_last:
                self.release(slots, "leftover")
            else:
                released = self.release(slots)
                yield self.batch(bucket, self._padded(released, size) if pads else released)

    def _last_global_batch(self, queues: list[Queue]) -> list[Sample]:
        """Completes the fullest queue's batch from the others, since it cannot be short.

        The emptiest lend first, because on their own they would need the most repeats.
        """
        host = max(queues, key=attrgetter("fullness"))
        lending = Lending(self.rules, [queue.key for queue in queues])
        lenders = [queues[at] for at in lending.lenders(host.key) if queues[at] is not host]

        def may_move(slot: int) -> bool:
            placement = self.placed[slot]
            fits = lending.fits(placement.size, placement.own_key, host.key)
            return fits and self.can_crop(self.buffer.items[slot])

        slots = host.take_oldest(host.batch_size)
        for lender in sorted(lenders, key=attrgetter("fullness")):
            slots |= lender.take_distinct(host.batch_size - len(slots), accepts=may_move)
        released = self.release(slots)
        self.count_moved(host, released)
        return self.batch(host.key.bucket, self._padded(released, host.batch_size))

    def _padded(self, released: Released, size: int) -> Released:
        """Fills the batch with marked repeats. Each has its own number, and so its own seeds."""
        samples, placements = released
        fresh = len(samples)
        for at in range(size - fresh):
            samples.append(samples[at % fresh] | {REPEAT: at + 1})
            placements.append(placements[at % fresh])
            self.context.counts["repeated"] += 1
        return released

    def queue_for_new(self, key: BucketKey, size: Shape | None, can_crop: bool) -> Queue:
        self.queues[key] = Queue(key, self.rules.batch_size_of(key))
        return self.queues[key]

    def forget_empty_queues(self) -> None:
        self.queues = {queue.key: queue for queue in self.by_age()}
