"""Opens a record list, in a text format or Parquet.

This module must not import torch, so that `pack` starts quickly.
"""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice, repeat
from threading import Event
from typing import Any
from urllib.parse import unquote

from pipeline.base.errors import DataError
from pipeline.base.limits import TABLE_BYTES
from pipeline.base.text import encoding_of, split_lines, within_expansion
from pipeline.base.threads import lazy
from pipeline.formats.records.detection import Given, detect_format
from pipeline.formats.records.json_document import JSON_START, as_json_lines
from pipeline.formats.records.parquet import Choose, Parquet, is_parquet
from pipeline.formats.records.partitions import partitions_of
from pipeline.formats.records.records import Record, RecordError, columns_for, spellings
from pipeline.formats.records.text_list import Doubt, ListFormat
from pipeline.formats.tar.header import has_magic
from pipeline.media.file_types import other_kind
from pipeline.storage.access import in_memory
from pipeline.storage.file import File, InlineFile
from pipeline.storage.reads.content import Content, Span
from pipeline.storage.reads.planned import planned_reads
from pipeline.storage.reads.windows import HeldWindow
from pipeline.storage.receipts import was_written_empty
from pipeline.storage.urls import is_web, local_path

# A Parquet slice of up to this many rows is fetched in requests of up to this many bytes.
_SLICE_ROWS, _SLICE_BYTES = 128, 16 << 20


def open_list(
    file: File, given: Given, choose: Choose | None = None, text_partitions: Collection[str] = ()
) -> "OpenList":
    """Detects the list's format and opens it.

    For Parquet, `choose` selects the columns in place of `given.fields`. `text_partitions` are the
    columns of its folders that stay text, even if they look like numbers.
    """
    content = Content(file)
    head = next(content.chunks(), b"")
    if file.info.size == 0 and was_written_empty(file.location):
        return JsonList(InlineFile(replace(file.location, content=b"")), given, "utf-8")
    if is_parquet(head):
        if not content.is_seekable or file.info.size < 0:
            file = in_memory(file, TABLE_BYTES)
        partitions = partitions_of(path_in(file.name), text_partitions)
        return ParquetList(file, choose or partial(_columns, file.name, given.fields), partitions)
    if has_magic(head):
        raise DataError(f"{file.name} is a tar, not a list. Read it with read_tars().")
    what = other_kind(head)
    if what:
        raise DataError(f"{file.name} is not a list of records: it is {what}.")
    encoding = encoding_of(head)
    if encoding == "utf-8" and b"\0" in head[:16]:
        raise DataError(
            f"{file.name} is not UTF-8 text or Parquet: it begins with {head[:16]!r}. Save it as "
            "CSV, JSON Lines or Parquet."
        )
    listed = TextList(file, given, encoding)
    if JSON_START.match(head.decode(encoding, "ignore")):
        lines = as_json_lines(listed.chunks(), file.name, given.fields or ())
        if lines is not None:
            return JsonList(InlineFile(replace(file.location, content=lines)), given, "utf-8")
    return listed


def path_in(url: str) -> str:
    return unquote(url.partition("?")[0]) if is_web(url) else local_path(url) or url


def _columns(name: str, fields: Sequence[str] | None, present: list[str]) -> dict[str, str]:
    wanted = zip(fields or present, fields or spellings(tuple(present), None), strict=True)
    return columns_for(name, present, dict(wanted))


