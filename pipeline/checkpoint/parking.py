"""Keeps the place of a source that has left the chain, in case it comes back."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pipeline.checkpoint.stored import Checkpoint, Parked, as_own_states, as_text
from pipeline.checkpoint.tracking import RankState, ReaderState
from pipeline.core.chain import source_of
from pipeline.core.context import GONE, NO_STATE, Counts
from pipeline.core.declared import DORMANT, ORIGINS


def park(saved: Checkpoint, source: str, is_shared: bool, counts: Counts) -> Parked:
    """Returns a source's part of a state, and counts the samples in it as dropped.

    `is_shared` says that the source comes before the split, so that its state fits any reader.
    """

    def own(by_stage: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in by_stage.items() if source_of(name) == source}

    decisions = saved.decisions or {}
    stages = {name: entry for name, entry in decisions.items() if not name.startswith("#")}
    alone = saved._replace(
        fingerprint=own(decisions.get(DORMANT, {}) | saved.fingerprint),
        counts={},
        readers=list(map(own, saved.readers)),
        decisions=own(stages) | {ORIGINS: own(decisions.get(ORIGINS, {}))},
        lists=own(saved.lists),
        parked=[],
    )
    if is_shared:
        alone = alone._replace(rank=0, world_size=1, turn=0)
    state = RankState(alone.readers, {})
    counts["read"] += state.backlog
    counts[GONE] += state.backlog + state.held
    return Parked(source, alone.rank, alone.world_size, as_text(alone))


def states_by_source(checkpoints: Iterable[Checkpoint]) -> dict[str, dict[str, Any]]:
    """Returns a state to load for each parked source, with all of its ranks that are at hand."""
    texts: dict[str, dict[int, str]] = defaultdict(dict)
    for checkpoint in checkpoints:
        for parked in checkpoint.parked:
            texts[parked.source][parked.rank] = parked.text
    return {source: as_own_states(by_rank) for source, by_rank in texts.items()}


def with_source(ours: Checkpoint, source: Checkpoint) -> Checkpoint:
    """Adds the resumed state of a source that was parked, unless that epoch is over."""
    if source.epoch != ours.epoch:
        return ours
    added = [source.readers[worker % len(source.readers)] for worker in range(len(ours.readers))]
    state, counts = RankState(added, {}), defaultdict(int, ours.counts)
    recovered = min(counts[GONE], state.held + state.backlog)
    counts[GONE] -= recovered
    counts["read"] += state.held - recovered
    return ours._replace(counts=counts, readers=list(map(_joined, ours.readers, added)))


def _joined(reader: ReaderState, added: ReaderState) -> ReaderState:
    joined = dict(reader)
    for name, own in added.items():
        buffers = dict(own.buffers)
        for buffer, sent_back in reader.get(name, NO_STATE).buffers.items():
            buffers[buffer] = [*sent_back, *buffers.get(buffer, ())]
        joined[name] = own._replace(buffers=buffers)
    return joined
