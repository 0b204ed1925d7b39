"""Bounds the memory that a Parquet file takes, before its rows are decoded.

A run of equal values takes almost no space in the file, and a repeated string is stored once. So
the file's size says little, and the bounds come from the counts in its footer.
"""

from collections.abc import Callable
from typing import Any

from pipeline.base.limits import (
    ROW_GROUP_BYTES,
    SAMPLE_BYTES,
    SMALL_MEMORY,
    TABLE_BYTES,
    VALUE_BYTES,
    check_expansion,
)

# Takes the numbers of a row group and of a leaf column, and returns that column dictionary-encoded.
AsDictionary = Callable[[int, int], Any]

_BATCH_BYTES, _BATCH_ROWS = 2 << 20, 1024  # the most to decode at once, for rows of the mean size
_LEAST_ROOM, _ROOM_PER_BYTE = 16 << 20, 256  # for a batch in the worst case, by the file's size
_ARROW_BYTES = 8  # of a decoded number, or of a string's place in its array
_SMALL_FILE = 16 << 20  # a larger file gets no checks that slow it down


class MemoryGuard:
    """The checks for the chosen leaf columns of a file of `size` bytes."""

    def __init__(self, name: str, size: int, footer: Any, leaves: list[int]) -> None:
        self._name = name
        self._size = size
        self._footer = footer
        self._leaves = leaves
        self._batch_rows: dict[int, int] = {}

    def check(self, decoded: int) -> None:
        """Raises if this many bytes are far too many. A buffer or a table may hold them all."""
        check_expansion(decoded, self._size, f"The memory that {self._name} would take")

    def batch_rows(self, group: int, as_dictionary: AsDictionary) -> int:
        """Returns how many rows of a row group to decode at once. Raises if it is too large."""
        if group not in self._batch_rows:
            self._batch_rows[group] = self._plan(group, as_dictionary)
        return self._batch_rows[group]

    def _plan(self, group: int, as_dictionary: AsDictionary) -> int:
        described = self._footer.row_group(group)
        rows = described.num_rows
        is_small = self._size < _SMALL_FILE
        self.check(VALUE_BYTES * self._footer.num_rows)
        pages = 0  # decompressed
        values = in_arrow = 0
        in_lists = 0  # Arrow's bytes for the values beyond one in each row
        longest = 0  # the sum of each column's longest value
        lists_of_text = []
        for leaf in self._leaves:
            chunk, column = described.column(leaf), self._footer.schema.column(leaf)
            width = max(_ARROW_BYTES, column.length or 0)
            pages += chunk.total_uncompressed_size
            values += chunk.num_values
            in_arrow += width * chunk.num_values
            in_lists += width * max(0, chunk.num_values - rows)
            longest += width + _longest_repeated(chunk, is_small)
            if is_small and column.max_repetition_level and _has_dictionary_of_text(chunk):
                lists_of_text.append(leaf)
        ROW_GROUP_BYTES.check(pages + in_arrow, f"The bytes in a row group of {self._name}")

        # Arrow decodes at least a whole row, and one row may have all the values in lists.
        self.check(pages + in_lists)
        for leaf in lists_of_text:
            in_lists += self._text_bytes(group, leaf, as_dictionary)
        self.check(pages + in_lists)
        mean_row = (pages + in_lists + VALUE_BYTES * values) // rows
        SAMPLE_BYTES.check(mean_row, f"The memory that a row of {self._name} would take")
        self.check(mean_row)

        # In the worst case, every row of a batch repeats the longest values.
        room = min(TABLE_BYTES.value, max(_LEAST_ROOM, _ROOM_PER_BYTE * self._size))
        usual = _BATCH_BYTES * rows // (pages + in_arrow or 1)
        return int(max(1, min(usual, room // (longest or 1), _BATCH_ROWS)))

    def _text_bytes(self, group: int, leaf: int, as_dictionary: AsDictionary) -> int:
        """Returns the decoded bytes of a column of lists of strings, or a small upper bound."""
        chunk = self._footer.row_group(group).column(leaf)
        bound = int(chunk.num_values * _dictionary_bytes(chunk))
        if bound <= SMALL_MEMORY // len(self._leaves):
            return bound
        return sum(map(_expanded_bytes, as_dictionary(group, leaf).chunks))


def span_of(chunk: Any) -> tuple[int, int]:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start, chunk.total_compressed_size


def decoded_bytes(batch: Any) -> int:
    """Returns a batch's bytes, counting a dictionary's value once for each row that uses it."""
    import pyarrow as pa

    total = 0
    for column in batch.columns:
        is_encoded = pa.types.is_dictionary(column.type)
        total += _expanded_bytes(column) if is_encoded else column.get_total_buffer_size()
    return total


def _expanded_bytes(array: Any) -> int:
    """Returns the bytes that an array with one leaf would take without a dictionary."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.ExtensionArray):
        return _expanded_bytes(array.storage)
    if pa.types.is_struct(array.type):
        return _expanded_bytes(array.field(0))
    if pa.types.is_nested(array.type):
        return _expanded_bytes(array.values)
    if not pa.types.is_dictionary(array.type):
        return int(array.get_total_buffer_size())
    lengths = pc.binary_length(array.dictionary).take(array.indices)
    return int(array.indices.nbytes + (pc.sum(lengths).as_py() or 0))


def _has_dictionary_of_text(chunk: Any) -> bool:
    # Arrow cannot read a column as a dictionary if some of its pages are delta-encoded.
    is_delta = any(encoding.startswith("DELTA") for encoding in chunk.encodings)
    return chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page and not is_delta


def _longest_repeated(chunk: Any, is_small: bool) -> int:
    """Returns a bound for a value that is stored once, and may come in every row."""
    if is_small and "DELTA_BYTE_ARRAY" in chunk.encodings:  # a value may repeat the one before it
        return int(chunk.total_uncompressed_size)
    return _dictionary_bytes(chunk)


def _dictionary_bytes(chunk: Any) -> int:
    """Estimates the decompressed size of a column chunk's dictionary page."""
    start, stored = span_of(chunk)
    return int((chunk.data_page_offset - start) * chunk.total_uncompressed_size // (stored or 1))
