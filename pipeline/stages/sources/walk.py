"""Passes over the leaves of a tree, each in a new order."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.arguments import check_int, check_optional_int
from pipeline.core.errors import StateError
from pipeline.core.sample import ADDRESS, Sample, ShardPass, ShardSlice
from pipeline.core.seeds import derive
from pipeline.core.stage import Context, Saved, Stage, Stream
from pipeline.core.threads import lazy
from pipeline.stages.sources.order import Keys, sort_keys
from pipeline.stages.sources.tree import Listing, Tree

LENIENT = "?"  # before a saved list's digest: the list may have changed


class WalkStage(Stage):
    is_source = True

    def __init__(self, shuffle: bool, passes: int | None, seed: int) -> None:
        super().__init__()
        self.shuffle = bool(shuffle)
        self.passes = check_optional_int("passes", passes)
        self.seed = check_int("seed", seed, minimum=None)

    @abstractmethod
    def read_root(self) -> Listing: ...

    @lazy
    def root(self) -> Listing:
        """Read on first use, and then handed to the workers."""
        return self.read_root()

    def describe(self) -> dict[str, Any]:
        entries = f"{len(self.root.entries)} with digest {self.root.digest}"
        return {
            "entries": entries,
            "location": self.root.place,
            "shuffle": self.shuffle,
            "passes": self.passes,
            "seed": self.seed,
        }

    def open(self, upstream: None, context: Context) -> Stream:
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


class _Walk(Stream):
    """Depth first, so that only the lists on the way to the current leaf are needed."""

    def __init__(self, stage: WalkStage, context: Context) -> None:
        super().__init__(None, context)
        self._stage = stage
        self._shuffle = stage.shuffle or bool(context.survey_width)
        self._passes = None if context.endless else stage.passes
        if context.survey_width and not context.source:
            self._passes = 1
        self._pass_number = 0
        self._levels: list[_Level] = []
        self._marks: list[list[Any]] | None = []  # None when `_levels` has moved on from them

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
        if self._shuffle:
            context = self.context
            seed = derive(self._stage.seed, context.source, context.epoch, self._pass_number, names)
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
            self.context.source,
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
            has_changed = level.listing.digest != digest.removeprefix(LENIENT)
            if has_changed and not self._find_place(level, key, digest.startswith(LENIENT)):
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
                int(level.keys.searchsorted(np.uint64(key))) if self._shuffle else before
            ) - 1
        self.shift = level.at - before
        return bool(len(matches))

    def cursor(self) -> dict[str, Any]:
        if self._marks is None:
            self._marks = [level.mark() for level in self._levels]
        return {"pass": self._pass_number, "marks": self._marks}

    def restore(self, saved: Saved) -> None:
        self._pass_number, self._marks = saved.cursor["pass"], saved.cursor["marks"]

    def revive(self, addresses: Sequence[ShardSlice]) -> list[Sample | None]:
        shards: list[Sample | None] = []
        for shard_slice in addresses:
            shard_pass = shard_slice.shard_pass
            location = (
                self._tree.find(shard_pass.name)
                if shard_pass.source == self.context.source
                else None
            )
            shard_slice = shard_slice._replace(shard_pass=shard_pass.replace(location=location))
            shards.append({"url": location.url, ADDRESS: shard_slice} if location else None)
        return shards
