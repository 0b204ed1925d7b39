"""A joined table: its interface, and the usual one in memory."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from itertools import count
from typing import Any

from pipeline.base.errors import DataError
from pipeline.base.sample import Sample
from pipeline.formats.records.records import RecordError
from pipeline.formats.tar.names import member_key

KEY = "__key__"
_INTEGER = re.compile(r"(0|[1-9][0-9]*)(\.0)?")  # pandas adds .0 in a column with missing values
_EXACT_FLOATS = 1 << 53


class Table(ABC):
    name: str
    version: str  # changes when the content does
    fields: Collection[str]  # the fields that it adds to samples
    keys: Collection[str]  # of the rows that were read so far
    has_bytes: bool

    @abstractmethod
    def fill(self, sample: Sample, key: Any) -> bool:
        """Sets all `fields` of the sample from the key's row. Returns False if there is no row.

        Lists and dicts are copied.
        """


class HeldTable(Table):
    """A table in memory.

    `place` turns a row number into text for a message. For an invalid or duplicate key, the
    constructor raises RecordError with the row number.
    """

    def __init__(
        self,
        name: str,
        columns: dict[str, Sequence[Any]],
        place: Callable[[int], str],
        has_bytes: bool,
        is_tar: bool = False,
    ) -> None:
        self.name = name
        self.has_bytes = has_bytes
        self._is_tar = is_tar
        keys = columns.pop(KEY)
        self.fields = list(columns)
        self._columns = list(columns.items())
        texts = keys  # usually they are plain text, and need no call for each
        if set(map(type, keys)) != {str} or not all(keys) or "./" in "".join(keys):
            texts = list(map(_as_text, keys, count()))
        # Tools often store a key such as img2dataset's 000120034 as a number, without its zeros.
        self._are_integers = all(map(_INTEGER.fullmatch, texts))
        if self._are_integers:
            texts = [text.removesuffix(".0") for text in texts]
        self._numbers = dict(zip(texts, range(len(texts)), strict=True))
        self.keys = self._numbers
        if len(self._numbers) < len(texts):
            firsts: dict[str, int] = {}
            for number, text in enumerate(texts):
                first = firsts.setdefault(text, number)
                if first != number:
                    raise RecordError(number, f"the key {text!r} is also in {place(first)}")

    def fill(self, sample: Sample, key: Any) -> bool:
        number = self._numbers.get(key)
        if number is None:
            number = self._numbers.get(self._as_stored(key))
        if number is None:
            return False
        try:
            for field, column in self._columns:
                sample[field] = column[number]
        except RecordError as error:  # nested Parquet cells are converted on first access
            raise DataError(f"{self.name}, row {error.offset + 1}: {error}") from None
        return True

    def _as_stored(self, key: Any) -> str:
        text = str(key).removeprefix("./")
        if self._are_integers and text.isdecimal():
            return text.lstrip("0") or "0"
        return member_key(text) if self._is_tar else text


def sample_place(number: int) -> str:
    return f"sample {number + 1}"


def _as_text(key: Any, number: int) -> str:
    if type(key) is str and key:
        return key.removeprefix("./")
    if type(key) is int or (type(key) is float and key.is_integer() and abs(key) < _EXACT_FLOATS):
        return str(int(key))
    if type(key) is bytes and key:
        return key.decode(errors="surrogateescape")
    raise RecordError(number, f"a key must be text or a whole number, not {str(key)[:80]!r}")
