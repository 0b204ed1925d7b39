"""Chooses the samples whose costs best fill the room that is left in a batch."""

import math
from collections.abc import Sequence

_STEPS = 1 << 14  # a room of up to this many tokens is filled exactly
# The search stops once one cost, or several, leave no more than this share of the budget unused.
_LEFT_BY_ONE, _LEFT_BY_SEVERAL = 0.01, 0.002


def room_to_choose(costs: Sequence[float]) -> float:
    """Estimates the room above which some subset of the costs nearly always fits closely.

    A sum of n costs lies between n times the smallest cost and n times the largest. The more alike
    the costs are, the larger n must be before that range overlaps the range for n + 1.
    """
    least, most = min(costs), max(costs)
    needed = 2 * least / (most - least) if most > least else 1  # doubled, as extremes are rare
    return most * max(1, min(needed, len(costs) / 4))


def best_fill(costs: Sequence[float], room: float, budget: float) -> list[int]:
    """Returns the positions of costs that add up to nearly `room`, and never to more.

    It prefers one cost that fits well to several that fit exactly. Exact fits use up the small
    costs, and a buffer with only large costs left cannot fill a batch.
    """
    fitting = [at for at, cost in enumerate(costs) if 0 < cost <= room]
    if not fitting:
        return []
    largest = max(fitting, key=costs.__getitem__)
    if room - costs[largest] <= _LEFT_BY_ONE * budget:
        return [largest]
    # Division by a power of two is exact, and costs are rounded up, so the sum never exceeds room.
    unit = 2.0 ** math.ceil(math.log2(room / _STEPS))
    steps = [math.ceil(costs[at] / unit) for at in fitting]
    enough = math.ceil((room - _LEFT_BY_SEVERAL * budget) / unit)
    return [fitting[at] for at in _subset_sum(steps, int(room / unit), enough)]


def _subset_sum(numbers: Sequence[int], most: int, enough: int) -> list[int]:
    """Returns the positions of the numbers that have the largest sum up to `most`.

    It prefers early numbers, and stops looking once a sum reaches `enough`.
    """
    # Bit s of sums[n] is set if some of the first n numbers add up to s.
    sums, mask = [1], (2 << most) - 1
    for number in numbers:
        sums.append((sums[-1] | sums[-1] << number) & mask)
        if sums[-1].bit_length() > enough:
            break
    total, chosen = sums[-1].bit_length() - 1, []
    for at in reversed(range(len(sums) - 1)):
        if not sums[at] >> total & 1:
            chosen.append(at)
            total -= numbers[at]
    return chosen[::-1]
