"""A sample's size and group, as `bucket` and `survey` both find them."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.core.errors import ArgumentError, BrokenSample, DataError
from pipeline.core.guards import note_sample
from pipeline.core.sample import Sample, Size, address_of, as_sample, field_names, label
from pipeline.formats.image_header import image_fields, upright_size
from pipeline.formats.kinds import IMAGE_EXTENSIONS, field_extension, undecodable_image
from pipeline.formats.sizes import (
    as_size,
    size_in,
    size_of_decoded,
    size_of_image,
    sizes_differ,
    stated_size,
)

SizeSource = str | Callable[[Sample], Any] | None
Grouping = str | Callable[[Sample], Hashable] | None


class Finding(NamedTuple):
    """What a survey learns from one sample."""

    group_and_size: tuple[Hashable, Size] | DataError  # or why it has no size
    has_address: bool


@dataclass(frozen=True)
class Measure:
    size: SizeSource = None
    by: Grouping = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (value is None or isinstance(value, str) or callable(value)):
                raise ArgumentError(f"{name} must be a field's name or a function, not {value!r}")

    @property
    def needs_only_headers(self) -> bool:
        is_image = isinstance(self.size, str) and field_extension(self.size) in IMAGE_EXTENSIONS
        return (self.size is None or is_image) and not callable(self.by)

    def look_at(self, item: Any) -> Finding:
        sample, found = as_sample(item, "survey()"), None
        with suppress(BrokenSample):  # bucket() will drop it, and say so
            if size := self.size_of(sample):
                found = self.group_of(sample), size
        return Finding(found or unsized(sample), bool(address_of(sample)))

    def size_of(self, sample: Sample) -> Size | None:
        """None when nothing tells it. Raises BrokenSample when what should tell it is broken."""
        if self.size is None:
            return size_of_image(sample) or size_of_decoded(sample) or stated_size(sample)
        if isinstance(self.size, str):
            return _size_of_field(sample, self.size)
        found = _called(self.size, "size=", sample)
        try:
            return None if found is None else as_size(*found)
        except TypeError:
            raise ArgumentError(f"size= must return (height, width), not {found!r}") from None

    def group_of(self, sample: Sample) -> Hashable:
        if self.by is None:
            return None
        if isinstance(self.by, str) and self.by not in sample:
            raise DataError(f"{label(sample)} has no {self.by!r} to group by, only {list(sample)}")
        by = self.by
        return as_group(sample[by] if isinstance(by, str) else _called(by, "by=", sample))


def _called(function: Callable[[Sample], Any], argument: str, sample: Sample) -> Any:
    try:
        return function(sample)
    except Exception as error:
        note_sample(error, argument, sample)
        raise


def _size_of_field(sample: Sample, field: str) -> Size | None:
    image = sample.get(field)
    if image is None:
        if (sizes := _indexed_sizes(sample)) is None:
            return None
        return sizes.get(field) if sizes else size_in(sample)
    if isinstance(image, bytes):
        return upright_size(image)
    if size := size_of_decoded({field: image}):
        return size
    raise ArgumentError(
        f"size={field!r} must name an image, but in {label(sample)} it is a "
        f"{type(image).__name__}. Give a function that returns (height, width)."
    )


def _indexed_sizes(sample: Sample) -> Mapping[str, Size] | None:
    """For an address, its images' sizes by field if they differ. None if it is not an address."""
    address = address_of(sample)
    if not address or address[0].indexed is None or image_fields(sample):
        return None
    sizes: Mapping[str, Size] = address[0].indexed.differing_sizes.get(address[1], {})
    return sizes


def as_group(value: Any) -> Hashable:
    """JSON has no tuples, so lists stand for them."""
    if isinstance(value, (list, tuple)):
        return tuple(map(as_group, value))
    if not isinstance(value, Hashable):
        raise ArgumentError(f"by= must give a string, a number or a tuple of them, not {value!r}")
    return value


def unsized(sample: Sample) -> DataError:
    if sizes := _indexed_sizes(sample):
        return sizes_differ(sample, sizes)
    if why := undecodable_image(sample):
        return DataError(f"Found no size for {label(sample)}: {why}, or pass skip_unsized=True.")
    return DataError(
        f"Found no size for {label(sample)}, whose fields are {field_names(sample)}. It needs an "
        "image, or width and height in its json or fields. Or pass size=, or skip_unsized=True."
    )
