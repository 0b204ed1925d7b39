"""Finds a sample's size and group, in the same way for `bucket` and for `survey`."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.base.errors import ArgumentError, BrokenSample, DataError
from pipeline.base.sample import SOURCE, Address, Sample, address_of, as_sample, label, parent_of
from pipeline.interop.global_random import Generators, StageRandom, may_draw
from pipeline.media.description import ClipSize, describe
from pipeline.media.kinds import has_header
from pipeline.media.shape import AmbiguousSize, Shape
from pipeline.media.stated import as_size, with_length
from pipeline.media.video.track import NeedsPyAV
from pipeline.runtime.guards import note_sample

SizeSource = str | Callable[[Sample], Any] | None
Grouping = str | Callable[[Sample], Hashable] | None


class Finding(NamedTuple):
    """What a survey learns from one sample."""

    group: Hashable = None
    size: Shape | None = None  # for a table without frames
    full_size: Shape | None = None  # for a table with frames
    why_unsized: DataError | None = None
    address: tuple[Any, ...] = ()
    can_crop: bool = True
    source: str | None = None
    is_sibling: bool = False  # it is a later part of the same sample as an earlier finding


@dataclass(frozen=True)
class Measure:
    """The `size=` and `by=` arguments."""

    size: SizeSource = None
    by: Grouping = None

    def __post_init__(self) -> None:
        for name, value in (("size", self.size), ("by", self.by)):
            if not (value is None or isinstance(value, str) or callable(value)):
                raise ArgumentError(f"{name} must be a field's name or a function, not {value!r}")

    @property
    def needs_only_headers(self) -> bool:
        return (
            not callable(self.size)
            and not callable(self.by)
            and (self.size is None or has_header(self.size))
        )

    def can_crop(self, sample: Sample, fetched: Sequence[str] = ()) -> bool:
        return describe(sample).can_crop(self._field, fetched)

    @property
    def _field(self) -> str | None:
        return None if callable(self.size) else self.size

    def seeded(self, random: StageRandom) -> "Measure":
        """Returns a measure whose functions answer alike when a resume sorts a sample again."""
        size = random.around(self.size, "size") if callable(self.size) else self.size
        by = random.around(self.by, "by") if callable(self.by) else self.by
        return Measure(size, by)

    def look_at_each(self, items: Iterable[Any]) -> Iterator[Finding]:
        """Yields the same findings on every rank, even if a function draws random numbers."""
        generators = Generators()
        is_random = may_draw(self.size) or may_draw(self.by)
        last: dict[str, Address] = {}  # the stored sample of the last finding, by source
        for number, item in enumerate(items):
            if is_random:
                finding = generators.call(number, self._look_at, item)
            else:
                finding = self._look_at(item)
            if finding.address:
                stored, place = parent_of(finding.address)
                if place and stored == last.get(stored[0].source):
                    finding = finding._replace(is_sibling=True)
                last[stored[0].source] = stored
            yield finding

    def _look_at(self, item: Any) -> Finding:
        """Measures a sample for a survey, which must serve tables with frames and without."""
        sample = as_sample(item, "survey()")
        description = describe(sample)
        group = size = full = None
        # The survey ignores broken samples. bucket() reports them when it meets them.
        with suppress(BrokenSample, NeedsPyAV, AmbiguousSize):
            if callable(self.size):
                full = _shape_from(self.size, sample)
            else:
                full = description.shape(self.size, with_frames=True)
        if full and (callable(self.size) or not full.is_clip):
            size = full.still
        elif not callable(self.size):
            with suppress(BrokenSample):
                size = description.shape(self.size)
        try:
            group = self.group_of(sample) if size or full else None
        except BrokenSample:
            size = full = None
        why = None if size or full else description.unsized()
        can_crop = description.can_crop(self._field)
        return Finding(group, size, full, why, address_of(sample), can_crop, sample.get(SOURCE))

    def size_of(self, sample: Sample, with_frames: bool) -> Shape | None:
        """Returns the shape, or None if the sample has none. Raises BrokenSample for bad data."""
        if not callable(self.size):
            return describe(sample).shape(self.size, with_frames)
        shape = _shape_from(self.size, sample)
        return shape.still if shape and not with_frames else shape

    def group_of(self, sample: Sample) -> Hashable:
        if self.by is None:
            return None
        if callable(self.by):
            return as_group(_called(self.by, "by=", sample))
        if self.by not in sample:
            raise DataError(
                f"{label(sample)} has no {self.by!r} to group by. Its fields are {list(sample)}."
            )
        return as_group(sample[self.by])


def _called(function: Callable[[Sample], Any], argument: str, sample: Sample) -> Any:
    try:
        return function(sample)
    except Exception as error:
        note_sample(error, argument, sample)
        raise


def _shape_from(function: Callable[[Sample], Any], sample: Sample) -> Shape | None:
    """Calls a user's `size=` function, and checks its result."""
    found = _called(function, "size=", sample)
    if found is None or isinstance(found, Shape):
        return found
    if isinstance(found, ClipSize):
        return found.as_shape()
    try:
        numbers = tuple(found)
        if len(numbers) == 2:
            return Shape(*as_size(*numbers))
        frames, height, width = numbers
        return with_length(as_size(height, width), frames)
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
