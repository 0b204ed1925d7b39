"""The `batch` stage: lists of a fixed length, or packed up to a budget."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from operator import gt
from typing import Any

from pipeline.base.arguments import check_int, function_name, number
from pipeline.base.batch_address import restore_members
from pipeline.base.errors import ArgumentError, BrokenSample
from pipeline.base.sample import Sample, count_samples, is_shard
from pipeline.chain.declarations import Change, State
from pipeline.chain.traits import BATCHER_TRAITS, SAMPLES
from pipeline.chain.validation import wrong_items
from pipeline.interop.global_random import StageRandom, merged_calls
from pipeline.runtime.context import Context, Runner
from pipeline.runtime.guards import FailureRun, StarvationGuard, check_may_drop, note_sample
from pipeline.stages.builtin_stage import BuiltinStage
from pipeline.stages.packing import Costs, Packer

_WAITING = "user:waiting"  # the packer's buffer; saved states contain this name


class batch(BuiltinStage):
    """Yields lists of `size` samples, or with `cost`, lists that are packed up to a budget.

    Without `cost`, the samples keep their order. With `cost`, the costs in a batch add up to nearly
    `size`, and never to more. Each batch starts with the sample that has waited longest. A sample
    that costs more than a whole budget is dropped and counted. `stats()["fill"]` is the mean
    share that batches use of their fullest budget. See docs/bucketing.md#token-packing.

    Args:
        size: The number of samples in a batch, or with `cost` the budget. Pass a tuple for several
            budgets, such as tokens and time. A batch then exceeds none of them.
        cost: A function that returns a sample's cost, such as its number of tokens, or a tuple with
            one cost for each budget. It must always return the same for the same sample.
        buffer: With `cost`, the number of samples that are held to choose from.
        drop_last: Whether to drop the last batch of a finite stream, if it is not full.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> len(next(iter(samples.compose(wp.batch(8)))))
        8
        >>> letters = wp.batch(500, cost=lambda sample: len(sample["txt"]))
        >>> 495 <= sum(len(sample["txt"]) for sample in next(iter(samples.compose(letters)))) <= 500
        True
    """

    kind = "batch"

    def __init__(
        self,
        size: float | Sequence[float],
        cost: Callable[[Sample], float | Sequence[float]] | None = None,
        buffer: int = 200,
        drop_last: bool = False,
    ) -> None:
        super().__init__()
        self.has_several = isinstance(size, tuple | list)  # budgets
        sizes: Any = size if self.has_several else [size]
        if cost is None:
            if self.has_several:
                raise ArgumentError("Several budgets need cost=, which returns a number for each")
            check_int("size", size)
        elif not callable(cost):
            raise ArgumentError(f"cost must be a function that takes a sample, not {cost!r}")
        self.budgets: Costs = tuple(number("size", own) for own in sizes)
        if not (self.budgets and all(self.budgets)):
            raise ArgumentError("With cost=, size is the budget and must be more than 0")
        self.cost = cost
        self.buffer = check_int("buffer", buffer)
        self.drop_last = bool(drop_last)
        packs = cost is not None
        self.traits = replace(
            BATCHER_TRAITS,
            packs=packs,
            holds=packs,
            reorders=False,
            may_regroup=True,
            needs_only_headers=not packs,
        )

    def config(self) -> State:
        packing = None if self.cost is None else [function_name(self.cost), self.buffer]
        size = list(self.budgets) if self.has_several else self.budgets[0]
        return {"size": size, "packing": packing, "drop_last": self.drop_last}

    def settings(self) -> dict[str, Any]:
        return {} if self.cost is None else {"cost": self.cost}

    def on_change(self, then: State, now: State) -> Change:
        return Change.RESET

    def merge_states(self, states: list[State]) -> State:
        return merged_calls(states)

    def run(self, items: Any, context: Context) -> Runner:
        if self.cost is None:
            return _Batcher(self, context)
        return _BudgetBatcher(self, self.cost, context)

    def as_costs(self, result: Any) -> Costs:
        """Checks what `cost` has returned."""
        with suppress(TypeError, ValueError):
            costs = tuple(map(float, result if self.has_several else [result]))
            is_one_each = len(costs) == len(self.budgets) and not isinstance(result, Mapping)
            if is_one_each and all(cost >= 0 for cost in costs):
                return costs
        wanted = f"{len(self.budgets)} numbers" if self.has_several else "a number"
        raise ArgumentError(f"cost must return {wanted} of at least 0, but returned {result!r:.80}")


class _Batcher(Runner):
    """Makes batches by count."""

    def __init__(self, stage: batch, context: Context) -> None:
        super().__init__(context)
        self._stage = stage
        self._inside = context.held  # samples taken and not yielded, including dropped ones

    def __iter__(self) -> Iterator[list[Sample]]:
        samples = self._samples()
        size = int(self._stage.budgets[0])
        while members := list(islice(samples, size)):
            if self._lets_out(members, len(members) / size, is_last=len(members) < size):
                yield members
            del members  # free any decoded pixels before the next batch is made

    def _samples(self) -> Iterator[Sample]:
        upstream = self.upstream
        for item in upstream:
            if isinstance(item, list) or count_samples(item) != 1:
                raise wrong_items("batch", SAMPLES, "a shard" if is_shard(item) else "a batch")
            self._inside += upstream.num_samples(item)
            yield item

    def _lets_out(self, members: list[Sample], fill: float, is_last: bool) -> bool:
        """Counts a finished batch as delivered or as dropped. Returns whether to yield it."""
        context = self.context
        if self._stage.drop_last and is_last and fill < 1:
            context.drop("leftover", members, samples=self._samples_leaving())
            return False
        context.observe("fill", fill)
        context.last_size = self._samples_leaving()
        self._inside -= context.last_size
        return True

    def _samples_leaving(self) -> int:
        """This is not the batch's length, as an item such as a tensor may count for several."""
        leaving = self._inside - self.context.dropped - self.context.held
        if leaving >= 0:
            return leaving
        # An earlier stage has made more items than it took samples, and each is held as one.
        self.context.counts["repeated"] -= leaving
        self._inside -= leaving
        return 0

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        return restore_members(addresses, self.upstream.restore_samples, mark=False)


