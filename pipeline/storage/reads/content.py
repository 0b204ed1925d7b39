"""Reads a file's content, decompressed if necessary, as chunks, windows, spans or samples."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from pipeline.base.compression import decompressed, is_compressed
from pipeline.base.sample import NO_PASS, Sample, ShardPass
from pipeline.formats.tar.links import HardLinks
from pipeline.formats.tar.samples import Window, bytes_at, scan
from pipeline.storage.file import HEAD_BYTES, File, ReadAheadHints
from pipeline.storage.reads.windows import LocalWindow, RangeWindow, StreamWindow

Span = tuple[int, int]  # offset, length

GAP_JOINED = 64 << 10  # spans at most this far apart share a request
_LARGEST_JOIN = 8 << 20
_IN_FLIGHT = 8
_BYTES_AFTER_SKIP = 8 << 10  # enough for a caption and a JSON, with their headers


class Content:
    """The bytes of a file after decompression and after `recode`, if those apply.

    All offsets are positions in the content. If the content differs from the stored bytes, seeking
    means reading again from the start.
    """

    def __init__(
        self,
        file: File,
        recode: Callable[[Iterator[bytes]], Iterator[bytes]] | None = None,
        demand: ReadAheadHints | None = None,
    ) -> None:
        self.file, self._recode, self._demand = file, recode, demand or ReadAheadHints()
        self.is_verbatim = not is_compressed(file.info.head) and recode is None
        self.is_seekable = self.is_verbatim and file.has_ranges

    def chunks(self, offset: int = 0) -> Iterator[bytes]:
        demand = (
            None if self._demand.reads_ahead else ReadAheadHints(4 * HEAD_BYTES, reads_ahead=False)
        )
        if self.is_verbatim:
            yield from self.file.chunks(offset, demand)
            return
        chunks = decompressed(self.file.chunks(0, demand), self.file.info.head, self.file.name)
        for chunk in self._recode(chunks) if self._recode else chunks:
            if offset < len(chunk):
                yield chunk[offset:]
            offset = max(0, offset - len(chunk))

    def window(self, offset: int) -> Window:
        """Returns a window that starts at `offset`. It can go backwards only if `is_seekable`."""
        if not self.is_seekable:
            return StreamWindow(self.chunks(offset), offset)
        return (LocalWindow if self.file.is_local else RangeWindow)(self.file, self._demand)

    def hard_links(self) -> HardLinks:
        return HardLinks(self.file.name, self.chunks, self.read, keep_data=not self.is_seekable)

    def samples(
        self, shard_pass: ShardPass = NO_PASS, offset: int = 0, first: int = 0
    ) -> Iterator[Sample]:
        """Parses the content as a tar, starting at `offset` with sample number `first`."""
        return scan(
            self.window(offset), self.file.name, shard_pass, self.hard_links(), offset, first
        )

    def read(self, offset: int, length: int) -> bytes:
        return next(self.read_spans([(offset, length)]))

    def read_spans(self, spans: Sequence[Span]) -> Iterator[bytes]:
        """Yields the bytes of each span. The spans must be sorted and distinct.

        Spans that are close together share a request, and several requests run at once.
        """
        if not self.is_seekable:
            window = self.window(0)
            for offset, length in spans:
                yield bytes_at(window, offset, length)
            return
        waiting = deque(_joined(spans))
        in_flight: deque[tuple[list[Span], Future[bytes]]] = deque()
        try:
            while waiting or in_flight:
                while waiting and len(in_flight) < _IN_FLIGHT:
                    run = waiting.popleft()
                    in_flight.append((run, self.file.submit(run[0][0], sum(run[-1]) - run[0][0])))
                run, data = in_flight[0][0], in_flight[0][1].result()
                in_flight.popleft()
                yield from (data[at - run[0][0] : at - run[0][0] + length] for at, length in run)
        finally:
            for _, future in in_flight:
                future.cancel()


def outlines_of(file: File) -> Iterator[Sample]:
    """Yields a tar's samples for their names and addresses only, skipping bytes where it can."""
    content = Content(file, demand=ReadAheadHints(_BYTES_AFTER_SKIP, may_skip=True))
    skip = (lambda *_: b"") if content.is_seekable else None
    return scan(content.window(0), file.name, NO_PASS, lambda *_: b"", skim=skip)


def _joined(spans: Sequence[Span]) -> list[list[Span]]:
    """Groups the spans into runs, each of which is read in one request."""
    runs: list[list[Span]] = []
    for span in spans:
        is_near = runs and span[0] - sum(runs[-1][-1]) <= GAP_JOINED
        if is_near and sum(span) - runs[-1][0][0] <= _LARGEST_JOIN:
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs
