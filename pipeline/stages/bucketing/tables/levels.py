"""Adds resolution levels and clip lengths to bucket tables."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from pipeline.base.arguments import check_int, number
from pipeline.base.errors import ArgumentError
from pipeline.base.sample import Size
from pipeline.media.crop import enlargement
from pipeline.media.shape import Shape

BucketShape = tuple[int, ...]  # (height, width) or (frames, height, width)


class TableLevel(NamedTuple):
    """One resolution of a table."""

    pick: Callable[[int, int], Any]  # maps an image's height and width to its bucket's size
    sizes: Sequence[Size]
    lengths: tuple[int, ...]  # in increasing order, and empty if the buckets have no frames
    keep: float  # the probability that a sample stays here instead of moving down a level
    identity: str

    @property
    def shapes(self) -> list[BucketShape]:
        with_frames = [(frames, *size) for frames in self.lengths for size in self.sizes]
        return [*(with_frames or self.sizes)]

    def shape_for(self, frames: int, size: Size) -> BucketShape | None:
        """Returns the bucket at this level, or None if the clip is too short for every length."""
        picked: Size = self.pick(*size)
        if not self.lengths:
            return picked
        at = bisect_right(self.lengths, frames)
        return (self.lengths[at - 1], *picked) if at else None


@dataclass(frozen=True)
class Layers:
    levels: Sequence[TableLevel]  # the smallest first
    fps: float | None = None
    max_upscale: float = 1.0

    @staticmethod
    def stacked(tables: Sequence["Layers"], keep: Any, max_upscale: float) -> "Layers":
        """Combines tables that have one level each."""
        if len({(table.has_frames, table.fps) for table in tables}) > 1:
            raise ArgumentError("Either no level may have frames, or all must, at the same fps")
        levels = [
            table.levels[0]._replace(keep=chance)
            for table, chance in zip(tables, _chances(keep, len(tables)), strict=True)
        ]
        areas = [round(fmean(map(math.prod, level.sizes))) for level in levels]
        if any(smaller >= larger for smaller, larger in pairwise(areas)):
            raise ArgumentError(
                f"The smallest level comes first, but the levels have mean areas of {areas} pixels"
            )
        return Layers(levels, tables[0].fps, number("max_upscale", max_upscale, 1, math.inf))

    def with_frames(self, lengths: Iterable[int], fps: float | None) -> "Layers":
        is_list = isinstance(lengths, Iterable)
        if not (is_list and (rising := sorted({check_int("A length", n) for n in lengths}))):
            raise ArgumentError(f"lengths must list one or more numbers of frames, not {lengths!r}")
        levels = [level._replace(lengths=tuple(rising)) for level in self.levels]
        return replace(self, levels=levels, fps=None if fps is None else number("fps", fps, 1e-3))

    @property
    def has_frames(self) -> bool:
        return bool(self.levels[0].lengths)

    def choices(self, clip: Shape) -> list[tuple[BucketShape, float]]:
        """Returns the buckets that the clip may get, largest first, each with its probability."""
        frames, size = clip.frames_at(self.fps), clip.size
        fitting = [
            (shape, level.keep)
            for level in reversed(self.levels)
            if (shape := level.shape_for(frames, size))
            and (level is self.levels[0] or enlargement(size, shape) <= self.max_upscale)
        ]
        choices, left = [], 1.0
        for at, (shape, keep) in enumerate(fitting, 1):
            if chance := left * (1.0 if at == len(fitting) else keep):
                choices.append((shape, chance))
            left -= chance
        return choices

    def __repr__(self) -> str:
        levels = [(level.identity, level.lengths, level.keep) for level in self.levels]
        return f"{levels}, fps={self.fps}, max_upscale={self.max_upscale}"


def _chances(keep: Any, levels: int) -> list[float]:
    if keep is None:
        return [1.0] * levels
    if not isinstance(keep, Sequence) or len(keep) != levels:
        raise ArgumentError(f"keep needs a probability for each of {levels} tables, not {keep!r}")
    chances = [number("A probability in keep", chance, 0, 1) for chance in keep]
    if chances[0] != 1:
        raise ArgumentError("keep must start with 1, because the smallest level has none below it")
    return chances
