"""The rules for moving a sample to another bucket: which buckets may lend, and which samples."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.media.crop import enlargement
from pipeline.media.shape import Shape
from pipeline.stages.bucketing.rules import BucketKey, Rules, crop_in

MOVE_CROP = 0.3  # the most that a move may crop, unless the user gives max_crop
# When lanes are ranked, a lower level or a shorter length costs as much as this share of crop.
_STEP_DOWN = 0.15
_SAME_AREA = 1.25  # the areas of buckets at one resolution differ by less than this factor
_NEAREST = 64  # an open-ended table has thousands of lanes, but only the nearest are of use


class Lending:
    """A sample may move within its group, but never to a longer length or a higher level."""

    def __init__(self, rules: Rules, lanes: Sequence[BucketKey]) -> None:
        self._rules, layers = rules, rules.buckets._layers
        levels = reversed(list(enumerate(layers.levels)))
        self._levels = {shape: number for number, level in levels for shape in level.shapes}
        self._max_upscale = math.inf if rules.is_plain else layers.max_upscale
        self._numbers = {lane: number for number, lane in enumerate(lanes)}
        # For each group, the columns: lane number, level, frames, height and width.
        rows = defaultdict(list)
        if rules.buckets._may_be_cropped_to:
            for number, lane in enumerate(lanes):
                rows[lane.group].append((number, *self._row(lane)))
        self._groups = {group: np.array(own, np.int64).T.copy() for group, own in rows.items()}

    def _row(self, lane: BucketKey) -> tuple[int, int, int, int]:
        """Returns the lane's level, frames, height and width."""
        shape = _shape(lane)
        frames = shape[0] if len(shape) == 3 else 1
        return self._levels.get(shape, 0), frames, shape[-2], shape[-1]

    def lenders(self, lane: BucketKey) -> list[int]:
        """Returns the numbers of the lanes that may lend to `lane`, the nearest first."""
        return self._nearest_first(lane, direction=1)

    def hosts(self, lane: BucketKey) -> list[int]:
        """Returns the numbers of the lanes that `lane` may lend to, the nearest first."""
        return self._nearest_first(lane, direction=-1)

    def _nearest_first(self, lane: BucketKey, direction: int) -> list[int]:
        itself = [self._numbers[lane]] if lane in self._numbers else []
        if lane.group not in self._groups:
            return itself
        numbers, levels, frames, heights, widths = self._groups[lane.group]
        level, length, height, width = self._row(lane)
        level_falls, length_falls = direction * (levels - level), direction * (frames - length)
        may_move = (level_falls >= 0) & (length_falls >= 0)
        if not self._rules.buckets.sizes:
            # Under no_upscale, only the images of the largest buckets are larger than their bucket.
            covers = (direction * (heights - height) >= 0) & (direction * (widths - width) >= 0)
            lending_areas = heights * widths if direction > 0 else height * width
            may_move &= covers | (lending_areas * _SAME_AREA >= (heights * widths).max())
        ratios = heights * width / (widths * height)
        crops = 1 - np.where(ratios < 1, ratios, 1 / ratios)
        costs = crops + _STEP_DOWN * (np.sign(level_falls) + np.sign(length_falls))
        order = costs[may_move].argsort(kind="stable")[:_NEAREST]
        nearest: list[int] = numbers[may_move][order].tolist()
        return nearest + [number for number in itself if number not in nearest]

    def fits(self, size: Shape | None, own: BucketKey, other: BucketKey) -> bool:
        """Whether a sample of this size may move from `own` to `other`.

        It must stay within `max_crop`. Without that, it may lose `MOVE_CROP`, or as much as in its
        own bucket. It may be enlarged beyond `max_upscale` only if its own bucket enlarges it that
        much too, and the other bucket is of no higher resolution.
        """
        if size is None:
            return False
        most_crop = self._rules.max_crop
        if most_crop is None:
            most_crop = max(MOVE_CROP, crop_in(own.bucket, size))
        if crop_in(other.bucket, size) > most_crop:
            return False
        source, target = _shape(own), _shape(other)
        if enlargement(size.size, target) <= self._max_upscale:
            return True
        is_no_larger = math.prod(target[-2:]) <= _SAME_AREA * math.prod(source[-2:])
        return is_no_larger and enlargement(size.size, source) > self._max_upscale


def _shape(lane: BucketKey) -> Any:
    """Returns the lane's bucket as `Any`, for callers that know that it is a size."""
    return lane.bucket


def lanes_to_schedule(rules: Rules) -> Mapping[BucketKey, float]:
    """Returns the number of surveyed samples in each lane, after merging the tiny ones.

    If a lane has less than one batch in the whole dataset, its samples arrive again, pass after
    pass, faster than its batches can take them. They are trained on more often in another lane.
    """
    survey, counts = rules.survey, rules.surveyed
    if not (survey and survey._is_whole and survey._can_crop and rules.is_plain):
        return counts
    large = [lane for lane in counts if counts[lane] >= rules.batch_size_of(lane)]
    large = large or [max(counts, key=counts.__getitem__)]
    sizes_in = defaultdict(list)
    for group, size in survey._counts:
        sizes_in[rules.by_shape(group, size)[0][0]].append(size)
    lending, merged = Lending(rules, large), dict.fromkeys(counts, 0.0)
    for lane, count in counts.items():
        host = lane if lane in large else large[lending.hosts(lane)[0]]
        all_fit = all(lending.fits(size, lane, host) for size in sizes_in[lane])
        merged[host if all_fit else lane] += count
    return {lane: count for lane, count in merged.items() if count}
