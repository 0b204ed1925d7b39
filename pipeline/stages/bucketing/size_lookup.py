"""Looks up the size of a sample, whether or not its bytes have been fetched."""

from contextlib import suppress

from pipeline.base.errors import ArgumentError, DataError
from pipeline.base.sample import Sample, Size, address_of, field_names, label
from pipeline.media import sizes
from pipeline.media.arrays.fields import is_array, size_of_array
from pipeline.media.description import size_of_field
from pipeline.media.image.header import image_fields, upright_size
from pipeline.media.kinds import (
    IMAGE_EXTENSIONS,
    MEDIA_EXTENSIONS,
    VIDEO_EXTENSIONS,
    field_extension,
    fields_named,
    undecodable_image,
)
from pipeline.media.shape import Clip
from pipeline.media.video.fields import clip_fields, is_clip
from pipeline.media.video.track import probe, why_no_pyav
from pipeline.stages.bucketing.croppable import extensions_in
from pipeline.stages.reading.indexed import Indexed


def full_size(sample: Sample, field: str | None) -> Size | Clip | None:
    """Returns the size as a table with frames needs it, or None if the sample has none."""
    if field is not None:
        field = field_for(sample, field)
        if isinstance(sample.get(field), bytes) or _holds_an_array(sample, field):
            return size_of_field(field, sample[field])
    indexed, offset = _place_in_index(sample)
    if indexed and field and ((noted := indexed.size_at(offset, field)) or is_array(field)):
        return noted
    may_be_clip = field is None or field_extension(field) in ("gif", *VIDEO_EXTENSIONS)
    if indexed and may_be_clip and (clip := indexed.clip_at(offset)):
        return clip
    is_image = indexed and indexed.knows_clips and offset not in indexed.no_picture
    if field is not None or is_image:  # ignore any frame count in the sample's JSON
        return flat_size(sample, field)
    size = sizes.full_size(sample)
    is_stated_image = size and not isinstance(size, Clip) and not sizes.has_picture(sample)
    return None if is_stated_image and _names_a_clip(sample) else size


def flat_size(sample: Sample, field: str | None, clip: Size | Clip | None = None) -> Size | None:
    """Returns the size as a table without frames needs it, or None if the sample has none.

    `clip` is the result of `full_size`, if the caller has it already.
    """
    if field is None:
        return sizes.flat_size(sample, clip)
    field = field_for(sample, field)
    if _holds_an_array(sample, field):
        return sizes.flat(size_of_array(field, sample[field]))
    image = sample.get(field)
    if image is None:
        indexed, offset = _place_in_index(sample)
        if indexed is None:
            return None
        if (noted := indexed.size_at(offset, field)) or is_array(field):
            return noted and sizes.flat(noted)
        if field_extension(field) in VIDEO_EXTENSIONS and (known := indexed.clip_at(offset)):
            return known.size
        differing = indexed.differing_sizes.get(offset)
        return differing.get(field) if differing else sizes.size_in(sample)
    if isinstance(image, bytes):
        is_image = image_fields({field: image}) or not is_clip(field, image)
        return upright_size(image) if is_image else sizes.flat(clip or probe(image))
    if size := sizes.size_of_decoded({field: image}):
        return size
    raise ArgumentError(
        f"size={field!r} must name an image, a clip or an array's file, but in {label(sample)} "
        f"it is a {type(image).__name__}. Pass a function that returns (height, width)."
    )


def field_for(sample: Sample, name: str) -> str:
    """Returns the field that a name in `size=` refers to. The name may omit the extension."""
    if field_extension(name) in MEDIA_EXTENSIONS or isinstance(sample.get(name), bytes):
        return name
    found = fields_named(name, _files(sample))
    return found[0] if len(found) == 1 else name


def array_fields(sample: Sample) -> list[str]:
    return sorted(filter(is_array, _files(sample)))


def _holds_an_array(sample: Sample, field: str) -> bool:
    """Whether the field holds an array, either as a file's bytes or already loaded."""
    return not isinstance(sample.get(field), str | None) and is_array(field)


def _files(sample: Sample) -> set[str]:
    """Returns the fields that may have a size, fetched or not. Paths and other text have none."""
    names = {name for name, value in sample.items() if not isinstance(value, str | None)}
    indexed, offset = _place_in_index(sample)
    if indexed:
        names.update(name for name, sizes in indexed.field_sizes.items() if offset in sizes)
        names.update(indexed.differing_sizes.get(offset, ()))
    return names


def _place_in_index(sample: Sample) -> tuple[Indexed | None, int]:
    """For a sample without its bytes, returns its shard's index entries and its own offset."""
    address = address_of(sample)
    if not address or address[0].indexed is None or sizes.has_picture(sample):
        return None, 0
    return address[0].indexed, address[1]


def _names_a_clip(sample: Sample) -> bool:
    """Whether the sample is a record that has the path of a clip, and none of an image."""
    if _place_in_index(sample)[0] or any(isinstance(value, bytes) for value in sample.values()):
        return False
    kinds = extensions_in([sample[name] for name in field_names(sample)])
    return not kinds.isdisjoint(VIDEO_EXTENSIONS) and kinds.isdisjoint(IMAGE_EXTENSIONS)


def unsized(sample: Sample) -> DataError:
    """Returns the error that `bucket` and `survey` raise for a sample without a size."""
    indexed, offset = _place_in_index(sample)
    if differing := indexed and indexed.differing_sizes.get(offset):
        return sizes.sizes_differ(sample, differing)
    return DataError(f"{why_unsized(sample)} Or pass size=, or skip_unsized=True.")


def why_unsized(sample: Sample) -> str:
    start = f"Found no size for {label(sample)}"
    if (address := address_of(sample)) and address[0].folder and "txt" not in sample:
        return (
            f"{start}: the size of a loose file is unknown until it is loaded. Put fetch() before "
            "this stage."
        )
    if why := undecodable_image(sample):
        return f"{start}: {why}."
    if clip_fields(sample) and (why := why_no_pyav()):
        return f"{start}. {why}."
    with suppress(DataError):
        if _names_a_clip(sample) and sizes.stated_size(sample):
            return f"{start}: the record of a clip also needs num_frames, and its fps."
    why = (
        f"{start}, whose fields are {field_names(sample)}. It needs an image, a clip, or width and "
        "height in its json or fields."
    )
    arrays = array_fields(sample)
    return f"{why} To take the size of an array, name one of {arrays}." if arrays else why
