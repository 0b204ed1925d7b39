"""Reads one slice of a shard, and parses its samples ahead on a thread when asked to."""

from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import count, islice, repeat
from operator import or_
from threading import Condition

from pipeline.base.errors import ArgumentError, PipelineError, StateError, log
from pipeline.base.sample import ADDRESS, SOURCE, Address, Sample, ShardPass, ShardSlice
from pipeline.base.threads import on_a_thread
from pipeline.stages.reading.shard import Shard
from pipeline.stages.reading.shard_versions import stamped
from pipeline.storage.location import Location

_BURST_SAMPLES = 32  # the most that are parsed at a time
# How many samples are skimmed ahead on a store, where each waits for a request: in a run, and in a
# survey.
_SKIMMED_AHEAD, _MOST_SKIMMED = 16, 128


@dataclass(slots=True)
class _Progress:
    """The parser's position, which may be ahead of the last sample yielded."""

    end: int = 0  # the offset at which the last parsed sample ends
    spacing: int = 0  # the bytes from one sample to the next


class _Prefetcher:
    """Yields the samples of `bursts` in order, whichever thread produced them.

    If `bursts` raises, the error is raised after all earlier samples have been yielded.
    """

    def __init__(self, bursts: Generator[list[Sample], None, None]) -> None:
        self.ready: deque[Sample] = deque()
        self.has_ended = False
        self._bursts = bursts
        # The error is popped as it is raised. A variable would form a cycle with its traceback.
        self._error: list[Exception] = []
        self._made = 0
        self._goal = 0
        self._is_running = False
        self._changed = Condition()

    def __iter__(self) -> Iterator[Sample]:
        ready = self.ready
        while True:
            while ready:
                yield ready.popleft()
            if self._is_running:
                with self._changed:
                    self._changed.wait_for(lambda: ready or not self._is_running)
            elif not self.has_ended:
                self._make()
            elif self._error and not ready:
                raise self._error.pop()
            elif not ready:
                return

    def expect(self, count: int) -> None:
        """Starts producing in the background, until the next `count` samples are ready."""
        lacking = count - len(self.ready)
        if lacking > 0:
            self._goal = self._made + lacking
            self.start()

    def start(self) -> None:
        """Starts producing at least one more burst in the background."""
        with self._changed:
            if not (self._is_running or self.has_ended):
                self._is_running = True
                on_a_thread(self._work)

    def _work(self) -> None:
        while True:
            self._make()
            with self._changed:
                self._changed.notify()
                if self.has_ended or self._made >= self._goal:
                    self._is_running = False
                    return

    def _make(self) -> None:
        try:
            burst = next(self._bursts)
        except StopIteration:
            self.has_ended = True
        except Exception as error:
            self._error.append(error)
            self.has_ended = True
        else:
            self._made += len(burst)
            self.ready += burst
            burst.clear()  # the generator may still refer to the list, and keep its samples alive

    def close(self) -> None:
        """Stops producing.

        A burst in progress runs to its end. The generator is then closed when it is freed.
        """
        with self._changed:
            self.has_ended = True
            if not self._is_running:
                self._bursts.close()


class SliceReader:
    """A slice that is being read, or is waiting for `start`."""

    __slots__ = ("_parsed", "_progress", "last", "location", "part", "samples", "shard", "source")
    _usual_spacing = 0  # from any shard; the estimate for a shard that has not been read yet

    def __init__(self, part: ShardSlice, location: Location, source: str | None) -> None:
        self.part = part
        self.location = location
        self.source = source  # set only if the shard came from a mix of shards
        self.shard: Shard | None = None
        self.last: Address | None = None  # the address of the last sample yielded

    def start(self, shard: Shard) -> None:
        is_remote = not shard.file.is_local
        self._progress = _Progress()
        self._parsed = _Prefetcher(_bursts(shard, self.part, self._progress))
        self.shard = shard  # only now, since `close` may follow an interrupt
        self.samples = iter(self._parsed)
        # Skimming, and finding the ends of a byte range, each need a series of dependent requests.
        # Start them in the background, so that the open shards wait concurrently.
        if shard.is_skimmed and is_remote:
            self._parsed.expect(1)
            self.samples = map(_stay_ahead, self.samples, repeat(self._parsed), count())
        elif self.part.cut and is_remote:
            self._parsed.start()
        # These are maps, because a generator would keep the last sample in memory.
        if shard.finish is not None:
            self.samples = map(shard.finish, self.samples)
        if self.source is not None:
            self.samples = map(or_, self.samples, repeat({SOURCE: self.source}))

    @property
    def sample_bytes(self) -> int:
        """The estimated bytes to download for one sample, or 0 if none are downloaded."""
        if self.shard is None or self.shard.file.is_local or not self.shard.has_payload:
            return 0
        if self._progress.spacing:
            SliceReader._usual_spacing = self._progress.spacing
        return SliceReader._usual_spacing or self.shard.burst_bytes

    def expect(self, samples: int) -> int:
        """Reads this many samples in the background.

        Returns the shortfall if the shard is known to end sooner, and otherwise 0.
        """
        if self.shard is None or not self.sample_bytes:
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
        if self.shard is not None and self.shard.is_skimmed and not self.shard.file.is_local:
            self._parsed.expect(_MOST_SKIMMED)

    def rest(self) -> ShardSlice:
        """Returns the part of the slice that has not been yielded."""
        if self.last is None:
            return self.part
        shard_pass, offset, length, number = self.last[:4]
        part = self.part
        return ShardSlice(
            shard_pass, offset + length, number + 1, part.phase, part.stride, part.cut
        )

    def close(self) -> None:
        if self.shard is not None:
            self._parsed.close()
            self.shard.close()


def _stay_ahead(sample: Sample, parsed: _Prefetcher, taken: int) -> Sample:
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
        _, first_offset, _, _ = burst[0][ADDRESS][:4]
        _, last_offset, last_length, _ = burst[-1][ADDRESS][:4]
        start = progress.end or first_offset
        progress.end = last_offset + last_length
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
        start, stop = cuts
        return _in_range(shard, shard_pass, max(start, part.offset), stop)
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
