"""The sizes and metadata that a sidecar or a scan records, for use without a sample's bytes."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from pipeline.base.errors import BrokenSample
from pipeline.base.sample import Sample, Size
from pipeline.media.arrays.fields import is_array, size_of_array, starts_with_its_size
from pipeline.media.image.header import image_fields, upright_size
from pipeline.media.kinds import fields_named
from pipeline.media.shape import Clip
from pipeline.media.sizes import (
    AmbiguousSize,
    flat,
    full_size,
    has_picture,
    json_fields,
    json_in,
    sizes_of_images,
    stated_size,
)
from pipeline.media.video.fields import clip_fields, is_clip
from pipeline.media.video.track import NeedsPyAV, probe

BROKEN = (0, 0)
BROKEN_CLIP = Clip(0, None, 0, 0)
UNPROBED_CLIP = Clip(-1, None, 0, 0)  # PyAV was missing, or the sample's clips differ


class Description(NamedTuple):
    size: tuple[int | None, int | None]  # Nones if unknown, BROKEN if unreadable
    differing_sizes: dict[str, Size]  # by field, if the sample's images differ in size
    metadata: dict[str, Any]
    clip: Clip | None
    field_sizes: dict[str, Size | Clip]  # of arrays, and of pictures too if `main` is an array
    is_croppable: bool


def describe(sample: Sample, main: str | None, with_json: bool) -> Description:
    """Measures a sample and, if `with_json` is set, collects its JSON entries.

    `main` names the field that gives the sample its size: an array, or one of several images or
    clips that differ in size.
    """
    main = main and next(iter(fields_named(main, sample)), main)
    arrays = [n for n in sample if starts_with_its_size(n) or (n == main and is_array(n))]
    by_field = _sizes_of(arrays, sample, main)
    if main is None or not is_array(main):
        return _describe_pictures(sample, main, with_json, by_field)
    by_field |= _sizes_of([*image_fields(sample), *clip_fields(sample)], sample, main)
    try:
        size, metadata = by_field.get(main), _metadata(sample) if with_json else {}
    except BrokenSample:
        size, metadata = BROKEN, {}
    clip = size if isinstance(size, Clip) else None
    return Description(flat(size) if size else (None, None), {}, metadata, clip, by_field, False)


def _sizes_of(fields: Iterable[str], sample: Sample, main: str | None) -> dict[str, Size | Clip]:
    sizes: dict[str, Size | Clip] = {}
    for name in fields:
        try:
            sizes[name] = size_of_field(name, sample[name])
        except BrokenSample:
            sizes[name] = BROKEN
        except (AmbiguousSize, NeedsPyAV):  # such as an embedding, which has no height and width
            if name == main:
                raise
    return sizes


def size_of_field(name: str, data: bytes) -> Size | Clip:
    if is_array(name):
        return size_of_array(name, data)
    return probe(data) if is_clip(name, data) else upright_size(data)


def _describe_pictures(
    sample: Sample, main: str | None, with_json: bool, by_field: dict[str, Size | Clip]
) -> Description:
    differing: dict[str, Size] = {}
    clip = _clip_in(sample, main)
    try:
        sizes = sizes_of_images(sample)
        if len(set(sizes.values())) > 1:
            plain = _main_fields(sizes, main)
            size, differing = sizes[plain[0]] if len(plain) == 1 else None, sizes
        elif sizes:
            size = next(iter(sizes.values()))
        else:
            size = stated_size(sample) or (clip.size if clip and clip != UNPROBED_CLIP else None)
        metadata = _metadata(sample) if with_json else {}
    except BrokenSample:
        size, metadata = BROKEN, {}
    is_croppable = has_picture(sample)
    return Description(size or (None, None), differing, metadata, clip, by_field, is_croppable)


def _main_fields(fields: Collection[str], main: str | None) -> list[str]:
    """Returns `main` if it is among the fields, else the bare extensions: `jpg`, not `mask.png`."""
    return [main] if main is not None and main in fields else [f for f in fields if "." not in f]


def _clip_in(sample: Sample, main: str | None) -> Clip | None:
    fields = clip_fields(sample)
    if not fields and image_fields(sample):
        return None
    if len(fields) > 1 and (plain := _main_fields(fields, main)):
        sample = {name: sample[name] for name in plain}
    try:
        size = full_size(sample)
    except BrokenSample:
        return BROKEN_CLIP if fields else None
    except (NeedsPyAV, AmbiguousSize):
        return UNPROBED_CLIP
    return size if isinstance(size, Clip) else None


def _metadata(sample: Sample) -> dict[str, Any]:
    """Merges the entries of the sample's JSON members. If a key repeats, the first member wins."""
    entries: dict[str, Any] = {}
    for name in json_fields(sample):
        try:
            document = json_in(sample, name)
        except BrokenSample:
            if name == "json":
                raise
            continue  # a secondary JSON member may be unrelated to the wanted fields
        entries = document | entries if isinstance(document, dict) else entries
    return entries
