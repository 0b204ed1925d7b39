"""Reads what PyAV does not tell of a WebM or mkv file: its tracks' margins, and its length."""

from collections.abc import Iterator

from pipeline.media.shape import Aperture

_SEGMENT = 0x18538067
_TRACKS, _TRACK, _TRACK_TYPE, _VIDEO = 0x1654AE6B, 0xAE, 0x83, 0xE0
_MARGINS = (0x54CC, 0x54BB, 0x54DD, 0x54AA)  # left, top, right, bottom
_MOST_ELEMENTS = 256

Extent = tuple[int, int]  # the start and stop of an element's contents


def least_bytes(data: bytes) -> int:
    """Returns the least length of the complete file."""
    for kind, (_, stop) in _elements(data, (0, len(data))):
        if kind == _SEGMENT:
            return stop
    return len(data) + 1


def apertures(data: bytes) -> list[Aperture] | None:
    """Returns an Aperture for each video track, or None if the tracks cannot be found."""
    tracks = _first(data, _first(data, (0, len(data)), _SEGMENT), _TRACKS)
    if tracks is None or tracks[1] > len(data):
        return None
    found = []
    for kind, track in _elements(data, tracks):
        if kind == _TRACK and _number(data, track, _TRACK_TYPE) == 1:
            video = _first(data, track, _VIDEO)
            left, top, right, bottom = (_number(data, video, margin) for margin in _MARGINS)
            found.append(Aperture(left, top, right, bottom))
    return found


def _elements(data: bytes, parent: Extent) -> Iterator[tuple[int, Extent]]:
    at, end = parent[0], min(parent[1], len(data))
    for _ in range(_MOST_ELEMENTS):
        # A type and a length each begin with as many zero bits as they have further bytes.
        length_at = at + 9 - data[at].bit_length() if at < end else end
        if length_at >= end:
            return
        digits = 9 - data[length_at].bit_length()
        start = length_at + digits
        unknown = (1 << 7 * digits) - 1  # as in a browser's recording
        length = int.from_bytes(data[length_at:start], "big") & unknown
        stop = max(start, end) if length == unknown else start + length
        yield int.from_bytes(data[at:length_at], "big"), (start, stop)
        at = stop


def _first(data: bytes, parent: Extent | None, kind: int) -> Extent | None:
    children = _elements(data, parent) if parent else ()
    return next((span for found, span in children if found == kind), None)


def _number(data: bytes, parent: Extent | None, kind: int) -> int:
    start, stop = _first(data, parent, kind) or (0, 0)
    return int.from_bytes(data[start : min(stop, start + 8)], "big")
