"""From saved checkpoints to the states that this rank's readers start from."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import filterfalse, islice
from typing import Any

from pipeline.checkpoint.fingerprint import Fingerprint, differences, with_new_surveys
from pipeline.checkpoint.resharding import Resharder
from pipeline.checkpoint.stored import Checkpoint
from pipeline.checkpoint.tracking import RankState, ReaderState
from pipeline.core.chain import Link, all_links
from pipeline.core.errors import StateError, log
from pipeline.core.position import Position
from pipeline.core.sample import ShardPass, ShardSlice
from pipeline.core.stage import Saved
from pipeline.stages.sources.walk import LENIENT


def obstacle_in(links: list[Link]) -> str | None:
    for link in all_links(links):
        if not link.dormant and (obstacle := link.stage.obstacle()):
            return f"{link.name} {obstacle}"
    return None


def check_resumable(links: list[Link]) -> None:
    if obstacle := obstacle_in(links):
        raise StateError(f"This pipeline cannot resume exactly: {obstacle}")


def splits_late(links: list[Link]) -> bool:
    return any(link.kind == "split_batches" for link in links)


def resume(
    checkpoints: list[Checkpoint],
    is_list: bool,
    links: list[Link],
    fingerprint: Fingerprint,
    position: Position,
    strict: bool,
) -> Checkpoint:
    """The checkpoint that this rank would have saved, had it run this chain in this layout."""
    first, is_late = checkpoints[0], splits_late(links)
    _check_one_run(checkpoints)
    changes = differences(first.fingerprint, fingerprint)
    by_the_user = differences(with_new_surveys(first.fingerprint, fingerprint), fingerprint)
    if by_the_user and (strict or is_late != ("split_batches" in first.fingerprint)):
        raise StateError(
            f"The state is of another pipeline: {'; '.join(by_the_user)}. "
            + ("To go on regardless, pass strict=False." if strict else "The split cannot change.")
        )
    if changes:
        log.warning("Resuming with another pipeline: %s", "; ".join(changes))
    if not strict:
        checkpoints = [replace(c, readers=[*map(_lenient, c.readers)]) for c in checkpoints]

    resharder = Resharder(links, first.fingerprint, fingerprint)
    is_whole = len(present := {c.rank for c in checkpoints}) == len(checkpoints) == first.world_size
    own = checkpoints[0] if is_late else _of_same_layout(checkpoints, position, resharder)
    if is_list and not is_late and not is_whole:
        missing = list(islice(filterfalse(present.__contains__, range(first.world_size)), 20))
        raise StateError(f"The list lacks the states of ranks {missing} of {first.world_size}")
    # With all states at hand, another shard list is dealt out afresh: that is the exact way.
    if own and not (is_whole and not is_late and resharder.lists_changed()):
        return resharder.adapt(own) if changes else own
    if not is_whole or (strict and not is_list):
        raise StateError(
            f"The state is of rank {first.rank} of {first.world_size} with {len(first.readers)} "
            f"reader(s), and this is rank {position.rank} of {position.world_size} with "
            f"{position.workers}. To resume on another layout, pass a list of all ranks' states."
        )
    readers = resharder.reshard(checkpoints, position)
    epoch, held = max(c.epoch for c in checkpoints), RankState(readers, {}).held
    return replace(first, epoch=epoch, turn=0, counts={"read": held}, readers=readers)


def _check_one_run(checkpoints: Sequence[Checkpoint]) -> None:
    for name in ("world_size", "fingerprint"):
        if any(getattr(c, name) != getattr(checkpoints[0], name) for c in checkpoints):
            raise StateError(f"The states in the list are not of one run: their {name} differs")


def _of_same_layout(
    checkpoints: Sequence[Checkpoint], position: Position, resharder: Resharder
) -> Checkpoint | None:
    for c in checkpoints:
        layout = (c.rank, c.world_size, len(c.readers))
        same_nodes = c.ranks_per_node == position.ranks_per_node or not resharder.tie_to_nodes()
        if same_nodes and layout == (position.rank, position.world_size, position.workers):
            return c
    return None


def _lenient(reader: ReaderState) -> ReaderState:
    """Leniency is written into the state, so it lasts just as long as what it was meant for."""

    @cache
    def untagged(shard_pass: ShardPass) -> ShardPass:
        return shard_pass.replace(tag="")

    def relaxed(address: Any) -> Any:
        fields = (untagged(address[0]), *address[1:])
        return ShardSlice._make(fields) if isinstance(address, ShardSlice) else fields

    lenient = {}
    for name, (cursor, shelves) in reader.items():
        if "marks" in cursor:
            marks = [
                [at, key, LENIENT + seen.removeprefix(LENIENT)] for at, key, seen in cursor["marks"]
            ]
            cursor = {**cursor, "marks": marks}
        lenient[name] = Saved(cursor, {s: [*map(relaxed, held)] for s, held in shelves.items()})
    return lenient
