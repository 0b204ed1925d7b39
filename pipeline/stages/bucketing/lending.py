"""Which other buckets a sample may move to, when one of them cannot fill its batch."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from pipeline.media.crop import enlargement
from pipeline.media.shape import Shape
from pipeline.stages.bucketing.rules import BucketKey, Rules, crop_in
from pipeline.stages.bucketing.tables.table import Bucket

_MOVE_CROP = 0.3  # the most that a move may crop, unless the user gives max_crop
# When buckets are ranked, a lower level or a shorter length costs as much as this share of crop.
_STEP_DOWN = 0.15
_SAME_AREA = 1.25  # the areas of buckets at one resolution differ by less than this factor
_NEAREST = 64  # an open-ended table has thousands of buckets, but only the nearest are of use


class Lending:
    """A sample may move within its group, but never to a longer length or a higher level."""

    def __init__(self, rules: Rules, keys: Sequence[BucketKey]) -> None:
        self._max_crop = rules.max_crop
        self._max_upscale = math.inf if rules.is_plain else rules.table.max_upscale
        self._is_open_ended = not rules.table.sizes
        self._numbers = {key: number for number, key in enumerate(keys)}
        self._levels: dict[Bucket, int] = {}
        for number, level in enumerate(rules.table.levels):
            for bucket in level.buckets:
                self._levels.setdefault(bucket, number)
        # For each group, the columns: the key's number, level, frames, height and width.
        rows = defaultdict(list)
        if rules.table.allows_moves:
            for number, key in enumerate(keys):
                rows[key.group].append((number, *self._row(key.bucket)))
        self._groups = {group: np.array(own, np.int64).T.copy() for group, own in rows.items()}

    def _row(self, bucket: Bucket) -> tuple[int, int, int, int]:
        """Returns the bucket's level, frames, height and width."""
        frames = bucket[0] if len(bucket) == 3 else 1
        return self._levels.get(bucket, 0), frames, bucket[-2], bucket[-1]

    def lenders(self, key: BucketKey) -> list[int]:
        """Returns the numbers of the keys that may lend to `key`, the nearest first."""
        return self._nearest_first(key, direction=1)

    def hosts(self, key: BucketKey) -> list[int]:
        """Returns the numbers of the keys that `key` may lend to, the nearest first."""
        return self._nearest_first(key, direction=-1)

    def _nearest_first(self, key: BucketKey, direction: int) -> list[int]:
        itself = [self._numbers[key]] if key in self._numbers else []
        if key.group not in self._groups:
            return itself
        numbers, levels, frames, heights, widths = self._groups[key.group]
        level, length, height, width = self._row(key.bucket)
        level_falls = direction * (levels - level)
        length_falls = direction * (frames - length)
        may_move = (level_falls >= 0) & (length_falls >= 0)
        if self._is_open_ended:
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

        It must stay within `max_crop`. Without that, it may lose `_MOVE_CROP`, or as much as in its
        own bucket. It may be enlarged beyond `max_upscale` only if its own bucket enlarges it that
        much too, and the other bucket is of no higher resolution.
        """
        if size is None:
            return False
        most_crop = self._max_crop
        if most_crop is None:
            most_crop = max(_MOVE_CROP, crop_in(own.bucket, size))
        if crop_in(other.bucket, size) > most_crop:
            return False
        if enlargement(size.size, other.bucket) <= self._max_upscale:
            return True
        if math.prod(other.bucket[-2:]) > _SAME_AREA * math.prod(own.bucket[-2:]):
            return False
        return enlargement(size.size, own.bucket) > self._max_upscale
