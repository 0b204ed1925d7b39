"""The rules for borrowing under `sync=`: which buckets may lend, and which of their samples."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.core.sample import Size
from pipeline.formats.crop import cropped_share, enlargement
from pipeline.formats.sizes import flat
from pipeline.formats.video.clip import Clip
from pipeline.stages.bucketing.rules import Lane, Rules, crop_in

# When lanes are ranked, a lower level or a shorter length costs as much as this share of crop.
_STEP_DOWN = 0.15
_SAME_AREA = 1.25  # the areas of buckets at one resolution differ by less than this factor


class Lending:
    """A sample may move within its group, but never to a longer length or a higher level."""

    def __init__(self, rules: Rules, lanes: Sequence[Lane]) -> None:
        self._rules, self._lanes, layers = rules, lanes, rules.buckets._layers
        levels = reversed(list(enumerate(layers.levels)))
        self._levels = {shape: number for number, level in levels for shape in level.shapes}
        self._max_upscale = layers.max_upscale

    def lenders(self, lane: Lane) -> list[int]:
        """Returns the numbers of the lanes that may lend to `lane`, the nearest first."""
        return self._nearest_first(lane, [self._steps_down(other, lane) for other in self._lanes])

    def hosts(self, lane: Lane) -> list[int]:
        """Returns the numbers of the lanes that `lane` may lend to, the nearest first."""
        return self._nearest_first(lane, [self._steps_down(lane, other) for other in self._lanes])

    def _nearest_first(self, lane: Lane, steps: Sequence[int | None]) -> list[int]:
        costs = {
            at: crop_in(lane.bucket, _shape(other)) + _STEP_DOWN * down if other != lane else 0
            for at, (other, down) in enumerate(zip(self._lanes, steps, strict=True))
            if down is not None
        }
        return sorted(costs, key=costs.__getitem__)

    def _steps_down(self, own: Lane, other: Lane) -> int | None:
        """Counts the steps from `own` to `other`: one if the level drops, one if the length does.

        Returns None if samples may not move from `own` to `other`.
        """
        if own == other:
            return 0
        if own.group != other.group or not self._rules.buckets._may_be_cropped_to:
            return None
        source, target = _shape(own), _shape(other)
        falls = [self._levels.get(source, 0) - self._levels.get(target, 0)]
        falls += [source[0] - target[0]] * (len(source) == 3)
        return None if min(falls) < 0 else sum(map(bool, falls))

    def fits(self, size: Size | Clip | None, own: Lane, other: Lane) -> bool:
        """Whether a sample of this size may move from `own` to `other`.

        It must stay within `max_crop`. It may be enlarged beyond `max_upscale` only if its own
        bucket enlarges it that much too, and the other bucket is of no higher resolution.
        """
        if size is None or not self._rules.is_within_max_crop(other.bucket, size):
            return False
        source, target = _shape(own), _shape(other)
        if enlargement(flat(size), target) <= self._max_upscale:
            return True
        is_no_larger = math.prod(target[-2:]) <= _SAME_AREA * math.prod(source[-2:])
        return is_no_larger and enlargement(flat(size), source) > self._max_upscale


def _shape(lane: Lane) -> Any:
    """Returns the lane's bucket as `Any`, for callers that know that it is a size."""
    return lane.bucket


def fair_parts(shares: Sequence[float]) -> list[float]:
    """Returns each bucket's fair part of the buffer, given its share of the samples.

    The parts follow the square roots of the shares, as the fluctuations of queue lengths do.
    """
    roots = [math.sqrt(share) for share in shares]
    total = math.fsum(roots)
    return [root / total for root in roots]


def surpluses(held: Sequence[int], parts: Sequence[float]) -> list[int]:
    """Returns how many samples each bucket holds beyond its fair part.

    Buckets with a surplus lend first. Borrowing from any neighbour would leave that neighbour short
    in turn, and the error would spread through the table.
    """
    total = sum(held)
    return [count - int(part * total) for count, part in zip(held, parts, strict=True)]


def without_tiny(counts: Mapping[Size, float], needed: Mapping[Size, int]) -> dict[Size, float]:
    """Merges each bucket that has less than one batch in the whole dataset into the nearest other.

    Otherwise its samples would arrive again, pass after pass, faster than its batches could take
    them, and they would be trained on too seldom.
    """
    kept = [bucket for bucket in counts if counts[bucket] >= needed[bucket]]
    merged = dict.fromkeys(kept or [max(counts, key=counts.__getitem__)], 0.0)
    for bucket, count in counts.items():
        nearest = min(merged, key=lambda other: (other != bucket, cropped_share(other, bucket)))
        merged[nearest] += count
    return merged
