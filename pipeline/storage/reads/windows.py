"""Windows, through which the tar parser reads a file.

A window is called with `(offset, need)`. It returns a buffer that covers `need` bytes from
`offset`, unless the file ends first, and the offset at which that buffer starts.
"""

from collections.abc import Callable, Iterator

from pipeline.storage.file import File
from pipeline.storage.reads.read_ahead import ReadAhead

_LOCAL_WINDOW, _LARGE_MEMBER = 256 << 10, 64 << 10
_SMALL_CHUNK = 2 << 10
SPARSE_MARGIN = 8 << 10  # enough for the next headers, and a caption


class LocalWindow:
    """A window on a local file, for which the kernel does the reading ahead.

    A large member gets a read of its own, so that its bytes are copied only once.
    """

    def __init__(self, file: File, read_ahead: ReadAhead) -> None:
        self._file = file
        self._ahead = read_ahead
        self._next_size = read_ahead.least if read_ahead.may_skip else _LOCAL_WINDOW
        self._end = 0  # the offset at which the last read ended

    def __call__(self, offset: int, need: int) -> tuple[bytes, int]:
        ahead = self._ahead
        if need >= _LARGE_MEMBER:
            size = need
            self._next_size = 8 << 10  # the next member is likely to be large too
        elif not ahead.is_on or (ahead.may_skip and offset > self._end):
            size = need + ahead.least
            self._next_size = 2 * ahead.least
        else:
            # Beyond `stop`, the parser may still have to go through a tar's final zeros.
            left = max(ahead.stop - offset, _SMALL_CHUNK)
            size = max(need, min(self._next_size, left))
            self._next_size = min(4 * self._next_size, _LOCAL_WINDOW)
        self._end = offset + size
        return self._file.read(offset, size), offset


class StreamWindow:
    """A window on a stream of chunks. It cannot go back before `start`.

    It returns whole chunks, and copies bytes only when a request spans several chunks.
    """

    def __init__(self, chunks: Iterator[bytes], offset: int) -> None:
        self._chunks = chunks
        self._chunk, self._base = b"", offset
        self._joined, self._joined_base = b"", offset

    def __call__(self, offset: int, need: int) -> tuple[bytes, int]:
        if offset < self._base:  # the request starts within the bytes that were just joined
            if offset + need <= self._joined_base + len(self._joined):
                return self._joined, self._joined_base
            before = self._joined[offset - self._joined_base : self._base - self._joined_base]
            self._chunk, self._base = before + self._chunk, offset
        self._joined = b""
        while offset >= self._base + len(self._chunk):
            if not self._advance():
                return b"", offset
        if offset + need <= self._base + len(self._chunk):
            return self._chunk, self._base
        parts = [memoryview(self._chunk)[offset - self._base :]]
        while self._base + len(self._chunk) < offset + need and self._advance():
            parts.append(memoryview(self._chunk)[: offset + need - self._base])
        self._joined, self._joined_base = b"".join(parts), offset
        # Free the used part of the chunk. Otherwise a shard that waits for its next turn would keep
        # a member in memory after it was yielded.
        used = len(parts[-1])
        if 2 * used > len(self._chunk) > 0:
            self._chunk, self._base = self._chunk[used:], self._base + used
        return self._joined, offset

    @property
    def start(self) -> int:
        """The lowest offset that can still be requested."""
        return self._joined_base if self._joined else self._base

    def _advance(self) -> bool:
        self._base += len(self._chunk)
        self._chunk = next(self._chunks, b"")
        return bool(self._chunk)


class HeldWindow:
    """A window that reads a short range at once, and holds it. It cannot go back before `start`.

    It reads `margin` bytes beyond `stop`, and more only if those turn out to be too few.
    """

    def __init__(self, file: File, start: int, stop: int, margin: int) -> None:
        self._file = file
        self._start = start
        self._margin = margin
        self._data = file.read(start, stop - start + margin)

    def __call__(self, offset: int, need: int) -> tuple[bytes, int]:
        end = self._start + len(self._data)
        if offset + need > end and end < self._file.info.size:
            self._margin *= 2
            self._data += self._file.read(end, offset + need - end + self._margin)
        return self._data, self._start

    def chunks(self, offset: int) -> Iterator[bytes]:
        """Yields the file from `offset` on, in small chunks, since the caller will soon stop."""
        while True:
            data, start = self(offset, 1)
            chunk = data[offset - start : offset - start + _SMALL_CHUNK]
            if not chunk:
                return
            yield chunk
            offset += len(chunk)


class SparseWindow:
    """A window that reads little more than it is asked for, and nothing beyond `stop`."""

    def __init__(self, read: Callable[[int, int], bytes], stop: int, head: bytes = b"") -> None:
        self._read = read
        self._stop = stop
        self._data, self._base = head, 0

    def __call__(self, offset: int, need: int) -> tuple[bytes, int]:
        end = min(offset + need, self._stop)
        if offset < self._base or end > self._base + len(self._data):
            length = min(end + SPARSE_MARGIN, self._stop) - offset
            self._data, self._base = self._read(offset, max(0, length)), offset
        return self._data, self._base


class RangeWindow:
    """A window on a remote file that supports ranges. It starts a new stream after a jump."""

    def __init__(self, file: File, read_ahead: ReadAhead) -> None:
        self._file = file
        self._ahead = read_ahead
        self._stream: StreamWindow | None = None

    def __call__(self, offset: int, need: int) -> tuple[bytes, int]:
        if self._stream is None or offset < self._stream.start:
            self._stream = None
            self._ahead.expect_nothing()
        if self._stream is None or offset > self._ahead.requested:
            self._stream = StreamWindow(self._ahead.chunks(self._file, offset), offset)
        self._ahead.expect(offset + need)
        return self._stream(offset, need)
