"""Which of some costs fill a given room best."""

import math
from collections.abc import Sequence

_STEPS = 1 << 14  # a room of up to this many tokens is filled exactly
_LEFT_BY_ONE, _LEFT_BY_SEVERAL = 0.01, 0.002  # shares of the budget that are not worth a search


def room_to_choose(costs: Sequence[float]) -> float:
    """From about this room on, some of the costs fill any room.

    Sums of n costs lie between n times the least and n times the most. The more alike the costs
    are, the more of them it takes to close the gap to the sums of n + 1.
    """
    least, most = min(costs), max(costs)
    needed = 2 * least / (most - least) if most > least else 1  # twice, as the extremes are rare
    return most * max(1, min(needed, len(costs) / 4))


def best_fill(costs: Sequence[float], room: float, budget: float) -> list[int]:
    """The places of costs that add up to nearly `room`, and never to more.

    One cost that fits well is preferred to several that fit exactly. Exact fits use up the small
    costs, and a buffer that has only large ones left fills no batch.
    """
    fitting = [at for at, cost in enumerate(costs) if 0 < cost <= room]
    if not fitting:
        return []
    largest = max(fitting, key=costs.__getitem__)
    if room - costs[largest] <= _LEFT_BY_ONE * budget:
        return [largest]
    # A power of two divides without an error, and costs round up, so the sum is never too high.
    unit = 2.0 ** math.ceil(math.log2(room / _STEPS))
    steps = [math.ceil(costs[at] / unit) for at in fitting]
    enough = math.ceil((room - _LEFT_BY_SEVERAL * budget) / unit)
    return [fitting[at] for at in _subset_sum(steps, int(room / unit), enough)]


def _subset_sum(numbers: Sequence[int], most: int, enough: int) -> list[int]:
    """The places of the numbers with the largest sum up to `most`. Early ones are preferred."""
    sums, mask = [1], (2 << most) - 1  # bit s of sums[n]: some of the first n numbers add up to s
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
