"""The formats of an output: how a sample becomes a row, and how rows become the file's bytes."""

import io
import re
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pipeline.base.errors import ArgumentError, BrokenSample, DataError, StorageError
from pipeline.base.sample import Sample, field_extension, field_names
from pipeline.formats.members import with_decoded_members
from pipeline.formats.records.parquet import pyarrow
from pipeline.formats.tar.header import BLOCK
from pipeline.formats.tar.list_members import as_members
from pipeline.formats.tar.names import is_metadata, member_key
from pipeline.media.kinds import extension_for
from pipeline.storage.urls import redacted
from pipeline.writing.values import as_arrow_data, as_plain_data, bytes_in, encoded, has_encoding

KEY_COLUMN = "key"
_CHUNK_BYTES = 256 << 10
_ROW_GROUP_BYTES = 2 << 20  # small enough for a reader of slices
_BLANK = tarfile.TarInfo().tobuf()
_SUM_OF_THE_REST = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])  # without a name and a size
_LIST_NAME = re.compile(r"[\w-]+")
_ENCODED_IN_PARQUET = ("npy", "safetensors", "json")


class FileFormat(NamedTuple):
    extension: str
    row_of: Callable[[Sample], Sample | None]  # None if the sample has nothing to store
    chunks: Callable[[Iterable[Sample]], Iterator[bytes]]


@contextmanager
def _storing(field: str, sample: Sample) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, BrokenSample) as error:
        what = f"the {field} of sample {sample['__key__']!r}"
        raise ArgumentError(f"Cannot write {what}: {str(error).rstrip('.')}.") from None


def is_list_of_files(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(entry, bytes | None) for entry in value)


def _tar_row(sample: Sample) -> Sample | None:
    members = {}
    for field in field_names(sample):
        value = sample[field]
        if value is None:
            continue
        with _storing(field, sample):
            if not re.fullmatch(r"[^/\0]+", field) or field != field.lower():
                raise ValueError("the name of a field in a tar is in lower case, and has no slash")
            if is_list_of_files(value) and _LIST_NAME.fullmatch(field) and not has_encoding(field):
                files = [(extension_for(data) or "bin", data) if data else None for data in value]
                members.update(as_members(field, files))
            else:
                members[field] = encoded(field, value)
    return {"__key__": member_key(sample["__key__"]), **members} if members else None


def _tar_chunks(rows: Iterable[Sample]) -> Iterator[bytes]:
    chunk = bytearray()
    last_key = None
    for row in rows:
        key = row["__key__"]
        if not key.rpartition("/")[2] or "\0" in key or is_metadata(key):
            raise DataError(f"A tar cannot hold a sample with the key {key!r}. Give it another.")
        if key.removeprefix("./") == last_key:
            raise repeated_key(key)
        last_key = key.removeprefix("./")
        for field in field_names(row):
            data = row[field]
            chunk += _header(f"{key}.{field}", len(data))
            chunk += data
            chunk += bytes(-len(data) % BLOCK)
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk) + bytes(2 * BLOCK)


def _header(name: str, size: int) -> bytes:
    """Returns what `tarfile` would. It is slow, so it gets only the rare cases."""
    if not (name.isascii() and len(name) <= 100 and size < 8**11):
        member = tarfile.TarInfo(name)
        member.size = size
        return member.tobuf(encoding="utf-8")
    own_name, own_size = name.encode(), b"%011o" % size
    checksum = _SUM_OF_THE_REST + sum(own_name) + sum(own_size)
    parts = own_name.ljust(100, b"\0"), _BLANK[100:124], own_size, _BLANK[135:148]
    return b"".join((*parts, b"%06o" % checksum, _BLANK[154:]))


def repeated_key(key: str) -> DataError:
    return DataError(
        f"Two samples of one shard would have the key {key!r}, and could not be told apart. Give "
        "each its own __key__ in expand() or map_samples(). In a tar, dots count as underscores."
    )


