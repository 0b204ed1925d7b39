"""Measures one sample for a sidecar, or for a scan that stands in for one."""

from collections.abc import Collection
from typing import Any, NamedTuple

from pipeline.base.errors import BrokenSample
from pipeline.base.sample import Sample
from pipeline.media import kinds
from pipeline.media.description import Description
from pipeline.media.image_lists import images_in
from pipeline.media.shape import AmbiguousSize, Shape
from pipeline.media.stated import json_fields, json_in
from pipeline.media.video.track import NeedsPyAV

# What a sidecar holds in place of a shape.
BROKEN = Shape(0, 0)
BROKEN_CLIP = Shape(0, 0, frames=0, is_clip=True)
UNPROBED_CLIP = Shape(0, 0, frames=-1, is_clip=True)  # PyAV was missing, or the clips differ


class SidecarRow(NamedTuple):
    """What a sidecar, or a scan, records about one sample."""

    size: tuple[int | None, int | None]  # Nones if it is unknown
    differing_sizes: dict[str, Shape]  # by field, if the sample's images differ in size
    clip: Shape | None
    field_sizes: dict[str, Shape]  # of arrays, and of pictures that the rest leave in doubt
    has_picture: bool
    image_names: str  # separated by slashes, which no field of a tar has
    metadata: dict[str, Any]
    why_broken: str  # if the size is BROKEN. A sidecar does not keep it.


def row_of(sample: Sample, main: str | None, with_json: bool) -> SidecarRow:
    """Measures a sample and, if `with_json` is set, collects its JSON entries.

    `main` names the field that gives the sample its size: an array, or one of several images or
    clips that differ in size.
    """
    if main:
        main = next(iter(kinds.fields_named(main, sample)), main)
    description = Description(sample)
    all_images = images_in(sample)
    field_sizes = _field_sizes(sample, all_images, main)
    is_sized_by_array = kinds.is_array(main)
    differing: dict[str, Shape] = {}
    why_broken = ""
    all_clips = [name for kind in kinds.CLIP_KINDS for name in kind.fields_in(sample)]
    clips = _main_fields(all_clips, main) or all_clips
    clip = None
    if not is_sized_by_array:
        clip = _clip_in(sample, clips)
        for name in all_clips:  # `size=` may name any of them
            if len(all_clips) > 1 or name not in kinds.VIDEO_EXTENSIONS:
                own = clip if clips == [name] else _clip_in(sample, [name])
                field_sizes[name] = own or BROKEN
    try:
        if is_sized_by_array:
            shape = field_sizes.get(main or "")
            clip = shape if shape and shape.is_clip else None
        else:
            images = description.by_field(kinds.IMAGE_KINDS)
            if len(set(images.values())) > 1:
                differing = images
                chosen = _main_fields(images, main)
                shape = images[chosen[0]] if len(chosen) == 1 else None
            else:
                shape = description.of_image() or description.stated(with_frames=False) or clip
        metadata = json_entries(sample) if with_json else {}
    except BrokenSample as error:
        shape, metadata, why_broken = BROKEN, {}, str(error)
        if is_sized_by_array:
            clip = None
    size = (None, None) if shape is None or shape == UNPROBED_CLIP else shape.size
    has_picture = not is_sized_by_array and description.holds_picture()
    names = "/".join(all_images)
    return SidecarRow(size, differing, clip, field_sizes, has_picture, names, metadata, why_broken)


def _field_sizes(sample: Sample, images: Sample, main: str | None) -> dict[str, Shape]:
    fields = [name for name in sample if kinds.is_array(name)]
    fields = [name for name in fields if name == main or kinds.has_header(name)]
    if kinds.is_array(main):
        for kind in kinds.IMAGE_KINDS + kinds.CLIP_KINDS:
            fields += kind.fields_in(sample)
    files = {name: sample[name] for name in fields}
    for name, data in images.items():  # those that do not count towards the sample's own size
        is_plain = name in kinds.IMAGE_EXTENSIONS
        if data and not is_plain and name not in kinds.IMAGE.fields_in(sample):
            files[name] = data
    shapes = {}
    for name, data in files.items():
        try:
            shapes[name] = kinds.kind_of(name, data, name in fields).measure(name, data)
        except BrokenSample:
            shapes[name] = BROKEN
        except (AmbiguousSize, NeedsPyAV):  # such as an embedding, which has no height and width
            if name == main:
                raise
    return shapes


def _main_fields(fields: Collection[str], main: str | None) -> list[str]:
    """Returns `main` if it is among the fields, else the bare extensions: `jpg`, not `mask.png`."""
    if main is not None and main in fields:
        return [main]
    return [name for name in fields if "." not in name]


def _clip_in(sample: Sample, fields: list[str]) -> Shape | None:
    """Measures the clips in these fields. Without any, the sample may state a length."""
    if fields:
        sample = {name: sample[name] for name in fields}
    elif any(kind.fields_in(sample) for kind in kinds.IMAGE_KINDS):
        return None
    try:
        shape = Description(sample).shape(with_frames=True)
    except BrokenSample:
        return BROKEN_CLIP if fields else None
    except (NeedsPyAV, AmbiguousSize):
        return UNPROBED_CLIP
    return shape if shape and shape.is_clip else None


def json_entries(sample: Sample) -> dict[str, Any]:
    """Merges the entries of the sample's JSON members. If a key repeats, the first member wins."""
    entries: dict[str, Any] = {}
    for name in json_fields(sample):
        try:
            document = json_in(sample, name)
        except BrokenSample:
            if name == "json":
                raise
            continue  # a secondary JSON member may be unrelated to the wanted fields
        if isinstance(document, dict):
            entries = document | entries
    return entries
