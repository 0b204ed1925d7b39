"""Dealing shards, or pieces of shards, to readers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from pipeline.core.position import Position
from pipeline.core.sample import ShardSlice, address_of, is_shard, slice_of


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


@dataclass
class ShardAssigner:
    """Hands out pieces in turn. Every reader runs one, and they all agree."""

    readers: int
    pieces: int = 0  # per shard; 0 until the shards have been counted
    seen: int = 0
    pass_number: int = 0
    place: int = 0  # shards dealt in this pass

    def count_slices(self, first: Any, rest: Iterator[Any]) -> list[Any]:
        """Cut shards so that every reader gets a piece in every pass. Returns the items read."""
        self.pieces = 1
        if not is_shard(first):
            return [first]
        # Twice the readers hold a whole pass, if a pass is too short for them.
        ahead = [first, *islice(rest, 2 * self.readers - 1)]
        self.pieces = -(
            -self.readers // len({slice_of(shard, "").shard_pass.uid for shard in ahead})
        )
        return ahead

    def deal(self, item: Any) -> list[tuple[int, Any]]:
        """(reader, address) for each piece of a shard, or for any other item as a whole."""
        self.seen += 1
        if not is_shard(item):
            return [((self.seen - 1) % self.readers, address_of(item))]
        shard_pass = slice_of(item, "").shard_pass
        if shard_pass.pass_number > self.pass_number:
            self.pass_number, self.place = shard_pass.pass_number, 0
        # Each pass starts one reader further on, so that the remainder moves round.
        first = self.place * self.pieces + self.pass_number
        self.place += 1
        return [
            (
                (first + phase) % self.readers,
                ShardSlice(shard_pass, phase=phase, stride=self.pieces),
            )
            for phase in range(self.pieces)
        ]
