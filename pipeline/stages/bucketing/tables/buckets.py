"""Bucket tables: the sizes that batches may have, and which of them an image is assigned to."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pipeline.base.arguments import check_int, number, one_of
from pipeline.base.errors import ArgumentError
from pipeline.base.sample import Size
from pipeline.base.seeds import digest
from pipeline.base.threads import lazy
from pipeline.media.shape import Shape
from pipeline.stages.bucketing.tables import presets
from pipeline.stages.bucketing.tables.levels import BucketShape, Layers, TableLevel

Bucket = BucketShape | str

# Each rule maps a size to a number. An image is assigned the bucket whose number is nearest.
_SCALES: dict[str, Callable[[int, int], float]] = {
    "crop": lambda height, width: math.log(height / width),
    "height/width": lambda height, width: height / width,
    "width/height": lambda height, width: width / height,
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

    # False if a bucket is only a name, or is the exact size of its samples.
    _may_be_cropped_to = True

    def __init__(self, sizes: Iterable[Sequence[int]] | Mapping[Any, Sequence[int]]) -> None:
        if isinstance(sizes, Mapping):
            table = [_size(size) for size in sizes.values()]
            self._set(table, "height/width", [_ratio_key(key) for key in sizes])
        elif isinstance(sizes, Iterable) and not isinstance(sizes, str):
            self._set([_size(size) for size in sizes], "crop")
        else:
            raise ArgumentError(
                f"Buckets takes a list of (height, width), not {sizes!r}. "
                "For a published table, use Buckets.preset(name)."
            )

    def _set(self, sizes: list[Size], rule: str, keys: list[float] | None = None) -> None:
        if not sizes:
            raise ArgumentError("Buckets needs at least one size")
        self._sizes, self._rule = list(dict.fromkeys(sizes)), rule
        by_key: dict[float, list[Size]] = {}
        for key, size in zip(keys or [_SCALES[rule](*size) for size in sizes], sizes, strict=True):
            by_key.setdefault(key, []).append(size)
        self._keys = sorted(by_key)
        self._candidates = [by_key[key] for key in self._keys]

    @staticmethod
    def preset(name: str) -> "Buckets":
        """Returns a published table, which assigns images as the original code does.

        Args:
            name: One of "sdxl", "pixart-256/512/1024/2048/2880", "longcat-256/512/1024" and
                "novelai".
        """
        one_of("The preset", name, [*presets.KEYED, "novelai"])
        return _by_width(presets.NOVELAI) if name == "novelai" else Buckets(presets.KEYED[name])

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
        low, step = check_int("min_side", min_side), check_int("step", step)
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
        return _by_width(sorted(sizes, key=lambda size: size[::-1]))

    @staticmethod
    def no_upscale(resolution: int | Size, step: int = 64) -> "Buckets":
        """Returns a table in which an image keeps its size, or is scaled down to a pixel budget.

        Args:
            resolution: The pixel budget, as the side of a square or as (height, width).
            step: Sides are rounded down to a multiple of this.
        """
        return _NoUpscale(math.prod(_resolution(resolution)), check_int("step", step))

    @staticmethod
    def orientation() -> "Buckets":
        """Returns a table of two buckets, "portrait" (width < height) and "landscape".

        Images are only grouped, and are not resized.
        """
        return Orientation()

    @staticmethod
    def exact() -> "Buckets":
        """Returns a table with a bucket for every size that occurs. Use it for cached latents."""
        return _Exact()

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
        tables = [table if isinstance(table, Buckets) else Buckets(table) for table in tables]
        if odd := [table for table in tables if not table.sizes or len(table._layers.levels) > 1]:
            raise ArgumentError(f"Each level must be one table of fixed sizes, not {odd[0]!r}")
        layers = Layers.stacked([table._layers for table in tables], keep, max_upscale)
        return _Layered(layers, may_be_cropped_to=True)

    def with_frames(self, lengths: Iterable[int], fps: float | None = None) -> "Buckets":
        """Returns this table with lengths added, so that a bucket is (frames, height, width).

        A clip is assigned the longest length for which it has enough frames. See
        docs/video.md#lengths for the details.

        Args:
            lengths: The allowed numbers of frames. An image is one frame, so list 1 to keep images.
            fps: The rate at which frames are taken and counted. None takes consecutive frames.
        """
        if self._has_frames or isinstance(self, Orientation):
            raise ArgumentError(f"with_frames() needs sizes of (height, width), not {self!r}")
        return _Layered(self._layers.with_frames(lengths, fps), self._may_be_cropped_to)

    @property
    def sizes(self) -> list[Any]:
        """The table's sizes. The list is empty for `no_upscale`, `exact` and `orientation`."""
        return list(dict.fromkeys(shape for level in self._layers.levels for shape in level.shapes))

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
        return self._nearest(check_int("frames", frames), size)

    def _nearest(self, frames: int, size: Size) -> Bucket | None:
        return self._pick(*size)

    @lazy
    def _layers(self) -> Layers:
        return Layers([TableLevel(self._pick, self._sizes, (), 1.0, self._identity())])

    @property
    def _has_frames(self) -> bool:
        return self._layers.has_frames

    def _choices(self, size: Shape) -> Sequence[tuple[Bucket, float]]:
        """Returns the buckets that a sample of this size may get, each with its probability."""
        # This calls the public method, because a user's subclass may override it.
        return [(self.nearest(height=size.height, width=size.width), 1.0)]

    def _pick(self, height: int, width: int) -> Bucket:
        keys, value = self._keys, _SCALES[self._rule](height, width)
        at = min(bisect_left(keys, value), len(keys) - 1)
        if at and value - keys[at - 1] <= keys[at] - value:
            at -= 1
        sizes = self._candidates[at]
        if len(sizes) == 1 or self._rule != "crop":
            return (height, width) if (height, width) in sizes else sizes[0]
        # Sizes with the same aspect ratio crop equally, so take the one that scales least.
        return min(sizes, key=lambda size: abs(math.log(size[0] / height)))

    def __repr__(self) -> str:
        return self._identity()

    def _identity(self) -> str:
        """Describes the table. Saved states hold this text, so it must not change."""
        identity = digest(self._keys, self._candidates)[:8]
        return f"Buckets({len(self._sizes)} sizes by {self._rule}, {identity})"


