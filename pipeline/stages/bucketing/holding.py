"""Sorting samples into queues, and turning what is taken from them into batches."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.core.errors import BrokenSample
from pipeline.core.guards import Drought, FailureRun
from pipeline.core.sample import ADDRESS, BUCKET, NO_ADDRESS, Sample, Size, as_sample, payload_bytes
from pipeline.core.stage import Context, Saved, Stream
from pipeline.planning.buckets import Bucket
from pipeline.stages.bucketing.measure import unsized
from pipeline.stages.bucketing.queue import Entry, Queue
from pipeline.stages.bucketing.rules import Lane, Rules, crop_in

_SIZES_REMEMBERED = 50_000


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
        self._verdicts: dict[Any, tuple[Queue, float] | str] = {}
        self._failures = FailureRun()
        self._drought = Drought("bucket() refuses every sample. See dropped in stats()")

    def sort(self, samples: Iterable[Any]) -> Iterator[Queue]:
        """Put each sample in its queue and yield that. The late split's speed depends on this."""
        measure, verdicts, journal = self.rules.measure, self._verdicts, self._journal
        has_payload, is_grouped = self.has_payload, measure.by is not None
        needs_size = self.rules.only_bucket is None
        is_stated = needs_size and not has_payload and measure.size is None
        size: Any = None
        for sample in samples:
            if type(sample) is not dict or "__key__" not in sample:
                as_sample(sample, "bucket()")
            try:
                if is_stated:
                    size = sample.get("height"), sample.get("width")
                if needs_size and not (is_stated and size[0] and size in verdicts):
                    size = measure.size_of(sample)
                kind = (measure.group_of(sample), size) if is_grouped else size
            except BrokenSample as error:
                self._failures.add(sample, error)
                self.drop("broken")
                continue
            self._failures.length = 0
            verdict = verdicts.get(kind) or self._judge(kind, size, sample)
            if isinstance(verdict, str):
                self.drop(verdict)
                self._drought.miss(sample)
                continue
            self._drought.misses = 0
            queue, crop = verdict
            address, slot = sample.get(ADDRESS, NO_ADDRESS), self.arrivals
            identity = address[0].uid + address[3] if address else _identity(sample, slot)
            weight = payload_bytes(sample) if has_payload else 0
            queue.entries.append((slot, identity, sample, size, crop, weight))
            queue.identities.add(identity)
            self.arrivals = slot + 1
            self.held += 1
            self.held_bytes += weight
            if journal is not None:
                journal[slot] = address
            yield queue

    def _judge(self, kind: Any, size: Size | None, sample: Sample) -> tuple[Queue, float] | str:
        lane = self.rules.lane_of(None if self.rules.measure.by is None else kind[0], size)
        if lane == "unsized" and not self.rules.skip_unsized:
            raise unsized(sample)
        if len(self._verdicts) >= _SIZES_REMEMBERED:
            self._verdicts.clear()
            self.forget_empty_queues()
        queue = lane if isinstance(lane, str) else self.queue_for(lane, size)
        verdict = queue if isinstance(queue, str) else (queue, crop_in(queue.lane.bucket, size))
        self._verdicts[kind] = verdict
        return verdict

    def queue_for(self, lane: Lane, size: Size | None) -> Queue | str:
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
            self.held_bytes -= sum([entry[5] for entry in entries])
        if self._journal is not None:
            self._journal.update(dict.fromkeys([entry[0] for entry in entries]))

    def batch(self, bucket: Bucket, entries: Sequence[Entry]) -> list[Sample]:
        samples = [entry[2] for entry in entries]
        for sample in samples:
            sample[BUCKET] = bucket
        self.counts["bucketed"] += len(samples)
        self.counts["crop"] += sum([entry[4] for entry in entries])
        return samples

    def cursor(self) -> dict[str, Any]:
        return {"held": self.held + len(self.restored.get("held", ()))}

    def restore(self, saved: Saved) -> None:
        self.restored = dict(saved.shelves)


def _identity(sample: Sample, slot: int) -> Hashable:
    key = sample.get("__key__")
    return slot if key is None else (sample.get("__url__"), key)
