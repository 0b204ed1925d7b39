"""Reassigns the undelivered items when the layout or the chain has changed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, cycle, pairwise
from math import ceil
from typing import Any

from pipeline.base.batch_address import (
    BatchAddress,
    Marked,
    first_leaf,
    members_of,
    unmarked,
    with_leaves,
)
from pipeline.base.errors import StateError
from pipeline.base.sample import BUCKET, FPS, REPEAT
from pipeline.chain.declarations import Change, Decisions
from pipeline.chain.links import Link, all_links
from pipeline.chain.position import Position
from pipeline.chain.roles import ScheduledStage
from pipeline.checkpoint.resharding.changes import Changes
from pipeline.checkpoint.resharding.counters import PARKED, settle, share_of
from pipeline.checkpoint.resharding.homes import UNASSIGNED, BufferPlace, Held, Homes, buffers_in
from pipeline.checkpoint.resharding.parking import park, park_downstream, without_downstream
from pipeline.checkpoint.resharding.split_replay import (
    SplitReplay,
    epochs_to_finish,
    readers_in,
    relaxed,
    splits_in,
)
from pipeline.checkpoint.stored import Checkpoint, Parked, bare_checkpoint
from pipeline.checkpoint.tracking import RankState, ReaderState, put_first, states_of
from pipeline.runtime.buffer import BACKLOG
from pipeline.runtime.context import NO_STATE, StageState
from pipeline.runtime.counts import GONE, GONE_ON_RESUME, Counts, count_dropped, samples_passed

BuffersOf = Callable[[int], Iterable[Held]]  # decodes the buffers of an old rank
Assigned = tuple[int, BufferPlace, list[Any]]  # a worker, and the addresses that it takes over


class Resharder:
    """Adapts saved states to a changed chain or layout."""

    def __init__(self, changes: Changes, decisions: Decisions) -> None:
        self._links = changes.links
        self._changes = changes
        self._decisions = decisions
        self._splits = list(splits_in(self._links))
        self._shared: set[str] = set()  # the stages before a split, which all readers run alike
        for split in filter(None, self._splits):
            self._shared |= changes.before(split)
        self._after_users_code = set()
        for link in all_links(self._links):
            if any(own.traits.runs_users_code for own in all_links([*link.earlier, link])):
                self._after_users_code.add(link.name)

    def tie_to_nodes(self) -> Link | None:
        return next((link for link in all_links(self._links) if link.traits.ties_to_nodes), None)

    def changed_before_splits(self) -> list[str]:
        """Readers at different places would divide the items of these stages differently."""
        changed = []
        for split in filter(None, self._splits):
            changed += self._changes.changed_before(split)
        return changed

    def adapt(self, checkpoint: Checkpoint) -> Checkpoint:
        """Adapts one rank's state to a changed chain, on the same layout.

        Each reader keeps its position. The items held by a reset or removed stage are sent back.
        """
        counts = defaultdict(int, checkpoint.counts)
        readers = [
            self._adapted(checkpoint._replace(readers=[old]), counts) for old in checkpoint.readers
        ]
        parked = list(checkpoint.parked)
        for source, first in self._changes.removed_sources.items():
            parked.append(park(checkpoint, source, first in self._shared, counts))
        return checkpoint._replace(counts=counts, readers=readers, parked=parked)

    def _adapted(self, alone: Checkpoint, counts: Counts) -> ReaderState:
        """Returns the new state of the only reader in `alone`."""
        changes = self._changes
        (old,) = alone.readers
        for source in changes.removed_sources:
            old = without_downstream(old, source, counts)
        alone = alone._replace(readers=[old])
        kept = {name: own for name, own in old.items() if changes.carries_over(name)}
        staying = {*kept, *filter(changes.is_parked, old)}
        if len(kept) < len(old):
            # What waits at a mix may be of a source that makes other items now.
            for name in [name for name in kept if changes.by_name[name].branches]:
                kept[name] = kept[name]._replace(buffers={})
                staying.remove(name)
        for to, addresses in Homes(changes, [alone]).sent_back(buffers_in(alone, staying)):
            if to.stage:
                put_first(addresses, kept, to.stage, to.buffer)
            else:
                counts["read"] += len(addresses)
                _count_gone(counts, addresses)
        # Items that are sent back will be counted as read again, so subtract them here.
        counts["read"] -= sum(old[name].held for name in old.keys() - staying)
        for name, change in changes.by_stage.items():
            link = changes.by_name[name]
            state = None
            if change is Change.REASSIGN and name in old:
                state = changes.relocated(link, old, alone.epoch, self._decisions)
            elif not changes.carries_over(name) and isinstance(link.stage, ScheduledStage):
                saved = old.get(name, NO_STATE)
                state = link.stage.after_reset(saved.state, int(samples_passed(counts)))
            if state:
                kept[name] = kept.get(name, NO_STATE)._replace(state=state)
        return kept

    def _parked_by(self, position: Position, old: Checkpoint, counts: Counts) -> list[Parked]:
        """Returns what this rank keeps of one old rank's removed sources, from the split on."""
        parked = [part for part in old.parked if _is_kept_by(position, part)]
        if old.rank % position.world_size == position.rank:
            old = old._replace(readers=[self._from_split_on(reader) for reader in old.readers])
            for source, first in self._changes.removed_sources.items():
                if first in self._shared:
                    parked.append(park_downstream(old, source, counts))
                else:
                    parked.append(park(old, source, False, counts))
        return parked

    def _from_split_on(self, reader: ReaderState) -> ReaderState:
        return {name: own for name, own in reader.items() if name not in self._shared}

    def reshard(self, checkpoints: Sequence[Checkpoint], position: Position) -> Checkpoint:
        """Builds this rank's state from the states of all ranks of the old layout.

        The result is in the latest epoch that any old rank had reached. Items that slower ranks had
        left from earlier epochs are delivered first.

        Each access to `checkpoints` decodes a state again. To save memory, only the `_outline` of
        each state is kept, and the sizes of its buffers.
        """
        changes, ranks = self._changes, len(checkpoints)
        splits = [
            SplitReplay(link, changes, checkpoints, self._decisions) for link in self._movable()
        ]
        staying = self._shared | set(filter(changes.is_parked, changes.saved))
        counts: Counts = defaultdict(int)
        distinct: dict[str, StageState] = {}
        outlines, sizes, parked, old_counts = [], [], [], []
        for checkpoint in checkpoints:
            outlines.append(_outline(checkpoint, distinct))
            sizes.append(_sizes_of(buffers_in(checkpoint, staying)))
            parked += self._parked_by(position, checkpoint, counts)
            old_counts.append(checkpoint.counts)

        if ranks == position.world_size:
            inherited = old_counts[position.rank]
        else:
            inherited = share_of(old_counts, position.rank, position.world_size)
        for key, count in inherited.items():
            counts[key] += count

        start, unassigned = self._levelled(splits, outlines, checkpoints[0])
        if position.rank == 0:
            counts[GONE] += start.counts[GONE]
            for part in start.parked:
                counts[PARKED, part.key] += start.counts[PARKED, part.key]
        for part, name in zip(start.parked, changes.removed_sources.values(), strict=True):
            if name in self._shared:
                parked.append(part)

        # What the splits had not assigned is shared out like the buffers of one more rank.
        sizes.append(_sizes_of(unassigned))

        def buffers_of(rank: int) -> Iterable[Held]:
            return unassigned if rank == ranks else buffers_in(checkpoints[rank], staying)

        homes = Homes(changes, outlines)
        if self._links[-1].flow.is_split_late:
            buffers = chain.from_iterable(map(buffers_of, range(ranks + 1)))
            share = _global_batches_cut_again(buffers, ranks, homes, position)
        else:
            share = _own_slices(sizes, buffers_of, homes, position)
        readers = [dict(start.readers[0]) for _ in range(position.workers)]
        for worker, to, addresses in share:
            if to.epoch < start.epoch and to.stage in self._after_users_code:
                # That code gets the new epoch's random numbers, and may now leave an item out.
                addresses = [with_leaves(address, relaxed) for address in addresses]
            if to.stage:
                put_first(addresses, readers[worker], to.stage, to.buffer)
            else:
                _count_gone(counts, addresses)
        settle(counts, RankState(readers, {}).held, passed=0)
        parked = list(dict.fromkeys(parked))
        return start._replace(
            rank=position.rank, turn=0, counts=counts, readers=readers, parked=parked
        )

    def _levelled(
        self, splits: list[SplitReplay], outlines: list[Checkpoint], first: Checkpoint
    ) -> tuple[Checkpoint, list[Held]]:
        """Brings all old readers to the place of the furthest one.

        Returns a state of one reader at that place, from which all new readers start, and the items
        that the splits would have assigned on the way.
        """
        latest = max(outline.epoch for outline in outlines)
        unassigned = []
        for epoch in (*epochs_to_finish(outlines), latest):
            olds = readers_in(epoch, outlines)
            # Only the last is used. The other epochs are merged because a stage may refuse them.
            reader = self._merged(olds)
            for split in splits:
                addresses = split.unassigned(olds, epoch, to_its_end=epoch < latest)
                place = BufferPlace(epoch, split.link.name, BACKLOG)
                unassigned.append(Held(place, UNASSIGNED, addresses))

        furthest: ReaderState = {}
        for split in splits:
            furthest |= split.furthest(olds)
        start = self.adapt(first._replace(epoch=latest, counts={}, readers=[furthest], parked=[]))
        for name, own in start.readers[0].items():
            if name in self._shared:
                reader[name] = own
                continue
            for buffer, saved in own.buffers.items():  # shards from a buffer before the split
                unassigned.append(Held(BufferPlace(latest, name, buffer), UNASSIGNED, saved))
        return start._replace(readers=[reader]), unassigned

    def _movable(self) -> list[Link]:
        """Returns the splits, or raises if the data cannot be given to other readers."""
        tie = self.tie_to_nodes()
        if tie:
            raise StateError(
                f"{tie.name} ties data to nodes, so it resumes only with the layout and the "
                "shards that it was saved with"
            )
        if None in self._splits:
            raise StateError("A chain without a split resumes only on the layout that saved it")
        return [link for link in self._splits if link]

    def _merged(self, olds: Sequence[ReaderState | None]) -> ReaderState:
        """Returns the merged states of the stages from the split on, which differ by reader."""
        merged = {}
        for name, link in self._changes.by_name.items():
            if name not in self._shared:
                state = link.stage.merge_states(states_of(olds, name))
                if state:
                    merged[name] = StageState(state, {})
        return merged


