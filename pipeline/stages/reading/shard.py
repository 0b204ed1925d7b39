"""The interface to each kind of shard."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol
from zlib import crc32

from pipeline.base.sample import ADDRESS, Address, Sample, ShardPass, ShardSlice, is_shard
from pipeline.base.threads import lazy
from pipeline.chain.links import Link
from pipeline.chain.traits import SHARDS
from pipeline.chain.validation import wrong_items
from pipeline.stages.reading.known import Known
from pipeline.storage.access import open_file
from pipeline.storage.location import Location
from pipeline.storage.reads.content import Content
from pipeline.storage.reads.read_ahead import LEAST_BYTES, ReadAhead

SHORT_HEAD = LEAST_BYTES  # for a file of which only slices are read
# How far a survey goes into a shard that cannot seek, for each sample that the survey takes.
_SWEPT_SAMPLES, SWEPT_BYTES = 32, 512 << 10
_CHECKSUMS = list(range(1, 4096))  # shared objects, since a buffer may hold millions of addresses
# A shard sets this field on a row whose file is missing. The reading stage drops such a row, since
# only that stage can count it and save a position after it.
LACKS_FILE = "__lacks_file__"


class Shard(ABC):
    """An open shard file. The constructor starts the first requests, and does not wait for them."""

    burst_bytes = 256 << 10  # roughly the most bytes of samples to parse at a time
    is_in_memory = False  # True once a slice has been read whole
    is_skimmed = False  # True if the parser skips most bytes of large members
    has_payload = True  # False if its samples come without their bytes
    # A last step for each sample from `samples`. It runs on the consumer's thread, whereas
    # `samples` may run in the background.
    finish: Callable[[Sample], Sample] | None = None

    def __init__(self, location: Location, head_bytes: int, known: Known) -> None:
        self.file = known.file.reopened() if known.file else open_file(location, head_bytes)
        self.known = known
        self.read_ahead = ReadAhead(may_skip=self.is_skimmed)

    @lazy
    def content(self) -> Content:
        return Content(self.file, read_ahead=self.read_ahead)

    @property
    def can_seek(self) -> bool:
        """If not, every call of `samples_at` reads the shard from its start."""
        return self.content.is_seekable

    @abstractmethod
    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        """Yields the samples from `offset` on. The one at `offset` has sample number `first`."""

    @abstractmethod
    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        """Yields the samples at these addresses, which are sorted and distinct."""

    @abstractmethod
    def range_of(self, part: ShardSlice) -> tuple[int, int] | None:
        """Returns the offsets of the slice's two ends, or None if the shard cannot be cut."""

    @abstractmethod
    def samples_in(self, shard_pass: ShardPass, start: int, stop: int) -> Iterator[Sample]:
        """Yields the samples of a range, numbered by their offsets. It may go on beyond `stop`."""

    @abstractmethod
    def why_not_sliceable(self) -> str:
        """Returns why short slices cannot be read from it and the cure, or "" if they can."""

    @abstractmethod
    def estimate_samples(self, places: Sequence[float]) -> float:
        """Estimates a sliceable shard's samples, by looking at these fractions of its length."""

    def sweep(self, phases: range, stride: int, shard_pass: ShardPass, n: int) -> Iterator[Sample]:
        """Yields the samples whose number modulo `stride` is in `phases`, for a survey of `n`."""
        for sample in self._within_reach(shard_pass, n):
            if sample[ADDRESS][3] % stride in phases:
                yield sample

    def count_sweep(self, shard_pass: ShardPass, n: int) -> int:
        """Returns the number of samples that `sweep` goes through."""
        return sum(1 for _ in self._within_reach(shard_pass, n))

    def _within_reach(self, shard_pass: ShardPass, n: int) -> Iterator[Sample]:
        for sample in islice(self.samples(shard_pass, 0, 0), n * _SWEPT_SAMPLES):
            yield sample
            if sample[ADDRESS][1] > n * SWEPT_BYTES:
                return

    def checksum(self, sample: Sample) -> int:
        """Returns a small positive number that tells a sample from the others in the shard."""
        crc = crc32(self.identity_of(sample).encode(errors="replace"))
        return _CHECKSUMS[crc % len(_CHECKSUMS)]

    def identity_of(self, sample: Sample) -> str:
        key: str = sample["__key__"]
        return key

    def remember_file(self) -> None:
        """Lets the shard's next slices use this open file, unless it is only a stream."""
        if self.file.info.size >= 0 and self.file.has_ranges:
            self.known.file = self.file

    def why_not_seekable(self) -> str:
        if not self.content.is_verbatim:
            return "is compressed. Store the shards uncompressed"
        if not self.content.is_seekable or self.file.info.size < 0:
            return "is served without ranges. Copy it to a disk or a store that has ranges"
        return ""

    def close(self) -> None:
        self.file.close()


class ShardOpener(Protocol):
    """What the code that runs a reading stage needs of that stage."""

    interleave: int
    handler: Callable[[Exception], Any] | None

    def location_of(self, shard: Sample) -> Location: ...

    def open_shard(self, location: Location, head_bytes: int, known: Known) -> Shard: ...


def as_shard(item: Any, reader: Link) -> Sample:
    if not is_shard(item):
        raise wrong_items(reader.stage.kind, SHARDS, f"a {type(item).__name__} that is not a shard")
    shard: Sample = item
    return shard


def range_among(offsets: Sequence[int], size: int, part: ShardSlice) -> tuple[int, int]:
    """Returns a slice's range in a file of `size` bytes, if the samples' offsets are known."""
    is_last = part.phase + 1 == part.stride
    if not offsets:
        return (0, size) if is_last else (0, 0)
    first, last = part.share_of(len(offsets))
    start = offsets[first] if part.phase else 0
    stop = size if is_last else offsets[last]
    return start, stop
