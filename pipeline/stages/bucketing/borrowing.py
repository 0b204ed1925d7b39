"""`bucket(sync=)`: always yields the scheduled bucket. A short one borrows, or else repeats."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from pipeline.core.context import Context
from pipeline.core.sample import REPEAT, Sample, Size
from pipeline.formats.video.clip import Clip
from pipeline.stages.bucketing.holding import Options, Placement, Released
from pipeline.stages.bucketing.lending import Lending, fair_parts, surpluses, without_tiny
from pipeline.stages.bucketing.queue import Queue, Slots
from pipeline.stages.bucketing.reservoir import Used
from pipeline.stages.bucketing.rules import Lane, Rules, crop_in
from pipeline.stages.bucketing.scheduled import Scheduled
from pipeline.stages.schedule import Shares

# Warn if more than this share of a window of samples is borrowed or repeated.
_WARNING_SHARE, _WINDOW = 0.15, 2000


class Borrowing(Scheduled):
    moves_samples = True

    def __init__(self, rules: Rules, options: Options, context: Context) -> None:
        super().__init__(rules, options, context, _scheduled_counts(rules))
        self._lending = Lending(rules, [queue.lane for queue in self.lanes])
        self._lenders = cache(self._lending.lenders)
        # This cache is bounded, because an open-ended table has no limit on its lanes.
        self._hosts = lru_cache(1024)(self._lending.hosts)
        self._yielded = self._borrowed = self._repeated = 0  # in the current window
        # If the survey missed a mix's weight schedule, bucket() has already warned of that cause.
        self._may_warn = bool(self.forecast or not context.flow.scheduled_by)

    def update_shares(self, rates: Sequence[float]) -> Shares:
        turns = super().update_shares(rates)
        self._parts = fair_parts(self.shares)
        return turns

    @property
    def _borrows_freely(self) -> bool:
        """Whether any sample may move to any bucket, so that repeats are never needed."""
        return self.rules.borrows_freely and "has_latents" not in self.context.state

    def queue_for(self, lane: Lane, size: Size | Clip | None, can_crop: bool) -> Queue | str:
        if not can_crop and len(self.rules.buckets.sizes) != 1:
            self.context.state["has_latents"] = True
        if lane in self.queues:
            return self.queues[lane]
        # This lane is not scheduled, so its samples wait in the nearest lane that may take them.
        hosts = (self.lanes[at] for at in self._hosts(lane) if can_crop)
        fits, is_free = self._lending.fits, self.rules.borrows_freely
        return next((h for h in hosts if is_free or fits(size, lane, h.lane)), "not in the survey")

    def __iter__(self) -> Iterator[list[Sample]]:
        self.sort_restored()
        arrivals = self.sort(self.upstream)
        while True:
            queue = self.lanes[self.schedule.draw()]
            has_ended = not self._read_for(queue, arrivals)
            slots = queue.take_distinct(queue.batch_size)
            if len(slots) < queue.batch_size:
                self._borrow(queue, slots, self._surpluses())
            if has_ended or self._borrows_freely:
                released = self._without_repeats(queue, slots)
            else:
                released = self._with_repeats(queue, slots, arrivals)
            if released is None and (left := self.by_age()):
                queue = left[0]
                released = self._without_repeats(queue, queue.take_distinct(queue.batch_size))
            if released is None:
                return
            if released.samples:
                self._count_misplaced(queue, released)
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
            if next(arrivals, None) is None:
                self._may_warn = False  # a stream's last samples never match the schedule
                return False
        return True

    def _surpluses(self) -> list[int]:
        return surpluses([len(queue.waiting) for queue in self.lanes], self._parts)

    def _may_join(self, placement: Placement, queue: Queue) -> bool:
        if placement.queue is queue:
            return True
        return self._borrows_freely or (
            placement.can_crop
            and self._lending.fits(placement.size, placement.own_lane, queue.lane)
        )

    def _borrow(
        self, queue: Queue, slots: Slots, spare: Sequence[int] | None = None, leave: int = 0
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
            for at in self._lenders(queue.lane):
                if self._borrows_freely or self.lanes[at] is queue:
                    slots |= self.lanes[at].take_oldest(queue.batch_size - len(slots))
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
        if len(slots) < size:
            used = self._repeatable(queue, slots, [queue])
            # To avoid having one sample twice in a batch, also borrow from lanes that have no
            # surplus, and then repeat samples from other lanes.
            self._borrow(queue, slots, leave=len(used))
            if len(slots) + len(used) < size:
                lenders = map(self.lanes.__getitem__, self._lenders(queue.lane))
                used = self._repeatable(queue, slots, lenders)
                slots |= queue.take_oldest(max(0, size - len(slots) - len(used)))
        if not slots and not used and not (slots := self._read_first_usable(queue, arrivals)):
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
        """Returns the samples in the lenders' reservoirs that may join the batch in `slots`."""
        taken, found = set(slots.values()), list[Used]()
        for used in (u for lender in lenders for u in self.reservoir.used[lender.lane].values()):
            if used.identity not in taken and self._may_join(used.placement, queue):
                taken.add(used.identity)
                found.append(used)
        return found

    def _read_first_usable(self, queue: Queue, arrivals: Iterator[Queue]) -> Slots:
        """Reads until a sample arrives that may join this lane, and takes that sample.

        The buffer is full, so one sample is skipped for each unusable sample that is read.
        """
        lenders = {self.lanes[at] for at in self._lenders(queue.lane)}
        for target in self.search(queue, arrivals):
            slot = target.newest
            if target in lenders and self._may_join(self.placed[slot], queue):
                return target.take({slot: target.waiting[slot]})
            self._skip(1)
        return {}

    def _skip(self, samples: int) -> None:
        """Drops samples from the most over-full lanes, to make room for the short lanes."""
        for _ in range(min(samples, len(self.buffer.items))):
            spare = zip(self._surpluses(), self.lanes, strict=True)
            _, fullest = max((pair for pair in spare if pair[1].waiting), key=lambda pair: pair[0])
            self.release(fullest.take_oldest(1), "balance")

    def _count_misplaced(self, queue: Queue, released: Released) -> None:
        """Counts borrowed and repeated samples, and warns once if there are too many.

        It also updates `released.placements` with the crop of each sample from another queue.
        """
        placements, borrowed = released.placements, 0
        for at, placement in enumerate(placements):
            if placement.queue is not queue:
                placements[at] = placement._replace(crop=crop_in(queue.lane.bucket, placement.size))
            borrowed += placement.own_lane != queue.lane
        self.context.counts["borrowed"] += borrowed
        self._borrowed += borrowed
        self._repeated += sum(REPEAT in sample for sample in released.samples)
        self._yielded += len(released.samples)
        if self._yielded < _WINDOW:
            return
        shares = self._borrowed / self._yielded, self._repeated / self._yielded
        self._yielded = self._borrowed = self._repeated = 0
        if sum(shares) > _WARNING_SHARE and self._may_warn:
            self._may_warn = False
            warnings.warn(
                "sync= had to borrow {:.0%} of recent samples, which crops them more, and to "
                "repeat {:.0%}, because this reader's shapes differ too much from the survey. "
                "Raise buffer= and max_bytes=, shuffle the samples across shards with "
                "`wds-pipeline pack`, or split late.".format(*shares),
                stacklevel=1,
            )


def _scheduled_counts(rules: Rules) -> Mapping[Lane, float]:
    """Returns the lanes to schedule, and the number of surveyed samples in each."""
    survey = rules.survey
    if not (survey and survey._is_whole and survey._can_crop and rules.borrows_freely):
        return rules.surveyed
    counts: dict[Any, float] = {lane.bucket: n for lane, n in rules.surveyed.items()}
    needed = {bucket: rules.batch_size_of(Lane(None, bucket)) for bucket in counts}
    return {Lane(None, bucket): n for bucket, n in without_tiny(counts, needed).items()}
