"""Samples, and the addresses by which they can be read again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from pipeline.base.errors import ArgumentError
from pipeline.base.seeds import derive

Sample = dict[str, Any]
Size = tuple[int, int]

ADDRESS = "__address__"
BUCKET = "__bucket__"
FILLER = "__filler__"
FPS = "__fps__"
GROUP = "__group__"  # what `bucket(by=)` has found, for choosing stand-ins
PART = "__part__"  # tells apart what `expand` has made from a sample without an address
REPEAT = "__repeat__"
SHAPES = "__shapes__"
SOURCE = "__source__"
WINDOW = "__window__"


class FileLocation(Protocol):
    """Where a file is. The storage layer has the class, which also knows how to reach the file."""

    @property
    def url(self) -> str: ...

    @property
    def name(self) -> str:
        """The URL without its secrets."""


class SampleLoader(ABC):
    """Loads the bytes of a shard's samples, if they have entered the chain without them."""

    optional_fields: Collection[str] = ()  # the fields that some of its samples may lack

    @abstractmethod
    async def load(self, sample: Sample) -> Any:
        """Runs in the background. Returns what `members` takes."""

    def members(self, sample: Sample, loaded: Any) -> Sample:
        """Returns the sample's files by field. It may block."""
        return dict(loaded)

    def is_placeholder(self, sample: Sample, field: str) -> bool:
        """Whether a file may replace the field, because the value is not the user's own."""
        return False


class FieldOrigin(NamedTuple):
    """The file that a field has come from, if that is not the sample's shard."""

    place: FileLocation  # which files the field may name depends on this
    may_replace: bool  # whether the field may replace one of the sample's own files


class ShardPass:
    """One shard in one pass. All its samples share this object, so treat it as immutable.

    It is not a dataclass, because Lightning takes dataclasses apart to look for tensors.
    """

    _FIELDS = (
        "source",
        "name",
        "pass_number",
        "size",
        "tag",
        "location",
        "number",
        "loader",
        "is_folder",
        "has_payload",
        "file_columns",
        "origins",
        "samples",
    )
    __slots__ = (*_FIELDS, "uid", "__weakref__")

    def __init__(
        self,
        source: str,
        name: tuple[str, ...],
        pass_number: int,
        size: int = -1,
        tag: str = "",
        location: FileLocation | None = None,
        number: int = 0,
        loader: SampleLoader | None = None,
        is_folder: bool = False,
        has_payload: bool = False,
        file_columns: Mapping[str, bool] | None = None,
        origins: Mapping[str, FieldOrigin] | None = None,
        samples: int = 0,
    ) -> None:
        self.source = source
        self.name = name  # one part for each index level; it stays the same if the data moves
        self.pass_number = pass_number
        self.size = size  # `size` and `tag` identify the shard's version, once it is opened
        self.tag = tag  # the store's version, and after a colon a checksum of the file's start
        self.location = location
        self.number = number  # the shard's number, which is the same in every pass
        self.loader = loader
        self.is_folder = is_folder  # of loose files, which count as one shard
        self.has_payload = has_payload  # its samples have bytes from a column, without a loader
        self.file_columns = file_columns or {}  # those columns, and whether each holds lists
        self.origins = origins or {}  # by field
        self.samples = samples  # about how many samples it has, if that has been estimated
        self.uid = uid_of(source, name)

    @property
    def version(self) -> str:
        """It is empty after loading with strict=False, which turns the version check off."""
        return self.tag.partition(":")[0]

    def stored(self) -> tuple[str, tuple[str, ...], int, int, str]:
        """Returns the fields to pickle or save. The location is omitted: it may hold secrets."""
        return self.source, self.name, self.pass_number, self.size, self.tag

    def replace(self, **changes: Any) -> "ShardPass":
        fields = {name: getattr(self, name) for name in self._FIELDS}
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


def without_version(tag: str) -> str:
    return "".join(tag.partition(":")[1:])


@lru_cache(maxsize=1 << 12)  # the same shards recur in many slices, passes and ranks
def uid_of(source: str, name: tuple[str, ...]) -> int:
    return derive(source, name)


@lru_cache(maxsize=1 << 14)
def _received(*fields: Any) -> ShardPass:
    return ShardPass(*fields)


# (shard pass, byte offset, byte length, sample number). It is a plain tuple because one is made and
# pickled for every sample, and a named tuple costs five times as much.
# If the shard's version could miss a change in its middle, a checksum of the sample follows.
Address = tuple[Any, ...]

NO_ADDRESS: tuple[Any, ...] = ()
NO_PASS = ShardPass("", (), 0)  # for parsing a tar whose samples do not enter a chain


# A part that `expand` has made has the address of its sample, with its place among the parts in
# the high bits of the number. So all that goes by the number, such as seeds, tells parts apart.
# The number still fits in an int64, which states and torch's default_collate need.
_NUMBER_BITS, PLACE_BITS = 41, 22  # the first with its sign


