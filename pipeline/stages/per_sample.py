"""The shared base of the stages that change samples one by one, including inside batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pipeline.base.arguments import check_int, function_name
from pipeline.base.batch_address import for_each_sample
from pipeline.base.errors import ArgumentError, BrokenSample, DataError
from pipeline.base.sample import (
    ADDRESS,
    BUCKET,
    FILLER,
    REPEAT,
    Sample,
    as_sample,
    count_samples,
    filled,
    is_reserved,
    label,
)
from pipeline.base.seeds import derive
from pipeline.chain.declarations import State
from pipeline.interop.global_random import ONE_AT_A_TIME, Generators
from pipeline.runtime.context import Context, Runner
from pipeline.runtime.counts import STAND_INS
from pipeline.runtime.guards import FailureRun, LastingShare, StarvationGuard, note_sample
from pipeline.stages.builtin_stage import BuiltinStage
from pipeline.stages.stand_ins import StandIns
from pipeline.stages.working_ahead import LookAhead


def seed_of(sample: Sample, context: Context, count: int | None, *parts: object) -> int:
    """Returns a seed for this sample in this pass. It is the same on every reader.

    If the sample's pass is unknown, `count`, the number of items so far, is used instead. That
    still gives the sample a different seed in each pass.
    """
    address = sample.get(ADDRESS)
    if not address or not context.flow.has_passes:
        place = (sample.get("__url__"), sample.get("__key__"), count)
    else:
        place = (address[0].uid, address[0].pass_number, address[3])
    return derive(*parts, context.epoch, *place, sample.get(REPEAT))


class SeededStage(BuiltinStage):
    """A stage whose `Converter` calls `seed_of`."""

    def merge_states(self, states: list[State]) -> State:
        return {"items": max(state.get("items", 0) for state in states)}


class Converter(Runner):
    """Applies `convert` to each sample, and handles broken samples.

    A broken sample outside a batch is dropped. A batch must keep its size, so there a batch-mate
    stands in. A packed batch shrinks instead, because a stand-in could exceed its budget. If a
    batch is all broken, a sample of another batch stands in, so that `Loader.skip` can count steps
    without decoding. Only a batch of one is skipped instead, unless the ranks are in step.
    """

    # The reasons under which `stats()` counts the dropped samples.
    reason = "broken"
    filter_reason = "filtered"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._failures = FailureRun()
        self.starvation = StarvationGuard(f"{context.name} drops everything")
        self._share = LastingShare(
            f"in {context.name} were replaced by stand-ins. Filter them out before the batching"
        )
        self._stand_ins: StandIns | None = None
        self._ahead: LookAhead | None = None
        if context.flow.kept_in_step_by or context.flow.has_batches:
            self._ahead = LookAhead.before(context)

    def convert(self, sample: Sample) -> Sample | None:
        """Returns the new sample, or None to filter it out. May raise BrokenSample."""
        raise NotImplementedError

    def items(self) -> Iterable[Any]:
        """Returns the input. A stage that works ahead returns its `WorksAhead`."""
        return self.upstream

    def __iter__(self) -> Iterator[Any]:
        has_yielded = False
        for item in self._counted(self.items()):
            converted = self.convert_item(item, self.convert)
            if converted is not None:
                has_yielded = True
                yield converted
            del converted  # free this batch's pixels before the next batch is made
        if not has_yielded and self.context.should_yield:
            self.starvation.at_the_end()

    def pass_over(self) -> Iterator[Any]:
        for item in self._counted(self.upstream):
            if not self._always_keeps(item):
                item = self.convert_item(for_each_sample(item, filled), self.convert)
            if item is not None:
                yield item

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yields the items, and keeps their number in the state for `seed_of`."""
        context = self.context
        numbers = context.numbers_after(context.state.get("items", 0))
        for item in items:
            context.state["items"] = next(numbers)
            yield item

    def _always_keeps(self, item: Any) -> bool:
        """Whether the item is a batch that takes its step even if it is all broken."""
        if self._ahead is None or not isinstance(item, list):
            return False
        return len(item) > 1 or bool(self.context.flow.kept_in_step_by)

    def convert_item(self, item: Any, convert: Callable[[Sample], Sample | None]) -> Any:
        if not isinstance(item, list):
            return self._attempt(item, convert, False)
        converted = [self._attempt(sample, convert, True) for sample in item]
        is_packed = self.context.flow.is_packed and item and BUCKET not in item[0]
        if is_packed or self.context.environment.is_one_shard:
            return [sample for sample in converted if sample is not None] or None
        return self._with_stand_ins(item, converted)

    def _attempt(
        self, item: Any, convert: Callable[[Sample], Sample | None], in_batch: bool
    ) -> Sample | None:
        sample = as_sample(item, f"{self.context.name}()")
        try:
            converted = convert(sample)
        except BrokenSample as error:
            self._failures.add(sample, error)
            self.context.drop(self.reason, sample, samples=count_samples(sample))
            return None
        self._failures.length = 0
        if converted is not None:
            self.starvation.misses = 0
        elif in_batch:
            raise DataError(
                f"{self.context.name} returned None for {label(sample)}, but a batch may not "
                "shrink. Filter before bucket() or batch()."
            )
        else:
            self.context.drop(self.filter_reason, sample, samples=count_samples(sample))
            self.starvation.miss(sample)
        return converted

    def _with_stand_ins(
        self, batch: list[Sample], converted: list[Sample | None]
    ) -> list[Sample] | None:
        good = [sample for sample in converted if sample is not None]
        if len(good) == len(batch):
            self._share.add(len(batch))
            return good
        if not good and not self._always_keeps(batch):
            return None
        broken = len(batch) - len(good)
        self.context.counts["repeated"] += broken
        self.context.counts[STAND_INS] += broken
        self._share.add(len(batch), broken, f"{self._failures.last}.")
        if not good and self._ahead:
            good = [self._stand_in_for(batch[0], self._ahead.coming())]
        return [
            {**good[at % len(good)], FILLER: True} if sample is None else sample
            for at, sample in enumerate(converted)
        ]

    def _stand_in_for(self, broken: Sample, coming: Iterator[Any]) -> Sample:
        self._stand_ins = self._stand_ins or StandIns(self.context, self.convert)
        found = self._stand_ins.find(broken, coming)
        if found is None:
            raise DataError(
                f"{self._failures.last}. Its batch has no sound sample, and none that fits was "
                f"found in others. Remove it, or put {self.context.name} before the batching."
            )
        return found

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        items = self.upstream.restore_samples(addresses)
        with ONE_AT_A_TIME:
            return [for_each_sample(item, self.convert_again) for item in items]

    def convert_again(self, sample: Sample) -> Sample | None:
        try:
            return self.convert(sample)
        except BrokenSample as error:
            self._failures.last = f"Cannot use {label(sample)}: {error}"
            if not sample.get(FILLER):
                return None
            return self._stand_in_for(sample, iter(())) | {FILLER: True}


