"""The first lines of a list, by which it is judged, and what the user has said of it."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

from pipeline.core.errors import ArgumentError
from pipeline.formats.lists.records import RecordError
from pipeline.formats.lists.rows import Dialect, Lines, Rows, csv_cells

HEAD_LINES = 64
TITLE_LINES = 8  # the header, or the first record, is among these


@dataclass(frozen=True)
class Given:
    """What the user has said of a list. None is for us to find out."""

    fields: tuple[str, ...] | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    header: bool | None = None

    @staticmethod
    def of(fields: Any, delimiter: Any, quoting: Any, header: Any) -> "Given":
        """From a user's arguments."""
        if fields is not None and not _are_names(fields):
            raise ArgumentError(f"fields must be a list of distinct names, not {fields!r}")
        if delimiter is not None and (not isinstance(delimiter, str) or delimiter in ("", "\n")):
            raise ArgumentError(f"delimiter must be text within a line, not {delimiter!r}")
        for name, value in (("quoting", quoting), ("header", header)):
            if not isinstance(value, bool | None):
                raise ArgumentError(f"{name} must be True, False or None, not {value!r}")
        return Given(tuple(fields) if fields else None, delimiter, quoting, header)


def _are_names(fields: Any) -> bool:
    is_list = isinstance(fields, (list, tuple)) and all(isinstance(f, str) and f for f in fields)
    return is_list and 0 < len(fields) == len(set(fields))


class Head:
    def __init__(self, head: list[bytes], given: Given) -> None:
        self.given = given
        self.lines = [line.decode(errors="replace").lstrip("\ufeff") for line in head]
        self.offsets = [0, *accumulate(map(len, head))]
        self.filled = [at for at, line in enumerate(self.lines) if line.strip()]

    def error(self, at: int, problem: object) -> RecordError:
        return RecordError(self.offsets[at], problem)

    def title(self, start: int) -> tuple[str, ...]:
        title = " ".join(line.strip() for line in self.lines[:start]).strip()
        return (f"took its beginning for a title: {title[:80]!r}",) * bool(title)

    def cells(self, at: int, delimiter: str) -> list[str]:
        if len(delimiter) == 1 and self.given.quoting is not False:
            with suppress(csv.Error):
                return csv_cells(self.lines[at:], delimiter)
        return [cell.strip() for cell in self.lines[at].split(delimiter)]

    def rows(
        self, start: int, dialect: Dialect, most: int | None = None
    ) -> tuple[Rows, list[list[str]]]:
        """The rows from this line on, as far as they can be read."""
        lines = Lines((line.encode() for line in self.lines[start:]), 0)
        rows, found = Rows(dialect, lines, lambda _: None), list[list[str]]()
        with suppress(ValueError):  # which reading the records will raise again, in its place
            found.extend(islice(filter(any, rows), most))
        return rows, found


def used(cells: Sequence[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)
