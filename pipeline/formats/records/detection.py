"""Finds a text list's format from the user's options and its first lines.

- If several delimiters fit, `#;#` wins, then one that sets the file names apart, then a tab.
- The header is the line with all of `fields`. Without those, it is the first line with a usual
  name, or with words above a column of files, numbers or ids.
- A few lines may stand above it as a title, unless one of them could be a record.
- A cell that begins with a quote is CSV, unless the delimiter is `#;#` or text follows the quote.

Where these rules leave two readings, the error names the option that settles it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from pipeline.base.errors import ArgumentError
from pipeline.base.limits import LINE_BYTES
from pipeline.formats.records.records import (
    RecordError,
    is_data,
    is_usual_name,
    kind_of,
    plain_name,
    spelt,
)
from pipeline.formats.records.text_list import Dialect, ListFormat, rough_rows

HEAD_LINES = 64  # the format is detected from these
_TITLE_LINES = 8  # the header or the first record must be within this many non-blank lines
_DELIMITERS = ("#;#", "\t", ",", ";", "|")
_JSON_OBJECT = re.compile(r'\s*\{\s*["}]')


class Given(NamedTuple):
    """The user's options for a list. An option that is None is detected."""

    fields: tuple[str, ...] | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    header: bool | None = None

    @staticmethod
    def of(fields: Any, delimiter: Any, quoting: Any, header: Any) -> "Given":
        """Validates the user's arguments. Raises ArgumentError for a bad one."""
        if fields is not None and not _are_names(fields):
            raise ArgumentError(f"fields must be a list of distinct names, not {fields!r}")
        if delimiter is not None and (not isinstance(delimiter, str) or delimiter in ("", "\n")):
            raise ArgumentError(
                f"delimiter must be text other than a line break, not {delimiter!r}"
            )
        for name, value in (("quoting", quoting), ("header", header)):
            if not isinstance(value, bool | None):
                raise ArgumentError(f"{name} must be True, False or None, not {value!r}")
        return Given(tuple(fields) if fields else None, delimiter, quoting, header)


def _are_names(fields: Any) -> bool:
    is_list = isinstance(fields, (list, tuple)) and all(isinstance(f, str) and f for f in fields)
    return is_list and 0 < len(fields) == len(set(fields))


class _Line(NamedTuple):
    offset: int
    end: int
    text: str


def detect_format(content: Iterable[bytes], given: Given) -> ListFormat:
    """Returns the format of the list with these lines. Raises RecordError if it is unclear."""
    lines = _first_lines(content)
    if not lines:
        raise RecordError(0, "the list is empty")
    first = lines[0]
    if _JSON_OBJECT.match(first.text):
        return ListFormat(0, given.fields)
    if len(lines) > 1 and _JSON_OBJECT.match(lines[1].text) and '"' not in first.text:
        return ListFormat(lines[1].offset, given.fields)  # below a title
    header = None if given.header is False else _find_header(lines, given)
    if header is not None:
        return _with_header(lines, *header, given)
    if given.fields is not None:
        return _without_header(lines, given.fields, given)
    if all(re.search(r"\.(tar|tgz|tar\.\w+)\s*$", line.text) for line in lines[-2:]):
        raise RecordError(first.offset, "this lists shards. Read it with walk_index()")
    cure = "Name the columns with fields= (--fields), or pass header=True (--header)"
    raise RecordError(first.offset, "found no header that names two or more columns", cure)


def _first_lines(content: Iterable[bytes]) -> list[_Line]:
    """Leaves out blank lines, and the line such as `sep=;` that is meant for Excel."""
    lines: list[_Line] = []
    offset = 0
    for line in islice(content, HEAD_LINES):
        text = line.decode(errors="replace").lstrip("\ufeff")
        if text.strip() and not re.fullmatch(r"sep=.\s*", text):
            lines.append(_Line(offset, offset + len(line), text))
        offset += len(line)
        if offset > LINE_BYTES.value:  # each line is split many times
            break
    return lines


def _rows(lines: Sequence[_Line], delimiter: str, given: Given) -> list[list[str]]:
    rows = rough_rows([line.text for line in lines], delimiter, given.quoting)
    return [row for row in rows if any(row)]


