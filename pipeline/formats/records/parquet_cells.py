"""Converts Arrow's columns to Python's values."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pipeline.formats.records.records import SIDES, RecordError, as_side

Convert = Callable[[Any], Any]

_BAD_VALUE = (ValueError, OverflowError, LookupError)  # such as text that is not UTF-8


def values_of(field: str, column: Any, first: int) -> Sequence[Any]:
    """Returns a column's values. `first` is the number of its first row, for error messages."""
    import pyarrow as pa

    kind = _for_python(column.type)
    if kind != column.type:
        column = column.cast(kind, safe=False)
    convert = (lambda value: as_side(field, value, first)) if field in SIDES else _unwrapper(kind)
    cells = _ArrowCells(field, column, first, convert)
    return cells if pa.types.is_nested(kind) else list(cells)


def _for_python(kind: Any) -> Any:
    """Returns the type without nanoseconds and half floats, at any depth. Python has neither."""
    import pyarrow as pa

    if pa.types.is_float16(kind):
        return pa.float32()
    if getattr(kind, "unit", None) == "ns":
        if pa.types.is_timestamp(kind):
            return pa.timestamp("us", kind.tz)
        return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")
    if isinstance(kind, pa.BaseExtensionType):
        stored = _for_python(kind.storage_type)
        return kind if stored == kind.storage_type else stored
    fields = [kind.field(at) for at in range(kind.num_fields)]
    changed = [field.with_type(_for_python(field.type)) for field in fields]
    if changed == fields:
        return kind
    if pa.types.is_struct(kind):
        return pa.struct(changed)
    if pa.types.is_map(kind):
        return pa.map_(*changed[0].type)
    return pa.large_list(changed[0])


class _ArrowCells(Sequence[Any]):
    """A column that converts a cell each time it is accessed.

    Nested values stay in Arrow's form, because an embedding takes eight times the memory as a list
    of floats.
    """

    def __init__(self, field: str, column: Any, first: int, convert: Convert | None) -> None:
        self._field = field
        self._column = column
        self._first = first
        self._convert = convert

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
        return _bytes_or_path
    is_list = pa.types.is_nested(kind) and hasattr(kind, "value_type")
    unwrap = _unwrapper(kind.value_type) if is_list else None
    if unwrap is None:
        return None
    return lambda cell: None if cell is None else list(map(unwrap, cell))


def _bytes_or_path(cell: dict[str, Any] | None) -> Any:
    if cell is None:
        return None
    return cell["path"] if cell["bytes"] is None else cell["bytes"]
