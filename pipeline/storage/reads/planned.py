"""Reads spans of a remote file that are known in advance, with read-ahead at several places."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from pipeline.storage.file import File
from pipeline.storage.reads.content import GAP_JOINED, Span

_PIECE_BYTES = 1 << 20
# How far to read ahead of the piece that is being read, in pieces and in bytes.
_MOST_AHEAD, _MOST_AHEAD_BYTES = 16, 4 << 20


def planned_reads(
    file: File, spans: Sequence[Span], piece_bytes: int = _PIECE_BYTES
) -> Callable[[int, int], bytes]:
    """Returns a function like `file.read` that reads ahead within the sorted `spans`.

    It can read any range, but it is fast only if each byte of the spans is read once.
    """
    return file.read if file.is_local else _Plan(file, spans, piece_bytes).read


@dataclass
class _Piece:
    """A range of the file that is fetched in one request."""

    start: int
    stop: int
    unread: int  # the bytes of spans that are still to be read. At 0, `data` is freed.
    data: Future[bytes] | None = None


class _Plan:
    def __init__(self, file: File, spans: Sequence[Span], piece_bytes: int) -> None:
        self._file, self._pieces, self._piece_bytes = file, list[_Piece](), piece_bytes
        for offset, length in spans:
            end = min(offset + length, file.info.size)
            for start in range(max(0, offset), end, piece_bytes):
                self._add(start, min(start + piece_bytes, end))
        self._starts = [piece.start for piece in self._pieces]
        # The number of finished pieces. Read-ahead grows with it, because a survey reads only a few
        # rows.
        self._finished = 0

    def _add(self, start: int, stop: int) -> None:
        last = self._pieces[-1] if self._pieces else None
        is_near = last and 0 <= start - last.stop <= GAP_JOINED
        if last and is_near and stop - last.start <= self._piece_bytes:
            last.stop, last.unread = stop, last.unread + stop - start
        else:
            self._pieces.append(_Piece(start, stop, stop - start))

    def read(self, offset: int, length: int) -> bytes:
        parts, end = [], offset + length
        while offset < end and (number := bisect_right(self._starts, offset) - 1) >= 0:
            piece = self._pieces[number]
            if offset >= piece.stop or piece.unread <= 0:
                break
            self._request_from(number)
            assert piece.data is not None
            stop = min(end, piece.stop)
            parts.append(piece.data.result()[offset - piece.start : stop - piece.start])
            piece.unread, offset = piece.unread - (stop - offset), stop
            if piece.unread <= 0:
                piece.data, self._finished = None, self._finished + 1
        if offset < end:
            parts.append(self._file.read(offset, end - offset))
        return b"".join(parts)

    def _request_from(self, number: int) -> None:
        room = _MOST_AHEAD_BYTES
        for piece in self._pieces[number : number + 1 + min(self._finished, _MOST_AHEAD)]:
            if piece.data is None and piece.unread > 0:
                piece.data = self._file.submit(piece.start, piece.stop - piece.start)
            if (room := room - (piece.stop - piece.start)) < 0:
                break
