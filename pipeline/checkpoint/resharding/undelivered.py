"""Finds a new rank's share of the items that the old readers had not delivered."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, pairwise
from math import ceil
from typing import Any, NamedTuple

from pipeline.base.batch_address import BatchAddress, Marked, members_of, unmarked
from pipeline.base.sample import BUCKET, FPS, REPEAT
from pipeline.chain.position import Position
from pipeline.checkpoint.resharding.homes import BufferPlace, Held, Homes

BuffersOf = Callable[[int], Iterable[Held]]  # decodes the buffers of an old rank


class Assigned(NamedTuple):
    """Addresses that one of this rank's workers takes over."""

    worker: int
    to: BufferPlace
    addresses: list[Any]


def sizes_of(buffers: Iterable[Held]) -> Counter[BufferPlace]:
    sizes: Counter[BufferPlace] = Counter()
    for held in buffers:
        sizes[held.place] += len(held.addresses)
    return sizes


def own_slices(
    sizes: list[Counter[BufferPlace]], buffers_of: BuffersOf, homes: Homes, position: Position
) -> Iterator[Assigned]:
    """Yields this rank's share, latest epoch first. `sizes` has `sizes_of` each old rank.

    The old readers' buffers at one place in the chain are laid end to end, and new reader r of N
    takes the r-th of N equal slices. Only the old ranks in this rank's slices are decoded.
    """
    slices = _slices(sizes, position)
    taken: list[list[Held]] = [[] for _ in range(position.workers)]
    passed: Counter[BufferPlace] = Counter()  # the items before the buffer at hand
    for rank, rank_sizes in enumerate(sizes):
        if not any(_overlaps(slices[at], passed[at], size) for at, size in rank_sizes.items()):
            passed.update(rank_sizes)
            continue
        for held in buffers_of(rank):
            before = passed[held.place]
            passed[held.place] += len(held.addresses)
            for worker, (start, stop) in enumerate(pairwise(slices[held.place])):
                if _overlaps([start, stop], before, len(held.addresses)):
                    own = held.addresses[max(0, start - before) : stop - before]
                    taken[worker].append(held._replace(addresses=own))
    for worker, buffers in enumerate(taken):
        for to, addresses in homes.sent_back(buffers):
            yield Assigned(worker, to, addresses)


def _slices(sizes: list[Counter[BufferPlace]], position: Position) -> dict[BufferPlace, list[int]]:
    """Returns, for each place, where each of this rank's slices starts, and where the last ends."""
    totals: Counter[BufferPlace] = Counter()
    for rank_sizes in sizes:
        totals.update(rank_sizes)
    readers = position.world_size * position.workers
    first = position.rank * position.workers
    own = range(first, first + position.workers + 1)
    slices = {}
    carried = 0  # moves the rounding on, so that other readers get the next place's spare items
    for place, total in totals.items():
        slices[place] = [(total * reader + carried) // readers for reader in own]
        carried = (carried + total) % readers
    return slices


def _overlaps(edges: list[int], start: int, size: int) -> bool:
    return max(edges[0], start) < min(edges[-1], start + size)


def global_batches_cut_again(
    buffers: Iterable[Held], old_ranks: int, homes: Homes, position: Position
) -> Iterator[Assigned]:
    """Like `own_slices`, for the late split. `buffers` has those of all old ranks, in order.

    Its readers hold slices of global batches, but only a few, and only if a user's stage follows
    it. Sharing those out one by one would give the ranks different shapes, and different numbers of
    batches. So they are put together again, and cut for the new layout.
    """
    by_batch: dict[tuple[int, int, int, int], list[tuple[BufferPlace, Any]]] = defaultdict(list)
    numbers: dict[BufferPlace, int] = {}
    for held in buffers:
        number = numbers.setdefault(held.place, len(numbers))
        for slot, item in enumerate(held.addresses):
            for to, addresses in homes.readmit(held, item):
                if to.stage:
                    # The slices of one global batch are in the same slot on all ranks.
                    batch = by_batch[-to.epoch, held.worker, number, slot]
                    batch += [(to, address) for address in addresses]
                elif position.rank == 0:
                    yield Assigned(0, to, addresses)

    alike: dict[tuple[BufferPlace, int, Any, Any], list[Any]] = defaultdict(list)
    for key in sorted(by_batch):
        for to, address in by_batch[key]:
            members = list(members_of(address))
            marks = _marks_of(members[0])
            alike[to, len(members), marks.get(BUCKET), marks.get(FPS)] += members

    workers = cycle(range(position.workers))
    for (to, old_length, _, _), samples in alike.items():
        length = ceil(old_length * old_ranks / position.world_size)
        size = length * position.world_size
        for start in range(0, len(samples), size):
            whole = _filled(samples[start : start + size], size)
            own = whole[position.rank * length : (position.rank + 1) * length]
            yield Assigned(next(workers), to, [BatchAddress(tuple(own))])


def _marks_of(address: Any) -> dict[str, Any]:
    return address.marks if type(address) is Marked else {}


def _filled(batch: list[Any], size: int) -> list[Any]:
    """Adds marked repeats, which are needed if the old ranks had saved at different steps."""
    filled = list(batch)
    for at in range(len(batch), size):
        original = batch[at % len(batch)]
        filled.append(Marked(unmarked(original), _marks_of(original) | {REPEAT: at + 1}))
    return filled
