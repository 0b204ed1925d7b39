"""What `pack` puts in each sample, from a folder or from a record list."""

import json
import posixpath
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.core.errors import ArgumentError, DataError
from pipeline.core.sample import Sample, Visit, field_names
from pipeline.formats.kinds import IMAGE_EXTENSIONS as EXTENSIONS
from pipeline.formats.tar_names import is_metadata
from pipeline.storage.location import Location

_PATH_FIELDS = ("img_path", "image_path", "image", "path", "file_name", "filename", "filepath")
_CAPTION_FIELDS = ("prompt", "caption", "text", "txt")


class Item(NamedTuple):
    key: str
    members: dict[str, str | bytes]  # by extension: a URL to read, or the bytes themselves


def _extension(path: str) -> str:
    return posixpath.splitext(path)[1][1:].lower()


def from_folder(folder: str, files: Sequence[str]) -> tuple[list[Item], list[str]]:
    """Each image with the files that share its name, and notes on what did not fit."""
    images = [file for file in files if _extension(file) in EXTENSIONS and "__MACOSX/" not in file]
    if not images:
        raise DataError(f"{folder} holds no images")
    companions: dict[str, dict[str, str | bytes]] = defaultdict(dict)
    for file in files:
        if (extension := _extension(file)) and extension not in EXTENSIONS:
            companions[posixpath.splitext(file)[0]][extension] = file
    items, uses, uncaptioned = [], Counter[str](), 0
    left_out = set(files) - set(images)
    for image in images:
        stem = posixpath.splitext(image)[0]
        members = companions[stem] | companions[image]  # cat.txt, or cat.jpg.txt
        left_out.difference_update(members.values())
        if "txt" not in members:
            uncaptioned += "caption" not in members
            members["txt"] = members.pop("caption", b"")
        # A key ends at the first dot, and one like __x__ is taken for metadata.
        key = stem[len(folder) :].lstrip("/").replace(".", "_")
        key = f"x{key}" if is_metadata(key) else key
        while uses[key]:
            key += "_"
        uses[key] += 1
        items.append(Item(key, {_extension(image): image, **members}))
    notes = [f"{uncaptioned} image(s) have no caption, and got an empty one"] * bool(uncaptioned)
    if left_out:
        notes.append(f"Left out {len(left_out)} file(s) of no image, such as {min(left_out)}")
    return items, notes


def from_records(source: Location, arguments: Namespace) -> list[Item]:
    from pipeline.stages.read_records import read_records  # brings torch, which a folder needs not

    shard = read_records(arguments.fields, arguments.delimiter).open_shard(source)
    items = []
    for number, record in enumerate(shard.samples(Visit("", (), 0), 0, 0)):
        path = record.get(_column(record, arguments.path_field, _PATH_FIELDS) or "")
        if not isinstance(path, str) or not _extension(path):
            raise ArgumentError(
                f"Record {number + 1} of {source.name} has no path with an extension among "
                f"{field_names(record)}. Name the column with --path-field."
            )
        location = source.resolve(path)
        fields = {name: record[name] for name in field_names(record)}
        members: dict[str, str | bytes] = {_extension(location.name): location.url}
        members["json"] = json.dumps(fields).encode()
        if caption := _column(record, arguments.caption_field, _CAPTION_FIELDS):
            members["txt"] = str(record[caption] or "").encode(errors="replace")
        items.append(Item(f"{number:09}", members))
    return items


def _column(record: Sample, given: str | None, usual: Sequence[str]) -> str | None:
    if given is not None and given not in record:
        raise ArgumentError(f"The list has no column {given!r}, only {field_names(record)}")
    return given or next((name for name in usual if name in record), None)
