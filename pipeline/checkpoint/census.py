"""Finding the addresses at given places of the reading order, without holding all the others.

A census keeps four bytes of each address. From those it can tell which rows of which old ranks
hold the wanted ones, so that only those ranks are looked at again.
"""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.core.nesting import first_leaf

PASS_BITS = 44  # of a group's number. Its destination has the rest.


class Rows(NamedTuple):
    """The addresses that one old buffer gives, with what decides their order in columns."""

    worker: int
    destinations: NDArray[np.uint64]
    passes: NDArray[np.uint64]
    uids: NDArray[np.uint64]
    offsets: NDArray[np.int64]
    address: Callable[[int], Any]  # by row


def reading_order(address: Any) -> tuple[int, ...]:
    """Earlier passes first, and a shard's samples together, so that their ranges can be joined."""
    shard_pass, *where = first_leaf(address)
    return shard_pass.pass_number, shard_pass.uid, *where


class _Pile:
    """One old rank's rows. A lot, which is those of one group and shard, stands together."""

    def __init__(self, buffers: list[Rows]) -> None:
        self._buffers = buffers
        self._starts = [0, *accumulate(len(rows.offsets) for rows in buffers)]
        columns = zip(*(rows[1:-1] for rows in buffers), strict=True)
        self.destinations, passes, uids, offsets = map(np.concatenate, columns)
        groups = self.destinations << np.uint64(PASS_BITS) | passes
        # Sixteen bits sort many times as fast, and a collision only cuts a lot into several.
        self._order = (uids + passes).astype(np.uint16).argsort(kind="stable")
        self.groups, self.uids = groups[self._order], uids[self._order]
        # Rounding may make neighbours equal, but never swaps them.
        self.offsets = offsets.astype(np.float32)[self._order]

    def __getitem__(self, at: int) -> tuple[int, int, Any]:
        """Its worker, its row in the rank, and the address."""
        row = int(self._order[at])
        rows = self._buffers[number := bisect_right(self._starts, row) - 1]
        return rows.worker, row, rows.address(row - self._starts[number])


class Census:
    def __init__(self) -> None:
        self.totals: Counter[int] = Counter()  # by destination
        self._offsets = array("f")  # rank after rank
        self._ranks = [0]  # where each begins in them
        self._lots = array("Q")  # of each: its group, its shard, and where it begins in them

    def add_rank(self, buffers: list[Rows]) -> None:
        if buffers:
            pile = _Pile(buffers)
            self.totals.update(dict(enumerate(np.bincount(pile.destinations.view(int)).tolist())))
            starts = _starts_of_runs(pile.groups, pile.uids)
            lots = pile.groups[starts], pile.uids[starts], (starts + self._ranks[-1]).astype("Q")
            self._lots.frombytes(np.column_stack(lots).tobytes())
            self._offsets.frombytes(pile.offsets.tobytes())
        self._ranks.append(len(self._offsets))

    def pick(
        self, parts: Sequence[tuple[int, range]], buffers_of: Callable[[int], list[Rows]]
    ) -> list[list[Any]]:
        """For each destination and range, the addresses at those places of its reading order.

        `buffers_of` gives a rank's again. Equal addresses stand by worker, rank and row.
        """
        firsts = [0, *accumulate(self.totals[n] for n in range(len(self.totals)))]
        places = [[firsts[destination] + n for n in part] for destination, part in parts]
        located = list(self._locate(np.array(sorted(chain(*places)))))
        found = {}
        wanted = sorted(index for _, indexes in located for index in indexes)
        for rank, own in groupby(wanted, lambda index: bisect_right(self._ranks, index) - 1):
            pile = _Pile(buffers_of(rank))
            for index in own:
                worker, row, address = pile[index - self._ranks[rank]]
                found[index] = (reading_order(address), worker, rank, row), address
        at: dict[int, Any] = {}
        for theirs, indexes in located:
            in_order = sorted(map(found.pop, indexes))
            at.update(zip(theirs, (address for _, address in in_order), strict=True))
        return [[at[place] for place in part] for part in places]

    def _locate(self, places: NDArray[np.int64]) -> Iterator[tuple[Iterable[int], list[int]]]:
        """For each shard, the addresses that may be at these sorted places.

        It gives all the places that they fill, and their indexes in `_offsets`.
        """
        if not len(places):
            return
        every = np.frombuffer(self._offsets, np.float32)
        groups, uids, starts = np.frombuffer(self._lots, np.uint64).reshape(-1, 3).T
        edges, order = np.append(starts.view(int), len(every)), np.lexsort((uids, groups))
        # Where each shard begins: among the lots, among all places, and among those asked for.
        bounds = np.append(_starts_of_runs(groups[order], uids[order]), len(order))
        firsts = np.append(0, np.diff(edges)[order].cumsum())[bounds]
        cuts = places.searchsorted(firsts)
        for at in np.flatnonzero(np.diff(cuts)):
            lots = [(edges[n], edges[n + 1]) for n in order[bounds[at] : bounds[at + 1]]]
            offsets = np.concatenate([every[start:stop] for start, stop in lots])
            offsets.sort()
            wanted = np.unique(offsets[places[cuts[at] : cuts[at + 1]] - firsts[at]])
            ends = (firsts[at] + offsets.searchsorted(wanted, side) for side in ("left", "right"))
            indexes = [start + _among(every[start:stop], wanted) for start, stop in lots]
            yield chain.from_iterable(map(range, *ends)), np.concatenate(indexes).tolist()


def _starts_of_runs(groups: NDArray[np.uint64], uids: NDArray[np.uint64]) -> NDArray[np.intp]:
    return np.flatnonzero(np.append(True, (groups[1:] != groups[:-1]) | (uids[1:] != uids[:-1])))


def _among(values: NDArray[np.float32], wanted: NDArray[np.float32]) -> NDArray[np.intp]:
    """The indexes of those that are among the wanted, which are sorted."""
    return np.flatnonzero(wanted.take(wanted.searchsorted(values), mode="clip") == values)
