"""Stages that change samples one by one, also inside batches."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from pipeline.core.errors import BrokenSample, DataError
from pipeline.core.guards import FailureRun, StarvationGuard
from pipeline.core.sample import FILLER, Sample, as_sample, label
from pipeline.core.stage import Context, Stream


class Converting(Stream):
    """A broken sample on its own is dropped. In a batch, which may not shrink, a mate stands in."""

    reason = "broken"

    def __init__(self, upstream: Stream, context: Context) -> None:
        super().__init__(upstream, context)
        self._failures = FailureRun()
        self._starvation = StarvationGuard(f"{context.name} drops everything")

    @abstractmethod
    def convert(self, sample: Sample) -> Sample | None:
        """The new sample, or None to filter it out. May raise BrokenSample."""

    def __iter__(self) -> Iterator[Any]:
        has_yielded = bool(self.context.saved)
        for item in self.upstream:
            if (converted := self.convert_item(item, self.convert)) is not None:
                has_yielded = True
                yield converted
        if not has_yielded:
            self._starvation.at_the_end()

    def convert_item(self, item: Any, convert: Callable[[Sample], Sample | None]) -> Any:
        if isinstance(item, list):
            return self._with_stand_ins(item, [self._attempt(s, convert, True) for s in item])
        return self._attempt(item, convert, False)

    def _attempt(
        self, item: Any, convert: Callable[[Sample], Sample | None], in_batch: bool
    ) -> Sample | None:
        sample = as_sample(item, f"{self.context.name}()")
        try:
            converted = convert(sample)
        except BrokenSample as error:
            self._failures.add(sample, error)
            self.drop(self.reason)
            return None
        self._failures.length = 0
        if converted is not None:
            self._starvation.misses = 0
        elif in_batch:
            raise DataError(
                f"{self.context.name} returned None for {label(sample)}, but a batch may not "
                "shrink. Filter before bucket()."
            )
        else:
            self.drop("filtered")
            self._starvation.miss(sample)
        return converted

    def _with_stand_ins(self, batch: list[Sample], converted: list[Sample | None]) -> list[Sample]:
        good = [sample for sample in converted if sample is not None]
        if len(good) == len(batch):
            return good
        self.counts["repeated"] += len(batch) - len(good)
        good = good or [self.blank(batch[0])]
        return [
            {**good[at % len(good)], FILLER: True} if sample is None else sample
            for at, sample in enumerate(converted)
        ]

    def blank(self, sample: Sample) -> Sample:
        """What stands in when the whole batch is broken."""
        raise DataError(f"{self._failures.last}. No sample of its batch can stand in for it.")

    def revive(self, addresses: Sequence[Any]) -> list[Sample | None]:
        revived = self.upstream.revive(addresses)
        for at, sample in enumerate(revived):
            revived[at] = None
            with suppress(BrokenSample):
                revived[at] = sample and self.convert(sample)
        return revived
