"""Dealing shards, or slices of shards, to readers."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from pipeline.core.declared import State
from pipeline.core.position import Position
from pipeline.core.sample import Sample, ShardSlice, is_shard, slice_of


class WorkerSlot(NamedTuple):
    """A reader's place: which group of owners it is in, and its turn within the group."""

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
    """Hands out slices of shards in turn. Every reader runs one, and they all agree."""

    def __init__(self, readers: int, saved: State, by_bytes: bool) -> None:
        self.readers, self._by_bytes = readers, int(by_bytes)
        self.slices = saved.get("pieces", 0)  # per shard; 0 until the shards have been counted
        self.seen = saved.get("seen", 0)
        self.pass_number = saved.get("pass_number", 0)
        self.place = saved.get("place", 0)  # shards dealt in this pass

    def state_dict(self) -> State:
        place = {"seen": self.seen, "pass_number": self.pass_number, "place": self.place}
        return {"readers": self.readers, "pieces": self.slices, **place}

    def count_slices(
        self, first: Any, rest: Iterator[Any], patience: float = math.inf
    ) -> list[Any]:
        """Cut shards so that every reader gets a slice in every pass. Returns the items read.

        All shards count as seen once `patience` passes have begun since the last new one.
        """
        self.slices = 1
        if not is_shard(first):
            return [first]
        ahead, distinct, last_new = [], set[int](), 0
        # Twice the readers hold a whole pass, if a pass is too short for them.
        for item in chain([first], islice(rest, 2 * self.readers - 1)):
            ahead.append(item)
            shard = slice_of(item, "").shard_pass
            if shard.uid not in distinct:
                distinct.add(shard.uid)
                last_new = shard.pass_number
            if len(distinct) == self.readers or shard.pass_number >= last_new + patience:
                break
        self.slices = -(-self.readers // len(distinct))
        return ahead

    def deal(self, item: Any) -> range:
        """The turns at which its slices go out. Turn t is that of reader t modulo the readers.

        An item that is not a shard goes whole.
        """
        self.seen += 1
        if not is_shard(item):
            return range(self.seen - 1, self.seen)
        pass_number = slice_of(item, "").shard_pass.pass_number
        if pass_number > self.pass_number:
            self.pass_number, self.place = pass_number, 0
        # Each pass starts one reader further on, so that the remainder moves round.
        first = self.place * self.slices + self.pass_number
        self.place += 1
        return range(first, first + self.slices)

    def slice(self, shard: Sample, phase: int) -> ShardSlice:
        return ShardSlice(slice_of(shard, "").shard_pass, 0, 0, phase, self.slices, self._by_bytes)
