"""Collects the samples to pack from a folder or a record list, with notes for the user."""

from argparse import Namespace
from typing import NamedTuple

from pipeline.base.errors import DataError
from pipeline.formats.records.head import Given
from pipeline.stages.sources.folder.folder import Folder
from pipeline.stages.sources.folder.leftovers import note_on_missing_captions
from pipeline.stages.sources.folder.members import Members
from pipeline.stages.sources.folder.record_list import ListOptions, RecordList, records_in
from pipeline.storage.folders import is_folder
from pipeline.storage.location import Location

_WORDING = {
    "fields": "--fields",
    "delimiter": "--delimiter",
    "quoting": "--quoting",
    "no_quoting": "--no-quoting",
    "header": "--header",
    "no_header": "--no-header",
    "path_field": "--path-field",
    "caption_field": "--caption-field",
    "no_captions": "--caption-field ''",
}


class Item(NamedTuple):
    key: str
    members: Members


def items_in(source: Location, arguments: Namespace) -> tuple[list[Item], list[str]]:
    given = Given.of(
        arguments.fields, arguments.delimiter, arguments.quoting, arguments.header, _WORDING
    )
    options = ListOptions(given, arguments.path_field, arguments.caption_field)
    if is_folder(source.url, source.storage):
        items, notes = _from_folder(Folder(source, options), arguments.skip_unmatched)
    else:
        items, notes = _from_records(source, options)
    if not any("txt" in item.members for item in items):
        return items, ["The samples have no captions", *notes]
    empty = sum(item.members.get("txt") == b"" for item in items)
    return items, [*note_on_missing_captions(empty), *notes]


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
