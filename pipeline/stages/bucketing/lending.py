"""Which buckets lend, and which of their samples, when the scheduled one is short."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.core.sample import Size
from pipeline.formats.crop import cropped_share, enlargement
from pipeline.formats.sizes import flat
from pipeline.formats.video.clip import Clip
from pipeline.stages.bucketing.rules import Lane, Rules, crop_in

# Going down a level or a length counts as much as cropping this share of the area.
_STEP_DOWN = 0.15
_SAME_AREA = 1.25  # the sizes of one resolution differ in area by less than this


class Lending:
    """A sample may go to a bucket of its group that is no longer, and of no higher level."""

    def __init__(self, rules: Rules, lanes: Sequence[Lane]) -> None:
        self._rules, self._lanes, layers = rules, lanes, rules.buckets._layers
        levels = reversed(list(enumerate(layers.levels)))
        self._levels = {shape: number for number, level in levels for shape in level.shapes}
        self._max_upscale = layers.max_upscale

    def lenders(self, lane: Lane) -> list[int]:
        """The numbers of the lanes that may lend to it, the nearest first."""
        return self._nearest_first(lane, [self._steps_down(other, lane) for other in self._lanes])

    def hosts(self, lane: Lane) -> list[int]:
        """Likewise, of those that it may lend to."""
        return self._nearest_first(lane, [self._steps_down(lane, other) for other in self._lanes])

    def _nearest_first(self, lane: Lane, steps: Sequence[int | None]) -> list[int]:
        costs = {
            at: crop_in(lane.bucket, _shape(other)) + _STEP_DOWN * down if other != lane else 0
            for at, (other, down) in enumerate(zip(self._lanes, steps, strict=True))
            if down is not None
        }
        return sorted(costs, key=costs.__getitem__)

    def _steps_down(self, own: Lane, other: Lane) -> int | None:
        """One for a lower level, and one for a shorter length. None if no sample may move so."""
        if own == other:
            return 0
        if own.group != other.group or not self._rules.buckets._may_be_cropped_to:
            return None
        source, target = _shape(own), _shape(other)
        falls = [self._levels.get(source, 0) - self._levels.get(target, 0)]
        falls += [source[0] - target[0]] * (len(source) == 3)
        return None if min(falls) < 0 else sum(map(bool, falls))

    def fits(self, size: Size | Clip | None, own: Lane, other: Lane) -> bool:
        """Whether a picture stays within `max_crop` there, and is not newly enlarged."""
        if size is None or not self._rules.is_within_max_crop(other.bucket, size):
            return False
        source, target = _shape(own), _shape(other)
        if enlargement(flat(size), target) <= self._max_upscale:
            return True
        is_no_larger = math.prod(target[-2:]) <= _SAME_AREA * math.prod(source[-2:])
        return is_no_larger and enlargement(flat(size), source) > self._max_upscale


def _shape(lane: Lane) -> Any:
    """Its bucket, where that is known to be a size."""
    return lane.bucket


def fair_parts(shares: Sequence[float]) -> list[float]:
    """Each bucket's part of the buffer. A queue wanders with the root of its rate."""
    roots = [math.sqrt(share) for share in shares]
    total = math.fsum(roots)
    return [root / total for root in roots]


def surpluses(held: Sequence[int], parts: Sequence[float]) -> list[int]:
    """What each bucket holds over its fair part.

    Those lend first. Borrowing from plain neighbours would make them short in turn, and the error
    would spread through the table.
    """
    total = sum(held)
    return [count - int(part * total) for count, part in zip(held, parts, strict=True)]


def without_tiny(counts: Mapping[Size, float], needed: Mapping[Size, int]) -> dict[Size, float]:
    """Buckets that the whole dataset cannot fill once, merged into the nearest that it can.

    Their samples could not leave as fast as they come round, and would be seen too seldom.
    """
    kept = [bucket for bucket in counts if counts[bucket] >= needed[bucket]]
    merged = dict.fromkeys(kept or [max(counts, key=counts.__getitem__)], 0.0)
    for bucket, count in counts.items():
        merged[min(merged, key=lambda other: (other != bucket, cropped_share(other, bucket)))] += (
            count
        )
    return merged
