"""The base of all sources: resumable passes over a list, each in a different order."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from pipeline.core.arguments import check_int, check_optional_int
from pipeline.core.context import Context, Runner
from pipeline.core.declared import Change, DeclaredStage, Probing, State
from pipeline.core.errors import StateError
from pipeline.core.sample import Sample
from pipeline.core.seeds import derive
from pipeline.core.threads import lazy
from pipeline.stages.sources.order import Keys, sort_keys
from pipeline.storage.location import Location

_LENIENT = "?"  # prefixed to a saved digest by strict=False, to allow a changed list


class Entries(Protocol):
    """A list that a source iterates over: shards, further lists, or a folder's samples."""

    hashes: Keys  # one for each entry, from its name
    digest: str
    place: str  # a hash of the paths, which changes when the data moves; `digest` does not

    @property
    def location(self) -> Location | None: ...


E = TypeVar("E", bound=Entries)


class Source(DeclaredStage, Generic[E]):
    probing: Probing | None = None  # set in a survey

    def __init__(self, shuffle: bool, passes: int | None, seed: int) -> None:
        super().__init__()
        self.shuffle = bool(shuffle)
        self.passes = check_optional_int("passes", passes)
        self.seed = check_int("seed", seed, minimum=None)

    def read_root(self) -> E:
        raise NotImplementedError

    @lazy
    def root(self) -> E:
        """The top-level list. It is read on first use, and workers then get it with the stage."""
        return self.read_root()

    def config(self) -> State:
        entries = f"{len(self.root.hashes)} with digest {self.root.digest}"
        return {
            "entries": entries,
            "location": self.root.place,
            "shuffle": self.shuffle,
            "passes": self.passes,
            "seed": self.seed,
        }

    def on_change(self, then: State, now: State) -> Change:
        return Change.REASSIGN if then and then.get("entries") != now["entries"] else Change.KEEP

    def relaxed(self, state: State) -> State:
        marks = state["marks"]
        marks = [[at, key, _LENIENT + seen.removeprefix(_LENIENT)] for at, key, seen in marks]
        return state | {"marks": marks}

    def for_survey(self, probing: Probing) -> "Source[E]":
        sampler = copy(self)
        sampler.shuffle, sampler.passes = True, self.passes if probing.is_in_mix else 1
        sampler.probing = probing
        vars(sampler)["read_root"] = lambda: self.root  # share the listing, to read it only once
        return sampler


def has_changed(saved: str, digest: str, holder: Location | None) -> bool:
    """Compares a list's digest with the saved one. A change raises, unless strict=False."""
    if digest == saved.removeprefix(_LENIENT):
        return False
    if not saved.startswith(_LENIENT):
        raise StateError(
            f"{holder.name if holder else 'The shard list'} has changed since the state was "
            "saved. To continue with the new list, load the state with strict=False."
        )
    return True


@dataclass
class Level(Generic[E]):
    """The position in one list of the tree."""

    listing: E
    names: tuple[str, ...]  # the path from the root to this list
    order: Any  # the entry numbers, in this pass's order
    keys: Keys  # the entries' sort keys, in the same order
    at: int = -1  # the position in `order` of the last entry that was started

    def mark(self) -> list[Any]:
        """Returns the saved form: the position, that entry's key, and the list's digest."""
        return [self.at, int(self.keys[self.at]) if self.at >= 0 else 0, self.listing.digest]


class Passes(Runner, Generic[E]):
    """Walks the tree depth first, so it needs only the lists above the current leaf."""

    def __init__(self, stage: Source[E], context: Context) -> None:
        super().__init__(context)
        self.stage, self.source = stage, context.link.source
        self.pass_number: int = context.state.get("pass", 0)
        self.levels: list[Level[E]] = []
        self._passes = None if context.link.is_restarted else stage.passes
        # The saved form of `levels`, or None if it must be recomputed.
        self._marks: list[list[Any]] | None = context.state.get("marks", [])

    def descend(self, level: Level[E]) -> bool:
        """Enters the level's current entry if that is a list. Returns whether it did."""
        return False

    def leaf(self, level: Level[E]) -> Sample:
        raise NotImplementedError

    def end_pass(self) -> None:
        self.pass_number += 1

    def __iter__(self) -> Iterator[Sample]:
        self._seek(self._marks or [])
        levels = self.levels
        while self._passes is None or self.pass_number < self._passes:
            if not levels:
                self.enter(self.stage.root, ())
            level, self._marks = levels[-1], None
            level.at += 1
            if level.at >= len(level.order):
                levels.pop()
                if not levels:
                    self.end_pass()
            elif not self.descend(level):
                yield self.leaf(level)

    def enter(self, listing: E, names: tuple[str, ...]) -> None:
        keys, order = listing.hashes, np.arange(len(listing.hashes))
        if self.stage.shuffle:
            seed = derive(self.stage.seed, self.source, self.context.epoch, self.pass_number, names)
            keys = sort_keys(keys, seed)
            order = keys.argsort(kind="stable")
        self.levels.append(Level(listing, names, order, keys[order]))

    def _seek(self, marks: list[list[Any]]) -> None:
        if marks:
            self.enter(self.stage.root, ())
        for at, key, digest in marks:
            level = self.levels[-1]
            level.at = at
            is_new = has_changed(digest, level.listing.digest, level.listing.location)
            if is_new and not self.find_place(level, key):
                return
            if not 0 <= level.at < len(level.order) or not self.descend(level):
                return

    def find_place(self, level: Level[E], key: int) -> bool:
        """Finds the saved entry in a list that has changed, and returns whether it is still there.

        If the entry is gone, the position is set just before the entry that would have followed it.
        """
        before, matches = level.at, np.flatnonzero(level.keys == np.uint64(key))
        if len(matches):
            level.at = int(matches[0])
        else:
            level.at = (
                int(level.keys.searchsorted(np.uint64(key))) if self.stage.shuffle else before
            ) - 1
        self.shift = level.at - before
        return bool(len(matches))

    def state_dict(self) -> State:
        if self._marks is None:
            self._marks = [level.mark() for level in self.levels]
        return {"pass": self.pass_number, "marks": self._marks}
