"""A compact list of strings."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator


class PackedStrings:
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

    def starting_with(self, prefix: str) -> Iterator[str]:
        """Yields the strings with this prefix. They must have been appended in sorted order."""
        for number in range(bisect_left(self, prefix), len(self)):
            text = self[number]
            if not text.startswith(prefix):
                return
            yield text
