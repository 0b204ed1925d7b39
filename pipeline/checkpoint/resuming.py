"""Checks a saved state against the chain, and works out where this rank continues."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from pipeline.base.errors import StateError, log
from pipeline.chain.declarations import DORMANT, ORIGINS, STEPS, Change, Decisions
from pipeline.chain.links import Link, all_links, decide, routes, source_of
from pipeline.chain.position import Position
from pipeline.chain.traits import NOTHING
from pipeline.checkpoint.fingerprint import differences
from pipeline.checkpoint.resharding.changes import (
    Changes,
    match_sources,
    new_names_for,
    relaxing,
    saved_sources,
)
from pipeline.checkpoint.resharding.counters import settle, share_of, with_share_of_losses
from pipeline.checkpoint.resharding.parking import PutBack, parked_in, states_in, with_source
from pipeline.checkpoint.resharding.reassigning import Resharder
from pipeline.checkpoint.stored import Checkpoint, Checkpoints, Fingerprint, decode, progress_of
from pipeline.runtime.counts import samples_passed

_PASS_ALL = "pass a list of all ranks' states, or save with Loader(gather_state=True)."


def resume(
    states: Any,
    links: list[Link],
    fingerprint: Fingerprint,
    position: Position,
    strict: bool,
    if_new: Decisions,
) -> Checkpoint:
    """Returns this rank's state, converted to this chain and this layout if necessary.

    `if_new` holds the Loader's own decisions, for a state from before the first batch.
    """
    checkpoints = decode(states, None if strict else relaxing(links, {}, {}))
    at = _own_place(checkpoints, links, position)
    own = checkpoints[at]  # often the only one decoded
    checkpoints.check_one_run(own)
    put_back: list[PutBack] = []
    if not strict:
        matches = match_sources(links, fingerprint, own, checkpoints)
        known = {link.name for link in matches.values()}
        put_back = _put_back(links, known, fingerprint, checkpoints, position)
        if not matches and not put_back:
            _refuse_other_data(links, own)
        if any(name not in matches or matches[name].name != name for name in saved_sources(own)):
            checkpoints = checkpoints.relaxed(relaxing(links, *new_names_for(links, own, matches)))
            own = checkpoints[at]

    changes = Changes(links, fingerprint, own, checkpoints)
    has_changed = _check_chain(changes, fingerprint, own, strict)
    if own.decisions is None:
        decisions = decide(links, if_new)
    else:
        decisions = _new_decisions(links, own, put_back) if has_changed else own.decisions
    if not strict:
        changes.find_unseen(decisions)
    is_list = not isinstance(states, Mapping) or len(checkpoints) > 1 or checkpoints.is_gathered
    ours = _converted(own, checkpoints, changes, decisions, position, is_list, strict)
    for source in put_back:
        ours = with_source(ours, source, position)
    return ours._replace(decisions=decisions)


def _own_place(checkpoints: Checkpoints, links: list[Link], position: Position) -> int:
    """Returns the index of the state that this rank continues from, if any one."""
    ranks = checkpoints.ranks
    if position.rank not in ranks:
        return 0
    at = ranks.index(position.rank)
    is_same_job = checkpoints.is_gathered and len(ranks) == position.world_size
    if at == 0 or is_same_job or not links[-1].shares_state:
        return at
    # Under the late split, all ranks take the first state of a list, so that they stay in step.
    # If a rank saved at the same step, as in a gathered state, it keeps its own counts.
    own, first = checkpoints[at], checkpoints[0]
    is_level = own.world_size == position.world_size and progress_of(own) == progress_of(first)
    return at if is_level else 0


def _put_back(
    links: list[Link],
    known: set[str],
    fingerprint: Fingerprint,
    checkpoints: Checkpoints,
    position: Position,
) -> list[PutBack]:
    """Resumes each parked source that is in the chain again."""
    new = list(_new_chains(links, known))
    if not new or not checkpoints[0].parked:
        return []
    parked = parked_in(checkpoints)
    saved = {key: decode(states_in(parts)) for key, parts in parked.items()}
    # A nested mix may have left piece by piece. It comes back before the sources that left it.
    outermost_first = sorted(saved, key=lambda key: _depth_of(saved[key][0]))
    put_back = []
    by_source = {route[0].source: route for route in routes(links)}
    while new:
        chain = new.pop(0)
        configs = {
            link.name: fingerprint[link.name] for link in all_links(chain) if not link.is_dormant
        }
        for key in outermost_first:
            matches = match_sources(chain, configs, saved[key][0], saved[key])
            if matches:
                is_shared = any(later.splits for later in chain[-1].later)
                place = Position() if is_shared else position
                states = states_in(parked[key])
                resumed = resume(states, chain, configs, place, strict=False, if_new={})
                own = {source_of(name): by_source[link.source] for name, link in matches.items()}
                put_back.append(PutBack(key, resumed, parked[key], own))
                outermost_first.remove(key)
                new += _new_chains(chain, {link.name for link in matches.values()})
                break
    return put_back


def _depth_of(parked: Checkpoint) -> int:
    return min(name.count("/") for name in parked.known_stages)


def _new_chains(links: list[Link], known: set[str]) -> Iterator[list[Link]]:
    """Yields the outermost sources that are read, and in which no saved source was found."""
    is_outermost_mix = links[0].branches and not links[0].source
    if not is_outermost_mix and known.isdisjoint(link.name for link in all_links(links)):
        if not links[0].is_dormant:
            yield links
        return
    for branch in links[0].branches:
        yield from _new_chains(branch, known)


def _refuse_other_data(links: list[Link], saved: Checkpoint) -> None:
    sources = [route[0] for route in routes(links)]
    # Release 0.2 saved the place of a source whose weight was 0, but not what it read.
    unknown = {name for reader in saved.readers for name in reader} - saved.known_stages.keys()
    if not any(link.name in unknown for link in sources):
        raise StateError(
            f"The state was saved on other data: none of its sources read what {sources[0].stage} "
            "or any other source of this chain reads. Check the paths. To start on new data, make "
            "a Loader and load no state."
        )


def _check_chain(
    changes: Changes, fingerprint: Fingerprint, saved: Checkpoint, strict: bool
) -> bool:
    """Raises or logs if the chain has changed. Returns whether the user has changed it."""
    by_stage = changes.by_stage
    upgraded = {name: fingerprint[name] for name in by_stage if by_stage[name] is Change.UPGRADE}
    by_the_user = differences(saved.fingerprint | upgraded, fingerprint)
    if by_the_user and (strict or _splits_differently(saved, changes.links)):
        raise StateError(
            f"The state was saved by a different chain: {'; '.join(by_the_user)}. "
            + ("To continue anyway, pass strict=False." if strict else "The split cannot change.")
        )
    changes.check_allowed()
    found = differences(saved.fingerprint, fingerprint)
    if found:
        log.warning("Resuming with a different chain: %s", "; ".join(found))
    return bool(by_the_user)


def _new_decisions(links: list[Link], saved: Checkpoint, put_back: list[PutBack]) -> Decisions:
    """Returns the decisions for a changed chain, with as many of the saved ones as must be kept."""
    old = saved.decisions or {}
    known = saved.known_stages
    kept = {STEPS: old[STEPS]} if STEPS in old else {}
    origins: dict[str, str] = {}
    dormant = {}
    for link in all_links(links):
        name = link.name
        # The readers are partway through their shards, so these must be cut and dealt as before.
        deals_shards = link.traits.takes == NOTHING or link.traits.reads or link.traits.splits
        has_begun = any(name in reader for reader in saved.readers)
        if deals_shards and (has_begun or name in known or name in old):
            kept[name] = old.get(name, {})
        if name in old.get(ORIGINS, {}):
            origins[name] = old[ORIGINS][name]
        if link.is_dormant and name in known:
            dormant[name] = known[name]
    for source in put_back:
        theirs = source.resumed.decisions or {}
        dormant |= theirs.get(DORMANT, {})
        origins |= theirs.get(ORIGINS, {})
        kept |= theirs
    return decide(links, kept | {ORIGINS: origins, DORMANT: dormant})


def _converted(
    own: Checkpoint,
    checkpoints: Checkpoints,
    changes: Changes,
    decisions: Decisions,
    position: Position,
    is_list: bool,
    strict: bool,
) -> Checkpoint:
    resharder = Resharder(changes, decisions)
    ranks = set(checkpoints.ranks)
    is_shared = changes.links[-1].shares_state
    is_whole = len(ranks) == own.world_size
    if is_list and not is_shared and not is_whole:
        missing = list(islice((rank for rank in range(own.world_size) if rank not in ranks), 20))
        raise StateError(f"The list lacks the states of ranks {missing} of {own.world_size}")
    if is_shared or _has_same_layout(own, position, resharder):
        has_one_place = is_shared or own.world_size * len(own.readers) == 1
        changed = [] if has_one_place else resharder.changed_before_splits()
        if not changed:
            own = _with_share_of_counts(own, checkpoints, position)
            adapted = resharder.adapt(own)
            if not is_shared:
                return adapted
            counts = with_share_of_losses(
                own.counts, adapted.counts, position.rank, position.world_size
            )
            return adapted._replace(counts=counts)
        if not is_whole:
            raise StateError(
                f"{', '.join(changed)} may have changed before the split. The ranks are at "
                "different places there, so each on its own would lose and repeat samples: "
                f"{_PASS_ALL}"
            )
    elif not is_whole or (strict and not is_list):
        raise StateError(
            f"The state comes from rank {own.rank} of {own.world_size} with {len(own.readers)} "
            f"reader(s), but this is rank {position.rank} of {position.world_size} with "
            f"{position.workers}. To resume on a different layout, {_PASS_ALL}"
        )
    return resharder.reshard(checkpoints, position)


def _with_share_of_counts(own: Checkpoint, saved: Checkpoints, position: Position) -> Checkpoint:
    """The late split keeps its state on any number of ranks. One state may stand for them all."""
    if own.world_size == position.world_size:
        return own
    olds = saved.counts() if len(saved) == own.world_size else [own.counts] * own.world_size
    share = share_of(olds, position.rank, position.world_size)
    held = sum(stage.held for reader in own.readers for stage in reader.values())
    settle(share, held, samples_passed(own.counts))
    return own._replace(counts=share)


def _splits_differently(saved: Checkpoint, links: list[Link]) -> bool:
    """Whether this chain splits the data differently from the chain that saved the state."""
    for route in routes(links):
        if route[0].name not in saved.fingerprint:
            continue
        for link in route:
            if link.traits.splits and link.name not in saved.fingerprint:
                return link.traits.splits_late or saved.world_size > 1
            if link.traits.splits and link.shares_state:
                return len(saved.readers) > 1 or any(saved.readers[0].get(link.name, ()))
    return False


def _has_same_layout(saved: Checkpoint, position: Position, resharder: Resharder) -> bool:
    layout = (saved.rank, saved.world_size, len(saved.readers))
    same_nodes = saved.ranks_per_node == position.ranks_per_node or not resharder.tie_to_nodes()
    return same_nodes and layout == (position.rank, position.world_size, position.workers)
