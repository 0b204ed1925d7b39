"""Communication between ranks, which happens only when the user asks for it."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from pipeline.base.errors import ArgumentError, StateError
from pipeline.base.sample import FILLER
from pipeline.chain.position import Position
from pipeline.chain.process_group import all_gather, has_process_group
from pipeline.checkpoint.stored import Checkpoint, as_gathered_state, as_text, progress_of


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


def require_process_group(needed_by: str) -> None:
    if not has_process_group():
        raise ArgumentError(f"{needed_by} needs a process group. Call init_process_group first.")


def as_filler(item: Any) -> Any:
    if isinstance(item, list):
        return [as_filler(sample) for sample in item]
    if not isinstance(item, dict):
        raise ArgumentError(
            f"uneven='pad' marks its padding with __filler__, so the chain must yield dicts or "
            f"lists of dicts, not {type(item).__name__}"
        )
    keys = item.get("__key__")
    if isinstance(keys, list):
        return item | {FILLER: torch.ones(len(keys), dtype=torch.bool)}
    return item | {FILLER: True}


def gathered_state(
    take_checkpoint: Callable[[], Checkpoint], shares_state: bool, group: Any
) -> dict[str, Any]:
    """Returns the same state on every member of the group, or raises on every member."""
    own = cache(take_checkpoint)
    members = _from_all(lambda: (own().rank, progress_of(own())), group)
    progress = dict(members)
    for rank, theirs in members:
        if theirs != progress[rank]:
            raise StateError(
                f"Two processes have rank {rank}, but they have received different numbers of "
                "batches. Iterate the Loader on both, or pass the data-parallel group=."
            )
    rank = own().rank
    # Model-parallel peers have the same rank and the same state, so only one of them sends it.
    senders = {theirs: member for member, (theirs, _) in enumerate(members)}
    is_sender = senders[rank] == dist.get_rank(group)
    # The late split has the same large buffers on all ranks, so only rank 0's copy is stored.
    sent = own()
    if shares_state and rank > 0 and progress[rank] == progress[0]:
        sent = sent._replace(readers=[], lists={})
    texts = _from_all(lambda: as_text(sent) if is_sender else "", group)
    return as_gathered_state([texts[member] for _, member in sorted(senders.items())])


def _from_all(compute: Callable[[], Any], group: Any) -> list[Any]:
    """Gathers what each member computes. If one fails, all raise, so that none waits for it."""
    try:
        value = compute()
    except StateError as error:
        value = error
    values = all_gather(value, group)
    for member, theirs in enumerate(values):
        if isinstance(theirs, StateError):
            raise StateError(f"Process {member} of the group cannot save its state: {theirs}")
    return values
