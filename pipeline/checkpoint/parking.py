"""Keeps the place of a source that has left the chain, in case it comes back."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from pipeline.checkpoint.stored import Checkpoint, Parked, as_own_states, as_text
from pipeline.checkpoint.tracking import RankState, ReaderState, put_first
from pipeline.core.chain import Link, is_within, source_of
from pipeline.core.context import GONE, NO_STATE, Counts
from pipeline.core.declared import DORMANT, ORIGINS
from pipeline.core.position import Position
from pipeline.core.sample import ShardPass, ShardSlice
from pipeline.core.seeds import digest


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
    shards = park_shards(saved, source)
    return shards._replace(rank=alone.rank, world_size=alone.world_size, state=as_text(alone))


def park_shards(saved: Checkpoint, source: str) -> Parked:
    """Returns the unread parts of a source's shards that the stages after a mix hold."""
    rows = []
    for reader in saved.readers:
        for name in reader.keys() - _within(source, reader).keys():
            for part in (part for held in reader[name].buffers.values() for part in held):
                if type(part) is ShardSlice and is_within(part.shard_pass.source, source):
                    rows.append([saved.epoch, part.shard_pass.stored(), *part[1:]])
    key = digest(json.dumps(_within(source, saved.known_stages)))
    return Parked(key, saved.rank, saved.world_size, "", json.dumps(sorted(rows)))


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
    """Adds the state of a source that was parked, unless that epoch is over."""
    resumed = source.resumed
    parked = [part for part in ours.parked if part.key != source.key] + resumed.parked
    if resumed.epoch != ours.epoch:
        return ours._replace(parked=parked)
    added = [resumed.readers[worker % len(resumed.readers)] for worker in range(len(ours.readers))]
    state, counts = RankState(added, {}), defaultdict(int, ours.counts)
    recovered = min(counts[GONE], state.held + state.backlog)
    counts[GONE] -= recovered
    counts["read"] += state.held - recovered
    readers = list(map(_joined, ours.readers, added))
    for part in source.parts:
        _hand_back_shards(part, source.routes, readers, ours.epoch, position)
    return ours._replace(counts=counts, readers=readers, parked=parked)


def _joined(reader: ReaderState, added: ReaderState) -> ReaderState:
    joined = reader | added
    for name in added:
        for buffer, sent_back in reader.get(name, NO_STATE).buffers.items():
            put_first(list(sent_back), joined, name, buffer)
    return joined


def _hand_back_shards(
    parked: Parked,
    routes: dict[str, list[Link]],
    readers: list[ReaderState],
    epoch: int,
    position: Position,
) -> None:
    for number, (then, (source, name, *version), *where) in enumerate(json.loads(parked.shards)):
        reading = next((link for link in routes.get(source, ()) if link.traits.reads), None)
        if reading is None or then != epoch:
            continue
        part = ShardSlice(ShardPass(routes[source][0].source, tuple(name), *version), *where)
        buffer, addresses = reading.stage.readmit(part, [])
        takers = readers  # before the split, every reader reads every shard
        if reading.flow.is_split:
            is_ours = parked.rank % position.world_size == position.rank
            takers = [readers[number % len(readers)]] if is_ours else []
        for reader in takers:
            put_first(addresses, reader, reading.name, buffer)
