"""Buckets go out in an order that every rank works out alone, from the survey."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.core.stage import Context, Saved, Stream
from pipeline.stages.bucketing.holding import Holding, Options
from pipeline.stages.bucketing.rules import Lane, Rules
from pipeline.stages.schedule import Schedule, normalised


class Scheduled(Holding):
    def __init__(self, rules: Rules, options: Options, upstream: Stream, context: Context) -> None:
        super().__init__(rules, options, upstream, context)
        counts = self.scheduled_counts()
        self.lanes = [self.new_queue(lane) for lane in counts]
        self.shares: list[float] = normalised(list(counts.values())).tolist()
        natural = [counts[queue.lane] / queue.batch_size for queue in self.lanes]
        # Offset by worker and never by rank: workers take turns, and ranks must agree.
        head_start = context.position.worker if self.divided else 0
        self.schedule = Schedule(normalised(self.frequencies(natural)), head_start)

    def scheduled_counts(self) -> Mapping[Lane, float]:
        return self.rules.surveyed

    def frequencies(self, natural: Sequence[float]) -> Sequence[float]:
        return natural

    def cursor(self) -> dict[str, Any]:
        return {**super().cursor(), "credits": self.schedule.credits}

    def restore(self, saved: Saved) -> None:
        super().restore(saved)
        self.schedule.restore(saved.cursor["credits"])
