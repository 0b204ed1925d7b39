"""Finds a text list's format from the user's options and its first lines.

The rules are those of docs/indexes.md#record-lists. Where they leave two readings, the error names
the option that settles it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice, zip_longest
from typing import Any, NamedTuple

from pipeline.base.errors import ArgumentError
from pipeline.base.limits import LINE_BYTES
from pipeline.formats.records.dialect import Dialect, rough_rows
from pipeline.formats.records.records import (
    RecordError,
    is_data,
    is_usual_name,
    kind_of,
    plain_name,
    spelt,
)
from pipeline.formats.records.text_list import ListFormat

HEAD_LINES = 64
_TITLE_LINES = 8  # the header or the first record must be within this many non-blank lines
_DELIMITERS = ("#;#", "\t", ",", ";", "|")
_JSON_OBJECT = re.compile(r'\s*\{\s*["}]')


@dataclass(frozen=True)
class Given:
    """The user's options for a list. An option that is None is detected."""

    fields: tuple[str, ...] | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    header: bool | None = None
    # How the user writes each option that the caller has, such as {"no_header": "header=False"}.
    wording: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def of(
        fields: Any, delimiter: Any, quoting: Any, header: Any, wording: Mapping[str, str]
    ) -> "Given":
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
        return Given(tuple(fields) if fields else None, delimiter, quoting, header, wording)

    def advice(self, cure: str, otherwise: str = "") -> str:
        """Fills in the options that `cure` names. Returns `otherwise` if the caller lacks one."""
        try:
            return cure.format_map(self.wording)
        except KeyError:
            return otherwise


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
    if re.match(r"\s*\[\s*(\{|$)", first.text):
        raise RecordError(first.offset, "this is a JSON array. Save it as JSON Lines")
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
    cure = "Name the columns with {fields}, or pass {header} if the first line names them"
    raise RecordError(first.offset, "found no header that fits the rows below it", cure)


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


def _names(line: _Line, delimiter: str, given: Given) -> tuple[str, ...]:
    return tuple(spelt(cell.lower(), given.fields) for cell in _cells(line, delimiter, given))


def _used_width(cells: Sequence[str]) -> int:
    """Returns the number of cells, not counting empty cells at the end."""
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)


def _data_columns(rows: list[list[str]]) -> list[bool]:
    """Says for each column whether it mostly holds files, numbers or ids."""
    return [2 * sum(map(is_data, cells)) > len(cells) for cells in zip(*rows, strict=False)]


class _Fit(NamedTuple):
    """How well a delimiter splits the lines. An earlier field counts more than all later ones."""

    is_scepters: bool
    lines_with_a_file: int  # a wrong delimiter leaves the file's name joined to other text
    is_tab: bool  # captions rarely contain one
    tight_lines: int  # those without the space that follows a comma in prose


def _find_delimiter(lines: Sequence[_Line], width: int, choices: Sequence[str]) -> str:
    """Returns the choice that best splits the lines into `width` cells."""
    splits = {}
    for delimiter in choices:
        rows = [line.text.split(delimiter, width - 1) for line in lines]
        splits[delimiter] = [row for row in rows if len(row) == width]
    most = max(map(len, splits.values()))
    if not most:  # parsing the first line will raise, and say what is missing
        return max(choices, key=lambda choice: sum(line.text.count(choice) for line in lines))
    fits = {}
    for delimiter, rows in splits.items():
        if 2 * len(rows) >= most:  # a few lines may be a title, or damaged
            files = sum("file" in [kind_of(cell.strip(' "\r\n')) for cell in row] for row in rows)
            tight = sum(not row[1].startswith(" ") for row in rows)
            fits[delimiter] = _Fit(delimiter == "#;#", files, delimiter == "\t", tight)
    best, *equals = [delimiter for delimiter in fits if fits[delimiter] == max(fits.values())]
    if equals:
        problem = f"the lines can be split at {best!r} or at {equals[0]!r}"
        raise RecordError(lines[0].offset, problem, "Choose one with {delimiter}")
    return best


def _find_header(lines: list[_Line], given: Given) -> tuple[int, str] | None:
    """Returns the header's place among the lines, and its delimiter."""
    delimiters = _DELIMITERS if given.delimiter is None else (given.delimiter,)
    misfit = None
    for at, line in enumerate(lines[: 1 if given.header else _TITLE_LINES]):
        if given.fields is not None:
            for delimiter in delimiters:
                if set(given.fields) <= set(_names(line, delimiter, given)):
                    return at, delimiter
            continue
        present = [delimiter for delimiter in delimiters if delimiter in line.text]
        delimiter = _find_delimiter(lines[at:], 2, present or delimiters[:1])
        if given.header:
            return at, delimiter
        cells = _cells(line, delimiter, given)
        named = list(filter(None, cells))
        if len(named) > 1 and "file" in map(kind_of, named):
            break  # the records have begun
        if len(named) < 2 or any(map(kind_of, named)):
            continue
        rows = _rows(lines[at + 1 :], delimiter, given)
        fits = not rows or _used_width(rows[0]) <= _used_width(cells) <= len(rows[0])
        if any(map(is_usual_name, named)):
            if fits:
                return at, delimiter
            misfit = misfit or (at, delimiter)  # the first record may be at fault
        elif fits and rows and _stands_out(cells, rows):
            return at, delimiter
    return misfit


