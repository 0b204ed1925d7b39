"""The only places where ranks talk, and only when the user asks for it."""

from typing import Any

import torch
import torch.distributed as dist

from pipeline.core.errors import ArgumentError
from pipeline.core.position import Position, has_process_group
from pipeline.core.sample import FILLER


def check_group(group: Any, position: Position, fingerprint: str, is_late: bool) -> None:
    """Report, on every rank, a layout that the ranks do not agree on."""
    ours = {"world_size": position.world_size, "pipeline": fingerprint}
    ours["num_workers"] = 0 if is_late else position.workers
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, (position.rank, ours), group)
    for name in ours:
        values = [theirs[name] for _, theirs in gathered]
        if len(set(values)) > 1:
            raise ArgumentError(f"{name} must be the same on all ranks, but they have {values}")
    ranks = sorted({rank for rank, _ in gathered})
    if ranks != list(range(position.world_size)):
        raise ArgumentError(f"world_size is {position.world_size}, but the group has ranks {ranks}")


class Roll:
    """Who still has data at each step of a finite run."""

    def __init__(self, uneven: str, group: Any) -> None:
        if not has_process_group():
            raise ArgumentError(
                f"uneven={uneven!r} needs a process group. Start one before iterating."
            )
        self._group = group
        backend = str(dist.get_backend(group))
        self._device = "cpu" if "gloo" in backend or "mpi" in backend else "cuda"

    def call(self, has_item: bool) -> list[bool]:
        present = torch.zeros(dist.get_world_size(self._group), device=self._device)
        present[dist.get_rank(self._group)] = has_item
        dist.all_reduce(present, group=self._group)
        return [bool(flag) for flag in present.tolist()]

    def share(self, value: Any, member: int) -> Any:
        """The value that this member of the group has."""
        box = [value]
        source = member if self._group is None else dist.get_global_rank(self._group, member)
        dist.broadcast_object_list(box, source, self._group)
        return box[0]


def as_filler(item: Any) -> Any:
    if isinstance(item, list):
        return [as_filler(sample) for sample in item]
    if not isinstance(item, dict):
        raise ArgumentError(
            f"uneven='pad' flags dicts, or lists of them, not {type(item).__name__}"
        )
    keys = item.get("__key__")
    return item | {
        FILLER: torch.ones(len(keys), dtype=torch.bool) if isinstance(keys, list) else True
    }
