"""`sync=`: the scheduled bucket always goes out, with samples of near shapes if it is short."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from typing import Any

from pipeline.core.context import Context
from pipeline.core.errors import DataError
from pipeline.core.sample import Sample, field_names, label
from pipeline.formats.image_header import image_fields
from pipeline.formats.kinds import has_video
from pipeline.formats.sizes import size_of_decoded
from pipeline.stages.bucketing.holding import Options, Released
from pipeline.stages.bucketing.lending import by_nearness, fair_parts, offers, without_tiny
from pipeline.stages.bucketing.queue import Queue, Slots
from pipeline.stages.bucketing.rules import Lane, Rules, crop_in
from pipeline.stages.bucketing.scheduled import Scheduled

_SKEWED = 0.15  # the share borrowed, among this many samples, that earns a warning:
_JUDGED = 2000

CANNOT_BORROW = (
    "sync= fills a short bucket by cropping samples of near shapes, which {} rules out. For one "
    "shape on all ranks, split late (global_batch_size= and split_batches()), or bucket each "
    "source and then mix."
)


class Borrowing(Scheduled):
    def __init__(self, rules: Rules, options: Options, context: Context) -> None:
        super().__init__(rules, options, context, _scheduled_counts(rules))
        shapes: list[Any] = [queue.lane.bucket for queue in self.lanes]
        self._shapes = shapes
        self._nearest_first = cache(lambda number: by_nearness(shapes[number], shapes))
        self._parts = fair_parts(self.shares)
        self._judged = self._borrowed = 0
        self._may_warn = not context.flow.scheduled_by  # else bucket() has named the cause

    def queue_for(self, lane: Lane) -> Queue:
        # The samples of a bucket that has no turn wait in the nearest that has.
        shape: Any = lane.bucket
        return self.queues.get(lane) or self.lanes[by_nearness(shape, self._shapes)[0]]

    def __iter__(self) -> Iterator[list[Sample]]:
        self.sort_restored()
        arrivals = self.sort(self.upstream)
        buffer, most, max_bytes = self.buffer, self.options.buffer, self.options.max_bytes
        while True:
            number = self.schedule.draw()
            queue = self.lanes[number]
            while len(queue.identities) < queue.batch_size:
                is_full = len(buffer.items) >= most or buffer.nbytes >= max_bytes
                if is_full and len(buffer.items) >= queue.batch_size:
                    break
                if next(arrivals, None) is None:
                    self._may_warn = False  # the last samples of a stream fit no schedule
                    break
            slots = queue.take_distinct(queue.batch_size)
            self._check_croppable(islice(slots, 1))
            if len(slots) < queue.batch_size:
                slots |= self._borrowed_for(number, slots)
            if not slots or (len(slots) < queue.batch_size and self.options.drop_last):
                self.release(slots, "leftover")
                return
            self._count_borrowed(queue, released := self.release(slots))
            yield self.batch(queue.lane.bucket, released)

    def _borrowed_for(self, number: int, own: Slots) -> Slots:
        size, nearest_first = self.lanes[number].batch_size - len(own), self._nearest_first(number)
        borrowed: Slots = {}
        held = [len(other.waiting) for other in self.lanes]
        for at, spare in offers(nearest_first, held, self._parts):
            if not (short := size - len(borrowed)):
                break
            identities = {*own.values(), *borrowed.values()}
            borrowed |= self.lanes[at].take_distinct(min(short, spare), identities)
        else:
            for at in nearest_first:  # the whole buffer has too few distinct samples
                borrowed |= self.lanes[at].take_oldest(size - len(borrowed))
        self._check_croppable(borrowed)
        return borrowed

    def _check_croppable(self, slots: Iterable[int]) -> None:
        if self.context.flow.has_payload and len(self.rules.buckets.sizes) > 1:
            for sample in map(self.buffer.items.__getitem__, slots):
                if not (image_fields(sample) or size_of_decoded(sample) or has_video(sample)):
                    why = f"{label(sample)}, with no image among {field_names(sample)},"
                    raise DataError(CANNOT_BORROW.format(why))

    def _count_borrowed(self, queue: Queue, released: Released) -> None:
        """It also corrects the crop of the samples that waited in another queue."""
        placements, borrowed = released.placements, 0
        for at, placement in enumerate(placements):
            if placement.queue is not queue:
                placements[at] = placement._replace(crop=crop_in(queue.lane.bucket, placement.size))
            borrowed += placement.own_lane != queue.lane
        self.context.counts["borrowed"] += borrowed
        self._borrowed += borrowed
        self._judged += len(released.samples)
        if self._judged < _JUDGED:
            return
        share, self._judged, self._borrowed = self._borrowed / self._judged, 0, 0
        if share > _SKEWED and self._may_warn:
            self._may_warn = False
            warnings.warn(
                f"sync= had to borrow {share:.0%} of recent samples, and crops them more: this "
                "reader's data is too skewed from the survey. Raise buffer= and max_bytes=, mix "
                "the shards better (`wds-pipeline pack` does), or split late.",
                stacklevel=1,
            )


def _scheduled_counts(rules: Rules) -> Mapping[Lane, float]:
    if not (rules.survey and rules.survey._is_whole):
        return rules.surveyed
    counts: dict[Any, int] = {lane.bucket: n for lane, n in rules.surveyed.items()}
    needed = {bucket: rules.batch_size_of(Lane(None, bucket)) for bucket in counts}
    return {Lane(None, bucket): n for bucket, n in without_tiny(counts, needed).items()}
