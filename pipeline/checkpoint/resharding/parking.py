"""Keeps the place of a source that has left the chain, in case it comes back."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from pipeline.base.batch_address import BatchAddress, first_leaf, samples_at
from pipeline.base.seeds import digest
from pipeline.chain.declarations import DORMANT, ORIGINS
from pipeline.chain.links import Link, is_within, source_of
from pipeline.chain.position import Position
from pipeline.checkpoint.resharding.counters import PARKED
from pipeline.checkpoint.resharding.homes import (
    Home,
    buffers_in,
    forms_at,
    has_left,
    last_home,
    parts_by_home,
)
from pipeline.checkpoint.stored import (
    Checkpoint,
    Parked,
    Relaxing,
    as_own_states,
    as_text,
    bare_checkpoint,
    decode,
)
from pipeline.checkpoint.tracking import RankState, ReaderState, put_first
from pipeline.runtime.buffer import RESERVOIR, is_backlog
from pipeline.runtime.context import NO_STATE
from pipeline.runtime.counts import GONE, Counts


class PutBack(NamedTuple):
    """A parked source that is in the chain again."""

    key: str
    resumed: Checkpoint  # the state of its own stages
    parts: list[Parked]
    routes: dict[str, list[Link]]  # by the old name of each source in it


def park(saved: Checkpoint, source: str, is_shared: bool, counts: Counts) -> Parked:
    """Returns a source's part of a state, and counts the samples in it as dropped.

    `is_shared` says that the source comes before the split, so that its state fits any reader.
    """
    decisions = saved.decisions or {}
    own_decisions = _within(source, decisions)
    for entry in (ORIGINS, DORMANT):
        own_decisions[entry] = _within(source, decisions.get(entry, {}))
    alone = saved._replace(
        fingerprint=_within(source, saved.fingerprint),
        counts={},
        readers=[_within(source, reader) for reader in saved.readers],
        decisions=own_decisions,
        lists=_within(source, saved.lists),
        parked=[],
    )
    if is_shared:
        alone = alone._replace(rank=0, world_size=1, turn=0)
    state = RankState(alone.readers, {})
    counts["read"] += state.backlog
    counts[GONE] += state.backlog + state.held
    parked = park_downstream(saved, source, counts)
    counts[PARKED, parked.key] += state.backlog + state.held
    return parked._replace(rank=alone.rank, world_size=alone.world_size, state=as_text(alone))


def park_downstream(saved: Checkpoint, source: str, counts: Counts) -> Parked:
    """Returns a source's items that the stages after a mix hold, and counts them as dropped."""
    key = digest(json.dumps(_within(source, saved.known_stages)))
    readers = []
    for reader in saved.readers:
        own: ReaderState = {}
        for name, buffer in _buffers_outside(source, reader):
            items, _ = _divided(source, reader[name].buffers[buffer])
            if items:
                put_first(items, own, name, buffer)
                gone = sum(map(samples_at, items))
                counts[GONE] += gone
                counts[PARKED, key] += gone
        readers.append(own)
    # The text has no rank, so that the copies of a source before the split are equal.
    downstream = bare_checkpoint(saved.epoch, readers)
    return Parked(key, saved.rank, saved.world_size, "", as_text(downstream))


def without_downstream(reader: ReaderState, source: str, counts: Counts) -> ReaderState:
    """Takes a parked source's items out of the stages after a mix.

    If they stayed until the stages run, a state saved before that would have them twice.
    """
    reader = dict(reader)
    for name, buffer in list(_buffers_outside(source, reader)):
        own = reader[name]
        items, rest = _divided(source, own.buffers[buffer])
        gone = sum(map(samples_at, items))
        if is_backlog(buffer):
            counts["read"] += gone
        else:
            own = own._replace(held=own.held - gone)
        reader[name] = own._replace(buffers=own.buffers | {buffer: rest})
    return reader