def _count_gone(counts: Counts, addresses: list[Any]) -> None:
    sources = [first_leaf(address)[0].source for address in addresses]
    count_dropped(counts, GONE_ON_RESUME, len(addresses), sources)


def _is_kept_by(position: Position, parked: Parked) -> bool:
    return parked.world_size == 1 or parked.rank % position.world_size == position.rank


def _outline(checkpoint: Checkpoint, distinct: dict[str, StageState]) -> Checkpoint:
    """Returns a rank's state with empty buffers. Equal states, as most are, share one object."""
    readers = []
    for old in checkpoint.readers:
        reader = {}
        for name, own in old.items():
            emptied = StageState(own.state, dict.fromkeys(own.buffers, ()))
            reader[name] = distinct.setdefault(repr(emptied), emptied)
        readers.append(reader)
    return bare_checkpoint(checkpoint.epoch, readers)


def _sizes_of(buffers: Iterable[Held]) -> Counter[BufferPlace]:
    sizes: Counter[BufferPlace] = Counter()
    for held in buffers:
        sizes[held.place] += len(held.addresses)
    return sizes


def _own_slices(
    sizes: list[Counter[BufferPlace]], buffers_of: BuffersOf, homes: Homes, position: Position
) -> Iterator[Assigned]:
    """Yields this rank's share, latest epoch first. `sizes` has `_sizes_of` each old rank.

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
            yield worker, to, addresses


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


def _global_batches_cut_again(
    buffers: Iterable[Held], old_ranks: int, homes: Homes, position: Position
) -> Iterator[Assigned]:
    """Like `_own_slices`, for the late split. `buffers` has those of all old ranks, in order.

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
                    yield 0, to, addresses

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
