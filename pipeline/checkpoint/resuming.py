"""From saved checkpoints to the states that this rank's readers start from."""

from collections.abc import Sequence
from functools import cache
from itertools import filterfalse, islice
from typing import Any

from pipeline.checkpoint.fingerprint import Fingerprint, changes_by_stage, differences
from pipeline.checkpoint.resharding import Resharder
from pipeline.checkpoint.stored import Checkpoint
from pipeline.checkpoint.tracking import RankState, ReaderState
from pipeline.core.chain import Link, all_links, routes
from pipeline.core.declared import Change
from pipeline.core.errors import StateError, log
from pipeline.core.nesting import with_leaves
from pipeline.core.position import Position
from pipeline.core.sample import ShardPass, ShardSlice


def resume(
    checkpoints: list[Checkpoint],
    is_list: bool,
    links: list[Link],
    fingerprint: Fingerprint,
    position: Position,
    strict: bool,
) -> Checkpoint:
    """The checkpoint that this rank would have saved, had it run this chain in this layout."""
    first, is_shared = checkpoints[0], links[-1].shares_state
    _check_one_run(checkpoints)
    changes = changes_by_stage(links, first.fingerprint, fingerprint)
    upgraded = {name: fingerprint[name] for name in changes if changes[name] is Change.UPGRADE}
    by_the_user = differences(first.fingerprint | upgraded, fingerprint)
    if by_the_user and (strict or _splits_otherwise(first, links)):
        raise StateError(
            f"The state is of another pipeline: {'; '.join(by_the_user)}. "
            + ("To go on regardless, pass strict=False." if strict else "The split cannot change.")
        )
    if found := differences(first.fingerprint, fingerprint):
        log.warning("Resuming with another pipeline: %s", "; ".join(found))
    if not strict:
        checkpoints = [
            c._replace(readers=[_lenient(r, links) for r in c.readers]) for c in checkpoints
        ]

    resharder = Resharder(links, list(first.fingerprint), changes)
    is_whole = len(present := {c.rank for c in checkpoints}) == len(checkpoints) == first.world_size
    own = checkpoints[0] if is_shared else _of_same_layout(checkpoints, position, resharder)
    if is_list and not is_shared and not is_whole:
        missing = list(islice(filterfalse(present.__contains__, range(first.world_size)), 20))
        raise StateError(f"The list lacks the states of ranks {missing} of {first.world_size}")
    # With all states at hand, another shard list is dealt out afresh: that is the exact way.
    if own and not (is_whole and not is_shared and Change.REDEAL in changes.values()):
        return resharder.adapt(own) if found else own
    if not is_whole or (strict and not is_list):
        raise StateError(
            f"The state is of rank {first.rank} of {first.world_size} with {len(first.readers)} "
            f"reader(s), and this is rank {position.rank} of {position.world_size} with "
            f"{position.workers}. To resume on another layout, pass a list of all ranks' states."
        )
    readers = resharder.reshard(checkpoints, position)
    epoch, held = max(c.epoch for c in checkpoints), RankState(readers, {}).held
    return first._replace(epoch=epoch, turn=0, counts={"read": held}, readers=readers)


def _splits_otherwise(saved: Checkpoint, links: list[Link]) -> bool:
    """Whether the saved readers stand to each other in another way than this chain's would."""
    for route in routes(links):
        for link in route if route[0].name in saved.fingerprint else ():
            if link.traits.splits and link.name not in saved.fingerprint:
                return link.traits.splits_late or saved.world_size > 1
            if link.traits.splits and link.shares_state:
                return len(saved.readers) > 1 or any(saved.readers[0].get(link.name, ()))
    return False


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


def _lenient(reader: ReaderState, links: list[Link]) -> ReaderState:
    """Leniency is written into the state, so it lasts just as long as what it was meant for."""

    @cache
    def untagged(shard_pass: ShardPass) -> ShardPass:
        return shard_pass.replace(tag="")

    def relaxed(address: Any) -> Any:
        fields = (untagged(address[0]), *address[1:])
        return ShardSlice._make(fields) if isinstance(address, ShardSlice) else fields

    stages = {link.name: link.stage for link in all_links(links)}
    return {
        name: own._replace(
            state=stages[name].relaxed(own.state) if name in stages else own.state,
            buffers={b: [with_leaves(a, relaxed) for a in held] for b, held in own.buffers.items()},
        )
        for name, own in reader.items()
    }