def _divided(source: str, addresses: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the items of `source`, and the others. A batch may have a part in each."""
    own, others = [], []
    for address in addresses:
        if type(address) is BatchAddress:
            own_members, other_members = _divided(source, address.members)
            if own_members:
                own.append(address._replace(members=tuple(own_members)))
            if other_members:
                others.append(address._replace(members=tuple(other_members)))
        elif is_within(first_leaf(address)[0].source, source):
            own.append(address)
        else:
            others.append(address)
    return own, others


def _buffers_outside(source: str, reader: ReaderState) -> Iterator[tuple[str, str]]:
    for name, own in reader.items():
        for buffer in own.buffers:
            if buffer != RESERVOIR and not is_within(source_of(name), source):
                yield name, buffer


def _within(source: str, by_stage: dict[str, Any]) -> dict[str, Any]:
    return {name: own for name, own in by_stage.items() if is_within(source_of(name), source)}


def parked_in(checkpoints: Iterable[Checkpoint]) -> dict[str, list[Parked]]:
    parts: dict[str, dict[Parked, None]] = defaultdict(dict)
    for checkpoint in checkpoints:
        for part in checkpoint.parked:
            parts[part.key][part] = None
    return {key: list(own) for key, own in parts.items()}


def states_in(parts: list[Parked]) -> dict[str, Any]:
    return as_own_states({part.rank: part.state for part in parts if part.state})


def with_source(ours: Checkpoint, source: PutBack, position: Position) -> Checkpoint:
    """Adds the state of a source that was parked, unless that epoch is over.

    Its samples may return to other ranks than those that count them as gone. So each rank takes
    back all that it counted, and then counts those of its new share that cannot return.
    """
    resumed = source.resumed
    parked = [part for part in ours.parked if part.key != source.key] + resumed.parked
    counts = defaultdict(int, ours.counts)
    gone_before = counts[GONE]
    counts[GONE] -= min(gone_before, counts.pop((PARKED, source.key), 0))
    readers = ours.readers
    lost = resumed.counts[GONE]
    if resumed.epoch == ours.epoch:
        added = [resumed.readers[worker % len(resumed.readers)] for worker in range(len(readers))]
        readers = list(map(_joined, readers, added))
    else:
        state = RankState(resumed.readers, {})
        lost += state.held + state.backlog
    if resumed.rank % position.world_size == position.rank:
        counts[GONE] += lost
        for key in {part.key for part in resumed.parked}:  # a mix is back without these sources
            counts[PARKED, key] += resumed.counts[PARKED, key]
    for part in source.parts:
        lost = _hand_back(part, source, readers, position, ours.epoch)
        if part.rank % position.world_size == position.rank:
            counts[GONE] += lost
    held = RankState(readers, {}).held - RankState(ours.readers, {}).held
    counts["read"] += held + counts[GONE] - gone_before
    return ours._replace(counts=counts, readers=readers, parked=parked)


def _joined(reader: ReaderState, added: ReaderState) -> ReaderState:
    joined = reader | added
    for name in added:
        for buffer, sent_back in reader.get(name, NO_STATE).buffers.items():
            put_first(list(sent_back), joined, name, buffer)
    return joined


def _hand_back(
    parked: Parked, source: PutBack, readers: list[ReaderState], position: Position, epoch: int
) -> int:
    """Lets the items that the stages after the mix had held enter the chain again.

    Returns the number of samples that cannot.
    """
    lost = 0
    work: dict[tuple[int, str, str], list[Any]] = defaultdict(list)
    numbers = count()
    for home, item in _downstream_items(parked, source, epoch):
        if not home:
            lost += samples_at(item)
            continue
        link, number = home.link, next(numbers)
        forms = forms_at(link, readers) if home.may_nest else []
        buffer, addresses = home.stage.readmit(item, forms)
        workers: Iterable[int] = range(len(readers))  # before the split, all read everything
        if link.flow.is_split or link.traits.splits:
            is_ours = parked.rank % position.world_size == position.rank
            workers = [number % len(readers)] if is_ours else []
        for worker in workers:
            work[worker, link.name, buffer] += addresses
    for (worker, stage, buffer), addresses in work.items():
        put_first(addresses, readers[worker], stage, buffer)
    return lost


def _downstream_items(
    parked: Parked, source: PutBack, epoch: int
) -> Iterator[tuple[Home | None, Any]]:
    """Yields each item with the stage at which it enters in this epoch, if any."""

    def is_open(holder: str, order: list[str], last: Link, link: Link) -> bool:
        if link.traits.expands:
            return has_left(holder, link, order)
        # Before such a split, the readers are at different places, so nothing may be added there.
        return bool(link.traits.splits) and link.name in source.resumed.fingerprint

    names = {old_name: route[0].source for old_name, route in source.routes.items()}
    saved = decode(as_own_states({0: parked.downstream}), Relaxing(names, lambda same: same))[0]
    routes = list(source.routes.values()) if saved.epoch == source.resumed.epoch == epoch else []
    homes: dict[str, Home | None] = {}
    for held in buffers_in(saved, staying=()):
        for route in routes:
            order = [link.name for link in route]
            homes[route[0].source] = last_home(route, partial(is_open, held.place.stage, order))
        for item in held.addresses:
            for part, home in parts_by_home(item, lambda leaf: homes.get(leaf[0].source)):
                yield home, part
