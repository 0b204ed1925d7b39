"""Buckets go out in an order that every rank works out alone, from the survey."""

from collections.abc import Iterator, Mapping, Sequence

from pipeline.core.buffer import RESERVOIR
from pipeline.core.context import Context
from pipeline.core.declared import State
from pipeline.core.errors import DataError
from pipeline.core.guards import StarvationGuard
from pipeline.core.sample import REPEAT, Sample, address_of
from pipeline.stages.bucketing.forecast import Forecast
from pipeline.stages.bucketing.holding import Holding, Options, Released
from pipeline.stages.bucketing.queue import Queue, Slots
from pipeline.stages.bucketing.reservoir import Reservoir, Used
from pipeline.stages.bucketing.rules import Lane, Rules
from pipeline.stages.mixing.weights import tempered
from pipeline.stages.schedule import Schedule, Shares, normalised

_LONGEST_SEARCH = 1_000_000  # samples, where no address tells that passes are going by


class Scheduled(Holding):
    """Subclasses say what fills a batch when the scheduled queue is short.

    Both may repeat samples from the reservoir, and skip others as `balance`.
    """

    def __init__(
        self, rules: Rules, options: Options, context: Context, counts: Mapping[Lane, float]
    ) -> None:
        super().__init__(rules, options, context)
        self.lanes = [self.new_queue(lane) for lane in counts]
        self.reservoir = Reservoir(context)
        self.forecast = None
        rates = list(counts.values())
        if rules.follows_weights(context):
            self.forecast = Forecast(rules, list(counts), context)
            rates = self.forecast.rates.tolist() if self.forecast.rates.any() else rates
        # Offset by worker and never by rank: workers take turns, and ranks must agree.
        head_start = context.position.worker if context.flow.is_split else 0
        self.schedule = Schedule(self.share_out(rates), head_start)
        # A release with other rules may have had other lanes.
        if len(context.state.get("credits", ())) == len(self.lanes):
            self.schedule.load_state_dict(context.state["credits"])

    def share_out(self, rates: Sequence[float]) -> Shares:
        """Notes each lane's share of the samples that come in. Returns its share of the turns."""
        self.shares: list[float] = normalised(rates).tolist()
        natural = [rate / queue.batch_size for rate, queue in zip(rates, self.lanes, strict=True)]
        return normalised(tempered(natural, self.options.temperature or 1))

    def follow_weights(self, samples: float) -> None:
        """Called for each batch before it goes out, with the samples that are read for it."""
        forecast = self.forecast
        if forecast and forecast.advance(samples) and forecast.rates.any():
            self.schedule.set_shares(self.share_out(forecast.rates.tolist()))

    def search(self, queue: Queue, arrivals: Iterator[Queue]) -> Iterator[Queue]:
        """The arrivals, for as long as a lane has nothing at all to fill its batch with."""
        guard = StarvationGuard(f"this reader finds no sample for {queue.lane}. Raise min_share=")
        for count, target in enumerate(arrivals):
            guard.miss(sample := self.buffer.items[target.newest])
            if count > _LONGEST_SEARCH and not address_of(sample):
                raise DataError(f"Nothing came of {count:,} samples in a row: {guard.complaint}")
            yield target

    def use(self, slots: Slots) -> list[Used]:
        return list(map(Used, slots.values(), *self.release(slots)))

    def with_repeats(self, size: int, fresh: list[Used], used: Sequence[Used]) -> Released:
        """Fills up from `used`. With too few distinct samples, it goes round and round."""
        pool, state = [*used, *fresh], self.context.state
        repeats = [pool[at % len(pool)] for at in range(size - len(fresh))]
        for entry in (*repeats, *fresh):
            self.reservoir.add(entry)
        state["steps"] = state.get("steps", 0) + 1
        self.context.counts["repeated"] += len(repeats)
        # Copies, since later stages may change what they get. A repeat has seeds of its own.
        samples: list[Sample] = [dict(entry.sample) for entry in fresh]
        samples += [u.sample | {REPEAT: n} for n, u in enumerate(repeats, state["steps"] * size)]
        return Released(samples, [entry.placement for entry in fresh + repeats])

    def sort_restored(self) -> None:
        context = self.context
        fresh = context.buffer("held").refill()
        if RESERVOIR in context.buffers:
            counts = context.counts.copy()  # these were delivered, so none counts as dropped
            for queue in self.sort(context.buffer(RESERVOIR).refill()):
                self.reservoir.add(*self.use(queue.take_oldest(1)))
            context.counts = counts
        for _ in self.sort(fresh):
            pass

    def state_dict(self) -> State:
        clocks = {"clocks": self.forecast.clocks} if self.forecast else {}
        return self.context.state | {"credits": self.schedule.credits} | clocks
