"""Which reader this is: its rank, its node and its DataLoader worker."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from pipeline.core.arguments import whole
from pipeline.core.errors import ArgumentError


@dataclass(frozen=True)
class Position:
    rank: int = 0
    world_size: int = 1
    ranks_per_node: int | None = 1  # None when the launcher does not say
    worker: int = 0
    workers: int = 1

    def nodes(self, needed_by: str) -> tuple[int, int]:
        """(nodes, ranks per node), for layouts that depend on them."""
        if self.ranks_per_node is None:
            raise ArgumentError(
                f"{needed_by} needs the number of ranks per node, and the launcher does not say. "
                "Pass Loader(ranks_per_node=), or set LOCAL_WORLD_SIZE."
            )
        if self.world_size % self.ranks_per_node:
            raise ArgumentError(
                f"{needed_by} needs equal nodes, but {self.world_size} ranks do not divide into "
                f"nodes of {self.ranks_per_node}"
            )
        return self.world_size // self.ranks_per_node, self.ranks_per_node

    def in_this_worker(self) -> "Position":
        info = get_worker_info()
        return self if info is None else replace(self, worker=info.id, workers=info.num_workers)


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_position(
    rank: int | None = None,
    world_size: int | None = None,
    group: Any = None,
    ranks_per_node: int | None = None,
) -> Position:
    """This process's position, from the arguments, else a process group, else the launcher."""
    if rank is None or world_size is None:
        if has_process_group():
            rank, world_size = dist.get_rank(group), dist.get_world_size(group)
        else:
            rank, world_size = _launched_as()
    if not 0 <= rank < world_size:
        raise ArgumentError(f"rank {rank} is not in a world of size {world_size}")
    return Position(rank, world_size, ranks_per_node or _ranks_per_node(world_size))


def _variable(*names: str) -> int | None:
    for name in names:
        if text := os.environ.get(name):
            return whole(f"${name}", int(text) if text.isdecimal() else text, minimum=0)
    return None


def _launched_as() -> tuple[int, int]:
    world_size = _variable("WORLD_SIZE")
    if world_size is not None and (rank := _variable("RANK")) is not None:
        return rank, world_size
    # A batch script inherits the job's task count but is one process; only srun starts a step.
    is_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    tasks = 1 if is_batch_script else _variable("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1
    task = _variable("SLURM_PROCID")
    if task is not None and tasks > 1 and world_size in (None, tasks):
        return task, tasks
    if world_size in (None, 1):
        return 0, 1
    # Lightning's launcher sets no RANK.
    local_rank, node = _variable("LOCAL_RANK"), _variable("NODE_RANK", "GROUP_RANK") or 0
    per_node = _variable("LOCAL_WORLD_SIZE")
    if world_size is None or local_rank is None or (node and per_node is None):
        raise ArgumentError(
            f"WORLD_SIZE is {world_size}, but the environment does not tell this process's rank. "
            "Start the process group before iterating, or pass Loader(rank=, world_size=)."
        )
    return node * (per_node or 0) + local_rank, world_size


def _ranks_per_node(world_size: int) -> int | None:
    """Data-parallel ranks per node, which are fewer than processes under model parallelism."""
    if world_size == 1:
        return 1
    processes, per_node = _variable("WORLD_SIZE", "SLURM_NTASKS"), _variable("LOCAL_WORLD_SIZE")
    nodes = processes // per_node if processes and per_node else _variable("SLURM_NNODES")
    if not nodes:
        return per_node
    return world_size // nodes if world_size % nodes == 0 else None
