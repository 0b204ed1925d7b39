"""Communication between ranks, which happens only when the user asks for it."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from pipeline.base.errors import ArgumentError
from pipeline.base.sample import FILLER
from pipeline.chain.position import Position
from pipeline.chain.process_group import all_gather, broadcast, has_process_group


def check_group(group: Any, position: Position, fingerprint: str, shares_state: bool) -> None:
    """Raises on every rank if the ranks differ in their layout or their chain."""
    ours = {"world_size": position.world_size, "The chain": fingerprint}
    ours["num_workers"] = 0 if shares_state else position.workers
    gathered = all_gather((position.rank, ours), group)
    for name in ours:
        values = [theirs[name] for _, theirs in gathered]
        if len(set(values)) > 1:
            raise ArgumentError(f"{name} must be the same on all ranks, but they have {values}")
    ranks = sorted({rank for rank, _ in gathered})
    if ranks != list(range(position.world_size)):
        raise ArgumentError(f"world_size is {position.world_size}, but the group has ranks {ranks}")


def _has_cpu_backend(group: Any) -> bool:
    return "cpu:" in str(dist.get_backend_config(group))


_SIDE_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def on_the_cpu(group: Any, needed_by: str) -> Any:
    """Returns the group, or a gloo group of the same ranks, since NCCL would wait for the GPU."""
    if not has_process_group():
        raise ArgumentError(f"{needed_by} needs a process group. Call init_process_group first.")
    group = dist.group.WORLD if group is None else group
    if _has_cpu_backend(group) or not dist.is_gloo_available():
        return group
    if group not in _SIDE_GROUPS:
        _SIDE_GROUPS[group] = dist.new_group(
            dist.get_process_group_ranks(group),
            backend="gloo",
            # Processes outside a subgroup do not make this call.
            use_local_synchronization=group is not dist.group.WORLD,
        )
    return _SIDE_GROUPS[group]


class RankSync:
    """Finds out, at each step of a finite run, which ranks still have data."""

    def __init__(self, uneven: str, group: Any) -> None:
        self._group = on_the_cpu(group, f"uneven={uneven!r}")
        self._device = "cpu" if _has_cpu_backend(self._group) else "cuda"

    def who_has_data(self, has_item: bool) -> list[bool]:
        present = torch.zeros(dist.get_world_size(self._group), device=self._device)
        present[dist.get_rank(self._group)] = has_item
        dist.all_reduce(present, group=self._group)
        return [bool(flag) for flag in present.tolist()]

    def broadcast(self, value: Any, member: int) -> Any:
        return broadcast(value, member, self._group)


def as_filler(item: Any) -> Any:
    if isinstance(item, list):
        return [as_filler(sample) for sample in item]
    if not isinstance(item, dict):
        raise ArgumentError(
            f"uneven='pad' marks its padding with __filler__, so the chain must yield dicts or "
            f"lists of dicts, not {type(item).__name__}"
        )
    keys = item.get("__key__")
    return item | {
        FILLER: torch.ones(len(keys), dtype=torch.bool) if isinstance(keys, list) else True
    }
