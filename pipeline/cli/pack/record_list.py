"""Samples from a record list: each record's files, its caption, and itself as JSON."""

import json
import re
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from pipeline.cli.pack.columns import Columns, texts_in
from pipeline.cli.pack.item import UNKNOWN_EXTENSION, Item, Members
from pipeline.core.errors import ArgumentError, DataError, NotFound
from pipeline.core.sample import ShardPass, field_names
from pipeline.formats.kinds import extension_of
from pipeline.formats.lists.records import Record
from pipeline.storage.access import open_file
from pipeline.storage.location import Location, is_web, scheme_of

_FILES_LOOKED_FOR = 8  # before a column of names is taken to be just text


class RecordList:
    def __init__(self, source: Location, arguments: Namespace) -> None:
        self.source = source
        self.records, self._doubts = _read(source, arguments)
        self._columns = columns = Columns(self.records, source.name)
        self.paths = columns.for_paths(arguments.path_field)
        self._captions, self._unsure = columns.for_captions(arguments.caption_field, self.paths)
        self._further = [name for name in columns.of_files if self._holds_further_files(name)]

    def _holds_further_files(self, column: str) -> bool:
        """Not if it says where a file came from: a name that is gone, or a URL on another site."""
        if not self.paths or column == self.paths[0]:
            return False
        own = {_site(self.source.resolve(p)) for p in self._columns.texts[self.paths[0]]}
        files = map(self.source.resolve, self._columns.texts[column][:_FILES_LOOKED_FOR])
        return any(_site(file) in (*own, "") and _exists(file) for file in files)

    def check_captions_can_be_told(self) -> None:
        if self._unsure:
            raise ArgumentError(
                f"Cannot tell which column of {self.source.name} holds the captions. Name one of "
                f"{self._unsure} with --caption-field, or pass --caption-field '' if none does."
            )

    def file_of(self, number: int) -> Location:
        record = self.records[number]
        path = next((record[name] for name in self.paths if name in record), None)
        if not isinstance(path, str) or not path:
            raise ArgumentError(
                f"Record {number + 1} of {self.source.name} has no path among {list(record)}. "
                "Name the column with --path-field."
            )
        return self.source.resolve(path)

    def further_files(self, number: int) -> dict[str, str]:
        """By field: the column's name and the file's extension."""
        record, own, found = self.records[number], self.file_of(number).url, {}
        for column in self._further:
            name, value = re.sub(r"[^\w-]", "_", column.lower()), record.get(column)
            for at, file in enumerate(map(self.source.resolve, texts_in(value))):
                if file.url != own:
                    numbered = f"{name}_{at}" if isinstance(value, list) else name
                    found[f"{numbered}.{_extension(file)}"] = file.url
        return found

    def text_members(self, number: int) -> Members:
        """The record, and its caption if the list has captions. Of several, that is the first."""
        record = self.records[number]
        members: Members = {"json": json.dumps(_without_nan(record)).encode()}
        if self._captions:
            value = _without_nan(next((record[n] for n in self._captions if n in record), None))
            captions = texts_in(str(value) if type(value) in (int, float) else value)
            members["txt"] = "".join(captions[:1]).encode(errors="replace")
        return members

    def notes(self) -> Iterator[str]:
        yield from self._doubts
        if any(isinstance(r.get(name), list) for r in self.records for name in self._captions):
            yield "Of a list of captions, the first became the txt. All are in the json"
        if text := [c for c in self._columns.of_files if c not in (*self.paths, *self._further)]:
            yield f"The files in {text} are not at hand, so only their names are in the json"


def from_records(source: Location, arguments: Namespace) -> tuple[list[Item], list[str]]:
    listed, items = RecordList(source, arguments), []
    for number in range(len(listed.records)):
        file, texts = listed.file_of(number), listed.text_members(number)
        field = _extension(file)
        own = {f"file.{field}" if field in texts else field: file.url}
        items.append(Item(f"{number:09}", {**own, **listed.further_files(number), **texts}))
    listed.check_captions_can_be_told()
    return items, [*notes_on_captions(items), *listed.notes()]


def notes_on_captions(items: Sequence[Item]) -> list[str]:
    if not any("txt" in item.members for item in items):
        return ["The samples have no captions"]
    empty = sum(item.members.get("txt") == b"" for item in items)
    return [f"{empty} image(s) have no caption, and got an empty one"] * bool(empty)


def _read(source: Location, arguments: Namespace) -> tuple[list[Record], list[str]]:
    """The records, and what had to be guessed in reading them."""
    from pipeline.stages.reading.read_records import (
        read_records,
    )  # brings torch, which a folder needs not

    stage = read_records(
        arguments.fields, arguments.delimiter, quoting=arguments.quoting, header=arguments.header
    )
    with closing(stage.open_shard(source)) as shard, warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        try:
            samples = shard.samples(ShardPass("", (), 0), 0, 0)
            records = [{name: sample[name] for name in field_names(sample)} for sample in samples]
        except DataError as error:
            raise DataError(_with_flags(str(error))) from None
    return records, [_with_flags(str(d.message)) for d in doubts if d.category is UserWarning]


def _with_flags(message: str) -> str:
    """A message of `read_records`, with its arguments as the command line spells them."""
    message = re.sub(r"\b(quoting|header)=True", r"--\1", message)
    message = re.sub(r"\b(quoting|header)=False", r"--no-\1", message)
    return re.sub(r"\b(fields|delimiter)=(?!\w)", r"--\1", message)


def _extension(file: Location) -> str:
    extension = extension_of(file.name)
    return extension if extension.isalnum() and not extension.isdigit() else UNKNOWN_EXTENSION


def _site(file: Location) -> str:
    return file.name.split("/")[2] if is_web(file.url) else scheme_of(file.url)


def _exists(file: Location) -> bool:
    try:
        with closing(open_file(file)) as opened:
            return bool(opened.info)
    except NotFound:
        return False


def _without_nan(value: Any) -> Any:
    """JSON has no NaN, and other parsers than Python's refuse it."""
    if isinstance(value, dict):
        return {name: _without_nan(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [*map(_without_nan, value)]
    return None if value != value else value
