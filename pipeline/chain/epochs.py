"""Counts epochs under a plain DataLoader, which does not pass the epoch to its dataset."""

import ctypes
from multiprocessing import RawArray
from multiprocessing.context import get_spawning_popen
from typing import Any

from torch.utils.data import get_worker_info

from pipeline.base.seeds import derive

_SLOTS = 256
_TOKEN_BITS = 32


class EpochCounter:
    """Gives all workers of one iteration the same number, and the next iteration a higher one.

    Each worker writes (iterations begun, token) to its own slot of shared memory, so no lock is
    needed. The token identifies the DataLoader iterator. A worker can be shut down before it begins
    an iteration. With only a count it would stay one behind for ever, but the token lets it catch
    up.
    """

    def __init__(self, values: list[int] | None = None) -> None:
        self._slots = RawArray(ctypes.c_uint64, values or _SLOTS)

    def begin(self) -> int:
        info = get_worker_info()
        slot = info.id if info else 0
        iterator = (info.seed - info.id, info.num_workers) if info else None
        token = derive(iterator) % (1 << _TOKEN_BITS)
        begun, latest_token = divmod(max(self._slots[:]), 1 << _TOKEN_BITS)
        if latest_token != token or self._slots[slot] >> _TOKEN_BITS == begun:
            begun += 1
        self._slots[slot] = begun << _TOKEN_BITS | token
        return int(begun) - 1

    def __reduce_ex__(self, protocol: Any) -> Any:
        if get_spawning_popen() is None:  # a copy, not a spawned worker, so it counts separately
            return EpochCounter, (self._slots[:],)
        return super().__reduce_ex__(protocol)
