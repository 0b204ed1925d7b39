"""What a reader needs of one kind of shard."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from pipeline.core.sample import Address, Sample, ShardPass
from pipeline.storage.access import open_file
from pipeline.storage.location import Location


class Shard(ABC):
    """Building one starts its first requests and returns at once."""

    burst_bytes = 256 << 10  # of samples that are parsed in one go

    def __init__(self, location: Location) -> None:
        self.file = open_file(location)

    @abstractmethod
    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        """The samples from `offset` on, where sample number `first` starts."""

    @abstractmethod
    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        """The samples at these sorted, distinct addresses."""

    def close(self) -> None:
        self.file.close()
