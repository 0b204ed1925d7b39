"""Parses Parquet files with pyarrow. Here a `RecordError`'s offset is a row number."""

import io
import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import accumulate, groupby, product
from typing import Any

from pipeline.base.errors import DataError, PipelineError
from pipeline.base.limits import TABLE_BYTES
from pipeline.formats.records.parquet_cells import values_of
from pipeline.formats.records.parquet_memory import MemoryGuard, decoded_bytes, span_of
from pipeline.formats.records.records import SIDES, Record, RecordError, as_side, plain_name
from pipeline.media.file_types import PARQUET_START
from pipeline.media.kinds import PICTURE_EXTENSIONS

Read = Callable[[int, int], bytes]
# Takes the (offset, length) of all upcoming reads, and returns the function that does them.
Plan = Callable[[Sequence[tuple[int, int]]], Read]
# Takes the file's column names, and returns {field: column} for the columns to read.
Choose = Callable[[list[str]], dict[str, str]]

_BUFFER_BYTES = 1 << 20  # for each column, so that a large row group is never in memory at once


def pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise PipelineError("Parquet needs pyarrow: pip install 'pyarrow>=17'") from None
    return pyarrow


def is_parquet(head: bytes) -> bool:
    return bool(re.match(PARQUET_START, head))


class _ArrowFile(io.RawIOBase):
    """Presents a read function as the file object that pyarrow needs."""

    def __init__(self, name: str, size: int, read: Read) -> None:
        self._name = name
        self.size = size
        self.read_at = read
        self._at = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self.size}
        self._at = origins[whence] + offset
        return self._at

    def read(self, size: int = -1) -> bytes:
        size = max(0, min(size, self.size - self._at))
        TABLE_BYTES.check(size, f"The bytes in a page or the footer of {self._name}")
        data = self.read_at(self._at, size)
        self._at += len(data)
        return data


