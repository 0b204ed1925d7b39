"""Record lists: delimited lines, CSV or TSV with a header, and JSON Lines."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pipeline.formats.text import decoded_line

Record = dict[str, Any]

HEAD_LINES = 64  # that `find_layout` looks at
_TITLE_LINES = 8
_DELIMITERS = ("#;#", "\t", ",", ";", "|")
_SIDES = ("width", "height")
_EXPONENT = re.compile(r"\d\.\d+e\+?\d+", re.I)  # as spreadsheets and numpy write numbers
_WHOLE = re.compile(r"\+?(\d+)(?:[.,]0{0,2}|\.0{4,})?|(\d{4,})\.000")


class RecordError(ValueError):
    """What is wrong with the line at `offset`. The caller knows the file."""

    def __init__(self, offset: int, problem: object) -> None:
        super().__init__(str(problem))
        self.offset = offset


@dataclass(frozen=True)
class Layout:
    start: int = 0  # the offset of the first record
    columns: tuple[str, ...] = ()  # none for JSON Lines
    delimiter: str = ""
    quoted: bool = False
    wanted: tuple[str, ...] | None = None
    title: str = ""  # what was left out although there is no header to vouch for that

    def records(self, lines: Iterable[bytes], offset: int) -> Iterator[tuple[int, int, Record]]:
        """(offset, length, record) for the lines from `offset` on."""
        source = _Lines(lines, offset)
        rows = _rows(source, self.delimiter, self.quoted, len(self.columns))
        try:
            for row in rows if self.columns else source:
                record = self._from_cells(row) if self.columns else self._from_json(row)
                if record is not None:
                    for side in _SIDES:
                        if side in record:
                            record[side] = _side(side, record[side])
                    yield offset, source.offset - offset, record
                offset = source.offset
        except (ValueError, RecursionError, csv.Error) as error:
            raise RecordError(offset, error) from None

    def _from_cells(self, cells: Any) -> Record | None:
        if not any(cells) or (self.start and _names(cells) == _names(self.columns)):
            return None  # blank, or the header again where files were joined
        if len(cells) < len(self.columns) or any(cells[len(self.columns) :]):
            names = ", ".join(filter(None, self.columns))
            raise ValueError(
                f"expected {names} separated by {self.delimiter!r}, but found {len(cells)} "
                f"field(s): {str(cells)[:200]}"
            )
        record = {name: cell for name, cell in zip(self.columns, cells, strict=False) if name}
        return self._chosen(record)

    def _from_json(self, line: Any) -> Record | None:
        if not line.strip():
            return None
        record = json.loads(line)
        if not isinstance(record, dict):
            raise ValueError("expected a JSON object")
        return self._chosen({_spelt(key, self.wanted, key): record[key] for key in record})

    def _chosen(self, record: Record) -> Record:
        if self.wanted is None:
            return record
        if missing := [name for name in self.wanted if name not in record]:
            raise ValueError(f"no field {missing[0]!r} among {list(record)}")
        return {name: record[name] for name in self.wanted}


class _Lines:
    """Decoded lines, and the offset after the last one handed out."""

    def __init__(self, lines: Iterable[bytes], offset: int) -> None:
        self._lines, self.offset = lines, offset

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.offset += len(line)
            yield decoded_line(line)


def _rows(lines: Iterable[str], delimiter: str, quoted: bool, columns: int) -> Iterator[list[str]]:
    rows: Iterable[list[str]]
    if quoted:
        # Spaces behind a closing quote are harmless, but strict reading would refuse them.
        tidy = (re.sub(r'" +(?=\r?\n?$)', '"', line) if '" ' in line else line for line in lines)
        rows = csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True)
    else:
        rows = (line.split(delimiter, columns - 1) for line in lines)
    return ([cell.strip() for cell in row] for row in rows)


def find_layout(head: list[bytes], fields: Sequence[str] | None, delimiter: str | None) -> Layout:
    """How to read a list, judged by its first lines."""
    wanted = None if fields is None else tuple(fields)
    lines, offsets = [], [0]
    for line in head:
        lines.append(line.decode(errors="replace").lstrip("\ufeff"))
        offsets.append(offsets[-1] + len(line))
    filled = [at for at, line in enumerate(lines) if line.strip()]
    if not filled:
        raise RecordError(0, "the list is empty")
    if re.match(r"\s*\[\s*(\{|$)", lines[filled[0]]):
        raise RecordError(offsets[filled[0]], "this is a JSON array. Save it as JSON Lines")
    if _is_json_object(lines[filled[0]]):
        return Layout(wanted=wanted)
    if filled[1:] and _is_json_object(lines[filled[1]]) and '"' not in lines[filled[0]]:
        return Layout(offsets[filled[1]], wanted=wanted, title=lines[filled[0]].strip())

    delimiters = _DELIMITERS if delimiter is None else (delimiter,)
    for at in filled[:_TITLE_LINES]:
        found = [
            Layout(offsets[at + 1], columns, candidate, len(candidate) == 1, wanted)
            for candidate in delimiters
            if (columns := _header(lines[at:], candidate, wanted))
        ]
        if found:
            layout = max(found, key=lambda layout: len(layout.columns))
            named = [name for name in layout.columns if name]
            if len(set(named)) < len(named):
                raise RecordError(offsets[at], f"the header names a column twice: {named}")
            return layout
    if wanted is None:
        raise RecordError(
            offsets[filled[0]],
            "found no header that fits the rows below it. Name the columns with fields=",
        )
    return _without_header(lines, offsets, filled, wanted, delimiters)


def _header(lines: list[str], delimiter: str, wanted: Sequence[str] | None) -> tuple[str, ...]:
    """The columns, if the first of these lines is a header under this delimiter."""
    rows = _rows(lines, delimiter, len(delimiter) == 1, 0)
    try:
        cells = next(rows)
        columns = tuple(_spelt(cell, wanted, cell.lower()) for cell in cells)
        if wanted is not None:
            return columns if set(wanted) <= set(columns) else ()
        below = next(filter(any, islice(rows, _TITLE_LINES)), cells)
    except csv.Error:
        return ()
    named = [cell for cell in cells if cell]
    fits = len(named) > 1 and _used(below) <= _used(cells) <= len(below)
    # A number or a file name is data, so the list has no header.
    is_data = any(re.fullmatch(r"[\d.]+|.*\.(jpe?g|png|webp|mp4)", c, re.I) for c in named)
    return columns if fits and not is_data and not lines[0].startswith("sep=") else ()


def _without_header(
    lines: list[str],
    offsets: list[int],
    filled: list[int],
    columns: tuple[str, ...],
    delimiters: Sequence[str],
) -> Layout:
    if len(columns) == 1:
        return Layout(0, columns, delimiters[0])

    def fitting(delimiter: str) -> int:
        return sum(lines[at].count(delimiter) >= len(columns) - 1 for at in filled)

    # The last field is often a caption, so of those that fit best the first in the line wins.
    last = lines[filled[-1]]
    delimiter = max(delimiters, key=lambda d: (fitting(d), -len(last.partition(d)[0])))
    first = next((at for at in filled[:_TITLE_LINES] if delimiter in lines[at]), 0)
    cells = _names(cell.strip('"\r\n ') for cell in lines[first].split(delimiter))
    if 0 < len(missing := [name for name in columns if _plain(name) not in cells]) < len(columns):
        raise RecordError(offsets[first], f"the header lacks {missing}. It has {cells}")
    title = " ".join(line.strip() for line in lines[:first]).strip()
    return Layout(offsets[first] if title else 0, columns, delimiter, title=title)


def _used(cells: list[str]) -> int:
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)


def _is_json_object(line: str) -> bool:
    return bool(re.match(r'\s*\{\s*["}]', line))


def _names(cells: Iterable[str]) -> list[str]:
    return [_plain(cell) for cell in cells]


def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def _spelt(name: str, wanted: Sequence[str] | None, otherwise: str) -> str:
    """A column's name as the user spells it."""
    return next((f for f in (*(wanted or ()), *_SIDES) if _plain(f) == _plain(name)), otherwise)


def _side(name: str, value: Any) -> int | None:
    if value is None or value == "":
        return None
    text = str(value).strip()
    match = _WHOLE.fullmatch(str(float(text)) if _EXPONENT.fullmatch(text) else text)
    if match is None:
        raise ValueError(f"{name} must be a whole number of pixels, such as 1024, not {value!r}")
    return int(match[1] or match[2])
