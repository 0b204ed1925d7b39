"""Parses the records of a text list whose format is known, from its start or from any offset.

A cell that begins with a quote is CSV, and `csv.reader` parses its row. But a caption in raw text
may begin with a quote too. So unless the user passes `quoting=`, a row that makes sense in both
ways is an error.
"""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from pipeline.base.limits import LINE_BYTES
from pipeline.formats.records.records import (
    SIDES,
    Record,
    RecordError,
    as_side,
    decoded_line,
    is_usual_name,
    kind_of,
    names_text,
    plain_name,
    spellings,
)

Doubt = Callable[[str], None]  # receives a warning about a row that may not be what it seems
LinesFrom = Callable[[int], Iterator[bytes]]  # yields the lines from an offset on

# To cut a list, this many lines are tried as a start, each by parsing this many records from it.
_LINES_TRIED, _RECORDS_CHECKED = 64, 8
_parse_json = json.JSONDecoder().raw_decode  # twice as fast as `loads` on short rows
_SAY_WHETHER_QUOTED = "Say which, with quoting=True or quoting=False (--quoting or --no-quoting)"
_IF_NOT_QUOTED = "If the quotes are part of the text, pass quoting=False (--no-quoting)"
# Spaces after a line's closing quote are harmless, but the strict parser rejects them.
_QUOTE_AND_SPACES = re.compile(r'" +(?=\r?\n?$)')


