"""A file's content, decompressed if need be, in the shapes that the parsers want."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from pipeline.core.sample import Sample, ShardPass
from pipeline.formats.compression import decompressed, is_compressed
from pipeline.formats.tar import Window, scan
from pipeline.formats.tar_links import HardLinks
from pipeline.storage.file import File

Span = tuple[int, int]  # offset, length

_LOCAL_WINDOW, _LARGE_MEMBER = 256 << 10, 64 << 10
_GAP_JOINED = 64 << 10
_LARGEST_JOIN = 8 << 20
_IN_FLIGHT = 8


class Content:
    """Offsets count in the content. Where that is not the file itself, seeking means rereading."""

    def __init__(
        self, file: File, recode: Callable[[Iterator[bytes]], Iterator[bytes]] | None = None
    ) -> None:
        self.file, self._recode = file, recode
        self.is_verbatim = not is_compressed(file.info.head) and recode is None
        self.is_seekable = self.is_verbatim and file.has_ranges

    def chunks(self, offset: int = 0) -> Iterator[bytes]:
        if self.is_verbatim:
            yield from self.file.chunks(offset)
            return
        chunks = decompressed(self.file.chunks(), self.file.info.head, self.file.name)
        for chunk in self._recode(chunks) if self._recode else chunks:
            if offset < len(chunk):
                yield chunk[offset:]
            offset = max(0, offset - len(chunk))

    def window(self, offset: int) -> Window:
        if self.is_seekable and self.file.is_local:
            return _LocalWindow(self.file)
        return _StreamWindow(self.chunks(offset), offset)

    def hard_links(self) -> HardLinks:
        return HardLinks(self.file.name, self.chunks, self.read, keep_data=not self.is_seekable)

    def samples(self, shard_pass: ShardPass, offset: int = 0, first: int = 0) -> Iterator[Sample]:
        """The content as a tar, from `offset`, where sample number `first` starts."""
        return scan(
            self.window(offset), self.file.name, shard_pass, self.hard_links(), offset, first
        )

    def read(self, offset: int, length: int) -> bytes:
        return next(self.read_spans([(offset, length)]))

    def read_spans(self, spans: Sequence[Span]) -> Iterator[bytes]:
        """The bytes of sorted, distinct spans. Neighbours share a request; requests overlap."""
        if not self.is_seekable:
            window = self.window(0)
            for offset, length in spans:
                buffer, base = window(offset, length)
                yield buffer[offset - base : offset - base + length]
            return
        waiting = deque(_joined(spans))
        flying: deque[tuple[list[Span], Future[bytes]]] = deque()
        try:
            while waiting or flying:
                while waiting and len(flying) < _IN_FLIGHT:
                    run = waiting.popleft()
                    flying.append((run, self.file.submit(run[0][0], sum(run[-1]) - run[0][0])))
                run, data = flying[0][0], flying[0][1].result()
                flying.popleft()
                yield from (data[at - run[0][0] : at - run[0][0] + length] for at, length in run)
        finally:
            for _, future in flying:
                future.cancel()


def _joined(spans: Sequence[Span]) -> list[list[Span]]:
    runs: list[list[Span]] = []
    for span in spans:
        is_near = runs and span[0] - sum(runs[-1][-1]) <= _GAP_JOINED
        if is_near and sum(span) - runs[-1][0][0] <= _LARGEST_JOIN:
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs


class _LocalWindow:
    """The kernel reads ahead. A large member is read alone, so that it is copied only once."""

    def __init__(self, file: File) -> None:
        self._read = file.read
        self._size = _LOCAL_WINDOW

    def __call__(self, offset: int, need: int) -> tuple[bytes, int]:
        if need >= _LARGE_MEMBER:
            self._size = 8 << 10  # the next member is likely to be large too
            return self._read(offset, need), offset
        size, self._size = max(need, self._size), _LOCAL_WINDOW
        return self._read(offset, size), offset


class _StreamWindow:
    """Hands out whole chunks, and joins only what straddles two."""

    def __init__(self, chunks: Iterator[bytes], offset: int) -> None:
        self._chunks = chunks
        self._chunk, self._base = b"", offset
        self._joined, self._joined_base = b"", offset

    def __call__(self, offset: int, need: int) -> tuple[bytes, int]:
        if offset < self._base:  # asked again about what was just joined
            if offset + need > self._joined_base + len(self._joined):
                before = self._joined[offset - self._joined_base : self._base - self._joined_base]
                self._chunk, self._base = before + self._chunk, offset
            else:
                return self._joined, self._joined_base
        while offset >= self._base + len(self._chunk):
            if not self._advance():
                return b"", offset
        if offset + need <= self._base + len(self._chunk):
            return self._chunk, self._base
        parts = [memoryview(self._chunk)[offset - self._base :]]
        while self._base + len(self._chunk) < offset + need and self._advance():
            parts.append(memoryview(self._chunk)[: offset + need - self._base])
        self._joined, self._joined_base = b"".join(parts), offset
        return self._joined, offset

    def _advance(self) -> bool:
        self._base += len(self._chunk)
        self._chunk = next(self._chunks, b"")
        return bool(self._chunk)
