"""Reads a file's content, decompressed if necessary, as chunks, windows, spans or samples."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from pipeline.base.compression import decompressed, is_compressed
from pipeline.base.sample import NO_PASS, Hollow, Sample
from pipeline.formats.tar.links import HardLinks
from pipeline.formats.tar.samples import Window, bytes_at, no_bytes, scan
from pipeline.storage.file import File, from_offset
from pipeline.storage.reads.planned import read_in_order
from pipeline.storage.reads.read_ahead import ReadAhead
from pipeline.storage.reads.windows import LocalWindow, RangeWindow, StreamWindow

Span = tuple[int, int]  # offset, length

_BYTES_AFTER_SKIP = 8 << 10  # enough for a caption and a JSON, with their headers
_CHUNK_BYTES = 8 << 20  # so that a huge member is never in memory whole


class Content:
    """The bytes of a file after decompression and after `recode`, if those apply.

    All offsets are positions in the content. If the content differs from the stored bytes, seeking
    means reading again from the start.
    """

    def __init__(
        self,
        file: File,
        recode: Callable[[Iterator[bytes]], Iterator[bytes]] | None = None,
        read_ahead: ReadAhead | None = None,
    ) -> None:
        """`read_ahead` applies to the windows on content that can seek."""
        self.file = file
        self._recode = recode
        self._read_ahead = read_ahead or ReadAhead()
        self.is_verbatim = not is_compressed(file.info.head) and recode is None
        self.is_seekable = self.is_verbatim and file.has_ranges

    def chunks(self, offset: int = 0) -> Iterator[bytes]:
        if self.is_verbatim:
            return self.file.chunks(offset)
        chunks = decompressed(self.file.chunks(), self.file.info.head, self.file.name)
        if self._recode is not None:
            chunks = self._recode(chunks)
        return from_offset(chunks, offset)

    def window(self, offset: int) -> Window:
        """Returns a window that starts at `offset`. It can go backwards only if `is_seekable`."""
        if not self.is_seekable:
            return StreamWindow(self.chunks(offset), offset)
        if self.file.is_local:
            return LocalWindow(self.file, self._read_ahead)
        return RangeWindow(self.file, self._read_ahead)

    def hard_links(self) -> HardLinks:
        return HardLinks(self.file.name, self.chunks, self.read, keep_data=not self.is_seekable)

    def samples(self) -> Iterator[Sample]:
        """Parses the content as a tar."""
        return scan(self.window(0), self.file.name, NO_PASS, self.hard_links())

    def hollow(self, header: bytes, offset: int, length: int) -> Hollow:
        """Returns `header` in place of these bytes, which can still be read."""
        hollow = Hollow(header)
        hollow.whole_length = length
        stop = offset + length
        spans = [(at, min(_CHUNK_BYTES, stop - at)) for at in range(offset, stop, _CHUNK_BYTES)]
        hollow.chunks = partial(self.read_spans, spans)
        return hollow

    def read(self, offset: int, length: int) -> bytes:
        return next(self.read_spans([(offset, length)]))

    def read_spans(self, spans: Sequence[Span]) -> Iterator[bytes]:
        """Yields the bytes of each span. The spans must be sorted and distinct."""
        if self.is_seekable:
            return read_in_order(self.file, spans)
        window = self.window(0)
        return (bytes_at(window, offset, length) for offset, length in spans)


def outlines_of(file: File) -> Iterator[Sample]:
    """Yields a tar's samples for their names and addresses only, skipping bytes where it can."""
    content = Content(file, read_ahead=ReadAhead(_BYTES_AFTER_SKIP, may_skip=True))
    skim = no_bytes if content.is_seekable else None
    return scan(content.window(0), file.name, NO_PASS, no_bytes, skim=skim)
