"""Which lane a sample belongs in, and how large that lane's batches are."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.core.arguments import check_int
from pipeline.core.errors import ArgumentError
from pipeline.core.sample import Size
from pipeline.core.threads import lazy
from pipeline.formats.crop import cropped_share
from pipeline.stages.bucketing.buckets import Bucket, Buckets
from pipeline.stages.bucketing.measure import Measure
from pipeline.stages.bucketing.survey import Survey

BatchSize = int | Mapping[Any, int] | Callable[[Any], int]


class Lane(NamedTuple):
    """Samples that may share a batch."""

    group: Hashable
    bucket: Bucket


@dataclass(frozen=True)
class Rules:
    buckets: Buckets
    measure: Measure
    batch_size: BatchSize
    min_side: int | None
    max_crop: float | None
    min_share: float | None
    survey: Survey | None
    skip_unsized: bool

    @lazy
    def only_bucket(self) -> Size | None:
        """Where every sample goes, if its size makes no difference."""
        sizes = self.buckets.sizes
        return sizes[0] if len(sizes) == 1 and self.min_side is self.max_crop is None else None

    def lane_of(self, group: Hashable, size: Size | None) -> Lane | str:
        """The lane, or the name of the filter that refuses such a sample."""
        lane = self._by_shape(group, size)
        if self.min_share and isinstance(lane, Lane) and lane not in self.surveyed:
            return "min_share"
        return lane

    def _by_shape(self, group: Hashable, size: Size | None) -> Lane | str:
        if size is None:
            return "unsized" if self.only_bucket is None else Lane(group, self.only_bucket)
        if self.min_side and min(size) < self.min_side:
            return "min_side"
        bucket = self.buckets.nearest(height=size[0], width=size[1])
        if self.max_crop is not None and crop_in(bucket, size) > self.max_crop:
            return "max_crop"
        return Lane(group, bucket)

    @lazy
    def surveyed(self) -> dict[Lane, int]:
        """The samples that the survey found for each eligible lane, in a fixed order."""
        assert self.survey is not None
        counts: Counter[Lane] = Counter()
        for (group, size), count in self.survey._counts.items():
            if isinstance(lane := self._by_shape(group, size), Lane):
                counts[lane] += count
        least = (self.min_share or 0) * counts.total()
        kept = sorted((lane for lane in counts if counts[lane] >= least), key=repr)
        if not kept:
            raise ArgumentError("No bucket in the survey passes min_side, max_crop and min_share")
        return {lane: counts[lane] for lane in kept}

    def batch_size_of(self, lane: Lane) -> int:
        given = self.batch_size
        if isinstance(given, Mapping):
            key = lane.bucket if self.measure.by is None else lane.group
            if key not in given:
                raise ArgumentError(f"The batch size has no entry for {key!r}, only {list(given)}")
            return given[key]
        return (
            check_int(f"The batch size of {lane.bucket}", given(lane.bucket))
            if callable(given)
            else given
        )


def crop_in(bucket: Bucket, size: Size | None) -> float:
    return 0.0 if size is None or isinstance(bucket, str) else cropped_share(size, bucket)
