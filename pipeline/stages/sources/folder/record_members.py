"""Turns the rows of a record list into the members of samples, for `files` and `pack`."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pipeline.base.errors import ArgumentError, DataError
from pipeline.base.sample import WINDOW, is_reserved
from pipeline.formats.records.detection import Given
from pipeline.formats.records.records import Record, RecordError
from pipeline.formats.tar.list_members import as_members
from pipeline.media.file_types import extension_named
from pipeline.media.video.time_window import is_set
from pipeline.stages.reading.lists import ParquetList, open_list
from pipeline.stages.sources.folder.columns import ColumnRoles, bytes_in, texts_in
from pipeline.stages.sources.folder.members import UNKNOWN_EXTENSION, Members, as_field_name
from pipeline.storage.access import exists, open_file
from pipeline.storage.location import Location
from pipeline.storage.reach import OutOfReach
from pipeline.storage.spellings import spellings_of
from pipeline.storage.urls import LOCAL, beside, scheme_of, site_of, unsigned

_FILES_LOOKED_FOR = 8  # if none of this many files exists, their column is treated as plain text
_as_strict_json = json.JSONEncoder(allow_nan=False).encode


class ListOptions(NamedTuple):
    """The user's options for a record list or a folder. None means that the value is detected."""

    given: Given = Given()
    path_field: str | None = None
    caption_field: str | None = None
    skip_unmatched: bool = False
    all_images: bool = False
    kohya_repeats: bool = False


def records_in(source: Location, given: Given, doubts: list[str]) -> Iterator[Record]:
    """Yields the list's records. Appends a note to `doubts` for each guess or omitted column."""
    record = None
    left_out: set[str] = set()
    failed = 0
    with closing(open_file(source)) as file:
        listed = open_list(file, given)
        download = listed.parquet.download_field() if isinstance(listed, ParquetList) else None
        with listed.naming_the_place():
            for _, _, record in listed.records(0, lambda why: doubts.append(f"{file.name}: {why}")):
                if download and not record[download]:
                    failed += 1
                    continue
                if "__" in "".join(record):
                    if is_set(record.get(WINDOW)):
                        raise DataError(
                            f"{file.name} has a __window__, which files() and pack cannot keep. "
                            "Read the list with read_records() and fetch()."
                        )
                    left_out.update(filter(is_reserved, record))
                    record = {name: cell for name, cell in record.items() if name not in left_out}
                yield record
            if record is None:
                raise RecordError(0, "the list has no records")
    if failed:
        doubts.append(f"{file.name}: left out {failed:,} row(s) whose download failed")
    if left_out:
        doubts.append(f"{file.name}: left out {sorted(left_out)}. Rename them to keep them")


