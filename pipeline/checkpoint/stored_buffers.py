"""How a state stores the addresses in a buffer: as columns, which are parsed only when needed.

The first column is a row number in the state's `visits`. The others depend on the items:

Samples of a tar or a text list
    Offset, length and sample number. In a range or a slice of a tar, the sample number is the
    offset divided by 512. In a slice of a list whose rows were not counted, it is -1 - offset. On
    disk or on a store without versions, the length's bits from 40 up are a checksum of the key, or
    of a record's first text.
Parquet rows
    The same, with the row's number as both offset and sample number, and a length of 1.
Loose files
    The same, with a 63-bit hash of the key, a length of 0, and the position in the unshuffled
    pass. Each pass is one visit, named `folder`, whose version is a digest of the listing.
Parts from `expand`
    Their sample's columns, with the place in the list times 2**41 added to the sample number.
    Several `expand` stages share the 22 bits from there equally, the first the lowest.
Shards
    Offset, first sample number, phase, stride and perhaps the kind of cut. Without that, the reader
    keeps the samples whose number is phase modulo stride. With 1, it reads range number phase of
    stride ranges. 2 is the same for slices, and 3 for slices whose rows are counted.

Batches, and samples that have been in one, are `{"nests": nests, "columns": columns}`, with a nest
for each item. A batch is `{"list": nests}` or `{"collated": nests}`. A sample is a dict with
whichever of `__bucket__`, `__fps__`, `__repeat__` and `__filler__` it has. The columns have the
addresses of all these samples, in the same order.
"""

import json
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pipeline.base.batch_address import BatchAddress, Marked, unmarked
from pipeline.base.errors import StateError
from pipeline.base.sample import BUCKET, ShardPass, ShardSlice
from pipeline.base.threads import lazy
from pipeline.runtime.buffer import NO_ADDRESS_HELD

# What parsing a damaged state may raise.
SIGNS_OF_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, StopIteration)
_SAMPLE_COLUMNS = 4
_MOST_COLUMNS = 6  # of a shard's address; those added after release 0.1 have defaults
_LENGTH_BITS = 40  # a sample's checksum, if it has one, is stored above these bits of its length
# Matches the buffers that can grow large. Nothing else in a state has lists of numbers under these
# names.
_LARGE_BUFFER = re.compile(rb'("(?:held|backlog|reservoir|user:\w*)":)\[\[(\d[^"]*)\]\]')


def stored_buffer(stage: str, addresses: Sequence[Any], shards: dict[ShardPass, int]) -> Any:
    """Returns a buffer as plain data. It adds the buffer's shards to `shards`, with a number."""
    if set(map(type, addresses)).isdisjoint((BatchAddress, Marked)):
        return _columns(stage, addresses, shards)
    leaves: list[Any] = []
    nests = [_stored_nest(address, leaves) for address in addresses]
    return {"nests": nests, "columns": _columns(stage, leaves, shards)}


def _stored_nest(address: Any, leaves: list[Any]) -> dict[str, Any]:
    if type(address) is BatchAddress:
        members = [_stored_nest(member, leaves) for member in address.members]
        return {"collated" if address.is_collated else "list": members}
    leaves.append(unmarked(address))
    return address.marks if type(address) is Marked else {}


def _columns(stage: str, addresses: Sequence[Any], shards: dict[ShardPass, int]) -> list[Any]:
    if not all(addresses):
        raise StateError(f"{stage} {NO_ADDRESS_HELD}")
    if not addresses:
        return []
    first, *others = zip(*map(_as_row, addresses), strict=True)
    by_identity = {id(shard): shard for shard in first}  # hashing each one would be slow
    numbers = {key: shards.setdefault(shard, len(shards)) for key, shard in by_identity.items()}
    return [[numbers[id(shard)] for shard in first], *others]


def _as_row(address: Any) -> Any:
    if type(address) is ShardSlice or len(address) == _SAMPLE_COLUMNS:
        return address
    shard, offset, length, number, checksum = address
    return shard, offset, length | checksum << _LENGTH_BITS, number


def with_quoted_columns(body: bytes) -> bytes:
    """Turns the long columns in a state's JSON into strings, so that loading it skips them."""

    def quoted(match: re.Match[bytes]) -> bytes:
        key, columns = match.groups()
        return b'%b["%b"]' % (key, columns.replace(b"],[", b'","'))

    return _LARGE_BUFFER.sub(quoted, body)


class SavedBuffer(Sequence[Any]):
    """The addresses in one stored buffer.

    Its length is known without parsing them. On a new layout, a rank needs nothing else from the
    buffers that go to other ranks.
    """

    def __init__(self, stored: Any, shards: Callable[[], list[ShardPass]]) -> None:
        self._shards = shards
        if isinstance(stored, dict):
            self._nests, self._columns = stored["nests"], stored["columns"]
            self._length = len(self._nests)
        else:
            self._nests, self._columns = None, stored
            first = stored[0]
            self._length = first.count(",") + 1 if isinstance(first, str) else len(first)
        if not _SAMPLE_COLUMNS <= len(self._columns) <= _MOST_COLUMNS:
            raise ValueError(f"a buffer has {len(self._columns)} columns")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, at: Any) -> Any:
        return self._addresses[at]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._addresses)

    def __repr__(self) -> str:
        return repr(self._addresses)

    @lazy
    def _addresses(self) -> list[Any]:
        try:
            addresses = _parsed(self._columns, self._shards())
            if self._nests is None:
                return addresses
            leaves = iter(addresses)
            return [_nest(nest, leaves) for nest in self._nests]
        except (*SIGNS_OF_DAMAGE, RecursionError) as error:
            raise StateError(f"The state is damaged: {error}") from None


def _parsed(columns: list[Any], shards: list[ShardPass]) -> list[Any]:
    numbers, *others = map(_integers, columns)
    rows = zip([shards[number] for number in numbers], *others, strict=True)
    if len(columns) > _SAMPLE_COLUMNS:
        return [ShardSlice(*row) for row in rows]
    return [_sample_address(*row) for row in rows]


def _integers(column: list[int] | str) -> Sequence[int]:
    """Raises unless all values are integers."""
    return array("q", json.loads(f"[{column}]") if isinstance(column, str) else column)


def _sample_address(shard: ShardPass, offset: int, stored_length: int, number: int) -> Any:
    checksum, length = divmod(stored_length, 1 << _LENGTH_BITS)
    if checksum > 0:
        return shard, offset, length, number, checksum
    return shard, offset, stored_length, number


def _nest(stored: dict[str, Any], leaves: Iterator[Any]) -> Any:
    members = stored.get("list", stored.get("collated"))
    if members is not None:
        nested = [_nest(member, leaves) for member in members]
        return BatchAddress(tuple(nested), is_collated="collated" in stored)
    if isinstance(stored.get(BUCKET), list):
        stored[BUCKET] = tuple(stored[BUCKET])
    return Marked(next(leaves), stored) if stored else next(leaves)
