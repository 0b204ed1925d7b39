"""`bucket(sync=)`: always yields the scheduled bucket. A short one borrows, or else repeats."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from pipeline.base.errors import DataError
from pipeline.base.sample import REPEAT, Sample
from pipeline.base.threads import lazy
from pipeline.media.shape import Shape
from pipeline.runtime.context import Context
from pipeline.stages.bucketing.modes.lending import Lending, lanes_to_schedule
from pipeline.stages.bucketing.modes.queue import Queue, Slots
from pipeline.stages.bucketing.modes.queues import Options, Placement, Released
from pipeline.stages.bucketing.modes.repeat_pool import Used
from pipeline.stages.bucketing.modes.scheduled import SHORT_SEARCH, Scheduled
from pipeline.stages.bucketing.modes.surplus import Surplus
from pipeline.stages.bucketing.rules import BucketKey, Rules
from pipeline.stages.round_robin import Shares

_NOT_SURVEYED = "not in the survey"
# A run raises once it has dropped this many samples more than this share of what it read.
_MOST_DROPPED, _FORGIVEN = 0.1, 1000


class Synced(Scheduled):
    moves_samples = True

    def __init__(self, rules: Rules, options: Options, context: Context) -> None:
        super().__init__(rules, options, context, lanes_to_schedule(rules))
        self._lending = Lending(rules, [queue.lane for queue in self.lanes])
        self._lenders = cache(self._lending.lenders)
        # This cache is bounded, because an open-ended table has no limit on its lanes.
        self._hosts = lru_cache(1024)(self._lending.hosts)
        self._kept = self._dropped = 0  # samples, since the drops were last within their limit

    @lazy
    def _surplus(self) -> Surplus:
        return Surplus(self.lanes)

    def update_shares(self, rates: Sequence[float]) -> Shares:
        turns = super().update_shares(rates)
        self._surplus.set_shares(self.shares)
        return turns

    def queue_for(self, lane: BucketKey, size: Shape | None, can_crop: bool) -> Queue | str:
        if lane in self.queues:
            return self.queues[lane]
        # This lane is not scheduled, so its samples wait in the nearest lane that may take them.
        if can_crop:
            for at in self._hosts(lane):
                if self._lending.fits(size, lane, self.lanes[at].lane):
                    return self.lanes[at]
        return _NOT_SURVEYED

    def __iter__(self) -> Iterator[list[Sample]]:
        self.sort_restored()
        arrivals = self.sort(self.upstream)
        while True:
            queue = self.lanes[self.schedule.draw()]
            has_ended = not self._read_for(queue, arrivals)
            slots = queue.take_distinct(queue.batch_size)
            if len(slots) < queue.batch_size:
                self._surplus.changed.add(queue)
                self._borrow(queue, slots, self._surplus.by_lane())
            if has_ended:
                released = self._without_repeats(queue, slots)
            else:
                released = self._with_repeats(queue, slots, arrivals)
            if released is None and (left := self.by_age()):
                queue = left[0]
                released = self._without_repeats(queue, queue.take_distinct(queue.batch_size))
            if released is None:
                return
            if released.samples:
                self._kept += sum(REPEAT not in sample for sample in released.samples)
                self.count_moved(queue, released)
                self.follow_weights(queue.batch_size)
                yield self.batch(queue.lane.bucket, released)

    def _read_for(self, queue: Queue, arrivals: Iterator[Queue]) -> bool:
        """Reads until the queue has a batch or the buffer is full. False if the stream ends."""
        buffer, most = self.buffer, self.options.buffer
        max_bytes = self.options.max_bytes - self.reservoir.total_bytes
        while len(queue.identities) < queue.batch_size:
            is_full = len(buffer.items) >= most or buffer.nbytes >= max_bytes
            if is_full and len(buffer.items) >= queue.batch_size:
                break
            if (target := next(arrivals, None)) is None:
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
        return placement.can_crop and fits(placement.size, placement.own_lane, queue.lane)

    def _borrow(
        self, queue: Queue, slots: Slots, spare: NDArray[np.int64] | None = None, leave: int = 0
    ) -> None:
        """Adds distinct samples from the nearest lanes to `slots`, until `leave` places are left.

        With `spare`, lane number `n` lends at most `spare[n]` samples.
        """
        for at in self._lenders(queue.lane):
            short, lender = queue.batch_size - leave - len(slots), self.lanes[at]
            if short <= 0:
                return
            if lender.waiting and (count := short if spare is None else min(short, spare[at])) > 0:
                slots |= lender.take_distinct(
                    count,
                    set(slots.values()),
                    lambda slot: self._may_join(self.placed[slot], queue),
                )

    def _without_repeats(self, queue: Queue, slots: Slots) -> Released | None:
        """Completes a batch by borrowing only. The batch can be short only at the end of a stream.

        Returns None if no held sample may join this lane.
        """
        self._borrow(queue, slots)
        if len(slots) < queue.batch_size:  # the whole buffer has too few distinct samples
            slots |= queue.take_oldest(queue.batch_size - len(slots))
        if slots and len(slots) < queue.batch_size and self.options.drop_last:
            self.release(slots, "leftover")
            return Released([], [])
        return self.release(slots) if slots else None

    def _with_repeats(
        self, queue: Queue, slots: Slots, arrivals: Iterator[Queue]
    ) -> Released | None:
        """Completes a batch with repeats, and skips one held sample for each repeat.

        Returns None if the stream ends before this lane gets any sample.
        """
        size, used = queue.batch_size, list[Used]()
        # If any move is allowed, nothing need be repeated. With a limit, borrowing this freely
        # would let the samples that cannot move pile up, until they filled the buffer.
        if self.rules.is_plain and self.rules.max_crop == 1:
            self._borrow(queue, slots)
        if len(slots) < size:
            used = self._repeatable(queue, slots, [queue])
            # To avoid having one sample twice in a batch, also borrow from lanes that have no
            # surplus, and then repeat samples from other lanes.
            self._borrow(queue, slots, leave=len(used))
            if len(slots) + len(used) < size:
                lenders = map(self.lanes.__getitem__, self._lenders(queue.lane))
                used = self._repeatable(queue, slots, lenders)
                slots |= queue.take_oldest(max(0, size - len(slots) - len(used)))
        if not slots and not used:
            slots, used = self._first_for(queue, arrivals)
            if not slots and not used:
                return None
        released = self.with_repeats(size, self.use(slots), used)
        self._skip(size - len(slots))
        # The reservoir keeps one batch for each lane. It does not count towards `buffer`, and may
        # use up to half of `max_bytes`.
        for own in {placement.queue for placement in released.placements}:
            while len(self.reservoir.used[own.lane]) > own.batch_size:
                self.reservoir.discard_oldest(own.lane)
        while self.reservoir.total_bytes > self.options.max_bytes // 2:
            self.reservoir.discard_oldest()
        return released

    def _repeatable(self, queue: Queue, slots: Slots, lenders: Iterable[Queue]) -> list[Used]:
        """Returns samples from the lenders' reservoirs, until they would complete the batch."""
        taken, found = set(slots.values()), list[Used]()
        for used in (u for lender in lenders for u in self.reservoir.used[lender.lane].values()):
            if used.identity not in taken and self._may_join(used.placement, queue):
                taken.add(used.identity)
                found.append(used)
                if len(slots) + len(found) >= queue.batch_size:
                    break
        return found

    def _first_for(self, queue: Queue, arrivals: Iterator[Queue]) -> tuple[Slots, list[Used]]:
        """Finds a fresh sample, or else some to repeat, for a lane that has nothing at all."""
        search = self.search(queue, arrivals)
        if slots := self._read_first_usable(queue, islice(search, SHORT_SEARCH)):
            return slots, []
        if spares := self.spares_for(queue):
            return {}, spares
        return self._read_first_usable(queue, search), []

    def _read_first_usable(self, queue: Queue, arrivals: Iterator[Queue]) -> Slots:
        """Reads until a sample arrives that may join this lane, and takes that sample.

        The buffer is full, so one sample is skipped for each unusable sample that is read.
        """
        lenders = {self.lanes[at] for at in self._lenders(queue.lane)}
        for target in arrivals:
            slot = target.newest
            if target in lenders and self._may_join(self.placed[slot], queue):
                return target.take({slot: target.waiting[slot]})
            self._surplus.changed.add(target)
            self._skip(1)
        return {}

    def _skip(self, samples: int) -> None:
        """Drops samples from the most over-full lanes, to make room for the short lanes."""
        for _ in range(min(samples, len(self.buffer.items))):
            self.release(self._surplus.fullest().take_oldest(1), "balance")

    def drop(self, reason: str, samples: int) -> None:
        """Raises if this reader keeps dropping too many samples. A bad stretch is forgiven."""
        super().drop(reason, samples)
        if reason not in ("balance", _NOT_SURVEYED):
            return
        self._dropped += samples
        dropped, read = self._dropped, self._dropped + self._kept
        excess = dropped - _MOST_DROPPED * read
        if excess <= 0:
            self._kept = self._dropped = 0
        elif excess > _FORGIVEN:
            raise DataError(
                f"{self.context.name} has dropped {dropped:,} of the last {read:,} samples to keep "
                "the ranks in step, because this reader's shapes differ too much from the survey. "
                "If you passed a survey, use sync=True instead. Otherwise pass "
                "split(slice_samples=8), raise buffer= and max_bytes=, or use fewer buckets. To "
                "allow such drops, pass temperature=1."
            )
