"""The base of the modes in which every rank computes the same order of buckets from a survey."""

from array import array
from collections.abc import Iterator, Mapping, Sequence

from pipeline.base.errors import DataError
from pipeline.base.sample import REPEAT, Sample, address_of
from pipeline.chain.declarations import State
from pipeline.runtime.buffer import RESERVOIR
from pipeline.runtime.context import Context
from pipeline.runtime.guards import StarvationGuard
from pipeline.stages.bucketing.modes.queue import Queue, Slots
from pipeline.stages.bucketing.modes.queues import Options, QueueRunner, Released
from pipeline.stages.bucketing.modes.repeat_pool import RepeatPool, Used
from pipeline.stages.bucketing.modes.spares import Spares
from pipeline.stages.bucketing.rules import BucketKey, Rules
from pipeline.stages.bucketing.survey.expected_shares import ExpectedShares
from pipeline.stages.mixing.weights import tempered
from pipeline.stages.round_robin import Shares, WeightedRoundRobin, normalised

SHORT_SEARCH = 128  # samples to read in search of a lane's first, before looking elsewhere
# Without addresses, StarvationGuard cannot count passes. A search then ends after so many samples.
_LONGEST_SEARCH = 1_000_000


class Scheduled(QueueRunner):
    """Draws each batch's lane by weight. Subclasses fill the batch if that lane is short.

    Both subclasses may repeat samples from the reservoir, and drop others as `balance`.
    """

    def __init__(
        self, rules: Rules, options: Options, context: Context, counts: Mapping[BucketKey, float]
    ) -> None:
        super().__init__(rules, options, context)
        self.lanes = [self.new_queue(lane) for lane in counts]
        self.reservoir = RepeatPool(context)
        self._spares = Spares(rules, context)
        self.forecast = None
        rates = list(counts.values())
        if rules.follows_weights(context):
            self.forecast = ExpectedShares(rules, list(counts), context)
            rates = self.forecast.rates.tolist() if self.forecast.rates.any() else rates
        # A rank's workers take turns, so an offset by worker keeps successive steps from having
        # the same bucket. There is no offset by rank, because ranks must agree.
        head_start = context.position.worker if context.flow.is_split else 0
        self.schedule = WeightedRoundRobin(self.update_shares(rates), head_start)
        # The number of lanes may differ if the state is from a release with different rules.
        if len(context.state.get("credits", ())) == len(self.lanes):
            self.schedule.load_state_dict(context.state["credits"])

    def update_shares(self, rates: Sequence[float]) -> Shares:
        """Stores each lane's share of the incoming samples, and returns its share of batches."""
        self.shares: list[float] = normalised(rates).tolist()
        natural = [rate / queue.batch_size for rate, queue in zip(rates, self.lanes, strict=True)]
        return normalised(tempered(natural, self.options.temperature or 1))

    def follow_weights(self, samples: float) -> None:
        """Advances the forecast by the `samples` read for one batch. Call it before each yield."""
        forecast = self.forecast
        if forecast and forecast.advance(samples) and forecast.rates.any():
            self.schedule.set_shares(self.update_shares(forecast.rates.tolist()))

    def search(self, queue: Queue, arrivals: Iterator[Queue]) -> Iterator[Queue]:
        """Yields from `arrivals` for a lane that has no sample. Raises if that takes too long."""
        guard = StarvationGuard(f"this reader finds no sample for {queue.lane}. Raise min_share=")
        for count, target in enumerate(arrivals):
            guard.miss(sample := self.buffer.items[target.newest])
            if count > _LONGEST_SEARCH and not address_of(sample):
                raise DataError(f"After reading {count:,} samples, {guard.complaint}")
            yield target

    def spares_for(self, queue: Queue) -> list[Used]:
        """Returns samples of the lane from elsewhere in the data, to be yielded as repeats."""
        spares = []
        for sample in self._spares.samples_for(queue.lane):
            used = self.as_used(sample)
            if used and used.placement.queue is queue:
                spares.append(used)
        return spares

    def use(self, slots: Slots) -> list[Used]:
        """Removes samples from the buffer, and returns them as entries for the reservoir."""
        return list(map(Used, slots.values(), *self.release(slots)))

    def as_used(self, sample: Sample) -> Used | None:
        """Returns a sample from outside the stream as an entry for the reservoir."""
        counts, used = self.context.counts.copy(), None
        for queue in self.sort([sample]):
            slot = queue.newest
            (used,) = self.use(queue.take({slot: queue.waiting[slot]}))
        self.context.counts = counts  # it was not read, so it does not count as dropped either
        return used

    def with_repeats(self, size: int, fresh: list[Used], used: Sequence[Used]) -> Released:
        """Returns a batch of the `fresh` samples, filled up to `size` with repeats from `used`.

        If `used` has too few samples, it cycles through both lists.
        """
        pool, state = [*used, *fresh], self.context.state
        repeats = [pool[at % len(pool)] for at in range(size - len(fresh))]
        for entry in (*repeats, *fresh):
            self.reservoir.add(entry)
        state["steps"] = state.get("steps", 0) + 1
        self.context.counts["repeated"] += len(repeats)
        # Yield copies, because later stages may modify a sample that the reservoir still holds.
        # Each repeat gets a different number in REPEAT, and so different seeds.
        samples: list[Sample] = [dict(entry.sample) for entry in fresh]
        samples += [u.sample | {REPEAT: n} for n, u in enumerate(repeats, state["steps"] * size)]
        return Released(samples, [entry.placement for entry in fresh + repeats])

    def sort_restored(self) -> None:
        context = self.context
        fresh = context.buffer("held").refill()
        if RESERVOIR in context.buffers:
            for sample in context.buffer(RESERVOIR).refill():
                if used := self.as_used(sample):
                    self.reservoir.add(used)
        for _ in self.sort(fresh):
            pass

    def state_dict(self) -> State:
        clocks = {"clocks": self.forecast.clocks} if self.forecast else {}
        credits = array("q", self.schedule.credits.tobytes())
        return self.context.state | {"credits": credits} | clocks