class _BudgetBatcher(_Batcher):
    """Holds the samples that `Packer` chooses from."""

    def __init__(self, stage: batch, cost: Callable[[Sample], Any], context: Context) -> None:
        super().__init__(stage, context)
        self._cost = StageRandom(context).around(cost)  # a resume asks for held samples' costs
        self._packer = Packer(stage.budgets)
        self._waiting = context.buffer(_WAITING, restore=False)
        self._failures = FailureRun()
        self._starvation = StarvationGuard(f"{context.name} drops everything")

    def __iter__(self) -> Iterator[list[Sample]]:
        packer = self._packer
        for slot, sample in list(self.context.buffer(_WAITING).items.items()):
            costs = self._admit(sample)
            if costs:
                packer.add(slot, costs)
            else:
                self._waiting.take([slot])
        samples = self._samples()
        self._top_up(samples)
        while packer.waiting:
            members = []
            for slots in packer.next_batch():
                members += self._waiting.take(slots)
                self._top_up(samples)
            if self._lets_out(members, packer.fill, is_last=not packer.waiting):
                self._starvation.misses = 0
                yield members
            del members  # free any decoded pixels before the next batch is made
        rest = self._samples_leaving()  # if the last item dropped counted for several
        if rest:
            self.context.drop(self._stage.kind, samples=rest)

    def _top_up(self, samples: Iterator[Sample]) -> None:
        while len(self._packer.waiting) < self._stage.buffer:
            sample = next(samples, None)
            if sample is None:
                return
            costs = self._admit(sample)
            if costs:
                self._packer.add(self._waiting.append(sample), costs)

    def _admit(self, sample: Sample) -> Costs | None:
        """Returns the sample's costs, or counts it as dropped."""
        try:
            costs = self._stage.as_costs(self._cost(sample))
        except BrokenSample as error:
            self._failures.add(sample if isinstance(sample, dict) else {}, error)
            self._drop(sample, "broken")
            return None
        except Exception as error:
            note_sample(error, self.context.name, sample)
            raise
        self._failures.length = 0
        if any(map(gt, costs, self._stage.budgets)):
            self._drop(sample, "over budget")
            return None
        return costs

    def _drop(self, sample: Sample, reason: str) -> None:
        check_may_drop(self.context.link)
        self.context.drop(reason, sample)
        self._starvation.miss(sample)
