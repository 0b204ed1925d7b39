"""Detects which of a list's first lines, if any, is its header."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipeline.formats.records.cells import is_column_of_data, is_identifier, is_usual_name, kind_of
from pipeline.formats.records.delimiters import DELIMITERS, NOT_IN_PROSE
from pipeline.formats.records.head import TITLE_LINES, Head, used_width
from pipeline.formats.records.records import spelt
from pipeline.formats.records.rows import Dialect


class Header(NamedTuple):
    """A line that may be the header. Candidates are compared as tuples, and the greatest wins."""

    fits: bool  # the rows below have the same number of cells
    has_usual_names: bool
    stands_out: bool  # a column below holds files, numbers or ids
    has_rare_delimiter: bool  # it is split by a delimiter that captions rarely contain
    width: int
    earliness: int  # the negated line number
    dialect: Dialect

    @property
    def is_obvious(self) -> bool:
        return self.has_usual_names or (self.stands_out and _are_short(self.dialect.columns))


def find_header(head: Head) -> Header | None:
    if head.given.header is False:
        return None
    return max(_headers(head), key=lambda header: header[:-1], default=None)


def _headers(head: Head) -> Iterator[Header]:
    """Yields the most likely header for each delimiter that has a candidate."""
    given = head.given
    for delimiter in DELIMITERS if given.delimiter is None else (given.delimiter,):
        found = []
        for at in head.non_blank[: 1 if given.header else TITLE_LINES]:
            cells = head.cells(at, delimiter)
            columns = tuple(spelt(cell, given.fields, cell.lower()) for cell in cells)
            dialect = Dialect(delimiter, columns, True, given.quoting)
            if given.fields is not None:
                if set(given.fields) <= set(columns):
                    found.append(Header(True, True, True, False, len(columns), -at, dialect))
            elif header := _as_header(head, at, cells, dialect):
                found.append(header)
            elif "file" in map(kind_of, cells) and len(cells) > 1:
                break  # the records have begun
        # The first line wins a tie, because the lines above a header are skipped as a title.
        if found and found[0].fits and found[0].has_usual_names:
            yield found[0]
        elif found:
            yield max(found, key=lambda header: (header.fits, header.stands_out))


def _as_header(head: Head, at: int, cells: list[str], dialect: Dialect) -> Header | None:
    """Scores line `at` as a header. Returns None if it looks like a record or a title."""
    _, rows = head.rows(at + 1, dialect)
    fitting = [row for row in rows if used_width(row) <= used_width(cells) <= len(row)]
    header = Header(
        fits=rows[:1] == fitting[:1] or 2 * len(fitting) > len(rows),
        has_usual_names=any(map(is_usual_name, cells)),
        stands_out=any(map(is_column_of_data, zip(*fitting, strict=False))),
        has_rare_delimiter=dialect.delimiter in NOT_IN_PROSE and len(cells) > 1,
        width=len(cells),
        earliness=-at,
        dialect=dialect,
    )
    if head.given.header:
        return header._replace(fits=len(cells) > 1)
    named = [cell for cell in cells if cell]
    is_data = any(map(kind_of, named)) or (
        not header.has_usual_names
        and any(
            is_identifier(cell) and all(is_identifier(row[column]) for row in fitting)
            for column, cell in enumerate(cells[: used_width(cells)])
        )
    )
    is_split = not any(strong in cell for cell in named for strong in NOT_IN_PROSE)
    are_names = header.has_usual_names or header.stands_out or _are_short(named)
    is_likely = header.fits or (header.has_usual_names and _are_short(named))
    if len(named) < 2 or is_data or head.lines[at].startswith("sep="):
        return None
    return header if is_split and are_names and is_likely else None


def _are_short(names: Sequence[str]) -> bool:
    return all(len(name.split()) <= 3 for name in names)
