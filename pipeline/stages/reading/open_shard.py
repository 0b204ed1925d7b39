"""One slice of a shard that is being read, or is about to be."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import count, islice, repeat
from operator import or_
from typing import Any

from pipeline.base.errors import ArgumentError, PipelineError, StateError, log
from pipeline.base.sample import ADDRESS, SOURCE, Address, Sample, ShardPass, ShardSlice, is_shard
from pipeline.chain.traits import SHARDS
from pipeline.chain.validation import wrong_items
from pipeline.stages.reading.prefetcher import Prefetcher
from pipeline.stages.reading.restoring import stamped
from pipeline.stages.reading.shard import Shard
from pipeline.storage.location import Location

_BURST_SAMPLES = 32
_SKIMMED_AHEAD, _MOST_SKIMMED = 16, 128


@dataclass(slots=True)
class _Progress:
    """The parser's position, which may be ahead of the last sample yielded."""

    end: int = 0  # the offset at which the last parsed sample ends
    spacing: int = 0  # the bytes from one sample to the next


class OpenShard:
    __slots__ = ("_parsed", "_progress", "last", "location", "part", "samples", "shard", "source")
    _usual_spacing = 0  # from any shard; the estimate for a shard that has not been read yet

    def __init__(self, part: ShardSlice, location: Location, source: str | None) -> None:
        self.part, self.location = part, location
        self.source = source  # set only if the shard came from a mix of shards
        self.shard: Shard | None = None
        self.last: Address | None = None  # the address of the last sample yielded

    @property
    def is_started(self) -> bool:
        return hasattr(self, "samples")

    @property
    def is_remote(self) -> bool:
        return self.shard is not None and not self.shard.file.is_local

    def start(self, shard: Shard) -> None:
        self.shard, self._progress = shard, _Progress()
        self._parsed = Prefetcher(_bursts(shard, self.part, self._progress))
        self.samples = iter(self._parsed)
        # Skimming, and finding the ends of a byte range, each need a series of dependent requests.
        # Start them in the background, so that the open shards wait concurrently.
        if shard.is_skimmed and self.is_remote:
            self._parsed.expect(1)
            self.samples = map(_stay_ahead, self.samples, repeat(self._parsed), count())
        elif self.part.cut and self.is_remote:
            self._parsed.start()
        if shard.finish is not None:
            self.samples = map(shard.finish, self.samples)
        if self.source is not None:
            self.samples = map(or_, self.samples, repeat({SOURCE: self.source}))

    @property
    def sample_bytes(self) -> int:
        """The estimated bytes to download for one sample, or 0 if none are downloaded."""
        if not (self.shard and self.is_remote and self.shard.has_payload):
            return 0
        OpenShard._usual_spacing = self._progress.spacing or OpenShard._usual_spacing
        return OpenShard._usual_spacing or self.shard.burst_bytes

    def expect(self, samples: int) -> int:
        """Reads this many samples in the background.

        Returns the shortfall if the shard is known to end sooner, and otherwise 0.
        """
        if not (self.shard and self.sample_bytes):
            return 0
        lacking = max(0, samples - len(self._parsed.ready))
        if self._parsed.has_ended:
            return lacking
        if lacking:
            _announce(self.shard, self._progress, lacking)
            self._parsed.expect(samples)
        return 0

    def skim_all(self) -> None:
        """Skims the whole slice in the background. Each sample takes a request, and no memory."""
        if self.shard and self.shard.is_skimmed and self.is_remote:
            self._parsed.expect(_MOST_SKIMMED)

    def rest(self) -> ShardSlice:
        """Returns the part of the slice that has not been yielded."""
        if self.last is None:
            return self.part
        shard_pass, offset, length, index = self.last[:4]
        return ShardSlice(shard_pass, offset + length, index + 1, *self.part[3:])

    def close(self) -> None:
        if self.shard is not None:
            self._parsed.close()
            self.shard.close()


def as_shard(item: Any, stage: str) -> Sample:
    if not is_shard(item):
        raise wrong_items(stage, SHARDS, f"a {type(item).__name__} that is not a shard")
    shard: Sample = item
    return shard


