"""Reassigns the undelivered items when the layout or the chain has changed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import filterfalse
from typing import Any

from pipeline.checkpoint.catching_up import Split, epochs_to_finish, readers_in, splits_in
from pipeline.checkpoint.census import reading_order
from pipeline.checkpoint.outstanding import Destination, Held, Outstanding
from pipeline.checkpoint.stored import Checkpoint
from pipeline.checkpoint.tracking import RankState, ReaderState
from pipeline.core.buffer import BACKLOG, RESERVOIR
from pipeline.core.chain import Link, all_links, routes
from pipeline.core.context import NO_STATE, Counts, StageState
from pipeline.core.declared import Change, Decisions, State
from pipeline.core.errors import StateError, log
from pipeline.core.nesting import members_of, samples_at, unmarked
from pipeline.core.position import Position
from pipeline.core.sample import ShardSlice

# The `states` argument of `readmit`: each split's distinct states, by epoch and stage name.
_SplitStates = dict[tuple[int, str], list[State]]


class Resharder:
    """Adapts saved states to a changed chain or layout.

    A held item that cannot stay in its buffer goes back to a split or a reading stage, its "home".
    From there it goes through the chain again.
    """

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
        self._routes = {route[0].source: route for route in routes(links)}
        self._home = cache(self._find_home)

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
            for held in self._held(alone, set(kept), self._split_states([alone])):
                for to, addresses in (part for a in held.addresses for part in held.readmit(a)):
                    work[to] += addresses
            orphans = len(work.pop(Destination(checkpoint.epoch), ()))
            for to, addresses in work.items():
                _put_first(sorted(addresses, key=reading_order), kept, to)
            # Items that are sent back will be counted as read again, so subtract them here.
            counts["read"] += orphans - sum(old[name].held for name in old.keys() - kept)
            counts["dropped", "gone on resume"] += orphans
            delivered = int(counts.get("delivered", 0))
            for name in filterfalse(self._carries_over, self._changes):
                stage, saved = self._by_name[name].stage, old.get(name, NO_STATE)
                if state := stage.after_reset(saved.state, delivered):
                    kept[name] = StageState(state, {})
            readers.append(kept)
        return checkpoint._replace(counts=counts, readers=readers)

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
        split_states, work = self._split_states(checkpoints), Outstanding()
        outlines, distinct = list[Checkpoint](), dict[str, StageState]()
        for rank, checkpoint in enumerate(checkpoints):
            work.count(rank, self._held(checkpoint, shared, split_states))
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
        if work.orphans:
            log.warning("Left out %d held samples, because their sources are gone", work.orphans)

        def buffers_of(rank: int) -> Iterable[Held]:
            return (
                unassigned if rank == ranks else self._held(checkpoints[rank], shared, split_states)
            )

        readers = [dict(starts[0]) for _ in range(position.workers)]
        for worker, to, addresses in work.assign(position, buffers_of):
            _put_first(addresses, readers[worker], to)
        counts: Counts = {"read": RankState(readers, {}).held}
        return outlines[0]._replace(
            epoch=latest, turn=0, counts=counts, readers=readers, decisions=self._decisions
        )

    def _merged(self, olds: Sequence[ReaderState | None], shared: set[str]) -> ReaderState:
        """Returns the merged states of the stages from the split on, which differ by reader."""
        return {
            name: StageState(state, {})
            for name, link in self._by_name.items()
            if name not in shared and (state := link.stage.merge_states(_states(olds, name)))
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

    def _split_states(self, checkpoints: Iterable[Checkpoint]) -> _SplitStates:
        """Collects the states for `readmit`, of the splits whose items may be batches.

        Chains without such a split skip this, and so avoid decoding every rank once more.
        """
        links = self._by_name.values()
        names = [link.name for link in links if link.traits.splits and link.flow.may_nest]
        distinct: dict[tuple[int, str], dict[str, State]] = defaultdict(dict)
        for checkpoint in checkpoints if names else ():
            for name in names:
                states = _states(checkpoint.readers, name)
                distinct[checkpoint.epoch, name] |= {repr(state): state for state in states}
        return {key: list(states.values()) for key, states in distinct.items()}

    def _held(self, checkpoint: Checkpoint, kept: set[str], states: _SplitStates) -> Iterator[Held]:
        """Yields the buffers of the stages that are not in `kept`, except for reservoirs."""
        for worker, old in enumerate(checkpoint.readers):
            for holder, own in old.items():
                readmit = partial(self._readmit, checkpoint.epoch, holder, states)
                for buffer, addresses in own.buffers.items():
                    if holder not in kept and buffer != RESERVOIR:
                        yield Held(worker, addresses, readmit)

    def _readmit(
        self, epoch: int, holder: str, states: _SplitStates, address: Any
    ) -> list[tuple[Destination, list[Any]]]:
        # A batch may mix sources, and each source may re-enter the chain at a different stage.
        members, found = list(members_of(address)), []
        leaves = map(unmarked, members)
        homes = [self._home(holder, leaf[0].source, type(leaf) is ShardSlice) for leaf in leaves]
        parts = [address] if len(set(homes)) == 1 and homes[0] else members
        for part, home in zip(parts, homes, strict=False):
            if home:
                buffer, addresses = home.stage.readmit(part, states.get((epoch, home.name), []))
                found.append((Destination(epoch, home.name, buffer), addresses))
            elif samples_at(part):
                found.append((Destination(epoch), [part]))
        return found

    def _find_home(self, holder: str, source: str, is_shard: bool) -> Link | None:
        """Returns the stage at which a shard or sample from `holder` re-enters the chain."""
        route = self._routes.get(source, [])
        reading = next((link for link in route if link.traits.reads), None)
        split = next((link for link in route if link.traits.splits), None)
        if is_shard:
            if split is None or reading is None or holder == split.name:
                return split or reading
            # A shard may skip built-in stages before the reading stage, but not a user's stage.
            has_user_stage = reading.flow.is_split and reading.flow.may_nest
            return split if has_user_stage and holder != reading.name else reading
        if split and reading and not reading.flow.is_split and self._follows(holder, split.name):
            return split
        return reading

    def _follows(self, name: str, other: str) -> bool:
        order = self._old_order
        return name not in order or other not in order or order.index(name) >= order.index(other)


def _states(olds: Sequence[ReaderState | None], name: str) -> list[State]:
    return [(old or {}).get(name, NO_STATE).state for old in olds]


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