def _recoded(encoding: str, url: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from map(str.encode, codecs.iterdecode(chunks, encoding))
    except UnicodeError as error:
        raise DataError(f"{url} starts like {encoding}, but is not: {error}") from None


class OpenList(ABC):
    file: File
    has_bytes = False  # whether its cells can hold embedded files

    @abstractmethod
    def records(self, offset: int, doubt: Doubt | None = None) -> Iterator[tuple[int, int, Record]]:
        """Yields (offset, length, record) from `offset` on. `doubt` is given any warning."""

    @abstractmethod
    def records_at(self, spans: Sequence[Span]) -> Iterator[Record]:
        """Yields the records at these spans, which are sorted and distinct."""

    @abstractmethod
    def reopened(self, file: File) -> "OpenList":
        """Returns another reader of the list, which shares what this one has parsed so far."""

    @abstractmethod
    def place(self, offset: int) -> str:
        """Returns the position for a message, such as "line 3". It counts from 1."""

    @contextmanager
    def naming_the_place(self) -> Iterator[None]:
        """Turns a RecordError into a DataError that names the file and the line or row."""
        try:
            yield
        except RecordError as error:
            place = f"{self.file.name}, {self.place(error.offset)}"
            raise DataError(f"{place}: {error}{self.file.location.trail}") from None


class TextList(OpenList):
    def __init__(self, file: File, given: Given, encoding: str) -> None:
        self.file = file
        self._given = given
        self._encoding = encoding
        self.is_recoded = not encoding.startswith("utf-8")  # its offsets then count UTF-8 bytes
        recode = partial(_recoded, encoding, file.name) if self.is_recoded else None
        self.content = Content(file, recode)
        self.held: HeldWindow | None = None  # a slice, from which `lines` then reads
        self._is_in_order = Event()  # shared by the readers of all slices

    def reopened(self, file: File) -> "TextList":
        twin = type(self)(file, self._given, self._encoding)
        twin.list_format = self.list_format
        twin._is_in_order = self._is_in_order
        return twin

    def chunks(self, offset: int = 0) -> Iterator[bytes]:
        chunks = (self.held or self.content).chunks(offset)
        if not self.content.is_verbatim:
            chunks = within_expansion(chunks, self.file.info.size, self.file.name)
        return chunks

    def lines(self, offset: int = 0) -> Iterator[bytes]:
        return split_lines(self.chunks(offset), self.file.name)

    @lazy
    def list_format(self) -> ListFormat:
        return detect_format(self.lines(), self._given)

    def records(self, offset: int, doubt: Doubt | None = None) -> Iterator[tuple[int, int, Record]]:
        start = max(offset, self.list_format.start)
        lines = self.lines(start)
        first = list(islice(lines, 1))
        self._check_column_order(first)
        yield from self.list_format.records(chain(first, lines), start, doubt)

    def _check_column_order(self, lines: list[bytes]) -> None:
        """Looks for a second header, which a slice or a resume may have started below.

        That takes the whole list, so it is done once, and only if the first line looks reordered.
        """
        list_format = self.list_format
        if lines and not self._is_in_order.is_set() and list_format.may_be_reordered(lines[0]):
            every = split_lines(self.content.chunks(list_format.start), self.file.name)
            for _ in list_format.records(every, list_format.start):
                pass
            self._is_in_order.set()

    def records_at(self, spans: Sequence[Span]) -> Iterator[Record]:
        list_format = self.list_format
        for (offset, _), data in zip(spans, self.content.read_spans(spans), strict=True):
            lines = data.splitlines(keepends=True)
            self._check_column_order(lines)
            found = list(list_format.records(lines, offset))
            if len(found) != 1:
                raise RecordError(offset, "the saved record is no longer at this position")
            _, _, record = found[0]
            yield record

    def place(self, offset: int) -> str:
        # Lines are counted on demand, because a resumed reader knows only its byte offset.
        number, end = 1, 0
        for line in split_lines(self.content.chunks(), self.file.name):
            end += len(line)
            if end > offset:
                break
            number += 1
        return f"line {number}"


class JsonList(TextList):
    """A list that was one JSON value. Its `file` is a copy in memory, as JSON Lines."""

    def reopened(self, file: File) -> TextList:
        return super().reopened(self.file)

    @lazy
    def list_format(self) -> ListFormat:
        return ListFormat(0, self._given.fields)

    def place(self, offset: int) -> str:
        return super().place(offset).replace("line", "entry")


class ParquetList(OpenList):
    """A Parquet file. The offset of a row is its row number, and its length is 1."""

    def __init__(self, file: File, choose: Choose, partitions: Mapping[str, Any]) -> None:
        self.file = file
        plan = partial(planned_reads, file)
        self.parquet = Parquet(file.name, file.info.size, plan, choose, partitions)
        self.has_bytes = self.parquet.has_bytes

    def records(self, offset: int, doubt: Doubt | None = None) -> Iterator[tuple[int, int, Record]]:
        return zip(count(offset), repeat(1), self.parquet.records(offset))

    def reopened(self, file: File) -> "ParquetList":
        twin = copy(self)
        if not isinstance(self.file, InlineFile):  # a copy in memory stays open
            twin.file = file
        twin.parquet = self.parquet.reopened(partial(planned_reads, twin.file))
        return twin

    def records_in(self, start: int, stop: int) -> Iterator[tuple[int, int, Record]]:
        parquet = self.parquet
        if stop - start <= _SLICE_ROWS:  # few rows, so fetch their row group in one request
            parquet = parquet.reopened(partial(planned_reads, self.file, piece_bytes=_SLICE_BYTES))
        return zip(count(start), repeat(1), parquet.records(start, stop))

    def records_at(self, spans: Sequence[Span]) -> Iterator[Record]:
        return self.parquet.records_at([row for row, _ in spans])

    def place(self, offset: int) -> str:
        return f"row {offset + 1}"
