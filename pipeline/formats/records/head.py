"""The first lines of a list and the user's options, from which its format is detected."""

import csv
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pipeline.base.errors import ArgumentError
from pipeline.base.limits import LINE_BYTES
from pipeline.formats.records.records import RecordError
from pipeline.formats.records.rows import Dialect, Lines, Rows, csv_cells

HEAD_LINES = 64
TITLE_LINES = 8  # the header or the first record must be within this many non-blank lines


@dataclass(frozen=True)
class Given:
    """The user's options for a list. An option that is None is detected from the first lines."""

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


class Head:
    """The first lines of a list. `at` and `start` are line numbers, counted from 0."""

    def __init__(self, lines: Iterable[bytes], given: Given) -> None:
        self.given, self.lines, self.offsets = given, list[str](), [0]
        for line in islice(lines, HEAD_LINES):
            self.lines.append(line.decode(errors="replace").lstrip("\ufeff"))
            self.offsets.append(self.offsets[-1] + len(line))
            if self.offsets[-1] > LINE_BYTES.value:  # detection splits each line many times
                break
        self.non_blank = [at for at, line in enumerate(self.lines) if line.strip()]

    def error(self, at: int, problem: object) -> RecordError:
        return RecordError(self.offsets[at], problem)

    def cells(self, at: int, delimiter: str) -> list[str]:
        """Splits one line by CSV's rules if those apply, and otherwise at every delimiter."""
        if len(delimiter) == 1 and self.given.quoting is not False:
            with suppress(csv.Error):
                return csv_cells(self.lines[at:], delimiter)
        return [cell.strip() for cell in self.lines[at].split(delimiter)]

    def rows(
        self, start: int, dialect: Dialect, most: int | None = None
    ) -> tuple[Rows, list[list[str]]]:
        """Returns the parser and the non-blank rows from line `start` to the first bad row."""
        lines = Lines((line.encode() for line in self.lines[start:]), 0)
        rows, found = Rows(dialect, lines, lambda _: None), list[list[str]]()
        with suppress(ValueError):  # it is raised again when that record is read
            found.extend(islice(filter(any, rows), most))
        return rows, found


def used_width(cells: Sequence[str]) -> int:
    """Returns the number of cells, not counting empty cells at the end."""
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)
