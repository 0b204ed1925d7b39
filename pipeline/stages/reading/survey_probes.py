"""Runs a reading stage in a survey. However few samples are taken, they come from all over.

Every sample has the same chance, whatever its size and whatever its shard's: each lies in exactly
one slice, and all shards go through their slices at the same pace.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from pipeline.base.errors import DataError, log
from pipeline.base.sample import BY_TURNS, SOURCE, Sample, ShardSlice
from pipeline.base.threads import lazy
from pipeline.chain.declarations import Probing
from pipeline.runtime.context import Context, Runner
from pipeline.runtime.guards import StarvationGuard
from pipeline.stages.reading.known import KnownShards
from pipeline.stages.reading.shard import LACKS_FILE, SHORT_HEAD, SWEPT_BYTES, Shard, ShardOpener
from pipeline.stages.reading.shard_versions import stamped
from pipeline.stages.reading.slice_reader import SliceReader
from pipeline.stages.reading.slicing import Measured, cut_for, measure, windows
from pipeline.stages.sources.order import golden_step

_MOST_AT_ONCE, _BYTES_AT_ONCE = 32, 256 << 20  # the caps on the slices that are read concurrently
# Shards that cannot be sliced are read whole: at least this many, and more while the survey goes
# through fewer than this many samples for each one that it takes.
_FEWEST_SWEPT, _SWEPT_PER_SAMPLE = 8, 16


class Probes(Runner):
    def __init__(self, stage: ShardOpener, probing: Probing, context: Context) -> None:
        super().__init__(context)
        self._stage = stage
        self._probing = probing
        self._known = KnownShards()
        self._yielded = 0
        self._has_stopped = False
        self._window: list[Measured] | None = None

    @lazy
    def _windows(self) -> Iterator[list[Sample]]:
        return windows(self.upstream, self.context.link, self._probing.shards)

    def warm_up(self) -> None:
        if self._window is None:
            items = next(self._windows, [])
            self._window = measure(self._stage, self.context.link, items, self._known, places=1)

    def __iter__(self) -> Iterator[Sample]:
        guard = StarvationGuard("the shards hold no sample")
        self.warm_up()
        while self._window and not self._has_stopped:
            window = self._window
            self._window = None
            guard.miss_in(window[0].shard_pass)
            can_slice = not any(shard.why_not_sliceable for shard in window)
            samples = self._in_slices(window) if can_slice else self._in_sweeps(window)
            for sample in samples:
                if LACKS_FILE in sample:
                    continue
                guard.misses = 0
                self._yielded += 1
                yield sample
            self.warm_up()

    def _open(self, shard: Measured) -> Shard:
        known = self._known.get(shard.shard_pass, shard.location.url)
        return self._stage.open_shard(shard.location, SHORT_HEAD, known)

    def _until_damage(self, samples: Iterator[Sample], shard: Measured) -> Iterator[Sample]:
        try:
            yield from samples
        except DataError as error:
            if self._stage.handler is None:
                raise
            self._has_stopped = not self._stage.handler(error)
            log.warning("Skipped a part of %s: %s", shard.location.name, error)

    def _in_slices(self, window: list[Measured]) -> Iterator[Sample]:
        run = self._probing.run
        total_bytes = sum(shard.size for shard in window)
        counts = [shard.slices(run) for shard in window]
        cut = cut_for(self.context.link, total_bytes)
        places = _evenly(counts)
        most = min(_MOST_AT_ONCE, _BYTES_AT_ONCE * sum(counts) // max(1, total_bytes))
        started: deque[tuple[Measured, SliceReader]] = deque()
        try:
            while not self._has_stopped:
                at_once = max(1, min(most, math.ceil(self._sure_to_be_taken() / run)))
                for at, phase in islice(places, max(0, at_once - len(started))):
                    started.append((window[at], self._start(window[at], phase, counts[at], cut)))
                if not started:
                    return
                shard, opened = started[0]
                yield from self._until_damage(opened.samples, shard)
                started.popleft()
                opened.close()
        finally:
            for _, opened in started:
                opened.close()

    def _sure_to_be_taken(self) -> int:
        """Returns how many more samples are worth reading ahead."""
        if self._yielded < self._probing.first_look:
            return self._probing.first_look - self._yielded
        # In a mix, or before a filter, the survey may take several times its share.
        return self._probing.samples - self._yielded % self._probing.samples

    def _start(self, shard: Measured, phase: int, slices: int, cut: int) -> SliceReader:
        if slices == 1:
            cut = BY_TURNS
        shard_pass = shard.shard_pass.replace(samples=round(shard.samples or 0))
        part = ShardSlice(shard_pass, phase=phase, stride=slices, cut=cut)
        opened = SliceReader(part, shard.location, shard.source)
        opened.start(self._open(shard))
        opened.skim_all()
        return opened

    def _in_sweeps(self, window: list[Measured]) -> Iterator[Sample]:
        """Takes every n-th sample of the first shards, and goes through them again for more."""
        wanted = self._probing.samples
        middle = sorted(window, key=lambda shard: shard.size)[len(window) // 2]
        length = max(1, self._count(middle))
        affordable = min(
            wanted * _SWEPT_PER_SAMPLE // length, wanted * SWEPT_BYTES // max(1, middle.size)
        )
        swept = min(len(window), max(_FEWEST_SWEPT, affordable))
        stride = math.ceil(swept * length / wanted)
        phases = range(1)
        while phases:
            for shard in window:
                if not self._has_stopped:
                    yield from self._until_damage(self._sweep(shard, phases, stride, length), shard)
            phases = range(phases.stop, min(4 * phases.stop, stride))

    def _count(self, measured: Measured) -> int:
        with closing(self._open(measured)) as shard:
            try:
                return shard.count_sweep(measured.shard_pass.replace(), self._probing.samples)
            except DataError:  # the sweep will report this
                return 0

    def _sweep(
        self, measured: Measured, phases: range, stride: int, length: int
    ) -> Iterator[Sample]:
        with closing(self._open(measured)) as shard:
            shard_pass, _ = stamped(measured.shard_pass.replace(samples=length), shard.file)
            for sample in shard.sweep(phases, stride, shard_pass, self._probing.samples):
                if shard.finish is not None:
                    sample = shard.finish(sample)
                if measured.source is not None:
                    sample[SOURCE] = measured.source
                yield sample


def _evenly(counts: list[int]) -> Iterator[tuple[int, int]]:
    """Yields (shard, slice) for shards with these numbers of slices, evenly from the start on."""
    # The shards' turns are staggered, and each shard starts at a different point of its length.
    due = [((at + 0.5) / len(counts) / count, at, 0) for at, count in enumerate(counts)]
    heapq.heapify(due)
    while due:
        time, at, taken = heapq.heappop(due)
        count = counts[at]
        first = int((at + 1) * math.sqrt(2) % 1 * count)
        yield at, (first + taken * golden_step(count)) % count
        if taken + 1 < count:
            heapq.heappush(due, (time + 1 / count, at, taken + 1))