def rough_rows(lines: Sequence[str], delimiter: str, quoting: bool | None) -> list[list[str]]:
    """Splits lines without any check. That is enough to tell what their columns hold."""
    rows = [line.split(delimiter) for line in lines]
    if len(delimiter) == 1 and quoting is not False:
        with suppress(csv.Error):
            rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    return [list(map(str.strip, row)) for row in rows]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    columns: tuple[str, ...]  # "" for a column without a name
    has_header: bool
    quoting: bool | None  # the user's argument
    is_csv: bool  # whether the first lines show that a CSV writer made the list

    @property
    def may_be_quoted(self) -> bool:
        return len(self.delimiter) == 1 and self.quoting is not False

    def rows(self, lines: Iterable[bytes], offset: int) -> Iterator[tuple[int, int, list[str]]]:
        """Yields (offset, length, cells) for each record in `lines`, which start at `offset`."""
        lines = iter(lines)
        width = len(self.columns)
        trusts_quotes = self.may_be_quoted and (self.is_csv or self.quoting)
        for line in lines:
            length = len(line)
            text = decoded_line(line, offset)
            cells = self._as_one_line(text) if trusts_quotes and '"' in text else []
            if len(cells) != width:
                cells = list(map(str.strip, text.split(self.delimiter)))
                if '"' in text and self._has_quoted_cell(cells):
                    taken = [line]
                    cells = self._quoted_row(taken, lines, offset)
                    length = sum(map(len, taken))
                elif len(cells) > width:
                    cells = self._unquoted_row(text)
            if any(cells) and not (self.has_header and self._is_header(cells, offset)):
                if len(cells) != width:
                    cells = self._without_padding(cells, offset)
                yield offset, length, cells
            offset += length

    def _split(self, text: str) -> list[str]:
        """Splits a line so that the last cell keeps any extra delimiters."""
        return [cell.strip() for cell in text.split(self.delimiter, len(self.columns) - 1)]

    def _unquoted_row(self, text: str) -> list[str]:
        """Below a header or with `quoting=True`, extra cells mean damage, unless they are prose."""
        cells = self._split(text)
        is_counted = self.may_be_quoted and (self.has_header or self.quoting)
        if not is_counted or len(cells) == 1 or (not self.quoting and self._ends_in_prose(cells)):
            return cells
        return [cell.strip() for cell in text.split(self.delimiter)]

    def _ends_in_prose(self, cells: list[str]) -> bool:
        """Whether the extra delimiters can only be part of a caption in the last cell."""
        *others, caption = cells
        _, *extra = caption.split(self.delimiter)
        is_scepters = any(name.lower().endswith(":file") for name in self.columns)
        is_prose = is_scepters or all(part[:1] in " " for part in extra)
        is_caption = names_text(self.columns[-1]) and all(map(kind_of, filter(None, others)))
        return is_prose and is_caption and any(map(str.strip, extra))  # and not just padding

    def _without_padding(self, cells: list[str], offset: int) -> list[str]:
        width = len(self.columns)
        if len(cells) >= width and not any(cells[width:]):
            return cells[:width]
        problem = (
            f"expected {', '.join(filter(None, self.columns))} separated by {self.delimiter!r}, "
            f"but found {len(cells)} cell(s): {str(cells)[:200]}"
        )
        if len(cells) < width:
            raise RecordError(offset, problem)
        cure = "To keep the extra cells in the last column, pass quoting=False (--no-quoting)"
        raise RecordError(offset, problem, cure)

    def _has_quoted_cell(self, cells: list[str]) -> bool:
        return self.may_be_quoted and '"' in [cell[:1] for cell in cells[: len(self.columns)]]

    @cached_property
    def _csv(self) -> Any:
        """The parser's settings. Checking them again for each row takes as long as the parsing."""
        # csv's limit on a cell holds for the whole process, so only ever raise it.
        csv.field_size_limit(max(csv.field_size_limit(), LINE_BYTES.value))
        return csv.reader((), delimiter=self.delimiter, skipinitialspace=True, strict=True).dialect

    def _as_one_line(self, text: str) -> list[str]:
        """A short cut for the usual quoted row. Returns [] if the line is not a whole row."""
        try:
            return list(map(str.strip, next(csv.reader([text], self._csv))))
        except csv.Error:
            return []

    def _quoted_row(self, taken: list[bytes], rest: Iterator[bytes], offset: int) -> list[str]:
        """Parses the row whose first line is in `taken`, and appends its other lines."""
        try:
            row = next(csv.reader(_row_lines(taken, rest, offset), self._csv))
        except csv.Error as error:
            text = decoded_line(taken[0], offset)
            if self.quoting is None and len(taken) == 1 and self._has_only_quotations(text):
                return self._unquoted_row(text)
            problem = f"the quotes in {text.strip()[:80]!r} are not valid CSV ({error})"
            raise RecordError(offset, problem, _IF_NOT_QUOTED) from None
        cells = list(map(str.strip, row))
        if self.quoting is None and (len(taken) > 1 or not self.is_csv):
            texts = [decoded_line(line, offset) for line in taken]
            if self._may_be_raw_text(texts, cells):
                problem = f"the quotes in {texts[0].strip()[:80]!r} may be CSV quoting or just text"
                raise RecordError(offset, problem, _SAY_WHETHER_QUOTED)
        return cells

    def _has_only_quotations(self, text: str) -> bool:
        """Whether each cell that begins with a quote is like `"Night" by a painter`."""
        quoted = [cell for cell in self._split(text) if cell.startswith('"')]
        return all(cell.count('"') % 2 == 0 and not cell.endswith('"') for cell in quoted)

    def _may_be_raw_text(self, texts: list[str], cells: list[str]) -> bool:
        """Whether the lines of a valid CSV row also make sense if their quotes are just text."""
        first, *further = texts
        if not further:  # like `"Night"`, whose quotes a CSV writer need not have added
            return first.count('"') == 2 and not any(self.delimiter in cell for cell in cells)

        # The lines may be separate records between two stray quotes. Those have a file where this
        # row has one. In a list without files, they have no space after the delimiter as prose has.
        files = [at for at, cell in enumerate(cells) if kind_of(cell) == "file"]
        is_spaced = f'{self.delimiter} "' in first

        def may_be_record(text: str) -> bool:
            own = self._split(text)
            if len(own) < len(self.columns):
                return False
            if files:
                return any(kind_of(cell) == "file" for at, cell in enumerate(own) if at in files)
            return text is first or is_spaced or text.partition(self.delimiter)[2][:1] != " "

        return len(self.columns) > 1 and may_be_record(first) and any(map(may_be_record, further))

    @cached_property
    def _names(self) -> frozenset[str]:
        """The columns' names in lower case, with each usual way of joining their words."""
        names = {column.lower() for column in self.columns if column}
        for joint in "_ -":
            names |= {plain_name(name).replace("_", joint) for name in names}
        return frozenset(names)

    def _is_header(self, cells: list[str], offset: int) -> bool:
        """Whether the header comes again, as in concatenated files. Raises if it differs.

        Another header cannot be followed, since a reader that starts below it never sees it.
        """
        if self._names.isdisjoint(map(str.lower, cells)) and not "".join(cells).isidentifier():
            return False  # a quick answer for nearly all records
        if list(map(plain_name, cells)) == list(map(plain_name, self.columns)):
            return True
        if _is_another_header(cells, self._names):
            raise RecordError(
                offset,
                f"this is a second header, {str(cells)[:200]}, which differs from the first, "
                f"{list(self.columns)}. Keep such lists in separate files, or give them the same "
                "columns in the same order",
            )
        return False


def _row_lines(taken: list[bytes], rest: Iterator[bytes], offset: int) -> Iterator[str]:
    """Yields the line in `taken`, and then moves lines there from `rest` as they are asked for."""
    length = 0
    for line in taken:
        text = decoded_line(line, offset + length)
        length += len(line)
        if len(taken) > 1 and length > LINE_BYTES.value:
            problem = (
                f"a quoted row goes on for over {LINE_BYTES.value:,} bytes. If that is expected, "
                f"raise {LINE_BYTES.variable}"
            )
            raise RecordError(offset, problem, _IF_NOT_QUOTED)
        yield _QUOTE_AND_SPACES.sub('"', text) if '" ' in text else text
        taken.extend(islice(rest, 1))


def _is_another_header(cells: list[str], first_header: frozenset[str]) -> bool:
    """Whether the row consists of column names: mostly the first header's, or usual ones."""
    names = [plain_name(cell) for cell in cells if cell]
    new = [name for name in names if name not in first_header]
    if 2 * len(new) >= len(names) and not all(map(is_usual_name, new)):
        return False
    return len(set(names)) > 1 and not any(map(kind_of, cells))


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
        return bool((lost & gained) - {""})  # "" is the kind of other text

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
