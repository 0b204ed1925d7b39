"""Parses the records of a text list whose format is known."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pipeline.base.errors import DataError
from pipeline.formats.records.cells import is_usual_name, kind_of, plain_name, plain_names
from pipeline.formats.records.rows import Dialect, Doubt, Lines, Rows, csv_cells

Record = dict[str, Any]

_NO_FILE = (
    "kept a row with {!r} as its {}, which is not a file name. If the row holds totals or units, "
    "remove it"
)
SIDES = ("width", "height")
_EXPONENT = re.compile(r"\d\.\d+e\+?\d+", re.I)  # as spreadsheets and numpy write numbers
# Not "1.000" or "1,000", where the separator may mark thousands.
_WHOLE = re.compile(r"\+?(\d+)(?:[.,]0{0,2}|\.0{4,})?|(\d{4,})\.000")
# How pandas, R, spreadsheets, databases and crawlers write a missing value.
_UNKNOWN = re.compile(r"|-?nan|<?na>?|#?n/a|none|null|\\n|-|-1(\.0*)?", re.I)


class RecordError(ValueError):
    """A problem with the record at `offset`. The caller adds the file's name and the line."""

    def __init__(self, offset: int, problem: object) -> None:
        super().__init__(str(problem))
        self.offset = offset


@dataclass(frozen=True)
class ListFormat:
    """The detected format of a text list."""

    start: int = 0  # the offset of the first record
    dialect: Dialect | None = None  # None for JSON Lines
    wanted: tuple[str, ...] | None = None  # the columns to keep; None keeps all
    file_column: str | None = None  # a column that names a file in nearly all the first rows
    kinds: tuple[str | None, ...] = ()  # each column's `kind_of`, if the first rows agree on it

    def records(
        self, lines: Iterable[bytes], offset: int, doubt: Doubt, are_one_record: bool = False
    ) -> Iterator[tuple[int, int, Record]]:
        """Yields (offset, length, record) for `lines`, which start at byte `offset`.

        `doubt` is called with a warning for each row that lacks its file name. `are_one_record` is
        as in `Rows`.
        """
        source, dialect, path = Lines(lines, offset), self.dialect, self.file_column
        records: Iterator[Record | None]
        if dialect is None:
            records = map(self._from_json, source)
        else:
            rows = Rows(dialect, source, _refuse, are_one_record)
            records = (self._from_cells(cells, dialect) for cells in rows)
        try:
            for record in records:
                if record is not None:
                    for side in SIDES:
                        if side in record:
                            record[side] = as_side(side, record[side])
                    if path is not None and "." not in (cell := record[path]) and "/" not in cell:
                        doubt(_NO_FILE.format(cell[:40], path))
                    yield offset, source.offset - offset, record
                offset = source.offset
        except (ValueError, RecursionError) as error:
            raise RecordError(offset, error) from None

    def may_be_reordered(self, line: bytes) -> bool:
        """Whether a file or a number in this row has left its column for another one."""
        if self.dialect is None or not any(self.kinds):
            return False
        text, delimiter = line.decode(errors="replace"), self.dialect.delimiter
        try:
            cells = csv_cells([text], delimiter)
        except (csv.Error, TypeError):  # stray quotes, or a delimiter of several characters
            cells = [cell.strip() for cell in text.split(delimiter)]
        lost, gained = set(), set()
        for cell, kind in zip(cells, self.kinds, strict=False):
            if cell and kind is not None and kind_of(cell) != kind:
                lost.add(kind)
                gained.add(kind_of(cell))
        return any(lost & gained)

    def _from_cells(self, cells: list[str], dialect: Dialect) -> Record | None:
        columns = dialect.columns
        if not any(cells):
            return None
        if dialect.has_header and _may_be_header(cells, dialect):
            if plain_names(cells) == plain_names(columns):
                return None  # the header repeats in concatenated files
            # It cannot be followed, since a reader that starts below this line never sees it.
            if _is_another_header(cells, dialect):
                raise ValueError(
                    f"this is a second header, {str(cells)[:200]}, which differs from the first, "
                    f"{list(columns)}. Keep such lists in separate files, or give them the same "
                    "columns in the same order"
                )
        if len(cells) < len(columns) or any(cells[len(columns) :]):
            remedy = ". To keep the extra cells in the last column, pass quoting=False"
            raise ValueError(
                f"expected {', '.join(filter(None, columns))} separated by {dialect.delimiter!r}, "
                f"but found {len(cells)} cell(s): {str(cells)[:200]}"
                + remedy
                * (len(cells) > len(columns))
            )
        return self._chosen(
            {name: cell for name, cell in zip(columns, cells, strict=False) if name}
        )

    def _from_json(self, line: str) -> Record | None:
        if not line.strip():
            return None
        record = json.loads(line)
        if not isinstance(record, dict):
            raise ValueError("expected a JSON object")
        if (names := spellings(keys := tuple(record), self.wanted)) != keys:
            record = dict(zip(names, record.values(), strict=True))
        return self._chosen(record)

    def _chosen(self, record: Record) -> Record:
        if self.wanted is None:
            return record
        if missing := [name for name in self.wanted if name not in record]:
            raise ValueError(f"no field {missing[0]!r} among {list(record)}")
        return {name: record[name] for name in self.wanted}


