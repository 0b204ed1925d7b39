"""Turns a record into a sample's members: its files, its caption, and the record as JSON."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from pipeline.core.errors import ArgumentError, NotFound
from pipeline.core.sample import is_reserved
from pipeline.formats.kinds import extension_of
from pipeline.formats.lists.head import Given
from pipeline.formats.lists.records import Record, RecordError
from pipeline.stages.reading.lists import open_list
from pipeline.stages.sources.loose.columns import Columns, bytes_in, texts_in
from pipeline.stages.sources.loose.members import UNKNOWN_EXTENSION, Members
from pipeline.storage.access import open_file
from pipeline.storage.location import Location
from pipeline.storage.urls import is_web, scheme_of

_FILES_LOOKED_FOR = 8  # if none of this many files exists, their column is treated as plain text
_as_strict_json = json.JSONEncoder(allow_nan=False).encode


class ListOptions(NamedTuple):
    """The user's options for a record list. None means that the value is detected."""

    given: Given = Given()
    path_field: str | None = None
    caption_field: str | None = None


def records_in(source: Location, given: Given, doubts: list[str]) -> Iterator[Record]:
    """Yields the list's records. Appends a note to `doubts` for each guess or omitted column."""
    with closing(open_file(source)) as file, (listed := open_list(file, given)).naming_the_place():
        record, left_out = None, set[str]()
        for _, _, record in listed.records(0, lambda why: doubts.append(f"{file.name}: {why}")):
            if "__" in "".join(record):
                left_out.update(filter(is_reserved, record))
                record = {name: value for name, value in record.items() if not is_reserved(name)}
            yield record
        if record is None:
            raise RecordError(0, "the list has no records")
        if left_out:
            doubts.append(f"{file.name}: left out {sorted(left_out)}. Rename them to keep them")


class RecordList:
    """A record list's columns and their roles. The constructor consumes `records` to find them."""

    def __init__(self, source: Location, records: Iterable[Record], options: ListOptions) -> None:
        self.source = source
        self.columns = columns = Columns(records, source.name)
        self.paths = columns.for_paths(options.path_field)
        self._captions, self._unsure = columns.for_captions(options.caption_field, self.paths)
        self._further = [name for name in columns.of_files if self._holds_further_files(name)]

    def _holds_further_files(self, column: str) -> bool:
        """Whether the column names extra files to load with each sample.

        A column of missing files, or of URLs on another site, only records where the data came
        from.
        """
        if not self.paths or column == self.paths[0]:
            return False
        own = {_site(self.source.resolve(p)) for p in self.columns.texts[self.paths[0]]}
        files = map(self.source.resolve, self.columns.texts[column][:_FILES_LOOKED_FOR])
        return any(_site(file) in (*own, "") and _exists(file) for file in files)

    def check_caption_column_is_known(self) -> None:
        if self._unsure:
            raise ArgumentError(
                f"Cannot tell which column of {self.source.name} holds the captions. Name one of "
                f"{self._unsure} with caption_field=, or pass caption_field='' if none does."
            )

    def file_of(self, record: Record, number: int) -> str | bytes:
        """Returns the record's main file: its path as written, or its bytes if it is embedded."""
        file = _first_of(self.paths, record)
        if isinstance(file, (str, bytes)) and file:
            return file
        raise ArgumentError(
            f"Record {number + 1} of {self.source.name} has no path among {list(record)}. "
            "Name the column with path_field=."
        )

    def member(self, file: str | bytes) -> tuple[str, str | bytes]:
        """Returns the file's extension, and either its URL or its bytes."""
        if isinstance(file, bytes):
            return UNKNOWN_EXTENSION, file
        location = self.source.resolve(file)
        extension = extension_of(location.name)
        is_valid = extension.isalnum() and not extension.isdigit()
        return extension if is_valid else UNKNOWN_EXTENSION, location.url

    def further_files(self, record: Record, own: str | bytes) -> Members:
        """Returns the record's files other than its main file `own`, each as `COLUMN.EXT`."""
        found: Members = {}
        for column in (*self._further, *self.columns.of_bytes):
            name, value = re.sub(r"[^\w-]", "_", column.lower()), record.get(column)
            files = bytes_in(value) or (texts_in(value) if column in self._further else [])
            for at, (extension, file) in enumerate(map(self.member, files)):
                # Compare embedded files by identity. Two cells may hold equal bytes, such as an
                # image and an edit that changed nothing.
                if file is not own and (isinstance(file, bytes) or file != self.member(own)[1]):
                    numbered = f"{name}_{at}" if isinstance(value, list) else name
                    found[f"{numbered}.{extension}"] = file
        return found

    def caption_of(self, record: Record) -> str:
        """Returns the record's caption. If the cell holds several, it returns the first."""
        value = _first_of(self._captions, record)
        captions = texts_in(str(value) if type(value) in (int, float) else value)
        return captions[0] if captions else ""

    def text_members(self, record: Record) -> Members:
        """Returns the record as `json`, and its caption as `txt` if the list has captions."""
        rest = {name: value for name, value in record.items() if not bytes_in(value)}
        members: Members = {"json": as_json(rest).encode()}
        if self._captions:
            members["txt"] = self.caption_of(record).encode(errors="replace")
        return members

    def notes(self) -> Iterator[str]:
        if self.columns.with_lists.intersection(self._captions):
            yield "Where a row has several captions, the first became the txt. All are in the json"
        if text := [c for c in self.columns.of_files if c not in (*self.paths, *self._further)]:
            yield f"The files in {text} were not found, so only their names are in the json"


def as_json(record: Record) -> str:
    try:
        return _as_strict_json(record)
    except (ValueError, TypeError):  # NaN, or one of Parquet's types, such as a date
        return json.dumps(_without_nan(record), default=str)


def _first_of(columns: list[str], record: Record) -> Any:
    for name in columns:
        if name in record:
            return record[name]
    return None


def _site(file: Location) -> str:
    return file.name.split("/")[2] if is_web(file.url) else scheme_of(file.url)


def _exists(file: Location) -> bool:
    try:
        with closing(open_file(file)) as opened:
            return bool(opened.info)
    except NotFound:
        return False


def _without_nan(value: Any) -> Any:
    """Replaces NaN with None, because JSON parsers other than Python's reject NaN."""
    if isinstance(value, dict):
        return {name: _without_nan(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [*map(_without_nan, value)]
    return None if value != value else value
