"""Content that cannot seek, such as a gzip file, read without restarting for every request.

A resume first restores held samples from a shard, and then reads the rest of that shard. Both steps
share one stream, so that the shard is read only once.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple

from pipeline.base.limits import READ_AHEAD_BYTES
from pipeline.formats.tar.samples import Window, bytes_at
from pipeline.storage.file import File, Info, ReadAheadHints
from pipeline.storage.reads.content import Content, Span
from pipeline.storage.reads.read_ahead import budget


class _Pausable(File):
    """A file with one stream of chunks, which can discard its read-ahead and continue later."""

    def __init__(self, file: File) -> None:
        super().__init__(file.location)
        self._file = file
        self._ahead: Iterator[bytes] | None = None

    @property
    def info(self) -> Info:
        return self._file.info

    def read(self, offset: int, length: int) -> bytes:
        return self._file.read(offset, length)

    def chunks(self, offset: int = 0, demand: ReadAheadHints | None = None) -> Iterator[bytes]:
        while True:
            self._ahead = self._ahead or self._file.chunks(offset, demand)
            if not (chunk := next(self._ahead, b"")):
                return
            offset += len(chunk)
            yield chunk

    def pause(self) -> None:
        """Discards the read-ahead if at least half of the shared budget is in use.

        A file without ranges keeps it, because the download would have to start again.
        """
        claimed = sum(budget.claims.copy().values())
        if self._file.has_ranges and claimed >= READ_AHEAD_BYTES.value // 2:
            self._ahead = None


class _Stream(NamedTuple):
    window: Window
    file: _Pausable
    offset: int  # of the first byte of content that has not been returned yet


class ContinuedContent(Content):
    """Keeps the stream open after `read_spans`, and reuses it for a read at a later offset."""

    _stream: _Stream | None = None

    @property
    def is_midway(self) -> bool:
        return self._stream is not None

    def read_spans(self, spans: Sequence[Span]) -> Iterator[bytes]:
        if self.is_seekable:
            yield from super().read_spans(spans)
            return
        for offset, length in spans:
            stream = self._take_stream(offset) or self._new_stream(offset)
            data = bytes_at(stream.window, offset, length)
            self._stream = stream._replace(offset=offset + length)
            yield data

    def chunks(self, offset: int = 0) -> Iterator[bytes]:
        if (stream := self._take_stream(offset)) is None:
            yield from super().chunks(offset)
            return
        while True:
            buffer, base = stream.window(offset, 1)
            if not (chunk := buffer[offset - base :]):
                return
            offset += len(chunk)
            yield chunk

    def pause(self) -> None:
        """Call this before a long wait, so that other files can use the read-ahead budget."""
        if self._stream is not None:
            self._stream.file.pause()

    def _take_stream(self, offset: int) -> _Stream | None:
        if self._stream is None or offset < self._stream.offset:
            return None
        stream, self._stream = self._stream, None
        return stream

    def _new_stream(self, offset: int) -> _Stream:
        self._stream = None
        # The stream uses a copy, because a reference to `self` would form a cycle that only the
        # garbage collector could free.
        twin = copy(self)
        twin.file = file = _Pausable(self.file)
        return _Stream(twin.window(offset), file, offset)
