"""The delimiter of a list without a header, from all of its first lines."""

from collections.abc import Sequence

from pipeline.formats.lists.cells import kind_of

DELIMITERS = ("#;#", "\t", ",", ";", "|")
NOT_IN_PROSE = ("#;#", "\t")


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

    def evidence(delimiter: str) -> tuple[int, ...]:
        cells = [cell.strip(' "\r\n') for row in rows[delimiter] for cell in row]
        files = [cell for cell in cells if kind_of(cell) == "file"]
        others = [rival for rival in rivals if rival != delimiter]
        return (
            sum(not any(other in cell for other in others) for cell in files),
            delimiter in NOT_IN_PROSE,
            len(files),
            len(rows[delimiter]),
            # In prose a space follows.
            sum(not any(cell.startswith(" ") for cell in row[1:]) for row in rows[delimiter]),
            sum(kind_of(cell) == "number" for cell in cells),
        )

    best, *rest = sorted(rivals, key=evidence, reverse=True)
    for other in rest:
        # A tab in every line is no accident, even if the commas happen to isolate more file names.
        is_as_likely = (
            other in NOT_IN_PROSE and best not in NOT_IN_PROSE and len(rows[other]) == most
        )
        if is_as_likely or evidence(other) == evidence(best):
            raise ValueError(
                f"the lines can be split at {best!r} or at {other!r}. Say which with delimiter="
            )
    return best
