"""The interface between the reading stages and each kind of shard."""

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
    """An open shard file. The constructor starts the first requests, and does not wait for them."""

    burst_bytes = 256 << 10  # roughly the most bytes of samples to parse at a time
    block = BLOCK  # in a byte range, the sample number is the offset divided by this
    has_payload = True  # False if its samples come without their bytes
    # A last step for each sample from `samples`. It runs on the consumer's thread, whereas
    # `samples` may run in the background.
    finish: Callable[[Sample], Sample] | None = None

    def __init__(self, location: Location, head_bytes: int) -> None:
        self.file, self.demand = open_file(location, head_bytes), Demand()

    @lazy
    def content(self) -> ContinuedContent:
        return ContinuedContent(self.file, demand=self.demand)

    @property
    def is_midway(self) -> bool:
        """Whether `samples_at` has left a stream open that a later read can continue."""
        return "content" in vars(self) and self.content.is_midway

    @abstractmethod
    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        """Yields the samples from `offset` on. The one at `offset` has sample number `first`."""

    @abstractmethod
    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        """Yields the samples at these addresses, which are sorted and distinct."""

    def byte_range(self, number: int, ranges: int) -> tuple[int, int] | None:
        """Returns (start, stop) of range `number`, when the shard is cut into `ranges` parts.

        Each range holds whole samples. Returns None if the shard cannot be cut.
        """
        return None

    def close(self) -> None:
        self.file.close()
