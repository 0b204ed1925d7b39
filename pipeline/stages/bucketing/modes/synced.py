"""`bucket(sync=)`: always yields the scheduled bucket. A short one borrows, or else repeats."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from pipeline.base.errors import DataError
from pipeline.base.sample import REPEAT, Sample
from pipeline.base.threads import lazy
from pipeline.media.shape import Shape
from pipeline.runtime.context import Context
from pipeline.stages.bucketing.lending import Lending
from pipeline.stages.bucketing.modes.queues import NOT_SURVEYED, Placement, Queue, Released, Slots
from pipeline.stages.bucketing.modes.scheduled import SHORT_SEARCH, Scheduled, Used
from pipeline.stages.bucketing.rules import BucketKey, Rules
from pipeline.stages.round_robin import Shares

# A run raises once it has dropped this many samples more than this share of what it read.
FORGIVEN = 1000
MOST_DROPPED = 0.1


class _Surplus:
    """How many samples each queue holds beyond its fair part of the buffer.

    Queues with a surplus lend first. Borrowing from any neighbour would leave that neighbour short
    in turn, and the error would spread through the table.
    """

    def __init__(self, queues: Sequence[Queue]) -> None:
        self._queues = queues
        self._numbers = {queue: number for number, queue in enumerate(queues)}
        self._held = np.zeros(len(queues), np.int64)
        self.changed = set(queues)  # only these are counted again, since there may be thousands

    def set_shares(self, shares: Sequence[float]) -> None:
        """The fair parts follow the square roots of the shares, as a queue's fluctuations do."""
        roots = [math.sqrt(share) for share in shares]
        self._parts = np.array(roots) / math.fsum(roots)

    def by_number(self) -> NDArray[np.int64]:
        for queue in self.changed:
            self._held[self._numbers[queue]] = len(queue.waiting)
        self.changed.clear()
        surplus: NDArray[np.int64] = self._held - (self._parts * self._held.sum()).astype(np.int64)
        return surplus

    def fullest(self) -> Queue:
        """Returns the queue with the largest surplus, of those that hold any sample."""
        surplus = self.by_number()
        surplus[self._held == 0] = np.iinfo(np.int64).min
        return self._queues[int(surplus.argmax())]


