"""`Buckets`, with which a user builds a bucket table or picks a published one."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import Any

from pipeline.base.arguments import check_int, number, one_of
from pipeline.base.errors import ArgumentError
from pipeline.base.sample import Size
from pipeline.media.description import ClipSize
from pipeline.media.shape import Shape
from pipeline.stages.bucketing.tables.table import (
    EXACT,
    ORIENTATION,
    BucketTable,
    listed_level,
    no_upscale_level,
)

# The published tables. Every size is (height, width), and keys are height / width. Their sources:
# - SDXL: Podell et al. 2023, Appendix I. It equals PixArt's table for 1024.
# - PixArt: diffusion/data/datasets/utils.py in PixArt-alpha (cac2fd3) and PixArt-sigma (1ce521a).
# - LongCat: longcat_image/dataset/data_utils.py in meituan-longcat/LongCat-Image (af39f67).
# - NovelAI: bucketmanager.py in NovelAI/novelai-aspect-ratio-bucketing (6e977c5), by default.
# fmt: off
_SDXL = {
    0.25: (512, 2048), 0.26: (512, 1984), 0.27: (512, 1920), 0.28: (512, 1856),
    0.32: (576, 1792), 0.33: (576, 1728), 0.35: (576, 1664), 0.4: (640, 1600),
    0.42: (640, 1536), 0.48: (704, 1472), 0.5: (704, 1408), 0.52: (704, 1344),
    0.57: (768, 1344), 0.6: (768, 1280), 0.68: (832, 1216), 0.72: (832, 1152),
    0.78: (896, 1152), 0.82: (896, 1088), 0.88: (960, 1088), 0.94: (960, 1024),
    1.0: (1024, 1024), 1.07: (1024, 960), 1.13: (1088, 960), 1.21: (1088, 896),
    1.29: (1152, 896), 1.38: (1152, 832), 1.46: (1216, 832), 1.67: (1280, 768),
    1.75: (1344, 768), 2.0: (1408, 704), 2.09: (1472, 704), 2.4: (1536, 640),
    2.5: (1600, 640), 2.89: (1664, 576), 3.0: (1728, 576), 3.11: (1792, 576),
    3.62: (1856, 512), 3.75: (1920, 512), 3.88: (1984, 512), 4.0: (2048, 512),
}
_PIXART_2880 = {
    0.25: (1408, 5760), 0.26: (1408, 5568), 0.27: (1408, 5376), 0.28: (1408, 5184),
    0.32: (1600, 4992), 0.33: (1600, 4800), 0.34: (1600, 4672), 0.4: (1792, 4480),
    0.42: (1792, 4288), 0.47: (1920, 4096), 0.49: (1920, 3904), 0.51: (1920, 3776),
    0.55: (2112, 3840), 0.59: (2112, 3584), 0.68: (2304, 3392), 0.72: (2304, 3200),
    0.78: (2496, 3200), 0.83: (2496, 3008), 0.89: (2688, 3008), 0.93: (2688, 2880),
    1.0: (2880, 2880), 1.07: (2880, 2688), 1.12: (3008, 2688), 1.21: (3008, 2496),
    1.28: (3200, 2496), 1.39: (3200, 2304), 1.47: (3392, 2304), 1.7: (3584, 2112),
    1.82: (3840, 2112), 2.03: (3904, 1920), 2.13: (4096, 1920), 2.39: (4288, 1792),
    2.5: (4480, 1792), 2.92: (4672, 1600), 3.0: (4800, 1600), 3.12: (4992, 1600),
    3.68: (5184, 1408), 3.82: (5376, 1408), 3.95: (5568, 1408), 4.0: (5760, 1408),
}
_NOVELAI = [
    (1024, 256), (1024, 320), (1024, 384), (960, 384), (896, 384), (832, 448), (768, 512),
    (704, 512), (512, 512), (640, 576), (576, 640), (512, 704), (512, 768), (448, 832),
    (384, 896), (384, 960), (384, 1024), (320, 1024), (256, 1024),
]
# fmt: on


def _scaled(side: int, low: float = 0.25, high: float = 4.0) -> dict[float, Size]:
    return {
        ratio: (height * side // 1024, width * side // 1024)
        for ratio, (height, width) in _SDXL.items()
        if low <= ratio <= high
    }


_KEYED: dict[str, dict[float, Size]] = {
    "sdxl": _SDXL,
    **{f"pixart-{side}": _scaled(side) for side in (256, 512, 1024, 2048)},
    "pixart-2880": _PIXART_2880,
    **{f"longcat-{side}": _scaled(side, 0.5, 2.0) for side in (256, 512, 1024)},
}


class Buckets:
    """A bucket table: a set of (height, width) sizes, and a rule that assigns each image to one.

    The static methods build other kinds of table. See docs/bucketing.md#tables for a comparison.

    Args:
        sizes: A list of sizes, or a `{ratio: [h, w]}` dict as in PixArt and LongCat. With a list,
            an image is assigned the size that crops it least. With a dict, it is assigned the size
            whose key is nearest to its height / width.

    Example:
        >>> wp.Buckets([(512, 768), (640, 640), (768, 512)]).nearest(height=1080, width=1920)
        (512, 768)
    """

    def __init__(self, sizes: Iterable[Sequence[int]] | Mapping[Any, Sequence[int]]) -> None:
        if isinstance(sizes, Mapping):
            keys = [_ratio_key(key) for key in sizes]
            level = listed_level([_size(size) for size in sizes.values()], "height/width", keys)
        elif isinstance(sizes, Iterable) and not isinstance(sizes, str):
            level = listed_level([_size(size) for size in sizes], "crop")
        else:
            raise ArgumentError(
                f"Buckets takes a list of (height, width), not {sizes!r}. "
                "For a published table, use Buckets.preset(name)."
            )
        if not level.sizes:
            raise ArgumentError("Buckets needs at least one size")
        self._table = BucketTable([level])

    @staticmethod
    def preset(name: str) -> "Buckets":
        """Returns a published table, which assigns images as the original code does.

        Args:
            name: One of "sdxl", "pixart-256/512/1024/2048/2880", "longcat-256/512/1024" and
                "novelai".
        """
        if one_of("The preset", name, [*_KEYED, "novelai"]) == "novelai":
            return _public(BucketTable([listed_level(_NOVELAI, "width/height")]))
        return Buckets(_KEYED[name])

    @staticmethod
    def generate(
        resolution: int | Size, min_side: int = 256, max_side: int | None = None, step: int = 64
    ) -> "Buckets":
        """Returns the table that kohya's scripts generate for a pixel budget.

        Args:
            resolution: The pixel budget, as the side of a square or as (height, width).
            min_side: The shortest side that a bucket may have.
            max_side: The longest side that a bucket may have. The default is 1024, or the longer
                side of `resolution` if that is more.
            step: Bucket sides are multiples of this.
        """
        height, width = _resolution(resolution)
        low = check_int("min_side", min_side)
        step = check_int("step", step)
        high = max(1024, height, width) if max_side is None else check_int("max_side", max_side)
        if not max(low, step) <= min(height, width) <= max(height, width) <= high:
            raise ArgumentError(
                f"A resolution of {height} x {width} must lie between min_side={low} and "
                f"max_side={high}, and be at least step={step}"
            )
        square = math.isqrt(height * width) // step * step
        sizes = {(square, square)}
        for side in range(low, high + 1, step):
            other = min(high, height * width // side // step * step)
            if other >= low:
                sizes |= {(side, other), (other, side)}
        by_width = sorted(sizes, key=lambda size: size[::-1])
        return _public(BucketTable([listed_level(by_width, "width/height")]))

    @staticmethod
    def no_upscale(resolution: int | Size, step: int = 64) -> "Buckets":
        """Returns a table in which an image keeps its size, or is scaled down to a pixel budget.

        Args:
            resolution: The pixel budget, as the side of a square or as (height, width).
            step: Sides are rounded down to a multiple of this.
        """
        budget = math.prod(_resolution(resolution))
        step = check_int("step", step)
        if budget < step**2:
            raise ArgumentError(f"A budget of {budget} pixels is less than step={step} squared")
        return _public(BucketTable([no_upscale_level(budget, step)]))

    @staticmethod
    def orientation() -> "Buckets":
        """Returns a table of two buckets, "portrait" (width < height) and "landscape".

        Images are only grouped, and are not resized.
        """
        return _public(BucketTable([ORIENTATION]))

    @staticmethod
    def exact() -> "Buckets":
        """Returns a table with a bucket for every size that occurs. Use it for cached latents."""
        return _public(BucketTable([EXACT]))

    @staticmethod
    def levels(
        tables: Sequence["Buckets"], keep: Sequence[float] | None = None, max_upscale: float = 1.0
    ) -> "Buckets":
        """Combines tables of several resolutions, called levels, into one table.

        A sample is assigned to the largest level whose bucket it covers without being enlarged. If
        there is none, it is assigned to the smallest. See docs/bucketing.md#several-resolutions for
        an example.

        Args:
            tables: One table for each level, the smallest first. Each may have its own lengths.
            keep: For each level, the probability that it keeps a sample instead of leaving it to
                the next smaller level. The first must be 1. The draw is seeded by the sample's
                address and pass.
            max_upscale: The factor by which a sample may be enlarged to cover a bucket.
        """
        if not isinstance(tables, Sequence) or isinstance(tables, str) or not tables:
            raise ArgumentError(f"levels() takes a list of tables, not {tables!r}")
        parts = [table_of(table) for table in tables]
        for part in parts:
            if not part.sizes or len(part.levels) > 1:
                raise ArgumentError(f"Each level must be one table of fixed sizes, not {part!r}")
        if len({(part.has_frames, part.fps) for part in parts}) > 1:
            raise ArgumentError("Either no level may have frames, or all must, at the same fps")
        levels = [
            part.levels[0]._replace(keep=chance)
            for part, chance in zip(parts, _chances(keep, len(parts)), strict=True)
        ]
        areas = [round(fmean(map(math.prod, level.sizes))) for level in levels]
        if any(smaller >= larger for smaller, larger in pairwise(areas)):
            raise ArgumentError(
                f"The smallest level comes first, but the levels have mean areas of {areas} pixels"
            )
        max_upscale = number("max_upscale", max_upscale, 1, math.inf)
        return _public(
            BucketTable(levels, is_combined=True, fps=parts[0].fps, max_upscale=max_upscale)
        )

    def with_frames(self, lengths: Iterable[int], fps: float | None = None) -> "Buckets":
        """Returns this table with lengths added, so that a bucket is (frames, height, width).

        A clip is assigned the longest length for which it has enough frames. See
        docs/video.md#lengths for the details.

        Args:
            lengths: The allowed numbers of frames. An image is one frame, so list 1 to keep images.
            fps: The rate at which frames are taken and counted. None takes consecutive frames.
        """
        table = self._table
        if table.has_frames or table.is_orientation:
            raise ArgumentError(f"with_frames() needs sizes of (height, width), not {self!r}")
        listed = lengths if isinstance(lengths, Iterable) else ()
        rising = sorted({check_int("A length", length) for length in listed})
        if not rising:
            raise ArgumentError(f"lengths must list one or more numbers of frames, not {lengths!r}")
        levels = [level._replace(lengths=tuple(rising)) for level in table.levels]
        fps = None if fps is None else number("fps", fps, 1e-3)
        return _public(replace(table, levels=levels, is_combined=True, fps=fps))

    @property
    def sizes(self) -> list[Any]:
        """The table's sizes. The list is empty for `no_upscale`, `exact` and `orientation`."""
        return self._table.sizes

    def nearest(self, *, height: int, width: int, frames: int = 1) -> Any:
        """Returns the bucket for an image or a clip, or None if it is too short for every length.

        In a table with levels, this is the largest bucket that the sample can be assigned. `keep`
        may still send the sample to a smaller level.

        Args:
            height: The height, after any rotation to upright.
            width: The width, likewise.
            frames: The number of frames, counted at the table's `fps`.
        """
        size = check_int("height", height), check_int("width", width)
        return self._largest(Shape(*size, check_int("frames", frames)))

    def nearest_to(self, size: Sequence[int]) -> Any:
        """Like `nearest`, for a result of `size_of`. It counts frames at the table's `fps`.

        Args:
            size: What `size_of` has returned, unchanged, since that also holds the clip's own rate.
        """
        return self._largest(size.as_shape() if isinstance(size, ClipSize) else Shape(*_size(size)))

    def _largest(self, shape: Shape) -> Any:
        for bucket, _ in self._table.choices(shape):
            return bucket
        return None

    def __repr__(self) -> str:
        return repr(self._table)


