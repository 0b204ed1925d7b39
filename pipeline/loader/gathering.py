"""Collects the states of all ranks into one, for `Loader(gather_state=True)`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch.distributed as dist

from pipeline.base.errors import StateError
from pipeline.chain.process_group import all_gather
from pipeline.checkpoint.stored import Checkpoint, as_gathered_state, as_text, progress_of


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
    is_like_rank_0 = shares_state and rank > 0 and progress[rank] == progress[0]
    texts = _from_all(lambda: as_text(own(), is_like_rank_0) if is_sender else "", group)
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
