"""An evenly spread sequence of weighted choices, which every rank can compute on its own."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
from numpy.typing import NDArray

Shares = NDArray[np.float64]

_ONE_DRAW = 1 << 40  # in credits: fine enough for tiny shares, and far from overflowing an int64
_LONGEST_RUN = 128  # runs start short and double, because new shares discard the planned draws


def normalised(weights: Sequence[float] | Shares) -> Shares:
    values = np.asarray(weights, dtype=np.float64)
    # cumsum adds in a fixed order. The order in sum, and so its rounding, depends on the processor.
    return values / values.cumsum()[-1]  # type: ignore[no-any-return]


class WeightedRoundRobin:
    """A smooth weighted round robin.

    Each draw adds every choice's share to its credit. The choice with the largest credit wins, and
    its credit falls by one draw. So no choice is ever more than about one draw from its share.

    Draws are planned in runs, which is several times quicker. Credits are integers, so the length
    of a run does not affect the result. With `in_blocks`, the few largest credits win together, as
    a block. That is quicker still when all shares are small.
    """

    def __init__(self, shares: Shares, head_start: int = 0, in_blocks: bool = False) -> None:
        self._in_blocks = in_blocks
        self._rates = np.zeros(len(shares), np.int64)
        self.load_state_dict([0] * len(shares))
        self.set_shares(shares)
        for _ in range(head_start):
            self.draw()

    @property
    def credits(self) -> NDArray[np.int64]:
        """The credits after the last `draw`, without the effect of draws that are only planned."""
        return self._credits - self._effect_of(self._planned)

    @property
    def rest_of_block(self) -> list[int]:
        """The current block's remaining draws, the next one last. Save them with `credits`."""
        in_whole_blocks = len(self._planned) // self._block_size * self._block_size
        return self._planned[in_whole_blocks:]

    def load_state_dict(self, credits: Sequence[int], rest_of_block: Sequence[int] = ()) -> None:
        self._planned = [choice for choice in rest_of_block if self._rates[choice]]
        self._credits = np.array(credits, np.int64) + self._effect_of(self._planned)
        self._run = 1

    def _effect_of(self, draws: Sequence[int]) -> NDArray[np.int64]:
        counts = np.bincount(np.array(draws, np.int64), minlength=len(self._rates))
        effect: NDArray[np.int64] = self._rates * len(draws) - counts * self._rates.sum()
        return effect

    def set_shares(self, shares: Shares) -> None:
        self.load_state_dict(self.credits.tolist())
        self._rates = np.ceil(shares * _ONE_DRAW).astype(np.int64)
        # Within a block, no credit grows by more than half a draw.
        self._block_size = max(1, int(0.5 / shares.max())) if self._in_blocks else 1

    def draw(self) -> int:
        if not self._planned:
            self._plan()
        return self._planned.pop()

    def peek(self, count: int) -> list[int]:
        twin = deepcopy(self)
        return [twin.draw() for _ in range(count)]

    def _plan(self) -> None:
        size = self._block_size
        choices = np.flatnonzero(self._rates)
        credits = self._credits[choices]
        rates = self._rates[choices] * size
        cost = int(self._rates.sum())
        run = []
        for _ in range(0, self._run, size):
            credits += rates
            largest = credits.argmax() if size == 1 else (-credits).argsort(kind="stable")[:size]
            credits[largest] -= cost
            run.append(largest)
        self._credits[choices] = credits
        self._planned = choices[np.ravel(run)[::-1]].tolist()
        self._run = min(2 * self._run, _LONGEST_RUN)
