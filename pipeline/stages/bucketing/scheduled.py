"""Buckets go out in an order that every rank works out alone, from the survey."""

from collections.abc import Mapping

from pipeline.core.context import Context
from pipeline.core.declared import State
from pipeline.stages.bucketing.holding import Holding, Options
from pipeline.stages.bucketing.rules import Lane, Rules
from pipeline.stages.mixing.weights import tempered
from pipeline.stages.schedule import Schedule, normalised


class Scheduled(Holding):
    """Subclasses say what fills a batch when the scheduled queue is short."""

    def __init__(
        self, rules: Rules, options: Options, context: Context, counts: Mapping[Lane, float]
    ) -> None:
        super().__init__(rules, options, context)
        self.lanes = [self.new_queue(lane) for lane in counts]
        self.shares: list[float] = normalised(list(counts.values())).tolist()
        natural = [counts[queue.lane] / queue.batch_size for queue in self.lanes]
        # Offset by worker and never by rank: workers take turns, and ranks must agree.
        head_start = context.position.worker if context.flow.is_split else 0
        shares = normalised(tempered(natural, options.temperature or 1))
        self.schedule = Schedule(shares, head_start)
        if "credits" in context.state:
            self.schedule.load_state_dict(context.state["credits"])

    def state_dict(self) -> State:
        return self.context.state | {"credits": self.schedule.credits}
