"""The `batch` stage. It runs on the public stage contract, so it can be copied and changed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from pipeline.core.arguments import check_int, function_name, number
from pipeline.core.checks import wrong_items
from pipeline.core.declared import BATCHES, SAMPLES, Change, ContractStage, State, Traits
from pipeline.core.errors import ArgumentError, BrokenSample
from pipeline.core.guards import FailureRun
from pipeline.core.sample import Sample, count_samples, is_shard
from pipeline.stages.batching.filling import best_fill, room_to_choose

_MOST_SAMPLES = 100_000  # in a batch, which samples that cost nothing would never fill


class batch(ContractStage):
    """Lists of `size` samples. With `cost`, lists whose costs add up to nearly `size`.

    With `cost`, a batch is never over its budget, and starts with the sample that has waited
    longest. A sample that costs more than the budget is dropped and counted. `stats()["fill"]` is
    the mean share of the budget that is used.

    Args:
        size: The number of samples in a batch, or with `cost` the budget.
        cost: A function that gives a sample's cost, such as its number of tokens. It must give the
            same each time.
        buffer: With `cost`, how many samples there are to choose from.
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
        size: float,
        cost: Callable[[Sample], float] | None = None,
        buffer: int = 200,
        drop_last: bool = False,
    ) -> None:
        super().__init__()
        if cost is None:
            size = check_int("size", size)
        elif not callable(cost):
            raise ArgumentError(f"cost is a function that takes a sample, not {cost!r}")
        elif not number("size, which is the budget,", size):
            raise ArgumentError("size, which is the budget, must be more than 0")
        self.size, self.cost = size, cost
        self.buffer, self.drop_last = check_int("buffer", buffer), bool(drop_last)
        packs = cost is not None
        self.traits = Traits(
            SAMPLES, BATCHES, packs=packs, holds=packs, may_regroup=True, is_surveyed=False
        )

    def config(self) -> State:
        packing = self.cost and [function_name(self.cost), self.buffer]
        return {"size": float(self.size), "packing": packing, "drop_last": self.drop_last}

    def on_change(self, then: State, now: State) -> Change:
        return Change.RESET

    def run(self, items: Any, context: Any) -> Iterator[list[Sample]]:
        samples = map(_as_one_sample, items)
        if self.cost is None:
            batches = _counted(samples, int(self.size))
        else:
            batches = iter(_Packer(samples, context, self.cost, self.size, self.buffer))
        for members, load, is_last in batches:
            if self.drop_last and is_last and load < self.size:
                context.drop("leftover", samples=len(members))
            else:
                context.observe("fill", load / self.size)
                yield members
            del members  # they may be pixels, which should be gone before the next are made


# A batch, what it costs, and whether the stream has ended with it.
_Made = tuple[list[Sample], float, bool]


def _as_one_sample(item: Any) -> Any:
    if isinstance(item, list) or count_samples(item) != 1:
        raise wrong_items("batch", SAMPLES, "a shard" if is_shard(item) else "a batch")
    return item


def _counted(samples: Iterator[Sample], size: int) -> Iterator[_Made]:
    while members := list(islice(samples, size)):
        yield members, len(members), len(members) < size
        del members


class _Packer:
    """Each choice depends only on what the buffer holds, which is all that a resume brings back."""

    def __init__(
        self,
        samples: Iterator[Sample],
        context: Any,
        cost: Callable[[Sample], float],
        budget: float,
        buffer: int,
    ) -> None:
        self._samples, self._context, self._cost = samples, context, cost
        self._budget, self._buffer = budget, buffer
        self._held = context.buffer("waiting")  # the oldest first
        self._costs: list[float] = []
        self._failures = FailureRun()

    def __iter__(self) -> Iterator[_Made]:
        while len(self._costs) < len(self._held):  # what a resume has put back
            if not self._admit(self._held[len(self._costs)]):
                self._held.pop(len(self._costs))
        self._top_up()
        while self._held:
            yield self._next_batch()

    def _next_batch(self) -> _Made:
        members, costs, load = list[Sample](), self._costs, 0.0

        def take(places: list[int]) -> None:
            nonlocal load
            for taken, at in enumerate(places):
                members.append(self._held.pop(at - taken))
                load += costs.pop(at - taken)
            self._top_up()

        # The oldest always goes, so none waits for more batches than the buffer has places.
        take([0])
        # No two samples of over half the budget fit one batch, so they must not pile up.
        large = [cost for cost in costs if self._budget / 2 < cost <= self._budget - load]
        take([costs.index(max(large))] if large else [])
        # The next oldest go too, until only as much room is left as a good fit needs.
        while costs and load + costs[0] + room_to_choose(costs) <= self._budget:
            if len(members) >= _MOST_SAMPLES:
                break
            take([0])
        take(best_fill(costs, self._budget - load, self._budget))
        return members, load, not costs

    def _top_up(self) -> None:
        while len(self._costs) < self._buffer and (sample := next(self._samples, None)) is not None:
            if self._admit(sample):
                self._held.append(sample)

    def _admit(self, sample: Sample) -> bool:
        """Note its cost, or count it as dropped."""
        try:
            cost = _as_cost(self._cost(sample))
        except BrokenSample as error:
            self._failures.add(sample if isinstance(sample, dict) else {}, error)
            self._context.drop("broken")
            return False
        self._failures.length = 0
        if cost > self._budget:
            self._context.drop("over budget")
            return False
        self._costs.append(cost)
        return True


def _as_cost(value: Any) -> float:
    with suppress(TypeError, ValueError):
        if (cost := float(value)) >= 0:
            return cost
    raise ArgumentError(f"cost must return a number of at least 0, and returned {value!r:.80}")
