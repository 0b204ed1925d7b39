"""What is behind a `Buckets`: its levels, and how each of them picks an image's bucket."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from pipeline.base.sample import Size
from pipeline.base.seeds import digest
from pipeline.media.crop import enlargement
from pipeline.media.shape import Shape

Bucket = Any  # (height, width), (frames, height, width), or the name of an orientation

# Each rule maps a size to a number. An image is assigned the bucket whose number is nearest.
_SCALES: dict[str, Callable[[int, int], float]] = {
    "crop": lambda height, width: math.log(height / width),
    "height/width": lambda height, width: height / width,
    "width/height": lambda height, width: width / height,
}


class TableLevel(NamedTuple):
    """One resolution of a table."""

    identity: str  # saved states hold this text, so it must not change
    pick: Callable[[int, int], Bucket]  # from an image's height and width
    sizes: Sequence[Size] = ()  # empty if `pick` computes each bucket from the image's size
    lengths: tuple[int, ...] = ()  # in increasing order, and empty if the buckets have no frames
    keep: float = 1.0  # the probability that a sample stays here instead of moving down a level

    @property
    def buckets(self) -> Sequence[Bucket]:
        if not self.lengths:
            return self.sizes
        return [(frames, *size) for frames in self.lengths for size in self.sizes]

    def bucket_for(self, frames: int, size: Size) -> Bucket | None:
        """Returns the bucket at this level, or None if the clip is too short for every length."""
        picked = self.pick(*size)
        if not self.lengths:
            return picked
        at = bisect_right(self.lengths, frames)
        return (self.lengths[at - 1], *picked) if at else None


@dataclass(frozen=True)
class BucketTable:
    levels: Sequence[TableLevel]  # the smallest first
    is_combined: bool = False  # whether it is the result of `levels` or `with_frames`
    fps: float | None = None
    max_upscale: float = 1.0

    @property
    def sizes(self) -> list[Bucket]:
        return list(dict.fromkeys(bucket for level in self.levels for bucket in level.buckets))

    @property
    def has_frames(self) -> bool:
        return bool(self.levels[0].lengths)

    @property
    def is_random(self) -> bool:
        """Whether `keep` may send a sample to a smaller level."""
        return any(level.keep < 1 for level in self.levels)

    @property
    def is_orientation(self) -> bool:
        return self.levels[0].pick is _orientation

    @property
    def allows_moves(self) -> bool:
        """False if a bucket is only a name, or is the exact size of its samples."""
        return self.levels[0].pick not in (_orientation, _exact)

    def choices(self, shape: Shape) -> list[tuple[Bucket, float]]:
        """Returns the buckets that a sample may get, largest first, each with its probability."""
        frames = shape.frames_at(self.fps)
        fitting = []
        for level in reversed(self.levels):
            bucket = level.bucket_for(frames, shape.size)
            if bucket is None:
                continue
            if level is self.levels[0] or enlargement(shape.size, bucket) <= self.max_upscale:
                fitting.append((bucket, level.keep))
        choices = []
        left = 1.0
        for number, (bucket, keep) in enumerate(fitting, 1):
            chance = left if number == len(fitting) else left * keep
            if chance:
                choices.append((bucket, chance))
            left -= chance
        return choices

    def __repr__(self) -> str:
        """Saved states hold this text, so it must not change."""
        if not self.is_combined:
            return self.levels[0].identity
        levels = [(level.identity, level.lengths, level.keep) for level in self.levels]
        identity = digest(f"{levels}, fps={self.fps}, max_upscale={self.max_upscale}")[:8]
        with_frames = " with frames" if self.has_frames else ""
        return f"Buckets({len(levels)} level(s){with_frames}, {identity})"


def listed_level(sizes: list[Size], rule: str, keys: list[float] | None = None) -> TableLevel:
    """`keys` has each size's number under the rule, if the table states them."""
    by_key = defaultdict(list)
    for key, size in zip(keys or [_SCALES[rule](*size) for size in sizes], sizes, strict=True):
        by_key[key].append(size)
    keys = sorted(by_key)
    candidates = [by_key[key] for key in keys]
    distinct = list(dict.fromkeys(sizes))
    identity = f"Buckets({len(distinct)} sizes by {rule}, {digest(keys, candidates)[:8]})"
    return TableLevel(identity, partial(_nearest, rule, keys, candidates), distinct)


def _nearest(
    rule: str, keys: list[float], candidates: list[list[Size]], height: int, width: int
) -> Size:
    value = _SCALES[rule](height, width)
    at = min(bisect_left(keys, value), len(keys) - 1)
    # The original trainers settle an exact tie by rounding error, so only ties may differ here.
    if at and value - keys[at - 1] <= keys[at] - value:
        at -= 1
    sizes = candidates[at]
    if len(sizes) == 1 or rule != "crop":
        return (height, width) if (height, width) in sizes else sizes[0]
    # Sizes with the same aspect ratio crop equally, so take the one that scales least.
    return min(sizes, key=lambda size: abs(math.log(size[0] / height)))


def no_upscale_level(budget: int, step: int) -> TableLevel:
    identity = f"Buckets.no_upscale({budget} pixels, step={step})"
    return TableLevel(identity, partial(_within_budget, budget, step))


def _within_budget(budget: int, step: int, height: int, width: int) -> Size:
    def snap(side: float) -> int:
        # A side shorter than one step is enlarged, because rounding down would make it 0.
        return max(step, int(side + 0.5) // step * step)

    if height * width > budget:
        # Round the ideal width or height to `step`, whichever better keeps the aspect ratio.
        ratio = width / height
        ideal_width = math.sqrt(budget * ratio)
        width = snap(ideal_width)
        height = snap(budget / ideal_width)
        if abs(width / snap(width / ratio) - ratio) < abs(snap(height * ratio) / height - ratio):
            height = int(width / ratio + 0.5)
        else:
            width = int(height * ratio + 0.5)
    height, width = snap(height), snap(width)
    # Rounding may have enlarged the short side. The long side then gives way, and is cropped.
    short = min(height, width, math.isqrt(budget) // step * step)
    long = min(max(height, width), budget // short // step * step)
    return (short, long) if height < width else (long, short)


def _exact(height: int, width: int) -> Size:
    return height, width


def _orientation(height: int, width: int) -> str:
    return "portrait" if width < height else "landscape"


EXACT = TableLevel("Buckets.exact()", _exact)
ORIENTATION = TableLevel("Buckets.orientation()", _orientation)
