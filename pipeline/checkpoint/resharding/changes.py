"""How a chain differs from the one that saved a state, and what that means for each stage."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pipeline.base.errors import StateError
from pipeline.base.threads import lazy
from pipeline.chain.declarations import Change, Decisions, Hashes, State
from pipeline.chain.links import Link, all_links, is_within, routes, source_of
from pipeline.chain.roles import ListingStage, MixingStage
from pipeline.checkpoint.fingerprint import differences, whole_lists
from pipeline.checkpoint.resharding.matching import saved_sources
from pipeline.checkpoint.stored import Checkpoint, Fingerprint
from pipeline.checkpoint.tracking import ReaderState
from pipeline.runtime.context import Context, Environment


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
        return any(is_within(source_of(name), source) for source in self.removed_sources)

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
