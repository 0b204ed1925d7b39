"""Splits lines into cells, in lists where a quote may be CSV quoting or just part of a caption.

Unless the user passes `quoting=`, each line with a quote is parsed both as CSV and as plain text.
If only one result fits, it is used. If both fit, the list's first lines decide. If they cannot
decide either, the line is an error, except while the format is still being detected.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from pipeline.base.limits import LINE_BYTES
from pipeline.base.text import decoded_line
from pipeline.formats.records.cells import kind_of, names_text, plain_names

Doubt = Callable[[str], None]  # receives a message about a row that may not be what it seems

_REMEDY = "Say whether the list uses CSV quoting, with quoting=True or quoting=False"


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    columns: tuple[str, ...]
    has_header: bool
    quoting: bool | None = None  # the user's argument
    seems_quoted: bool | None = None  # detected from the first lines; None if they are no evidence

    @property
    def may_be_quoted(self) -> bool:
        return len(self.delimiter) == 1 and self.quoting is not False

    @cached_property
    def names(self) -> frozenset[str]:
        """The columns' plain names."""
        return frozenset(plain_names(filter(None, self.columns)))


class Lines:
    """Iterates over decoded lines. `offset` is the byte after the last line consumed."""

    def __init__(self, lines: Iterable[bytes], offset: int) -> None:
        self._lines, self._ahead, self.offset = iter(lines), deque[bytes](), offset

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        line = self._ahead.popleft() if self._ahead else next(self._lines)
        self.offset += len(line)
        return decoded_line(line)

    def coming(self) -> Iterator[str]:
        """Yields the following lines without consuming them."""
        ahead, limit = 0, LINE_BYTES.value
        for at in count():
            if at == len(self._ahead):
                if (line := next(self._lines, None)) is None:
                    return
                self._ahead.append(line)
            ahead += len(self._ahead[at])
            if ahead > limit:
                raise ValueError(
                    f"a quoted row goes on for over {limit:,} bytes. If that is expected, raise "
                    f"{LINE_BYTES.variable}. If its quotes are part of the text, pass quoting=False"
                )
            yield self._ahead[at].decode(errors="replace")


def csv_cells(lines: Iterable[str], delimiter: str) -> list[str]:
    """Parses one CSV row, and consumes only the lines that the row spans."""
    # Spaces after a line's closing quote are harmless, but the strict parser rejects them.
    tidy = (re.sub(r'" +(?=\r?\n?$)', '"', line) if '" ' in line else line for line in lines)
    rows = csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True)
    return [cell.strip() for cell in next(rows)]


