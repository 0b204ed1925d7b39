"""Detects a text list's format from its first lines: JSON or not, header, delimiter and quoting."""

import re
from dataclasses import replace
from itertools import chain, compress, islice

from pipeline.formats.records.cells import (
    is_column_of_data,
    is_data,
    is_usual_name,
    kind_of,
    plain_names,
)
from pipeline.formats.records.delimiters import find_delimiter
from pipeline.formats.records.head import TITLE_LINES, Head, used_width
from pipeline.formats.records.header import Header, find_header
from pipeline.formats.records.records import ListFormat, RecordError
from pipeline.formats.records.rows import Dialect

_NAME_THEM = "Name the columns with fields=, or pass header=True if the first line names them"


def detect_format(head: Head) -> ListFormat:
    """Returns the list's format. Raises RecordError if it cannot be detected."""
    given, lines, non_blank = head.given, head.lines, head.non_blank
    if not non_blank:
        raise RecordError(0, "the list is empty")
    if re.match(r"\s*\[\s*(\{|$)", lines[non_blank[0]]):
        raise head.error(non_blank[0], "this is a JSON array. Save it as JSON Lines")
    if _is_json_object(lines[non_blank[0]]):
        return ListFormat(wanted=given.fields)
    if non_blank[1:] and _is_json_object(lines[non_blank[1]]) and '"' not in lines[non_blank[0]]:
        return ListFormat(head.offsets[non_blank[1]], None, given.fields)  # below a title
    if header := find_header(head):
        return _with_header(head, header)
    if given.fields is not None:
        return _without_header(head, given.fields)
    if all(re.search(r"\.(tar|tgz|tar\.\w+)\s*$", lines[at]) for at in non_blank[-2:]):
        raise head.error(non_blank[0], "this lists shards. Read it with walk_index()")
    raise head.error(non_blank[0], f"found no header that fits the rows below it. {_NAME_THEM}")


def _with_header(head: Head, header: Header) -> ListFormat:
    at, dialect = -header.earliness, header.dialect
    named = [name for name in dialect.columns if name]
    if len(set(named)) < len(named):
        raise head.error(at, f"the header names a column twice: {str(named)[:200]}")
    if len(dialect.columns) == 1 and head.given.delimiter is None:
        # A single column is never split, but CSV quoting needs a delimiter of one character.
        dialect = replace(dialect, delimiter=",")
    if not header.is_obvious and not head.given.header:
        raise head.error(
            at,
            f"cannot tell whether {str(named)[:200]} is the header or a record. If it is the "
            "header, pass header=True, and otherwise name the columns with fields=",
        )
    dialect = _with_quoting(head, at + 1, dialect, is_quoted='"' in head.lines[at])
    _, rows = head.rows(at + 1, dialect)
    _check_title(head, at, rows, dialect, len(named))
    file_column = _file_column(head, at + 1, dialect)
    return ListFormat(head.offsets[at + 1], dialect, head.given.fields, file_column, _kinds(rows))


def _without_header(head: Head, columns: tuple[str, ...]) -> ListFormat:
    given, non_blank = head.given, head.non_blank
    if len(columns) == 1 and not given.header:
        delimiter = given.delimiter or ("," if given.quoting else "#;#")
        return ListFormat(0, Dialect(delimiter, columns, False, bool(given.quoting)))
    try:
        lines = [head.lines[at] for at in non_blank]
        delimiter = given.delimiter or find_delimiter(lines, max(2, len(columns)))
    except ValueError as error:
        raise head.error(non_blank[0], error) from None
    may_begin = (at for at in non_blank[:TITLE_LINES] if not head.lines[at].startswith("sep="))
    first = next((at for at in may_begin if delimiter in head.lines[at]), non_blank[0])
    dialect = _with_quoting(head, first, Dialect(delimiter, columns, False, given.quoting))
    _check_title(head, first, head.rows(first, dialect)[1], dialect, 1)
    if given.header is not False:
        _check_first_record(head, first, dialect)
    ends = [head.lines[at].rstrip(" \r\n") for at in non_blank if at >= first]
    is_padded = all(e.endswith(delimiter) and e.count(delimiter) >= len(columns) for e in ends)
    if is_padded and ends[1:] and delimiter != "\t" and given.quoting is None:
        raise head.error(
            first,
            f"every line ends with {delimiter!r}. If that marks an empty column, add a name for "
            f"it to fields=, and if it is part of {columns[-1]}, pass quoting=False",
        )
    start = head.offsets[first] if first > non_blank[0] else 0
    return ListFormat(start, dialect, None, _file_column(head, first, dialect))


