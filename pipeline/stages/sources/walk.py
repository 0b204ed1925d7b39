"""Passes over the leaves of a tree, each in a new order."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.arguments import check_int, check_optional_int
from pipeline.core.context import Context, Runner
from pipeline.core.declared import NOTHING, SHARDS, Change, DeclaredStage, State, Traits
from pipeline.core.errors import StateError
from pipeline.core.sample import ADDRESS, Sample, ShardPass, ShardSlice
from pipeline.core.seeds import derive
from pipeline.core.threads import lazy
from pipeline.stages.sources.order import Keys, sort_keys
from pipeline.stages.sources.tree import Listing, Tree

_LENIENT = "?"  # before a saved list's digest: the list may have changed


class WalkStage(DeclaredStage):
    def __init__(self, shuffle: bool, passes: int | None, seed: int) -> None:
        super().__init__()
        self.shuffle = bool(shuffle)
        self.passes = check_optional_int("passes", passes)
        self.seed = check_int("seed", seed, minimum=None)
        self.traits = Traits(takes=NOTHING, yields=SHARDS, is_endless=passes is None)

    def read_root(self) -> Listing:
        raise NotImplementedError

    @lazy
    def root(self) -> Listing:
        """Read on first use, and then handed to the workers."""
        return self.read_root()

    def config(self) -> State:
        entries = f"{len(self.root.entries)} with digest {self.root.digest}"
        return {
            "entries": entries,
            "location": self.root.place,
            "shuffle": self.shuffle,
            "passes": self.passes,
            "seed": self.seed,
        }

    def on_change(self, then: State, now: State) -> Change:
        return Change.REDEAL if then and then.get("entries") != now["entries"] else Change.KEEP

    def relaxed(self, state: State) -> State:
        marks = state["marks"]
        marks = [[at, key, _LENIENT + seen.removeprefix(_LENIENT)] for at, key, seen in marks]
        return state | {"marks": marks}

    def for_survey(self, shards: int, is_in_mix: bool) -> "WalkStage":
        sampler = copy(self)
        sampler.shuffle, sampler.passes = True, self.passes if is_in_mix else 1
        vars(sampler)["read_root"] = lambda: self.root  # so that it is listed only once
        return sampler

    def run(self, items: None, context: Context) -> Runner:
        return _Walk(self, context)


@dataclass
class _Level:
    listing: Listing
    names: tuple[str, ...]  # of the lists above
    order: Any  # entry numbers, as this pass takes them
    keys: Keys  # in that order
    at: int = -1  # the last entry begun

    def mark(self) -> list[Any]:
        return [self.at, int(self.keys[self.at]) if self.at >= 0 else 0, self.listing.digest]


class _Walk(Runner):
    """Depth first, so that only the lists on the way to the current leaf are needed."""

    def __init__(self, stage: WalkStage, context: Context) -> None:
        super().__init__(context)
        self._stage, self._source = stage, context.link.source
        self._passes = None if context.link.is_restarted else stage.passes
        self._pass_number = context.state.get("pass", 0)
        self._levels: list[_Level] = []
        # None when `_levels` has moved on from them.
        self._marks: list[list[Any]] | None = context.state.get("marks", [])

    @lazy
    def _tree(self) -> Tree:
        return Tree(self._stage.root)

    def __iter__(self) -> Iterator[Sample]:
        self._seek(self._marks or [])
        levels = self._levels
        while self._passes is None or self._pass_number < self._passes:
            if not levels:
                self._enter(self._tree.root, ())
            level, self._marks = levels[-1], None
            level.at += 1
            if level.at >= len(level.order):
                levels.pop()
                self._pass_number += not levels
            elif not self._descend(level):
                yield self._leaf(level)

    def _enter(self, listing: Listing, names: tuple[str, ...]) -> None:
        keys, order = listing.hashes, np.arange(len(listing.hashes))
        if self._stage.shuffle:
            seed = derive(
                self._stage.seed, self._source, self.context.epoch, self._pass_number, names
            )
            keys = sort_keys(keys, seed)
            order = keys.argsort(kind="stable")
        self._levels.append(_Level(listing, names, order, keys[order]))

    def _descend(self, level: _Level) -> bool:
        """Enter the level's current entry, if it is a list."""
        listing, number = level.listing, int(level.order[level.at])
        if listing.entries[number].depth == 0:
            return False
        names = (*level.names, listing.names[number])
        self._enter(self._tree.below(listing, number, names), names)
        return True

    def _leaf(self, level: _Level) -> Sample:
        number = int(level.order[level.at])
        location = self._tree.locate(level.listing, number)
        shard_pass = ShardPass(
            self._source,
            (*level.names, level.listing.names[number]),
            self._pass_number,
            location=location,
            number=sum(int(above.order[above.at]) for above in self._levels),
        )
        return {"url": location.url, ADDRESS: ShardSlice(shard_pass)}

    def _seek(self, marks: list[list[Any]]) -> None:
        if marks:
            self._enter(self._tree.root, ())
        for at, key, digest in marks:
            level = self._levels[-1]
            level.at = at
            has_changed = level.listing.digest != digest.removeprefix(_LENIENT)
            if has_changed and not self._find_place(level, key, digest.startswith(_LENIENT)):
                return
            if not 0 <= level.at < len(level.order) or not self._descend(level):
                return

    def _find_place(self, level: _Level, key: int, lenient: bool) -> bool:
        """In a list that has changed, go to the same entry or to just before its successor."""
        if not lenient:
            holder = level.listing.location
            raise StateError(
                f"{holder.name if holder else 'The shard list'} has changed since the state was "
                "saved. To go on with the new one, load the state with strict=False."
            )
        before, matches = level.at, np.flatnonzero(level.keys == np.uint64(key))
        if len(matches):
            level.at = int(matches[0])
        else:
            level.at = (
                int(level.keys.searchsorted(np.uint64(key))) if self._stage.shuffle else before
            ) - 1
        self.shift = level.at - before
        return bool(len(matches))

    def state_dict(self) -> State:
        if self._marks is None:
            self._marks = [level.mark() for level in self._levels]
        return {"pass": self._pass_number, "marks": self._marks}

    def restore_samples(self, addresses: Sequence[ShardSlice]) -> list[Sample | None]:
        shards: list[Sample | None] = []
        for shard_slice in addresses:
            shard_pass = shard_slice.shard_pass
            location = (
                self._tree.find(shard_pass.name) if shard_pass.source == self._source else None
            )
            shard_slice = shard_slice._replace(shard_pass=shard_pass.replace(location=location))
            shards.append({"url": location.url, ADDRESS: shard_slice} if location else None)
        return shards
