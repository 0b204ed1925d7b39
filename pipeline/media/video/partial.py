"""Reads only what a window needs of a plain mp4, and lets FFmpeg open the result."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pipeline.base.errors import ArgumentError, BrokenSample
from pipeline.base.limits import MEMBER_BYTES
from pipeline.base.threads import without_a_fork
from pipeline.media.video import mp4
from pipeline.media.video.seeking import packets_in
from pipeline.media.video.time_window import Seconds, TimeWindow, timing_of
from pipeline.media.video.track import Packets, errors_as_broken, open_container

Piece = tuple[int, bytes | memoryview]  # an offset in the file, and the bytes there

# FFmpeg must find the same packets whether their bytes are there or not, so it may not look inside.
_BY_THE_INDEX_ALONE = {"probesize": "32", "fflags": "+noparse"}


class PartialClip(bytes):
    """An mp4 that has the whole file's index, and in place of its frames some pieces of it."""

    file_bytes: int
    places: list[tuple[int, slice]]  # each piece's offset in the file, and where it is here
    window: TimeWindow | None
    why_broken: str  # if the window could not be found in it

    def pieces(self) -> list[Piece]:
        return [(offset, memoryview(self)[place]) for offset, place in self.places]

    def check_has(self, window: TimeWindow | None) -> None:
        if self.why_broken:
            raise BrokenSample(self.why_broken)
        own = self.window
        if not (window and own and own.start <= window.start and window.end <= own.end):
            raise ArgumentError(
                f"fetch() has loaded only {own} of a clip, and the sample now needs "
                f"{window or 'all of it'}. Set __window__ before fetch(), and keep it."
            )


def read_window(read: mp4.Read, size: int, start: bytes, value: Any) -> PartialClip | None:
    """Takes an mp4 that begins with `start`, and a `__window__`. Returns None if it is not plain.

    FFmpeg first goes through the window with the index alone, to show where its packets are.
    """
    pieces: list[Piece] = [(0, start)]

    def keep(offset: int, length: int) -> bytes:
        data = read(offset, length)
        pieces.append((offset, data))
        return data

    index = mp4.without_frames(keep, size)
    found = mp4.size_and_times(index) if index else None
    if index is None or found is None:
        return None
    _, seconds = found
    window, spans, why_broken = None, [], ""
    try:
        window = TimeWindow.parse(value)
        assert window is not None
        file = _SparseFile(size, pieces)
        with without_a_fork(), _packets(file, index, seconds, window) as packets:
            spans = _spans_of(packets)
    except BrokenSample as error:  # `fetch` would count it as missing, so the decoder reports it
        why_broken = str(error)
    for first, stop in spans:
        keep(first, stop - first)
    clip = _joined(index, pieces)
    clip.file_bytes, clip.window, clip.why_broken = size, window, why_broken
    return clip


def _joined(index: bytes, pieces: list[Piece]) -> PartialClip:
    """Puts the pieces in a box after the index, which is one of them and may take megabytes."""
    places, others = [], []
    end = len(index) + len(mp4.box(b"free", b""))
    for offset, data in pieces:
        at = index.find(data)
        if at < 0:
            at = end
            end += len(data)
            others.append(data)
        places.append((offset, slice(at, at + len(data))))
    clip = PartialClip(index + mp4.box(b"free", b"".join(others)))
    clip.places = places
    return clip


def _spans_of(packets: Packets) -> list[tuple[int, int]]:
    """Returns a range of bytes for each stream, or one for both if they are interleaved."""
    spans: list[tuple[int, int]] = []
    for own in filter(None, (packets.of_video, packets.of_audio)):
        first = min(packet.pos for packet in own)
        stop = max(packet.pos + packet.size for packet in own)
        if spans and first <= spans[0][1] and spans[0][0] <= stop:
            spans[0] = min(first, spans[0][0]), max(stop, spans[0][1])
        else:
            spans.append((first, stop))
    nbytes = sum(stop - first for first, stop in spans)
    MEMBER_BYTES.check(nbytes, "The bytes of its window", BrokenSample)
    return spans


@contextmanager
def packets_of_window(data: bytes, seconds: Seconds, window: TimeWindow) -> Iterator[Packets]:
    """Opens a plain mp4, which may be a `PartialClip`."""
    file: Any = io.BytesIO(data)
    if isinstance(data, PartialClip):
        file = _SparseFile(data.file_bytes, data.pieces())
    with _packets(file, data, seconds, window) as packets:
        yield packets


@contextmanager
def _packets(file: Any, index: bytes, seconds: Seconds, window: TimeWindow) -> Iterator[Packets]:
    frames = window.frames_in(timing_of(seconds), seconds)
    window = window._replace(start=float(seconds[frames.start]))
    with errors_as_broken(), open_container(file, "mov", **_BY_THE_INDEX_ALONE) as container:
        yield packets_in(container, window, mp4.sound_offset(index) or 0)


class _SparseFile(io.RawIOBase):
    """A file that has zeros between its pieces."""

    def __init__(self, size: int, pieces: Sequence[Piece]) -> None:
        self._size = size
        self._pieces = pieces
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, length: int = -1) -> bytes:
        start = self._at
        data = bytearray(max(0, min(length, self._size - start)))
        self._at += len(data)
        for offset, piece in self._pieces:
            first, stop = max(start, offset), min(self._at, offset + len(piece))
            if first < stop:
                data[first - start : stop - start] = piece[first - offset : stop - offset]
        return bytes(data)
