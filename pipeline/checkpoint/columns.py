"""A buffer's addresses as a state stores them, parsed only as far as they are used."""

import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.core.errors import StateError
from pipeline.core.sample import ShardPass, ShardSlice
from pipeline.core.threads import lazy

_SAMPLE_COLUMNS = 4  # a shard's address has more, and those that release 0.1 lacked have defaults
# The buffers that grow large. Nothing else in a state has rows of numbers under these names.
_LARGE_BUFFER = re.compile(rb'("(?:held|backlog|reservoir|user:\w*)":)\[\[(\d[^"]*)\]\]')


def with_quoted_columns(body: bytes) -> bytes:
    """A state's JSON with long columns as strings, which numpy parses five times as fast."""
    return _LARGE_BUFFER.sub(lambda m: b'%b["%b"]' % (m[1], m[2].replace(b"],[", b'","')), body)


class Columns(Sequence[Any]):
    """Of most buffers, a resume on another layout needs only the shards and the offsets."""

    def __init__(self, stored: list[list[int] | str], table: Sequence[ShardPass]) -> None:
        if not _SAMPLE_COLUMNS <= len(stored) <= len(ShardSlice._fields):
            raise ValueError(f"a buffer has {len(stored)} columns")
        self._stored = stored
        self._numbers, self.offsets = _parsed(stored[:2])
        self._shards = {number: table[number] for number in dict.fromkeys(self._numbers.tolist())}

    @lazy
    def _rows(self) -> NDArray[np.int64]:
        try:
            return _parsed(self._stored).T
        except (ValueError, TypeError, OverflowError) as error:
            raise StateError(f"The state is damaged: {error}") from None

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, row: Any) -> Any:
        return self._address(*self._rows[row].tolist())

    def __iter__(self) -> Iterator[Any]:
        return starmap(self._address, self._rows.tolist())

    def __repr__(self) -> str:
        return repr(list(self))

    def _address(self, number: int, *where: int) -> Any:
        row: Any = self._shards[number], *where
        return row if len(row) == _SAMPLE_COLUMNS else ShardSlice(*row)

    def by_shard(self) -> Iterator[tuple[Any, NDArray[np.intp]]]:
        """For each shard, as they first occur: a made-up address in it, and its rows."""
        zeros = [0] * (len(self._stored) - 1)
        for number in self._shards:
            yield self._address(number, *zeros), (self._numbers == number).nonzero()[0]


def _parsed(columns: list[list[int] | str]) -> NDArray[np.int64]:
    """It refuses what is not a whole number, and columns of unequal lengths."""
    return np.array(
        [
            np.fromstring(c, np.int64, sep=",") if isinstance(c, str) else array("q", c)
            for c in columns
        ]
    )
