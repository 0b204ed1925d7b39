"""Collects the samples to pack from a folder or a record list, with notes for the user."""

import re
from argparse import Namespace
from typing import NamedTuple

from pipeline.base.errors import ArgumentError, DataError
from pipeline.formats.records.head import Given
from pipeline.stages.sources.folder.folder import Folder
from pipeline.stages.sources.folder.leftovers import note_on_missing_captions
from pipeline.stages.sources.folder.members import Members
from pipeline.stages.sources.folder.record_list import ListOptions, RecordList, records_in
from pipeline.storage.folders import is_folder
from pipeline.storage.location import Location


class Item(NamedTuple):
    key: str
    members: Members


def items_in(source: Location, arguments: Namespace) -> tuple[list[Item], list[str]]:
    try:
        given = Given.of(arguments.fields, arguments.delimiter, arguments.quoting, arguments.header)
        options = ListOptions(given, arguments.path_field, arguments.caption_field)
        if is_folder(source.url, source.storage):
            items, notes = _from_folder(Folder(source, options), arguments.skip_unmatched)
        else:
            items, notes = _from_records(source, options)
    except (DataError, ArgumentError) as error:
        raise type(error)(_with_flags(str(error))) from None
    if not any("txt" in item.members for item in items):
        return items, ["The samples have no captions", *map(_with_flags, notes)]
    empty = sum(item.members.get("txt") == b"" for item in items)
    return items, [*note_on_missing_captions(empty), *map(_with_flags, notes)]


def _from_folder(folder: Folder, skip_unmatched: bool) -> tuple[list[Item], list[str]]:
    if not skip_unmatched and (why := folder.leftovers.lost_captions()):
        raise DataError(f"{why}. To pack the rest anyway, pass --skip-unmatched.")
    items = [Item(folder.key(number), folder.members(number)) for number in range(len(folder))]
    return items, list(folder.leftovers.notes())


def _from_records(source: Location, options: ListOptions) -> tuple[list[Item], list[str]]:
    doubts: list[str] = []
    records = list(records_in(source, options.given, doubts))
    listed, items = RecordList(source, records, options), []
    for number, record in enumerate(records):
        file, texts = listed.file_of(record, number), listed.text_members(record)
        field, member = listed.member(file)
        own = {f"file.{field}" if field in texts else field: member}
        items.append(Item(f"{number:09}", {**own, **listed.further_files(record, file), **texts}))
    listed.check_caption_column_is_known()
    return items, [*doubts, *listed.notes()]


def _with_flags(message: str) -> str:
    """Rewrites the Python arguments in a message as command-line flags."""
    message = re.sub(r"\b(quoting|header)=True", r"--\1", message)
    message = re.sub(r"\b(quoting|header)=False", r"--no-\1", message)
    message = message.replace("caption_field=''", "--caption-field ''")
    message = re.sub(r"\b(caption|path)_field=(?!\w)", r"--\1-field", message)
    return re.sub(r"\b(fields|delimiter)=(?!\w)", r"--\1", message)
