"""Handing out again what was outstanding, when the layout or the chain has changed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from pipeline.core.backlog import SHELF
from pipeline.core.chain import Link, all_links, open_chain, routes
from pipeline.core.errors import StateError, log
from pipeline.core.position import Position
from pipeline.core.sample import Piece
from pipeline.core.stage import Context, Saved
from pipeline.loading.checkpoint import Checkpoint
from pipeline.loading.fingerprint import Fingerprint
from pipeline.loading.ledger import ReaderState
from pipeline.planning.dealing import Dealer, seat_of
from pipeline.stages.mix import mix
from pipeline.stages.reading.interleave import Reader
from pipeline.stages.split import split

_NOTHING = Saved({}, {})


class Redealer:
    """Work that loses its place goes back to a split or a reader, and through the chain again."""

    def __init__(self, links: list[Link], then: Fingerprint, now: Fingerprint, epoch: int) -> None:
        self._links, self._then, self._now, self._epoch = links, then, now, epoch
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
        if link.kind == "split" and then and now and then != now:
            raise StateError(f"{name} cannot change its by= in mid-run")
        return link.dormant or link.kind not in ("shuffle", "bucket") or then == now

    def redeal(self, checkpoints: Sequence[Checkpoint], position: Position) -> list[ReaderState]:
        """This rank's readers, from all readers of the old layout."""
        if tie := self.tie_to_nodes():
            raise StateError(f"{tie.name} ties data to nodes, so it resumes only as it was saved")
        # In the order of their seats: ranks vary fastest.
        olds = [
            r for workers in zip(*(c.readers for c in checkpoints), strict=True) for r in workers
        ]
        work = _Work()
        shared = self._before_splits(olds, work)
        for old in olds:
            for name, saved in old.items():
                if name not in shared or self._by_name[name].kind == "split":
                    self._collect(name, saved, work)
        shared = self._clocks(olds) | shared
        if work.orphans:
            log.warning("Left out %d held samples, whose sources are gone", work.orphans)
        seats = [seat_of(replace(position, worker=w), "rank") for w in range(position.workers)]
        readers = [dict(shared) for _ in seats]
        for offset, ((name, shelf), addresses) in enumerate(work.items()):
            addresses = _in_reading_order(addresses)
            for reader, seat in zip(readers, seats, strict=True):
                cursor, shelves = reader.get(name, _NOTHING)
                ours = _part(addresses, (seat.reader + offset) % seat.readers, seat.readers)
                reader[name] = Saved(cursor, {**shelves, shelf: ours})
        return readers

    def _before_splits(self, olds: list[ReaderState], work: "_Work") -> ReaderState:
        """The furthest state of what all readers share. What slower ones skipped goes to `work`."""
        shared: ReaderState = {}
        for chain, endless in self._chains_to_a_split(self._links, endless=False):
            name = chain[-1].name
            dealers = [old.get(name, _NOTHING).cursor.get("dealer") or {"seen": 0} for old in olds]
            ranked = sorted(range(len(olds)), key=lambda at: dealers[at]["seen"])
            slowest, furthest = ranked[0], ranked[-1]
            for link in all_links(chain[:-1]):
                if link.name in olds[furthest] and self._carries_over(link.name):
                    shared[link.name] = olds[furthest][link.name]
                elif link.name in olds[furthest]:
                    raise StateError(f"{link.name} stands before the split, and cannot change now")
            if behind := dealers[furthest]["seen"] - dealers[slowest]["seen"]:
                dealer = Dealer(**{**dealers[slowest], "readers": len(olds)})
                dealer.pieces = dealers[furthest]["pieces"]
                context = Context(epoch=self._epoch, saved=olds[slowest], endless=endless)
                for item in islice(open_chain(chain[:-1], context), behind):
                    for reader, address in dealer.deal(item):
                        if not address:
                            raise StateError(
                                f"{name} deals items without an address, such as batches"
                            )
                        if dealer.seen > dealers[reader]["seen"]:
                            work[name, SHELF].append(address)
            shared[name] = _NOTHING
        return shared

    def _chains_to_a_split(
        self, links: list[Link], endless: bool
    ) -> Iterator[tuple[list[Link], bool]]:
        """Each with whether a mix above it makes it endless."""
        kinds, source = [link.kind for link in links], links[0].stage
        if "split" in kinds:
            yield links[: kinds.index("split") + 1], endless
        elif isinstance(source, mix):
            for branch in links[0].branches.values():
                yield from self._chains_to_a_split(
                    branch, endless or source.plan.on_end == "restart"
                )
        else:
            raise StateError("A chain without split() resumes only on the layout that saved it")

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
                is_piece = isinstance(address, Piece)
                if target := self._home(holder, address[0].source, is_piece):
                    work[target].append(address)
                else:
                    work.orphans += not is_piece

    def _home(self, holder: str, source: str, is_piece: bool) -> tuple[str, str] | None:
        """The shelf from which a source's shard or sample can enter the chain again."""
        route = self._routes.get(source, [])
        reader = next((at for at, link in enumerate(route) if isinstance(link.stage, Reader)), None)
        divider = next((at for at, link in enumerate(route) if link.kind == "split"), None)
        if is_piece and divider is not None and (reader is None or holder == route[divider].name):
            return route[divider].name, SHELF
        if reader is None:
            return None
        if is_piece:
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
    if isinstance(addresses[0], Piece):
        return addresses[number::parts]
    return addresses[len(addresses) * number // parts : len(addresses) * (number + 1) // parts]
