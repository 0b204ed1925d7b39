"""Which reader this is: its rank, its node and its DataLoader worker."""

from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from pipeline.base.errors import ArgumentError
from pipeline.chain import launcher
from pipeline.chain.process_group import has_process_group


@dataclass(frozen=True)
class Position:
    rank: int = 0
    world_size: int = 1
    ranks_per_node: int | None = 1  # None if the launcher does not provide it
    worker: int = 0
    workers: int = 1

    def nodes(self, needed_by: str) -> tuple[int, int]:
        """Returns (nodes, ranks per node). `needed_by` names the caller in errors."""
        if self.ranks_per_node is None:
            raise ArgumentError(
                f"{needed_by} needs the number of ranks per node, which the launcher does not set. "
                "Pass Loader(ranks_per_node=), or set LOCAL_WORLD_SIZE."
            )
        if self.world_size % self.ranks_per_node:
            raise ArgumentError(
                f"{needed_by} needs the same number of ranks on every node, but {self.world_size} "
                f"ranks do not divide into nodes of {self.ranks_per_node}"
            )
        return self.world_size // self.ranks_per_node, self.ranks_per_node

    def in_this_worker(self) -> "Position":
        info = get_worker_info()
        return self if info is None else replace(self, worker=info.id, workers=info.num_workers)


def find_position(
    rank: int | None = None,
    world_size: int | None = None,
    group: Any = None,
    ranks_per_node: int | None = None,
) -> Position:
    """Returns the position from the arguments, else the process group, else the launcher."""
    if rank is None or world_size is None:
        if has_process_group():
            rank, world_size = dist.get_rank(group), dist.get_world_size(group)
        else:
            rank, world_size = launcher.launched_as()
    if not 0 <= rank < world_size:
        raise ArgumentError(f"rank {rank} is out of range for a world size of {world_size}")
    return Position(rank, world_size, ranks_per_node or launcher.ranks_per_node(world_size))
