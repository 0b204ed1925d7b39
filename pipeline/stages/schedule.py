"""An evenly spread sequence of choices, which every rank can work out alone."""

from collections.abc import Sequence
from copy import deepcopy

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
    `in_hands` is quicker still when all shares are small: it takes the largest few at once.
    """

    def __init__(self, shares: Shares, head_start: int = 0, in_hands: bool = False) -> None:
        self._in_hands = in_hands
        self._rates = np.zeros(len(shares), np.int64)
        self.load_state_dict([0] * len(shares))
        self.set_shares(shares)
        for _ in range(head_start):
            self.draw()

    @property
    def credits(self) -> list[int]:
        return list((self._credits - self._effect_of(self._planned)).tolist())

    @property
    def hand(self) -> list[int]:
        """The draws decided already, the next one last. With `credits`, the whole state."""
        return self._planned[len(self._planned) // self._hand_size * self._hand_size :]

    def load_state_dict(self, credits: Sequence[int], hand: Sequence[int] = ()) -> None:
        self._planned = [choice for choice in hand if self._rates[choice]]
        self._credits = np.array(credits, np.int64) + self._effect_of(self._planned)
        self._run = 1

    def _effect_of(self, draws: Sequence[int]) -> NDArray[np.int64]:
        counts = np.bincount(np.array(draws, np.int64), minlength=len(self._rates))
        effect: NDArray[np.int64] = self._rates * len(draws) - counts * self._rates.sum()
        return effect

    def set_shares(self, shares: Shares) -> None:
        self.load_state_dict(self.credits)
        self._rates = np.ceil(shares * _ONE_DRAW).astype(np.int64)
        # Within a hand, no credit grows by more than half a draw.
        self._hand_size = max(1, int(0.5 / shares.max())) if self._in_hands else 1

    def draw(self) -> int:
        if not self._planned:
            self._plan()
        return self._planned.pop()

    def peek(self, count: int) -> list[int]:
        twin = deepcopy(self)
        return [twin.draw() for _ in range(count)]

    def _plan(self) -> None:
        choices, size = np.flatnonzero(self._rates), self._hand_size
        credits, cost = self._credits[choices], int(self._rates.sum())
        rates, run = self._rates[choices] * size, []
        for _ in range(-(-self._run // size)):
            credits += rates
            largest = credits.argmax() if size == 1 else (-credits).argsort(kind="stable")[:size]
            credits[largest] -= cost
            run.append(largest)
        self._credits[choices] = credits
        self._planned = choices[np.ravel(run)[::-1]].tolist()
        self._run = min(2 * self._run, _LONGEST_RUN)
