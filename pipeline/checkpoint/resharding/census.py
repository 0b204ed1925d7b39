"""Finds the addresses at given positions in the reading order, without holding all addresses.

A census keeps four bytes for each address: its offset, as a float32. That is enough to work out
which rows of which old ranks hold the wanted addresses. Only those ranks are then decoded again.

A "group" is a destination and a pass, packed into one number. A "run" is a sequence of one rank's
rows that have the same group and shard.
"""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.base.batch_address import first_leaf

PASS_BITS = 44  # the low bits of a group hold the pass, and the high bits the destination


class Rows(NamedTuple):
    """The addresses from one old buffer, with their sort keys as arrays."""

    worker: int
    destinations: NDArray[np.uint64]
    passes: NDArray[np.uint64]
    uids: NDArray[np.uint64]
    offsets: NDArray[np.int64]
    address: Callable[[int], Any]  # returns the address in a row


def reading_order(address: Any) -> tuple[int, ...]:
    """Sorts by pass, shard and offset, so that neighbouring samples are read together."""
    shard_pass, *where = first_leaf(address)
    return shard_pass.pass_number, shard_pass.uid, *where


class _RankRows:
    """One old rank's rows, sorted into runs."""

    def __init__(self, buffers: list[Rows]) -> None:
        self._buffers = buffers
        self._starts = [0, *accumulate(len(rows.offsets) for rows in buffers)]
        columns = zip(*(rows[1:-1] for rows in buffers), strict=True)
        self.destinations, passes, uids, offsets = map(np.concatenate, columns)
        groups = self.destinations << np.uint64(PASS_BITS) | passes
        # A 16-bit key sorts many times as fast. A collision only splits a run into several.
        self._order = (uids + passes).astype(np.uint16).argsort(kind="stable")
        self.groups, self.uids = groups[self._order], uids[self._order]
        # Rounding may make neighbouring offsets equal, but never swaps them.
        self.offsets = offsets.astype(np.float32)[self._order]

    def __getitem__(self, at: int) -> tuple[int, int, Any]:
        """Returns the worker, the unsorted row number and the address at a sorted position."""
        row = int(self._order[at])
        rows = self._buffers[number := bisect_right(self._starts, row) - 1]
        return rows.worker, row, rows.address(row - self._starts[number])


class Census:
    def __init__(self) -> None:
        self.totals: Counter[int] = Counter()  # by destination
        self._offsets = array("f")  # all ranks' offsets, concatenated
        self._ranks = [0]  # where each rank starts in `_offsets`
        self._runs = array("Q")  # for each run: its group, its shard, and its start in `_offsets`

    def add_rank(self, buffers: list[Rows]) -> None:
        if buffers:
            rows = _RankRows(buffers)
            self.totals.update(dict(enumerate(np.bincount(rows.destinations.view(int)).tolist())))
            starts = _starts_of_runs(rows.groups, rows.uids)
            runs = rows.groups[starts], rows.uids[starts], (starts + self._ranks[-1]).astype("Q")
            self._runs.frombytes(np.column_stack(runs).tobytes())
            self._offsets.frombytes(rows.offsets.tobytes())
        self._ranks.append(len(self._offsets))

    def pick(
        self, parts: Sequence[tuple[int, range]], buffers_of: Callable[[int], list[Rows]]
    ) -> list[list[Any]]:
        """Returns, for each (destination, range), the addresses at those sorted positions.

        Each destination's addresses are sorted by `reading_order`. Ties are broken by worker, rank
        and row. `buffers_of(rank)` must return the rows that `add_rank` got for that rank.
        """
        firsts = [0, *accumulate(self.totals[n] for n in range(len(self.totals)))]
        places = [[firsts[destination] + n for n in part] for destination, part in parts]
        located = list(self._locate(np.array(sorted(chain(*places)))))
        found = {}
        wanted = sorted(index for _, indexes in located for index in indexes)
        for rank, own in groupby(wanted, lambda index: bisect_right(self._ranks, index) - 1):
            rows = _RankRows(buffers_of(rank))
            for index in own:
                worker, row, address = rows[index - self._ranks[rank]]
                found[index] = (reading_order(address), worker, rank, row), address
        at: dict[int, Any] = {}
        for filled, indexes in located:
            in_order = sorted(map(found.pop, indexes))
            at.update(zip(filled, (address for _, address in in_order), strict=True))
        return [[at[place] for place in part] for part in places]

    def _locate(self, places: NDArray[np.int64]) -> Iterator[tuple[Iterable[int], list[int]]]:
        """Yields, shard by shard, the candidates for these sorted positions.

        Rounded offsets can be equal, so a position may have several candidates. Each result has all
        the positions that the candidates occupy, and their indexes in `_offsets`.
        """
        if not len(places):
            return
        every = np.frombuffer(self._offsets, np.float32)
        groups, uids, starts = np.frombuffer(self._runs, np.uint64).reshape(-1, 3).T
        edges, order = np.append(starts.view(int), len(every)), np.lexsort((uids, groups))
        # Where each shard starts: among the runs, among all positions, and among the wanted ones.
        bounds = np.append(_starts_of_runs(groups[order], uids[order]), len(order))
        firsts = np.append(0, np.diff(edges)[order].cumsum())[bounds]
        cuts = places.searchsorted(firsts)
        for at in np.flatnonzero(np.diff(cuts)):
            runs = [(edges[n], edges[n + 1]) for n in order[bounds[at] : bounds[at + 1]]]
            offsets = np.concatenate([every[start:stop] for start, stop in runs])
            offsets.sort()
            wanted = np.unique(offsets[places[cuts[at] : cuts[at + 1]] - firsts[at]])
            ends = (firsts[at] + offsets.searchsorted(wanted, side) for side in ("left", "right"))
            indexes = [start + _among(every[start:stop], wanted) for start, stop in runs]
            yield chain.from_iterable(map(range, *ends)), np.concatenate(indexes).tolist()


def _starts_of_runs(groups: NDArray[np.uint64], uids: NDArray[np.uint64]) -> NDArray[np.intp]:
    return np.flatnonzero(np.append(True, (groups[1:] != groups[:-1]) | (uids[1:] != uids[:-1])))


def _among(values: NDArray[np.float32], wanted: NDArray[np.float32]) -> NDArray[np.intp]:
    """Returns the indexes of the values that occur in `wanted`, which must be sorted."""
    return np.flatnonzero(wanted.take(wanted.searchsorted(values), mode="clip") == values)
