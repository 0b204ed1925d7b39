"""How a chain differs from the one that saved a state, and what that means for each stage.

The saved sources are recognised by what they read, and the state is renamed to fit.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

from pipeline.base.batch_address import members_of, unmarked
from pipeline.base.errors import StateError
from pipeline.base.sample import ShardPass
from pipeline.base.threads import lazy
from pipeline.chain.declarations import DORMANT, ORIGINS, Change, Decisions, Hashes, Likeness, State
from pipeline.chain.links import Link, all_links, is_within, routes, source_of
from pipeline.chain.roles import ListingStage, MixingStage, VersionedStage, list_in
from pipeline.checkpoint.fingerprint import differences, whole_lists
from pipeline.checkpoint.resharding.counters import renamed_counts
from pipeline.checkpoint.stored import Checkpoint, Checkpoints, Fingerprint, Relaxing
from pipeline.checkpoint.tracking import ReaderState
from pipeline.runtime.buffer import BACKLOG, is_backlog
from pipeline.runtime.context import Context, Environment

_OUT_OF_THE_WAY = " (old)"
_Rule = Callable[[str, Link], bool]  # whether the saved source with this name is this link


class Changes:
    def __init__(
        self,
        links: list[Link],
        fingerprint: Fingerprint,
        own: Checkpoint,
        checkpoints: Sequence[Checkpoint],
    ) -> None:
        self.links = links
        self._checkpoints = checkpoints
        self.by_name = {link.name: link for link in all_links(links)}
        self.saved = own.known_stages
        self._running = own.fingerprint  # without the sources whose weight was 0
        self.by_stage: dict[str, Change] = {}  # only the new and the changed stages
        for name, now in fingerprint.items():
            then = self.saved.get(name)
            if then is None or differences({name: then}, {name: now}):
                self.by_stage[name] = self.by_name[name].stage.on_change(then or {}, now)
        self._places = {name: place for place, name in enumerate(self.saved)}
        self._removed = [name for name in self.saved if name not in self.by_name]
        # The paths of the outermost chains that are gone, each with its first stage.
        self.removed_sources: dict[str, str] = {}
        in_use = {"", *(link.source for link in self.by_name.values())}
        paths = set(map(source_of, self.saved))
        for name in saved_sources(own):
            if name not in self.by_name:
                source = source_of(name)
                while source_of(source) in paths and source_of(source) not in in_use:
                    source = source_of(source)
                self.removed_sources.setdefault(source, name)

    def check_allowed(self) -> None:
        for name, change in self.by_stage.items():
            if change is Change.REFUSE:
                raise StateError(
                    f"{name} cannot resume with different arguments, because it would lose some "
                    "samples and repeat others. Keep the old ones, or start a new run."
                )

    def carries_over(self, name: str) -> bool:
        change = self.by_stage.get(name, Change.KEEP)
        return name in self.by_name and change in (Change.KEEP, Change.REASSIGN)

    def is_parked(self, name: str) -> bool:
        return self.is_removed(source_of(name))

    def is_removed(self, source: str) -> bool:
        return any(is_within(source, removed) for removed in self.removed_sources)

    @lazy
    def _lists(self) -> dict[str, Hashes]:
        return whole_lists(self._checkpoints)

    def find_unseen(self, decisions: Decisions) -> None:
        """Looks for the changes that fingerprints do not show, in users' functions and in lists."""
        for name, link in self.by_name.items():
            if link.traits.runs_users_code and not link.is_dormant:
                self.by_stage.setdefault(name, Change.KEEP)
        suspects = []
        for link, *_ in routes(self.links):
            if isinstance(link.stage, ListingStage) and not link.is_dormant:
                is_undescribed = link.name not in self.saved or link.stage.has_lower_lists()
                if is_undescribed and self.by_stage.get(link.name) is not Change.REASSIGN:
                    suspects.append(link)
        if not suspects:
            return
        looked_at = set()
        for saved in self._checkpoints:
            for reader in saved.readers:
                for link in suspects:
                    place = link.name, saved.epoch, repr(reader.get(link.name))
                    if link.name in reader and place not in looked_at:
                        looked_at.add(place)
                        if self.relocated(link, reader, saved.epoch, decisions):
                            self.by_stage[link.name] = Change.REASSIGN

    def relocated(
        self, link: Link, reader: ReaderState, epoch: int, decisions: Decisions
    ) -> State | None:
        assert isinstance(link.stage, ListingStage)
        context = Context(link, None, Environment(epoch=epoch, saved=reader, decisions=decisions))
        return link.stage.relocated(context, lambda: self._lists.get(link.name))

    def before(self, split: Link) -> set[str]:
        """Returns the names of the stages that come before a split, or did so."""
        names = {link.name for link in all_links(list(split.earlier))}
        for name in self._removed:
            is_inside = is_within(source_of(name), split.source)
            if is_inside and self._places[name] < self._places.get(split.name, 0):
                names.add(name)
        return names

    def changed_before(self, split: Link) -> list[str]:
        """Returns the stages whose changes may give a split other items than it had."""
        if split.name not in self.saved:
            return []
        changed = []
        for name in sorted(self.before(split)):
            link = self.by_name.get(name)
            has_only_moved = (
                link is not None
                and isinstance(link.stage, ListingStage)
                and self.by_stage.get(name) is Change.KEEP
            )
            is_gone = link is None and name in self._running
            if is_gone or (name in self.by_stage and not has_only_moved):
                changed.append(name)
        return changed

    def as_saved(self, split: Link) -> list[Link]:
        """Returns the stages before a split as the state had them, as nearly as is possible."""
        configs = self._running if split.name in self._running else self.saved
        return list(self._saved_links(split.earlier, configs))

    def _saved_links(self, links: Sequence[Link], configs: Fingerprint) -> Iterator[Link]:
        order = list(configs)
        for link in links:
            every = [list(self._saved_links(branch, configs)) for branch in link.branches]
            branches = sorted(filter(None, every), key=lambda branch: order.index(branch[0].name))
            then = configs.get(link.name)
            if then is None:
                if branches:  # a new mix around the only source
                    yield from branches[0]
                continue
            stage = link.stage
            if link.name in self.by_stage or link.is_dormant or link.branches:
                is_listed = self.by_stage.get(link.name) is Change.REASSIGN
                old = stage.as_saved(then, self._lists.get(link.name) if is_listed else None)
                if old is None and not self.carries_over(link.name):
                    raise StateError(f"the old {link.name} cannot be made again")
                stage = old or stage
            if isinstance(stage, MixingStage) and len(branches) != len(stage.branches()):
                raise StateError(f"{link.name} has lost a source")
            yield replace(link, stage=stage, branches=branches, is_dormant=False)


