"""Reading on from where the last restored sample ended, in content that cannot seek."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple

from pipeline.core.limits import READ_AHEAD_BYTES
from pipeline.formats.tar import Window, bytes_at
from pipeline.storage.content import Content, Span
from pipeline.storage.file import Demand, File, Info
from pipeline.storage.read_ahead import budget


class _Pausable(File):
    """A file whose one stream of chunks can give up what it has read ahead, and go on later."""

    def __init__(self, file: File) -> None:
        super().__init__(file.location)
        self._file = file
        self._ahead: Iterator[bytes] | None = None

    @property
    def info(self) -> Info:
        return self._file.info

    def read(self, offset: int, length: int) -> bytes:
        return self._file.read(offset, length)

    def chunks(self, offset: int = 0, demand: Demand | None = None) -> Iterator[bytes]:
        while True:
            self._ahead = self._ahead or self._file.chunks(offset, demand)
            if not (chunk := next(self._ahead, b"")):
                return
            offset += len(chunk)
            yield chunk

    def pause(self) -> None:
        """Those that wait may keep half the budget. Without ranges it would have to start again."""
        claimed = sum(budget.claims.copy().values())
        if self._file.has_ranges and claimed >= READ_AHEAD_BYTES.value // 2:
            self._ahead = None


class _Stream(NamedTuple):
    window: Window
    file: _Pausable
    offset: int  # in the content, of the first byte that it has not given


class ContinuedContent(Content):
    """The stream that `read_spans` leaves behind serves the next read that starts further on."""

    _left: _Stream | None = None

    @property
    def is_midway(self) -> bool:
        return self._left is not None

    def read_spans(self, spans: Sequence[Span]) -> Iterator[bytes]:
        if self.is_seekable:
            yield from super().read_spans(spans)
            return
        for offset, length in spans:
            stream = self._take_stream(offset) or self._new_stream(offset)
            data = bytes_at(stream.window, offset, length)
            self._left = stream._replace(offset=offset + length)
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
        """Before a long wait, since the budget for reading ahead is shared."""
        if self._left is not None:
            self._left.file.pause()

    def _take_stream(self, offset: int) -> _Stream | None:
        if self._left is None or offset < self._left.offset:
            return None
        stream, self._left = self._left, None
        return stream

    def _new_stream(self, offset: int) -> _Stream:
        self._left = None
        twin = copy(self)  # a stream that referred to us would wait for the garbage collector
        twin.file = file = _Pausable(self.file)
        return _Stream(twin.window(offset), file, offset)
