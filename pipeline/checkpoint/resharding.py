"""Reassigns the undelivered items when the layout or the chain has changed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import filterfalse
from typing import Any

from pipeline.checkpoint.catching_up import Split, epochs_to_finish, readers_in, splits_in
from pipeline.checkpoint.census import reading_order
from pipeline.checkpoint.global_batches import OutstandingSlices
from pipeline.checkpoint.homes import Homes
from pipeline.checkpoint.outstanding import Destination, Held, Outstanding
from pipeline.checkpoint.stored import Checkpoint
from pipeline.checkpoint.tracking import RankState, ReaderState, states_of
from pipeline.core.buffer import BACKLOG
from pipeline.core.chain import Link, all_links
from pipeline.core.context import GONE, NO_STATE, Counts, StageState
from pipeline.core.declared import Change, Decisions
from pipeline.core.errors import StateError
from pipeline.core.position import Position


class Resharder:
    """Adapts saved states to a changed chain or layout."""

    def __init__(
        self,
        links: list[Link],
        old_order: list[str],
        changes: dict[str, Change],
        decisions: Decisions,
    ) -> None:
        self._links, self._old_order, self._changes = links, old_order, changes
        self._decisions = decisions
        self._by_name = {link.name: link for link in all_links(links)}

    def tie_to_nodes(self) -> Link | None:
        return next((link for link in self._by_name.values() if link.traits.ties_to_nodes), None)

    def adapt(self, checkpoint: Checkpoint) -> Checkpoint:
        """Adapts one rank's state to a changed chain, on the same layout.

        Each reader keeps its position. The items held by a reset or removed stage are sent back.
        """
        counts, readers = defaultdict(int, checkpoint.counts), []
        for old in checkpoint.readers:
            kept = {name: own for name, own in old.items() if self._carries_over(name)}
            alone = checkpoint._replace(readers=[old])
            work: dict[Destination, list[Any]] = defaultdict(list)
            for held in self._homes([alone]).buffers(alone, kept):
                for to, addresses in (part for a in held.addresses for part in held.readmit(a)):
                    work[to] += addresses
            orphans = len(work.pop(Destination(checkpoint.epoch), ()))
            for to, addresses in work.items():
                _put_first(sorted(addresses, key=reading_order), kept, to)
            # Items that are sent back will be counted as read again, so subtract them here.
            counts["read"] += orphans - sum(old[name].held for name in old.keys() - kept)
            counts[GONE] += orphans
            delivered = int(counts.get("delivered", 0))
            for name in filterfalse(self._carries_over, self._changes):
                stage, saved = self._by_name[name].stage, old.get(name, NO_STATE)
                if state := stage.after_reset(saved.state, delivered):
                    kept[name] = StageState(state, {})
            readers.append(kept)
        return checkpoint._replace(counts=counts, readers=readers)

    def _homes(self, checkpoints: Iterable[Checkpoint]) -> Homes:
        unchanged = set(filter(self._carries_over, self._old_order))
        return Homes(self._links, self._old_order, unchanged, checkpoints)

    def _carries_over(self, name: str) -> bool:
        change = self._changes.get(name, Change.KEEP)
        if change is Change.REFUSE:
            raise StateError(f"{name} cannot resume with different arguments")
        return name in self._by_name and change in (Change.KEEP, Change.REASSIGN)

    def reshard(self, checkpoints: Sequence[Checkpoint], position: Position) -> Checkpoint:
        """Builds this rank's state from the states of all ranks of the old layout.

        The result is in the latest epoch that any old rank had reached. Items that slower ranks had
        left from earlier epochs are delivered first.

        Each access to `checkpoints` decodes a state again. To save memory, only the `_outline` of
        each state is kept.
        """
        if tie := self.tie_to_nodes():
            raise StateError(
                f"{tie.name} ties data to nodes, so it resumes only with the layout and the "
                "shards that it was saved with"
            )
        splits, ranks = list(splits_in(self._links, checkpoints, self._decisions)), len(checkpoints)
        shared = {link.name for split in splits for link in all_links(split.before)}
        homes = self._homes(checkpoints)
        work = OutstandingSlices(ranks) if self._links[-1].flow.is_split_late else Outstanding()
        outlines, distinct = list[Checkpoint](), dict[str, StageState]()
        for rank, checkpoint in enumerate(checkpoints):
            work.count(rank, homes.buffers(checkpoint, shared))
            outlines.append(_outline(checkpoint, distinct))

        latest, starts, unassigned = max(c.epoch for c in outlines), [], []
        for epoch in (latest, *reversed(epochs_to_finish(outlines))):
            olds = readers_in(epoch, outlines)
            # Only `starts[0]` is used. The other epochs are merged because a stage may refuse them.
            starts.append(self._merged(olds, shared))
            for split in splits:
                addresses = list(split.unassigned(olds, epoch, to_its_end=epoch < latest))
                to = Destination(epoch, split.link.name, BACKLOG)
                unassigned.append(Held(-1, addresses, partial(_readmit_unchanged, to)))
        work.count(ranks, unassigned)
        for split in splits:
            starts[0] |= self._furthest_state(split, readers_in(latest, outlines))

        def buffers_of(rank: int) -> Iterable[Held]:
            return unassigned if rank == ranks else homes.buffers(checkpoints[rank], shared)

        readers = [dict(starts[0]) for _ in range(position.workers)]
        for worker, to, addresses in work.assign(position, buffers_of):
            _put_first(addresses, readers[worker], to)
        counts: Counts = {"read": RankState(readers, {}).held}
        if work.orphans and position.rank == 0:
            counts["read"] += work.orphans
            counts[GONE] = work.orphans
        return outlines[0]._replace(
            epoch=latest, turn=0, counts=counts, readers=readers, decisions=self._decisions
        )

    def _merged(self, olds: Sequence[ReaderState | None], shared: set[str]) -> ReaderState:
        """Returns the merged states of the stages from the split on, which differ by reader."""
        return {
            name: StageState(state, {})
            for name, link in self._by_name.items()
            if name not in shared and (state := link.stage.merge_states(states_of(olds, name)))
        }

    def _furthest_state(self, split: Split, olds: list[ReaderState | None]) -> ReaderState:
        """Returns the furthest reader's states for the stages before a split."""
        furthest = split.furthest(olds)
        shared = {
            n: furthest[n] for link in all_links(split.before) if (n := link.name) in furthest
        }
        for name in shared:
            if any(shared[name]) and not self._carries_over(name):
                raise StateError(
                    f"{name} comes before the split, so it cannot change in a resume that "
                    "reassigns the data"
                )
        return shared


def _outline(checkpoint: Checkpoint, distinct: dict[str, StageState]) -> Checkpoint:
    """Returns a rank's state with empty buffers. Equal states, as most are, share one object."""

    def emptied(own: StageState) -> StageState:
        own = StageState(own.state, dict.fromkeys(own.buffers, ()))
        return distinct.setdefault(repr(own[:2]), own)

    readers = [{name: emptied(own) for name, own in old.items()} for old in checkpoint.readers]
    return checkpoint._replace(fingerprint={}, counts={}, readers=readers, decisions=None)


def _readmit_unchanged(to: Destination, address: Any) -> list[tuple[Destination, list[Any]]]:
    return [(to, [address])]


def _put_first(addresses: list[Any], reader: ReaderState, to: Destination) -> None:
    own = reader.get(to.stage, NO_STATE)
    merged = [*addresses, *own.buffers.get(to.buffer, ())]
    reader[to.stage] = own._replace(buffers=own.buffers | {to.buffer: merged})
