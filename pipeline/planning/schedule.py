"""An evenly spread sequence of choices, which every rank can work out alone."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Shares = NDArray[np.float64]

_ONE_DRAW = 1 << 40
_LONGEST_RUN = 128


def normalised(weights: Sequence[float] | Shares) -> Shares:
    values = np.asarray(weights, dtype=np.float64)
    # cumsum adds in one fixed order, where sum's order depends on the processor.
    return values / values.cumsum()[-1]  # type: ignore[no-any-return]


class Schedule:
    """Each draw adds every share to its credit, and charges one draw to the largest.

    So no choice is ever more than about one draw from its share. Draws are planned in runs, which
    is several times quicker. Credits are whole numbers, so where a run ends makes no difference.
    """

    def __init__(self, shares: Shares, head_start: int = 0) -> None:
        self._rates = np.zeros(len(shares), np.int64)
        self.credits = [0] * len(shares)
        self.set_shares(shares)
        for _ in range(head_start):
            self.draw()

    @property
    def credits(self) -> list[int]:
        undone = np.bincount(np.array(self._planned, np.int64), minlength=len(self._rates))
        now = self._credits - self._rates * len(self._planned) + undone * self._rates.sum()
        return list(now.tolist())

    @credits.setter
    def credits(self, values: Sequence[int]) -> None:
        self._credits = np.array(values, np.int64)  # as of the end of the plan
        self._planned: list[int] = []  # the next draw is last
        self._run = 1

    def set_shares(self, shares: Shares) -> None:
        self.credits = self.credits
        self._rates = np.ceil(shares * _ONE_DRAW).astype(np.int64)

    def draw(self) -> int:
        if not self._planned:
            self._plan()
        return self._planned.pop()

    def _plan(self) -> None:
        choices = np.flatnonzero(self._rates)
        credits, rates, cost = self._credits[choices], self._rates[choices], self._rates.sum()
        run = []
        for _ in range(self._run):
            credits += rates
            run.append(largest := credits.argmax())
            credits[largest] -= cost
        self._credits[choices] = credits
        self._planned = choices[run[::-1]].tolist()
        self._run = min(2 * self._run, _LONGEST_RUN)
