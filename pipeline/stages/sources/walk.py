"""The base of `shards` and `walk_index`: passes over the shards at the leaves of a tree."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count, islice

from pipeline.base.sample import Sample, ShardPass, ShardSlice
from pipeline.base.seeds import digest
from pipeline.base.threads import lazy
from pipeline.chain.declarations import Likeness, Probing, State
from pipeline.chain.traits import SOURCE_TRAITS
from pipeline.runtime.context import Context, Runner
from pipeline.stages.reading.restoring import likeness_of
from pipeline.stages.sources.order import spread
from pipeline.stages.sources.passes import Level, Passes, Source
from pipeline.stages.sources.slices import Slices
from pipeline.stages.sources.tree import Listing, Node, Tree
from pipeline.storage.access import open_file
from pipeline.storage.urls import redacted

_SHARDS_COMPARED = 4


class WalkStage(Source[Listing]):
    def __init__(self, shuffle: bool, passes: int | None, seed: int) -> None:
        super().__init__(shuffle, passes, seed)
        self.traits = replace(SOURCE_TRAITS, is_endless=passes is None)

    @lazy
    def leaves(self) -> list[Node]:
        """All the shards. Like `root`, they are listed once, and workers inherit them."""
        return next(Tree(self.root).leaves())

    def config(self) -> State:
        if self.root.location is not None:  # an index, whose paths may be relative
            return super().config()
        folders = {redacted(entry.path).rpartition("/")[0] for entry in self.root.entries}
        return super().config() | {"folders": digest(sorted(folders))[:8]}

    def has_lower_lists(self) -> bool:
        return any(entry.depth for entry in self.root.entries)

    def likeness_of_shards(self, opened: list[ShardPass]) -> Likeness | None:
        tree = Tree(self.root)
        found: list[Likeness] = []
        for shard in opened:
            location = tree.find(shard.name)
            if location is None or shard.size < 0:
                continue
            with closing(open_file(location)) as file:
                found.append(likeness_of(shard, file))
            if Likeness.SAME in found or len(found) == _SHARDS_COMPARED:
                break
        return max(found, default=None)

    def lacks_all_of(self, opened: list[ShardPass]) -> bool:
        return bool(opened) and all(shard.name[0] not in self.root.numbers for shard in opened)

    def run(self, items: None, context: Context) -> Iterator[Sample] | Runner:
        if self.probing:
            return self._from_all_over(self.probing, context)
        if context.decided:
            return Slices(self, self.leaves, context)
        return _Walk(self, context)

    def _from_all_over(self, probing: Probing, context: Context) -> Iterator[Sample]:
        """Yields the shards for a survey, which takes only the first few."""
        tree = Tree(self.root)
        for pass_number in islice(count(), None if context.link.is_restarted else self.passes):
            for leaves in tree.leaves(lists_at_once=probing.shards):
                for at in spread(len(leaves)):
                    yield tree.shard(leaves[at], context.link.source, pass_number)


class _Walk(Passes[Listing]):
    @lazy
    def _tree(self) -> Tree:
        return Tree(self.stage.root)

    def descend(self, level: Level[Listing]) -> bool:
        listing = level.listing
        number = int(level.order[level.at])
        if listing.entries[number].depth == 0:
            return False
        names = (*level.names, listing.names[number])
        self.enter(self._tree.below(listing, number, names), names)
        return True

    def leaf(self, level: Level[Listing]) -> Sample:
        entry = int(level.order[level.at])
        number = sum(int(above.order[above.at]) for above in self.levels)
        leaf = Node((*level.names, level.listing.names[entry]), level.listing, entry, number)
        return self._tree.shard(leaf, self.source, self.pass_number)

    def restore_samples(self, addresses: Sequence[ShardSlice]) -> list[Sample | None]:
        shards = self._tree.restore(addresses, self.source)
        return [shard or self.in_place_of(at) for shard, at in zip(shards, addresses, strict=True)]
