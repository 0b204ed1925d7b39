"""Cuts a plain tar into byte ranges between samples, without reading it from the start.

A cut depends only on the tar's bytes and on the offset at which the search starts. So the readers
of two neighbouring ranges find the same cut.

A member that is itself a tar can fool the search. The reader of the earlier range then finds that
no sample ends at the cut, and must raise. Only the first sample is checked for such members, so
this happens if just some of the later ones have them.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from pipeline.base.errors import DataError
from pipeline.base.sample import ADDRESS, NO_PASS, Sample
from pipeline.formats.tar.header import BLOCK, MAGIC_AT, has_magic
from pipeline.formats.tar.list_members import files_in
from pipeline.formats.tar.samples import Skim, Window, after_member, bytes_at, no_bytes, scan


class Cutter:
    """Finds the cuts in one tar. It ignores damage, which the reader of that range will report."""

    def __init__(self, window: Window, url: str, size: int, step: int = BLOCK) -> None:
        """`step` is how many bytes a search for a header asks for at a time."""
        self._window = window
        self._url = url
        self._size = size
        self._step = step

    def cuts(self, low: int, high: int) -> tuple[int, int]:
        """Returns the cuts for two offsets, in any tar."""
        if self.can_be_searched():
            return self.searched_cuts(low, high, {})
        start = self._walk(0, low)
        return start, self._walk(start, high)

    def searched_cuts(self, low: int, high: int, found: dict[int, int]) -> tuple[int, int]:
        """`found` has the cuts that are known already, by offset, and gains these two."""
        header = next(self._blocks_with_magic(low, high), None) if low else 0
        if header is None:  # both offsets lie in one member, so they have the same cut
            return low, low
        if low not in found:
            found[low] = self.search(header)
        if high not in found:
            found[high] = self.search(high)
        return found[low], found[high]

    def can_be_searched(self) -> bool:
        """Whether headers can be found by their ustar magic, judging by the first sample.

        Its header must have the magic, and none of its members may be a tar.
        """

        def start_of(field: str, offset: int, size: int) -> bytes:
            return bytes_at(self._window, offset, min(size, BLOCK))

        with suppress(DataError, StopIteration):
            if has_magic(bytes_at(self._window, 0, BLOCK)):
                first = next(self._samples(0, start_of))
                return not any(map(has_magic, files_in(first)))
        return False

    def search(self, offset: int) -> int:
        """Returns the cut for `offset`, by searching for the next header.

        The first member found is skipped, because its long name may lie before `offset`. The cut is
        the end of the sample that holds the member after it.
        """
        if offset == 0:
            return 0
        for candidate in self._blocks_with_magic(offset, self._size):
            with suppress(DataError, ValueError):
                return next(self.ends(after_member(self._window, candidate)), self._size)
        return self._size

    def _walk(self, start: int, offset: int) -> int:
        """Returns the first sample boundary from `offset` on, by following headers from `start`."""
        if start >= offset:
            return start
        with suppress(DataError):
            if offset < self._size:
                return next((end for end in self.ends(start) if end >= offset), self._size)
        return self._size

    def _blocks_with_magic(self, offset: int, limit: int) -> Iterator[int]:
        offset += -offset % BLOCK  # rounds up to a block
        limit = min(limit, self._size - BLOCK + 1)
        while offset < limit:
            buffer, base = self._window(offset, min(self._step, self._size - offset))
            stop = min(limit, base + len(buffer) - BLOCK + 1)
            # Take the magic's first byte from every block, and look closer only where it matches.
            first_bytes = buffer[offset - base + MAGIC_AT : stop - base + MAGIC_AT : BLOCK]
            block = first_bytes.find(b"u")
            while block >= 0:
                if has_magic(buffer, offset - base + block * BLOCK):
                    yield offset + block * BLOCK
                block = first_bytes.find(b"u", block + 1)
            offset += len(first_bytes) * BLOCK

    def outlines_after(self, offset: int) -> Iterator[Sample]:
        """Yields the whole samples after `offset`, without the bytes of their large members."""
        header = next(self._blocks_with_magic(offset, self._size), None)
        if header is not None:
            # The first sample may have begun before `offset`.
            yield from islice(self._samples(header, no_bytes), 1, None)

    def ends(self, offset: int) -> Iterator[int]:
        """Yields the offset at which each sample ends, from the sample at `offset` on."""
        for sample in self._samples(offset, no_bytes):
            _, start, length, _ = sample[ADDRESS]
            yield start + length

    def _samples(self, offset: int, skim: Skim) -> Iterator[Sample]:
        return scan(self._window, self._url, NO_PASS, no_bytes, offset, skim=skim)