def _stands_out(cells: list[str], rows: list[list[str]]) -> bool:
    """Whether the cells are short, and one of them is above a column of data without being such."""
    of_data = _data_columns(rows)
    is_above_data = any(map(is_data, compress(rows[0], of_data)))
    are_short = all(len(cell.split()) <= 3 for cell in cells)
    return is_above_data and are_short and not any(map(is_data, compress(cells, of_data)))


def _with_header(lines: list[_Line], at: int, delimiter: str, given: Given) -> ListFormat:
    header = lines[at]
    columns = _names(header, delimiter, given)
    named = list(filter(None, columns))
    if len(set(named)) < len(named):
        raise RecordError(header.offset, f"the header names a column twice: {str(named)[:200]}")
    if len(columns) == 1:  # it is never split, but quoting needs a delimiter of one character
        delimiter = given.delimiter or ","
    rows = _rows(lines[at + 1 :], delimiter, given)
    kinds = _kinds(rows, len(columns))
    # A header that only stands out from numbers may be a record, and so may the lines above it.
    is_sure = given.fields or any(map(is_usual_name, named)) or "file" in kinds
    _check_title(lines[:at], rows if is_sure else [], len(named), delimiter, given)
    dialect = _dialect(lines[at:], delimiter, columns, True, given)
    return ListFormat(header.end, given.fields, dialect, kinds)


def _without_header(lines: list[_Line], columns: tuple[str, ...], given: Given) -> ListFormat:
    if len(columns) == 1 and not given.header:
        delimiter = given.delimiter or ("," if given.quoting else "#;#")
        dialect = Dialect(delimiter, columns, False, bool(given.quoting), False)
        return ListFormat(0, None, dialect, (None,))
    delimiter = given.delimiter or _find_delimiter(lines, max(2, len(columns)), _DELIMITERS)
    at = next((at for at, line in enumerate(lines[:_TITLE_LINES]) if delimiter in line.text), 0)
    first = lines[at]
    rows = _rows(lines[at:], delimiter, given)
    _check_title(lines[:at], rows, 1, delimiter, given)
    if given.header is not False and rows:
        _check_first_record(first.offset, rows, columns, given)
    is_padded = all(len(row) > len(columns) and not row[-1] for row in rows)
    if is_padded and len(rows) > 1 and delimiter != "\t" and given.quoting is None:
        cure = (
            "If that marks an empty column, add a name for it to {fields}, and if it is part of "
            "the last column, pass {no_quoting}"
        )
        raise RecordError(first.offset, f"every line ends with {delimiter!r}", cure)
    dialect = _dialect(lines[at:], delimiter, columns, False, given)
    return ListFormat(first.offset, None, dialect, _kinds(rows, len(columns)))


def _dialect(
    lines: list[_Line], delimiter: str, columns: tuple[str, ...], has_header: bool, given: Given
) -> Dialect:
    if given.quoting and len(delimiter) > 1:
        raise RecordError(0, f"quoting needs a delimiter of one character, not {delimiter!r}")
    is_csv = _look_like_csv(lines, delimiter, has_header)
    return Dialect(delimiter, columns, has_header, given.quoting, is_csv)


def _look_like_csv(lines: list[_Line], delimiter: str, has_header: bool) -> bool:
    texts = [delimiter + line.text for line in lines]
    opening = re.escape(f'{delimiter}"')
    if any(re.search(rf'{opening}[^"]*" +\w', text) for text in texts):
        return False  # as in `"Night" by a painter`
    if has_header and delimiter in (",", ";"):
        return True
    # Only a CSV writer quotes a cell in every line, quotes two neighbours, or doubles a quote.
    if len(texts) > 1 and all(re.search(opening, text) for text in texts):
        return True
    return any(re.search(rf'"{opening}|{opening}[^"]*""', text) for text in texts)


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
    """Raises if a line that would be skipped as a title may be a record.

    Such a line names a file, or has `least_cells` with an id or a number wherever `rows` do.
    """
    for line in title:
        cells = _cells(line, delimiter, given)
        is_alike = all(map(is_data, compress(cells, _data_columns(rows))))
        if (is_alike and _used_width(cells) >= least_cells) or "file" in map(kind_of, cells):
            raise RecordError(
                line.offset,
                f"cannot tell whether {line.text.strip()[:80]!r} is a title or a record. If it is "
                "a title, remove it. If not, move it down among the records, with all its cells",
            )


def _check_first_record(
    offset: int, rows: list[list[str]], columns: tuple[str, ...], given: Given
) -> None:
    """Raises if the first row may be a header whose names differ from `fields`."""
    cells, *below = rows
    if any(map(kind_of, cells)) and not given.header:
        return
    names = list(map(plain_name, cells))
    missing = [column for column in columns if plain_name(column) not in names]
    is_above_files = bool(below) and all("file" in map(kind_of, row) for row in below[:8])
    is_named = len(missing) < len(columns) or all(map(is_usual_name, cells))
    if given.header or is_named or is_above_files:
        problem = f"the header lacks {missing}. It has {str(names)[:200]}"
        raise RecordError(offset, problem, "If this line is a record, pass {no_header}")
