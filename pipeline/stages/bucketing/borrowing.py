"""`sync=`: the scheduled bucket always goes out, with samples of near shapes if it is short."""

import warnings
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import Any

from pipeline.core.errors import DataError
from pipeline.core.sample import Sample, field_names, label
from pipeline.core.stage import Context, Stream
from pipeline.formats.image_header import image_fields
from pipeline.formats.kinds import has_video
from pipeline.formats.sizes import size_of_decoded
from pipeline.stages.bucketing.holding import SIZES_REMEMBERED, Options
from pipeline.stages.bucketing.lending import by_nearness, fair_parts, offers, without_tiny
from pipeline.stages.bucketing.queue import Entry, Queue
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
    def __init__(self, rules: Rules, options: Options, upstream: Stream, context: Context) -> None:
        super().__init__(rules, options, upstream, context)
        shapes: list[Any] = [queue.lane.bucket for queue in self.lanes]
        self._shapes = shapes
        self._nearest_first = cache(lambda number: by_nearness(shapes[number], shapes))
        self._own_lane = lru_cache(SIZES_REMEMBERED)(rules.lane_of)
        self._parts = fair_parts(self.shares)
        self._judged = self._borrowed = 0
        self._may_warn = upstream.changing_mix() is None  # else bucket() has named the cause

    def scheduled_counts(self) -> Mapping[Lane, float]:
        rules = self.rules
        if not (rules.survey and rules.survey._is_whole):
            return rules.surveyed
        counts: dict[Any, int] = {lane.bucket: n for lane, n in rules.surveyed.items()}
        needed = {bucket: rules.batch_size_of(Lane(None, bucket)) for bucket in counts}
        return {Lane(None, bucket): n for bucket, n in without_tiny(counts, needed).items()}

    def queue_for(self, lane: Lane) -> Queue:
        # The samples of a bucket that has no turn wait in the nearest that has.
        shape: Any = lane.bucket
        return self.queues.get(lane) or self.lanes[by_nearness(shape, self._shapes)[0]]

    def __iter__(self) -> Iterator[list[Sample]]:
        self.take_back_held()
        arrivals = self.sort(self.upstream)
        buffer, max_bytes = self.options.buffer, self.options.max_bytes
        while True:
            number = self.schedule.draw()
            queue = self.lanes[number]
            while len(queue.identities) < queue.batch_size:
                is_full = self.held >= buffer or self.held_bytes >= max_bytes
                if is_full and self.held >= queue.batch_size:
                    break
                if next(arrivals, None) is None:
                    self._may_warn = False  # the last samples of a stream fit no schedule
                    break
            entries = queue.take_distinct(queue.batch_size)
            self._check_croppable(entries[:1])
            if len(entries) < queue.batch_size:
                self._borrow(number, entries)
            self.release(entries)
            if not entries:
                return
            if len(entries) < queue.batch_size and self.options.drop_last:
                self.drop("leftover", len(entries))
                return
            self._count_borrowed(queue, entries)
            yield self.batch(queue.lane.bucket, entries)

    def _borrow(self, number: int, entries: list[Entry]) -> None:
        queue, nearest_first = self.lanes[number], self._nearest_first(number)

        def add(taken: list[Entry]) -> None:
            self._check_croppable(taken)
            entries.extend((*e[:4], crop_in(queue.lane.bucket, e[3]), e[5]) for e in taken)

        held = [len(other.entries) for other in self.lanes]
        for at, spare in offers(nearest_first, held, self._parts):
            if not (short := queue.batch_size - len(entries)):
                return
            lender, identities = self.lanes[at], {entry[1] for entry in entries}
            add(lender.take_distinct(min(short, spare), identities))
        for at in nearest_first:  # the whole buffer has too few distinct samples
            add(self.lanes[at].take_oldest(queue.batch_size - len(entries)))

    def _check_croppable(self, entries: list[Entry]) -> None:
        if self.has_payload and len(self.rules.buckets.sizes) > 1:
            for _, _, sample, *_ in entries:
                if not (image_fields(sample) or size_of_decoded(sample) or has_video(sample)):
                    why = f"{label(sample)}, with no image among {field_names(sample)},"
                    raise DataError(CANNOT_BORROW.format(why))

    def _count_borrowed(self, queue: Queue, entries: list[Entry]) -> None:
        borrowed = sum(self._own_lane(None, entry[3]) != queue.lane for entry in entries)
        self.counts["borrowed"] += borrowed
        self._borrowed += borrowed
        self._judged += len(entries)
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
