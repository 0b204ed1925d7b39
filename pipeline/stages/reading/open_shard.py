"""One piece of a shard that is being read, or is about to be."""

from collections.abc import Generator, Iterator
from itertools import chain, islice

from pipeline.core.errors import PipelineError
from pipeline.core.sample import ADDRESS, Address, Piece, Sample
from pipeline.stages.reading.restoring import stamped
from pipeline.stages.reading.shard import Shard
from pipeline.storage.location import Location

_BURST_BYTES, _BURST_SAMPLES = 256 << 10, 24


class Seat:
    __slots__ = ("_bursts", "last", "location", "piece", "samples", "shard")

    def __init__(self, piece: Piece, location: Location) -> None:
        self.piece, self.location = piece, location
        self.shard: Shard | None = None
        self.last: Address | None = None  # of the last sample that went out

    def start(self, shard: Shard) -> None:
        self.shard, self._bursts = shard, _bursts(shard, self.piece)
        self.samples = chain.from_iterable(self._bursts)

    def rest(self) -> Piece:
        if self.last is None:
            return self.piece
        visit, offset, length, index = self.last
        return Piece(visit, offset + length, index + 1, self.piece.phase, self.piece.stride)

    def close(self) -> None:
        if self.shard is not None:
            self._bursts.close()
            self.shard.close()


def _bursts(shard: Shard, piece: Piece) -> Generator[list[Sample], None, None]:
    """A few samples at a time, parsed while their bytes are still in the processor's cache.

    With hundreds of shards open, one at a time is half as fast.
    """
    samples, count = _samples(shard, piece), 1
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


def _samples(shard: Shard, piece: Piece) -> Iterator[Sample]:
    visit, offsets_hold = stamped(piece.visit, shard.file)
    samples = shard.samples(visit, *((piece.offset, piece.first) if offsets_hold else (0, 0)))
    if offsets_hold and piece.stride == 1:
        return samples
    return (
        sample
        for sample in samples
        if (index := sample[ADDRESS][3]) >= piece.first and index % piece.stride == piece.phase
    )
