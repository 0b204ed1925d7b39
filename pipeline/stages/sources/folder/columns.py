"""Detects which columns of a record list hold its files, and which hold its captions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pipeline.base.errors import ArgumentError
from pipeline.formats.records.records import Record, kind_of, names_text, plain_name
from pipeline.media.file_types import extension_of
from pipeline.media.kinds import ARRAY_EXTENSIONS, extension_for

_PATH_FIELDS = [
    "img_path",
    "image_path",
    "image",
    "path",
    "file_name",
    "filename",
    "filepath",
    "video_path",
    "video",
]
_CAPTION_FIELDS = ("prompt", "caption", "text", "txt")
_HUGGING_FACE_NAME = re.compile(r"(^|_)file_names?$")
_VALUES_INSPECTED = 200  # in each column


def texts_in(value: Any) -> list[str]:
    """Returns the non-empty strings in a cell, which holds either one value or a list."""
    entries = value if isinstance(value, list) else [value]
    # pandas writes a missing value as "nan" if the column was converted to text.
    return [text for text in entries if isinstance(text, str) and text not in ("", "nan", "NaN")]


def bytes_in(value: Any) -> list[bytes]:
    """Returns the files that are embedded in a Parquet cell."""
    entries = value if isinstance(value, list) else [value]
    return [entry for entry in entries if isinstance(entry, bytes)]


def _kind_of(text: str) -> str:
    is_text_file = " " not in text and extension_of(text) in ("txt", "json")
    return "file" if is_text_file else kind_of(text)


class ColumnRoles:
    def __init__(self, records: Iterable[Record], list_name: str) -> None:
        self._list_name = list_name
        self.texts: dict[str, list[str]] = defaultdict(list)  # the first strings in each column
        embedded: dict[str, bytes] = {}  # the first embedded file in each column
        self.of_lists: set[str] = set()
        for record in records:
            for name, value in record.items():
                if len(self.texts[name]) < _VALUES_INSPECTED:
                    self.texts[name] += texts_in(value)
                if type(value) is list:
                    self.of_lists.add(name)
                if type(value) in (bytes, list):
                    for file in bytes_in(value):
                        embedded.setdefault(name, file)
        self.of_bytes = list(embedded)
        self.of_pictures = [
            name
            for name, data in embedded.items()
            if extension_for(data) not in (None, *ARRAY_EXTENSIONS)
        ]
        # Hugging Face marks columns of files by their names, so these need no extensions.
        marked = [name for name in self.texts if _HUGGING_FACE_NAME.search(plain_name(name))]
        self.of_files = list(dict.fromkeys(self._mostly("file") + marked))
        self._of_text = [name for name in self._mostly("") if name not in marked]

    def _mostly(self, kind: str) -> list[str]:
        columns = []
        for name, texts in self.texts.items():
            if 2 * list(map(_kind_of, texts)).count(kind) > len(texts):
                columns.append(name)
        return columns

    def _named(self, *names: str) -> list[str]:
        return [own for name in names for own in self.texts if plain_name(own) == plain_name(name)]

    def _given(self, name: str) -> list[str]:
        found = [name] if name in self.texts else self._named(name)
        if found:
            return found[:1]
        raise ArgumentError(f"{self._list_name} has no column {name!r} among {list(self.texts)}")

    def for_paths(self, given: str | None) -> list[str]:
        """Returns the columns that may hold a record's main file, or [] if that is unclear.

        Each record uses the first of these columns that it has.
        """
        if given is not None:
            return self._given(given)
        named = self._named(*_PATH_FIELDS)
        # Prefer embedded pictures. A path beside them only says where they came from.
        if self.of_pictures:
            named = [name for name in named if name in self.of_pictures]
        return named or _if_only_one(self.of_pictures or self.of_files)

    def for_captions(self, given: str | None, paths: Sequence[str]) -> tuple[list[str], list[str]]:
        """Returns the caption columns, in order of preference, and a list of candidates.

        If no caption column is detected, the candidates are all text columns. Otherwise there are
        none.
        """
        if given is not None:
            return (self._given(given), []) if given else ([], [])
        texts = [name for name in self._of_text if name not in paths]
        found = self._named(*_CAPTION_FIELDS) or _if_only_one(list(filter(names_text, texts)))
        return (found, []) if found else ([], texts)


def _if_only_one(columns: list[str]) -> list[str]:
    return columns if len(columns) == 1 else []