class Rows:
    """Iterates over the cells of each row.

    `doubt` is called for a line whose quotes can be read in two ways. If it returns, the likelier
    reading is used. `are_one_record` says that the lines are known to form a single record, as when
    a record is reread by its address.
    """

    def __init__(
        self, dialect: Dialect, lines: Lines, doubt: Doubt, are_one_record: bool = False
    ) -> None:
        self._dialect, self._lines, self._doubt = dialect, lines, doubt
        self._are_one_record = are_one_record
        self._width = len(dialect.columns)
        self._may_be_quoted = dialect.may_be_quoted
        self.votes: Counter[str] = Counter()  # how many lines look "quoted", "plain" or "either"

    def __iter__(self) -> Iterator[list[str]]:
        for line in self._lines:
            if not self._may_be_quoted or '"' not in line:
                yield self._as_written(line)
            elif self._dialect.quoting:
                yield self._as_csv(line)
            else:
                yield self._better_reading(line)

    def _split(self, line: str, most: int = -1) -> list[str]:
        return [cell.strip() for cell in line.split(self._dialect.delimiter, most)]

    def _as_written(self, line: str) -> list[str]:
        """Splits a line as plain text, so that the last cell keeps any extra delimiters.

        Below a header or with `quoting=True`, extra delimiters usually mean damage. There, unless
        they are clearly part of a caption, all cells are returned so that the caller rejects the
        row.
        """
        dialect, cells = self._dialect, self._split(line, self._width - 1)
        is_counted = self._may_be_quoted and (dialect.has_header or dialect.quoting)
        if not is_counted or dialect.delimiter not in cells[-1] or self._width == 1:
            return cells
        every = self._split(line)
        is_caption = (
            any(every[self._width :]) and not dialect.quoting and self._ends_in_prose(cells)
        )
        return cells if is_caption else every

    def _ends_in_prose(self, cells: list[str]) -> bool:
        """Whether the extra delimiters can only be part of a caption in the last cell.

        The last column must be named like a caption, the other cells must be files, numbers or
        empty, and a space must follow each extra delimiter. Below scepter's `Target:FILE` header
        the space is not needed.
        """
        dialect = self._dialect
        has_scepter_header = any(name.lower().endswith(":file") for name in dialect.columns)
        reads_as_prose = all(part[:1] in " " for part in cells[-1].split(dialect.delimiter)[1:])
        return (
            names_text(dialect.columns[-1])
            and all(kind_of(cell) or not cell for cell in cells[:-1])
            and (has_scepter_header or reads_as_prose)
        )

    def _as_csv(self, line: str) -> list[str]:
        try:
            cells, further = self._parsed(line)
        except csv.Error as error:
            raise ValueError(
                f"the quotes in {line.strip()[:80]!r} are not valid CSV ({error}). If they are "
                "part of the text, pass quoting=False"
            ) from None
        return self._consuming(cells, further)

    def _parsed(self, line: str) -> tuple[list[str], list[str]]:
        """Returns the row's CSV cells and the further lines that it spans. It consumes none."""
        further: list[str] = []

        def lines() -> Iterator[str]:
            yield line
            for coming in self._lines.coming():
                further.append(coming)
                yield coming

        return csv_cells(lines(), self._dialect.delimiter), further

    def _consuming(self, cells: list[str], further: list[str]) -> list[str]:
        for _ in further:
            next(self._lines)
        return cells

    def _better_reading(self, line: str) -> list[str]:
        """Reads a line that has quotes as CSV or as plain text, whichever fits better."""
        if self._dialect.seems_quoted and (cells := self._one_line_of_csv(line)):
            return cells  # a short cut for the most common case
        written = self._split(line, self._width - 1)
        if not any(cell.startswith('"') for cell in written):
            # A CSV writer would have quoted a cell that contains a quote, so this suggests plain
            # text. It does not count below a header, because people add rows to CSV files by hand.
            self.votes["plain"] += not self._dialect.has_header
            return self._as_written(line)
        try:
            cells, further = self._parsed(line)
        except csv.Error as error:
            if self._is_damaged_csv(error):
                return self._as_csv(line)
            return self._not_csv(line, written)
        if len(cells) < self._width or any(cells[self._width :]):
            return self._not_csv(line, written)
        if further:
            is_quoted, is_sure = self._judge_lines([line, *further], cells)
        else:
            is_quoted, is_sure = self._judge_line(line, written, cells)
        if not is_sure:
            self._doubt_quotes(line)
        return self._consuming(cells, further) if is_quoted else self._as_written(line)

    def _one_line_of_csv(self, line: str) -> list[str] | None:
        try:
            cells = csv_cells((line,), self._dialect.delimiter)
        except csv.Error:
            return None
        return cells if len(cells) == self._width else None

    def _is_damaged_csv(self, error: csv.Error) -> bool:
        """Whether the file ends inside a quoted cell, or a cell exceeds the csv module's limit."""
        dialect = self._dialect
        if dialect.seems_quoted is False or self._are_one_record or not dialect.has_header:
            return False
        is_last = not any(line.strip() for line in self._lines.coming())
        return ("end of data" in str(error) and is_last) or (
            "field limit" in str(error) and bool(dialect.seems_quoted)
        )

    def _not_csv(self, line: str, written: list[str]) -> list[str]:
        self.votes["plain"] += 1
        is_cut = any(cell.startswith('"') and cell.count('"') == 1 for cell in written[:-1])
        is_escaped = '\\"' in line
        if self._dialect.seems_quoted or is_escaped or (is_cut and self._dialect.delimiter != "\t"):
            self._doubt_quotes(line)
        return self._as_written(line)

    def _judge_line(self, line: str, written: list[str], cells: list[str]) -> tuple[bool, bool]:
        """For a line that is valid CSV, returns (it is meant as CSV, we are sure of that)."""
        seems_quoted = self._dialect.seems_quoted
        # A CSV writer must quote a cell that contains a quote or the delimiter. A quoted path is
        # evidence too, because nobody writes one by hand.
        needs_quotes = (
            '""' in line
            or any(self._dialect.delimiter in cell for cell in cells)
            or any(w != c and kind_of(c) == "file" for w, c in zip(written, cells, strict=False))
        )
        self.votes["quoted" if needs_quotes else "either"] += 1
        if needs_quotes:
            return seems_quoted is not False, seems_quoted is not False
        if seems_quoted is None:
            # Tab-separated text often has no quoting. A header with commas or semicolons means CSV.
            has_header = self._dialect.has_header
            return has_header, has_header and self._dialect.delimiter in ",;"
        return seems_quoted, True

    def _judge_lines(self, lines: list[str], cells: list[str]) -> tuple[bool, bool]:
        """Like `_judge_line`, for a quoted cell that spans several lines.

        Those lines may instead be separate records that lie between two stray quotes.
        """
        dialect, kinds = self._dialect, [*map(kind_of, cells[: self._width])]
        rows = [self._split(line, self._width - 1) for line in lines if line.strip()]
        may_be_records = all(
            len(row) == self._width
            and all(kind_of(cell) == kind for cell, kind in zip(row, kinds, strict=True) if kind)
            for row in rows
        )
        if self._are_one_record or not may_be_records:
            self.votes["quoted"] += 1
            return True, True
        look_like_records = any(kinds) or dialect.delimiter == "\t"
        self.votes["plain"] += look_like_records
        if dialect.seems_quoted:
            return True, not look_like_records
        is_quoted = dialect.has_header and dialect.seems_quoted is None and not look_like_records
        return is_quoted, False

    def _doubt_quotes(self, line: str) -> None:
        self._doubt(
            f"the quotes in {line.strip()[:80]!r} may be CSV quoting or part of the text. {_REMEDY}"
        )
