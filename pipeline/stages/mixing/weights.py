"""The weights of a mix: computed from source sizes, or changing over time."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.base.arguments import known_names, number
from pipeline.base.errors import ArgumentError
from pipeline.stages.round_robin import Shares

Weight = float | Sequence[tuple[float, float]]


def weights_by_size(
    sizes: Mapping[str, float],
    *,
    multipliers: Mapping[str, float] | None = None,
    temperature: float = 1.0,
) -> dict[str, float]:
    """Returns weights for `mix` from the sizes of the sources.

    Each weight is proportional to `size ** (1 / temperature) * multiplier`. They add up to 1.

    Args:
        sizes: A dict of `{name: number of samples}`.
        multipliers: A dict of `{name: factor}`. A name that is left out has the factor 1.
        temperature: 1 keeps the natural proportions, and `math.inf` makes the sources equal.

    Example:
        >>> wp.weights_by_size({"web": 900, "art": 100}, multipliers={"art": 9})
        {'web': 0.5, 'art': 0.5}
    """
    multipliers = multipliers or {}
    known_names("multipliers", multipliers, sizes)
    counts = [number(f"The size of {name!r}", size) for name, size in sizes.items()]
    weights = {
        name: weight * number(f"The multiplier of {name!r}", multipliers.get(name, 1))
        for name, weight in zip(sizes, tempered(counts, temperature), strict=True)
    }
    total = math.fsum(weights.values())
    if not total:
        raise ArgumentError(f"The weights of {list(sizes)} are all zero")
    return {name: weight / total for name, weight in weights.items()}


def tempered(counts: Sequence[float], temperature: float) -> list[float]:
    """Returns weights that are proportional to `count ** (1 / temperature)`."""
    power = 1 / number("temperature", temperature, 1e-3, math.inf)
    if power == 1:
        return list(counts)
    largest = max(counts, default=0)
    # Round the result, because machines may differ in the last bit of a power and ranks must agree.
    return [float(f"{(count / largest) ** power:.10g}") if count else 0.0 for count in counts]


class WeightCurves:
    """Each source's weight as a piecewise-linear function of a clock, flat beyond its ends."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self.points = {name: _points(name, weight) for name, weight in weights.items()}
        self._times = sorted({time for points in self.points.values() for time, _ in points})
        columns = []
        for points in self.points.values():
            times, values = np.transpose(points)
            columns.append(np.interp(self._times, times, values))
        self._table = np.column_stack(columns)  # a row for each time, and a column for each source
        for time, row in zip(self._times, self._table, strict=True):
            if not row.any():
                when = f" at {time:g}" if len(self._times) > 1 else ""
                raise ArgumentError(f"The weights of {list(weights)} are all zero{when}")
        self.constant = bool((self._table == self._table[0]).all())

    def next_point(self, clock: float) -> float:
        """Returns the clock of the first point that is at least half a draw ahead."""
        return next((time for time in self._times if time >= clock + 0.5), math.inf)

    def at(self, clock: float) -> Shares:
        after = bisect_right(self._times, clock)
        before = max(after - 1, 0)
        weights: Shares = self._table[before].copy()
        if 0 < after < len(self._times):
            part = (clock - self._times[before]) / (self._times[after] - self._times[before])
            weights += (self._table[after] - weights) * part
        return weights


def _points(name: str, weight: Any) -> list[list[float]]:
    what = f"The weight of {name!r}"
    if not isinstance(weight, (list, tuple)):
        return [[0.0, number(what, weight)]]
    if not weight or not all(isinstance(p, (list, tuple)) and len(p) == 2 for p in weight):
        raise ArgumentError(f"{what} must be a number or a list of (clock, weight) points")
    points = [[number(f"A clock of {name!r}", time), number(what, value)] for time, value in weight]
    times = [time for time, _ in points]
    if times != sorted(set(times)):
        raise ArgumentError(f"The clocks in the schedule of {name!r} must increase: {times}")
    return points
