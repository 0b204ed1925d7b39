"""Recognises the saved sources in a changed chain by what they read, and renames the state."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from pipeline.checkpoint.fingerprint import Fingerprint, known_stages
from pipeline.checkpoint.listed import whole_lists
from pipeline.checkpoint.stored import Checkpoint, Checkpoints, Relaxing
from pipeline.checkpoint.tracking import ReaderState
from pipeline.core.buffer import BACKLOG, is_backlog
from pipeline.core.chain import Link, all_links, routes, source_of
from pipeline.core.declared import DORMANT, ORIGINS, Decisions, Likeness, ListingStage
from pipeline.core.errors import StateError
from pipeline.core.nesting import members_of, unmarked
from pipeline.core.sample import ShardPass

_OUT_OF_THE_WAY = " (old)"


def saved_sources(checkpoint: Checkpoint) -> Fingerprint:
    return {name: then for name, then in known_stages(checkpoint).items() if "entries" in then}


def match_sources(
    links: list[Link], fingerprint: Fingerprint, own: Checkpoint, checkpoints: Checkpoints
) -> dict[str, Link]:
    """Returns the source in `links` for each saved source that is still there, by its old name.

    All ranks must find the same matches. So the evidence comes from the first of `checkpoints`.
    """
    olds, news = saved_sources(own), [route[0] for route in routes(links)]
    as_stored = checkpoints.relaxed(None)
    opened = cache(lambda: _opened_shards(as_stored[0]))
    lists = cache(lambda: whole_lists(as_stored))
    is_agreed = len(checkpoints) == own.world_size or links[-1].shares_state

    @cache
    def likeness(name: str, link: Link) -> Likeness:
        assert isinstance(link.stage, ListingStage)
        shards = opened().get(source_of(name), [])
        return link.stage.likeness(olds[name], shards, lambda: lists().get(name))

    def has_same_list(name: str, link: Link) -> bool:
        then, now = olds[name], fingerprint[link.name]
        return (then["entries"], then["location"]) == (now["entries"], now["location"])

    matches: dict[str, Link] = {}

    def match(candidates: list[Link], is_alike: Callable[[str, Link], bool]) -> bool:
        taken, before = set(matches.values()), len(matches)
        left = [name for name in olds if name not in matches]
        for link in candidates:
            name = None if link in taken else next((n for n in left if is_alike(n, link)), None)
            if name is not None:
                matches[name] = link
                left.remove(name)
        return len(matches) > before

    def has_same_name(name: str, link: Link) -> bool:
        return source_of(name) == link.source

    live = [link for link in news if not link.is_dormant]
    match(live, lambda *pair: has_same_name(*pair) and has_same_list(*pair))
    match(live, lambda *pair: has_same_name(*pair) and likeness(*pair) is Likeness.SAME)
    match(live, lambda *pair: has_same_list(*pair) and likeness(*pair) is Likeness.SAME)
    match(live, lambda *pair: has_same_name(*pair) and likeness(*pair) >= Likeness.MAYBE)
    is_by_shards = match(live, lambda *pair: likeness(*pair) is Likeness.SAME)
    match([link for link in news if link.is_dormant], has_same_name)
    is_replaced = any(name not in matches and name in fingerprint for name in olds)
    if matches and not is_agreed and (is_by_shards or is_replaced):
        raise StateError(
            "The sources have changed in a way that one rank's state cannot settle for all ranks. "
            "Pass a list of all ranks' states, or save with Loader(gather_state=True)."
        )
    return matches


def _opened_shards(checkpoint: Checkpoint) -> dict[str, list[ShardPass]]:
    shards: dict[str, dict[tuple[str, ...], ShardPass]] = {}
    for reader in checkpoint.readers:
        for own in reader.values():
            for address in (address for held in own.buffers.values() for address in held):
                for shard, *_ in map(unmarked, members_of(address)):
                    by_name = shards.setdefault(shard.source, {})
                    if shard.size >= 0 or shard.name not in by_name:
                        by_name[shard.name] = shard
    return {source: list(by_name.values()) for source, by_name in shards.items()}


def relaxing(
    links: list[Link], own: Checkpoint | None = None, matches: dict[str, Link] | None = None
) -> Relaxing:
    """Returns how to load a state with strict=False, under the names of the matched sources."""
    by_name = {link.name: link for link in all_links(links)}
    sources: dict[str, str] = {}
    stages: dict[str, str] = {}
    if own is not None and matches is not None:
        sources, stages = _new_names(by_name, own, matches)
    return Relaxing(sources, partial(_converted, by_name, sources, stages))


def _new_names(
    by_name: dict[str, Link], own: Checkpoint, matches: dict[str, Link]
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the new names of the sources and the stages that must have one."""
    sources, stages, old_names = {}, {}, known_stages(own)
    in_use = {link.source for link in by_name.values()}
    for name in saved_sources(own):
        old = source_of(name)
        if name in matches and matches[name].name != name:
            stages[name] = matches[name].name
        if name in matches and matches[name].source != old:
            sources[old] = matches[name].source
        elif name not in matches and old in in_use:
            sources[old] = old + _OUT_OF_THE_WAY
    sources = _new_names_of_mixes(matches, in_use) | sources
    for name in old_names:
        old = source_of(name)
        if name in stages or old not in sources:
            continue
        new = name.rpartition("/")[2]
        new = f"{sources[old]}/{new}" if sources[old] else new
        if not old and new not in by_name and name in by_name and sources[old] in in_use:
            continue  # the only source has joined a mix, and this stage now follows the mix
        is_taken = new in old_names and source_of(new) not in sources
        stages[name] = new + _OUT_OF_THE_WAY if is_taken else new
    return sources, stages