class RecordMembers:
    """A record list's columns and their roles. The constructor consumes `records` to find them.

    `folder` is the folder that a metadata file describes.
    """

    def __init__(
        self,
        source: Location,
        records: Iterable[Record],
        options: ListOptions,
        folder: str | None = None,
    ) -> None:
        self.source = source
        self._folder = folder or beside(source.url, ".")
        self._may_name_web = folder is None
        self.columns = columns = ColumnRoles(records, source.name)
        self.paths = columns.for_paths(options.path_field)
        self._captions, self._unsure = columns.for_captions(options.caption_field, self.paths)
        self._named = set(options.given.fields or ())  # the columns that the user asked for
        if options.path_field is not None:
            self._named.update(self.paths)
        self._further = [name for name in columns.of_files if self._holds_further_files(name)]
        # Where no column is the main one, several are equals, such as an input and an output.
        self.has_files = bool(self.paths) or len(self._further + columns.of_pictures) > 1
        if not self.has_files:
            self._further = []

    def _locate(self, path: str, column: str) -> Location:
        if column in self._named:
            return self.source.resolve(path)
        return self.source.resolve(path, within=self._folder, or_web=self._may_name_web)

    def _holds_further_files(self, column: str) -> bool:
        """Whether the column names extra files to load with each sample.

        A column of missing files, or of files in some other place, only records where the data came
        from.
        """
        if column in self.paths[:1]:
            return False
        sites = {LOCAL}
        main_paths = self.columns.texts[self.paths[0]] if self.paths else [""]
        for path in main_paths:
            sites.add(site_of(path if scheme_of(path) else self.source.url))
        for path in self.columns.texts[column][:_FILES_LOOKED_FOR]:
            if scheme_of(path) and site_of(path) not in sites:
                continue
            with suppress(OutOfReach):
                if _exists(self._locate(path, column)):
                    return True
        return False

    def check_caption_column_is_known(self) -> None:
        if self._unsure:
            raise ArgumentError(
                f"Cannot tell which column of {self.source.name} holds the captions. Name one of "
                f"{self._unsure} with caption_field= (--caption-field), or pass '' if none does."
            )

    def main_file(self, record: Record) -> str | bytes | None:
        """Returns its path as written, or its bytes. A list or a pair of files has no main one."""
        file = _first_of(self.paths, record)
        return file if isinstance(file, (str, bytes)) and file else None

    def first_path(self, record: Record, number: int) -> str:
        """Returns the path of the main file, or else of the record's first file."""
        if self.paths:
            cells = [_first_of(self.paths, record)]
        else:
            cells = [record.get(column) for column in self._further]
        for cell in cells:
            for path in texts_in(cell):
                return path
        raise self._no_path(record, number)

    def files_of(self, record: Record, number: int) -> Members:
        """Returns all the record's files. The main one comes first, as its bare extension."""
        main, further = self.main_file(record), self.further_files(record)
        if main is not None:
            extension, file = self._member(main)
            is_taken = extension == "json" or (extension == "txt" and self._captions)
            return {f"file.{extension}" if is_taken else extension: file, **further}
        is_list = isinstance(_first_of(self.paths, record), list)
        if not (further and self.has_files) or (self.paths and not is_list):
            raise self._no_path(record, number)
        return further

    def _no_path(self, record: Record, number: int) -> ArgumentError:
        return ArgumentError(
            f"Record {number + 1} of {self.source.name} has no path among {list(record)}. "
            "In pack, name its column with --path-field."
        )

    def _member(self, file: str | bytes, column: str | None = None) -> tuple[str, str | bytes]:
        """Returns the file's extension, and either its URL or its bytes.

        The default for `column` is the column of main files.
        """
        if isinstance(file, bytes):
            return UNKNOWN_EXTENSION, file
        try:
            location = self._locate(file, column or self.paths[0])
        except OutOfReach as error:
            if column or self.paths[0] in self._named:
                raise
            raise OutOfReach(f"{error} Or, in pack, name its column with --path-field.") from None
        return extension_named(location.name) or UNKNOWN_EXTENSION, location.url

    def further_files(self, record: Record) -> Members:
        """Returns the files other than the main one, as `COLUMN.EXT` or as a list's members."""
        main = self.main_file(record)
        found: Members = {}
        for column in dict.fromkeys((*self.paths[:1], *self._further, *self.columns.of_bytes)):
            name = as_field_name(column)
            cell = record.get(column)
            if cell is None and column in self.columns.of_lists and column not in self.paths:
                cell = []
            if isinstance(cell, list):
                entries = []
                for entry in cell:
                    is_file = bytes_in(entry) or texts_in(entry)
                    entries.append(self._member(entry, column) if is_file else None)
                found |= as_members(name, entries)
            # Compare embedded files by identity. Two cells may hold equal bytes, such as an image
            # and an edit that changed nothing.
            elif isinstance(cell, bytes) and cell is not main:
                found[f"{name}.{UNKNOWN_EXTENSION}"] = cell
            elif column in self._further and texts_in(cell):
                extension, url = self._member(record[column], column)
                if main is None or url != self._member(main)[1]:
                    found[f"{name}.{extension}"] = url
        return found

    def caption_of(self, record: Record) -> str:
        """Returns the record's caption. If the cell holds several, it returns the first."""
        value = _first_of(self._captions, record)
        captions = texts_in(str(value) if type(value) in (int, float) else value)
        return captions[0] if captions else ""

    def text_members(self, record: Record) -> Members:
        """Returns the record as `json`, and its caption as `txt` if the list has captions."""
        rest = {name: value for name, value in record.items() if not bytes_in(value)}
        text = as_json(rest)
        if "://" in text:  # samples get copied and shared, so they must not hold credentials
            text = as_json(_with_values(rest, _unsigned))
        members: Members = {"json": text.encode()}
        if self._captions:
            members["txt"] = self.caption_of(record).encode(errors="replace")
        return members

    def notes(self) -> Iterator[str]:
        unread = [c for c in self.columns.of_files if c not in (*self.paths, *self._further)]
        if unread:
            yield (
                f"The files in {unread} are outside the dataset or missing, so only their names "
                "are in the json. To read those outside, add their folder to storage['trusted']"
            )


def _exists(location: Location) -> bool:
    return any(exists(replace(location, url=url)) for url in spellings_of(location.url))


def as_json(record: Record) -> str:
    try:
        return _as_strict_json(record)
    except (ValueError, TypeError):  # NaN, or one of Parquet's types, such as a date
        return json.dumps(_with_values(record, _without_nan), default=str)


def _first_of(columns: list[str], record: Record) -> Any:
    for name in columns:
        if name in record:
            return record[name]
    return None


def _with_values(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to every value in nested dicts and lists."""
    if isinstance(value, dict):
        return {name: _with_values(entry, change) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_with_values(entry, change) for entry in value]
    return change(value)


def _without_nan(value: Any) -> Any:
    """Replaces NaN with None, because JSON parsers other than Python's reject NaN."""
    return None if value != value else value


def _unsigned(value: Any) -> Any:
    return unsigned(value) if isinstance(value, str) and scheme_of(value.lstrip()) else value
