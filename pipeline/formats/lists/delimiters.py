"""The delimiter of a list without a header, from all of its first lines."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.formats.lists.cells import kind_of

DELIMITERS = ("#;#", "\t", ",", ";", "|")
NOT_IN_PROSE = ("#;#", "\t")


class _Evidence(NamedTuple):
    """For one delimiter, the weightiest first."""

    clean_files: int  # cells that name a file and hold no rival delimiter
    is_not_in_prose: bool
    files: int
    lines: int  # that it splits into enough cells
    tight_lines: int  # where no space follows it, as one would in prose
    numbers: int
    urls: int


def find_delimiter(lines: Sequence[str], columns: int) -> str:
    """Raises ValueError if two fit equally well."""
    has_scepters = any("#;#" in line for line in lines)
    rows = {
        delimiter: [
            cells for line in lines if len(cells := line.split(delimiter, columns - 1)) == columns
        ]
        for delimiter in DELIMITERS
        if not (delimiter == ";" and has_scepters)
    }
    most = max(map(len, rows.values()))
    if not most:  # then the first line's error says what is missing
        return max(rows, key=lambda delimiter: sum(line.count(delimiter) for line in lines))
    rivals = [delimiter for delimiter in rows if 2 * len(rows[delimiter]) >= most]

    evidence = {delimiter: _evidence(delimiter, rows[delimiter], rivals) for delimiter in rivals}
    # A tab in every line is no accident, unless another delimiter finds files where it finds none.
    files = max(own.files for own in evidence.values())
    for delimiter in NOT_IN_PROSE:
        if len(rows[delimiter]) == most and evidence[delimiter].files == files:
            return delimiter
    best, *rest = sorted(rivals, key=evidence.__getitem__, reverse=True)
    for other in rest:
        ours, theirs = evidence[best], evidence[other]
        # A URL may hold any delimiter, so finding one proves little.
        cuts_urls_too = theirs.urls == ours.urls > 0 and theirs.tight_lines >= ours.tight_lines
        is_as_likely = theirs.lines == most and (theirs.is_not_in_prose or cuts_urls_too)
        if theirs == ours or (is_as_likely and not ours.is_not_in_prose):
            raise ValueError(
                f"the lines can be split at {best!r} or at {other!r}. Say which with delimiter="
            )
    return best


def _evidence(delimiter: str, rows: list[list[str]], rivals: list[str]) -> _Evidence:
    cells = [cell.strip(' "\r\n') for row in rows for cell in row]
    files = [cell for cell in cells if kind_of(cell) == "file"]
    others = [rival for rival in rivals if rival != delimiter]
    return _Evidence(
        clean_files=sum(not any(other in cell for other in others) for cell in files),
        is_not_in_prose=delimiter in NOT_IN_PROSE,
        files=len(files),
        lines=len(rows),
        tight_lines=sum(not any(cell.startswith(" ") for cell in row[1:]) for row in rows),
        numbers=sum(kind_of(cell) == "number" for cell in cells),
        urls=sum("://" in cell for cell in files),
    )