class Synced(Scheduled):
    moves_samples = True

    def __init__(self, rules: Rules, context: Context) -> None:
        super().__init__(rules, context, _counts_to_schedule(rules))
        self._lending = Lending(rules, list(self.queues))
        self._lenders = cache(self._lending.lenders)
        # This cache is bounded, because an open-ended table has no limit on its buckets.
        self._hosts = lru_cache(1024)(self._lending.hosts)
        self._kept = self._dropped = 0  # samples, since the drops were last within their limit

    @lazy
    def _surplus(self) -> _Surplus:
        return _Surplus(self.numbered)

    def update_shares(self, rates: Sequence[float]) -> Shares:
        turns = super().update_shares(rates)
        self._surplus.set_shares(self.shares)
        return turns

    def queue_for_new(self, key: BucketKey, size: Shape | None, can_crop: bool) -> Queue | None:
        """The samples of a bucket that is not scheduled wait in the nearest that may take them."""
        if can_crop:
            for at in self._hosts(key):
                if self._lending.fits(size, key, self.numbered[at].key):
                    return self.numbered[at]
        return None

    def __iter__(self) -> Iterator[list[Sample]]:
        self.sort_restored()
        arrivals = self.sort(self.upstream)
        while True:
            queue = self.numbered[self.schedule.draw()]
            has_ended = not self._read_for(queue, arrivals)
            slots = queue.take_distinct(queue.batch_size)
            if len(slots) < queue.batch_size:
                self._surplus.changed.add(queue)
                self._borrow(queue, slots, self._surplus.by_number())
            if has_ended:
                released = self._without_repeats(queue, slots)
            else:
                released = self._with_repeats(queue, slots, arrivals)
            if released is None and self.placed:
                queue = self.by_age()[0]
                released = self._without_repeats(queue, queue.take_distinct(queue.batch_size))
            if released is None:
                return
            if released.samples:
                self._kept += sum(REPEAT not in sample for sample in released.samples)
                self.count_moved(queue, released)
                self.follow_weights(queue.batch_size)
                yield self.batch(queue.key.bucket, released)

    def _read_for(self, queue: Queue, arrivals: Iterator[Queue]) -> bool:
        """Reads until the queue has a batch or the buffer is full. False if the stream ends."""
        buffer = self.buffer
        most = self.rules.buffer
        max_bytes = self.rules.max_bytes - self.pool.total_bytes
        while len(queue.identities) < queue.batch_size:
            is_full = len(buffer.items) >= most or buffer.nbytes >= max_bytes
            if is_full and len(buffer.items) >= queue.batch_size:
                break
            target = next(arrivals, None)
            if target is None:
                return False
            self._surplus.changed.add(target)
        return True

    def release(self, slots: Slots, dropped_as: str | None = None) -> Released:
        released = super().release(slots, dropped_as)
        self._surplus.changed.update(placement.queue for placement in released.placements)
        return released

    def _may_join(self, placement: Placement, queue: Queue) -> bool:
        if placement.queue is queue:
            return True
        fits = self._lending.fits
        return placement.can_crop and fits(placement.size, placement.own_key, queue.key)

    def _borrow(
        self, queue: Queue, slots: Slots, spare: NDArray[np.int64] | None = None, leave: int = 0
    ) -> None:
        """Adds distinct samples from the nearest queues to `slots`, until `leave` places are left.

        With `spare`, queue number `n` lends at most `spare[n]` samples.
        """
        for at in self._lenders(queue.key):
            short = queue.batch_size - leave - len(slots)
            if short <= 0:
                return
            lender = self.numbered[at]
            if not lender.waiting:
                continue
            count = short if spare is None else min(short, spare[at])
            if count > 0:
                slots |= lender.take_distinct(
                    count,
                    set(slots.values()),
                    lambda slot: self._may_join(self.placed[slot], queue),
                )

    def _without_repeats(self, queue: Queue, slots: Slots) -> Released | None:
        """Completes a batch by borrowing only. The batch can be short only at the end of a stream.

        Returns None if no held sample may join this queue.
        """
        self._borrow(queue, slots)
        if len(slots) < queue.batch_size:  # the whole buffer has too few distinct samples
            slots |= queue.take_oldest(queue.batch_size - len(slots))
        if slots and len(slots) < queue.batch_size and self.rules.drop_last:
            self.release(slots, "leftover")
            return Released([], [])
        return self.release(slots) if slots else None

    def _with_repeats(
        self, queue: Queue, slots: Slots, arrivals: Iterator[Queue]
    ) -> Released | None:
        """Completes a batch with repeats, and skips one held sample for each repeat.

        Returns None if the stream ends before this queue gets any sample.
        """
        size = queue.batch_size
        used: list[Used] = []
        # If any move is allowed, nothing need be repeated. With a limit, borrowing this freely
        # would let the samples that cannot move pile up, until they filled the buffer.
        if self.rules.is_plain and self.rules.max_crop == 1:
            self._borrow(queue, slots)
        if len(slots) < size:
            used = self._repeatable(queue, slots, [queue])
            # To avoid having one sample twice in a batch, also borrow from queues that have no
            # surplus, and then repeat samples from other queues.
            self._borrow(queue, slots, leave=len(used))
            if len(slots) + len(used) < size:
                lenders = [self.numbered[at] for at in self._lenders(queue.key)]
                used = self._repeatable(queue, slots, lenders)
                slots |= queue.take_oldest(max(0, size - len(slots) - len(used)))
        if not slots and not used:
            slots, used = self._first_for(queue, arrivals)
            if not slots and not used:
                return None
        released = self.with_repeats(size, self.use(slots), used)
        self._skip(size - len(slots))
        # The pool keeps one batch for each queue. It does not count towards `buffer`, and may
        # use up to half of `max_bytes`.
        for own in {placement.queue for placement in released.placements}:
            while len(self.pool.used[own]) > own.batch_size:
                self.pool.discard_oldest(own)
        while self.pool.total_bytes > self.rules.max_bytes // 2:
            self.pool.discard_oldest()
        return released

    def _repeatable(self, queue: Queue, slots: Slots, lenders: Iterable[Queue]) -> list[Used]:
        """Returns the lenders' samples from the pool, until they would complete the batch."""
        taken = set(slots.values())
        found = []
        for lender in lenders:
            for used in self.pool.used[lender].values():
                if used.identity not in taken and self._may_join(used.placement, queue):
                    taken.add(used.identity)
                    found.append(used)
                    if len(slots) + len(found) >= queue.batch_size:
                        return found
        return found

    def _first_for(self, queue: Queue, arrivals: Iterator[Queue]) -> tuple[Slots, list[Used]]:
        """Finds a fresh sample, or else some to repeat, for a queue that has nothing at all."""
        search = self.search(queue, arrivals)
        slots = self._read_first_usable(queue, islice(search, SHORT_SEARCH))
        if slots:
            return slots, []
        spares = self.spares_for(queue)
        if spares:
            return {}, spares
        return self._read_first_usable(queue, search), []

    def _read_first_usable(self, queue: Queue, arrivals: Iterator[Queue]) -> Slots:
        """Reads until a sample arrives that may join this queue, and takes that sample.

        The buffer is full, so one sample is skipped for each unusable sample that is read.
        """
        lenders = {self.numbered[at] for at in self._lenders(queue.key)}
        for target in arrivals:
            if target in lenders and self._may_join(self.placed[target.newest], queue):
                return target.take_newest()
            self._surplus.changed.add(target)
            self._skip(1)
        return {}

    def _skip(self, samples: int) -> None:
        """Drops samples from the most over-full queues, to make room for the short queues."""
        for _ in range(min(samples, len(self.buffer.items))):
            self.release(self._surplus.fullest().take_oldest(1), "balance")

    def drop(self, reason: str, samples: list[Sample]) -> None:
        """Raises if this reader keeps dropping too many samples. A bad stretch is forgiven."""
        super().drop(reason, samples)
        if reason not in ("balance", NOT_SURVEYED):
            return
        self._dropped += len(samples)
        dropped = self._dropped
        read = dropped + self._kept
        excess = dropped - MOST_DROPPED * read
        if excess <= 0:
            self._kept = self._dropped = 0
        elif excess > FORGIVEN:
            raise DataError(
                f"{self.context.name} has dropped {dropped:,} of the last {read:,} samples to keep "
                "the ranks in step, because this reader's shapes differ too much from the survey. "
                "If you passed a survey, use sync=True instead. Otherwise pass "
                "split(slice_samples=8), raise buffer= and max_bytes=, or use fewer buckets. To "
                "allow such drops, pass temperature=1."
            )


def _counts_to_schedule(rules: Rules) -> Mapping[BucketKey, float]:
    """Returns the number of surveyed samples for each key, after merging the tiny buckets.

    If a bucket has less than one batch in the whole dataset, its samples arrive again, pass after
    pass, faster than its batches can take them. They are trained on more often in another bucket.
    """
    survey = rules.survey
    counts = rules.surveyed
    if not (survey and survey.is_whole and survey.can_crop and rules.is_plain):
        return counts
    large = [key for key in counts if counts[key] >= rules.batch_size_of(key)]
    large = large or [max(counts, key=counts.__getitem__)]
    sizes_in = defaultdict(list)
    for group, size in survey.counts:
        own, _ = rules.by_shape(group, size)[0]
        sizes_in[own].append(size)
    lending = Lending(rules, large)
    merged = dict.fromkeys(counts, 0.0)
    for key, count in counts.items():
        host = key if key in large else large[lending.hosts(key)[0]]
        all_fit = all(lending.fits(size, key, host) for size in sizes_in[key])
        merged[host if all_fit else key] += count
    return {key: count for key, count in merged.items() if count}