def saved_sources(checkpoint: Checkpoint) -> Fingerprint:
    return {name: then for name, then in checkpoint.known_stages.items() if list_in(then)}


def match_sources(
    links: list[Link], fingerprint: Fingerprint, own: Checkpoint, checkpoints: Checkpoints
) -> dict[str, Link]:
    """Returns the source in `links` for each saved source that is still there, by its old name.

    All ranks must find the same matches. So the evidence comes from the first of `checkpoints`.
    """
    olds = saved_sources(own)
    news = [route[0] for route in routes(links)]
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
        return list_in(olds[name]) == list_in(fingerprint[link.name])

    def has_same_name(name: str, link: Link) -> bool:
        return source_of(name) == link.source

    def is_same(name: str, link: Link) -> bool:
        return likeness(name, link) is Likeness.SAME

    # From the surest rule to the weakest. Only the first needs no look at the data.
    rules: list[_Rule] = [
        lambda name, link: has_same_name(name, link) and has_same_list(name, link),
        lambda name, link: has_same_name(name, link) and is_same(name, link),
        lambda name, link: has_same_list(name, link) and is_same(name, link),
        lambda name, link: has_same_name(name, link) and likeness(name, link) is Likeness.MAYBE,
        is_same,
    ]
    matches: dict[str, Link] = {}
    is_by_shards = False
    # Several sources may read the same data. Their seeds then tell them apart.
    for needs_same_options in (True, False):
        for rule in rules:
            taken = set(matches.values())
            for link in [link for link in news if not link.is_dormant and link not in taken]:
                assert isinstance(link.stage, ListingStage)
                for name in [name for name in olds if name not in matches]:
                    is_eligible = not needs_same_options or link.stage.has_same_options(olds[name])
                    if is_eligible and rule(name, link):
                        matches[name] = link
                        is_by_shards = is_by_shards or rule is is_same
                        break
    dormant = {link.source: link for link in news if link.is_dormant}
    mixes = _new_names_of_mixes(matches, links)
    for name in [name for name in olds if name not in matches]:
        path = _moved_with_its_mix(source_of(name), mixes)
        if path in dormant:
            matches[name] = dormant.pop(path)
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
            for address in chain.from_iterable(own.buffers.values()):
                for shard, *_ in map(unmarked, members_of(address)):
                    by_name = shards.setdefault(shard.source, {})
                    if shard.size >= 0 or shard.name not in by_name:
                        by_name[shard.name] = shard
    return {source: list(by_name.values()) for source, by_name in shards.items()}


