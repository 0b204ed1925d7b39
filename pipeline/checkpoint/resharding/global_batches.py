"""Puts the undelivered slices of global batches together again, and cuts them for a new layout.

Under the late split, readers hold slices only if a user's stage follows it. Sharing those out one
by one would give the ranks different shapes, and different numbers of batches.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle
from typing import Any

from pipeline.base.batch_address import BatchAddress, Marked, members_of, unmarked
from pipeline.base.sample import BUCKET, FPS, REPEAT
from pipeline.chain.position import Position
from pipeline.checkpoint.resharding.undelivered import Destination, Held


class OutstandingSlices:
    """Like `Outstanding`, for the late split. It can hold all addresses, as they are few."""

    def __init__(self, old_ranks: int) -> None:
        self.orphans, self._old_ranks = 0, old_ranks
        self._slices: list[tuple[tuple[int, ...], Destination, list[Any]]] = []

    def count(self, rank: int, buffers: Iterable[Held]) -> None:
        for number, held in enumerate(buffers):
            for place, item in enumerate(held.addresses):
                # The slices of one global batch are at the same place on all ranks.
                order = held.worker, number, place, rank
                for to, addresses in held.readmit(item):
                    if to.stage:
                        self._slices += [(order, to, [*members_of(each)]) for each in addresses]
                    else:
                        self.orphans += len(addresses)

    def assign(
        self, position: Position, buffers_of: Callable[[int], Iterable[Held]]
    ) -> Iterator[tuple[int, Destination, list[Any]]]:
        """Yields (worker, destination, addresses) for this rank, latest epoch first."""
        alike: dict[tuple[Destination, int, Any, Any], list[Any]] = defaultdict(list)
        self._slices.sort(key=lambda entry: (-entry[1].epoch, entry[0]))
        for _, to, members in self._slices:
            marks = _marks_of(members[0])
            alike[to, len(members), marks.get(BUCKET), marks.get(FPS)] += members
        workers = cycle(range(position.workers))
        for (to, old_length, *_), samples in alike.items():
            length = -(-old_length * self._old_ranks // position.world_size)
            size = length * position.world_size
            for start in range(0, len(samples), size):
                batch = _filled(samples[start : start + size], size)
                own = batch[position.rank * length : (position.rank + 1) * length]
                yield next(workers), to, [BatchAddress(tuple(own))]


def _marks_of(address: Any) -> dict[str, Any]:
    return address.marks if type(address) is Marked else {}


def _filled(batch: list[Any], size: int) -> list[Any]:
    """Adds marked repeats, which are needed if the old ranks had saved at different steps."""
    filled = list(batch)
    for at in range(len(batch), size):
        original = batch[at % len(batch)]
        filled.append(Marked(unmarked(original), _marks_of(original) | {REPEAT: at + 1}))
    return filled
