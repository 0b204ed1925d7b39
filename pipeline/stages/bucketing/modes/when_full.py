"""The default mode of `bucket`: it yields a batch as soon as a bucket is full."""

import math
import warnings
from collections.abc import Hashable, Iterator
from operator import attrgetter

from pipeline.base.errors import ArgumentError
from pipeline.base.sample import REPEAT, Sample
from pipeline.runtime.context import Context
from pipeline.runtime.guards import StarvationGuard
from pipeline.stages.bucketing.modes.lending import Lending
from pipeline.stages.bucketing.modes.queue import Queue, Slots
from pipeline.stages.bucketing.modes.queues import Options, QueueRunner, Released
from pipeline.stages.bucketing.rules import Rules


class WhenFull(QueueRunner):
    """Needs no state beyond the held samples, since they determine which batch is next."""

    def __init__(self, rules: Rules, options: Options, context: Context) -> None:
        super().__init__(rules, options, context)
        self._waits_until_full = options.drop_last and not options.is_global
        # If a sample arrives again while its copy from an earlier pass still waits, the queue is
        # yielded as a short batch. With drop_last, the queue keeps waiting. A global batch cannot
        # be short, so its queue waits until it holds two batches' worth. The batch then includes
        # copies, which is better than never training on that bucket.
        self._patience = 2 if options.is_global else math.inf if options.drop_last else 0
        self._has_warned = False
        self._no_batch = StarvationGuard(
            "with drop_last=True, no bucket on this reader fills a batch. Lower the batch size, "
            "or raise buffer= and max_bytes="
        )

    def __iter__(self) -> Iterator[list[Sample]]:
        self.sort_restored()
        yield from self._all_due()
        for queue in self.sort(self.upstream, self._patience):
            while queue.is_due(self._patience):
                yield self._emit(queue)
            if self.is_full:
                yield from self._all_due()
        yield from self._leftovers()

    def _emit(self, queue: Queue) -> list[Sample]:
        slots = queue.take_distinct(queue.batch_size)
        if self.options.is_global and len(slots) < queue.batch_size:
            slots |= queue.take_oldest(queue.batch_size - len(slots))
        self._no_batch.misses = 0
        return self.batch(queue.lane.bucket, self.release(slots))

    def _all_due(self) -> Iterator[list[Sample]]:
        """Yields every batch that is due, and then brings the buffer back under its caps."""
        for queue in self.by_age():
            while queue.is_due(self._patience):
                yield self._emit(queue)
        while self.is_full:
            if self._waits_until_full:
                self._make_room()
                continue
            fullest = max(self.by_age(), key=attrgetter("fullness"))
            if self.options.is_global and fullest.fullness < 1:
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
            queue.waiting, queue.identities = distinct, set(distinct.values())
        else:
            dropped = min(queues, key=attrgetter("fullness")).take_oldest(1)
        self.release(dropped, "leftover")
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "bucket() is full, but no bucket holds a whole batch, so drop_last=True drops "
                "waiting samples. stats() counts them as leftover. Raise buffer= and max_bytes=, "
                "or use a smaller table or batch size.",
                stacklevel=1,
            )

    def _leftovers(self) -> Iterator[list[Sample]]:
        """Empties the queues at the end of a finite stream."""
        options = self.options
        pads = options.is_global and not options.drop_last
        while queues := self.by_age():
            if pads and not options.merge_leftovers:
                yield self._last_global_batch(queues)
                continue
            size, group = queues[0].batch_size, queues[0].lane.group
            joined = self._of_group(queues, group) if options.merge_leftovers else queues[:1]
            take = Queue.take_oldest if options.is_global else Queue.take_distinct
            bucket, slots = joined[0].lane.bucket, take(joined[0], size)
            for other in joined[1:]:
                if more := take(other, size - len(slots)):
                    bucket, slots = "mixed", slots | more
            is_dropped = len(slots) < size and options.drop_last
            released = self.release(slots, "leftover" if is_dropped else None)
            if not is_dropped:
                yield self.batch(bucket, self._padded(released, size) if pads else released)

    def _last_global_batch(self, queues: list[Queue]) -> list[Sample]:
        """Completes the fullest queue's batch from the others, since it cannot be short.

        The emptiest lend first, because on their own they would need the most repeats.
        """
        host = max(queues, key=attrgetter("fullness"))
        lending = Lending(self.rules, [queue.lane for queue in queues])
        lenders = [queues[at] for at in lending.lenders(host.lane) if queues[at] is not host]

        def may_move(slot: int) -> bool:
            placement = self.placed[slot]
            fits = lending.fits(placement.size, placement.own_lane, host.lane)
            return fits and self.can_crop(self.buffer.items[slot])

        slots: Slots = host.take_oldest(host.batch_size)
        for lender in sorted(lenders, key=attrgetter("fullness")):
            slots |= lender.take_distinct(host.batch_size - len(slots), accepts=may_move)
        released = self.release(slots)
        self.count_moved(host, released)
        return self.batch(host.lane.bucket, self._padded(released, host.batch_size))

    def _padded(self, released: Released, size: int) -> Released:
        """Fills the batch with marked repeats. Each has its own number, and so its own seeds."""
        samples, placements = released
        fresh = len(samples)
        for at in range(size - fresh):
            samples.append(samples[at % fresh] | {REPEAT: at + 1})
            placements.append(placements[at % fresh])
            self.context.counts["repeated"] += 1
        return released

    @staticmethod
    def _of_group(queues: list[Queue], group: Hashable) -> list[Queue]:
        """Returns the queues of one group, with "portrait" first."""
        in_group = [queue for queue in queues if queue.lane.group == group]
        return sorted(in_group, key=lambda queue: queue.lane.bucket != "portrait")

    def forget_empty_queues(self) -> None:
        self.queues = {queue.lane: queue for queue in self.by_age()}
