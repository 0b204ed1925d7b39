"""Rules that choose a mix's next source. They depend on the draw count, and never on timing."""

from bisect import bisect_right
from itertools import islice, tee

import numpy as np

from pipeline.base.seeds import draws
from pipeline.stages.round_robin import Shares


class CoinFlips:
    """Draws each source at random, with its share as the probability."""

    def __init__(self, seed: int, drawn: int) -> None:
        self._numbers = draws(seed, drawn)

    def set_shares(self, shares: Shares) -> None:
        self._active: list[int] = np.flatnonzero(shares).tolist()
        self._bounds = (shares[self._active].cumsum()[:-1] * 2.0**64).tolist()

    def draw(self) -> int:
        return self._active[bisect_right(self._bounds, next(self._numbers))]

    def peek(self, count: int) -> list[int]:
        self._numbers, ahead = tee(self._numbers)
        return [self._active[bisect_right(self._bounds, number)] for number in islice(ahead, count)]


class Rotation:
    """Takes the sources in turn, and skips those whose share is 0."""

    def __init__(self, start: int) -> None:
        self._at = start - 1

    def set_shares(self, shares: Shares) -> None:
        self._active: list[int] = np.flatnonzero(shares).tolist()

    def draw(self) -> int:
        self._at += 1
        return self._active[self._at % len(self._active)]

    def peek(self, count: int) -> list[int]:
        return [self._active[(self._at + step) % len(self._active)] for step in range(1, count + 1)]
