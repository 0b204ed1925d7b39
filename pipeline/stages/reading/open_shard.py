"""One piece of a shard that is being read, or is about to be."""

from collections.abc import Generator, Iterator
from itertools import chain, islice

from pipeline.core.errors import PipelineError
from pipeline.core.sample import ADDRESS, Address, Sample, ShardSlice
from pipeline.stages.reading.restoring import stamped
from pipeline.stages.reading.shard import Shard
from pipeline.storage.location import Location

_BURST_BYTES, _BURST_SAMPLES = 256 << 10, 24


class OpenShard:
    __slots__ = ("_bursts", "last", "location", "samples", "shard", "shard_slice")

    def __init__(self, shard_slice: ShardSlice, location: Location) -> None:
        self.shard_slice, self.location = shard_slice, location
        self.shard: Shard | None = None
        self.last: Address | None = None  # of the last sample that went out

    def start(self, shard: Shard) -> None:
        self.shard, self._bursts = shard, _bursts(shard, self.shard_slice)
        self.samples = chain.from_iterable(self._bursts)

    def rest(self) -> ShardSlice:
        if self.last is None:
            return self.shard_slice
        shard_pass, offset, length, index = self.last
        return ShardSlice(
            shard_pass, offset + length, index + 1, self.shard_slice.phase, self.shard_slice.stride
        )

    def close(self) -> None:
        if self.shard is not None:
            self._bursts.close()
            self.shard.close()


def _bursts(shard: Shard, shard_slice: ShardSlice) -> Generator[list[Sample], None, None]:
    """A few samples at a time, parsed while their bytes are still in the processor's cache.

    With hundreds of shards open, one at a time is half as fast.
    """
    samples, count = _samples(shard, shard_slice), 1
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
        fitting = _BURST_BYTES * len(burst) // max(1, offset + length - start)
        count = max(1, min(2 * count, fitting, _BURST_SAMPLES))
        yield burst


def _samples(shard: Shard, shard_slice: ShardSlice) -> Iterator[Sample]:
    shard_pass, offsets_hold = stamped(shard_slice.shard_pass, shard.file)
    samples = shard.samples(
        shard_pass, *((shard_slice.offset, shard_slice.first) if offsets_hold else (0, 0))
    )
    if offsets_hold and shard_slice.stride == 1:
        return samples
    return (
        sample
        for sample in samples
        if (index := sample[ADDRESS][3]) >= shard_slice.first
        and index % shard_slice.stride == shard_slice.phase
    )
