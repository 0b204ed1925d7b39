"""Reassigns the undelivered items when the layout or the chain has changed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from pipeline.base.errors import StateError
from pipeline.chain.declarations import Change, Decisions
from pipeline.chain.links import Link, all_links
from pipeline.chain.position import Position
from pipeline.checkpoint.resharding.census import reading_order
from pipeline.checkpoint.resharding.changes import Changes
from pipeline.checkpoint.resharding.global_batches import OutstandingSlices
from pipeline.checkpoint.resharding.homes import Homes
from pipeline.checkpoint.resharding.parking import PARKED, park, park_downstream, without_downstream
from pipeline.checkpoint.resharding.split_replay import (
    Split,
    epochs_to_finish,
    readers_in,
    splits_in,
)
from pipeline.checkpoint.resharding.undelivered import Destination, Held, Outstanding
from pipeline.checkpoint.stored import Checkpoint, Parked
from pipeline.checkpoint.tracking import RankState, ReaderState, put_first, states_of
from pipeline.runtime.buffer import BACKLOG
from pipeline.runtime.context import GONE, NO_STATE, Counts, StageState


class Resharder:
    """Adapts saved states to a changed chain or layout."""

    def __init__(self, changes: Changes, decisions: Decisions) -> None:
        self._links, self._changes, self._decisions = changes.links, changes, decisions
        self._splits = list(splits_in(self._links))
        self._shared = {name for link in self._splits if link for name in changes.before(link)}

    def tie_to_nodes(self) -> Link | None:
        return next((link for link in all_links(self._links) if link.traits.ties_to_nodes), None)

    def changed_before_splits(self) -> list[str]:
        """Readers at different places would divide the items of these stages differently."""
        changed = self._changes.changed_before
        return [name for split in self._splits if split for name in changed(split)]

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
        changes, (old,) = self._changes, alone.readers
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
        work: dict[Destination, list[Any]] = defaultdict(list)
        for held in Homes(changes, [alone]).buffers(alone, staying):
            for to, addresses in (part for a in held.addresses for part in held.readmit(a)):
                work[to] += addresses
        orphans = len(work.pop(Destination(alone.epoch), ()))
        for to, addresses in work.items():
            put_first(sorted(addresses, key=reading_order), kept, to.stage, to.buffer)
        # Items that are sent back will be counted as read again, so subtract them here.
        counts["read"] += orphans - sum(old[name].held for name in old.keys() - staying)
        counts[GONE] += orphans
        for name, change in changes.by_stage.items():
            link, saved, state = changes.by_name[name], old.get(name, NO_STATE), None
            if change is Change.REASSIGN and name in old:
                state = changes.relocated(link, old, alone.epoch, self._decisions)
            elif not changes.carries_over(name):
                state = link.stage.after_reset(saved.state, int(counts["delivered"]))
            if state:
                kept[name] = kept.get(name, NO_STATE)._replace(state=state)
        return kept

    def _parked_by(self, position: Position, old: Checkpoint, counts: Counts) -> list[Parked]:
        """Returns what this rank keeps of one old rank's removed sources, from the split on."""
        parked = [part for part in old.parked if _is_kept_by(position, part)]
        if old.rank % position.world_size == position.rank:
            own = [{name: r[name] for name in r if name not in self._shared} for r in old.readers]
            old = old._replace(readers=own)
            for source, first in self._changes.removed_sources.items():
                if first in self._shared:
                    parked.append(park_downstream(old, source, counts))
                else:
                    parked.append(park(old, source, False, counts))
        return parked

    def reshard(self, checkpoints: Sequence[Checkpoint], position: Position) -> Checkpoint:
        """Builds this rank's state from the states of all ranks of the old layout.

        The result is in the latest epoch that any old rank had reached. Items that slower ranks had
        left from earlier epochs are delivered first.

        Each access to `checkpoints` decodes a state again. To save memory, only the `_outline` of
        each state is kept.
        """
        changes, ranks = self._changes, len(checkpoints)
        splits = [Split(link, changes, checkpoints, self._decisions) for link in self._movable()]
        staying = self._shared | set(filter(changes.is_parked, changes.saved))
        homes, counts = Homes(changes, checkpoints), defaultdict[Any, float](int)
        work = OutstandingSlices(ranks) if self._links[-1].flow.is_split_late else Outstanding()
        outlines, distinct, parked = list[Checkpoint](), dict[str, StageState](), list[Parked]()
        for rank, checkpoint in enumerate(checkpoints):
            if rank == 0:
                first = checkpoint
            work.count(rank, homes.buffers(checkpoint, staying))
            outlines.append(_outline(checkpoint, distinct))
            parked += self._parked_by(position, checkpoint, counts)

        latest, unassigned = max(c.epoch for c in outlines), list[Held]()
        for epoch in (*epochs_to_finish(outlines), latest):
            olds = readers_in(epoch, outlines)
            # Only the last is used. The other epochs are merged because a stage may refuse them.
            start = self._merged(olds)
            for split in splits:
                addresses = split.unassigned(olds, epoch, to_its_end=epoch < latest)
                to = Destination(epoch, split.link.name, BACKLOG)
                unassigned.append(Held(-1, addresses, partial(_readmit_unchanged, to)))

        furthest = {name: own for split in splits for name, own in split.furthest(olds).items()}
        shared = self.adapt(first._replace(epoch=latest, counts={}, readers=[furthest], parked=[]))
        for name, own in shared.readers[0].items():
            if name in self._shared:
                start[name] = own
                continue
            for buffer, addresses in own.buffers.items():  # shards from a buffer before the split
                to = Destination(latest, name, buffer)
                unassigned.append(Held(-1, addresses, partial(_readmit_unchanged, to)))
        work.count(ranks, unassigned)
        if position.rank == 0:
            counts[GONE] += work.orphans + shared.counts[GONE]
            for part in shared.parked:
                counts[PARKED, part.key] += shared.counts[PARKED, part.key]
        for part, name in zip(shared.parked, changes.removed_sources.values(), strict=True):
            if name in self._shared:
                parked.append(part)

        def buffers_of(rank: int) -> Iterable[Held]:
            return unassigned if rank == ranks else homes.buffers(checkpoints[rank], staying)

        readers = [dict(start) for _ in range(position.workers)]
        for worker, to, addresses in work.assign(position, buffers_of):
            put_first(addresses, readers[worker], to.stage, to.buffer)
        counts["read"] = RankState(readers, {}).held + counts[GONE]
        return shared._replace(
            turn=0,
            counts=counts,
            readers=readers,
            decisions=self._decisions,
            parked=list(dict.fromkeys(parked)),
        )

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
        return {
            name: StageState(state, {})
            for name, link in self._changes.by_name.items()
            if name not in self._shared
            and (state := link.stage.merge_states(states_of(olds, name)))
        }


def _is_kept_by(position: Position, parked: Parked) -> bool:
    return parked.world_size == 1 or parked.rank % position.world_size == position.rank


def _outline(checkpoint: Checkpoint, distinct: dict[str, StageState]) -> Checkpoint:
    """Returns a rank's state with empty buffers. Equal states, as most are, share one object."""

    def emptied(own: StageState) -> StageState:
        own = StageState(own.state, dict.fromkeys(own.buffers, ()))
        return distinct.setdefault(repr(own[:2]), own)

    readers = [{name: emptied(own) for name, own in old.items()} for old in checkpoint.readers]
    return checkpoint._replace(
        fingerprint={}, counts={}, readers=readers, decisions=None, lists={}, parked=[]
    )


def _readmit_unchanged(to: Destination, address: Any) -> list[tuple[Destination, list[Any]]]:
    return [(to, [address])]
