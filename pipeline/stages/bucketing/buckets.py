"""Bucket tables: the sizes that batches may have, and how an image picks one."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pipeline.core.arguments import check_int, number, one_of
from pipeline.core.errors import ArgumentError
from pipeline.core.sample import Size
from pipeline.core.seeds import digest
from pipeline.core.threads import lazy
from pipeline.formats.video.clip import Clip, as_clip
from pipeline.stages.bucketing import presets
from pipeline.stages.bucketing.layers import Layers, Level, Shape

Bucket = Shape | str

# The scale on which a table measures the distance between two shapes.
_SCALES: dict[str, Callable[[int, int], float]] = {
    "crop": lambda height, width: math.log(height / width),
    "height/width": lambda height, width: height / width,
    "width/height": lambda height, width: width / height,
}


class Buckets:
    """A table of (height, width) sizes, which gives each image the same bucket everywhere.

    Args:
        sizes: A list of sizes, of which an image takes the one that crops it least. Or a `{ratio:
            [h, w]}` dict, of which it takes the nearest height / width key, as in PixArt and
            LongCat.

    Example:
        >>> wp.Buckets([(512, 768), (640, 640), (768, 512)]).nearest(height=1080, width=1920)
        (512, 768)
    """

    _may_be_cropped_to = True  # else a bucket is a name, or the very size of its samples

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
        """A published table, which picks as its origin does.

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
        """kohya's table for a budget of pixels.

        Args:
            resolution: The budget of pixels, as a side or a (height, width).
            min_side: The shortest side of any size.
            max_side: The longest. By default 1024, or the budget's longer side if that is more.
            step: What the sides are multiples of.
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
        """Each image's own size, shrunk to the budget if it is over it.

        Args:
            resolution: The budget of pixels, as a side or a (height, width).
            step: Sides are rounded down to a multiple of this.
        """
        return _NoUpscale(math.prod(_resolution(resolution)), check_int("step", step))

    @staticmethod
    def orientation() -> "Buckets":
        """Two groups, "portrait" (width < height) and "landscape". Nothing is resized."""
        return Orientation()

    @staticmethod
    def exact() -> "Buckets":
        """A bucket for every size that occurs, for cached latents."""
        return _Exact()

    @staticmethod
    def levels(
        tables: Sequence["Buckets"], keep: Sequence[float] | None = None, max_upscale: float = 1.0
    ) -> "Buckets":
        """Several resolutions. A sample takes the largest that it fills, or else the smallest.

        Args:
            tables: One for each resolution, the smallest first. Each may have its own lengths.
            keep: Each level's chance to keep a sample rather than pass it down, seeded by the
                sample's address and pass.
            max_upscale: How much a sample may be enlarged and still count as filling a bucket.
        """
        if not isinstance(tables, Sequence) or isinstance(tables, str) or not tables:
            raise ArgumentError(f"levels() takes a list of tables, not {tables!r}")
        tables = [table if isinstance(table, Buckets) else Buckets(table) for table in tables]
        if odd := [table for table in tables if not table.sizes or len(table._layers.levels) > 1]:
            raise ArgumentError(f"A level is one table of fixed sizes, which {odd[0]!r} is not")
        layers = Layers.stacked([table._layers for table in tables], keep, max_upscale)
        return _Layered(layers, may_be_cropped_to=True)

    def with_frames(self, lengths: Iterable[int], fps: float | None = None) -> "Buckets":
        """A table of (frames, height, width). A clip takes the longest length that it fills.

        Args:
            lengths: The numbers of frames. An image is one frame, so list 1 to keep images.
            fps: The rate at which frames are taken and counted. None takes consecutive frames.
        """
        if self._has_frames or isinstance(self, Orientation):
            raise ArgumentError(f"with_frames() needs sizes of (height, width), unlike {self!r}")
        return _Layered(self._layers.with_frames(lengths, fps), self._may_be_cropped_to)

    @property
    def sizes(self) -> list[Any]:
        """The table's sizes; empty where buckets are derived from the images."""
        return list(dict.fromkeys(shape for level in self._layers.levels for shape in level.shapes))

    def nearest(self, *, height: int, width: int, frames: int = 1) -> Any:
        """The bucket for an image or a clip, before any level passes it down. None if too short.

        Args:
            height: Its upright height.
            width: Its width.
            frames: Its length, counted at the table's rate.
        """
        size = check_int("height", height), check_int("width", width)
        return self._nearest(check_int("frames", frames), size)

    def _nearest(self, frames: int, size: Size) -> Bucket | None:
        return self._pick(*size)

    @lazy
    def _layers(self) -> Layers:
        return Layers([Level(self._pick, self._sizes, (), 1.0, self._identity())])

    @property
    def _has_frames(self) -> bool:
        return self._layers.has_frames

    def _choices(self, size: Size | Clip) -> Sequence[tuple[Bucket, float]]:
        """The buckets that it may be given, each with its chance."""
        return [(self.nearest(height=size[-2], width=size[-1]), 1.0)]  # a user may override that

    def _pick(self, height: int, width: int) -> Bucket:
        keys, value = self._keys, _SCALES[self._rule](height, width)
        at = min(bisect_left(keys, value), len(keys) - 1)
        if at and value - keys[at - 1] <= keys[at] - value:
            at -= 1
        sizes = self._candidates[at]
        if len(sizes) == 1 or self._rule != "crop":
            return (height, width) if (height, width) in sizes else sizes[0]
        # Sizes of one shape crop alike, so take the one that needs the least scaling.
        return min(sizes, key=lambda size: abs(math.log(size[0] / height)))

    def __repr__(self) -> str:
        return self._identity()

    def _identity(self) -> str:
        """Stored states hold this text."""
        identity = digest(self._keys, self._candidates)[:8]
        return f"Buckets({len(self._sizes)} sizes by {self._rule}, {identity})"