def _stay_ahead(sample: Sample, parsed: Prefetcher[Sample], taken: int) -> Sample:
    """Skims further ahead as more samples are taken, so that a rarely drawn source costs little."""
    parsed.expect(min(1 + taken // _SKIMMED_AHEAD, _SKIMMED_AHEAD))
    return sample


def _announce(shard: Shard, progress: _Progress, samples: int) -> None:
    """Marks the next samples' bytes as needed, so that they arrive in one request.

    The last sample is left out of the estimate, because its header will give its exact length.
    """
    if not shard.is_skimmed:
        end = progress.end + (samples - 1) * progress.spacing
        shard.read_ahead.expect(min(end, shard.read_ahead.stop))


def _bursts(
    shard: Shard, part: ShardSlice, progress: _Progress
) -> Generator[list[Sample], None, None]:
    """Yields a few samples at a time, parsed while their bytes are still in the CPU's cache.

    With hundreds of shards open, parsing one sample at a time is half as fast.
    """
    samples = _samples(shard, part)
    size = _BURST_SAMPLES if shard.is_in_memory else 1
    yield []  # lets the prefetcher stop once the shard is open and its byte range is found
    while True:
        burst: list[Sample] = []
        try:
            burst.extend(islice(samples, size))
        except PipelineError:
            yield burst  # the samples before the damage are intact
            raise
        if not burst:
            return
        start = progress.end or burst[0][ADDRESS][1]
        progress.end = sum(burst[-1][ADDRESS][1:3])
        progress.spacing = max(1, (progress.end - start) // len(burst))
        if not shard.is_in_memory:
            size = max(1, min(2 * size, shard.burst_bytes // progress.spacing, _BURST_SAMPLES))
        yield burst
        _announce(shard, progress, size)


def _samples(shard: Shard, part: ShardSlice) -> Iterator[Sample]:
    shard_pass, offsets_are_valid = stamped(part.shard_pass, shard.file)
    if not offsets_are_valid:
        part = _from_the_start(part, shard.file.name)
    shard.remember_file()
    samples = _samples_of(part, shard, shard_pass)
    if shard.file.info.tag and not shard.file.is_local:
        return samples
    # This version is only a checksum of the file's ends, so a resume must check each held sample.
    return map(_with_checksum, samples, repeat(shard))


def _with_checksum(sample: Sample, shard: Shard) -> Sample:
    sample[ADDRESS] += (shard.checksum(sample),)
    return sample


def _samples_of(part: ShardSlice, shard: Shard, shard_pass: ShardPass) -> Iterator[Sample]:
    cuts = shard.range_of(part) if part.cut else None
    if cuts:
        return _in_range(shard, shard_pass, max(cuts[0], part.offset), cuts[1])
    samples = shard.samples(shard_pass, part.offset, part.first)
    if part.stride == 1:
        return samples
    return (sample for sample in samples if sample[ADDRESS][3] % part.stride == part.phase)


def _from_the_start(part: ShardSlice, name: str) -> ShardSlice:
    """Nothing shows which samples of a rewritten shard were read, so any skipping may lose some."""
    if part.stride > 1:
        raise StateError(
            f"{name} was replaced while it was being read in parts, and the new file's parts hold "
            "other samples. Give the new file another name, or put the old one back."
        )
    log.warning("%s was replaced since the state was saved, so it is read from its start", name)
    return part._replace(offset=0, first=0)


def _in_range(shard: Shard, shard_pass: ShardPass, start: int, stop: int) -> Iterator[Sample]:
    """Yields the samples between two cuts."""
    end = start
    if start < stop:
        for sample in shard.samples_in(shard_pass, start, stop):
            _, offset, length, _ = sample[ADDRESS]
            end = offset + length
            if end <= stop:
                yield sample
            if end >= stop:
                break
    # This is not a DataError, because a handler could skip that. The reader of the next range is
    # yielding parts of this sample as samples, so the run must stop.
    if end > stop:
        raise ArgumentError(
            f"{shard.file.name} cannot be cut near byte {stop}: a member there holds a tar, or a "
            "quoted cell holds whole rows, and these were mistaken for samples. Remove or compress "
            "that member or cell."
        )
