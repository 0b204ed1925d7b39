"""Detects the delimiter of a list that has no header."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.formats.records.cells import kind_of

DELIMITERS = ("#;#", "\t", ",", ";", "|")
NOT_IN_PROSE = ("#;#", "\t")  # captions rarely contain these


class _Evidence(NamedTuple):
    """The evidence for one delimiter. It is compared as a tuple, so earlier entries count more."""

    clean_files: int  # cells that name a file and hold no rival delimiter
    is_not_in_prose: bool
    files: int
    lines: int  # lines that split into enough cells
    tight_lines: int  # lines with no space after the delimiter, which prose would have
    numbers: int
    urls: int


def find_delimiter(lines: Sequence[str], columns: int) -> str:
    """Returns the delimiter that best splits `lines` into `columns` cells.

    Raises ValueError if two delimiters fit equally well.
    """
    has_scepter_delimiter = any("#;#" in line for line in lines)
    rows = {
        delimiter: [
            cells for line in lines if len(cells := line.split(delimiter, columns - 1)) == columns
        ]
        for delimiter in DELIMITERS
        if not (delimiter == ";" and has_scepter_delimiter)
    }
    most = max(map(len, rows.values()))
    if not most:  # nothing fits, so parsing the first line will raise and say what is missing
        return max(rows, key=lambda delimiter: sum(line.count(delimiter) for line in lines))
    rivals = [delimiter for delimiter in rows if 2 * len(rows[delimiter]) >= most]

    evidence = {delimiter: _evidence(delimiter, rows[delimiter], rivals) for delimiter in rivals}
    # A tab or "#;#" that fits the most lines wins, unless a rival isolates more file names.
    files = max(own.files for own in evidence.values())
    for delimiter in NOT_IN_PROSE:
        if len(rows[delimiter]) == most and evidence[delimiter].files == files:
            return delimiter
    best, *rest = sorted(rivals, key=evidence.__getitem__, reverse=True)
    for other in rest:
        top, rival = evidence[best], evidence[other]
        # A URL may contain any delimiter, so a cell that looks like a URL is weak evidence.
        cuts_urls_too = rival.urls == top.urls > 0 and rival.tight_lines >= top.tight_lines
        is_as_likely = rival.lines == most and (rival.is_not_in_prose or cuts_urls_too)
        if rival == top or (is_as_likely and not top.is_not_in_prose):
            raise ValueError(
                f"the lines can be split at {best!r} or at {other!r}. Choose one with delimiter="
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
