"""What every kind of list shares: a record, what its cells hold, and how names are matched."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from pipeline.base.errors import DataError
from pipeline.base.sample import WINDOW
from pipeline.base.text import why_undecodable
from pipeline.media.file_types import extension_of
from pipeline.media.kinds import MEDIA_EXTENSIONS

Record = dict[str, Any]
SIDES = ("width", "height")

_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_URL = re.compile(r"[A-Za-z][\w+.-]*://\S+")
_IDENTIFIER = re.compile(r"/|\.\w{1,4}$|(\d.*){4}")
_TEXT_NAME = re.compile(r"caption|prompt|description|(^|[_:.])(text|txt|title|tags|alt)($|[_\d])")
_USUAL_NAME = re.compile(
    r"(^|[_:.])(path|file|filename|filepath|name|image|img|video|url|id|key|label|width|height)($|_)"
)
_EXPONENT = re.compile(r"\d\.\d+e\+?\d+", re.I)  # as spreadsheets and numpy write numbers
# Not "1.000" or "1,000", where the separator may mark thousands.
_WHOLE = re.compile(r"\+?(\d+)(?:[.,]0{0,2}|\.0{4,})?|(\d{4,})\.000")
# How pandas, R, spreadsheets, databases and crawlers write a missing value.
_UNKNOWN = re.compile(r"|-?nan|<?na>?|#?n/a|none|null|\\n|-|-1(\.0*)?", re.I)


class RecordError(ValueError):
    """A problem with the record at `offset`. The caller adds the file's name and the line.

    `cure` names the option that settles an ambiguous list.
    """

    def __init__(self, offset: int, problem: object, cure: str = "") -> None:
        if cure:
            problem = (
                f"{problem}. {cure}. Outside read_records() and pack, which have these options, "
                "correct the list or save it as JSON Lines"
            )
        super().__init__(str(problem))
        self.offset = offset


def decoded_line(line: bytes, offset: int) -> str:
    """Strips a byte-order mark from any line, because concatenated files have several."""
    try:
        return line.decode().lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise RecordError(offset, why_undecodable(error)) from None


def kind_of(cell: str) -> str:
    """Returns "file" for a URL, a media file or a tar, "number" for a number, and else ""."""
    if _URL.fullmatch(cell) or extension_of(cell) in MEDIA_EXTENSIONS or cell.endswith(".tar"):
        return "file"
    return "number" if _NUMBER.fullmatch(cell) else ""


def is_data(cell: str) -> bool:
    """Whether the cell looks like a file, a number or an id. Column names seldom do."""
    return bool(kind_of(cell) or (" " not in cell and _IDENTIFIER.search(cell[:200])))


def as_side(name: str, value: Any, offset: int) -> int | None:
    """Parses the width or height of the record at `offset`. Returns None if it is unknown."""
    if type(value) is int and value >= 0:
        return value
    text = str(value).strip()
    match = _WHOLE.fullmatch(str(float(text)) if _EXPONENT.fullmatch(text) else text)
    if match is not None:
        return int(match[1] or match[2])
    if _UNKNOWN.fullmatch(text):
        return None
    raise RecordError(offset, f"{name} must be a whole number, such as 1024, not {value!r}")


def plain_name(name: str) -> str:
    """Normalises a column name, so that `Image Path` matches `image_path`."""
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def names_text(name: str) -> bool:
    """Whether a column of this name is likely to hold captions."""
    return bool(_TEXT_NAME.search(plain_name(name)))


def is_usual_name(cell: str) -> bool:
    """Whether the cell is a common column name, such as `image_path` or `File Name`."""
    are_usual = [names_text(word) or _USUAL_NAME.search(plain_name(word)) for word in cell.split()]
    return bool(are_usual) and all(are_usual) and not is_data(cell)


def spelt(name: str, wanted: Sequence[str] | None) -> str:
    """Returns the wanted field, or the one of ours, that matches `name`, or else `name`."""
    for field in (*(wanted or ()), *SIDES, WINDOW):
        if plain_name(field) == plain_name(name):
            return field
    return name


@lru_cache(maxsize=64)
def spellings(names: tuple[str, ...], wanted: tuple[str, ...] | None) -> tuple[str, ...]:
    """Respells column names to match `wanted`, `width` and `height`.

    A column keeps its name if the new one is taken, as when a list has both `Width` and `width`.
    """
    found: list[str] = []
    for name in names:
        respelt = spelt(name, wanted)
        found.append(name if respelt in names or respelt in found else respelt)
    return tuple(found)


def columns_for(table: str, present: Sequence[str], wanted: Mapping[str, str]) -> dict[str, str]:
    """Returns {field: column} for `wanted`, which is {column: field}.

    A name that has no exact match in `present` is matched by its `plain_name`.
    """
    columns = {}
    for name, field in wanted.items():
        found = [own for own in present if own == name]
        if not found:
            found = [own for own in present if plain_name(own) == plain_name(name)]
        if not found:
            raise DataError(f"{table} has no column {name!r} among {list(present)[:50]}")
        if len(found) > 1:
            raise DataError(f"{table} names the column {name!r} twice")
        columns[field] = found[0]
    return columns
