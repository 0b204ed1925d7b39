"""How to read a list: its kind, header, delimiter and quoting, judged by its first lines."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import NamedTuple

from pipeline.formats.lists.cells import is_code, is_usual_name, kind_of, plain_names
from pipeline.formats.lists.delimiters import DELIMITERS, NOT_IN_PROSE, find_delimiter
from pipeline.formats.lists.records import Layout, RecordError, spelt
from pipeline.formats.lists.rows import Dialect, Lines, Rows, csv_cells

HEAD_LINES = 64  # that `find_layout` looks at
_TITLE_LINES = 8
_NAME_THEM = "Name the columns with fields=, or pass header=True if the first line does"


@dataclass(frozen=True)
class Given:
    """What the user has said of a list. None is for us to find out."""

    fields: tuple[str, ...] | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    header: bool | None = None


class _Header(NamedTuple):
    """A line that may be the header. Of two, the greater is the likelier."""

    fits: bool  # the rows below it
    has_usual_names: bool
    stands_out: bool  # from a column of files or numbers
    is_set_apart: bool  # by a delimiter that prose does not have
    width: int
    earliness: int
    dialect: Dialect


def find_layout(head: list[bytes], given: Given) -> Layout:
    return _Head(head, given).layout()


class _Head:
    def __init__(self, head: list[bytes], given: Given) -> None:
        self._given = given
        self._lines = [line.decode(errors="replace").lstrip("\ufeff") for line in head]
        self._offsets = [0, *accumulate(map(len, head))]
        self._filled = [at for at, line in enumerate(self._lines) if line.strip()]
        self._delimiters = DELIMITERS if given.delimiter is None else (given.delimiter,)

    def layout(self) -> Layout:
        given, lines, filled = self._given, self._lines, self._filled
        if not filled:
            raise RecordError(0, "the list is empty")
        if re.match(r"\s*\[\s*(\{|$)", lines[filled[0]]):
            raise self._error(filled[0], "this is a JSON array. Save it as JSON Lines")
        if _is_json_object(lines[filled[0]]):
            return Layout(wanted=given.fields)
        if filled[1:] and _is_json_object(lines[filled[1]]) and '"' not in lines[filled[0]]:
            return Layout(self._offsets[filled[1]], None, given.fields, self._title(filled[1]))
        headers = [] if given.header is False else list(self._headers())
        if headers:
            return self._with_header(max(headers, key=lambda header: header[:-1]))
        if given.fields is not None:
            return self._without_header(given.fields)
        if all(re.search(r"\.(tar|tgz|tar\.\w+)\s*$", lines[at]) for at in filled[-2:]):
            raise self._error(filled[0], "this lists shards. Read it with walk_index()")
        raise self._error(filled[0], f"found no header that fits the rows below it. {_NAME_THEM}")

    def _error(self, at: int, problem: object) -> RecordError:
        return RecordError(self._offsets[at], problem)

    def _title(self, start: int) -> tuple[str, ...]:
        title = " ".join(line.strip() for line in self._lines[:start]).strip()
        return (f"took its beginning for a title: {title[:80]!r}",) * bool(title)

    def _cells(self, at: int, delimiter: str) -> list[str]:
        if len(delimiter) == 1 and self._given.quoting is not False:
            with suppress(csv.Error):
                return csv_cells(self._lines[at:], delimiter)
        return [cell.strip() for cell in self._lines[at].split(delimiter)]

    def _rows(self, start: int, dialect: Dialect) -> tuple[Rows, list[list[str]]]:
        """The rows from this line on, as far as they can be read."""
        lines = Lines((line.encode() for line in self._lines[start:]), 0)
        rows, found = Rows(dialect, lines, lambda _: None), list[list[str]]()
        with suppress(ValueError):  # which reading the records will raise again, in its place
            found.extend(filter(any, rows))
        return rows, found

    def _headers(self) -> Iterator[_Header]:
        """For each delimiter, the line that is most likely the header, if any may be."""
        given = self._given
        for delimiter in self._delimiters:
            found = []
            for at in self._filled[: 1 if given.header else _TITLE_LINES]:
                cells = self._cells(at, delimiter)
                columns = tuple(spelt(cell, given.fields, cell.lower()) for cell in cells)
                dialect = Dialect(delimiter, columns, True, given.quoting)
                if given.fields is not None:
                    if set(given.fields) <= set(columns):
                        found.append(_Header(True, True, True, False, len(columns), -at, dialect))
                elif header := self._as_header(at, cells, dialect):
                    found.append(header)
                elif "file" in map(kind_of, cells) and len(cells) > 1:
                    break  # the records have begun
            # Of equals the first, since a later one would turn records into a title.
            if found and found[0].fits and found[0].has_usual_names:
                yield found[0]
            elif found:
                yield max(found, key=lambda header: (header.fits, header.stands_out))

    def _as_header(self, at: int, cells: list[str], dialect: Dialect) -> _Header | None:
        _, rows = self._rows(at + 1, dialect)
        fitting = [row for row in rows if _used(row) <= _used(cells) <= len(row)]
        header = _Header(
            fits=rows[:1] == fitting[:1] or 2 * len(fitting) > len(rows),
            has_usual_names=any(map(is_usual_name, cells)),
            stands_out=any(map(_is_column_of_data, zip(*fitting, strict=False))),
            is_set_apart=dialect.delimiter in NOT_IN_PROSE and len(cells) > 1,
            width=len(cells),
            earliness=-at,
            dialect=dialect,
        )
        if self._given.header:
            return header._replace(fits=len(cells) > 1)
        named = [cell for cell in cells if cell]
        is_data = any(map(kind_of, named)) or (
            not header.has_usual_names
            and any(
                is_code(cell) and all(is_code(row[column]) for row in fitting)
                for column, cell in enumerate(cells[: _used(cells)])
            )
        )
        is_split = not any(strong in cell for cell in named for strong in NOT_IN_PROSE)
        are_names = header.has_usual_names or header.stands_out or _are_short(named)
        is_likely = header.fits or (header.has_usual_names and _are_short(named))
        if len(named) < 2 or is_data or self._lines[at].startswith("sep="):
            return None
        return header if is_split and are_names and is_likely else None

    def _with_header(self, header: _Header) -> Layout:
        at, dialect = -header.earliness, header.dialect
        named = [name for name in dialect.columns if name]
        if len(set(named)) < len(named):
            raise self._error(at, f"the header names a column twice: {named}")
        if len(dialect.columns) == 1 and self._given.delimiter is None:
            dialect = replace(dialect, delimiter=",")  # it splits nothing, but allows CSV's quotes
        doubts: tuple[str, ...] = ()
        above = (self._cells(line, dialect.delimiter) for line in self._filled if line < at)
        if any(_used(cells) >= len(named) or "file" in map(kind_of, cells) for cells in above):
            doubts = self._title(at)
        is_plain_to_see = header.has_usual_names or (header.stands_out and _are_short(named))
        if not is_plain_to_see and not self._given.header:
            doubts += (
                f"took {named} for its header. Pass header=True if it is one, and else fields=",
            )
        dialect = self._with_quoting(at + 1, dialect, is_quoted='"' in self._lines[at])
        file_column = self._file_column(at + 1, dialect)
        return Layout(self._offsets[at + 1], dialect, self._given.fields, doubts, file_column)

    def _without_header(self, columns: tuple[str, ...]) -> Layout:
        given, filled = self._given, self._filled
        if len(columns) == 1 and not given.header:
            delimiter = given.delimiter or ("," if given.quoting else "#;#")
            return Layout(0, Dialect(delimiter, columns, False, bool(given.quoting)))
        try:
            lines = [self._lines[at] for at in filled]
            delimiter = given.delimiter or find_delimiter(lines, max(2, len(columns)))
        except ValueError as error:
            raise self._error(filled[0], error) from None
        may_begin = (at for at in filled[:_TITLE_LINES] if not self._lines[at].startswith("sep="))
        first = next((at for at in may_begin if delimiter in self._lines[at]), filled[0])
        dialect = self._with_quoting(first, Dialect(delimiter, columns, False, given.quoting))
        doubts = self._title(first)
        start = self._offsets[first] if doubts else 0
        if given.header is not False:
            doubts += self._check_first_record(first, dialect)
        ends = [self._lines[at].rstrip(" \r\n") for at in filled if at >= first]
        is_padded = all(e.endswith(delimiter) and e.count(delimiter) >= len(columns) for e in ends)
        if is_padded and ends[1:] and delimiter != "\t":
            doubts += (
                f"took the {delimiter!r} that ends every line for part of {columns[-1]}. If it is "
                "an empty column, give that a name in fields=",
            )
        return Layout(start, dialect, None, doubts, self._file_column(first, dialect))

    def _file_column(self, start: int, dialect: Dialect) -> str | None:
        """The first column that is asked for and names a file in all rows but one or two."""
        _, rows = self._rows(start, dialect)
        for at, name in enumerate(dialect.columns):
            files = sum(kind_of(row[at]) == "file" for row in rows if at < len(row))
            is_wanted = name in (self._given.fields or filter(None, dialect.columns))
            if is_wanted and files >= max(2, len(rows) - 2):
                return name
        return None

    def _check_first_record(self, at: int, dialect: Dialect) -> tuple[str, ...]:
        """It may be a header with other names than the user's."""
        cells, columns = self._cells(at, dialect.delimiter), dialect.columns
        if any(map(kind_of, cells)) and not self._given.header:
            return ()
        names, (_, rows) = plain_names(cells), self._rows(at + 1, dialect)
        missing = [
            c for c, name in zip(columns, plain_names(columns), strict=True) if name not in names
        ]
        stands_out = bool(rows) and all("file" in map(kind_of, row) for row in islice(rows, 8))
        is_named = any(map(is_usual_name, cells)) and (stands_out or all(map(is_usual_name, cells)))
        if self._given.header or len(missing) < len(columns) or is_named:
            raise self._error(
                at,
                f"the header lacks {missing}. It has {names}. If it is a record, pass header=False",
            )
        return (f"took {cells} for a record. Pass header=False if it is one",) * stands_out

    def _with_quoting(self, start: int, dialect: Dialect, is_quoted: bool = False) -> Dialect:
        if dialect.quoting and len(dialect.delimiter) > 1:
            raise self._error(
                0, f"quoting=True needs a delimiter of one character, not {dialect.delimiter!r}"
            )
        rows, found = self._rows(start, dialect)
        signs = rows.signs
        # Quotes that are not needed are a writer's habit if most lines have them.
        habitual = signs["either"] if 2 * signs["either"] > len(found) > 1 else 0
        quoted = signs["quoted"] + habitual + is_quoted * len(found)
        if not quoted and not signs["plain"]:
            return dialect
        return replace(dialect, seems_quoted=quoted >= signs["plain"])


def _is_column_of_data(cells: Sequence[str]) -> bool:
    are_data = [bool(kind_of(cell)) or is_code(cell) for cell in cells]
    return are_data[0] and 2 * sum(are_data) > len(cells)


def _used(cells: Sequence[str]) -> int:
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)


def _are_short(names: Sequence[str]) -> bool:
    return all(len(name.split()) <= 3 for name in names)


def _is_json_object(line: str) -> bool:
    return bool(re.match(r'\s*\{\s*["}]', line))
