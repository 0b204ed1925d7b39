"""Loads NumPy's `npy` files."""

import io
import math
from functools import lru_cache
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.errors import BrokenSample
from pipeline.base.limits import MEMBER_BYTES, VALUE_BYTES

MAGIC = b"\x93NUMPY"
START_BYTES = 12  # enough for `header_length`
MOST_HEADER = 1 << 16
_BFLOAT16 = np.dtype("V2")  # NumPy has no bfloat16, so JAX and ml_dtypes save it as this type


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    length: int

    @property
    def loaded_bytes(self) -> int:
        """Estimates the memory that `load` returns. Text becomes Python's strings and lists."""
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        if nbytes and self.dtype.kind in "US":
            return nbytes + VALUE_BYTES * sum(accumulate(self.shape, mul))
        return nbytes


def header_length(start: bytes) -> int:
    width = 2 if start[6:7] == b"\1" else 4
    return 8 + width + int.from_bytes(start[8 : 8 + width], "little")


def header_of(start: bytes, file_bytes: int) -> NpyHeader:
    """Parses the header in `start`. Raises ValueError if it claims more data than the file has."""
    if not start.startswith(MAGIC):
        raise ValueError("it does not begin with an npy header")
    header = _parsed(start[: min(header_length(start), MOST_HEADER)])
    if header.dtype.hasobject:
        raise ValueError("it holds Python objects, and those are never unpickled")
    claimed = math.prod(header.shape) * header.dtype.itemsize
    held = file_bytes - header.length
    if claimed > held or min(header.shape, default=0) < 0:
        raise ValueError(
            f"its header claims the shape {header.shape}, or {claimed:,} bytes, and it has {held:,}"
        )
    return header


@lru_cache(maxsize=256)  # NumPy parses a header as Python source, the slowest part of a load
def _parsed(header: bytes) -> NpyHeader:
    file = io.BytesIO(header)
    version, _ = np.lib.format.read_magic(file)
    if version == 1:
        return NpyHeader(*np.lib.format.read_array_header_1_0(file), len(header))
    return NpyHeader(*np.lib.format.read_array_header_2_0(file), len(header))


def load(data: bytes) -> Any:
    """Returns a tensor. For an array of text, returns a string or nested lists of strings."""
    import torch

    header = header_of(data, len(data))
    shape, is_fortran, dtype, offset = header
    MEMBER_BYTES.check(header.loaded_bytes, "the memory of its values", BrokenSample)
    stored = np.dtype("<i2") if dtype == _BFLOAT16 else dtype
    array = np.ndarray(shape, stored, data, offset, order="F" if is_fortran else "C")
    if stored.kind in "US":
        return array.tolist() if array.nbytes else []
    if stored.kind not in "biufc" or stored.type in (np.longdouble, np.clongdouble):
        raise ValueError(f"torch has no type for its {dtype}")
    tensor = torch.from_numpy(array.astype(stored.newbyteorder("="), order="C"))
    return tensor.view(torch.bfloat16) if dtype == _BFLOAT16 else tensor
