"""Cutting a plain tar between samples, without reading it from the start.

A cut depends only on the bytes and on the offset at which it is looked for, so neighbours find the
same one. The search can be fooled by a member that is itself a tar. The earlier neighbour then
meets no sample's end at the cut, and must raise.
"""

from collections.abc import Iterator
from contextlib import suppress

from pipeline.core.errors import DataError
from pipeline.core.sample import ADDRESS, Sample, ShardPass, field_names
from pipeline.formats.tar import Skim, Window, after_member, bytes_at, scan
from pipeline.formats.tar_header import BLOCK, has_magic


class Cutter:
    """Damage never raises here. It is left to the reader whose range holds it."""

    def __init__(self, window: Window, url: str, size: int) -> None:
        self._window, self._url, self._size = window, url, size

    def byte_range(self, number: int, ranges: int) -> tuple[int, int]:
        """The start and the stop of one of so many ranges of about equal length."""
        if ranges == 1:
            return 0, self._size
        low, high = self._size * number // ranges, self._size * (number + 1) // ranges
        if self._can_be_searched():
            return self._search(low), self._search(high)
        return (start := self._walk(0, low)), self._walk(start, high)

    def _can_be_searched(self) -> bool:
        """Judged by the first sample: its header has the magic, and no member of it does."""

        def start_of(field: str, offset: int, size: int) -> bytes:
            return bytes_at(self._window, offset, min(size, BLOCK))

        with suppress(DataError, StopIteration):
            if has_magic(bytes_at(self._window, 0, BLOCK)):
                first = next(self._samples(0, start_of))
                return not any(has_magic(first[name]) for name in field_names(first))
        return False

    def _search(self, offset: int) -> int:
        """The first member found may have a long name before `offset`, so its key is unknown.

        The cut is the end of the sample that the next member is in.
        """
        if offset == 0:
            return 0
        for candidate in self._blocks_with_magic(offset + -offset % BLOCK):
            with suppress(DataError, ValueError):
                return next(self._ends(after_member(self._window, candidate)), self._size)
        return self._size

    def _walk(self, start: int, offset: int) -> int:
        """The first end of a sample from `offset` on, found from header to header."""
        if start >= offset:
            return start
        with suppress(DataError):
            if offset < self._size:
                return next((end for end in self._ends(start) if end >= offset), self._size)
        return self._size

    def _blocks_with_magic(self, offset: int) -> Iterator[int]:
        while offset + BLOCK <= self._size:
            buffer, base = self._window(offset, BLOCK)
            while offset + BLOCK <= base + len(buffer):
                if has_magic(buffer, offset - base):
                    yield offset
                offset += BLOCK

    def _ends(self, offset: int) -> Iterator[int]:
        return (sum(sample[ADDRESS][1:3]) for sample in self._samples(offset, _nothing))

    def _samples(self, offset: int, skim: Skim) -> Iterator[Sample]:
        return scan(self._window, self._url, ShardPass("", (), 0), _nothing, offset, skim=skim)


def _nothing(*_: object) -> bytes:
    return b""
