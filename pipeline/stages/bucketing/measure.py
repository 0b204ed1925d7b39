"""Finds a sample's size and group, in the same way for `bucket` and for `survey`."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pipeline.base.errors import ArgumentError, BrokenSample, DataError
from pipeline.base.sample import SOURCE, Sample, Size, address_of, as_sample, label
from pipeline.interop.global_random import Generators, StageRandom, may_draw
from pipeline.media.arrays.fields import is_array, starts_with_its_size
from pipeline.media.kinds import PICTURE_EXTENSIONS, field_extension
from pipeline.media.shape import Clip
from pipeline.media.sizes import AmbiguousSize, as_size, flat, stated_length
from pipeline.media.video.track import NeedsPyAV
from pipeline.runtime.guards import note_sample
from pipeline.stages.bucketing.croppable import is_croppable
from pipeline.stages.bucketing.size_lookup import field_for, flat_size, full_size, unsized
from pipeline.stages.bucketing.size_of import ClipSize

SizeSource = str | Callable[[Sample], Any] | None
Grouping = str | Callable[[Sample], Hashable] | None


class Finding(NamedTuple):
    """What a survey learns from one sample."""

    group: Hashable = None
    size: Size | None = None  # for a table without frames
    full_size: Size | Clip | None = None  # for a table with frames
    why_unsized: DataError | None = None
    address: tuple[Any, ...] = ()
    can_crop: bool = True
    source: str | None = None


@dataclass(frozen=True)
class Measure:
    """The `size=` and `by=` arguments, and whether the bucket table has frames."""

    size: SizeSource = None
    by: Grouping = None
    with_frames: bool = False

    def __post_init__(self) -> None:
        for name, value in (("size", self.size), ("by", self.by)):
            if not (value is None or isinstance(value, str) or callable(value)):
                raise ArgumentError(f"{name} must be a field's name or a function, not {value!r}")

    @property
    def needs_only_headers(self) -> bool:
        is_picture = isinstance(self.size, str) and field_extension(self.size) in PICTURE_EXTENSIONS
        has_header = is_picture or starts_with_its_size(self.size)
        return (self.size is None or has_header) and not callable(self.by)

    def can_crop(self, sample: Sample, fetched: Sequence[str] = ()) -> bool:
        """If `size=` names an array, this is False even for a sample that also has an image."""
        is_of_array = isinstance(self.size, str) and is_array(field_for(sample, self.size))
        return not is_of_array and is_croppable(sample, fetched)

    def seeded(self, random: StageRandom) -> "Measure":
        """Returns a measure whose functions answer alike when a resume sorts a sample again."""
        size = random.around(self.size, "size") if callable(self.size) else self.size
        by = random.around(self.by, "by") if callable(self.by) else self.by
        return replace(self, size=size, by=by)

    def look_at_each(self, items: Iterable[Any]) -> Iterator[Finding]:
        """Yields the same findings on every rank, even if a function draws random numbers."""
        generators, is_random = Generators(), may_draw(self.size) or may_draw(self.by)
        for number, item in enumerate(items):
            if is_random:
                yield generators.call(number, self._look_at, item)
            else:
                yield self._look_at(item)

    def _look_at(self, item: Any) -> Finding:
        """Measures a sample for a survey, which must serve tables with frames and without."""
        sample, group, size, full = as_sample(item, "survey()"), None, None, None
        # The survey ignores broken samples. bucket() reports them when it meets them.
        with suppress(BrokenSample, NeedsPyAV, AmbiguousSize):
            full = self._size_of(sample, with_frames=True)
        with suppress(BrokenSample):
            if callable(self.size) or (full and not isinstance(full, Clip)):
                size = full and flat(full)
            else:
                size = flat_size(sample, self.size, full)
        try:
            group = self.group_of(sample) if size or full else None
        except BrokenSample:
            size = full = None
        why = None if size or full else unsized(sample)
        address, source = address_of(sample), sample.get(SOURCE)
        return Finding(group, size, full, why, address, self.can_crop(sample), source)

    def size_of(self, sample: Sample) -> Size | Clip | None:
        """Returns the size, or None if the sample has none. Raises BrokenSample for bad data."""
        return self._size_of(sample, self.with_frames)

    def _size_of(self, sample: Sample, with_frames: bool) -> Size | Clip | None:
        if not callable(self.size):
            return (full_size if with_frames else flat_size)(sample, self.size)
        found = _checked_size(_called(self.size, "size=", sample))
        return found if with_frames else found and flat(found)

    def group_of(self, sample: Sample) -> Hashable:
        if self.by is None:
            return None
        if isinstance(self.by, str) and self.by not in sample:
            raise DataError(
                f"{label(sample)} has no {self.by!r} to group by. Its fields are {list(sample)}."
            )
        by = self.by
        return as_group(sample[by] if isinstance(by, str) else _called(by, "by=", sample))


def _called(function: Callable[[Sample], Any], argument: str, sample: Sample) -> Any:
    try:
        return function(sample)
    except Exception as error:
        note_sample(error, argument, sample)
        raise


def _checked_size(found: Any) -> Size | Clip | None:
    """Checks and converts the result of a user's `size=` function."""
    if found is None:
        return None
    if isinstance(found, ClipSize) and found.clip:
        return found.clip
    try:
        *frames, height, width = found
        size = as_size(height, width)
        return stated_length(*frames, fps=None, size=size) if frames else size
    except (TypeError, ValueError):
        raise ArgumentError(
            f"size= must return (height, width) or (frames, height, width), not {found!r}"
        ) from None


def as_group(value: Any) -> Hashable:
    """Converts lists to tuples, so that a group is unchanged by a round trip through JSON."""
    if isinstance(value, (list, tuple)):
        return tuple(map(as_group, value))
    if not isinstance(value, Hashable):
        raise ArgumentError(f"A by= value must be a string, a number or a tuple, not {value!r}")
    return value