def _check_title(
    head: Head, start: int, rows: list[list[str]], dialect: Dialect, least_cells: int
) -> None:
    """Raises if a line above `start`, which would be skipped as a title, may be a record.

    Such a line names a file, or has `least_cells` with an id or a number wherever `rows` do.
    """
    of_data = [is_column_of_data(column) for column in zip(*rows, strict=False)]
    for at in head.non_blank:
        if at >= start or head.lines[at].startswith("sep="):
            continue
        cells = head.cells(at, dialect.delimiter)
        is_alike = used_width(cells) >= least_cells and all(map(is_data, compress(cells, of_data)))
        if is_alike or "file" in map(kind_of, cells):
            raise head.error(
                at,
                f"cannot tell whether {head.lines[at].strip()[:80]!r} is a title or a record. If "
                f"it is a title, remove it. If not, move it below line {start + 1}, with all its "
                "cells",
            )


def _kinds(rows: list[list[str]]) -> tuple[str | None, ...]:
    found = ({kind_of(cell) for cell in column if cell} for column in zip(*rows, strict=False))
    return tuple(kinds.pop() if len(kinds) == 1 else None for kinds in found)


def _file_column(head: Head, start: int, dialect: Dialect) -> str | None:
    """Returns the first wanted column that names a file in all but at most two of the rows."""
    if "file" not in map(kind_of, chain(*head.rows(start, dialect, most=3)[1])):
        return None
    _, rows = head.rows(start, dialect)
    for at, name in enumerate(dialect.columns):
        files = sum(kind_of(row[at]) == "file" for row in rows if at < len(row))
        is_wanted = name in (head.given.fields or filter(None, dialect.columns))
        if is_wanted and files >= max(2, len(rows) - 2):
            return name
    return None


def _check_first_record(head: Head, at: int, dialect: Dialect) -> None:
    """Raises if the first record may be a header whose names differ from `fields`."""
    cells, columns = head.cells(at, dialect.delimiter), dialect.columns
    if any(map(kind_of, cells)) and not head.given.header:
        return
    names, (_, rows) = plain_names(cells), head.rows(at + 1, dialect)
    missing = [
        c for c, name in zip(columns, plain_names(columns), strict=True) if name not in names
    ]
    stands_out = bool(rows) and all("file" in map(kind_of, row) for row in islice(rows, 8))
    is_named = all(map(is_usual_name, cells))
    if head.given.header or len(missing) < len(columns) or is_named or stands_out:
        raise head.error(
            at,
            f"the header lacks {missing}. It has {names}. If this line is a record, pass "
            "header=False",
        )


def _with_quoting(head: Head, start: int, dialect: Dialect, is_quoted: bool = False) -> Dialect:
    """Sets `seems_quoted` by a vote among the first rows, if any of them has quotes.

    `is_quoted` says that the header has quotes, which counts as one vote for each row.
    """
    if dialect.quoting and len(dialect.delimiter) > 1:
        raise head.error(
            0, f"quoting=True needs a delimiter of one character, not {dialect.delimiter!r}"
        )
    rows, found = head.rows(start, dialect)
    votes = rows.votes
    # If most lines have quotes that CSV does not need, the writer probably quotes every cell.
    habitual = votes["either"] if 2 * votes["either"] > len(found) > 1 else 0
    quoted = votes["quoted"] + habitual + is_quoted * len(found)
    if not quoted and not votes["plain"]:
        return dialect
    return replace(dialect, seems_quoted=quoted >= votes["plain"])


def _is_json_object(line: str) -> bool:
    return bool(re.match(r'\s*\{\s*["}]', line))