def _cells(line: _Line, delimiter: str, given: Given) -> list[str]:
    return rough_rows([line.text], delimiter, given.quoting)[0]


def _has_file(cells: Iterable[str]) -> bool:
    return any(kind_of(cell.strip(' "\r\n')) == "file" for cell in cells)


def _is_unlike(cells: list[str], rows: list[list[str]]) -> bool:
    """Whether the cells have other text in a column where most rows have a file, number or id."""
    for cell, *below in zip(cells, *rows, strict=False):
        if cell and not is_data(cell) and 2 * sum(map(is_data, below)) > len(below):
            return True
    return False


def _find_delimiter(lines: Sequence[_Line], width: int) -> str:
    """Returns the delimiter that splits at least half of the lines into `width` cells."""
    fitting, with_files = [], []
    for delimiter in _DELIMITERS:
        rows = [line.text.split(delimiter, width - 1) for line in lines]
        rows = [row for row in rows if len(row) == width]
        if 2 * len(rows) >= len(lines):  # the others may be a title, or damaged
            fitting.append(delimiter)
        # A wrong delimiter leaves the file's name joined to other text.
        if 2 * sum(map(_has_file, rows)) >= len(lines):
            with_files.append(delimiter)
    if not fitting:  # parsing the lines will raise, and say what is missing
        return next((own for own in _DELIMITERS if own in lines[-1].text), ",")
    if "#;#" in fitting:
        return "#;#"
    best, *others = with_files or fitting
    if others and best != "\t":  # captions rarely contain a tab
        problem = f"the lines can be split at {best!r} or at {others[0]!r}"
        raise RecordError(lines[0].offset, problem, "Choose one with delimiter= (--delimiter)")
    return best


def _find_header(lines: list[_Line], given: Given) -> tuple[int, str] | None:
    """Returns the header's place among the lines, and its delimiter."""
    for at, line in enumerate(lines[: 1 if given.header else _TITLE_LINES]):
        for delimiter in [given.delimiter] if given.delimiter else _DELIMITERS:
            names = list(filter(None, _cells(line, delimiter, given)))
            if given.fields is not None:
                if set(given.fields) <= {spelt(name, given.fields) for name in names}:
                    return at, delimiter
            elif given.header or _are_a_header(names, lines, at, delimiter):
                return at, given.delimiter or _find_delimiter([line], 2)
            elif len(names) > 1 and _has_file(names):
                return None  # the records have begun
    return _find_lone_name(lines, given) if given.fields is None else None


def _find_lone_name(lines: list[_Line], given: Given) -> tuple[int, str] | None:
    """Finds a header such as `file_name`, above lines that each name one file and no more."""
    for at, line in enumerate(lines[:_TITLE_LINES]):
        below = lines[at + 1 :]
        if below and is_usual_name(line.text.strip('", \r\n')):
            rows = _rows(below, ",", given)
            if all(_has_file(row) and not any(row[1:]) for row in rows):
                return at, ","
    return None


def _are_a_header(names: list[str], lines: list[_Line], at: int, delimiter: str) -> bool:
    """Whether `names`, the cells of line `at`, have a usual name or are words above data."""
    if len(names) < 2 or any(map(kind_of, names)):
        return False
    if any(map(is_usual_name, names)):
        return True
    if any(map(is_data, names)) or (len(names) == 2 and " " in lines[at].text.strip()):
        return False  # like the title `Export, March`
    if any(all(row) and len(row) == len(names) for row in _rows(lines[:at], delimiter, Given())):
        return False  # an earlier line could be the header just as well
    cells, *rows = _rows(lines[at:], delimiter, Given())
    # A title would have the real header below it.
    return _is_unlike(cells, rows) and _is_unlike(cells, rows[:1]) and len(rows[0]) == len(cells)


def _with_header(lines: list[_Line], at: int, delimiter: str, given: Given) -> ListFormat:
    header = lines[at]
    columns = tuple(spelt(cell.lower(), given.fields) for cell in _cells(header, delimiter, given))
    named = list(filter(None, columns))
    if len(set(named)) < len(named):
        raise RecordError(header.offset, f"the header names a column twice: {str(named)[:200]}")
    if len(columns) == 1:  # it is never split, but quoting needs a delimiter of one character
        delimiter = given.delimiter or ","
    rows = _rows(lines[at + 1 :], delimiter, given)
    _check_title(lines[:at], rows, len(named), delimiter, given)
    dialect = _dialect(lines[at:], delimiter, columns, True, given)
    return ListFormat(header.end, given.fields, dialect, _kinds(rows, len(columns)))