def _refuse(problem: str) -> None:
    raise ValueError(problem)


def _may_be_header(cells: Sequence[str], dialect: Dialect) -> bool:
    """A quick test that nearly all records fail: a cell is a column's name, or all are words."""
    return "".join(cells).isidentifier() or not dialect.names.isdisjoint(map(plain_name, cells))


def _is_another_header(cells: list[str], dialect: Dialect) -> bool:
    """Whether the row consists of column names: mostly the first header's, or usual ones."""
    names = plain_names(filter(None, cells))
    if len(set(names)) < 2 or any(map(kind_of, cells)):
        return False
    known = dialect.names.intersection(names)
    return 2 * len(known) > len(names) or all(n in known or is_usual_name(n) for n in names)


def spelt(name: str, wanted: Sequence[str] | None, otherwise: str) -> str:
    """Returns the wanted field, `width` or `height` that matches `name`, else `otherwise`."""
    plain = plain_name(name)
    return next(
        (field for field in (*(wanted or ()), *SIDES) if plain_name(field) == plain), otherwise
    )


@lru_cache(maxsize=64)
def spellings(names: tuple[str, ...], wanted: tuple[str, ...] | None) -> tuple[str, ...]:
    """Respells column names to match `wanted`, `width` and `height`.

    A column keeps its name if the new one is taken, as when a list has both `Width` and `width`.
    """
    pairs = ((name, spelt(name, wanted, name)) for name in names)
    return tuple(name if respelt in names else respelt for name, respelt in pairs)


def columns_for(table: str, present: Sequence[str], wanted: Mapping[str, str]) -> dict[str, str]:
    """Returns {field: column} for `wanted`, which is {column: field}.

    A name that has no exact match in `present` is matched by its `plain_name`.
    """
    columns = {}
    for name, field in wanted.items():
        found = [own for own in present if own == name]
        found = found or [own for own in present if plain_name(own) == plain_name(name)]
        if not found:
            raise DataError(f"{table} has no column {name!r} among {list(present)[:50]}")
        if len(found) > 1:
            raise DataError(f"{table} names the column {name!r} twice")
        columns[field] = found[0]
    return columns


def as_side(name: str, value: Any) -> int | None:
    """Parses a width or a height. Returns None if the cell marks it as unknown."""
    if type(value) is int and value >= 0:
        return value
    text = str(value).strip()
    match = _WHOLE.fullmatch(str(float(text)) if _EXPONENT.fullmatch(text) else text)
    if match is not None:
        return int(match[1] or match[2])
    if _UNKNOWN.fullmatch(text):
        return None
    raise ValueError(f"{name} must be a whole number of pixels, such as 1024, not {value!r}")
