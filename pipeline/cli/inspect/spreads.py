"""The distributions of sizes and lengths, as percentiles and histograms."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.media.shape import Shape

_POINTS = {"min": 0, "p5": 5, "median": 50, "p95": 95, "max": 100}
_SIDES = (0, 256, 512, 768, 1024, 1536, 2048)
_FRAMES = (1, 17, 33, 65, 129, 257, 513)


def sizes_in(sizes: Counter[Shape]) -> dict[str, Any] | None:
    if not sizes:
        return None
    heights, widths = np.array([shape.size for shape in sizes.elements()]).T
    return {
        **_percentiles(height=heights, width=widths, ratio=heights / widths),
        "shorter_side_from": _histogram(np.minimum(heights, widths), _SIDES),
    }


def lengths_in(sizes: Counter[Shape]) -> dict[str, Any] | None:
    clips = [size for size in sizes.elements() if size.is_clip]
    if not clips:
        return None
    frames = [clip.frames for clip in clips]
    fps = [clip.fps for clip in clips if clip.fps]
    seconds = [clip.frames / clip.fps for clip in clips if clip.fps]
    return {
        "clips": len(clips),
        **_percentiles(frames=frames, fps=fps, seconds=seconds),
        "frames_from": _histogram(frames, _FRAMES),
    }


def _percentiles(**columns: Any) -> dict[str, dict[str, float]]:
    return {
        name: {point: round(float(np.percentile(values, at)), 2) for point, at in _POINTS.items()}
        for name, values in columns.items()
        if len(values)
    }


def _histogram(values: Any, starts: Sequence[int]) -> dict[str, int]:
    counts = np.bincount(np.searchsorted(starts, values, "right") - 1, minlength=len(starts))
    return dict(zip(map(str, starts), counts.tolist(), strict=True))