def _table_row(sample: Sample, cell_of: Callable[[str, Any], Any]) -> Sample:
    key = sample["__key__"]
    row = {"__key__": key, KEY_COLUMN: key}
    for field in field_names(sample):
        with _storing(field, sample):
            cell = cell_of(field, sample[field])
            column = field
            if field == KEY_COLUMN and cell != key:
                column = "original_key"
                if column in sample:
                    raise ValueError("that column is for __key__. Rename the field")
            row[column] = cell
    return row


def _json_cell(field: str, value: Any) -> Any:
    if isinstance(value, bytes):
        if field_extension(field) not in ("txt", "json", "cls"):
            raise TypeError("JSON Lines cannot hold bytes. Write a .parquet or a .tar")
        value = with_decoded_members({field: value}, [field])[field]
    return as_plain_data(value)


def _jsonl_chunks(rows: Iterable[Sample]) -> Iterator[bytes]:
    for group in _in_groups(rows, _CHUNK_BYTES):
        yield b"".join(encoded("json", row) + b"\n" for row in group)


def _parquet_cell(field: str, value: Any) -> Any:
    if field_extension(field) in _ENCODED_IN_PARQUET and value is not None:
        return encoded(field, value)
    return as_arrow_data(value)


def _parquet_chunks(rows: Iterable[Sample]) -> Iterator[bytes]:
    """The rows wait on disk, since a column that begins with nulls shows its type only later."""
    arrow = pyarrow()
    schema = arrow.schema({KEY_COLUMN: arrow.string()})
    groups = []
    with tempfile.TemporaryFile() as waiting:
        for group in _in_groups(rows, _ROW_GROUP_BYTES):
            columns = {}
            for name in dict.fromkeys(name for row in group for name in row):
                with _as_parquet(f"the column {name}"):
                    columns[name] = arrow.array([row.get(name) for row in group])
            batch = arrow.record_batch(columns)
            with _as_parquet("the rows of one shard"):
                schema = arrow.unify_schemas([schema, batch.schema], promote_options="permissive")
            try:
                groups.append((batch.schema, waiting.write(batch.serialize())))
            except OSError as error:
                raise StorageError(f"The rows cannot wait in TMPDIR: {error}") from None
        waiting.seek(0)
        output = io.BytesIO()
        with _as_parquet("these columns"), arrow.parquet.ParquetWriter(output, schema) as writer:
            for own_schema, nbytes in groups:
                batch = arrow.ipc.read_record_batch(waiting.read(nbytes), own_schema)
                tables = [schema.empty_table(), arrow.table(batch)]
                writer.write_table(arrow.concat_tables(tables, promote_options="permissive"))
                yield output.getvalue()
                output.seek(0)
                output.truncate()
        yield output.getvalue()


@contextmanager
def _as_parquet(what: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
        raise ArgumentError(
            f"Parquet cannot hold {what}: {error}. A field that ends in .json takes mixed types."
        ) from None


def _in_groups(rows: Iterable[Sample], group_bytes: int) -> Iterator[list[Sample]]:
    """Yields the rows of a table, with only their columns."""
    group = []
    nbytes = 0
    for row in rows:
        group.append({name: row[name] for name in field_names(row)})
        nbytes += bytes_in(row)
        if nbytes >= group_bytes:
            yield group
            group = []
            nbytes = 0
    if group:
        yield group


def _jsonl_row(sample: Sample) -> Sample:
    return _table_row(sample, _json_cell)


def _parquet_row(sample: Sample) -> Sample:
    return _table_row(sample, _parquet_cell)


TAR = FileFormat(".tar", _tar_row, _tar_chunks)
PARQUET = FileFormat(".parquet", _parquet_row, _parquet_chunks)
JSON_LINES = FileFormat(".jsonl", _jsonl_row, _jsonl_chunks)


def format_of(url: str) -> FileFormat:
    for file_format in (TAR, PARQUET, JSON_LINES):
        if url.endswith(file_format.extension):
            return file_format
    raise ArgumentError(f"url must end in .tar, .parquet or .jsonl, but it is {redacted(url)}")
