"""All that the old layout's readers had not delivered, and a new rank's part of it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pipeline.checkpoint.census import Census, Lot
from pipeline.checkpoint.columns import Columns
from pipeline.core.nesting import first_leaf
from pipeline.core.position import Position
from pipeline.core.sample import ShardPass, ShardSlice


class Destination(NamedTuple):
    epoch: int
    stage: str = ""  # none for samples whose source is gone
    buffer: str = ""


# For a held item, or each part of it: where it enters the chain again, and its addresses there.
Readmit = Callable[[Any], list[tuple[Destination, list[Any]]]]


class Held(NamedTuple):
    """One buffer of one old reader."""

    worker: int  # -1 for what a split had not dealt yet
    addresses: Sequence[Any]
    readmit: Readmit


class Outstanding:
    """It holds one old rank's addresses at a time, so it asks for some of them twice."""

    def __init__(self) -> None:
        self._census = Census()
        self._numbers: dict[Destination, int] = {}
        self._of_shards: set[int] = set()
        self._first_met: dict[int, tuple[int, int, int]] = {}

    def count(self, rank: int, buffers: Iterable[Held]) -> None:
        for at, lot in enumerate(self._lots(buffers)):
            self._census.add(rank, lot)
            met = lot.worker, rank, at
            self._first_met[lot.destination] = min(met, self._first_met.get(lot.destination, met))

    @property
    def orphans(self) -> int:
        return sum(self._census.totals[n] for to, n in self._numbers.items() if not to.stage)

    def deal(
        self, position: Position, buffers_of: Callable[[int], Iterable[Held]]
    ) -> Iterator[tuple[int, Destination, list[Any]]]:
        """What each of this rank's workers gets, the latest epoch first."""
        order = sorted(
            (-to.epoch, self._first_met[number], number, to)
            for to, number in self._numbers.items()
            if to.stage
        )
        readers, takers, parts = position.workers * position.world_size, [], []
        for shift, (*_, number, to) in enumerate(order):
            for worker in range(position.workers):
                reader = (worker * position.world_size + position.rank + shift) % readers
                takers.append((worker, to))
                parts.append((number, self._part(number, reader, readers)))
        picked = self._census.pick(parts, lambda rank: self._lots(buffers_of(rank)))
        return ((*taker, addresses) for taker, addresses in zip(takers, picked, strict=True))

    def _part(self, destination: int, reader: int, readers: int) -> range:
        total = self._census.totals[destination]
        if destination in self._of_shards:
            return range(reader, total, readers)
        return range(total * reader // readers, total * (reader + 1) // readers)

    def _number(self, to: Destination, addresses: list[Any]) -> int:
        number = self._numbers.setdefault(to, len(self._numbers))
        if addresses and isinstance(addresses[0], ShardSlice):
            self._of_shards.add(number)
        return number

    def _lots(self, buffers: Iterable[Held]) -> Iterator[Lot]:
        for worker, addresses, readmit in buffers:
            if isinstance(addresses, Columns):
                yield from self._shard_by_shard(worker, addresses, readmit)
            else:
                yield from self._one_by_one(worker, addresses, readmit)

    def _shard_by_shard(self, worker: int, columns: Columns, readmit: Readmit) -> Iterator[Lot]:
        """The plain addresses of one source all fare alike, so one of them speaks for all."""

        def address(rows: Any, at: int) -> Any:
            ((_, (readmitted,)),) = readmit(columns[rows[at]])
            return readmitted

        offsets, numbers = columns.offsets.astype(np.float32), dict[str, list[int]]()
        for example, rows in columns.by_shard():
            if (shard := example[0]).source not in numbers:
                numbers[shard.source] = [self._number(*part) for part in readmit(example)]
            for number in numbers[shard.source]:  # none for a shard whose source is gone
                yield Lot(number, worker, shard, offsets[rows], partial(address, rows))

    def _one_by_one(self, worker: int, held: Sequence[Any], readmit: Readmit) -> Iterator[Lot]:
        lots: dict[tuple[int, ShardPass], list[Any]] = defaultdict(list)
        for item in held:
            for to, addresses in readmit(item):
                number = self._number(to, addresses)
                # Even a batch that gives nothing, as one of repeats does, moves the turn on.
                lots.setdefault((number, first_leaf(item)[0]), [])
                for address in addresses:
                    lots[number, first_leaf(address)[0]].append(address)
        for (number, shard), addresses in lots.items():
            offsets = np.array([first_leaf(address)[1] for address in addresses], np.float32)
            yield Lot(number, worker, shard, offsets, addresses.__getitem__)
