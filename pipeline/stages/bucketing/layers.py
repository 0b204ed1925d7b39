"""Several resolutions and several lengths, laid over tables of shapes."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.core.sample import Size
from pipeline.formats.crop import enlargement
from pipeline.formats.video.clip import Clip

Shape = tuple[int, ...]  # (height, width) or (frames, height, width)


class Level(NamedTuple):
    pick: Callable[[int, int], Any]  # the size for an image of that height and width
    sizes: Sequence[Size]
    lengths: tuple[int, ...]  # rising, and empty if its buckets have no frames
    keep: float
    identity: str

    @property
    def shapes(self) -> list[Shape]:
        with_frames = [(frames, *size) for frames in self.lengths for size in self.sizes]
        return [*(with_frames or self.sizes)]

    def shape_for(self, frames: int, size: Size) -> Shape | None:
        """None if it is too short for every length."""
        picked: Size = self.pick(*size)
        if not self.lengths:
            return picked
        at = bisect_right(self.lengths, frames)
        return (self.lengths[at - 1], *picked) if at else None


@dataclass(frozen=True)
class Layers:
    levels: Sequence[Level]  # the smallest first
    fps: float | None = None
    max_upscale: float = 1.0

    def choices(self, clip: Clip) -> list[tuple[Shape, float]]:
        """The buckets that it may be given, the largest first, each with its chance."""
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
