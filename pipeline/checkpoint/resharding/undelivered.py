"""Collects the items that the old readers had not delivered, and finds a new rank's share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.batch_address import first_leaf
from pipeline.base.sample import ShardSlice
from pipeline.chain.position import Position
from pipeline.checkpoint.resharding.census import Census, Rows
from pipeline.checkpoint.stored_buffers import Columns

_NOWHERE = 0  # the destination number for shards whose source is gone


class Destination(NamedTuple):
    """The buffer through which an item re-enters the chain, and the item's epoch."""

    epoch: int
    stage: str = ""  # empty for samples whose source is gone
    buffer: str = ""


# Maps a held item to destinations, each with the addresses to put there. A batch from several
# sources may have several destinations.
Readmit = Callable[[Any], list[tuple[Destination, list[Any]]]]


class Held(NamedTuple):
    """One buffer of one old reader."""

    worker: int  # -1 for items that a split had not assigned yet
    addresses: Sequence[Any]
    readmit: Readmit


class Outstanding:
    """The undelivered items of all old ranks.

    To save memory, it holds only one old rank's addresses at a time. So `assign` asks again for
    some of the buffers that `count` has seen.
    """

    def __init__(self) -> None:
        self._census = Census()
        self._numbers: dict[Destination, int] = {}
        self._of_shards: set[int] = set()
        self._first_seen: dict[int, tuple[int, int, int]] = {}
        self._sequence = count()

    def count(self, rank: int, buffers: Iterable[Held]) -> None:
        """Adds one old rank's buffers. Call it for each rank in order, starting at 0."""
        self._census.add_rank(self._rows(rank, buffers))

    @property
    def orphans(self) -> int:
        """The number of held samples whose source is gone."""
        return sum(self._census.totals[n] for to, n in self._numbers.items() if not to.stage)

    def assign(
        self, position: Position, buffers_of: Callable[[int], Iterable[Held]]
    ) -> Iterator[tuple[int, Destination, list[Any]]]:
        """Yields (worker, destination, addresses) for this rank, latest epoch first."""
        order = sorted(
            (-to.epoch, self._first_seen[number], number, to)
            for to, number in self._numbers.items()
            if to.stage
        )
        readers, takers, parts = position.workers * position.world_size, [], []
        for shift, (*_, number, to) in enumerate(order):
            for worker in range(position.workers):
                reader = (worker * position.world_size + position.rank + shift) % readers
                takers.append((worker, to))
                parts.append((number, self._part(number, reader, readers)))
        picked = self._census.pick(parts, lambda rank: self._rows(rank, buffers_of(rank)))
        return ((*taker, addresses) for taker, addresses in zip(takers, picked, strict=True))

    def _part(self, destination: int, reader: int, readers: int) -> range:
        total = self._census.totals[destination]
        if destination in self._of_shards:
            return range(reader, total, readers)
        return range(total * reader // readers, total * (reader + 1) // readers)

    def _rows(self, rank: int, buffers: Iterable[Held]) -> list[Rows]:
        every = (
            self._of_columns(rank, held, held.addresses)
            if isinstance(held.addresses, Columns)
            else self._one_by_one(rank, held)
            for held in buffers
            if held.addresses
        )
        return [rows for rows in every if len(rows.offsets)]

    def _readmitted(self, rank: int, held: Held, item: Any) -> Iterator[tuple[int, Any]]:
        """Yields (destination number, address) for each address that the item re-enters as."""
        for to, addresses in held.readmit(item):
            number = self._numbers.setdefault(to, _NOWHERE + 1 + len(self._numbers))
            seen = held.worker, rank, next(self._sequence)
            self._first_seen[number] = min(seen, self._first_seen.get(number, seen))
            for address in addresses:
                if isinstance(address, ShardSlice):
                    self._of_shards.add(number)
                yield number, address

    def _of_columns(self, rank: int, held: Held, columns: Columns) -> Rows:
        """Returns the rows of a buffer of plain addresses, without parsing each address.

        All plain addresses of a source have the same destination, so one example finds it.
        """

        def address(row: int) -> Any:
            ((_, (readmitted,)),) = held.readmit(columns[row])
            return readmitted

        table, numbers = columns.table, columns.numbers
        by_source = np.full(len(table.sources), _NOWHERE, np.uint64)
        for source, example in columns.examples():
            for number, _ in self._readmitted(rank, held, example):
                by_source[source] = number
        places = table.passes[numbers], table.uids[numbers], columns.offsets
        return Rows(held.worker, by_source[columns.sources], *places, address)

    def _one_by_one(self, rank: int, held: Held) -> Rows:
        pairs = [pair for item in held.addresses for pair in self._readmitted(rank, held, item)]
        addresses = [address for _, address in pairs]
        leaves = list(map(first_leaf, addresses))
        return Rows(
            held.worker,
            np.array([number for number, _ in pairs], np.uint64),
            np.array([leaf[0].pass_number for leaf in leaves], np.uint64),
            np.array([leaf[0].uid for leaf in leaves], np.uint64),
            np.array([leaf[1] for leaf in leaves], np.int64),
            addresses.__getitem__,
        )