class Parquet:
    """Reads the chosen columns of one file. Only one iterator over its rows may be in use.

    `partitions` are further columns, with one value for all rows. The file's own come first.
    """

    def __init__(
        self, name: str, size: int, plan: Plan, choose: Choose, partitions: Mapping[str, Any]
    ) -> None:
        self._name = name
        self._plan = plan
        self._source = _ArrowFile(name, size, plan(()))
        with _translating_errors(lambda why: DataError(f"{name} is cut short or damaged: {why}")):
            self._file = self._opened(None)
            self._metadata = self._file.metadata
            schema = self._file.schema
            groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
            self._starts = [0, *accumulate(group.num_rows for group in groups)]
            self._names = self._file.schema_arrow.names
            taken = set(map(plain_name, self._names))
            added = [name for name in partitions if plain_name(name) not in taken]
            try:
                chosen = choose([*self._names, *added])
            except DataError:
                if self._starts[-1]:
                    raise
                chosen = {}  # whoever had no rows to write may not have known the columns
            self._fields = {field: own for field, own in chosen.items() if own not in added}
            self.constants = {
                field: partitions[own] for field, own in chosen.items() if own in added
            }
            paths = enumerate(self._file.reader.column_paths)
            self._owners = {leaf: path[0] for leaf, path in paths}  # each leaf's top column
            self._leaves = self._leaves_of(self._fields.values())
            self.has_bytes = any(_is_binary(schema.column(number)) for number in self._leaves)
            self.num_rows = self._starts[-1]
            self._check_footer()
        self._guard = MemoryGuard(name, size, self._metadata, self._leaves)

    def _leaves_of(self, columns: Collection[str]) -> list[int]:
        return [leaf for leaf, column in self._owners.items() if column in columns]

    def file_fields(self) -> dict[str, bool]:
        """Returns the chosen columns that can hold files, and whether each holds lists of them."""
        is_list = {}
        for leaf in self._leaves:
            described = self._metadata.schema.column(leaf)
            # Bytes of a fixed length are ids.
            if _is_binary(described) and described.physical_type == "BYTE_ARRAY":
                is_list[self._owners[leaf]] = described.max_repetition_level > 0
        return {field: is_list[own] for field, own in self._fields.items() if own in is_list}

    def download_field(self) -> str | None:
        """In img2dataset's output, returns the chosen column that is null if a download failed."""
        if "status" in self._names and "error_message" in self._names:
            for field, column in self._fields.items():
                if column in PICTURE_EXTENSIONS:
                    return field
        return None

    def count_downloads(self) -> int:
        """Returns the number of rows, without img2dataset's failed downloads."""
        field = self.download_field()
        if field is None:
            return self.num_rows
        leaf = self._leaves_of([self._fields[field]])[0]
        failed = 0
        for group in range(len(self._starts) - 1):
            chunk = self._metadata.row_group(group).column(leaf)
            # pyarrow aborts the process if it is asked for statistics of the wrong type.
            kinds = {chunk.physical_type, self._metadata.schema.column(leaf).physical_type}
            statistics = chunk.statistics if kinds == {"BYTE_ARRAY"} else None
            if statistics is None or not statistics.has_null_count:
                return sum(1 for record in self.records() if record[field])
            failed += statistics.null_count
        return self.num_rows - failed

    def _opened(self, footer: Any, as_dictionaries: Sequence[int] | None = None) -> Any:
        # Pre-buffering is off, because its threads would call into Python and outlive the read.
        return pyarrow().parquet.ParquetFile(
            self._source,
            metadata=footer,
            read_dictionary=as_dictionaries,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # in nanoseconds, dates after 2262 wrap around
        )

    def reopened(self, plan: Plan) -> "Parquet":
        """Returns another reader of the same file, which shares the parsed footer."""
        twin = copy(self)
        twin._plan = plan
        twin._source = _ArrowFile(self._name, self._source.size, plan(()))
        twin._file = twin._opened(self._metadata)
        return twin

    @property
    def footer_bytes(self) -> int:
        return int(self._metadata.serialized_size)

    def row_groups(self) -> Iterator[tuple[int, int]]:
        """Yields each row group's rows, and the decompressed bytes of its chosen columns."""
        for group in range(len(self._starts) - 1):
            nbytes = sum(chunk.total_uncompressed_size for chunk in self._chunks(group))
            yield self._starts[group + 1] - self._starts[group], nbytes

    def _check_footer(self) -> None:
        if self.num_rows != self._metadata.num_rows:
            raise ValueError(
                f"its row groups hold {self.num_rows} rows, but its footer states "
                f"{self._metadata.num_rows}"
            )
        # If a column's size statistics are damaged, pyarrow aborts the process when we access that
        # column's metadata, whereas reading the column only raises. So try to read each one first.
        # The reads go to an empty file and cost nothing. All of them fail, and only the message
        # shows whether the statistics were the cause.
        pa = pyarrow()
        empty = pa.parquet.ParquetFile(
            pa.BufferReader(b""), metadata=self._metadata, pre_buffer=False
        )
        for group, leaf in product(range(self._metadata.num_row_groups), self._leaves):
            try:
                empty.reader.read_row_group(group, [leaf], use_threads=False)
            except (pa.ArrowException, OSError) as error:
                if re.search("histogram|Unencoded", str(error)):
                    raise

    def records(self, start: int = 0, stop: int | None = None) -> Iterator[Record]:
        stop = self.num_rows if stop is None else stop
        groups = range(self._group_of(start), self._group_of(stop - 1) + 1)
        for first, batch in self._batches(groups):
            skipped = max(0, start - first)
            if skipped < batch.num_rows:
                wanted = batch.slice(skipped, stop - first - skipped)
                yield from self._records(wanted, first + skipped)
            if stop < self.num_rows and first + batch.num_rows >= stop:
                return

    def records_at(self, rows: Sequence[int]) -> Iterator[Record]:
        """Yields the records with these row numbers, which must be sorted and distinct."""
        if rows and not 0 <= rows[0] <= rows[-1] < self.num_rows:
            raise RecordError(rows[-1], "there is no such row")
        for group, own in groupby(rows, self._group_of):
            batches = self._batches([group])
            first = end = 0
            for row in own:
                while row >= end:
                    first, batch = next(batches)
                    end = first + batch.num_rows
                yield from self._records(batch.slice(row - first, 1), row)

    def columns(self) -> dict[str, Sequence[Any]]:
        """Reads the chosen columns whole."""
        batches, total = [], 0
        for _, batch in self._batches(range(len(self._starts) - 1)):
            batches.append(batch)
            total += decoded_bytes(batch)
            TABLE_BYTES.check(total, f"The bytes in the columns of {self._name}")
        if not batches:
            return dict.fromkeys([*self._fields, *self.constants], ())
        return self._columns(pyarrow().Table.from_batches(batches), 0)

    def _columns(self, table: Any, first: int) -> dict[str, Sequence[Any]]:
        columns = {
            field: values_of(field, table[own], first) for field, own in self._fields.items()
        }
        for field, value in self.constants.items():
            cell = as_side(field, value, first) if field in SIDES else value
            columns[field] = [cell] * table.num_rows
        return columns

    def _records(self, batch: Any, first: int) -> Iterator[Record]:
        columns = self._columns(batch, first)
        rows = zip(*columns.values(), strict=True)
        return (dict(zip(columns, row, strict=True)) for row in rows)

    def _group_of(self, row: int) -> int:
        return bisect_right(self._starts, row) - 1

    def _chunks(self, group: int) -> list[Any]:
        return list(map(self._metadata.row_group(group).column, self._leaves))

    def _as_dictionary(self, group: int, leaf: int) -> Any:
        """Reads one column of a row group, without expanding the values that repeat."""
        reader = self._opened(self._metadata, [leaf]).reader
        return reader.read_row_group(group, [leaf], use_threads=False).column(0)

    def _batches(self, groups: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Yields (number of the first row, Arrow batch) for a few rows at a time."""
        row = decoded = 0
        names = list(dict.fromkeys(self._fields.values()))
        with _translating_errors(
            lambda why: RecordError(row, f"the file is damaged from here on: {why}")
        ):
            spans = [span_of(chunk) for group in groups for chunk in self._chunks(group)]
            self._source.read_at = self._plan(sorted(spans))
            for group in groups:
                row, end = self._starts[group : group + 2]
                if row == end:
                    continue
                rows = self._guard.batch_rows(group, self._as_dictionary)
                for batch in self._file.iter_batches(rows, [group], names, use_threads=False):
                    decoded += decoded_bytes(batch)
                    self._guard.check(decoded)
                    yield row, batch
                    row += batch.num_rows
                if row != end:
                    raise ValueError(f"its row group should end after row {end}")


@contextmanager
def _translating_errors(error_for: Callable[[str], Exception]) -> Iterator[None]:
    """Replaces pyarrow's errors by `error_for(message)`.

    A `PipelineError` is raised unchanged, because a storage failure must not look like damage.
    """
    try:
        yield
    except (pyarrow().ArrowException, OSError, ValueError, LookupError) as error:
        if isinstance(error, PipelineError):
            raise
        raise error_for(" ".join(str(error).split())[:200]) from None


def _is_binary(column: Any) -> bool:
    return "BYTE_ARRAY" in column.physical_type and str(column.logical_type.type) == "NONE"
