"""The order of shards in a pass, which is computed from their names."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.core.seeds import derive

Keys = NDArray[np.uint64]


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
