"""Which source of a mix comes next. Each rule depends on the count of draws, never on timing."""

from bisect import bisect_right
from collections.abc import Callable

import numpy as np

from pipeline.core.seeds import draws
from pipeline.stages.schedule import Shares


class CoinFlips:
    def __init__(self, seed: int, drawn: int) -> None:
        self._next: Callable[[], int] = draws(seed, drawn).__next__

    def set_shares(self, shares: Shares) -> None:
        self._open: list[int] = np.flatnonzero(shares).tolist()
        self._bounds = (shares[self._open].cumsum()[:-1] * 2.0**64).tolist()

    def draw(self) -> int:
        return self._open[bisect_right(self._bounds, self._next())]


class Rotation:
    """The sources that have any share, in turn."""

    def __init__(self, start: int) -> None:
        self._at = start - 1

    def set_shares(self, shares: Shares) -> None:
        self._open: list[int] = np.flatnonzero(shares).tolist()

    def draw(self) -> int:
        self._at += 1
        return self._open[self._at % len(self._open)]
