"""Small wrappers around torch.distributed."""

from typing import Any

import torch.distributed as dist


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def all_gather(value: Any, group: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
