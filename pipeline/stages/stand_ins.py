"""Finds a real sample to stand in for a batch that is all broken.

The choice depends only on the reader's stream of batches. It needs no state, so it is the same
after any resume. The sample comes from the next batches, or else from the start of the stream.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from typing import Any

from cachetools import LRUCache

from pipeline.base.errors import BrokenSample
from pipeline.base.sample import BUCKET, GROUP, SOURCE, Sample, payload_bytes
from pipeline.chain.links import all_links
from pipeline.chain.position import Position
from pipeline.media.crop import cropped_share
from pipeline.runtime.context import Context, Environment, open_chain
from pipeline.stages.bucketing.rules import Rules

# A search goes through windows of batches. One window may be in memory at once. Each try decodes a
# sample, so the limits make a search of data that is all broken end with an error.
_WINDOW_BATCHES = 256
_WINDOW_BYTES = 256 << 20
_WINDOWS_FROM_THE_START = 16
_TRIES_IN_A_WINDOW = 100


class StandIns:
    def __init__(self, context: Context, convert: Callable[[Sample], Sample | None]) -> None:
        self._context = context
        self._convert = convert
        link = context.link
        rules = [getattr(earlier.stage, "rules", None) for earlier in all_links(link.earlier)]
        self._measures = [own.measure for own in rules if isinstance(own, Rules)]  # of each bucket
        self._fetched = [field for traits in (link.traits, *link.later) for field in traits.fetches]
        # If a mix takes whole batches, then each of its sources has batches of its own kind.
        first = link.earlier[0]
        self._keeps_source = bool(first.branches and first.flow.batch_size)
        # What each search has found, since starting a chain takes seconds.
        self._from_the_start: LRUCache[Hashable, Sample | None] = LRUCache(16)

    def find(self, broken: Sample, coming: Iterator[Any]) -> Sample | None:
        """Returns a converted sample that fits the batch of `broken`, or None if there is none."""
        sample = self._first_usable(broken, coming)
        if sample is None:
            key = broken.get(BUCKET), self._group_of(broken)
            if key not in self._from_the_start:
                self._from_the_start[key] = self._search_from_the_start(broken)
            sample = self._from_the_start[key]
        return None if sample is None else self._converted(sample)

    def _search_from_the_start(self, broken: Sample) -> Sample | None:
        """Runs a second copy of the earlier stages, with the data of this rank and then of all."""
        context = self._context
        # Not of this worker: under the late split, a resume numbers the workers anew.
        positions = [replace(context.position, worker=0, workers=1)]
        if Position() not in positions:
            positions.append(Position())
        for position in positions:
            environment = Environment(
                position, context.epoch, decisions=context.environment.decisions
            )
            batches = iter(open_chain(list(context.link.earlier), environment))
            for _ in range(_WINDOWS_FROM_THE_START):
                found = self._first_usable(broken, batches)
                if found:
                    return found
        return None

    def _first_usable(self, broken: Sample, batches: Iterator[Any]) -> Sample | None:
        """Returns the first sound candidate in the next window."""
        for sample in islice(self._candidates(broken, batches), _TRIES_IN_A_WINDOW):
            if self._converted(sample) is not None:
                return sample
        return None

    def _converted(self, sample: Sample) -> Sample | None:
        with suppress(BrokenSample):  # it is counted when its own turn comes
            return self._convert(deepcopy(sample))  # a user's function may change it in place
        return None

    def _candidates(self, broken: Sample, batches: Iterator[Any]) -> Iterator[Sample]:
        """Yields the samples of the same bucket, and then those that lose least by moving to it.

        If no other rank expects that bucket, the remaining samples follow as they are.
        """
        bucket = broken.get(BUCKET)
        group = self._group_of(broken)
        others, unlike = [], []
        nbytes = 0
        for batch in islice(batches, _WINDOW_BATCHES):
            members = batch if isinstance(batch, list) else []
            for sample in members:
                is_in_group = self._group_of(sample) == group
                if is_in_group and sample.get(BUCKET) == bucket:
                    yield sample
                elif is_in_group and self._can_move(sample, bucket):
                    others.append(sample)
                elif not self._context.flow.kept_in_step_by:
                    unlike.append(sample)
            nbytes += payload_bytes(batch)
            if nbytes > _WINDOW_BYTES:
                break
        others.sort(key=lambda other: cropped_share(other[BUCKET], broken[BUCKET]))
        for sample in others:
            yield sample | {BUCKET: bucket}
        yield from unlike

    def _group_of(self, sample: Sample) -> Hashable:
        """What the ranks agree on besides the bucket."""
        return sample.get(SOURCE) if self._keeps_source else None, sample.get(GROUP)

    def _can_move(self, sample: Sample, bucket: Any) -> bool:
        """Whether it is a picture that is yet to be cropped, and is long enough for `bucket`."""
        own = sample.get(BUCKET)
        if not (isinstance(own, tuple) and isinstance(bucket, tuple)) or own[:-2] < bucket[:-2]:
            return False
        if any(hasattr(value, "shape") for value in sample.values()):
            return False
        return all(measure.can_crop(sample, self._fetched) for measure in self._measures)
