"""Sorting samples into queues, and turning what is taken from them into batches."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from pipeline.core.errors import BrokenSample
from pipeline.core.guards import FailureRun, StarvationGuard
from pipeline.core.sample import ADDRESS, BUCKET, NO_ADDRESS, Sample, Size, as_sample, payload_bytes
from pipeline.core.stage import Context, Saved, Stream
from pipeline.stages.bucketing.buckets import Bucket
from pipeline.stages.bucketing.measure import Measure, unsized
from pipeline.stages.bucketing.queue import Entry, Queue
from pipeline.stages.bucketing.rules import Lane, Rules, crop_in

Verdict = tuple[Queue, Size | None, float]  # and the crop of that size in that queue

SIZES_REMEMBERED = 50_000


@dataclass(frozen=True)
class Options:
    buffer: int
    max_bytes: int
    drop_last: bool
    merge_leftovers: bool
    is_global: bool
    temperature: float | None


class Holding(Stream):
    """Subclasses decide when a queue goes out. Only addresses are saved: the rest follows."""

    def __init__(self, rules: Rules, options: Options, upstream: Stream, context: Context) -> None:
        super().__init__(upstream, context)
        self.per_rank_batches = not options.is_global
        self.rules, self.options = rules, options
        self.queues: dict[Lane, Queue] = {}
        self.held = self.held_bytes = self.arrivals = 0
        self.restored: dict[str, list[Any]] = {}
        self._journal = self.journal("held")
        self._verdicts: dict[Any, Verdict | str] = {}
        self._failures = FailureRun()
        self._starvation = StarvationGuard("bucket() refuses every sample")

    def sort(self, samples: Iterable[Any], only_notable: bool = False) -> Iterator[Queue]:
        """Put each sample in its queue, and yield that queue.

        `only_notable` leaves out arrivals that fill no batch, repeat no sample and reach no cap.
        The late split's speed depends on this loop.
        """
        verdicts, journal, has_payload = self._verdicts, self._journal, self.has_payload
        buffer, max_bytes = self.options.buffer, self.options.max_bytes
        is_stated = not has_payload and self.rules.measure == Measure()
        weight, follows_refusal = 0, False
        for sample in samples:
            try:
                verdict = verdicts[sample["height"], sample["width"]] if is_stated else None
            except (KeyError, TypeError):
                verdict = None
            if type(verdict) is not tuple and (verdict := self._judge(sample)) is None:
                follows_refusal = True
                continue
            if follows_refusal:
                self._failures.length, self._starvation.misses, follows_refusal = 0, 0, False
            queue, size, crop = verdict
            address, slot = sample.get(ADDRESS, NO_ADDRESS), self.arrivals
            identity = address[0].uid + address[3] if address else _identity(sample, slot)
            if has_payload:
                weight = payload_bytes(sample)
                self.held_bytes += weight
            entries, identities = queue.entries, queue.identities
            entries.append((slot, identity, sample, size, crop, weight))
            identities.add(identity)
            self.arrivals = slot + 1
            self.held += 1
            if journal is not None:
                journal[slot] = address
            if (
                not only_notable
                or not queue.batch_size > len(entries) == len(identities)
                or self.held >= buffer
                or self.held_bytes > max_bytes
            ):
                yield queue
        if not self.arrivals and not self.context.saved:
            self._starvation.at_the_end()

    def _judge(self, sample: Any) -> Verdict | None:
        """Where a sample waits, or None if it has been dropped."""
        measure, sample = self.rules.measure, as_sample(sample, "bucket()")
        try:
            size = None if self.rules.only_bucket else measure.size_of(sample)
            group = measure.group_of(sample)
        except BrokenSample as error:
            self._failures.add(sample, error)
            self.drop("broken")
            return None
        kind = size if measure.by is None else (group, size)
        if kind not in self._verdicts:
            if len(self._verdicts) >= SIZES_REMEMBERED:
                self._verdicts.clear()
                self.forget_empty_queues()
            lane = self.rules.lane_of(group, size)
            if lane == "unsized" and not self.rules.skip_unsized:
                raise unsized(sample)
            queue = lane if isinstance(lane, str) else self.queue_for(lane)
            self._verdicts[kind] = (
                queue if isinstance(queue, str) else (queue, size, crop_in(queue.lane.bucket, size))
            )
        if not isinstance(verdict := self._verdicts[kind], str):
            return verdict
        self._failures.length = 0
        self.drop(verdict)
        if not self._starvation.misses:
            self._starvation.complaint = f"bucket() refuses every sample, first for {verdict!r}"
        self._starvation.miss(sample)
        return None

    def queue_for(self, lane: Lane) -> Queue | str:
        """The queue for a lane's samples, or why they are dropped."""
        return self.queues.get(lane) or self.new_queue(lane)

    def new_queue(self, lane: Lane) -> Queue:
        queue = self.queues[lane] = Queue(lane, self.rules.batch_size_of(lane))
        return queue

    def forget_empty_queues(self) -> None:
        """For subclasses whose lanes have no end."""

    def take_back_held(self) -> None:
        for _ in self.sort(self.take_back("held", self.restored.pop("held", []))):
            pass

    def release(self, entries: Sequence[Entry]) -> None:
        self.held -= len(entries)
        if self.has_payload:
            self.held_bytes -= sum(map(itemgetter(5), entries))
        if self._journal is not None:
            self._journal.update(dict.fromkeys(map(itemgetter(0), entries)))

    def batch(self, bucket: Bucket, entries: Sequence[Entry]) -> list[Sample]:
        samples = [entry[2] for entry in entries]
        for sample in samples:
            sample[BUCKET] = bucket
        self.counts["bucketed"] += len(samples)
        self.counts["crop"] += sum(map(itemgetter(4), entries))
        return samples

    def cursor(self) -> dict[str, Any]:
        return {"held": self.held + len(self.restored.get("held", ()))}

    def restore(self, saved: Saved) -> None:
        self.restored = dict(saved.shelves)


def _identity(sample: Sample, slot: int) -> Hashable:
    key = sample.get("__key__")
    return slot if key is None else (sample.get("__url__"), key)
