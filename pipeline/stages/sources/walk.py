"""The base of `shards` and `walk_index`: passes over the shards at the leaves of a tree."""

from collections.abc import Sequence

from pipeline.core.context import Context, Runner
from pipeline.core.declared import NOTHING, SHARDS, Traits
from pipeline.core.sample import ADDRESS, Sample, ShardPass, ShardSlice
from pipeline.core.threads import lazy
from pipeline.stages.sources.passes import Level, Passes, Source
from pipeline.stages.sources.tree import Listing, Tree


class WalkStage(Source[Listing]):
    def __init__(self, shuffle: bool, passes: int | None, seed: int) -> None:
        super().__init__(shuffle, passes, seed)
        self.traits = Traits(takes=NOTHING, yields=SHARDS, is_endless=passes is None)

    def run(self, items: None, context: Context) -> Runner:
        return _Walk(self, context)


class _Walk(Passes[Listing]):
    @lazy
    def _tree(self) -> Tree:
        return Tree(self.stage.root)

    def descend(self, level: Level[Listing]) -> bool:
        listing, number = level.listing, int(level.order[level.at])
        if listing.entries[number].depth == 0:
            return False
        names = (*level.names, listing.names[number])
        self.enter(self._tree.below(listing, number, names), names)
        return True

    def leaf(self, level: Level[Listing]) -> Sample:
        number = int(level.order[level.at])
        location = self._tree.locate(level.listing, number)
        shard_pass = ShardPass(
            self.source,
            (*level.names, level.listing.names[number]),
            self.pass_number,
            location=location,
            number=sum(int(above.order[above.at]) for above in self.levels),
        )
        return {"url": location.url, ADDRESS: ShardSlice(shard_pass)}

    def restore_samples(self, addresses: Sequence[ShardSlice]) -> list[Sample | None]:
        shards: list[Sample | None] = []
        for shard_slice in addresses:
            shard_pass = shard_slice.shard_pass
            location = (
                self._tree.find(shard_pass.name) if shard_pass.source == self.source else None
            )
            shard_slice = shard_slice._replace(shard_pass=shard_pass.replace(location=location))
            shards.append({"url": location.url, ADDRESS: shard_slice} if location else None)
        return shards
