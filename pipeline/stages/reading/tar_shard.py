"""Tar shards, either read in full or skimmed for sizes."""

from collections.abc import Iterator, Sequence
from functools import partial

from pipeline.core.errors import DataError
from pipeline.core.sample import Address, Sample, ShardPass
from pipeline.formats.skimming import skim
from pipeline.formats.tar import LinkReader, Window, sample_at, scan
from pipeline.formats.tar_cuts import Cutter
from pipeline.stages.reading.shard import Shard
from pipeline.storage.content import Content
from pipeline.storage.file import Demand
from pipeline.storage.location import Location

_SHORT_RANGE = 256 << 10


class Tar(Shard):
    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        return self.content.samples(shard_pass, offset, first)

    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        url, links = self.file.name, self.content.hard_links()
        spans = self.content.read_spans([address[1:3] for address in addresses])
        for address, data in zip(addresses, spans, strict=True):
            yield sample_at(data, url, address, links)

    def byte_range(self, number: int, ranges: int) -> tuple[int, int] | None:
        size = self.file.info.size
        if not self.content.is_seekable or size < 0:
            return None
        # Larger requests find the ends of the range sooner but waste more bytes, so their size
        # grows with the range. A short range gets the smallest, because the headers around its ends
        # already add a tenth to what it reads.
        least = min(max((size // ranges - _SHORT_RANGE) // 64, 1 << 10), 1 << 20)
        self.demand.least = min(self.demand.least, 2 * least)
        window = Content(self.file, demand=Demand(least, reads_ahead=False)).window(0)
        return Cutter(window, self.file.name, size).byte_range(number, ranges)

    def check_fetchable(self, purpose: str) -> None:
        if not self.content.is_seekable:
            raise DataError(
                f"{self.file.name} is compressed, or served without ranges, so it cannot "
                f"{purpose}: its samples cannot be fetched one by one. Use read_tars(), or plain "
                "tars."
            )


class SkimmedTar(Tar):
    """A tar in which large members are skipped, except for the bytes that give an image's size."""

    def __init__(self, location: Location, head_bytes: int) -> None:
        super().__init__(location, min(head_bytes, Demand.least))
        self.demand.may_skip = True

    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        window, links = self.content.window(offset), self.content.hard_links()
        return self._skim(window, links, shard_pass, offset, first)

    def _skim(
        self, window: Window, links: LinkReader, shard_pass: ShardPass, offset: int, first: int
    ) -> Iterator[Sample]:
        skip = partial(skim, window, self.file.info.size) if self.content.is_seekable else None
        return scan(window, self.file.name, shard_pass, links, offset, first, skim=skip)
