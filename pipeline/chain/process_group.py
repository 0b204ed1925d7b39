"""All communication between ranks. It runs on a private gloo group beside each of the user's.

On the user's group, our calls would be matched with those of other threads, such as the one of
`dcp.async_save`, and under NCCL they would wait for the GPU.
"""

import pickle
from collections.abc import Callable
from datetime import timedelta
from threading import Lock
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from pipeline.base.errors import PipelineError
from pipeline.base.seeds import digest

T = TypeVar("T")
_FIRST_TAG = 20_000  # far from the user's own tags, and within MPI's limit


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class _PrivateGroup:
    def __init__(self, group: Any) -> None:
        # MPI has no store through which gloo could connect, but tags keep our messages apart.
        self.backend = group if dist.get_backend(group) == "mpi" else _connect(group)
        self._tags: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._last_tag = _FIRST_TAG

    def tag_of(self, owner: Any) -> int:
        """Numbers the owners in the order of their first calls, which is the same on all ranks."""
        if owner is None:
            return _FIRST_TAG
        if owner not in self._tags:
            self._last_tag += 1
            self._tags[owner] = self._last_tag
        return self._tags[owner]


# One for each of the user's groups, and not for each Loader, since it has a socket for every rank.
_PRIVATE_GROUPS: WeakKeyDictionary[Any, _PrivateGroup] = WeakKeyDictionary()
_LOCK = Lock()


def _connect(group: Any) -> Any:
    """Returns a gloo backend for the group's members, in their order.

    `new_group` would not do. It needs all processes of the job, or else that the members have
    equally many groups, and it changes the names of the groups that the user makes later.
    """
    member, size, timeout = dist.get_rank(group), dist.get_world_size(group), _timeout_of(group)
    # The parts of a split group can have one name, and so one store.
    members = digest(*dist.get_process_group_ranks(group))
    store = _folder(_store_of(group), f"wds-pipeline/{members}")
    meeting = _meet(store, member, size, timeout)
    return dist.ProcessGroupGloo(_folder(store, f"{meeting}/gloo"), member, size, timeout)


def _meet(store: Any, member: int, size: int, timeout: timedelta) -> int:
    """Waits for all members, and returns a number that they agree on and that was never used.

    After a restart the store may still hold gloo's old addresses, or half a meeting. So the first
    member always opens a new meeting, and sends on those who wait in the one before.
    """
    if member == 0:
        meeting = int(store.add("meeting", 1))
        store.set(f"{meeting - 1}/outcome", "moved")
        store.wait([f"{meeting}/member {other}" for other in range(1, size)], timeout)
        store.add("meeting", 1)  # or the next start would find this meeting's outcome
        store.set(f"{meeting}/outcome", "met")
        return meeting
    while True:
        meeting = int(store.add("meeting", 0))
        store.set(f"{meeting}/member {member}", "")
        store.wait([f"{meeting}/outcome"], timeout)
        if store.get(f"{meeting}/outcome") == b"met":
            return meeting


def _folder(store: Any, name: str) -> Any:
    return dist.PrefixStore(name, store)  # type: ignore[attr-defined]


def _store_of(group: Any) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def _timeout_of(group: Any) -> timedelta:
    """Returns the timeout that the group has now, for which torch has no public call."""
    try:
        backend = group._get_backend(group._device_types[0])
        backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        return cast(timedelta, backend.options._timeout)
    except (AttributeError, IndexError, RuntimeError):  # not every backend tells
        return cast(timedelta, _store_of(group).timeout)  # the one from init_process_group


def all_gather(value: Any, group: Any, owner: Any = None) -> list[Any]:
    """Returns the value of each member of the group, which may be None for the default group.

    Calls that have an `owner` are matched only with its other calls, whatever other threads do.
    """
    group = dist.group.WORLD if group is None else group
    member, size = dist.get_rank(group), dist.get_world_size(group)
    if size == 1:
        return [value]
    known = [pickle.dumps(value)]  # from this member and those after it, round the circle
    timeout = _timeout_of(group)
    try:
        with _LOCK:
            if group not in _PRIVATE_GROUPS:
                _PRIVATE_GROUPS[group] = _PrivateGroup(group)
            private = _PRIVATE_GROUPS[group]
            tag = private.tag_of(owner)
        # Only gloo's sends have tags, and its collectives have none. Each round doubles `known`.
        while len(known) < size:
            target, source = (member - len(known)) % size, (member + len(known)) % size
            wanted = known[: size - len(known)]
            known += _exchange(private.backend, wanted, target, source, tag, timeout)
    except RuntimeError as error:
        raise dist.DistError(
            "Another rank did not answer. Every rank of the group must make the same calls of "
            f"Loader and survey, within the group's timeout of {timeout}. The cause: {error}"
        ) from error
    return [pickle.loads(known[(other - member) % size]) for other in range(size)]


def _exchange(
    backend: Any, parts: list[bytes], target: int, source: int, tag: int, timeout: timedelta
) -> list[bytes]:
    """Sends `parts` to one member, and returns those that another has sent."""

    def swap(ours: bytes, their_length: int) -> bytearray:
        theirs = bytearray(their_length)
        sending = backend.send([torch.frombuffer(bytearray(ours), dtype=torch.uint8)], target, tag)
        backend.recv([torch.frombuffer(theirs, dtype=torch.uint8)], source, tag).wait(timeout)
        sending.wait(timeout)
        return theirs

    message = pickle.dumps(parts)
    length = int.from_bytes(swap(len(message).to_bytes(8, "little"), 8), "little")
    received: list[bytes] = pickle.loads(swap(message, length))
    return received


def broadcast(value: Any, member: int, group: Any, owner: Any = None) -> Any:
    """Returns the value that `member` of the group passed."""
    return all_gather(value if dist.get_rank(group) == member else None, group, owner)[member]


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
