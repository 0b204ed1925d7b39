"""Assigns shards, or slices of shards, to readers."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from pipeline.base.sample import BY_TURNS, IN_RANGES, Sample, ShardSlice, is_shard, slice_of
from pipeline.base.seeds import derive
from pipeline.chain.declarations import State
from pipeline.chain.position import Position

# If more readers than this share a shard, each reads only its own range of it. Otherwise each
# would read all of it, and discard the others' samples.
MOST_WHOLE_READS = 4


class WorkerSlot(NamedTuple):
    """A reader's place in the split.

    Shards are first divided among owners: the nodes, the local ranks, or with `by="rank"` a single
    owner. `reader` and `readers` count only the readers of this owner.
    """

    owner: int
    owners: int
    reader: int
    readers: int


def slot_of(position: Position, by: str) -> WorkerSlot:
    if by == "rank":
        return _slot_among(position.rank, position.world_size, position, owner=0, owners=1)
    nodes, per_node = position.nodes(f"split(by={by!r})")
    node, local_rank = divmod(position.rank, per_node)
    if by == "node":
        return _slot_among(local_rank, per_node, position, owner=node, owners=nodes)
    return _slot_among(node, nodes, position, owner=local_rank, owners=per_node)


def _slot_among(rank: int, ranks: int, position: Position, owner: int, owners: int) -> WorkerSlot:
    """`rank` and `ranks` count only the ranks of this owner."""
    # Ranks vary fastest, so that an uneven remainder is spread over ranks.
    return WorkerSlot(owner, owners, position.worker * ranks + rank, position.workers * ranks)


class ShardAssigner:
    """Assigns slices of shards to readers in turn. Every reader computes the same assignment.

    An item is a whole shard, or one of the slices that its source has cut. If there are fewer items
    than readers, each is cut further.
    """

    def __init__(self, readers: int, saved: State, byte_ranges: bool, decided: State) -> None:
        self.readers = readers
        self._byte_ranges = byte_ranges
        self._may_cut = decided.get("may_cut")
        self._rotates = decided.get("rotates")
        # Per item, and 0 until the shards have been counted. Saved states call them pieces.
        self.slices = saved.get("pieces", 0)
        self.seen = saved.get("seen", 0)
        self.pass_number: int = saved.get("pass_number", 0)
        self.place: int = saved.get("place", 0)  # shards assigned in this pass

    def state_dict(self) -> State:
        place = {"seen": self.seen, "pass_number": self.pass_number, "place": self.place}
        return {"readers": self.readers, "pieces": self.slices, **place}

    def count_slices(
        self, first: Any, rest: Iterator[Any], max_idle_passes: float = math.inf
    ) -> list[Any]:
        """Sets the slices per shard, so that every reader gets a slice in every pass.

        It reads ahead to count the distinct shards, and returns the items that it has read. It
        stops early once `max_idle_passes` passes have begun since the last new shard.
        """
        self.slices = 1
        if not is_shard(first):
            return [first]
        ahead = []
        distinct: set[tuple[int, int]] = set()
        last_new = 0  # the pass in which the last new shard came
        # If there are fewer shards than readers, any 2 * readers items include a whole pass.
        for item in chain([first], islice(rest, 2 * self.readers - 1)):
            ahead.append(item)
            part = slice_of(item, "")
            shard = part.shard_pass
            if (shard.uid, part.phase) not in distinct:
                distinct.add((shard.uid, part.phase))
                last_new = shard.pass_number
            if len(distinct) == self.readers or shard.pass_number >= last_new + max_idle_passes:
                break
        self.slices = math.ceil(self.readers / len(distinct))
        return ahead

    def assign(self, item: Any) -> range:
        """Returns one turn for each slice of the item. Turn t belongs to reader t % readers.

        An item that is not a shard is not sliced, and takes one turn.
        """
        self.seen += 1
        if not is_shard(item):
            turn = self.seen - 1
            if self._rotates:
                # Each round starts at a different reader. Otherwise, if every n-th sample had a
                # certain shape, some readers would never get that shape.
                turn += derive(turn // self.readers) % self.readers
            return range(turn, turn + 1)
        pass_number = slice_of(item, "").shard_pass.pass_number
        if pass_number > self.pass_number:
            self.pass_number = pass_number
            self.place = 0
        # Each pass starts one reader later, so that the same readers do not always get the extra
        # slices.
        first = self.place * self.slices + self.pass_number
        self.place += 1
        return range(first, first + self.slices)

    def items_before_turn_of(self, reader: int) -> int:
        """Returns how many uncut items of this pass go to other readers before one goes to it."""
        return (reader - self.place - self.pass_number) % self.readers

    def skip(self, items: int) -> None:
        self.seen += items
        self.place += items

    def slice(self, shard: Sample, phase: int) -> ShardSlice:
        whole = slice_of(shard, "")
        cut = whole.cut
        is_wasteful = self._may_cut and self.slices > MOST_WHOLE_READS
        if cut == BY_TURNS and (self._byte_ranges or is_wasteful):
            cut = IN_RANGES
        phase += whole.phase * self.slices
        return ShardSlice(whole.shard_pass, phase=phase, stride=whole.stride * self.slices, cut=cut)
