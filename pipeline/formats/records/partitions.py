"""The columns that Hive, Spark and pyarrow keep in the names of folders, such as `lang=en/`."""

import re
from collections.abc import Collection, Iterable
from itertools import takewhile
from urllib.parse import unquote

_FOLDER = re.compile(r"[^=]+=.*")
_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,10}")


def partitions_of(path: str, of_text: Collection[str]) -> dict[str, str | int | None]:
    """Returns the columns of a file's folders. Those in `of_text` never become numbers."""
    columns: dict[str, str | int | None] = {}
    for name, text in _written_in(path).items():
        if text == _NULL:
            columns[name] = None
        else:
            columns[name] = int(text) if _is_integer(text) and name not in of_text else text
    return columns


def partitions_of_text(paths: Iterable[str]) -> set[str]:
    """Returns the columns that have a value other than a number, such as `0a` beside `09`."""
    found = set()
    for folder in {path[: path.rfind("/") + 1] for path in paths}:
        for name, text in _written_in(folder).items():
            if text != _NULL and not _is_integer(text):
                found.add(name)
    return found


def _written_in(path: str) -> dict[str, str]:
    """Stops at the first plain folder above the file, which is the table's own.

    So a file has the same columns whether a folder, a pattern or an index names it, and a folder
    such as `lr=0.1` further up adds none.
    """
    upwards = reversed(path.split("/")[:-1])
    folders = list(takewhile(_FOLDER.fullmatch, upwards))
    pairs = [folder.split("=", 1) for folder in reversed(folders)]
    return {unquote(name): unquote(text) for name, text in pairs}


def _is_integer(text: str) -> bool:
    """pyarrow leaves a number of more than 32 bits as text."""
    return bool(_INTEGER.fullmatch(text)) and -(2**31) <= int(text) < 2**31
