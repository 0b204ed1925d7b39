"""A table whose rows are found by their keys, and the usual kind: one that is held in memory."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from itertools import count
from typing import Any

from pipeline.core.errors import DataError
from pipeline.core.sample import Sample
from pipeline.formats.lists.records import RecordError

KEY = "__key__"
_INTEGER = re.compile(r"(0|[1-9][0-9]*)(\.0)?")  # with .0 as pandas writes a column with gaps
_EXACT_FLOATS = 1 << 53


class Table(ABC):
    name: str
    version: str  # changes when the content does
    fields: Collection[str]  # that its rows give
    has_bytes: bool

    @abstractmethod
    def fill(self, sample: Sample, key: Any) -> bool:
        """Set all `fields` from the key's row, if it has one. A list or a dict is a new one."""

    @abstractmethod
    def some_key(self) -> str | None:
        """To show what its keys are like."""


class HeldTable(Table):
    """`place` names a row by its number. Raises RecordError with that number."""

    def __init__(
        self,
        name: str,
        columns: dict[str, Sequence[Any]],
        place: Callable[[int], str],
        has_bytes: bool,
    ) -> None:
        keys, self.name, self.has_bytes = columns.pop(KEY), name, has_bytes
        self.fields, self._columns = list(columns), list(columns.items())
        texts = keys
        if set(map(type, keys)) != {str} or not all(keys) or "./" in "".join(keys):
            texts = list(map(_as_text, keys, count()))
        self._are_integers = all(map(_INTEGER.fullmatch, texts))
        if self._are_integers:
            texts = [text.removesuffix(".0") for text in texts]
        self._numbers = dict(zip(texts, range(len(texts)), strict=True))
        if len(self._numbers) < len(texts):
            firsts: dict[str, int] = {}
            for number, text in enumerate(texts):
                if (first := firsts.setdefault(text, number)) != number:
                    raise RecordError(number, f"the key {text!r} is also in {place(first)}")

    def fill(self, sample: Sample, key: Any) -> bool:
        number = self._numbers.get(key)
        if number is None and (number := self._numbers.get(self._as_stored(key))) is None:
            return False
        try:
            for field, column in self._columns:
                sample[field] = column[number]
        except RecordError as error:  # a nested cell of Parquet, which is unpacked only now
            raise DataError(f"{self.name}, row {error.offset + 1}: {error}") from None
        return True

    def _as_stored(self, key: Any) -> str:
        text = str(key).removeprefix("./")
        return text.lstrip("0") or "0" if self._are_integers and text.isdecimal() else text

    def some_key(self) -> str | None:
        return next(iter(self._numbers), None)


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
