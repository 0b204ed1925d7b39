"""Handing out again what was outstanding, when the layout or the chain has changed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pipeline.checkpoint.catching_up import Split, epochs_to_finish, readers_in, splits_in
from pipeline.checkpoint.stored import Checkpoint
from pipeline.checkpoint.tracking import ReaderState
from pipeline.core.buffer import BACKLOG, RESERVOIR
from pipeline.core.chain import Link, all_links, routes
from pipeline.core.context import NO_STATE, StageState
from pipeline.core.declared import SHARDS, Change, State
from pipeline.core.errors import StateError, log
from pipeline.core.nesting import first_leaf, members_of, samples_at, unmarked
from pipeline.core.position import Position
from pipeline.core.sample import ShardSlice


class _Work(defaultdict[tuple[str, str], list[Any]]):
    """Addresses by the stage and buffer that they go to."""

    def __init__(self) -> None:
        super().__init__(list)
        self.orphans = 0


class Resharder:
    """Work that loses its place goes back to a split or a reader, and through the chain again."""

    def __init__(self, links: list[Link], old_order: list[str], changes: dict[str, Change]) -> None:
        self._links, self._old_order, self._changes = links, old_order, changes
        self._by_name = {link.name: link for link in all_links(links)}
        self._routes = {route[0].source: route for route in routes(links)}

    def tie_to_nodes(self) -> Link | None:
        return next((link for link in self._by_name.values() if link.traits.ties_to_nodes), None)

    def adapt(self, checkpoint: Checkpoint) -> Checkpoint:
        """Each reader keeps its place. Buffers that have changed give back what they held."""
        counts, readers = defaultdict(int, checkpoint.counts), []
        for old in checkpoint.readers:
            kept = {name: own for name, own in old.items() if self._carries_over(name)}
            work = _Work()
            self._collect([old], set(kept), work)
            for (name, buffer), addresses in work.items():
                _put_first(_in_reading_order(addresses), kept, name, buffer)
            # What they held is read once more.
            counts["read"] += work.orphans - sum(old[name].held for name in old.keys() - kept)
            counts["dropped", "gone on resume"] += work.orphans
            readers.append(kept)
        return checkpoint._replace(counts=counts, readers=readers)

    def _carries_over(self, name: str) -> bool:
        change = self._changes.get(name, Change.KEEP)
        if change is Change.REFUSE:
            raise StateError(f"{name} cannot change its arguments in mid-run")
        return name in self._by_name and change in (Change.KEEP, Change.REDEAL)

    def reshard(self, checkpoints: Sequence[Checkpoint], position: Position) -> list[ReaderState]:
        """This rank's readers in the latest epoch, from all readers of the old layout.

        What slower ranks have left of earlier epochs comes first.
        """
        if tie := self.tie_to_nodes():
            raise StateError(f"{tie.name} ties data to nodes, so it resumes only as it was saved")
        layout = Position(world_size=len(checkpoints), workers=len(checkpoints[0].readers))
        splits, latest = list(splits_in(self._links, layout)), max(c.epoch for c in checkpoints)
        shared = {link.name for split in splits for link in all_links(split.before)}
        starts, works = [], []
        for epoch in (latest, *reversed(epochs_to_finish(checkpoints))):
            olds, work = readers_in(epoch, checkpoints), _Work()
            starts.append(self._merged(olds, shared))  # in every epoch, since a stage may refuse
            for split in splits:
                for address in split.not_yet_dealt(olds, epoch, to_its_end=epoch < latest):
                    work[split.link.name, BACKLOG].append(address)
            self._collect(list(filter(None, olds)), shared, work)
            works.append(work)
        for split in splits:
            starts[0] |= self._furthest_state(split, readers_in(latest, checkpoints))
        if orphans := sum(work.orphans for work in works):
            log.warning("Left out %d held samples, whose sources are gone", orphans)
        readers = [dict(starts[0]) for _ in range(position.workers)]
        parts = position.workers * position.world_size
        for offset, ((name, buffer), addresses) in enumerate(e for w in works for e in w.items()):
            addresses = _in_reading_order(addresses)
            for worker, reader in enumerate(readers):
                number = (worker * position.world_size + position.rank + offset) % parts
                _put_first(_part(addresses, number, parts), reader, name, buffer)
        return readers

    def _merged(self, olds: Sequence[ReaderState | None], shared: set[str]) -> ReaderState:
        """The states of the stages that differ from reader to reader."""
        return {
            name: StageState(state, {})
            for name, link in self._by_name.items()
            if name not in shared and (state := link.stage.merge_states(_states(olds, name)))
        }

    def _furthest_state(self, split: Split, olds: list[ReaderState | None]) -> ReaderState:
        """Of the stages before a split, which all readers share."""
        furthest = split.furthest(olds)
        shared = {
            n: furthest[n] for link in all_links(split.before) if (n := link.name) in furthest
        }
        for name in shared:
            if any(shared[name]) and not self._carries_over(name):
                raise StateError(f"{name} stands before the split, and cannot change now")
        return shared

    def _collect(self, olds: list[ReaderState], kept: set[str], work: _Work) -> None:
        """Add what the stages that are not `kept` hold."""
        states = {name: _states(olds, name) for name in self._by_name}
        for holder, own in (entry for old in olds for entry in old.items() if entry[0] not in kept):
            for address in (a for b, held in own.buffers.items() if b != RESERVOIR for a in held):
                # A batch may be of several sources, which need not come back at one place.
                members = list(members_of(address))
                homes = [self._home(holder, unmarked(member)) for member in members]
                parts = [address] if len(set(homes)) == 1 else members
                for part, home in zip(parts, homes, strict=False):
                    if home:
                        buffer, addresses = home.stage.readmit(part, states[home.name])
                        work[home.name, buffer] += addresses
                    else:
                        work.orphans += samples_at(part)

    def _home(self, holder: str, address: Any) -> Link | None:
        """The stage at which a source's shard or sample can enter the chain again."""
        route = self._routes.get(address[0].source, [])
        reader = next((link for link in route if link.traits.takes == SHARDS), None)
        split = next((link for link in route if link.traits.splits), None)
        if isinstance(address, ShardSlice):
            if split is None or reader is None or holder == split.name:
                return split or reader
            # A shard may skip our own stages on its way to the reader, but not a user's.
            passes_users = reader.flow.is_split and reader.flow.may_nest and holder != reader.name
            return split if passes_users else reader
        if split and reader and not reader.flow.is_split and self._follows(holder, split.name):
            return split
        return reader

    def _follows(self, name: str, other: str) -> bool:
        order = self._old_order
        return name not in order or other not in order or order.index(name) >= order.index(other)


def _states(olds: Sequence[ReaderState | None], name: str) -> list[State]:
    return [(old or {}).get(name, NO_STATE).state for old in olds]


def _put_first(addresses: list[Any], reader: ReaderState, name: str, buffer: str) -> None:
    own = reader.get(name, NO_STATE)
    merged = addresses + own.buffers.get(buffer, [])
    reader[name] = own._replace(buffers=own.buffers | {buffer: merged})


def _in_reading_order(addresses: list[Any]) -> list[Any]:
    """Earlier passes first, and a shard's samples together, so that their ranges can be joined."""

    def place(address: Any) -> tuple[int, ...]:
        shard_pass, *where = first_leaf(address)
        return shard_pass.pass_number, shard_pass.uid, *where

    return sorted(addresses, key=place)


def _part(addresses: list[Any], number: int, parts: int) -> list[Any]:
    if addresses and isinstance(addresses[0], ShardSlice):
        return addresses[number::parts]
    return addresses[len(addresses) * number // parts : len(addresses) * (number + 1) // parts]
