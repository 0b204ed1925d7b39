"""Compact storage and lookup for millions of short strings or hashes."""

from array import array
from typing import Any

from numpy.typing import NDArray


def is_among(in_order: NDArray[Any], value: int) -> bool:
    place = in_order.searchsorted(in_order.dtype.type(value))
    return bool(place < len(in_order) and int(in_order[place]) == value)


class Packed:
    """Strings in one block of memory.

    A list of `str` would take 60 bytes more for each, and every forked worker would copy it.
    """

    def __init__(self) -> None:
        self.data = bytearray()
        self._ends = array("Q", [0])

    def append(self, text: str) -> None:
        self.data += text.encode(errors="surrogatepass")
        self._ends.append(len(self.data))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> str:
        return self.data[self._ends[number] : self._ends[number + 1]].decode(errors="surrogatepass")
