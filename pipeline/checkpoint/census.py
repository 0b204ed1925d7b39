"""Finding the addresses at given places of the reading order, without holding all the others.

A census keeps four bytes of each address. From those it can tell which old ranks have the wanted
ones, and by which offsets to know them when it looks at those ranks again.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.core.nesting import first_leaf
from pipeline.core.sample import ShardPass

# A destination's number, a pass and a shard. The addresses of one are neighbours in the order.
_Group = tuple[int, ...]


class Lot(NamedTuple):
    """Addresses of one shard pass that go from one old buffer to one destination."""

    destination: int
    worker: int  # the old one
    shard: ShardPass
    offsets: NDArray[np.float32]  # rounding may make neighbours equal, but never swaps them
    address: Callable[[int], Any]  # by its place in `offsets`

    @property
    def group(self) -> _Group:
        return self.destination, self.shard.pass_number, self.shard.uid


class _Wanted(NamedTuple):
    """What to look for in one group."""

    offsets: NDArray[np.float32]  # sorted
    places: Iterable[int]  # of all the addresses that have one of them
    ranks: list[int]


def reading_order(address: Any) -> tuple[int, ...]:
    """Earlier passes first, and a shard's samples together, so that their ranges can be joined."""
    shard_pass, *where = first_leaf(address)
    return shard_pass.pass_number, shard_pass.uid, *where


class Census:
    def __init__(self) -> None:
        self.totals: dict[int, int] = defaultdict(int)  # by destination
        self._offsets = array("f")
        self._lots = array("Q")  # of each: its group, its rank, and its start and size in the above

    def add(self, rank: int, lot: Lot) -> None:
        self.totals[lot.destination] += len(lot.offsets)
        self._lots.extend((*lot.group, rank, len(self._offsets), len(lot.offsets)))
        self._offsets.frombytes(lot.offsets.tobytes())

    def pick(
        self, parts: Sequence[tuple[int, range]], lots_of: Callable[[int], Iterable[Lot]]
    ) -> list[list[Any]]:
        """For each destination and range, the addresses at those places of its reading order.

        `lots_of` gives a rank's lots again. Equal addresses stand by worker, and then by rank.
        """
        totals = dict(sorted(self.totals.items()))
        firsts = dict(zip(totals, accumulate(totals.values(), initial=0), strict=False))
        places = [[firsts[destination] + n for n in part] for destination, part in parts]
        wanted = dict(self._locate(np.array(sorted(chain(*places)))))
        found: dict[_Group, list[tuple[int, Any]]] = defaultdict(list)
        for rank in sorted({rank for own in wanted.values() for rank in own.ranks}):
            for lot in lots_of(rank):
                if own := wanted.get(lot.group):
                    nearest = own.offsets.take(own.offsets.searchsorted(lot.offsets), mode="clip")
                    rows = np.flatnonzero(nearest == lot.offsets).tolist()
                    found[lot.group] += [(lot.worker, lot.address(row)) for row in rows]
        at: dict[int, Any] = {}
        for group, own in wanted.items():
            in_order = sorted(found.pop(group), key=lambda met: (reading_order(met[1]), met[0]))
            at.update(zip(own.places, (address for _, address in in_order), strict=True))
        return [[at[place] for place in part] for part in places]

    def _locate(self, places: NDArray[np.int64]) -> Iterator[tuple[_Group, _Wanted]]:
        """These sorted places count through all destinations."""
        if not len(places):
            return
        every = np.frombuffer(self._offsets, np.float32)
        lots = np.frombuffer(self._lots, np.uint64).reshape(-1, 6)
        lots = lots[np.lexsort(lots.T[2::-1])]
        # Where each group begins: among the lots, among all places, and among those asked for.
        bounds = np.flatnonzero(np.r_[True, (lots[1:, :3] != lots[:-1, :3]).any(axis=1), True])
        firsts = np.r_[0, lots[:, -1].astype(np.int64).cumsum()][bounds]
        cuts = places.searchsorted(firsts)
        for at in np.flatnonzero(np.diff(cuts)):
            own = lots[bounds[at] : bounds[at + 1]].tolist()
            offsets = np.concatenate([every[start : start + size] for *_, start, size in own])
            offsets.sort()
            wanted = np.unique(offsets[places[cuts[at] : cuts[at + 1]] - firsts[at]])
            starts = firsts[at] + offsets.searchsorted(wanted, "left")
            stops = firsts[at] + offsets.searchsorted(wanted, "right")
            theirs = chain.from_iterable(map(range, starts, stops))
            yield tuple(own[0][:3]), _Wanted(wanted, theirs, [lot[3] for lot in own])
