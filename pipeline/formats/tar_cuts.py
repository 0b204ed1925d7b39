"""Cuts a plain tar into byte ranges between samples, without reading it from the start.

A cut depends only on the tar's bytes and on the offset at which the search starts. So the readers
of two neighbouring ranges find the same cut.

A member that is itself a tar can fool the search. The reader of the earlier range then finds that
no sample ends at the cut, and must raise.
"""

from collections.abc import Iterator
from contextlib import suppress

from pipeline.core.errors import DataError
from pipeline.core.sample import ADDRESS, NO_PASS, Sample, field_names
from pipeline.formats.tar import Skim, Window, after_member, bytes_at, scan
from pipeline.formats.tar_header import BLOCK, has_magic


class Cutter:
    """Finds the cuts in one tar. It ignores damage, which the reader of that range will report."""

    def __init__(self, window: Window, url: str, size: int) -> None:
        self._window, self._url, self._size = window, url, size

    def byte_range(self, number: int, ranges: int) -> tuple[int, int]:
        """Returns (start, stop) of range `number`, out of `ranges` of about equal length."""
        if ranges == 1:
            return 0, self._size
        low, high = self._size * number // ranges, self._size * (number + 1) // ranges
        if self._can_be_searched():
            return self._search(low), self._search(high)
        return (start := self._walk(0, low)), self._walk(start, high)

    def _can_be_searched(self) -> bool:
        """Whether headers can be found by their ustar magic, judging by the first sample.

        Its header must have the magic, and none of its members may be a tar.
        """

        def start_of(field: str, offset: int, size: int) -> bytes:
            return bytes_at(self._window, offset, min(size, BLOCK))

        with suppress(DataError, StopIteration):
            if has_magic(bytes_at(self._window, 0, BLOCK)):
                first = next(self._samples(0, start_of))
                return not any(has_magic(first[name]) for name in field_names(first))
        return False

    def _search(self, offset: int) -> int:
        """Returns the cut for `offset`, by searching for the next header.

        The first member found is skipped, because its long name may lie before `offset`. The cut is
        the end of the sample that holds the member after it.
        """
        if offset == 0:
            return 0
        for candidate in self._blocks_with_magic(offset + -offset % BLOCK):
            with suppress(DataError, ValueError):
                return next(self._ends(after_member(self._window, candidate)), self._size)
        return self._size

    def _walk(self, start: int, offset: int) -> int:
        """Returns the first sample boundary from `offset` on, by following headers from `start`."""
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
        return scan(self._window, self._url, NO_PASS, _nothing, offset, skim=skim)


def _nothing(*_: object) -> bytes:
    return b""
