"""Puts a batch's tensors in one block of memory.

A decoding stage can write its pixels straight into such a block, through `RowAllocator`.
`stacked` then recognises the block and returns it without a copy.
"""

import math
from collections.abc import Sequence
from functools import reduce
from threading import Lock
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate, get_worker_info

from pipeline.base.errors import ArgumentError
from pipeline.media.resize import new_pixels
from pipeline.runtime.shared_memory import allocate


class _Stack:
    """A uint8 block with a row for each sample. It lives as long as any NumPy view of it."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.memory = allocate(math.prod(shape))
        self.__array_interface__ = self.memory.to_write.reshape(shape).__array_interface__
        _unclaimed[self.memory.to_write.ctypes.data] = self


_unclaimed: WeakValueDictionary[int, _Stack] = WeakValueDictionary()  # by memory address


class RowAllocator:
    """Allocates each field of a batch in one block, so that `stacked` need not copy."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._blocks: dict[str, NDArray[np.uint8]] = {}
        self._lock = Lock()  # the rows may be decoded on several threads

    def __call__(self, field: str, row: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        with self._lock:
            if field not in self._blocks:
                self._blocks[field] = np.asarray(_Stack((self._count, *shape)))
        block = self._blocks[field]
        return block[row] if block.shape[1:] == shape else new_pixels(shape)


def stacked(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Stacks tensors of one shape. In a worker, the result is in shared memory."""
    if not _are_plain(tensors):
        # Promote first. In a worker, default_collate would cast all tensors to the first's dtype.
        dtype = _common_type(tensors)
        whole: torch.Tensor = default_collate([tensor.to(dtype) for tensor in tensors])
        return whole
    stack = _claim(tensors)
    if stack is not None:
        return stack.memory.to_send.view(stack.shape)
    if get_worker_info() is None:
        return torch.stack(tensors)
    shape = (len(tensors), *tensors[0].shape)
    to_write, to_send = _block_for(tensors)
    torch.stack(tensors, out=to_write.view(shape))
    return to_send.view(shape)


def padded(name: str, tensors: list[torch.Tensor], value: float) -> torch.Tensor:
    """Stacks tensors with the same number of dimensions, each padded at its ends."""
    # An empty tensor is often made without a type, and would turn token ids into floats.
    filled = [tensor for tensor in tensors if tensor.numel()]
    dtype = _common_type(filled or tensors)
    if not _can_hold(dtype, value):
        if filled:
            raise ArgumentError(f"collate() cannot pad {name} with {value}, as it is {dtype}")
        dtype = torch.get_default_dtype()
    largest = [max(sides) for sides in zip(*(tensor.shape for tensor in tensors), strict=True)]
    whole = torch.full((len(tensors), *largest), value, dtype=dtype)
    for row, tensor in enumerate(tensors):
        whole[row][tuple(map(slice, tensor.shape))] = tensor
    return whole


def _common_type(tensors: list[torch.Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, [tensor.dtype for tensor in tensors])


def _can_hold(dtype: torch.dtype, value: float) -> bool:
    """torch would silently round a fraction, wrap a negative number around, or overflow."""
    try:
        stored = torch.full((), value, dtype=dtype).item()
    except (RuntimeError, OverflowError):
        return False
    return stored == value or (dtype.is_floating_point and not math.isinf(stored))


def in_one_block(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """In a worker, copies tensors of any shapes into one block of shared memory.

    Each block that a worker sends costs a millisecond and a file descriptor.
    """
    if get_worker_info() is None or not _are_plain(tensors):
        return tensors
    to_write, to_send = _block_for(tensors)
    start = 0
    parts = []
    for tensor in tensors:
        stop = start + tensor.numel()
        to_write[start:stop].view(tensor.shape).copy_(tensor)
        parts.append(to_send[start:stop].view(tensor.shape))
        start = stop
    return parts


def _are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    dtype = tensors[0].dtype
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or tensor.dtype != dtype or not tensor.is_cpu:
            return False
        if tensor.layout != torch.strided or tensor.requires_grad or tensor.is_quantized:
            return False
    return any(tensor.numel() for tensor in tensors)


def _block_for(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    to_write, to_send = allocate(sum(tensor.nbytes for tensor in tensors))
    return torch.from_numpy(to_write).view(tensors[0].dtype), to_send.view(tensors[0].dtype)


def _claim(tensors: Sequence[torch.Tensor]) -> _Stack | None:
    """Returns the block whose rows are exactly these tensors, in order, or None.

    A block can be claimed only once, so that two fields never share their memory.
    """
    start, length = tensors[0].data_ptr(), tensors[0].numel()
    stack = _unclaimed.get(start)
    if stack is None or stack.shape != (len(tensors), *tensors[0].shape):
        return None
    are_its_rows = tensors[0].dtype == torch.uint8 and all(
        tensor.data_ptr() == start + row * length and tensor.is_contiguous()
        for row, tensor in enumerate(tensors)
    )
    return _unclaimed.pop(start) if are_its_rows else None
