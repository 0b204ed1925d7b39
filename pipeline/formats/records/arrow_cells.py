"""Converts the columns that pyarrow reads to Python values."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pipeline.formats.records.records import SIDES, RecordError, as_side

Convert = Callable[[Any], Any]
_BAD_VALUE = (ValueError, OverflowError, LookupError)  # such as text that is not UTF-8


def values_of(field: str, column: Any, first: int) -> Sequence[Any]:
    """Returns a column's values. `first` is the number of its first row, for error messages."""
    import pyarrow as pa

    kind = column.type
    # pandas writes nanoseconds, which datetime cannot hold.
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        column = column.cast(pa.timestamp("us", kind.tz), safe=False)
    convert = (lambda value: as_side(field, value)) if field in SIDES else _unwrapper(kind)
    cells = _Cells(field, column, first, convert)
    return cells if pa.types.is_nested(kind) else list(cells)


class _Cells(Sequence[Any]):
    """A column that converts a cell each time it is accessed.

    Nested values stay in Arrow's form, because an embedding takes eight times the memory as a list
    of floats.
    """

    def __init__(self, field: str, column: Any, first: int, convert: Convert | None) -> None:
        self._field, self._column, self._first, self._convert = field, column, first, convert

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, row: Any) -> Any:
        cell = self._column[row]
        try:
            return self._convert(cell.as_py()) if self._convert else cell.as_py()
        except _BAD_VALUE as error:
            problem = error if self._field in SIDES else f"cannot read its {self._field}: {error}"
            raise RecordError(self._first + row, problem) from None

    def __iter__(self) -> Iterator[Any]:
        try:
            values = self._column.to_pylist()
            return iter(list(map(self._convert, values)) if self._convert else values)
        except _BAD_VALUE:  # convert cell by cell, so that the error names the row
            return map(self.__getitem__, range(len(self)))


def _unwrapper(kind: Any) -> Convert | None:
    """Returns a function that replaces each embedded file by its bytes, or else by its path.

    Hugging Face stores an image, a clip or a sound as {"bytes": ..., "path": ...}. Returns None if
    a column of this type holds no such cells.
    """
    import pyarrow as pa

    if pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}:
        return lambda cell: cell and (cell["path"] if cell["bytes"] is None else cell["bytes"])
    is_list = pa.types.is_nested(kind) and hasattr(kind, "value_type")
    if is_list and (unwrap := _unwrapper(kind.value_type)):
        return lambda cell: cell and list(map(unwrap, cell))
    return None
