"""Reads spans of a file that are known in advance, in few requests and several at a time."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from pipeline.storage.file import File

_GAP_JOINED = 64 << 10  # spans at most this far apart share a request
_SMALL_PIECE, _LARGE_PIECE = 1 << 20, 8 << 20
_PIECES_AT_ONCE = 8  # if all of them are sure to be read
# Otherwise, how far to read ahead of the piece that is being read, in pieces and in bytes.
_MOST_AHEAD, _MOST_AHEAD_BYTES = 16, 4 << 20


def read_in_order(file: File, spans: Sequence[tuple[int, int]]) -> Iterator[bytes]:
    """Yields the bytes of each (offset, length). The spans must be sorted."""
    reader = _SpanReader(file, spans, _LARGE_PIECE, reads_all=True)
    return (reader.read(offset, length) for offset, length in spans)


def planned_reads(
    file: File, spans: Sequence[tuple[int, int]], piece_bytes: int = _SMALL_PIECE
) -> Callable[[int, int], bytes]:
    """Returns a function like `file.read` that reads ahead within the sorted `spans`.

    It can read any range in any order, but it is fast only if each byte of the spans is read once.
    """
    return _SpanReader(file, spans, piece_bytes, reads_all=False).read


@dataclass
class _Piece:
    """A range of the file that is fetched in one request."""

    start: int
    stop: int
    unread: int  # the bytes of spans that are still to be read. At 0, `data` is freed.
    data: Future[bytes] | None = None


class _SpanReader:
    def __init__(
        self, file: File, spans: Sequence[tuple[int, int]], piece_bytes: int, reads_all: bool
    ) -> None:
        self._file = file
        self._reads_all = reads_all
        # For a local file, the kernel does the reading ahead.
        self._pieces = [] if file.is_local else _pieces_of(spans, piece_bytes, file.info.size)
        self._starts = [piece.start for piece in self._pieces]
        self._num_finished = 0

    def read(self, offset: int, length: int) -> bytes:
        parts = []
        end = offset + length
        while offset < end:
            number = bisect_right(self._starts, offset) - 1
            piece = self._pieces[number] if number >= 0 else None
            if piece is None or offset >= piece.stop or piece.unread <= 0:
                parts.append(self._file.read(offset, end - offset))
                break
            for coming in self._due_from(number):
                if coming.data is None and coming.unread > 0:
                    coming.data = self._file.submit(coming.start, coming.stop - coming.start)
            assert piece.data is not None
            stop = min(end, piece.stop)
            parts.append(piece.data.result()[offset - piece.start : stop - piece.start])
            piece.unread -= stop - offset
            if piece.unread <= 0:
                piece.data = None
                self._num_finished += 1
            offset = stop
        return b"".join(parts)

    def _due_from(self, number: int) -> list[_Piece]:
        """Returns the pieces to have requested while piece `number` is read, starting with it."""
        if self._reads_all:
            return self._pieces[number : number + _PIECES_AT_ONCE]
        # Reading ahead starts at nothing and grows, because a survey reads only a few rows.
        ahead = min(self._num_finished, _MOST_AHEAD)
        due = []
        room = _MOST_AHEAD_BYTES
        for piece in self._pieces[number : number + 1 + ahead]:
            due.append(piece)
            room -= piece.stop - piece.start
            if room < 0:
                break
        return due


def _pieces_of(spans: Sequence[tuple[int, int]], piece_bytes: int, size: int) -> list[_Piece]:
    """Cuts long spans, and joins those that are close. `size` is the file's, or -1 if unknown."""
    pieces: list[_Piece] = []
    for offset, length in spans:
        end = offset + length if size < 0 else min(offset + length, size)
        for start in range(max(0, offset), end, piece_bytes):
            stop = min(start + piece_bytes, end)
            is_near = bool(pieces) and 0 <= start - pieces[-1].stop <= _GAP_JOINED
            if is_near and stop - pieces[-1].start <= piece_bytes:
                pieces[-1].stop = stop
                pieces[-1].unread += stop - start
            else:
                pieces.append(_Piece(start, stop, stop - start))
    return pieces
