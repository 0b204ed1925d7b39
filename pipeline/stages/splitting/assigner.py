"""Assigns shards, or slices of shards, to readers."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from pipeline.core.declared import State
from pipeline.core.position import Position
from pipeline.core.sample import Sample, ShardSlice, is_shard, slice_of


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
    owner, owners, member, members = 0, 1, position.rank, position.world_size
    if by != "rank":
        nodes, per_node = position.nodes(f"split(by={by!r})")
        node, local_rank = divmod(position.rank, per_node)
        owner, owners, member, members = (
            (node, nodes, local_rank, per_node)
            if by == "node"
            else (local_rank, per_node, node, nodes)
        )
    # Ranks vary fastest, so that an uneven remainder is spread over ranks.
    return WorkerSlot(owner, owners, position.worker * members + member, position.workers * members)


class ShardAssigner:
    """Assigns slices of shards to readers in turn. Every reader computes the same assignment."""

    def __init__(self, readers: int, saved: State, by_bytes: bool) -> None:
        self.readers, self._by_bytes = readers, int(by_bytes)
        self.slices = saved.get("pieces", 0)  # per shard; 0 until the shards have been counted
        self.seen = saved.get("seen", 0)
        self.pass_number = saved.get("pass_number", 0)
        self.place = saved.get("place", 0)  # shards assigned in this pass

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
        ahead, distinct, last_new = [], set[int](), 0
        # If there are fewer shards than readers, any 2 * readers items include a whole pass.
        for item in chain([first], islice(rest, 2 * self.readers - 1)):
            ahead.append(item)
            shard = slice_of(item, "").shard_pass
            if shard.uid not in distinct:
                distinct.add(shard.uid)
                last_new = shard.pass_number
            if len(distinct) == self.readers or shard.pass_number >= last_new + max_idle_passes:
                break
        self.slices = -(-self.readers // len(distinct))
        return ahead

    def assign(self, item: Any) -> range:
        """Returns one turn for each slice of the item. Turn t belongs to reader t % readers.

        An item that is not a shard is not sliced, and takes one turn.
        """
        self.seen += 1
        if not is_shard(item):
            return range(self.seen - 1, self.seen)
        pass_number = slice_of(item, "").shard_pass.pass_number
        if pass_number > self.pass_number:
            self.pass_number, self.place = pass_number, 0
        # Each pass starts one reader later, so that the same readers do not always get the extra
        # slices.
        first = self.place * self.slices + self.pass_number
        self.place += 1
        return range(first, first + self.slices)

    def slice(self, shard: Sample, phase: int) -> ShardSlice:
        return ShardSlice(slice_of(shard, "").shard_pass, 0, 0, phase, self.slices, self._by_bytes)