def _new_names_of_mixes(matches: dict[str, Link], in_use: set[str]) -> dict[str, str]:
    """A chain that starts with a mix has the new name under which all its sources are found."""
    found: dict[str, set[str]] = defaultdict(set)
    for name, link in matches.items():
        old, new = source_of(name), link.source
        while old and new:
            old, new = source_of(old), source_of(new)
            found[old].add(new)
    names = {}
    for old, (new, *others) in found.items():
        if new != old and new in in_use and not others:
            names[old] = new
    return names


def _converted(
    by_name: dict[str, Link], sources: dict[str, str], stages: dict[str, str], saved: Checkpoint
) -> Checkpoint:
    def new_source(source: str) -> str:
        return sources.get(source, source)

    def renamed(by_stage: dict[str, Any]) -> dict[str, Any]:
        return {stages.get(name, name): value for name, value in by_stage.items()}

    def reader(old: ReaderState) -> ReaderState:
        new = renamed(old)
        for name, own in new.items():
            state, buffers = own.state, {}
            if name in by_name:
                stage = by_name[name].stage
                state = stage.relaxed(stage.renamed(state, new_source) if sources else state)
            for buffer, addresses in own.buffers.items():
                _, colon, source = buffer.partition(":")
                if colon and is_backlog(buffer):
                    buffer = f"{BACKLOG}:{new_source(source)}"
                buffers[buffer] = addresses
            new[name] = own._replace(state=state, buffers=buffers)
        return new

    counts = {}
    for key, count in saved.counts.items():
        is_of_source = key[0] in ("source", "passes")
        counts[(key[0], new_source(key[1])) if is_of_source else key] = count
    decisions: Decisions | None = saved.decisions
    if decisions is not None and stages:
        origins = dict(zip(stages, stages, strict=True)) | decisions.get(ORIGINS, {})
        dormant = decisions.get(DORMANT, {})
        decisions = renamed(decisions) | {ORIGINS: renamed(origins), DORMANT: renamed(dormant)}
    return saved._replace(
        fingerprint=renamed(saved.fingerprint),
        counts=counts,
        readers=list(map(reader, saved.readers)),
        decisions=decisions,
        lists=renamed(saved.lists),
    )
