"""Classifies cells by how they look, to help detect a list's delimiter, header and quoting."""

import re
from collections.abc import Iterable, Sequence

from pipeline.media.kinds import MEDIA_EXTENSIONS, extension_of

_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_URL = re.compile(r"[A-Za-z][\w+.-]*://\S+")
_TEXT_NAME = re.compile(r"caption|prompt|description|(^|[_:.])(text|txt|title|tags|alt)($|[_\d])")
_USUAL_NAME = re.compile(
    r"(^|[_:.])(path|file|filename|filepath|name|image|img|video|url|id|key|label|width|height)($|_)"
)


def kind_of(cell: str) -> str:
    """Returns "file" for a URL, a media file or a tar, "number" for a number, and else ""."""
    if _URL.fullmatch(cell) or extension_of(cell) in MEDIA_EXTENSIONS or cell.endswith(".tar"):
        return "file"
    return "number" if _NUMBER.fullmatch(cell) else ""


def is_identifier(cell: str) -> bool:
    """Whether the cell looks like a path or an id. Column names seldom do."""
    return " " not in cell and bool(re.search(r"/|\.\w{1,4}$|(\d.*){4}", cell[:200]))


def is_data(cell: str) -> bool:
    return bool(kind_of(cell)) or is_identifier(cell)


def is_column_of_data(cells: Sequence[str]) -> bool:
    return is_data(cells[0]) and 2 * sum(map(is_data, cells)) > len(cells)


def plain_name(name: str) -> str:
    """Normalises a column name, so that `Image Path` matches `image_path`."""
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def plain_names(cells: Iterable[str]) -> list[str]:
    return [plain_name(cell) for cell in cells]


def names_text(name: str) -> bool:
    """Whether a column of this name is likely to hold captions."""
    return bool(_TEXT_NAME.search(plain_name(name)))


def is_usual_name(cell: str) -> bool:
    """Whether the cell is a common column name, such as `image_path` or `caption`."""
    is_a_word = len(cell.split()) == 1 and not is_identifier(cell)
    return is_a_word and (names_text(cell) or bool(_USUAL_NAME.search(plain_name(cell))))
