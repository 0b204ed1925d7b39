"""Handing out again what was outstanding, when the layout or the chain has changed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.checkpoint.catching_up import EarlySplit, early_splits, epochs_to_finish, readers_in
from pipeline.checkpoint.fingerprint import Fingerprint, differences
from pipeline.checkpoint.stored import Checkpoint
from pipeline.checkpoint.tracking import ReaderState
from pipeline.core.backlog import SHELF
from pipeline.core.chain import Link, all_links, routes
from pipeline.core.errors import StateError, log
from pipeline.core.position import Position
from pipeline.core.sample import ShardSlice
from pipeline.core.stage import Saved
from pipeline.stages.mixing.mix import mix
from pipeline.stages.reading.interleave import Reader
from pipeline.stages.splitting.assigner import slot_of
from pipeline.stages.splitting.split import split

_NOTHING = Saved({}, {})


class Resharder:
    """Work that loses its place goes back to a split or a reader, and through the chain again."""

    def __init__(self, links: list[Link], then: Fingerprint, now: Fingerprint) -> None:
        self._links, self._then, self._now = links, then, now
        self._by_name = {link.name: link for link in all_links(links)}
        self._routes = {route[0].source: route for route in routes(links)}

    def tie_to_nodes(self) -> Link | None:
        for link in self._by_name.values():
            stage = link.stage
            if isinstance(stage, split) and stage.by != "rank":
                return link
            if isinstance(stage, mix) and stage.plan.strategy == "pinned":
                return link
        return None

    def lists_changed(self) -> bool:
        return any(
            said.get("entries") != self._then.get(name, said).get("entries")
            for name, said in self._now.items()
        )

    def adapt(self, checkpoint: Checkpoint) -> Checkpoint:
        """Each reader keeps its place. Buffers that have changed give back what they held."""
        counts, readers = defaultdict(int, checkpoint.counts), []
        for old in checkpoint.readers:
            kept = {name: saved for name, saved in old.items() if self._carries_over(name)}
            work = _Work()
            for name in old.keys() - kept.keys():
                counts["read"] -= old[name].cursor.get("held", 0)  # they are read once more
            for name, saved in old.items():
                if name not in kept:
                    self._collect(name, saved, work)
            for (name, shelf), addresses in work.items():
                cursor, shelves = kept.get(name, _NOTHING)
                merged = [*_in_reading_order(addresses), *shelves.get(shelf, ())]
                kept[name] = Saved(cursor, {**shelves, shelf: merged})
            counts["read"] += work.orphans
            counts["dropped", "gone on resume"] += work.orphans
            readers.append(kept)
        return replace(checkpoint, counts=counts, readers=readers)

    def _carries_over(self, name: str) -> bool:
        link = self._by_name.get(name)
        if link is None:
            return False
        then, now = self._then.get(name), self._now.get(name)
        has_changed = then is None or now is None or bool(differences({name: then}, {name: now}))
        if link.kind == "split" and then and now and has_changed:
            raise StateError(f"{name} cannot change its by= in mid-run")
        return link.dormant or link.kind not in ("shuffle", "bucket") or not has_changed

    def reshard(self, checkpoints: Sequence[Checkpoint], position: Position) -> list[ReaderState]:
        """This rank's readers in the latest epoch, from all readers of the old layout.

        What slower ranks have left of earlier epochs comes first.
        """
        if tie := self.tie_to_nodes():
            raise StateError(f"{tie.name} ties data to nodes, so it resumes only as it was saved")
        splits, epoch = list(early_splits(self._links)), max(c.epoch for c in checkpoints)
        olds = readers_in(epoch, checkpoints)
        shared = self._clocks([old or {} for old in olds])
        for divider in splits:
            shared |= self._furthest_state(divider, olds)
        works = [self._outstanding(splits, olds, epoch, to_its_end=False)]
        works += [
            self._outstanding(splits, readers_in(earlier, checkpoints), earlier, to_its_end=True)
            for earlier in reversed(epochs_to_finish(checkpoints))
        ]
        if orphans := sum(work.orphans for work in works):
            log.warning("Left out %d held samples, whose sources are gone", orphans)
        slots = [slot_of(replace(position, worker=w), "rank") for w in range(position.workers)]
        readers = [dict(shared) for _ in slots]
        shelved = (entry for work in works for entry in work.items())
        for offset, ((name, shelf), addresses) in enumerate(shelved):
            addresses = _in_reading_order(addresses)
            for reader, slot in zip(readers, slots, strict=True):
                cursor, shelves = reader.get(name, _NOTHING)
                ours = _part(addresses, (slot.reader + offset) % slot.readers, slot.readers)
                reader[name] = Saved(cursor, {**shelves, shelf: ours + shelves.get(shelf, [])})
        return readers

    def _furthest_state(self, divider: EarlySplit, olds: list[ReaderState | None]) -> ReaderState:
        """Of the stages before a split, which all readers share."""
        furthest, shared = divider.furthest(olds), {}
        for link in divider.links_before():
            if link.name in furthest and not self._carries_over(link.name):
                raise StateError(f"{link.name} stands before the split, and cannot change now")
            if link.name in furthest:
                shared[link.name] = furthest[link.name]
        return shared | {divider.name: _NOTHING}

    def _outstanding(
        self, splits: list[EarlySplit], olds: list[ReaderState | None], epoch: int, to_its_end: bool
    ) -> "_Work":
        """What the readers hold, and what the splits have yet to deal to them."""
        work = _Work()
        for divider in splits:
            for address in divider.not_yet_dealt(olds, epoch, to_its_end):
                work[divider.name, SHELF].append(address)
        shared = {link.name for divider in splits for link in divider.links_before()}
        for old in filter(None, olds):
            for name, saved in old.items():
                if name not in shared:
                    self._collect(name, saved, work)
        return work

    def _clocks(self, olds: list[ReaderState]) -> ReaderState:
        """Of a mix, only the clock goes on: its weights may follow it."""
        return {
            name: Saved(
                {"clock": max(old.get(name, _NOTHING).cursor.get("clock", 0) for old in olds)}, {}
            )
            for name, link in self._by_name.items()
            if link.branches
        }

    def _collect(self, holder: str, saved: Saved, work: "_Work") -> None:
        for shelf, addresses in saved.shelves.items():
            if shelf == "reservoir":  # those have been delivered
                continue
            for address in addresses:
                is_slice = isinstance(address, ShardSlice)
                if target := self._home(holder, address[0].source, is_slice):
                    work[target].append(address)
                else:
                    work.orphans += not is_slice

    def _home(self, holder: str, source: str, is_slice: bool) -> tuple[str, str] | None:
        """The shelf from which a source's shard or sample can enter the chain again."""
        route = self._routes.get(source, [])
        reader = next((at for at, link in enumerate(route) if isinstance(link.stage, Reader)), None)
        divider = next((at for at, link in enumerate(route) if link.kind == "split"), None)
        if is_slice and divider is not None and (reader is None or holder == route[divider].name):
            return route[divider].name, SHELF
        if reader is None:
            return None
        if is_slice:
            return route[reader].name, "waiting"
        if divider is not None and divider > reader and self._follows(holder, route[divider].name):
            return route[divider].name, SHELF
        return route[reader].name, SHELF

    def _follows(self, name: str, other: str) -> bool:
        order = list(self._then)
        return name not in order or other not in order or order.index(name) >= order.index(other)


class _Work(defaultdict[tuple[str, str], list[Any]]):
    """Addresses by the stream and shelf that they go to."""

    def __init__(self) -> None:
        super().__init__(list)
        self.orphans = 0


def _in_reading_order(addresses: list[Any]) -> list[Any]:
    """Earlier passes first, and a shard's samples together, so that their ranges can be joined."""
    return sorted(addresses, key=lambda a: (a[0].pass_number, a[0].uid, *a[1:]))


def _part(addresses: list[Any], number: int, parts: int) -> list[Any]:
    if isinstance(addresses[0], ShardSlice):
        return addresses[number::parts]
    return addresses[len(addresses) * number // parts : len(addresses) * (number + 1) // parts]
