"""One slice of a shard that is being read, or is about to be."""

from collections.abc import Generator, Iterator
from itertools import chain, islice, repeat
from operator import or_

from pipeline.core.errors import PipelineError
from pipeline.core.sample import ADDRESS, SOURCE, Address, Sample, ShardSlice
from pipeline.stages.reading.restoring import stamped
from pipeline.stages.reading.shard import Shard
from pipeline.storage.location import Location

_BURST_SAMPLES = 32


class OpenShard:
    __slots__ = ("_bursts", "last", "location", "part", "samples", "shard", "source")

    def __init__(self, part: ShardSlice, location: Location, source: str | None) -> None:
        self.part, self.location = part, location
        self.source = source  # if a mix of shards has named one
        self.shard: Shard | None = None
        self.last: Address | None = None  # of the last sample that went out

    def start(self, shard: Shard) -> None:
        self.shard, self._bursts = shard, _bursts(shard, self.part)
        self.samples: Iterator[Sample] = chain.from_iterable(self._bursts)
        if self.source is not None:
            self.samples = map(or_, self.samples, repeat({SOURCE: self.source}))

    def rest(self) -> ShardSlice:
        if self.last is None:
            return self.part
        shard_pass, offset, length, index = self.last
        return ShardSlice(shard_pass, offset + length, index + 1, self.part.phase, self.part.stride)

    def close(self) -> None:
        if self.shard is not None:
            self._bursts.close()
            self.shard.close()


def _bursts(shard: Shard, part: ShardSlice) -> Generator[list[Sample], None, None]:
    """A few samples at a time, parsed while their bytes are still in the processor's cache.

    With hundreds of shards open, one at a time is half as fast.
    """
    samples, count = _samples(shard, part), 1
    while True:
        burst: list[Sample] = []
        try:
            burst.extend(islice(samples, count))
        except PipelineError:
            yield burst  # what came before the damage is whole
            raise
        if not burst:
            return
        _, start, _, _ = burst[0][ADDRESS]
        _, offset, length, _ = burst[-1][ADDRESS]
        fitting = shard.burst_bytes * len(burst) // max(1, offset + length - start)
        count = max(1, min(2 * count, fitting, _BURST_SAMPLES))
        yield burst


def _samples(shard: Shard, part: ShardSlice) -> Iterator[Sample]:
    shard_pass, offsets_hold = stamped(part.shard_pass, shard.file)
    samples = shard.samples(shard_pass, *((part.offset, part.first) if offsets_hold else (0, 0)))
    if offsets_hold and part.stride == 1:
        return samples
    return (
        sample
        for sample in samples
        if (index := sample[ADDRESS][3]) >= part.first and index % part.stride == part.phase
    )
