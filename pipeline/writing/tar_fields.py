"""Names the fields of a sample, which may have been a table's columns, as members of a tar."""

import re
from collections.abc import Sequence
from typing import Any

from PIL.Image import Image

from pipeline.base.errors import ArgumentError
from pipeline.base.sample import Sample, field_extension, field_names, file_columns_of
from pipeline.media.kinds import MEDIA_EXTENSIONS, extension_for
from pipeline.writing.file_formats import is_list_of_files
from pipeline.writing.values import has_encoding


def as_tar_sample(sample: Sample, has_columns: bool, fetched: Sequence[str]) -> Sample:
    """Names a sample's fields so that a tar can hold them. Those from a tar stay as they are.

    An embedded file gets its extension, and the plain values go into one JSON member.
    """
    fields: Sample = {"__key__": sample["__key__"]}
    plain = {}
    file_lists = [name for name, is_list in file_columns_of(sample).items() if is_list]
    for name in field_names(sample):
        value = [] if name in file_lists and sample[name] is None else sample[name]
        # Any other column may hold an empty list too, which belongs in the JSON.
        has_files = name in file_lists or name in fetched or not has_columns
        is_list = is_list_of_files(value) and (has_files or any(value))
        is_decoded = getattr(value, "ndim", 0) > 0 or isinstance(value, Image)
        if isinstance(value, bytes) or is_list or is_decoded or has_encoding(name):
            field = _field_for(name, value) if has_columns else name
            if field in fields:
                raise _same_name(field, sample)
            fields[field] = value
        elif value is not None or has_columns:
            plain[name] = value
    if plain:
        field = "json" if fields.get("json") is None else "columns.json"
        if fields.get(field) is not None:
            raise _same_name(field, sample)
        fields[field] = plain
    return fields


def _field_for(column: str, value: Any) -> str:
    field = re.sub(r"[/\0]", "_", column.lower())
    if isinstance(value, list):
        return field if has_encoding(field) else re.sub(r"[^\w-]", "_", field)
    has_extension = has_encoding(field) or field_extension(field) in MEDIA_EXTENSIONS
    extension = extension_for(value) if isinstance(value, bytes) and not has_extension else None
    return f"{field}.{extension}" if extension else field


def _same_name(field: str, sample: Sample) -> ArgumentError:
    return ArgumentError(
        f"Two fields of sample {sample['__key__']!r} would be written as {field}. Rename one."
    )
