"""Which bucket a sample belongs in, and how large batches are."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.base.arguments import check_int
from pipeline.base.errors import ArgumentError
from pipeline.base.threads import lazy
from pipeline.media.crop import cropped_share
from pipeline.media.shape import Shape
from pipeline.runtime.context import Context
from pipeline.stages.bucketing.measure import Measure
from pipeline.stages.bucketing.survey.result import SizeCounts
from pipeline.stages.bucketing.tables.table import Bucket, BucketTable

BatchSize = int | Mapping[Any, int] | Callable[[Any], int]


class BucketKey(NamedTuple):
    """A `by=` group and a bucket. Only samples with the same key belong in one batch."""

    group: Hashable
    bucket: Bucket

    def __str__(self) -> str:
        where = "" if self.group is None else f" in the group {self.group!r}"
        return f"the bucket {self.bucket!r}{where}"


@dataclass(frozen=True)
class Rules:
    """The arguments of `bucket`, and what follows from them."""

    table: BucketTable
    measure: Measure
    batch_size: BatchSize
    is_global: bool
    is_synced: bool
    temperature: float | None
    survey: SizeCounts | None
    min_side: int | None
    max_crop: float | None
    min_share: float | None
    skip_unsized: bool
    given_buffer: int | None
    max_bytes: int
    drop_last: bool
    merge_leftovers: bool

    @property
    def has_schedule(self) -> bool:
        return self.is_synced or self.temperature is not None

    @property
    def needs_survey(self) -> bool:
        return self.has_schedule or bool(self.min_share)

    @lazy
    def buffer(self) -> int:
        """The default lets every bucket of a typical table fill.

        The late split holds only addresses, which are small, so it gets a much larger buffer.
        """
        if self.given_buffer:
            return self.given_buffer
        given = self.batch_size
        if self.survey:
            sizes = [self.batch_size_of(key) for key in self.surveyed]
        elif callable(given):
            sizes = [given(size) for size in self.table.sizes]
        else:
            sizes = list(given.values()) if isinstance(given, Mapping) else [given]
        usual = max(2000, max(sizes, default=0) * max(64, 2 * len(sizes)))
        return max(usual, 1_000_000) if self.is_global and not self.survey else usual

    @lazy
    def only_bucket(self) -> Bucket | None:
        """The bucket of every sample if sizes make no difference, and None otherwise."""
        sizes = self.table.sizes
        has_filter = self.min_side is not None or self.max_crop is not None
        return None if len(sizes) != 1 or has_filter or self.table.has_frames else sizes[0]

    @lazy
    def is_plain(self) -> bool:
        """Whether buckets differ only in aspect ratio, and `max_crop` filters nothing."""
        table = self.table
        is_flat = bool(table.sizes) and not table.has_frames and len(table.levels) == 1
        return is_flat and self.max_crop in (None, 1) and self.measure.by is None

    def follows_weights(self, context: Context) -> bool:
        """Whether the chain starts with a mix, and the survey has counts for each source."""
        earlier = context.link.earlier
        return bool(self.survey and self.survey.sources and earlier and earlier[0].branches)

    def by_shape(self, group: Hashable, size: Shape | None) -> list[tuple[BucketKey | str, float]]:
        """Returns the keys that such a sample may get before `min_share`, with their probabilities.

        A string in place of a key is the reason for dropping the sample.
        """
        if size is None:
            return [(BucketKey(group, self.only_bucket) if self.only_bucket else "unsized", 1)]
        if self.min_side and min(size.size) < self.min_side:
            return [("min_side", 1)]
        keys: list[tuple[BucketKey | str, float]] = []
        for bucket, chance in self.table.choices(size):
            is_allowed = self.max_crop is None or crop_in(bucket, size) <= self.max_crop
            keys.append((BucketKey(group, bucket) if is_allowed else "max_crop", chance))
        if keys:
            return keys
        if self.table.choices(size._replace(fps=None)):
            return [(f"too short at the frame rate ({self.table.fps:g} fps)", 1)]
        return [("too short", 1)]

    @lazy
    def surveyed(self) -> dict[BucketKey, float]:
        """The number of surveyed samples for each key that passes the filters, in a fixed order."""
        assert self.survey is not None
        counts = self.counts_in(self.survey)
        # If weights change, the survey drew from all sources alike, so here they weigh the same.
        least = (self.min_share or 0) * sum(counts.values())
        kept = sorted((key for key in counts if counts[key] >= least), key=repr)
        if not kept:
            why = "No bucket in the survey passes min_side, max_crop and min_share"
            if self.table.has_frames:
                why += ", or no sample reaches the shortest length"
            raise ArgumentError(why)
        return {key: counts[key] for key in kept}

    def counts_in(self, survey: SizeCounts) -> dict[BucketKey, float]:
        """Returns the expected number of the survey's samples for each key, before `min_share`."""
        counts: dict[BucketKey, float] = defaultdict(float)
        for (group, size), count in survey.counts_for(self.table.has_frames).items():
            for key, chance in self.by_shape(group, size):
                if isinstance(key, BucketKey):
                    counts[key] += count * chance
        return counts

    def batch_size_of(self, key: BucketKey) -> int:
        given = self.batch_size
        if isinstance(given, Mapping):
            name = key.bucket if self.measure.by is None else key.group
            if name not in given:
                raise ArgumentError(
                    f"The dict of batch sizes has no entry for {name!r}. "
                    f"Its keys are {list(given)}."
                )
            return given[name]
        if callable(given):
            return check_int(f"The batch size of {key.bucket}", given(key.bucket))
        return given


def crop_in(bucket: Bucket, size: Shape | None) -> float:
    """Returns the share of its area that a sample of this size loses in the bucket."""
    return 0.0 if size is None or isinstance(bucket, str) else cropped_share(size.size, bucket)
