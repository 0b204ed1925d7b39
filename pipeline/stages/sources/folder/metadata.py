"""The metadata files of a Hugging Face image folder, whose rows describe its images."""

import json
import posixpath
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec

from pipeline.base.errors import DataError
from pipeline.base.packed_strings import PackedStrings
from pipeline.formats.records.records import Record
from pipeline.media.file_types import extension_of
from pipeline.media.kinds import ARRAY_EXTENSIONS, PICTURE_EXTENSIONS
from pipeline.stages.sources.folder.members import Members
from pipeline.stages.sources.folder.record_members import (
    ListOptions,
    RecordMembers,
    as_json,
    records_in,
)
from pipeline.stages.sources.folder.second_look import says_nothing
from pipeline.storage.location import Location
from pipeline.storage.reach import OutOfReach
from pipeline.storage.spellings import spellings_of
from pipeline.storage.urls import beside, redacted

NO_ROW = -1
_parse = json.JSONDecoder().raw_decode  # twice as fast as `loads` on short rows


def _metadata_among(names: Sequence[str]) -> Iterator[int]:
    # Without pyarrow, a metadata.parquet is reported as a leftover file that may hold captions.
    kinds = ("jsonl", "csv", "parquet") if find_spec("pyarrow") else ("jsonl", "csv")
    known = tuple(f"metadata.{kind}" for kind in kinds)
    for number, name in enumerate(names):
        if name.lower().endswith(known) and posixpath.basename(name).lower() in known:
            yield number


def _may_be_sample(file: str) -> bool:
    extension = extension_of(file)
    return extension in PICTURE_EXTENSIONS or extension in ARRAY_EXTENSIONS or says_nothing(file)


class MetadataRows:
    """The rows of all metadata files, numbered consecutively and stored as JSON text."""

    def __init__(self) -> None:
        self.texts = PackedStrings()
        self.lists: list[RecordMembers] = []
        self._firsts: list[int] = []  # each list's first row

    def read(
        self, folder: Location, name: str, options: ListOptions, doubts: list[str]
    ) -> RecordMembers:
        source = Location(folder.url + name, folder.storage)

        def kept() -> Iterator[Record]:
            for record in records_in(source, options.given, doubts):
                self.texts.append(as_json(record))
                yield record

        self._firsts.append(len(self.texts))
        listed = RecordMembers(source, kept(), options, folder.url)
        self.lists.append(listed)
        embedded = listed.columns.of_bytes
        if embedded:
            raise DataError(f"{source.name} has bytes in {embedded}. Read it with read_records().")
        return listed

    def record(self, row: int) -> Record:
        record: Record = _parse(self.texts[row])[0]
        return record

    def list_of(self, row: int) -> RecordMembers:
        return self.lists[bisect_right(self._firsts, row) - 1]

    def add_to(self, files: Members, row: int) -> Members:
        """Returns `files` with the members that the row adds.

        A caption file takes precedence over the row's caption, which stays available in `json`.
        """
        listed, record = self.list_of(row), self.record(row)
        added = listed.further_files(record) | listed.text_members(record)
        caption = added.pop("txt", b"")
        members = dict(files)
        if listed.main_file(record) is None:  # the first file only gives the sample its name
            del members[next(iter(files))]
        for field, member in added.items():
            members[f"metadata.{field}" if field in members else field] = member
        members.setdefault("txt", caption)
        return members


class Metadata:
    """Matches metadata rows to files. A file's number is its position in the sorted `names`."""

    def __init__(self, folder: Location, names: Sequence[str], options: ListOptions) -> None:
        self.rows = MetadataRows()
        self.notes: list[str] = []
        self.own_files: set[int] = set()  # the numbers of the metadata files
        self.is_further = bytearray(len(names))  # by file: a row names it as an extra file
        self.has_caption = bytearray()  # by row
        self.unmatched: list[str] = []  # for each such row, its list and its path
        self._names = names
        self._start = beside(folder.url, "x")[:-1]  # of the URL of every file in the folder
        # Each file's rows form a linked list, from its last row backwards.
        self._last_row = array("i", [NO_ROW]) * len(names)
        self._row_before = array("i")
        for number in _metadata_among(names):
            first = len(self.rows.texts)
            doubts: list[str] = []
            listed = self.rows.read(folder, names[number], options, doubts)
            count = len(self.rows.texts) - first
            self.has_caption += bytes(count)
            self._row_before += array("i", [NO_ROW]) * count
            if listed.has_files:
                self.own_files.add(number)
                self.notes += (*doubts, *listed.notes())
                self._match(listed, names[number][: names[number].rfind("/") + 1], first)

    def _match(self, listed: RecordMembers, within: str, first: int) -> None:
        for row in range(first, len(self.rows.texts)):
            record = self.rows.record(row)
            path = listed.first_path(record, row - first)
            image = self._number_of(within + path)  # the fast path, for a plain name
            if image is None:
                with suppress(OutOfReach):  # the row then matches no image
                    image = self._number_at(listed.source.resolve(path).url)
            if image is None or not _may_be_sample(self._names[image]):
                self.unmatched.append(f"{listed.source.name} for {redacted(path)}")
                continue
            self._row_before[row] = self._last_row[image]
            self._last_row[image] = row
            self.has_caption[row] = bool(listed.caption_of(record))
            for further in listed.further_files(record).values():
                number = self._number_at(str(further))
                if number is not None:
                    self.is_further[number] = True

    def _number_of(self, name: str) -> int | None:
        number = bisect_left(self._names, name)
        return number if number < len(self._names) and self._names[number] == name else None

    def _number_at(self, url: str) -> int | None:
        for spelling in spellings_of(url):
            if spelling.startswith(self._start):
                number = self._number_of(spelling.removeprefix(self._start))
                if number is not None:
                    return number
        return None

    def rows_of(self, number: int) -> list[int]:
        rows, row = [], self._last_row[number]
        while row != NO_ROW:
            rows.append(row)
            row = self._row_before[row]
        return rows[::-1]
