"""The base of the modes that follow a schedule of buckets, and repeat samples to keep to it."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple

from pipeline.base.errors import DataError
from pipeline.base.sample import REPEAT, Sample, address_of
from pipeline.chain.declarations import State
from pipeline.chain.links import all_links
from pipeline.interop.linking import link_up
from pipeline.runtime.buffer import RESERVOIR
from pipeline.runtime.context import Context, open_chain
from pipeline.runtime.guards import StarvationGuard
from pipeline.stages.bucketing.modes.queues import Placement, Queue, QueueRunner, Released, Slots
from pipeline.stages.bucketing.rules import BucketKey, Rules
from pipeline.stages.bucketing.survey.expected_shares import ExpectedShares
from pipeline.stages.bucketing.survey.surveying import SAMPLES, look_all_over
from pipeline.stages.mixing.weights import tempered
from pipeline.stages.round_robin import Shares, WeightedRoundRobin, normalised

SHORT_SEARCH = 128  # samples to read in search of a bucket's first, before looking elsewhere
# Without addresses, StarvationGuard cannot count passes. A search then ends after so many samples.
_LONGEST_SEARCH = 1_000_000
_LONGEST_LOOK = 32 * SAMPLES  # elsewhere in the data
_AFTER_THE_FIRST = 64  # samples to look at there for more of the bucket


class Used(NamedTuple):
    identity: Hashable
    sample: Sample
    placement: Placement


class RepeatPool:
    """Samples that have been delivered, kept so that a short bucket can repeat them.

    Each is under the queue that it waited in, even if another bucket borrowed it, because a resume
    can compute that queue from the sample alone.
    """

    def __init__(self, context: Context) -> None:
        # The buffer is created on first use, so that a chain that never repeats does not save it.
        self._context = context
        # Both have the least recently used first.
        self._slots: dict[tuple[Queue, Hashable], int] = {}
        self.used: dict[Queue, dict[Hashable, Used]] = defaultdict(dict)  # and then by identity
        self.nbytes: Counter[Queue] = Counter()
        self.total_bytes = 0

    def add(self, used: Used) -> None:
        if REPEAT in used.sample:  # with the mark, a resume would draw another level for it
            used = used._replace(sample={n: v for n, v in used.sample.items() if n != REPEAT})
        queue = used.placement.queue
        self.discard(queue, used.identity)
        self.used[queue][used.identity] = used
        buffer = self._context.buffer(RESERVOIR, restore=False)
        self._slots[queue, used.identity] = buffer.append(used.sample)
        self.nbytes[queue] += buffer.nbytes - self.total_bytes
        self.total_bytes = buffer.nbytes

    def discard(self, queue: Queue, identity: Hashable) -> None:
        if self.used[queue].pop(identity, None):
            buffer = self._context.buffers[RESERVOIR]
            buffer.take([self._slots.pop((queue, identity))])
            self.nbytes[queue] += buffer.nbytes - self.total_bytes
            self.total_bytes = buffer.nbytes

    def discard_oldest(self, queue: Queue | None = None) -> None:
        """Discards the least recently used sample of `queue`, or by default of all queues."""
        if queue:
            self.discard(queue, next(iter(self.used[queue])))
        else:
            self.discard(*next(iter(self._slots)))


class _Spares:
    """Finds samples for a rare bucket as a survey would, without using up the reader's stream.

    The result for a key is always the same.
    """

    def __init__(self, rules: Rules, context: Context) -> None:
        self._rules = rules
        self._context = context
        self._earlier = list(context.link.earlier)
        self._looked_at = 0
        self._addresses: dict[BucketKey, list[Any]] = {}
        self._ends: dict[BucketKey, int] = {}  # how many samples make the look for a key complete

    def samples_for(self, key: BucketKey) -> list[Sample]:
        # The earlier stages must be able to yield a sample again, given its address.
        traits = [link.traits for link in all_links(self._earlier)]
        is_unrestorable = any(own.why_not_resumable or own.why_not_restorable for own in traits)
        if is_unrestorable or self._context.flow.batch_size:
            return []
        if not self._has_enough(key):
            self._look_for(key)
        environment = replace(self._context.environment, saved={}, is_tracked=False)
        restored = open_chain(self._earlier, environment).restore_samples(self._addresses[key])
        return [sample for sample in restored if sample]

    def _has_enough(self, key: BucketKey) -> bool:
        return key in self._ends and self._looked_at >= self._ends[key]

    def _look_for(self, wanted: BucketKey) -> None:
        """Starts from the beginning, and notes all keys, so that the next may need no look."""
        rules = self._rules
        links = link_up([link.stage for link in self._earlier], self._context.link.source)
        self._looked_at = 0
        self._addresses = defaultdict(list)
        self._ends = {}
        with closing(look_all_over(links, rules.measure)) as findings:
            for finding in islice(findings, _LONGEST_LOOK):
                size = finding.full_size if rules.table.has_frames else finding.size
                for key, _ in rules.by_shape(finding.group, size):
                    if isinstance(key, BucketKey) and key in rules.surveyed and finding.address:
                        self._note(key, finding.address)
                self._looked_at += 1
                if self._has_enough(wanted):
                    return

    def _note(self, key: BucketKey, address: Any) -> None:
        self._ends.setdefault(key, self._looked_at + _AFTER_THE_FIRST)
        if not self._has_enough(key) and len(self._addresses[key]) < self._rules.batch_size_of(key):
            self._addresses[key].append(address)


class Scheduled(QueueRunner):
    """Draws each batch's bucket by weight, alike on every rank. Subclasses fill a short batch.

    Both subclasses may repeat samples from the pool, and drop others as `balance`.
    """

    def __init__(self, rules: Rules, context: Context, counts: Mapping[BucketKey, float]) -> None:
        super().__init__(rules, context)
        self.queues = {key: Queue(key, rules.batch_size_of(key)) for key in counts}
        self.numbered = list(self.queues.values())  # the schedule draws these numbers
        self.pool = RepeatPool(context)
        self._spares = _Spares(rules, context)
        self.expected = None
        rates = list(counts.values())
        if rules.follows_weights(context):
            self.expected = ExpectedShares(rules, list(counts), context)
            if self.expected.rates.any():
                rates = self.expected.rates.tolist()
        # A rank's workers take turns, so an offset by worker keeps successive steps from having
        # the same bucket. There is no offset by rank, because ranks must agree.
        head_start = context.position.worker if context.flow.is_split else 0
        self.schedule = WeightedRoundRobin(self.update_shares(rates), head_start)
        # The number of queues may differ if the state is from a release with different rules.
        if len(context.state.get("credits", ())) == len(self.queues):
            self.schedule.load_state_dict(context.state["credits"])

    def update_shares(self, rates: Sequence[float]) -> Shares:
        """Stores each queue's share of the incoming samples, and returns its share of batches."""
        self.shares: list[float] = normalised(rates).tolist()
        natural = [rate / own.batch_size for rate, own in zip(rates, self.numbered, strict=True)]
        return normalised(tempered(natural, self.rules.temperature or 1))

    def follow_weights(self, samples: float) -> None:
        """Advances the clocks by the `samples` read for one batch. Call it before each yield."""
        expected = self.expected
        if expected and expected.advance(samples) and expected.rates.any():
            self.schedule.set_shares(self.update_shares(expected.rates.tolist()))

    def search(self, queue: Queue, arrivals: Iterator[Queue]) -> Iterator[Queue]:
        """Yields from `arrivals` for a queue that has no sample. Raises if that takes too long."""
        guard = StarvationGuard(f"this reader finds no sample for {queue.key}. Raise min_share=")
        for count, target in enumerate(arrivals):
            sample = self.buffer.items[target.newest]
            guard.miss(sample)
            if count > _LONGEST_SEARCH and not address_of(sample):
                raise DataError(f"After reading {count:,} samples, {guard.complaint}")
            yield target

    def spares_for(self, queue: Queue) -> list[Used]:
        """Returns samples for the queue from elsewhere in the data, to be yielded as repeats."""
        spares = self._as_used(self._spares.samples_for(queue.key))
        return [used for used in spares if used.placement.queue is queue]

    def use(self, slots: Slots) -> list[Used]:
        """Removes samples from the buffer, and returns them as entries for the pool."""
        samples, placements = self.release(slots)
        return list(map(Used, slots.values(), samples, placements))

    def _as_used(self, samples: list[Sample]) -> list[Used]:
        """Returns samples from outside the stream as entries for the pool."""
        counts = self.context.counts.copy()
        used = []
        for queue in self.sort(samples):
            used += self.use(queue.take_newest())
        self.context.counts = counts  # they were not read, so they do not count as dropped either
        return used

    def with_repeats(self, size: int, fresh: list[Used], used: Sequence[Used]) -> Released:
        """Returns a batch of the `fresh` samples, filled up to `size` with repeats from `used`.

        If `used` has too few samples, it cycles through both lists.
        """
        repeats = list(islice(cycle([*used, *fresh]), size - len(fresh)))
        for entry in repeats + fresh:
            self.pool.add(entry)
        state = self.context.state
        state["steps"] = state.get("steps", 0) + 1
        self.context.counts["repeated"] += len(repeats)
        # Yield copies, because later stages may modify a sample that the pool still holds.
        # Each repeat gets a different number in REPEAT, and so different seeds.
        samples = [dict(entry.sample) for entry in fresh]
        for number, entry in enumerate(repeats, state["steps"] * size):
            samples.append(entry.sample | {REPEAT: number})
        return Released(samples, [entry.placement for entry in fresh + repeats])

    def sort_restored(self) -> None:
        fresh = self.context.buffer("held").refill()
        if RESERVOIR in self.context.buffers:
            for used in self._as_used(self.context.buffer(RESERVOIR).refill()):
                self.pool.add(used)
        for _ in self.sort(fresh):
            pass

    def state_dict(self) -> State:
        state = self.context.state | {"credits": array("q", self.schedule.credits.tobytes())}
        if self.expected:
            state["clocks"] = self.expected.clocks
        return state