class _Derived(Buckets):
    """A table that has no list of sizes, and computes each bucket from the image's size."""

    def __init__(self) -> None:
        self._sizes = []


class _Exact(_Derived):
    _may_be_cropped_to = False

    def _pick(self, height: int, width: int) -> Bucket:
        return height, width

    def _identity(self) -> str:
        return "Buckets.exact()"


class Orientation(_Derived):
    _may_be_cropped_to = False

    def _pick(self, height: int, width: int) -> Bucket:
        return "portrait" if width < height else "landscape"

    def _identity(self) -> str:
        return "Buckets.orientation()"


class _NoUpscale(_Derived):
    def __init__(self, budget: int, step: int) -> None:
        super().__init__()
        if budget < step**2:
            raise ArgumentError(f"A budget of {budget} pixels is less than step={step} squared")
        self._budget, self._step = budget, step

    def _pick(self, height: int, width: int) -> Bucket:
        if height * width > self._budget:
            height, width = self._shrunk(width / height)
        height, width = self._snap(height), self._snap(width)
        # Rounding may have enlarged the short side. The long side then gives way, and is cropped.
        short = min(height, width, math.isqrt(self._budget) // self._step * self._step)
        long = min(max(height, width), self._budget // short // self._step * self._step)
        return (short, long) if height < width else (long, short)

    def _shrunk(self, ratio: float) -> Size:
        """Rounds the ideal width or height to `step`, whichever better keeps the aspect ratio."""
        ideal_width = math.sqrt(self._budget * ratio)
        width, height = self._snap(ideal_width), self._snap(self._budget / ideal_width)
        width_led_error = abs(width / self._snap(width / ratio) - ratio)
        height_led_error = abs(self._snap(height * ratio) / height - ratio)
        if width_led_error < height_led_error:
            return int(width / ratio + 0.5), width
        return height, int(height * ratio + 0.5)

    def _snap(self, side: float) -> int:
        # A side shorter than one step is enlarged, because rounding down would make it 0.
        return max(self._step, int(side + 0.5) // self._step * self._step)

    def _identity(self) -> str:
        return f"Buckets.no_upscale({self._budget} pixels, step={self._step})"


class _Layered(Buckets):
    """The result of `levels` and `with_frames`."""

    def __init__(self, layers: Layers, may_be_cropped_to: bool) -> None:
        self._layers, self._may_be_cropped_to = layers, may_be_cropped_to

    def _choices(self, size: Shape) -> Sequence[tuple[Bucket, float]]:
        return self._layers.choices(size)

    def _nearest(self, frames: int, size: Size) -> Bucket | None:
        return next((bucket for bucket, _ in self._choices(Shape(*size, frames))), None)

    def _identity(self) -> str:
        kind = f"{len(self._layers.levels)} level(s){' with frames' * self._has_frames}"
        return f"Buckets({kind}, {digest(repr(self._layers))[:8]})"


def _by_width(sizes: list[Size]) -> Buckets:
    """Returns a table that assigns by nearest width / height, as kohya and NovelAI do."""
    table = Buckets(sizes)
    table._set(sizes, "width/height")
    return table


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
