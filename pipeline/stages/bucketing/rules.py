"""Which lane a sample belongs in, and how large that lane's batches are."""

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
from pipeline.stages.bucketing.survey.result import Survey
from pipeline.stages.bucketing.tables.buckets import Bucket, Buckets

BatchSize = int | Mapping[Any, int] | Callable[[Any], int]


class BucketKey(NamedTuple):
    """A `by=` group and a bucket. Only samples of the same lane belong in one batch."""

    group: Hashable
    bucket: Bucket

    def __str__(self) -> str:
        where = "" if self.group is None else f" in the group {self.group!r}"
        return f"the bucket {self.bucket!r}{where}"


@dataclass(frozen=True)
class Rules:
    """The arguments of `bucket` that decide a sample's lane and that lane's batch size."""

    buckets: Buckets
    measure: Measure
    batch_size: BatchSize
    min_side: int | None
    max_crop: float | None
    min_share: float | None
    survey: Survey | None
    skip_unsized: bool

    @lazy
    def only_bucket(self) -> Bucket | None:
        """The bucket of every sample if sizes make no difference, and None otherwise."""
        sizes = self.buckets.sizes
        has_filter = self.min_side is not None or self.max_crop is not None
        return None if len(sizes) != 1 or has_filter or self.buckets._has_frames else sizes[0]

    @lazy
    def is_random(self) -> bool:
        """Whether `keep` may send a sample to a smaller level."""
        return any(level.keep < 1 for level in self.buckets._layers.levels)

    @lazy
    def is_plain(self) -> bool:
        """Whether buckets differ only in aspect ratio, and `max_crop` filters nothing."""
        table = self.buckets
        is_flat = bool(table.sizes) and not table._has_frames and len(table._layers.levels) == 1
        return is_flat and self.max_crop in (None, 1) and self.measure.by is None

    def follows_weights(self, context: Context) -> bool:
        """Whether the chain starts with a mix, and the survey has counts for each source."""
        earlier = context.link.earlier
        return bool(self.survey and self.survey._sources and earlier and earlier[0].branches)

    def lanes_of(self, group: Hashable, size: Shape | None) -> list[tuple[BucketKey | str, float]]:
        """Returns the lanes that such a sample may be assigned, each with its probability.

        A string in place of a lane is the reason for dropping the sample.
        """
        return [
            ("min_share" if self._is_too_rare(lane) else lane, chance)
            for lane, chance in self.by_shape(group, size)
        ]

    def _is_too_rare(self, lane: BucketKey | str) -> bool:
        return bool(self.min_share) and isinstance(lane, BucketKey) and lane not in self.surveyed

    def by_shape(self, group: Hashable, size: Shape | None) -> list[tuple[BucketKey | str, float]]:
        """Like `lanes_of`, but before `min_share`."""
        if size is None:
            return [
                ("unsized" if self.only_bucket is None else BucketKey(group, self.only_bucket), 1)
            ]
        if self.min_side and min(size.size) < self.min_side:
            return [("min_side", 1)]
        return [
            (
                BucketKey(group, bucket) if self.is_within_max_crop(bucket, size) else "max_crop",
                chance,
            )
            for bucket, chance in self.buckets._choices(size)
        ] or [(self._why_too_short(size), 1)]

    def _why_too_short(self, clip: Shape) -> str:
        if self.buckets._choices(clip._replace(fps=None)):
            return f"too short at the frame rate ({self.buckets._layers.fps:g} fps)"
        return "too short"

    def is_within_max_crop(self, bucket: Bucket, size: Shape | None) -> bool:
        return self.max_crop is None or crop_in(bucket, size) <= self.max_crop

    @lazy
    def surveyed(self) -> dict[BucketKey, float]:
        """The number of surveyed samples in each lane that passes the filters, in a fixed order."""
        assert self.survey is not None
        counts = self.counts_in(self.survey)
        least = (self.min_share or 0) * sum(counts.values())
        kept = sorted((lane for lane in counts if counts[lane] >= least), key=repr)
        if not kept:
            raise ArgumentError(
                "No bucket in the survey passes min_side, max_crop and min_share"
                + ", or no sample reaches the shortest length" * self.buckets._has_frames
            )
        return {lane: counts[lane] for lane in kept}

    def counts_in(self, survey: Survey) -> dict[BucketKey, float]:
        """Returns the expected number of the survey's samples in each lane, before `min_share`."""
        counts: dict[BucketKey, float] = defaultdict(float)
        for (group, size), count in survey._counts_for(self.buckets._has_frames).items():
            for lane, chance in self.by_shape(group, size):
                if isinstance(lane, BucketKey):
                    counts[lane] += count * chance
        return counts

    def batch_size_of(self, lane: BucketKey) -> int:
        given = self.batch_size
        if isinstance(given, Mapping):
            key = lane.bucket if self.measure.by is None else lane.group
            if key not in given:
                raise ArgumentError(
                    f"The dict of batch sizes has no entry for {key!r}. Its keys are {list(given)}."
                )
            return given[key]
        return (
            check_int(f"The batch size of {lane.bucket}", given(lane.bucket))
            if callable(given)
            else given
        )


def crop_in(bucket: Bucket, size: Shape | None) -> float:
    """Returns the share of its area that a sample of this size loses in the bucket."""
    return 0.0 if size is None or isinstance(bucket, str) else cropped_share(size.size, bucket)