class _Derived(Buckets):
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
        self._budget, self._step = budget, step

    def _pick(self, height: int, width: int) -> Bucket:
        if height * width > self._budget:
            height, width = self._shrunk(width / height)
        return self._snap(height), self._snap(width)

    def _shrunk(self, ratio: float) -> Size:
        """Snap the ideal width or the ideal height, whichever keeps the shape better."""
        ideal_width = math.sqrt(self._budget * ratio)
        width, height = self._snap(ideal_width), self._snap(self._budget / ideal_width)
        width_led_error = abs(width / self._snap(width / ratio) - ratio)
        height_led_error = abs(self._snap(height * ratio) / height - ratio)
        if width_led_error < height_led_error:
            return int(width / ratio + 0.5), width
        return height, int(height * ratio + 0.5)

    def _snap(self, side: float) -> int:
        # A side under one step is enlarged after all: the alternative is an empty image.
        return max(self._step, int(side + 0.5) // self._step * self._step)

    def _identity(self) -> str:
        return f"Buckets.no_upscale({self._budget} pixels, step={self._step})"


class _Layered(Buckets):
    def __init__(self, layers: Layers, may_be_cropped_to: bool) -> None:
        self._layers, self._may_be_cropped_to = layers, may_be_cropped_to

    def _choices(self, size: Size | Clip) -> Sequence[tuple[Bucket, float]]:
        return self._layers.choices(as_clip(size))

    def _nearest(self, frames: int, size: Size) -> Bucket | None:
        return next((bucket for bucket, _ in self._choices(Clip(frames, None, *size))), None)

    def _identity(self) -> str:
        kind = f"{len(self._layers.levels)} level(s){' with frames' * self._has_frames}"
        return f"Buckets({kind}, {digest(repr(self._layers))[:8]})"


def _by_width(sizes: list[Size]) -> Buckets:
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
    return check_int(f"The height in {size!r}", sides[0]), check_int(
        f"The width in {size!r}", sides[1]
    )


def _resolution(resolution: Any) -> Size:
    return _size(resolution if isinstance(resolution, Iterable) else (resolution, resolution))


def _ratio_key(key: Any) -> float:
    try:
        return number("A ratio", float(key))
    except (TypeError, ValueError):
        raise ArgumentError(f"A table's keys are ratios, height / width, not {key!r}") from None
