"""The order of shards in a pass, and the names that it is made from."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.core.seeds import derive

Keys = NDArray[np.uint64]


def short_names(urls: Iterable[str]) -> list[str]:
    """Distinct names that survive a move: the file's own, with its folder if that is taken."""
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
    """Keys whose sorted order is a shuffle that a shard more or less does not disturb.

    The mixing steps are SplitMix64's finaliser (Steele, Lea and Flood 2014).
    """
    keys = hashes ^ np.uint64(seed)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Keys = keys ^ (keys >> np.uint64(31))
    return mixed