def table_of(buckets: Any) -> BucketTable:
    """Returns the table behind a `Buckets`, or behind what its constructor takes."""
    return buckets._table if isinstance(buckets, Buckets) else Buckets(buckets)._table


def _public(table: BucketTable) -> Buckets:
    buckets = Buckets.__new__(Buckets)
    buckets._table = table
    return buckets


def _chances(keep: Any, levels: int) -> list[float]:
    if keep is None:
        return [1.0] * levels
    if not isinstance(keep, Sequence) or len(keep) != levels:
        raise ArgumentError(f"keep needs a probability for each of {levels} tables, not {keep!r}")
    chances = [number("A probability in keep", chance, 0, 1) for chance in keep]
    if chances[0] != 1:
        raise ArgumentError("keep must start with 1, because the smallest level has none below it")
    return chances


def _size(size: Any) -> Size:
    try:
        height, width = size
    except (TypeError, ValueError):
        raise ArgumentError(f"A size is (height, width), not {size!r}") from None
    # PixArt and LongCat write their sides as floats.
    sides = [int(s) if isinstance(s, float) and s.is_integer() else s for s in (height, width)]
    height = check_int(f"The height in {size!r}", sides[0])
    return height, check_int(f"The width in {size!r}", sides[1])


def _resolution(resolution: Any) -> Size:
    return _size(resolution if isinstance(resolution, Iterable) else (resolution, resolution))


def _ratio_key(key: Any) -> float:
    try:
        return number("A ratio", float(key))
    except (TypeError, ValueError):
        raise ArgumentError(f"A table's keys must be height / width ratios, not {key!r}") from None
