"""Small wrappers around torch.distributed."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from pipeline.base.errors import PipelineError

T = TypeVar("T")


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def all_gather(value: Any, group: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def broadcast(value: Any, member: int, group: Any) -> Any:
    """Returns the value that `member` of the group passed."""
    box = [value]
    dist.broadcast_object_list(box, dist.get_global_rank(group, member), group)
    return box[0]


def from_first_member(compute: Callable[[], T], group: Any) -> T:
    """Returns what the group's first member computes. If that fails, all members raise."""
    if dist.get_rank(group) != 0:
        outcome = pickle.loads(broadcast(None, 0, group))
        if isinstance(outcome, Exception):
            raise outcome
        received: T = outcome
        return received
    try:
        value = compute()
        message = pickle.dumps(value)
    except Exception as error:
        broadcast(_pickled_error(error), 0, group)
        raise
    broadcast(message, 0, group)
    return value


def _pickled_error(error: Exception) -> bytes:
    try:
        message = pickle.dumps(error)
        pickle.loads(message)  # fails for an exception whose constructor has its own arguments
    except Exception:
        cause = f"{type(error).__name__}: {error}"
        return pickle.dumps(PipelineError(f"The first rank of the group failed with {cause}"))
    return message
