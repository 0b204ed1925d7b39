"""Checks a saved state against the chain, and works out where this rank continues."""

from collections.abc import Mapping
from functools import partial
from itertools import filterfalse, islice
from typing import Any

from pipeline.checkpoint.fingerprint import Fingerprint, changes_by_stage, differences
from pipeline.checkpoint.resharding import Resharder
from pipeline.checkpoint.stored import Checkpoint, Checkpoints, decode, progress_of
from pipeline.core.chain import Link, all_links, decide, routes
from pipeline.core.declared import NOTHING, Change, Decisions, State
from pipeline.core.errors import StateError, log
from pipeline.core.position import Position


def resume(
    states: Any, links: list[Link], fingerprint: Fingerprint, position: Position, strict: bool
) -> Checkpoint:
    """Returns this rank's state, converted to this chain and this layout if necessary."""
    by_name = {link.name: link for link in all_links(links)}
    checkpoints = decode(states, None if strict else partial(_relaxed, by_name))
    ranks, is_shared = checkpoints.ranks, links[-1].shares_state
    is_list = not isinstance(states, Mapping) or len(ranks) > 1 or checkpoints.is_gathered
    # Under the late split, all ranks take the first state of a list, so that they stay in step.
    # If a rank saved at the same step, as in a gathered state, it keeps its own counts.
    is_same_job = checkpoints.is_gathered and len(ranks) == position.world_size
    has_own = position.rank in ranks and (
        is_same_job or not is_shared or _is_level_with_the_first(checkpoints, position)
    )
    first = checkpoints[ranks.index(position.rank) if has_own else 0]  # often the only one decoded
    checkpoints.check_one_run(first)
    changes = changes_by_stage(links, first.fingerprint, fingerprint)
    upgraded = {name: fingerprint[name] for name in changes if changes[name] is Change.UPGRADE}
    by_the_user = differences(first.fingerprint | upgraded, fingerprint)
    if by_the_user and (strict or _splits_differently(first, links)):
        raise StateError(
            f"The state was saved by a different chain: {'; '.join(by_the_user)}. "
            + ("To continue anyway, pass strict=False." if strict else "The split cannot change.")
        )
    if found := differences(first.fingerprint, fingerprint):
        log.warning("Resuming with a different chain: %s", "; ".join(found))

    decisions = _decisions_for(links, first, has_changed=bool(by_the_user))
    first = first._replace(decisions=decisions)
    resharder = Resharder(links, list(first.fingerprint), changes, decisions)
    is_whole = len(ranks) == ranks[-1] + 1 == first.world_size
    if is_list and not is_shared and not is_whole:
        missing = list(islice(filterfalse(set(ranks).__contains__, range(first.world_size)), 20))
        raise StateError(f"The list lacks the states of ranks {missing} of {first.world_size}")
    is_own = is_shared or _has_same_layout(first, position, resharder)
    # If the shard list has changed, only resharding from all ranks' states is exact.
    if is_own and not (is_whole and not is_shared and Change.REASSIGN in changes.values()):
        return resharder.adapt(first) if found else first
    if not is_whole or (strict and not is_list):
        raise StateError(
            f"The state comes from rank {first.rank} of {first.world_size} with "
            f"{len(first.readers)} reader(s), but this is rank {position.rank} of "
            f"{position.world_size} with "
            f"{position.workers}. To resume on a different layout, pass a list of all ranks' "
            "states, or save with Loader(gather_state=True)."
        )
    return resharder.reshard(checkpoints, position)


def _is_level_with_the_first(checkpoints: Checkpoints, position: Position) -> bool:
    at = checkpoints.ranks.index(position.rank)
    if at == 0:
        return True
    own, first = checkpoints[at], checkpoints[0]
    return own.world_size == position.world_size and progress_of(own) == progress_of(first)


def _decisions_for(links: list[Link], saved: Checkpoint, has_changed: bool) -> Decisions:
    """Returns the saved decisions, or for a changed chain as many of them as must be kept."""
    if saved.decisions is None:
        return decide(links)
    if not has_changed:
        return saved.decisions
    # The readers are partway through their shards, so these must be cut and dealt as before.
    kept = {}
    for link in all_links(links):
        deals_shards = link.traits.takes == NOTHING or link.traits.reads or link.traits.splits
        # A source with a weight of 0 is not in the fingerprint, but may have a position.
        has_begun = any(link.name in reader for reader in saved.readers)
        is_known = link.name in saved.fingerprint or link.name in saved.decisions
        if deals_shards and (has_begun or is_known):
            kept[link.name] = saved.decisions.get(link.name, {})
    return decide(links, kept)


def _splits_differently(saved: Checkpoint, links: list[Link]) -> bool:
    """Whether this chain splits the data differently from the chain that saved the state."""
    for route in routes(links):
        for link in route if route[0].name in saved.fingerprint else ():
            if link.traits.splits and link.name not in saved.fingerprint:
                return link.traits.splits_late or saved.world_size > 1
            if link.traits.splits and link.shares_state:
                return len(saved.readers) > 1 or any(saved.readers[0].get(link.name, ()))
    return False


def _has_same_layout(saved: Checkpoint, position: Position, resharder: Resharder) -> bool:
    layout = (saved.rank, saved.world_size, len(saved.readers))
    same_nodes = saved.ranks_per_node == position.ranks_per_node or not resharder.tie_to_nodes()
    return same_nodes and layout == (position.rank, position.world_size, position.workers)


def _relaxed(links: dict[str, Link], name: str, state: State) -> State:
    return links[name].stage.relaxed(state) if name in links else state
