"""The rows of a Parquet file, through pyarrow. A `RecordError`'s offset is the number of a row."""

import io
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, groupby, product
from typing import Any

from pipeline.core.errors import DataError, PipelineError
from pipeline.core.limits import ROW_GROUP_BYTES, TABLE_BYTES
from pipeline.formats.kinds import PARQUET_START
from pipeline.formats.lists.arrow_cells import values_of
from pipeline.formats.lists.records import Record, RecordError

Read = Callable[[int, int], bytes]
# Told the (offset, length) of all that is about to be read, it gives a function to read with.
Plan = Callable[[Sequence[tuple[int, int]]], Read]
# Told the names of the columns, it gives the column behind each field.
Choose = Callable[[list[str]], dict[str, str]]

_BUFFER_BYTES = 1 << 20  # for each column, so that a large row group is never in memory at once
_BATCH_BYTES, _BATCH_ROWS = 2 << 20, 1024
_VALUE_BYTES = 8  # once a value is unpacked. In the file, a run of equal ones takes next to none.


class NeedsPyArrow(PipelineError):
    pass


def pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise NeedsPyArrow("Parquet needs pyarrow: pip install 'wds-pipeline[parquet]'") from None
    return pyarrow


def is_parquet(head: bytes) -> bool:
    return bool(re.match(PARQUET_START, head))


class _Source(io.RawIOBase):
    """The file as pyarrow wants it."""

    def __init__(self, name: str, size: int, read: Read) -> None:
        self._name, self._size, self.read_at, self._at = name, size, read, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        size = max(0, min(size, self._size - self._at))
        TABLE_BYTES.check(size, f"The bytes in a page or the footer of {self._name}")
        data = self.read_at(self._at, size)
        self._at += len(data)
        return data


class Parquet:
    """It reads only the chosen columns, and one iterator of its rows at a time."""

    def __init__(self, name: str, size: int, plan: Plan, choose: Choose) -> None:
        self._name, self._plan, self._source = name, plan, _Source(name, size, plan(()))
        with _blaming(lambda why: DataError(f"{name} is cut short or damaged: {why}")):
            # No threads of pyarrow's: they would call into Python, and outlive the read.
            self._file = pyarrow().parquet.ParquetFile(
                self._source,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            self._metadata, schema = self._file.metadata, self._file.schema
            groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
            self._starts = [0, *accumulate(group.num_rows for group in groups)]
            self._fields = choose(self._file.schema_arrow.names)
            paths = enumerate(self._file.reader.column_paths)
            self._leaves = [number for number, path in paths if path[0] in self._fields.values()]
            self.has_bytes = any(_is_binary(schema.column(number)) for number in self._leaves)
            self.num_rows = self._starts[-1]
            self._check_footer()

    def _check_footer(self) -> None:
        if self.num_rows != self._metadata.num_rows:
            raise ValueError(f"it has {self.num_rows} of its {self._metadata.num_rows} rows")
        # At a look at a column whose size statistics are damaged, pyarrow ends the process. A read
        # raises instead. These are from an empty file, so they cost nothing and fail in any case.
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

    def records(self, start: int = 0) -> Iterator[Record]:
        for first, batch in self._batches(range(self._group_of(start), len(self._starts) - 1)):
            if (skipped := max(0, start - first)) < batch.num_rows:
                yield from self._records(batch.slice(skipped), first + skipped)

    def records_at(self, rows: Sequence[int]) -> Iterator[Record]:
        """`rows` are sorted and distinct."""
        if rows and not 0 <= rows[0] <= rows[-1] < self.num_rows:
            raise RecordError(rows[-1], "there is no such row")
        for group, own in groupby(rows, self._group_of):
            batches, first, end = self._batches([group]), 0, 0
            for row in own:
                while row >= end:
                    first, batch = next(batches)
                    end = first + batch.num_rows
                yield from self._records(batch.slice(row - first, 1), row)

    def columns(self) -> dict[str, Sequence[Any]]:
        """All of each column."""
        batches, total, limit = [], 0, TABLE_BYTES.value
        for _, batch in self._batches(range(len(self._starts) - 1)):
            batches.append(batch)
            if (total := total + batch.get_total_buffer_size()) > limit:
                TABLE_BYTES.check(total, f"The bytes in the columns of {self._name}")
        if not batches:
            return dict.fromkeys(self._fields, ())
        return self._columns(pyarrow().Table.from_batches(batches), 0)

    def _columns(self, table: Any, first: int) -> dict[str, Sequence[Any]]:
        return {field: values_of(field, table[own], first) for field, own in self._fields.items()}

    def _records(self, batch: Any, first: int) -> Iterator[Record]:
        rows = zip(*self._columns(batch, first).values(), strict=True)
        return (dict(zip(self._fields, row, strict=True)) for row in rows)

    def _group_of(self, row: int) -> int:
        return bisect_right(self._starts, row) - 1

    def _chunks(self, group: int) -> list[Any]:
        return list(map(self._metadata.row_group(group).column, self._leaves))

    def _batches(self, groups: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """A few rows at a time, each time with the number of the first."""
        row, names = 0, list(dict.fromkeys(self._fields.values()))
        with _blaming(lambda why: RecordError(row, f"the file is damaged from here on: {why}")):
            spans = [_span(chunk) for group in groups for chunk in self._chunks(group)]
            self._source.read_at = self._plan(sorted(spans))
            for group in groups:
                row, end = self._starts[group : group + 2]
                if row == end:
                    continue
                rows = self._batch_rows(self._chunks(group), end - row)
                for batch in self._file.iter_batches(rows, [group], names, use_threads=False):
                    yield row, batch
                    row += batch.num_rows
                if row != end:
                    raise ValueError(f"its row group should end after row {end}")

    def _batch_rows(self, chunks: list[Any], rows: int) -> int:
        unpacked = sum(c.total_uncompressed_size + _VALUE_BYTES * c.num_values for c in chunks)
        ROW_GROUP_BYTES.check(unpacked, f"The bytes in a row group of {self._name}")
        # Every row may repeat one value that fills the whole dictionary.
        largest = sum(map(_dictionary_bytes, chunks))
        most = min(_BATCH_BYTES * rows // (unpacked or 1), TABLE_BYTES.value // (largest or 1))
        return max(1, min(most, _BATCH_ROWS))


@contextmanager
def _blaming(error_for: Callable[[str], Exception]) -> Iterator[None]:
    """Ours pass as they are, since a storage failure must not look like damage."""
    try:
        yield
    except (pyarrow().ArrowException, OSError, ValueError, LookupError) as error:
        if isinstance(error, PipelineError):
            raise
        raise error_for(" ".join(str(error).split())[:200]) from None


def _is_binary(column: Any) -> bool:
    return "BYTE_ARRAY" in column.physical_type and str(column.logical_type.type) == "NONE"


def _span(chunk: Any) -> tuple[int, int]:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start, chunk.total_compressed_size


def _dictionary_bytes(chunk: Any) -> int:
    """About how large it is once decompressed."""
    start, stored = _span(chunk)
    return int((chunk.data_page_offset - start) * chunk.total_uncompressed_size // (stored or 1))
