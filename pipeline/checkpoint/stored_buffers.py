"""A saved buffer's addresses, which are stored as columns and parsed only when needed."""

import re
from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.base.errors import StateError
from pipeline.base.sample import ShardPass, ShardSlice, uid_of
from pipeline.base.threads import lazy
from pipeline.checkpoint.resharding.census import PASS_BITS

_SAMPLE_COLUMNS = 4  # a shard's address has more; those added after release 0.1 have defaults
_LENGTH_BITS = 40  # a sample's checksum, if it has one, is stored above these bits of its length
# Matches the buffers that can grow large. Nothing else in a state has lists of numbers under these
# names.
_LARGE_BUFFER = re.compile(rb'("(?:held|backlog|reservoir|user:\w*)":)\[\[(\d[^"]*)\]\]')


def with_quoted_columns(body: bytes) -> bytes:
    """Turns a state's long JSON columns into strings, which numpy parses five times as fast."""
    return _LARGE_BUFFER.sub(lambda m: b'%b["%b"]' % (m[1], m[2].replace(b"],[", b'","')), body)


class ShardTable:
    """The shards that a state refers to, by number."""

    def __init__(self, stored: list[list[Any]]) -> None:
        if len({*map(len, stored)}) > 1:
            raise ValueError("the columns of its shard list differ in length")
        sources, names, passes, sizes, tags = stored or [[]] * 5
        self._columns: Any = sources, list(map(tuple, names)), passes, sizes, tags
        self._made: dict[int, ShardPass] = {}
        self.sources = list(dict.fromkeys(sources))
        numbers = {source: number for number, source in enumerate(self.sources)}
        self.source_numbers = np.fromiter(map(numbers.__getitem__, sources), np.intp)
        self.uids = np.fromiter(map(uid_of, *self._columns[:2]), np.uint64)
        self.passes = np.frombuffer(array("Q", passes), np.uint64)
        if max(passes, default=0) >> PASS_BITS:
            raise ValueError("a pass number is out of range")

    def __getitem__(self, number: int) -> ShardPass:
        if number not in self._made:
            self._made[number] = ShardPass(*(column[number] for column in self._columns))
        return self._made[number]


class Columns(Sequence[Any]):
    """One saved buffer, as a sequence of addresses.

    Only the shard and offset columns are parsed up front. For most buffers, a resume on a different
    layout needs nothing else.
    """

    def __init__(self, stored: list[list[int] | str], table: ShardTable) -> None:
        if not _SAMPLE_COLUMNS <= len(stored) <= len(ShardSlice._fields):
            raise ValueError(f"a buffer has {len(stored)} columns")
        self._stored, self.table = stored, table
        self.numbers, self.offsets = _parsed(stored[:2])
        self.sources = table.source_numbers[self.numbers]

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
        return _as_address(self.table[number], *where)

    def examples(self) -> Iterator[tuple[int, Any]]:
        """Yields each source's number and a dummy address from it, in order of first occurrence."""
        zeros = [0] * (len(self._stored) - 1)
        for source in dict.fromkeys(self.sources.tolist()):
            yield source, _as_address(_any_shard(self.table.sources[source]), *zeros)


@cache
def _any_shard(source: str) -> ShardPass:
    return ShardPass(source, (), 0)


def as_row(address: Any) -> Any:
    """Returns an address as its stored columns have it."""
    if type(address) is ShardSlice or len(address) == _SAMPLE_COLUMNS:
        return address
    shard, offset, length, number, checksum = address
    return shard, offset, length | checksum << _LENGTH_BITS, number


def _as_address(*row: Any) -> Any:
    if len(row) != _SAMPLE_COLUMNS:
        return ShardSlice(*row)
    checksum, length = divmod(row[2], 1 << _LENGTH_BITS)
    return (row[0], row[1], length, row[3], checksum) if checksum > 0 else row


def _parsed(columns: list[list[int] | str]) -> NDArray[np.int64]:
    """Returns the columns as one array. Raises on non-integers, or if their lengths differ."""
    return np.array([_from_text(c) if isinstance(c, str) else array("q", c) for c in columns])


def _from_text(column: str) -> NDArray[np.int64]:
    # Older versions of numpy stop at a non-integer without raising, and so miss the added 0.
    numbers = np.fromstring(f"{column},0", np.int64, sep=",")
    if len(numbers) != column.count(",") + 2:
        raise ValueError("a buffer has a value that is not an integer")
    return numbers[:-1]
