"""Finds where a record begins in the middle of a text list, without reading it from the start.

A cut depends only on the list's bytes and on the offset at which the search starts. So the readers
of two neighbouring slices find the same cut. If a quoted cell with line breaks fools the search,
the reader of the earlier slice finds that no record ends at the cut, and must raise.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from pipeline.formats.records.records import ListFormat, RecordError

# Takes an offset, and yields the lines from there on with their endings.
LinesFrom = Callable[[int], Iterator[bytes]]

_LINES_TRIED = 64
_RECORDS_CHECKED = 8


def cut_after(offset: int, list_format: ListFormat, lines_from: LinesFrom) -> int:
    """Returns the offset of the first record that begins after `offset`."""
    if offset <= list_format.start:
        return list_format.start
    dialect, starts = list_format.dialect, list[int]()
    may_be_quoted = dialect is not None and dialect.may_be_quoted
    for line in islice(lines_from(offset), _LINES_TRIED):
        offset += len(line)
        if not may_be_quoted or _begins_a_record(offset, list_format, lines_from):
            return offset
        starts.append(offset)
    return starts[0] if starts else offset


def _begins_a_record(start: int, list_format: ListFormat, lines_from: LinesFrom) -> bool:
    """Inside a quoted cell, the next records fail to parse, or one has a quote too many."""
    records = list_format.records(lines_from(start), start, lambda _: None)
    lines, position, quotes = lines_from(start), start, 0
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