def part_of(address: Address, place: int, shift: int) -> Address:
    """`shift` is how many of the `PLACE_BITS` earlier expansions use."""
    shard_pass, offset, length, number, *checksum = address
    return shard_pass, offset, length, number + (place << _NUMBER_BITS + shift), *checksum


def parent_of(address: Address, shift: int = 0) -> tuple[Address, int]:
    """Undoes `part_of`, and returns the address and the place. By default, of the stored sample."""
    unsigned = address[3] + (1 << _NUMBER_BITS - 1)
    place = unsigned >> _NUMBER_BITS + shift
    return (part_of(address, -place, shift) if place else address), place


def is_part(address: Address) -> bool:
    """The first part has the address of its sample, so it does not count."""
    _, place = parent_of(address)
    return place > 0


# The ways to cut a shard into slices. Saved states contain these numbers.
BY_TURNS = 0  # a slice is every n-th sample; also the fallback for a shard that cannot seek
IN_RANGES = 1  # a few long ranges of a plain tar or a Parquet file
IN_SLICES = 2  # many short ranges, also of a text list
IN_COUNTED_SLICES = 3  # the same, but a text list is first read whole, to number its rows


class ShardSlice(NamedTuple):
    """The address of slice number `phase` of a shard that is cut into `stride` slices.

    A whole shard is its only slice. The reader of a range cannot count the samples before it, so it
    numbers each sample by its place in the file.
    """

    shard_pass: ShardPass
    offset: int = 0  # the bytes before this have been read
    first: int = 0  # the number of the sample at `offset`
    phase: int = 0
    stride: int = 1
    cut: int = BY_TURNS

    def share_of(self, total: int) -> tuple[int, int]:
        """Returns where this slice starts and stops among `total` bytes or rows."""
        return total * self.phase // self.stride, total * (self.phase + 1) // self.stride


def is_shard(item: Any) -> bool:
    return isinstance(item, dict) and "url" in item and item.get("__key__") is None


def is_reserved(name: Any) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def address_of(item: Any) -> tuple[Any, ...]:
    return item.get(ADDRESS, NO_ADDRESS) if isinstance(item, dict) else NO_ADDRESS


def loader_of(sample: Sample) -> SampleLoader | None:
    address = address_of(sample)
    return address[0].loader if address else None


def slice_of(shard: Sample, source: str) -> ShardSlice:
    """Returns a shard's slice. For a shard from a stock source, the slice covers all of it."""
    shard_slice: ShardSlice | None = shard.get(ADDRESS)
    if shard_slice is None:
        number = derive(str(shard["url"]))
        shard_slice = ShardSlice(ShardPass(source, (f"{number:x}",), 0, number=number))
    return shard_slice


def as_sample(item: Any, stage: str) -> Sample:
    if is_shard(item):
        raise ArgumentError(f"{stage} takes samples but got a shard. Put it after the reader.")
    if not isinstance(item, dict):
        raise ArgumentError(f"{stage} takes samples, which are dicts, not {type(item).__name__}")
    return item


def count_samples(item: Any) -> int:
    """Returns the number of samples in an item: 0 for a shard, and the length of a batch."""
    if isinstance(item, dict):
        key = item.get("__key__")
        if isinstance(key, list):
            return len(key)
        return 0 if is_shard(item) else 1
    if not isinstance(item, list):
        return 1
    if item and count_samples(item[0]) > 1:
        return sum(map(count_samples, item))
    return len(item)


class Hollow(bytes):
    """The header of a file, in place of all its bytes. A buffer counts it as the whole."""

    whole_length: int
    chunks: Callable[[], Iterator[bytes]]  # reads the whole


def filled(sample: Any) -> Any:
    """Returns the sample with the whole file in place of each `Hollow`."""
    if not isinstance(sample, dict):
        return sample
    whole = dict(sample)
    for name, value in sample.items():
        if isinstance(value, Hollow):
            whole[name] = b"".join(value.chunks())
    return whole


def payload_bytes(item: Any) -> int:
    """Returns the memory used by an item's encoded members, arrays and decoded images."""
    if isinstance(item, dict):
        values = item.values()
    elif isinstance(item, (list, tuple)):
        return sum(map(payload_bytes, item))
    elif isinstance(item, bytes):
        return item.whole_length if isinstance(item, Hollow) else len(item)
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
    address = address_of(sample)
    return bool(address) and address[0].has_payload


def file_columns_of(sample: Sample) -> Mapping[str, bool]:
    address = address_of(sample)
    return address[0].file_columns if address else {}


def table_payload_bytes(item: Any) -> int:
    """Like `payload_bytes`, but counts only samples that got their bytes from a column."""
    if isinstance(item, list):
        return sum(map(table_payload_bytes, item))
    return payload_bytes(item) if has_table_payload(item) else 0


def label(sample: Sample) -> str:
    return f"sample {sample.get('__key__')!r} of {sample.get('__url__', 'an unknown shard')}"


def field_extension(field: str) -> str:
    return field.rpartition(".")[2]


def field_names(sample: Sample) -> list[str]:
    return [name for name in sample if not is_reserved(name)]
