"""Windows on a file. Each takes (offset, need), and gives a buffer and the offset of its start."""

from collections.abc import Iterator

from pipeline.storage.file import Demand, File

_LOCAL_WINDOW, _LARGE_MEMBER = 256 << 10, 64 << 10


class LocalWindow:
    """The kernel reads ahead. A large member is read alone, so that it is copied only once."""

    def __init__(self, file: File, demand: Demand) -> None:
        self._read, self._demand = file.read, demand
        self._size = demand.least if demand.may_skip else _LOCAL_WINDOW
        self._end = 0  # of the last read

    def __call__(self, offset: int, need: int) -> tuple[bytes, int]:
        demand = self._demand
        if need >= _LARGE_MEMBER:
            size, self._size = need, 8 << 10  # the next member is likely to be large too
        elif not demand.reads_ahead or (demand.may_skip and offset > self._end):
            size, self._size = need + demand.least, 2 * demand.least
        else:
            size = max(need, min(self._size, demand.stop - offset))
            self._size = min(4 * self._size, _LOCAL_WINDOW)
        self._end = offset + size
        return self._read(offset, size), offset


class StreamWindow:
    """Hands out whole chunks, and joins only what straddles two. Offsets never go backwards."""

    def __init__(self, chunks: Iterator[bytes], offset: int) -> None:
        self._chunks = chunks
        self._chunk, self._base = b"", offset
        self._joined, self._joined_base = b"", offset

    def __call__(self, offset: int, need: int) -> tuple[bytes, int]:
        if offset < self._base:  # asked again about what was just joined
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
        # A shard that waits for its next turn should not hold a member that has gone out.
        if 2 * (used := len(parts[-1])) > len(self._chunk) > 0:
            self._chunk, self._base = self._chunk[used:], self._base + used
        return self._joined, offset

    @property
    def start(self) -> int:
        """The lowest offset that it can still give."""
        return self._joined_base if self._joined else self._base

    def _advance(self) -> bool:
        self._base += len(self._chunk)
        self._chunk = next(self._chunks, b"")
        return bool(self._chunk)


class RangeWindow:
    """A stream of a remote file that knows what is needed, and starts afresh after a jump."""

    def __init__(self, file: File, demand: Demand) -> None:
        self._file, self._demand = file, demand
        self._stream: StreamWindow | None = None

    def __call__(self, offset: int, need: int) -> tuple[bytes, int]:
        demand, stream = self._demand, self._stream
        if stream is None or offset < stream.start:
            stream, demand.needed = None, 0
        if stream is None or offset > demand.asked:
            self._stream = stream = StreamWindow(self._file.chunks(offset, demand), offset)
        demand.needed = max(demand.needed, offset + need)
        return stream(offset, need)
