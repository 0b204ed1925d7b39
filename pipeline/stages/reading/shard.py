"""What a reader needs of one kind of shard."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from pipeline.core.sample import Address, Sample, ShardPass
from pipeline.core.threads import lazy
from pipeline.formats.tar_header import BLOCK
from pipeline.stages.reading.continued import ContinuedContent
from pipeline.storage.access import open_file
from pipeline.storage.file import Demand
from pipeline.storage.location import Location


class Shard(ABC):
    """Building one starts its first requests and returns at once."""

    burst_bytes = 256 << 10  # of samples that are parsed in one go
    block = BLOCK  # in a byte range, a sample's index is its offset in these
    has_payload = True  # False if its samples come without their bytes
    # What is still to be done to a sample of `samples`, which may run on another thread.
    finish: Callable[[Sample], Sample] | None = None

    def __init__(self, location: Location, head_bytes: int) -> None:
        self.file, self.demand = open_file(location, head_bytes), Demand()

    @lazy
    def content(self) -> ContinuedContent:
        return ContinuedContent(self.file, demand=self.demand)

    @property
    def is_midway(self) -> bool:
        """Whether `samples_at` has left a stream that a later read may go on with."""
        return "content" in vars(self) and self.content.is_midway

    @abstractmethod
    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        """The samples from `offset` on, where sample number `first` starts."""

    @abstractmethod
    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        """The samples at these sorted, distinct addresses."""

    def byte_range(self, number: int, ranges: int) -> tuple[int, int] | None:
        """The start and the stop of one of so many ranges of whole samples, if it can be cut."""
        return None

    def close(self) -> None:
        self.file.close()
