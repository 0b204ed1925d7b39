"""Lines to cells, in lists whose quotes may be CSV's or just part of a caption.

Unless the user has said which, each line with a quote is read both ways. If only one reading fits,
that is it. If both do, the first lines of the list decide, and where they cannot, we say so.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from pipeline.formats.lists.cells import kind_of, names_text
from pipeline.formats.text import decoded_line

Doubt = Callable[[str], None]  # told of a guess; it gets a sentence that names the way out

_SAY_WHICH = "Say whether quotes are CSV's with quoting=True or quoting=False"


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    columns: tuple[str, ...]
    has_header: bool
    quoting: bool | None = None  # as the user gave it
    seems_quoted: bool | None = None  # from the first lines; None if they do not show it


class Lines:
    """Decoded lines, with a look ahead, and the offset after the last one taken."""

    def __init__(self, lines: Iterable[bytes], offset: int) -> None:
        self._lines, self._ahead, self.offset = iter(lines), deque[bytes](), offset

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        line = self._ahead.popleft() if self._ahead else next(self._lines)
        self.offset += len(line)
        return decoded_line(line)

    def coming(self) -> Iterator[str]:
        for at in count():
            if at == len(self._ahead):
                if (line := next(self._lines, None)) is None:
                    return
                self._ahead.append(line)
            yield self._ahead[at].decode(errors="replace")


def csv_cells(lines: Iterable[str], delimiter: str) -> list[str]:
    """The first row of these lines, by CSV's rules. It takes no more lines than it needs."""
    # Spaces behind a closing quote are harmless, but strict reading would refuse them.
    tidy = (re.sub(r'" +(?=\r?\n?$)', '"', line) if '" ' in line else line for line in lines)
    rows = csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True)
    return [cell.strip() for cell in next(rows)]


class Rows:
    """`are_one_record` says that the lines are known to make up just one."""

    def __init__(
        self, dialect: Dialect, lines: Lines, doubt: Doubt, are_one_record: bool = False
    ) -> None:
        self._dialect, self._lines, self._doubt = dialect, lines, doubt
        self._are_one_record = are_one_record
        self._width = len(dialect.columns)
        self._may_be_quoted = len(dialect.delimiter) == 1 and dialect.quoting is not False
        self.signs: Counter[str] = Counter()  # the lines that look "quoted", "plain" or "either"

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
        """Below a header or in CSV, surplus cells are more likely damage than a caption."""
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
        """Whether the delimiters that are left over can only be part of the last cell."""
        dialect = self._dialect
        is_scepters = any(name.lower().endswith(":file") for name in dialect.columns)
        reads_as_prose = all(part[:1] in " " for part in cells[-1].split(dialect.delimiter)[1:])
        return (
            names_text(dialect.columns[-1])
            and all(kind_of(cell) or not cell for cell in cells[:-1])
            and (is_scepters or reads_as_prose)
        )

    def _as_csv(self, line: str) -> list[str]:
        try:
            cells, further = self._parsed(line)
        except csv.Error as error:
            raise ValueError(
                f"the quotes in {line.strip()[:80]!r} are not CSV's ({error}). If they are part "
                "of the text, pass quoting=False"
            ) from None
        return self._taking(cells, further)

    def _parsed(self, line: str) -> tuple[list[str], list[str]]:
        """The cells by CSV's rules, and the further lines that those run over."""
        further: list[str] = []

        def lines() -> Iterator[str]:
            yield line
            for coming in self._lines.coming():
                further.append(coming)
                yield coming

        return csv_cells(lines(), self._dialect.delimiter), further

    def _taking(self, cells: list[str], further: list[str]) -> list[str]:
        for _ in further:
            next(self._lines)
        return cells

    def _better_reading(self, line: str) -> list[str]:
        if self._dialect.seems_quoted and (cells := self._one_line_of_csv(line)):
            return cells  # most lines of most lists, so it is worth a short cut
        written = self._split(line, self._width - 1)
        if not any(cell.startswith('"') for cell in written):
            # A CSV writer would have quoted this cell, but below a header people add rows by hand.
            self.signs["plain"] += not self._dialect.has_header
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
            self._tell(line, "CSV's" if is_quoted else "part of the text")
        return self._taking(cells, further) if is_quoted else self._as_written(line)

    def _one_line_of_csv(self, line: str) -> list[str] | None:
        try:
            cells = csv_cells((line,), self._dialect.delimiter)
        except csv.Error:
            return None
        return cells if len(cells) == self._width else None

    def _is_damaged_csv(self, error: csv.Error) -> bool:
        """A list that is cut inside its last cell, or a cell too long for the csv module."""
        dialect = self._dialect
        if dialect.seems_quoted is False or self._are_one_record or not dialect.has_header:
            return False
        is_last = not any(line.strip() for line in self._lines.coming())
        return ("end of data" in str(error) and is_last) or (
            "field limit" in str(error) and bool(dialect.seems_quoted)
        )

    def _not_csv(self, line: str, written: list[str]) -> list[str]:
        self.signs["plain"] += 1
        is_cut = any(cell.startswith('"') and cell.count('"') == 1 for cell in written[:-1])
        is_escaped = '\\"' in line
        if self._dialect.seems_quoted or is_escaped or (is_cut and self._dialect.delimiter != "\t"):
            self._tell(line, "part of the text")
        return self._as_written(line)

    def _judge_line(self, line: str, written: list[str], cells: list[str]) -> tuple[bool, bool]:
        """Whether a line that is sound CSV is meant as that, and whether we are sure."""
        seems_quoted = self._dialect.seems_quoted
        # Nobody puts quotes round a path by hand, and a writer needs them for these characters.
        needs_them = (
            '""' in line
            or any(self._dialect.delimiter in cell for cell in cells)
            or any(w != c and kind_of(c) == "file" for w, c in zip(written, cells, strict=False))
        )
        self.signs["quoted" if needs_them else "either"] += 1
        if needs_them:
            return seems_quoted is not False, seems_quoted is not False
        if seems_quoted is None:
            return self._dialect.has_header, False
        return seems_quoted, True

    def _judge_lines(self, lines: list[str], cells: list[str]) -> tuple[bool, bool]:
        """The same for a cell over several lines, which may be records between two stray quotes."""
        dialect, kinds = self._dialect, [*map(kind_of, cells[: self._width])]
        rows = [self._split(line, self._width - 1) for line in lines if line.strip()]
        may_be_records = all(
            len(row) == self._width
            and all(kind_of(cell) == kind for cell, kind in zip(row, kinds, strict=True) if kind)
            for row in rows
        )
        if self._are_one_record or not may_be_records:
            self.signs["quoted"] += 1
            return True, True
        look_like_records = any(kinds) or dialect.delimiter == "\t"
        self.signs["plain"] += look_like_records
        if dialect.seems_quoted:
            return True, not look_like_records
        is_quoted = dialect.has_header and dialect.seems_quoted is None and not look_like_records
        return is_quoted, False

    def _tell(self, line: str, taken_for: str) -> None:
        self._doubt(f"took the quotes in {line.strip()[:80]!r} to be {taken_for}. {_SAY_WHICH}")