class FunctionStage(SeededStage):
    """A stage that calls a user's function of `(sample, rng)`."""

    def __init__(self, fn: Callable[[Sample, np.random.Generator], Any], seed: int) -> None:
        super().__init__()
        if not callable(fn):
            raise ArgumentError(f"{self.kind}() takes a function of (sample, rng), not {fn!r}")
        self.fn = fn
        self.seed = check_int("seed", seed, minimum=None)

    def config(self) -> State:
        return {"fn": function_name(self.fn), "seed": self.seed}

    def settings(self) -> dict[str, Any]:
        return {"fn": self.fn}


class Caller(Converter):
    """Runs a `FunctionStage`. `name` gives it other seeds than its like in the same chain."""

    def __init__(self, stage: FunctionStage, context: Context, name: str) -> None:
        super().__init__(context)
        self._stage = stage
        self._name = name
        self._generators = Generators()

    def call(self, sample: Sample) -> tuple[Sample, Any]:
        """Returns the sample's reserved fields, and the function's result."""
        count = self.context.state.get("items")
        seed = seed_of(sample, self.context, count, self._stage.seed, self._name)
        kept = {name: value for name, value in sample.items() if is_reserved(name)}
        rng = np.random.Generator(np.random.PCG64(seed))
        try:
            return kept, self._generators.call(seed, self._stage.fn, sample, rng)
        except Exception as error:
            note_sample(error, self.context.name, sample)
            raise
