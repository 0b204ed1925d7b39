"""Shared memory in which a worker sends batches to the trainer.

The first write to each page of new shared memory causes a page fault. For 1024-pixel images, those
faults cost as much as decoding. So a worker keeps its blocks mapped, and reuses a block once no
other process holds it.

A Linux file lock shows whether a block is still held. Each time a block is lent, its file is opened
again and locked. The lock lasts while any process has that open file or a mapping of it. torch
passes the open file to the trainer, and closes it when the last view of the batch is freed. So the
trainer sends no message back, and a killed process leaks nothing.
"""

import ctypes
import mmap
import os
import sys
import weakref
from contextlib import suppress
from functools import cache
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.multiprocessing import get_sharing_strategy
from torch.utils.data import get_worker_info

if sys.platform == "linux":
    import fcntl

_Storage: Any = torch.UntypedStorage  # torch itself sends tensors through these private methods
_SMALLEST_BLOCK = 1 << 18  # bytes; a smaller block is not worth reusing
_MOST_BLOCKS = 32  # the pool forgets older blocks, which last as long as their batches
_MOST_SPARE_BLOCKS = 4  # a free block still takes up its memory


class Memory(NamedTuple):
    """Two views of the same bytes, which are reserved while `to_send` or a view of it exists."""

    to_write: NDArray[np.uint8]
    to_send: torch.Tensor


def allocate(length: int) -> Memory:
    """Returns `length` uninitialised bytes: shared memory in a worker, else ordinary memory."""
    if get_worker_info() is None:
        array = np.empty(length, np.uint8)  # unlike torch, numpy asks for huge pages
        return Memory(array, torch.from_numpy(array))
    # Under torch's "file_system" strategy a tensor is sent as a file name, which carries no lock.
    strategy = get_sharing_strategy()  # type: ignore[no-untyped-call]
    if length >= _SMALLEST_BLOCK and strategy == "file_descriptor":
        with suppress(OSError):
            return _pool_of(os.getpid()).lend(length)
    tensor = _as_tensor(_Storage._new_shared(length))
    return Memory(tensor.numpy(), tensor)


def _as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class _Block:
    def __init__(self, size: int) -> None:
        self.size = size
        self._file = _nameless_file()
        weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, size)
        self._bytes = np.frombuffer(mmap.mmap(self._file, size), np.uint8)

    def is_free(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return True

    def lend(self, length: int) -> Memory:
        with open(f"/proc/self/fd/{self._file}", "r+b", buffering=0) as opening:
            fcntl.flock(opening, fcntl.LOCK_SH)
            storage = _Storage._new_shared_fd_cpu(opening.fileno(), length)
        if self.is_free():
            raise OSError("file locks on this system do not behave as they do on Linux")
        return Memory(self._bytes[:length], _as_tensor(storage))


def _nameless_file() -> int:
    # Python lacks os.memfd_create where it was built against an old C library, as conda's is.
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    file = int(create(b"wds-pipeline", 1)) if create else -1  # 1: close on exec
    if file < 0:
        raise OSError("memfd_create is not available")
    return file


class _Pool:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []  # most recently lent first
        self._lock = Lock()

    def lend(self, length: int) -> Memory:
        # Round up, so that buckets of similar sizes share blocks. Unwritten pages cost nothing.
        size = 1 << (length - 1).bit_length()
        with self._lock:
            free = [block for block in self._blocks if block.is_free()]
            chosen = next((block for block in free if block.size == size), None) or _Block(size)
            memory = chosen.lend(length)
            surplus = [block for block in free if block is not chosen][_MOST_SPARE_BLOCKS:]
            others = (block for block in self._blocks if block not in (chosen, *surplus))
            self._blocks = [chosen, *others][:_MOST_BLOCKS]
        return memory


@cache
def _pool_of(process: int) -> _Pool:
    """Returns this process's own pool, because a fork must not lend its parent's blocks."""
    return _Pool()