def relaxing(links: list[Link], sources: dict[str, str], stages: dict[str, str]) -> Relaxing:
    """Returns how to load a state with strict=False, with new names for some sources and stages."""
    by_name = {link.name: link for link in all_links(links)}
    return Relaxing(sources, partial(_converted, by_name, sources, stages))


def new_names_for(
    links: list[Link], own: Checkpoint, matches: dict[str, Link]
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the new names of the sources and the stages that must have one."""
    old_names = own.known_stages
    new_names = {link.name for link in all_links(links)}
    in_use = {link.source for link in all_links(links)}
    mixes = _new_names_of_mixes(matches, links)
    paths = {old: _moved_with_its_mix(old, mixes) for old in map(source_of, old_names)}
    stages = {}
    for name in saved_sources(own):
        if name in matches:
            paths[source_of(name)] = matches[name].source
            stages[name] = matches[name].name
        elif paths[source_of(name)] in in_use:
            paths[source_of(name)] += _OUT_OF_THE_WAY
    sources = {old: new for old, new in paths.items() if new != old}
    for name in old_names:
        old = source_of(name)
        if name in stages or old not in sources:
            continue
        new = _joined(sources[old], name.rpartition("/")[2])
        if not old and new not in new_names and name in new_names and sources[old] in in_use:
            continue  # the whole chain has joined a mix, and this stage now follows the mix
        is_taken = new in old_names and source_of(new) not in sources
        stages[name] = new + _OUT_OF_THE_WAY if is_taken else new
    return sources, {old: new for old, new in stages.items() if new != old}


def _new_names_of_mixes(matches: dict[str, Link], links: list[Link]) -> dict[str, str]:
    """A chain that starts with a mix has the new name under which all its sources are found."""
    found: dict[str, set[str]] = defaultdict(set)
    for name, link in matches.items():
        old, new = source_of(name), link.source
        while old and new:
            old, new = source_of(old), source_of(new)
            found[old].add(new)
    in_use = {link.source for link in all_links(links)}
    names = {}
    for old, (new, *others) in found.items():
        if new in in_use and not others:
            names[old] = new
    return names


def _moved_with_its_mix(path: str, mixes: dict[str, str]) -> str:
    if path in mixes or not path:
        return mixes.get(path, path)
    return _joined(_moved_with_its_mix(source_of(path), mixes), path.rpartition("/")[2])


def _joined(source: str, name: str) -> str:
    return f"{source}/{name}" if source else name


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
            state = own.state
            if name in by_name:
                stage = by_name[name].stage
                if sources:
                    state = stage.renamed(state, new_source)
                if isinstance(stage, VersionedStage):
                    state = stage.relaxed(state)
            buffers = {}
            for buffer, addresses in own.buffers.items():
                _, colon, source = buffer.partition(":")
                if colon and is_backlog(buffer):
                    buffer = f"{BACKLOG}:{new_source(source)}"
                buffers[buffer] = addresses
            new[name] = own._replace(state=state, buffers=buffers)
        return new

    decisions: Decisions | None = saved.decisions
    if decisions is not None and stages:
        origins = {old: old for old in stages} | decisions.get(ORIGINS, {})
        dormant = decisions.get(DORMANT, {})
        decisions = renamed(decisions) | {ORIGINS: renamed(origins), DORMANT: renamed(dormant)}
    return saved._replace(
        fingerprint=renamed(saved.fingerprint),
        counts=renamed_counts(saved.counts, sources),
        readers=list(map(reader, saved.readers)),
        decisions=decisions,
        lists=renamed(saved.lists),
    )
