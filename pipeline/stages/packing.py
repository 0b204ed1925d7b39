"""Chooses the samples of a packed batch, from their costs alone."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import add, le, truediv

Costs = tuple[float, ...]  # one for each budget

# A search looks at only so many of the oldest samples, so that a large buffer does not slow it.
_SEARCHED = 200
_COMPARED = 16  # samples for one place in a batch, if the first may not suit another budget
# The most samples in a batch. Without a cap, samples that cost nothing would never complete one.
_MOST_SAMPLES = 100_000
_STEPS = 1 << 14  # a room of up to this many tokens is filled exactly
# The search stops once one cost, or several, leave no more than this share of the budget unused.
_LEFT_BY_ONE = 0.01
_LEFT_BY_SEVERAL = 0.002


class _BatchBudget:
    """One budget, and the waiting samples that use any of it."""

    def __init__(self, number: int, size: float) -> None:
        self.number = number
        self.size = size
        self.by_age: OrderedDict[int, float] = OrderedDict()  # each slot's cost
        self._by_cost: list[tuple[float, int]] = []  # with negated slots, so the oldest is last

    def add(self, slot: int, cost: float) -> None:
        self.by_age[slot] = cost
        insort(self._by_cost, (cost, -slot))

    def discard(self, slot: int) -> None:
        if slot in self.by_age:
            del self._by_cost[bisect_left(self._by_cost, (self.by_age.pop(slot), -slot))]

    def largest(self, most: float) -> Iterator[int]:
        """Yields the few largest slots that cost at most so much, the largest first."""
        stop = bisect_right(self._by_cost, (most, math.inf))
        for at in reversed(range(max(0, stop - _COMPARED), stop)):
            yield -self._by_cost[at][1]

    def room_to_choose(self) -> float:
        """Estimates the room above which some subset of the costs nearly always fits closely.

        A sum of n costs lies between n times the smallest cost and n times the largest. The more
        alike they are, the larger n must be before that range overlaps the range for n + 1.
        """
        (least, _), (most, _) = self._by_cost[0], self._by_cost[-1]
        needed = 2 * least / (most - least) if most > least else 1  # doubled, as extremes are rare
        return most * max(1, min(needed, min(len(self.by_age), _SEARCHED) / 4))


class Packer:
    """Each choice depends only on the waiting costs and their order, as a resume has no more."""

    def __init__(self, sizes: Costs) -> None:
        self._sizes = sizes
        self._budgets = [_BatchBudget(number, size) for number, size in enumerate(sizes)]
        self.waiting: OrderedDict[int, Costs] = OrderedDict()  # by slot, the oldest first
        self._load: Costs = ()  # of the current batch
        self._length = 0

    def add(self, slot: int, costs: Costs) -> None:
        self.waiting[slot] = costs
        for budget, cost in zip(self._budgets, costs, strict=True):
            if cost or not any(costs):
                budget.add(slot, cost)

    @property
    def fill(self) -> float:
        """The share that the current batch uses of its fullest budget."""
        return max(load / size for load, size in zip(self._load, self._sizes, strict=True))

    def next_batch(self) -> Iterator[list[int]]:
        """Yields the slots of one batch, a few at a time. In between, the caller adds others."""
        self._load = (0.0,) * len(self._sizes)
        self._length = 0
        demand = list(map(math.fsum, zip(*islice(self.waiting.values(), _SEARCHED), strict=True)))
        # Always take the oldest sample, so that no sample waits for more than `buffer` batches.
        yield self._take([next(iter(self.waiting))])
        # The budget that the waiting samples need most of is the one to fill in every batch.
        for budget in sorted(self._budgets, key=lambda own: -demand[own.number] / own.size):
            yield from self._fill(budget)

    def _fill(self, budget: _BatchBudget) -> Iterator[list[int]]:
        # A batch fits only one sample of over half the budget. Take one if possible, or such
        # samples would pile up in the buffer.
        largest = self._largest_in(budget)
        if largest is not None and budget.by_age[largest] > budget.size / 2:
            yield self._take([largest])
        # Continue in order of age, but leave as much room as `_best_fill` needs for a close fit.
        while budget.by_age and self._length < _MOST_SAMPLES:
            slot = self._next_in(budget)
            load = self._load[budget.number] + budget.by_age[slot]
            if load + budget.room_to_choose() > budget.size or not self._fits(slot):
                break
            yield self._take([slot])
        yield self._take(self._best_fill(budget))

    def _next_in(self, budget: _BatchBudget) -> int:
        """Returns the oldest sample, or one of the next if it keeps the budgets more level."""
        if len(self._sizes) == 1:
            return next(iter(budget.by_age))

        def unevenness(slot: int) -> float:
            shares = list(map(truediv, map(add, self._load, self.waiting[slot]), self._sizes))
            return math.fsum(abs(share - shares[budget.number]) for share in shares)

        return min(islice(budget.by_age, _COMPARED), key=unevenness)

    def _fits(self, slot: int) -> bool:
        return all(map(le, map(add, self._load, self.waiting[slot]), self._sizes))

    def _largest_in(self, budget: _BatchBudget) -> int | None:
        room = budget.size - self._load[budget.number]
        for slot in budget.largest(room):
            if budget.by_age[slot] and self._fits(slot):
                return slot
        return None

    def _take(self, slots: Iterable[int]) -> list[int]:
        """Adds to the batch those of the slots that fit, and returns them."""
        taken = []
        for slot in filter(self._fits, slots):
            self._load = tuple(map(add, self._load, self.waiting.pop(slot)))
            for budget in self._budgets:
                budget.discard(slot)
            taken.append(slot)
        self._length += len(taken)
        return taken

    def _best_fill(self, budget: _BatchBudget) -> list[int]:
        """Returns slots that nearly fill this budget. Together, they may be too much for another.

        It prefers one cost that fits well to several that fit exactly. Exact fits use up the small
        costs, and a buffer with only large costs left cannot fill a batch.
        """
        room, costs = budget.size - self._load[budget.number], budget.by_age
        if room <= 0:
            return []
        largest = self._largest_in(budget)
        if largest is not None and room - costs[largest] <= _LEFT_BY_ONE * budget.size:
            return [largest]
        slots = [slot for slot in islice(costs, _SEARCHED) if 0 < costs[slot] <= room]
        fitting = list(filter(self._fits, slots))
        if largest is not None and largest not in fitting:
            fitting.append(largest)
        # Division by a power of two is exact, and costs are rounded up, so the sum stays in room.
        unit = 2.0 ** math.ceil(math.log2(room / _STEPS))
        steps = [math.ceil(costs[slot] / unit) for slot in fitting]
        enough = math.ceil((room - _LEFT_BY_SEVERAL * budget.size) / unit)
        return [fitting[at] for at in _subset_sum(steps, int(room / unit), enough)]


def _subset_sum(terms: Sequence[int], most: int, enough: int) -> list[int]:
    """Returns the positions of the terms that have the largest sum up to `most`.

    It prefers early terms, and stops looking once a sum reaches `enough`.
    """
    # Bit s of sums[n] is set if some of the first n terms add up to s.
    sums = [1]
    mask = (2 << most) - 1
    for term in terms:
        sums.append((sums[-1] | sums[-1] << term) & mask)
        if sums[-1].bit_length() > enough:
            break
    total = sums[-1].bit_length() - 1
    chosen = []
    for at in reversed(range(len(sums) - 1)):
        if not sums[at] >> total & 1:
            chosen.append(at)
            total -= terms[at]
    return chosen[::-1]
