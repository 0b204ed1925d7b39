"""The base of all sources: resumable passes over a list, each in a different order."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from pipeline.base.arguments import check_int, check_optional_int
from pipeline.base.errors import StateError
from pipeline.base.sample import ADDRESS, Sample, ShardPass, ShardSlice
from pipeline.base.seeds import derive
from pipeline.base.threads import lazy
from pipeline.chain.declarations import Change, Likeness, Probing, State
from pipeline.chain.links import source_of
from pipeline.chain.roles import ListingStage
from pipeline.runtime.context import Context, Runner
from pipeline.stages.builtin_stage import BuiltinStage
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


class Source(BuiltinStage, ListingStage, Generic[E]):
    probing: Probing | None = None  # set in a survey
    old_list: Keys | None = None  # set to pass over the top-level list as a state has saved it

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
        if not then:
            return Change.KEEP
        if (then["shuffle"], then["seed"]) != (self.shuffle, self.seed):
            return Change.REFUSE  # the saved place would mean nothing in another order
        return Change.KEEP if then["entries"] == now["entries"] else Change.REASSIGN

    def as_saved(self, then: State, listed: Keys | None) -> "Source[E]":
        old = copy(self)
        old.passes = then["passes"]
        old.old_list = listed
        return old

    def listed(self) -> Keys:
        return self.root.hashes

    def has_same_options(self, then: State) -> bool:
        return all(then[name] == getattr(self, name) for name in ("shuffle", "seed", "passes"))

    def has_lower_lists(self) -> bool:
        return False

    def likeness(
        self, then: State, opened: list[ShardPass], listed: Callable[[], Keys | None]
    ) -> Likeness:
        found = self.likeness_of_shards(opened)
        if found is Likeness.SAME:
            return found
        now = self.config()
        old_list = listed()
        if old_list is None:
            has_none = self.lacks_all_of(opened)
        else:
            has_none = not np.isin(old_list, self.root.hashes).any()
        if has_none and then["location"] != now["location"]:
            return Likeness.OTHER
        if "folders" in then and then["folders"] == now.get("folders"):
            return Likeness.SAME  # even if some shards were rewritten
        if found is Likeness.OTHER:
            return found
        return Likeness.SAME if then["location"] == now["location"] else Likeness.MAYBE

    def likeness_of_shards(self, opened: list[ShardPass]) -> Likeness | None:
        """Compares the files under these names with the saved versions, if that shows anything."""
        return None

    def lacks_all_of(self, opened: list[ShardPass]) -> bool:
        return False

    def relocated(self, context: Context, listed: Callable[[], Keys | None]) -> State | None:
        runner: Any = self.run(None, context)
        return runner.state_dict() if runner.relocate(listed) else None

    def place(self, state: State) -> Any:
        return state.get("pass", 0), [key for _, key, _ in state.get("marks", ())]

    def relaxed(self, state: State) -> State:
        marks = state.get("marks", ())
        marks = [[at, key, _LENIENT + seen.removeprefix(_LENIENT)] for at, key, seen in marks]
        return state | {"marks": marks}

    def for_survey(self, probing: Probing) -> "Source[E]":
        sampler = copy(self)
        sampler.shuffle = True
        sampler.passes = self.passes if probing.is_in_mix else 1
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


def _places_of(wanted: Keys, hashes: Keys) -> Any:
    """Returns the index in `hashes` of each wanted one, or -1."""
    order = hashes.argsort()
    places = order.take(hashes.searchsorted(wanted, sorter=order), mode="clip")
    return np.where(hashes[places] == wanted, places, -1)


@dataclass
class Level(Generic[E]):
    """The position in one list of the tree."""

    listing: E
    names: tuple[str, ...]  # the path from the root to this list
    order: Any  # the entry numbers, in this pass's order; -1 for an old entry that is gone
    keys: Keys  # the entries' sort keys, in the same order
    at: int = -1  # the position in `order` of the last entry that was started
    # Until `at` moves on, the key that a state had. Its entry may have left the list, and must not
    # be started again if it comes back.
    saved_key: int | None = None

    def mark(self) -> list[Any]:
        """Returns the saved form: the position, that entry's key, and the list's digest."""
        key = self.saved_key
        if key is None:
            key = int(self.keys[self.at]) if self.at >= 0 else 0
        return [self.at, key, self.listing.digest]


class Passes(Runner, Generic[E]):
    """Walks the tree depth first, so it needs only the lists above the current leaf."""

    def __init__(self, stage: Source[E], context: Context) -> None:
        super().__init__(context)
        self.stage = stage
        self.source = context.link.source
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
        self.relocate(lambda: None)
        levels = self.levels
        while self._passes is None or self.pass_number < self._passes:
            if not levels:
                self.enter(self.stage.root, ())
            self._marks = None
            level = levels[-1]
            level.at += 1
            level.saved_key = None
            if level.at >= len(level.order):
                levels.pop()
                if not levels:
                    self.end_pass()
            elif self.stage.old_list is not None and level.order[level.at] < 0:
                yield self._removed_entry(int(level.keys[level.at]))
            elif not self.descend(level):
                yield self.leaf(level)

    def _removed_entry(self, key: int) -> Any:
        shard_pass = ShardPass(self.source, (f"entry {key:x}",), self.pass_number)
        is_sample = self.context.link.traits.reads
        return self.in_place_of((shard_pass, 0, 0, 0) if is_sample else ShardSlice(shard_pass))

    def in_place_of(self, address: Any) -> Sample | None:
        """Returns what to yield for a shard or sample that is no longer listed.

        In a pass over the old list, something must take its turn at the split.
        """
        link = self.context.link
        if self.stage.old_list is None:
            return None
        if link.traits.reads:
            return {"__key__": "", "__url__": "", ADDRESS: address}
        if next(later for later in link.later if later.reads or later.splits).reads:
            raise StateError("a removed shard held an unknown number of samples")
        return {"url": "", ADDRESS: address}

    def enter(self, listing: E, names: tuple[str, ...]) -> None:
        keys = listing.hashes
        order = np.arange(len(keys))
        if self.stage.old_list is not None and not names:
            keys = self.stage.old_list
            order = _places_of(keys, listing.hashes)
        if self.stage.shuffle:
            source = source_of(self.context.origin)
            seed = derive(self.stage.seed, source, self.context.epoch, self.pass_number, names)
            keys = sort_keys(keys, seed)
            shuffled = keys.argsort(kind="stable")
            keys, order = keys[shuffled], order[shuffled]
        self.levels.append(Level(listing, names, order, keys))

    def relocate(self, listed: Callable[[], Keys | None]) -> bool:
        """Goes to the saved place. Returns whether a list on the way has changed."""
        marks = self._marks or []
        any_changed = False
        if marks:
            self.enter(self.stage.root, ())
        for depth, (at, key, digest) in enumerate(marks, 1):
            level = self.levels[-1]
            level.at, level.saved_key = at, key
            is_old_list = self.stage.old_list is not None and depth == 1
            if has_changed(digest, level.listing.digest, level.listing.location) or is_old_list:
                any_changed = True
                self._marks = None
                old_list = None
                if depth == 1:
                    old_list = level.keys if is_old_list else listed()
                has_begun = key != 0
                if has_begun and not self._find_place(level, key, old_list):
                    break
            if depth == len(marks) or level.order[level.at] < 0 or not self.descend(level):
                break
        return any_changed

    def _find_place(self, level: Level[E], key: int, old_list: Keys | None) -> bool:
        """Moves to the last entry that the pass has begun. Returns whether it is the saved one."""
        if self.stage.shuffle:
            level.at = int(level.keys.searchsorted(np.uint64(key), side="right")) - 1
        elif old_list is not None:
            saved = np.uint64(key)
            begun = np.flatnonzero(np.isin(level.keys, np.append(old_list[: level.at + 1], saved)))
            coming = np.flatnonzero(np.isin(level.keys, old_list[level.at + 1 :]))
            level.at = int(begun.max(initial=-1))
            if (coming < level.at).any():
                raise self._lost_place("its entries have changed their order")
            if saved not in old_list and saved not in level.keys:
                # Begun entries have left from here, and the new ones here may be among them.
                level.at = int(coming.min(initial=len(level.keys))) - 1
        else:
            matches = np.flatnonzero(level.keys == np.uint64(key))
            if not len(matches):
                raise self._lost_place("the entry that it had reached is gone")
            level.at = int(matches[0])
        return level.at >= 0 and int(level.keys[level.at]) == key

    def _lost_place(self, why: str) -> StateError:
        return StateError(
            f"{self.context.name} has shuffle=False, and cannot find its place in the new list, "
            f"because {why}. Resume with the old list, and change it after this pass."
        )

    def state_dict(self) -> State:
        if self._marks is None:
            self._marks = [level.mark() for level in self.levels]
        return {"pass": self.pass_number, "marks": self._marks}
