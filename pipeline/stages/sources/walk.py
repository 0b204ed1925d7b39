"""The base of `shards` and `walk_index`: passes over a tree's shards, or over slices of them."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, count, islice

from pipeline.base.errors import StateError
from pipeline.base.sample import ADDRESS, Sample, ShardPass, ShardSlice
from pipeline.base.seeds import derive, digest
from pipeline.base.threads import lazy
from pipeline.chain.declarations import Likeness, Probing, State
from pipeline.chain.links import source_of
from pipeline.chain.traits import SOURCE_TRAITS
from pipeline.runtime.context import Context, Runner
from pipeline.stages.reading.shard_versions import likeness_of
from pipeline.stages.sources.order import SpreadOrder, spread
from pipeline.stages.sources.passes import Level, Passes, Source, has_changed
from pipeline.stages.sources.tree import Listing, Node, Tree
from pipeline.storage.access import open_file
from pipeline.storage.urls import redacted

_SHARDS_COMPARED = 4  # with a state, to recognise a dataset. Each has to be opened.


class WalkStage(Source[Listing]):
    only: Node | None = None  # set to yield this one shard, once

    def __init__(self, shuffle: bool, passes: int | None, seed: int) -> None:
        super().__init__(shuffle, passes, seed)
        order = "" if shuffle else "listed"
        self.traits = replace(SOURCE_TRAITS, is_endless=passes is None, fixed_order=order)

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
        if self.only:
            return iter([Tree(self.root).shard(self.only, context.link.source, 0)])
        if self.probing:
            return self._from_all_over(self.probing, context)
        if context.decided:
            return Slices(self, context)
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


class Slices(Runner):
    """Yields the same slices on every reader. The split may `skip` those of the other readers.

    The source's decision holds the `usual` number of slices in a shard, the number for any `others`
    by name, and the kind of `cut`.
    """

    def __init__(self, stage: WalkStage, context: Context) -> None:
        super().__init__(context)
        self._stage = stage
        self._leaves = stage.leaves
        self._tree = Tree(stage.root)
        self._pass_number: int = context.state.get("pass", 0)
        self._marks = context.state.get("marks", [])  # one mark, in the form that `Passes` saves
        self._place = 0  # slices yielded in this pass
        self._saved_digest = ""
        if self._marks:
            self._place, _, self._saved_digest = self._marks[0]
        self._has_begun = False

    def keep_only(self, owner: int, owners: int) -> None:
        """Leaves out the shards of other nodes or local ranks. Call it before iterating."""
        owned = [leaf for leaf in self._leaves if leaf.number % owners == owner]
        self._leaves = owned or self._leaves  # the split reports an owner without shards

    def skip(self, count: int) -> int:
        """Passes over up to `count` slices within this pass. Returns how many."""
        count = min(count, self._firsts[-1] - self._place)
        self._place += count
        return count

    @lazy
    def _firsts(self) -> list[int]:
        """The number of each shard's first slice, and lastly the number of all slices."""
        usual, others = self.context.decided["usual"], self.context.decided["others"]
        return [0, *accumulate(others.get("/".join(leaf.names), usual) for leaf in self._leaves)]

    @lazy
    def _digest(self) -> str:
        listings = dict.fromkeys(leaf.listing for leaf in self._leaves)
        return digest([listing.digest for listing in listings])[:8]

    def relocate(self, listed: object = None) -> bool:
        if self._marks and has_changed(self._saved_digest, self._digest, self._stage.root.location):
            raise StateError(
                f"{self.context.name} is read in slices, so all its shards are partly read, and it "
                "cannot resume with a changed list. Keep the old list. You can add new shards as "
                "another source of a mix, and remove samples with a filter."
            )
        return False

    def __iter__(self) -> Iterator[Sample]:
        stage, link = self._stage, self.context.link
        self.relocate()
        self._has_begun = True
        passes = None if link.is_restarted else stage.passes
        while passes is None or self._pass_number < passes:
            seed = derive(stage.seed, source_of(self.context.origin))
            if stage.shuffle:
                seed = derive(seed, self.context.epoch, self._pass_number)
            order = SpreadOrder(self._firsts[-1], seed)
            while self._place < self._firsts[-1]:
                self._place += 1
                yield self._slice(order[self._place - 1], seed)
            self._pass_number += 1
            self._place = 0

    def _slice(self, number: int, seed: int) -> Sample:
        at = bisect_right(self._firsts, number) - 1
        slices = self._firsts[at + 1] - self._firsts[at]
        # Each shard starts at a different slice, in case all shards are sorted alike.
        phase = (number + derive(seed, at)) % slices
        shard = self._tree.shard(self._leaves[at], self.context.link.source, self._pass_number)
        cut = self.context.decided["cut"]
        shard[ADDRESS] = ShardSlice(shard[ADDRESS].shard_pass, phase=phase, stride=slices, cut=cut)
        return shard

    def restore_samples(self, addresses: Sequence[ShardSlice]) -> list[Sample | None]:
        return self._tree.restore(addresses, self.context.link.source)

    def state_dict(self) -> State:
        marks = [[self._place, 0, self._digest]] if self._has_begun else self._marks
        return {"pass": self._pass_number, "marks": marks}
