"""Detects a joined table's format, and opens it."""

import marshal
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

from pipeline.base.errors import DataError
from pipeline.base.limits import TABLE_BYTES, TABLE_ROWS, check_expansion
from pipeline.base.sample import WINDOW, Sample, is_reserved, payload_bytes
from pipeline.base.seeds import digest
from pipeline.formats.records.detection import Given
from pipeline.formats.records.parquet import is_parquet
from pipeline.formats.records.records import (
    SIDES,
    Record,
    RecordError,
    as_side,
    columns_for,
    spellings,
)
from pipeline.formats.records.text_list import json_objects
from pipeline.formats.tar.header import has_magic
from pipeline.stages.joining.large_tar import LargeTar
from pipeline.stages.joining.table import KEY, HeldTable, Table, sample_place
from pipeline.stages.reading.lists import ParquetList, TextList, open_list
from pipeline.storage.access import in_memory, open_file
from pipeline.storage.file import File
from pipeline.storage.location import Location
from pipeline.storage.reads.content import Content

T = TypeVar("T")
Columns = dict[str, Sequence[Any]]

_SMALL_BYTES = 8 << 20  # a table up to this size is read whole, in any format
_FIRST_BYTES = 2 << 20  # a typical table then needs only one request


class Wanted(NamedTuple):
    """The key column and the other columns that the user asked for."""

    on: str
    fields: Mapping[str, str] | None  # {column: field}, or None for all columns
    partitions: Collection[str] = ()  # of the shard, which the table's name only repeats

    def columns(self, table: str, present: Sequence[str]) -> dict[str, str]:
        """Returns {field: column} for the wanted fields, and for KEY."""
        on = columns_for(table, present, {self.on: KEY})
        fields = self.fields
        if fields is None:
            names = zip(present, spellings(tuple(present), None), strict=True)
            fields = {own: name for own, name in names if own != on[KEY] and may_be_joined(own)}
        return on | columns_for(table, present, fields)


def may_be_joined(field: str) -> bool:
    return field == WINDOW or not is_reserved(field)


def open_table(location: Location, wanted: Wanted) -> Table:
    file = open_file(location, _FIRST_BYTES)
    size, tag, head = file.info
    table: Table
    if size > _SMALL_BYTES and file.has_ranges and (has_magic(head) or is_parquet(head)):
        # Of a large Parquet file, only the wanted columns are read.
        table = LargeTar(file, wanted.fields) if has_magic(head) else _held(file, wanted)
        table.version = digest(size, tag, crc32(head))[:8]
        return table
    with closing(file):
        whole = in_memory(file, TABLE_BYTES)
    table = _held(whole, wanted)
    table.version = whole.info.tag
    return table


def _held(file: File, wanted: Wanted) -> HeldTable:
    if not any(file.info.head):  # an empty tar is all zeros
        return _from_columns(file.name, {}, wanted, str)
    if has_magic(file.info.head):
        columns = _as_columns(_within_limit(file.name, _sharing_members(file)), file)
        return _from_columns(file.name, columns, wanted._replace(on=KEY), sample_place, is_tar=True)
    # In a text list, the line that names the key column is the header.
    listed = open_list(file, Given((wanted.on,)), partial(wanted.columns, file.name))
    with listed.naming_the_place():
        if isinstance(listed, TextList):
            return _from_text(listed, wanted)
        assert isinstance(listed, ParquetList)
        TABLE_ROWS.check(listed.parquet.num_rows, f"The rows of {file.name}")
        columns = listed.parquet.columns()
        if not columns:
            return _from_columns(file.name, {}, wanted, str)
        if wanted.fields is None:
            for name in listed.parquet.constants.keys() & wanted.partitions:
                del columns[name]
        return HeldTable(file.name, columns, listed.place, listed.has_bytes)


def _from_text(listed: TextList, wanted: Wanted) -> HeldTable:
    name = listed.file.name
    texts = (line.decode(errors="replace").strip("\ufeff \t\r\n") for line in listed.lines())
    first = next(filter(None, texts), "")
    if not first:
        return _from_columns(name, {}, wanted, str)
    start, dialect = listed.list_format.start, listed.list_format.dialect
    if dialect and not dialect.has_header:
        raise DataError(f"{name} has no column {wanted.on!r}. It begins with {first[:200]!r}")

    def rows() -> Iterator[tuple[int, int, Any]]:
        if dialect is None:
            return json_objects(listed.lines(start), start)
        return dialect.rows(listed.lines(start), start)

    def place(row: int) -> str:
        offset, _, _ = next(islice(rows(), row, None))
        return listed.place(offset)

    found = _within_limit(name, (row for _, _, row in rows()))
    columns: Columns = {}
    if dialect is None:
        columns = _as_columns(found, listed.file)
    else:
        for column, cells in zip(dialect.columns, zip(*found, strict=True), strict=False):
            if column:  # an empty cell is the only way to write null in CSV
                columns[column] = [cell or None for cell in cells]
    return _from_columns(name, columns, wanted, place)


def _as_columns(records: Sequence[Record], file: File) -> Columns:
    """Turns records into columns. A missing key becomes None, since some writers omit nulls."""
    names = dict.fromkeys(chain.from_iterable(records))
    # If each row has keys of its own, the cells grow with the square of the rows.
    memory = 8 * len(names) * len(records)
    what = f"The memory of {len(names):,} columns in {file.name}"
    TABLE_BYTES.check(memory, what)
    check_expansion(memory, file.info.size, what)
    return {name: [record.get(name) for record in records] for name in names}


def _sharing_members(file: File) -> Iterator[Sample]:
    """Yields a tar's samples, with one copy of the bytes that many hard links point to."""
    kept: dict[bytes, bytes] = {}
    total = 0
    for sample in Content(file).samples():
        for name, value in sample.items():
            if isinstance(value, bytes):
                sample[name] = kept.setdefault(value, value)
        total += payload_bytes(sample)
        TABLE_BYTES.check(total, f"The bytes in the members of {file.name}")
        yield sample


def _within_limit(name: str, rows: Iterator[T]) -> list[T]:
    found = list(islice(rows, TABLE_ROWS.value + 1))
    TABLE_ROWS.check(len(found), f"The rows of {name}")
    return found


def _from_columns(
    name: str,
    columns: Columns,
    wanted: Wanted,
    place: Callable[[int], str],
    is_tar: bool = False,
) -> HeldTable:
    columns = columns or dict.fromkeys((wanted.on, *(wanted.fields or ())), ())
    chosen: Columns = {}
    try:
        for field, column in wanted.columns(name, list(columns)).items():
            cells = columns[column]
            if field in SIDES:
                cells = [as_side(field, cell, row) for row, cell in enumerate(cells)]
            is_flat = {list, dict}.isdisjoint(map(type, cells))
            chosen[field] = cells if is_flat else _CopyingColumn(cells)
        return HeldTable(name, chosen, place, has_bytes=is_tar, is_tar=is_tar)
    except RecordError as error:
        raise DataError(f"{name}, {place(error.offset)}: {error}") from None


class _CopyingColumn(list[Any]):
    """A column that returns a copy of each list or dict.

    A user's function may change a sample's value in place, and that must not change the table.
    """

    def __getitem__(self, row: Any) -> Any:
        return marshal.loads(marshal.dumps(super().__getitem__(row)))  # a quick deep copy
