"""Dealing shards, or slices of shards, to readers."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from pipeline.core.declared import State
from pipeline.core.position import Position
from pipeline.core.sample import ShardSlice, is_shard, slice_of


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

    def __init__(self, readers: int, saved: State) -> None:
        self.readers = readers
        self.slices = saved.get("pieces", 0)  # per shard; 0 until the shards have been counted
        self.seen = saved.get("seen", 0)
        self.pass_number = saved.get("pass_number", 0)
        self.place = saved.get("place", 0)  # shards dealt in this pass

    def state_dict(self) -> State:
        place = {"seen": self.seen, "pass_number": self.pass_number, "place": self.place}
        return {"readers": self.readers, "pieces": self.slices, **place}

    def count_slices(self, first: Any, rest: Iterator[Any]) -> list[Any]:
        """Cut shards so that every reader gets a slice in every pass. Returns the items read."""
        self.slices = 1
        if not is_shard(first):
            return [first]
        # Twice the readers hold a whole pass, if a pass is too short for them.
        ahead = [first, *islice(rest, 2 * self.readers - 1)]
        self.slices = -(-self.readers // len({slice_of(s, "").shard_pass.uid for s in ahead}))
        return ahead

    def deal(self, item: Any) -> list[tuple[int, ShardSlice | None]]:
        """The reader of each slice of a shard. Any other item goes whole, and has no slice."""
        self.seen += 1
        if not is_shard(item):
            return [((self.seen - 1) % self.readers, None)]
        shard = slice_of(item, "").shard_pass
        if shard.pass_number > self.pass_number:
            self.pass_number, self.place = shard.pass_number, 0
        # Each pass starts one reader further on, so that the remainder moves round.
        first = self.place * self.slices + self.pass_number
        self.place += 1
        return [
            ((first + phase) % self.readers, ShardSlice(shard, phase=phase, stride=self.slices))
            for phase in range(self.slices)
        ]
