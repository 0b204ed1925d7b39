"""An evenly spread sequence of choices, which every rank can work out alone."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Shares = NDArray[np.float64]


def normalised(weights: Sequence[float] | Shares) -> Shares:
    values = np.asarray(weights, dtype=np.float64)
    # cumsum adds in one fixed order, where sum's order depends on the processor.
    return values / values.cumsum()[-1]  # type: ignore[no-any-return]


class Schedule:
    """Each draw adds every share to its credit, and charges one to the largest.

    So no choice is ever more than about one draw from its share.
    """

    def __init__(self, shares: Shares, head_start: int = 0) -> None:
        self.credits = np.zeros(len(shares))
        self.set_shares(shares)
        for _ in range(head_start):
            self.draw()

    def set_shares(self, shares: Shares) -> None:
        self._shares = shares
        self._closed = None if shares.all() else np.where(shares > 0, 0.0, -np.inf)

    def draw(self) -> int:
        credits = self.credits
        credits += self._shares
        choice = int((credits if self._closed is None else credits + self._closed).argmax())
        credits[choice] -= 1
        return choice