def _without_header(lines: list[_Line], columns: tuple[str, ...], given: Given) -> ListFormat:
    if len(columns) == 1 and not given.header:
        delimiter = given.delimiter or ("," if given.quoting else "#;#")
        dialect = Dialect(delimiter, columns, False, bool(given.quoting), False)
        return ListFormat(0, None, dialect, (None,))
    delimiter = given.delimiter or _find_delimiter(lines, max(2, len(columns)))
    at = next((at for at, line in enumerate(lines[:_TITLE_LINES]) if delimiter in line.text), 0)
    start = lines[at].offset
    rows = _rows(lines[at:], delimiter, given)
    _check_title(lines[:at], rows, 1, delimiter, given)
    if given.header is not False and rows:
        _check_first_record(start, rows, columns, given)
    is_padded = all(len(row) > len(columns) and not row[-1] for row in rows)
    if is_padded and len(rows) > 1 and delimiter != "\t" and given.quoting is None:
        cure = "Name one more column in fields= (--fields), or pass quoting=False (--no-quoting)"
        raise RecordError(start, f"every line ends with {delimiter!r}", cure)
    dialect = _dialect(lines[at:], delimiter, columns, False, given)
    return ListFormat(start, None, dialect, _kinds(rows, len(columns)))


def _dialect(
    lines: list[_Line], delimiter: str, columns: tuple[str, ...], has_header: bool, given: Given
) -> Dialect:
    if given.quoting and len(delimiter) > 1:
        raise RecordError(0, f"quoting needs a delimiter of one character, not {delimiter!r}")
    # Only a CSV writer quotes a cell in every line, quotes two neighbours, or doubles a quote.
    texts = [delimiter + line.text for line in lines]
    opening = re.escape(f'{delimiter}"')
    is_csv = (
        (has_header and delimiter in (",", ";"))
        or (len(texts) > 1 and all(re.search(opening, text) for text in texts))
        or any(re.search(rf'"{opening}|{opening}[^"]*""', text) for text in texts)
    )
    if any(re.search(rf'{opening}[^"]*" +\w', text) for text in texts):
        is_csv = False  # as in `"Night" by a painter`
    return Dialect(delimiter, columns, has_header, given.quoting, is_csv)


def _kinds(rows: list[list[str]], width: int) -> tuple[str | None, ...]:
    kinds: list[str | None] = [None] * width
    for at, cells in enumerate(islice(zip_longest(*rows), width)):
        counts = Counter(kind_of(cell) for cell in cells if cell)
        for kind, count in counts.items():
            if 2 * count > counts.total():
                kinds[at] = kind
    return tuple(kinds)


def _check_title(
    title: list[_Line], rows: list[list[str]], least_cells: int, delimiter: str, given: Given
) -> None:
    """Raises if a line that would be skipped as a title names a file, or is like the `rows`."""
    for line in title:
        cells = _cells(line, delimiter, given)
        if _has_file(cells) or (any(cells[least_cells - 1 :]) and not _is_unlike(cells, rows)):
            raise RecordError(
                line.offset,
                f"cannot tell whether {line.text.strip()[:80]!r} is a title or a record. If it is "
                "a title, remove it. If not, move it down among the records, with all its cells",
            )


def _check_first_record(
    offset: int, rows: list[list[str]], columns: tuple[str, ...], given: Given
) -> None:
    """Raises if the first row may be a title, or a header whose names differ from `fields`."""
    cells, *below = rows
    names = list(map(plain_name, cells))
    missing = [column for column in columns if plain_name(column) not in names]
    is_named = len(missing) < len(columns) or all(map(is_usual_name, cells))
    is_unlike = _is_unlike(cells, below) or "file" in _kinds(below, len(columns))
    if given.header or (not _has_file(cells) and (is_named or is_unlike)):
        problem = f"the header lacks {missing}. It has {str(names)[:200]}"
        cure = "Remove it if it is a title. If it is a record, pass header=False (--no-header)"
        raise RecordError(offset, problem, cure)
