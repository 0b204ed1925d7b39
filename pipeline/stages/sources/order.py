"""The orders in which a source yields its shards or their slices."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pipeline.base.seeds import derive

Keys = NDArray[np.uint64]

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
# Changing either of these changes the order of slices, on which saved states rely.
_STEPS_TRIED = 128  # on each side of the golden step
_SHUFFLED_TOGETHER = 64  # consecutive places of a `SpreadOrder`


def short_names(urls: Iterable[str]) -> list[str]:
    """Returns a distinct name for each URL, which stays the same if the dataset is moved.

    This is the file name. If that is already taken, the folder is added, and then a number.
    """
    names: list[str] = []
    uses: Counter[str] = Counter()
    for url in urls:
        parts = url.rsplit("/", 2)
        name = "/".join(parts[-2:]) if parts[-1] in uses else parts[-1]
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
    return names


def name_hashes(names: Sequence[str]) -> Keys:
    return np.fromiter(map(derive, names), dtype=np.uint64, count=len(names))


def sort_keys(hashes: Keys, seed: int) -> Keys:
    """Returns a random key for each hash. Sorting by these keys shuffles the shards.

    Adding or removing a shard does not change the relative order of the others. The mixing steps
    are SplitMix64's finaliser (Steele, Lea and Flood 2014).
    """
    keys = hashes ^ np.uint64(seed)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Keys = keys ^ (keys >> np.uint64(31))
    return mixed


@lru_cache(maxsize=1024)
def golden_step(count: int) -> int:
    """Returns a step that visits each of `count` places in a circle once.

    It is near the golden ratio of the circle, so any stretch of the visits is spread evenly. The
    very nearest step may be close to a fraction such as 34/55, and would then return to the same 55
    spots again and again.
    """
    ideal = round(count * _GOLDEN_RATIO)
    near = range(max(1, ideal - _STEPS_TRIED), ideal + _STEPS_TRIED)
    steps = [step for step in near if step <= count and math.gcd(step, count) == 1]
    return min(steps, key=lambda step: (_largest_quotient(step, count), abs(step - ideal)))


def _largest_quotient(step: int, count: int) -> int:
    """Returns the largest term in the continued fraction of step / count. Small is even."""
    largest = 0
    while step:
        largest = max(largest, count // step)
        step, count = count % step, step
    return largest


def spread(count: int) -> Iterator[int]:
    """Yields the numbers below `count`, such that the first few come from all over the range."""
    step = golden_step(count)
    for visit in range(count):
        yield (count // 2 + visit * step) % count


class SpreadOrder:
    """A seeded order of the numbers below `count`, in which any place can be looked up at once.

    It takes golden steps, but shuffles each few of them. Otherwise a reader that takes every n-th
    number would, for some n, creep through the range in tiny steps.
    """

    def __init__(self, count: int, seed: int) -> None:
        self._count = count
        self._seed = seed
        self._step = golden_step(count)
        self._block = -1  # the block whose order is in `_shuffled`
        self._shuffled: list[int] = []

    def __getitem__(self, place: int) -> int:
        block, within = divmod(place, _SHUFFLED_TOGETHER)
        first = place - within
        if block != self._block:
            numbers = np.arange(min(_SHUFFLED_TOGETHER, self._count - first), dtype=np.uint64)
            keys = sort_keys(numbers, derive(self._seed, block))
            self._block = block
            self._shuffled = keys.argsort(kind="stable").tolist()
        return (self._seed + (first + self._shuffled[within]) * self._step) % self._count
