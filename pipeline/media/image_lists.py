"""Finds the images that a list holds, or that a pattern such as "ref*" matches."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from pipeline.base.errors import ArgumentError
from pipeline.base.sample import (
    Sample,
    address_of,
    field_extension,
    has_table_payload,
    is_reserved,
    label,
)
from pipeline.media.file_types import UNDECODABLE, UNDECODABLE_CLIPS, extension_of
from pipeline.media.image.signatures import START
from pipeline.media.kinds import IMAGE, IMAGE_EXTENSIONS, MEDIA_EXTENSIONS, extension_for

_ENTRY = re.compile(r"(.*)\[\d*\]", re.DOTALL)
_UNDECODABLE_IMAGES = UNDECODABLE.keys() - UNDECODABLE_CLIPS.keys()


def is_pattern(field: str) -> bool:
    return "*" in field or "?" in field


def field_of(name: str) -> str:
    """Returns the field that holds the image of this name. An entry of a list is `refs[0]`."""
    entry = _ENTRY.fullmatch(name)
    return entry[1] if entry else name


def images_in(sample: Sample) -> dict[str, bytes | None]:
    """Returns all encoded images by name, including broken ones. An empty list is `refs[]`."""
    images: dict[str, bytes | None] = {}
    for field, value in sample.items():
        if isinstance(value, bytes) and _is_image(sample, field):
            images[field] = value
        elif isinstance(value, list) and all(isinstance(own, bytes | None) for own in value):
            entries = {f"{field}[{at}]": data for at, data in enumerate(value)}
            images.update(entries or {f"{field}[]": None})
    return images


def _is_image(sample: Sample, field: str) -> bool:
    """A column, or a file that was fetched from one, has no extension to say what it should be."""
    stem, _, extension = field.rpartition(".")
    if extension in IMAGE_EXTENSIONS or START.match(sample[field]):
        return bool(IMAGE.fields_in({field: sample[field]}))  # unless it is a clip
    if extension in _UNDECODABLE_IMAGES:
        return True
    if extension == "bin":
        return isinstance(sample.get(stem), str)
    return not stem and has_table_payload(sample) and extension_for(sample[field]) is None


def select(field: str, names: Iterable[str]) -> list[str] | None:
    """Returns the names that `field` refers to, in natural order, or None if it is no list."""
    if is_pattern(field):
        found = [name for name in names if matches(field_of(name), field)]
    else:
        found = [name for name in names if name != field and field_of(name) == field]
        if not found:
            return None
    return sorted((name for name in found if not name.endswith("[]")), key=_natural_order)


def matches(name: str, pattern: str) -> bool:
    """A pattern may leave out the extension, and ignores case, as a tar's fields do."""
    if not is_pattern(pattern):
        return name == pattern
    return any(fnmatchcase(own.lower(), pattern.lower()) for own in (name, _stem(name)))


def _stem(name: str) -> str:
    has_extension = "." in name and field_extension(name) in IMAGE_EXTENSIONS
    return name.rpartition(".")[0] if has_extension else name


def _natural_order(name: str) -> list[Any]:
    parts: list[Any] = re.split(r"([0-9]+)", _stem(name))
    parts[1::2] = map(int, parts[1::2])
    return parts


def image_list(sample: Sample, field: str) -> dict[str, bytes | None] | None:
    """Returns the images by name, if `field` is a pattern or holds a list. Otherwise None."""
    value = sample.get(field, b"")
    if value is None and _holds_lists(sample, field):
        return {}
    if not (is_pattern(field) or isinstance(value, list)):
        return None
    images = images_in(sample)
    fetched = {name.rpartition(".")[0] for name in images}
    for name in sample:
        if name not in fetched and not is_reserved(name) and matches(name, field):
            _check_is_no_image(sample, name, is_pattern(field))
    names = select(field, images)
    return None if names is None else {name: images[name] for name in names}


def _holds_lists(sample: Sample, field: str) -> bool:
    """Whether a null stands for an empty list. In a joined table, it may be a missing row."""
    address = address_of(sample)
    if not address or field_extension(field) in MEDIA_EXTENSIONS:
        return False
    return bool(address[0].file_columns.get(field)) or field in address[0].origins


def _check_is_no_image(sample: Sample, name: str, may_be_text: bool) -> None:
    """Raises for an image that would be passed over, because it is a path or is decoded."""
    is_list = isinstance(sample[name], list)
    may_be_pixels = is_list or field_extension(name) in IMAGE_EXTENSIONS
    for value in sample[name] if is_list else [sample[name]]:
        if isinstance(value, str):
            is_image = extension_of(value.partition("?")[0]) in IMAGE_EXTENSIONS
            if is_image or "://" in value or not may_be_text:
                raise ArgumentError(
                    f"The {name} of {label(sample)} is not loaded. Put fetch() before this stage, "
                    "with a list of all columns of paths, or use a pattern that leaves it out."
                )
        elif may_be_pixels and (hasattr(value, "getbands") or hasattr(value, "shape")):
            raise ArgumentError(
                f"The {name} of {label(sample)} is decoded already, but this stage needs encoded "
                "images. Move it before the stage that decodes them."
            )
