"""Loads safetensors files: a header length, a JSON header, and then the tensors' bytes.

The safetensors library is not used, because it needs the whole file. We must be able to find a size
from the header alone.
"""

import json
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.base.errors import BrokenSample
from pipeline.base.limits import HEADER_BYTES

_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int  # in the file
    stop: int


def header_length(start: bytes) -> int:
    return 8 + int.from_bytes(start[:8], "little")


def header_of(start: bytes, file_bytes: int) -> dict[str, Entry]:
    """Parses the header in `start`. Raises if it is invalid or claims more than the file has."""
    length = header_length(start)
    if start[8:9] != b"{":
        raise ValueError("it does not begin with a safetensors header")
    if length > file_bytes:
        raise ValueError(f"it claims a header of {length:,} bytes, and has {file_bytes:,} in all")
    HEADER_BYTES.check(length, "the bytes of its header", BrokenSample)
    described = json.loads(start[8:length])
    described.pop("__metadata__", None)
    entries = {name: _entry(name, stated, length) for name, stated in described.items()}
    end = length
    for entry in sorted(entries.values(), key=lambda entry: (entry.start, entry.stop)):
        if entry.start < end:  # with overlaps, a small file could claim unbounded memory
            raise ValueError("its tensors overlap")
        end = entry.stop
    if end > file_bytes:
        raise ValueError(f"its header claims {end:,} bytes, and it has {file_bytes:,}")
    return entries


def _entry(name: str, stated: Any, data_start: int) -> Entry:
    if stated["dtype"] not in _DTYPES:
        raise ValueError(f"{name} has the unknown type {stated['dtype']}")
    shape, dtype = tuple(stated["shape"]), _DTYPES[stated["dtype"]]
    start, stop = stated["data_offsets"]
    are_counts = all(type(number) is int and number >= 0 for number in (*shape, start, stop))
    if not are_counts or math.prod(shape) * dtype.itemsize != stop - start:
        raise ValueError(f"its header claims the shape {shape} for {stop - start:,} bytes")
    return Entry(shape, dtype, data_start + start, data_start + stop)


def load(data: bytes) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, (shape, dtype, start, stop) in header_of(data, len(data)).items():
        tensors[name] = tensor = torch.empty(shape, dtype=dtype)
        if stop > start:
            own = np.frombuffer(data, np.uint8, stop - start, start)
            tensor.view(-1).view(torch.uint8).numpy()[:] = own
    return tensors
