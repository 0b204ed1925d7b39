"""Parses the records of a text list whose format is known, from its start or from any offset."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from pipeline.formats.records.dialect import Dialect, rough_rows
from pipeline.formats.records.records import (
    SIDES,
    Record,
    RecordError,
    as_side,
    decoded_line,
    kind_of,
    spellings,
)

Doubt = Callable[[str], None]  # receives a warning about a row that may not be what it seems
LinesFrom = Callable[[int], Iterator[bytes]]  # yields the lines from an offset on

_LINES_TRIED = 64
_RECORDS_CHECKED = 8
_parse_json = json.JSONDecoder().raw_decode  # twice as fast as `loads` on short rows


@dataclass(frozen=True)
class ListFormat:
    start: int  # the offset of the first record
    wanted: tuple[str, ...] | None  # the columns to keep; None keeps all
    dialect: Dialect | None = None  # None for JSON Lines
    kinds: tuple[str | None, ...] = ()  # each column's `kind_of`, if most first rows agree on it

    def records(
        self, lines: Iterable[bytes], start: int, doubt: Doubt | None = None
    ) -> Iterator[tuple[int, int, Record]]:
        """Yields (offset, length, record) for `lines`, which begin at byte `start`."""
        if self.dialect is None:
            records = self._json_records(lines, start)
        else:
            records = self._delimited_records(self.dialect, lines, start, doubt)
        for offset, length, record in records:
            for side in SIDES:
                if side in record:
                    record[side] = as_side(side, record[side], offset)
            yield offset, length, record

    def _json_records(
        self, lines: Iterable[bytes], start: int
    ) -> Iterator[tuple[int, int, Record]]:
        for offset, length, record in json_objects(lines, start):
            keys = tuple(record)
            names = spellings(keys, self.wanted)
            if names != keys:
                record = dict(zip(names, record.values(), strict=True))
            if self.wanted is not None:
                try:
                    record = {name: record[name] for name in self.wanted}
                except KeyError as error:
                    raise RecordError(offset, f"no field {error} among {list(record)}") from None
            yield offset, length, record

    def _delimited_records(
        self, dialect: Dialect, lines: Iterable[bytes], start: int, doubt: Doubt | None
    ) -> Iterator[tuple[int, int, Record]]:
        names = self.wanted or filter(None, dialect.columns)
        places = {name: dialect.columns.index(name) for name in names}
        path = next((name for name, at in places.items() if self.kinds[at] == "file"), None)
        for offset, length, cells in dialect.rows(lines, start):
            record = {name: cells[at] for name, at in places.items()}
            if doubt and path and "." not in record[path] and "/" not in record[path]:
                doubt(
                    f"kept a row with {record[path][:40]!r} as its {path}, which is not a file "
                    "name. If the row holds totals or units, remove it"
                )
                doubt = None  # once is enough
            yield offset, length, record

    def may_be_reordered(self, line: bytes) -> bool:
        """Whether a file or a number in this row has left its column for another one."""
        dialect = self.dialect
        if dialect is None or not dialect.has_header:
            return False
        (cells,) = rough_rows([line.decode(errors="replace")], dialect.delimiter, dialect.quoting)
        lost, gained = set(), set()
        for cell, kind in zip(cells, self.kinds, strict=False):
            if cell and kind is not None and kind_of(cell) != kind:
                lost.add(kind)
                gained.add(kind_of(cell))
        return any(lost & gained)

    def cut_after(self, offset: int, lines_from: LinesFrom) -> int:
        """Returns the offset of the first record that begins after `offset`.

        The cut depends only on the list's bytes and on `offset`, so the readers of two neighbouring
        slices find the same one. If a quoted cell with line breaks fools the search, the reader of
        the earlier slice finds that no record ends at the cut, and must raise.
        """
        if offset <= self.start:
            return self.start
        may_be_quoted = self.dialect is not None and self.dialect.may_be_quoted
        starts = []
        for line in islice(lines_from(offset), _LINES_TRIED):
            offset += len(line)
            if not may_be_quoted or self._begins_a_record(offset, lines_from):
                return offset
            starts.append(offset)
        return starts[0] if starts else offset

    def _begins_a_record(self, start: int, lines_from: LinesFrom) -> bool:
        """Inside a quoted cell, the next records fail to parse, or one has a quote too many."""
        records = self.records(lines_from(start), start)
        lines = lines_from(start)
        position, quotes = start, 0
        try:
            for offset, length, _ in islice(records, _RECORDS_CHECKED):
                while position < offset + length:
                    line = next(lines)
                    position += len(line)
                    quotes += line.count(b'"')
                if quotes % 2:
                    return False
        except RecordError:
            return False
        return True


def json_objects(lines: Iterable[bytes], offset: int) -> Iterator[tuple[int, int, Record]]:
    """Yields (offset, length, object) for JSON Lines that begin at `offset`."""
    for line in lines:
        text = decoded_line(line, offset).strip()
        if text:
            try:
                record, end = _parse_json(text)
            except (ValueError, RecursionError) as error:
                raise RecordError(offset, error) from None
            if type(record) is not dict or end < len(text):
                raise RecordError(offset, "expected a JSON object, and nothing else on its line")
            yield offset, len(line), record
        offset += len(line)
