"""Samples, and the addresses by which they can be read again."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from pipeline.core.errors import ArgumentError
from pipeline.core.seeds import derive

Sample = dict[str, Any]
Size = tuple[int, int]

ADDRESS = "__address__"
BUCKET = "__bucket__"
FILLER = "__filler__"
FPS = "__fps__"
REPEAT = "__repeat__"
SOURCE = "__source__"


class ShardPass:
    """One shard in one pass. All its samples share this object, which is never changed.

    It is no dataclass, because Lightning takes those apart to look for tensors.
    """

    __slots__ = (
        *("source", "name", "pass_number", "size", "tag"),
        *("location", "number", "indexed", "folder", "has_payload", "joined"),
        *("tables", "uid"),  # which a copy does not take along
    )

    def __init__(
        self,
        source: str,
        name: tuple[str, ...],
        pass_number: int,
        size: int = -1,
        tag: str = "",
        location: Any = None,
        number: int = 0,
        indexed: Any = None,
        folder: Any = None,
        has_payload: bool = False,
        joined: Mapping[str, bool] | None = None,
    ) -> None:
        self.source, self.pass_number = source, pass_number
        self.name = name  # one entry per index level, so it survives a move of the data
        self.size = size  # with `tag`, the version of the shard; known once it has been opened
        self.tag = tag  # a state loaded with strict=False loses its tags, and with them its checks
        self.location = location
        self.number = number  # the same in every pass
        self.indexed = indexed  # what its sidecar says
        self.folder = folder  # if it stands for a folder of loose files, what loads them
        self.has_payload = has_payload  # a table has given its samples bytes, with no fetch
        self.joined = joined or {}  # the fields from tables, and whether each may replace a member
        self.tables: dict[Any, Any] = {}  # by stage. They are let go with the last sample.
        self.uid = derive(source, name)

    def stored(self) -> tuple[str, tuple[str, ...], int, int, str]:
        """All that may leave the process. The location may hold credentials, so it does not."""
        return self.source, self.name, self.pass_number, self.size, self.tag

    def replace(self, **changes: Any) -> "ShardPass":
        fields = {name: getattr(self, name) for name in self.__slots__[:-2]}
        return ShardPass(**fields | changes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardPass) and self.stored() == other.stored()

    def __hash__(self) -> int:
        return hash(self.stored())

    def __repr__(self) -> str:
        return f"ShardPass{self.stored()}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, self.stored()

    def __deepcopy__(self, memo: Any) -> "ShardPass":
        return self


@lru_cache(maxsize=1 << 14)
def _received(*fields: Any) -> ShardPass:
    return ShardPass(*fields)


# (shard pass, byte offset, byte length, index in the shard). A plain tuple, because one is made and
# pickled for every sample and a named one costs five times as much.
Address = tuple[ShardPass, int, int, int]

NO_ADDRESS: tuple[Any, ...] = ()


class ShardSlice(NamedTuple):
    """A shard's address: the samples from `offset` on whose index is `phase` modulo `stride`.

    With `by_bytes`, a plain tar is cut into `stride` byte ranges instead, and this is number
    `phase`. Its reader cannot count the samples before it, so their index is their first block's.
    """

    shard_pass: ShardPass
    offset: int = 0
    first: int = 0  # the index of the sample at `offset`
    phase: int = 0
    stride: int = 1
    by_bytes: int = 0


def is_shard(item: Any) -> bool:
    return isinstance(item, dict) and "url" in item and item.get("__key__") is None


def is_reserved(name: Any) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def address_of(item: Any) -> tuple[Any, ...]:
    return item.get(ADDRESS, NO_ADDRESS) if isinstance(item, dict) else NO_ADDRESS


def slice_of(shard: Sample, source: str) -> ShardSlice:
    """A shard's slice. Shards from stock sources come without, and stand for all of themselves."""
    shard_slice: ShardSlice | None = shard.get(ADDRESS)
    if shard_slice is None:
        number = derive(str(shard["url"]))
        shard_slice = ShardSlice(ShardPass(source, (f"{number:x}",), 0, number=number))
    return shard_slice


def as_sample(item: Any, stage: str) -> Sample:
    if is_shard(item):
        raise ArgumentError(f"{stage} takes samples but got a shard. Put read_tars() before it.")
    if not isinstance(item, dict):
        raise ArgumentError(f"{stage} takes samples, which are dicts, not {type(item).__name__}")
    return item


def count_samples(item: Any) -> int:
    """How many samples an item stands for: a shard none, a batch several."""
    if isinstance(item, dict):
        key = item.get("__key__")
        return len(key) if isinstance(key, list) else int(not is_shard(item))
    if not isinstance(item, list):
        return 1
    return sum(map(count_samples, item)) if item and count_samples(item[0]) > 1 else len(item)


def payload_bytes(item: Any) -> int:
    """The memory that an item's encoded members, arrays and decoded images take."""
    if isinstance(item, dict):
        values = item.values()
    elif isinstance(item, (list, tuple)):
        return sum(map(payload_bytes, item))
    elif isinstance(item, bytes):
        return len(item)
    elif hasattr(item, "getbands"):
        return int(4 * item.width * item.height)
    else:
        return int(getattr(item, "nbytes", 0))
    total = 0
    for value in values:
        kind = type(value)
        if kind is bytes:
            total += len(value)
        elif kind is not str and kind is not tuple:
            total += payload_bytes(value)
    return total


def has_table_payload(sample: Any) -> bool:
    return bool((address := address_of(sample)) and address[0].has_payload)


def table_payload_bytes(item: Any) -> int:
    """`payload_bytes`, but only of the samples that a table has given bytes."""
    if isinstance(item, list):
        return sum(map(table_payload_bytes, item))
    return payload_bytes(item) if has_table_payload(item) else 0


def label(sample: Sample) -> str:
    return f"sample {sample.get('__key__')!r} of {sample.get('__url__', 'an unknown shard')}"


def field_names(sample: Sample) -> list[str]:
    return [name for name in sample if not is_reserved(name)]
