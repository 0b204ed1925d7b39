"""Reads the length and size of a plain mp4 or mov from its boxes, far faster than FFmpeg.

The parser handles only files on which it is sure to agree with FFmpeg. For any other file it
returns None, and the caller uses FFmpeg.
"""

import struct
from collections.abc import Callable

import numpy as np

from pipeline.base.errors import BrokenSample
from pipeline.base.limits import FRAMES, MEMBER_BYTES
from pipeline.base.sample import Size
from pipeline.media.shape import Aperture, Shape, orientation_of, shown_size, size_of_box
from pipeline.media.video.codec_headers import codec_header
from pipeline.media.video.time_window import Seconds

Read = Callable[[int, int], bytes]  # offset, length
Boxes = dict[bytes | int, memoryview]  # the contents of boxes, by type

_HEADER = struct.Struct(">I4s")
_MATRIX = struct.Struct(">2i4x2i")  # the four entries that rotate and mirror
_ONE = 1 << 16  # 1.0 in fixed point
_NEEDED = (b"moov", b"moof", b"mdat")  # any other incomplete box is taken for trailing rubbish
_CODECS = (b"avc1", b"avc3", b"hvc1", b"hev1", b"vp09", b"av01", b"mp4v")
_MOST_BOXES = 64


class _NotPlain(Exception):
    """The file uses a feature that this parser leaves to FFmpeg."""


_UNREADABLE = (_NotPlain, LookupError, ValueError, ZeroDivisionError, struct.error)


def top_boxes(read: Read, size: int, most: int) -> list[tuple[bytes, int, int]]:
    """Returns up to `most` top-level boxes, each as its type and its contents' start and stop."""
    found: list[tuple[bytes, int, int]] = []
    at = 0
    while at + 8 <= size and len(found) < most:
        head = read(at, 16)
        length, kind = _HEADER.unpack_from(head)
        start = at + 8
        if length == 1:
            length = int.from_bytes(head[8:], "big")
            start += 8
        stop = at + length if length else size
        if not start <= stop <= size:
            if kind in _NEEDED:
                raise BrokenSample(f"the clip is cut short, at {size:,} bytes of {stop:,}")
            break
        found.append((kind, start, stop))
        at = stop
    return found


def without_frames(read: Read, size: int) -> bytes | None:
    """Returns a small mp4 without frame data, for which `probe` returns the same shape.

    Returns None if `probe` cannot measure the file.
    """
    try:
        movie = _movie(read, size)
        small = box(b"ftyp", b"isom") + box(b"moov", movie) + box(b"mdat", b"")
        return small if probe(small) else None
    except (_NotPlain, BrokenSample):
        return None


def probe(data: bytes) -> Shape | None:
    found = size_and_times(data)
    return None if found is None else Shape.of_times(*found)


def size_and_times(data: bytes) -> tuple[Size, Seconds] | None:
    try:
        movie = _movie(lambda at, length: data[at : at + length], len(data))
        return _clip(_children(memoryview(movie)))
    except _UNREADABLE:
        return None


def sound_offset(data: bytes) -> float | None:
    """Returns how many seconds too early FFmpeg shows the frames, or None if that varies.

    An edit may begin between two frames. FFmpeg then moves the next frame to its beginning, but
    not the sound. It does so for each edit.
    """
    try:
        movie = _children(_moov_in(data))
        for track, _ in _tracks(movie) + _tracks(movie, b"soun"):
            if sum(start >= 0 for _, start, _ in _edits(track)) > 1:
                return None
        track, media = _tracks(movie)[0]
        start = max(start for _, start, _ in _edits(track))
        times = np.sort(_times(_tables(media)))
        return float(times[times.searchsorted(start)] - start) / _time_scale(media[b"mdhd"])
    except _UNREADABLE:  # it has no edits, or is fragmented
        return 0.0


def apertures(data: bytes) -> list[Aperture] | None:
    """Returns an Aperture for each video track of any mp4 or mov, or None if it is unreadable."""
    try:
        tracks = _tracks(_children(_moov_in(data)))
        return [_aperture(track[b"tkhd"], _tables(media)[b"stsd"]) for track, media in tracks]
    except (*_UNREADABLE, BrokenSample):
        return None


def picture_durations(data: bytes) -> list[float]:
    """Returns the seconds that each frame of an animated AVIF lasts, or [] if it lists none."""
    try:
        _, media = _tracks(_children(_moov_in(data)), b"pict")[0]
        tables = _tables(media)
        (frames,) = struct.unpack_from(">I", tables[b"stsz"], 8)
        FRAMES.check(frames, "Its frames", BrokenSample)
        rate = _time_scale(media[b"mdhd"])
        return [ticks / rate for ticks in _for_each_frame(tables[b"stts"], frames).tolist()]
    except _UNREADABLE:
        return []


def _moov_in(data: bytes) -> memoryview:
    boxes = top_boxes(lambda at, length: data[at : at + length], len(data), _MOST_BOXES)
    ((start, stop),) = [(start, stop) for kind, start, stop in boxes if kind == b"moov"]
    return memoryview(data)[start:stop]


def box(kind: bytes, contents: bytes) -> bytes:
    return _HEADER.pack(8 + len(contents), kind) + contents


def _movie(read: Read, size: int) -> bytes:
    boxes = top_boxes(read, size, _MOST_BOXES)
    kinds = [kind for kind, _, _ in boxes]
    _require(kinds.count(b"moov") == 1 and b"mdat" in kinds and len(kinds) < _MOST_BOXES)
    _, start, stop = boxes[kinds.index(b"moov")]
    _require(stop - start <= MEMBER_BYTES.value)
    return read(start, stop - start)


def _require(condition: object) -> None:
    if not condition:
        raise _NotPlain


def _children(contents: memoryview) -> Boxes:
    """Returns the child boxes by type. Tracks are keyed by offset, as there may be several."""
    found: Boxes = {}
    at, end = 0, len(contents)
    for _ in range(_MOST_BOXES):
        if at + 8 > end:
            return found
        length, kind = _HEADER.unpack_from(contents, at)
        if not 8 <= length <= end - at:
            break
        found[at if kind == b"trak" else kind] = contents[at + 8 : at + length]
        at += length
    raise _NotPlain


def _tracks(movie: Boxes, handler: bytes = b"vide") -> list[tuple[Boxes, Boxes]]:
    """Returns the boxes of each track of one kind, and those of its media."""
    tracks = [_children(movie[place]) for place in movie if type(place) is int]
    pairs = [(track, _children(track[b"mdia"])) for track in tracks]
    return [(track, media) for track, media in pairs if bytes(media[b"hdlr"][8:12]) == handler]


def _tables(media: Boxes) -> Boxes:
    return _children(_children(media[b"minf"])[b"stbl"])


def _clip(movie: Boxes) -> tuple[Size, Seconds]:
    _require(b"mvex" not in movie)  # the frames of a fragmented file are listed elsewhere
    ((track, media),) = _tracks(movie)
    tables = _tables(media)
    header = movie[b"mvhd"]
    rate = _time_scale(media[b"mdhd"])
    _require(_MATRIX.unpack_from(header, 48 if header[0] else 36) == (_ONE, 0, 0, _ONE))
    times = _times(tables)
    first = times.item(0)
    times.sort()
    # Only a decoder can find out whether frames before the first keyframe are decodable.
    starts_with_key = b"stss" not in tables or bytes(tables[b"stss"][8:12]) == b"\0\0\0\1"
    _require(rate and starts_with_key and times.item(0) == first)
    if b"edts" in track:
        shown = _shown_span(_edits(track), rate, _time_scale(header))
        times = times[slice(*times.searchsorted(shown))]
    return _size(track[b"tkhd"], tables[b"stsd"]), (times - times.item(0)) / rate


def _time_scale(header: memoryview) -> int:
    return int(struct.unpack_from(">I", header, 20 if header[0] else 12)[0])


def _times(tables: Boxes) -> np.ndarray:
    """Returns the frames' presentation times, in the order of decoding."""
    (frames,) = struct.unpack_from(">I", tables[b"stsz"], 8)
    FRAMES.check(frames, "Its frames", BrokenSample)
    rows, count, step = struct.unpack_from(">IIi", tables[b"stts"], 4)
    times: np.ndarray
    if (rows, count) == (1, frames) and step > 0:  # a fast path for a constant rate
        times = np.arange(0, frames * step, step)
    else:
        steps = _for_each_frame(tables[b"stts"], frames)
        _require(steps.min() > 0)
        times = steps.cumsum(dtype=np.int64) - steps
    if b"ctts" in tables:
        times += _for_each_frame(tables[b"ctts"], frames)
    return times


def _for_each_frame(table: memoryview, frames: int) -> np.ndarray:
    """Expands a table of (count, value) runs to one value for each frame."""
    (rows,) = struct.unpack_from(">I", table, 4)
    runs = np.frombuffer(table, ">i4", 2 * rows, 8).astype(np.int64)
    counts, values = runs[::2], runs[1::2]
    _require(np.add.reduce(counts) == frames)
    return values.repeat(counts)  # repeat() raises ValueError for a negative count


def _edits(track: Boxes) -> list[tuple[int, int, int]]:
    """Returns the length, start and speed of each edit. A pause starts at -1."""
    if b"edts" not in track:
        return []
    table = _children(track[b"edts"])[b"elst"]
    (count,) = struct.unpack_from(">I", table, 4)
    row = struct.Struct(">Qqi" if table[0] else ">Iii")
    return [row.unpack_from(table, 8 + at * row.size) for at in range(min(count, _MOST_BOXES))]


def _shown_span(edits: list[tuple[int, int, int]], rate: int, movie_rate: int) -> tuple[int, int]:
    """Returns the start and stop time of an edit list with one edit, perhaps after a pause."""
    _require(len(edits) == 1 or (len(edits) == 2 and edits[0][1] == -1))
    length, start, speed = edits[-1]
    _require(length and speed == _ONE and 0 <= start < 1 << 48 and length < 1 << 40)
    return start, start + (length * rate + movie_rate // 2) // movie_rate


def _size(track_header: memoryview, descriptions: memoryview) -> Size:
    count, codec = struct.unpack_from(">I4x4s", descriptions, 4)
    stored, extras = _description(descriptions)
    _require(count == 1 and codec in _CODECS and all(stored))
    matrix = _MATRIX.unpack_from(track_header, 52 if track_header[0] else 40)
    _require(sorted(map(abs, matrix)) == [0, 0, _ONE, _ONE])
    visible = size_of_box(_aperture(track_header, descriptions).box_in(stored))
    header = codec_header(extras)
    _require(header is None or header.size in (None, stored))
    if b"pasp" in extras:
        across, down = struct.unpack_from(">II", extras[b"pasp"])
        _require(across)
        pixel_aspect = across / down
    elif header and _track_size(track_header) in (stored, visible):
        pixel_aspect = header.pixel_aspect
    else:  # another size in the track's header would mean non-square pixels
        raise _NotPlain
    return shown_size(visible, pixel_aspect, orientation_of(*matrix))


def _description(descriptions: memoryview) -> tuple[Size, Boxes]:
    """Returns the frames' stored size, and the boxes that say more about them."""
    length, width, height = struct.unpack_from(">I28xHH", descriptions, 8)
    return (height, width), _children(descriptions[94 : 8 + length])


def _track_size(track_header: memoryview) -> tuple[float, float]:
    width, height = struct.unpack_from(">II", track_header, 88 if track_header[0] else 76)
    return height / _ONE, width / _ONE


def _aperture(track_header: memoryview, descriptions: memoryview) -> Aperture:
    """Reads the `clap` box, which holds the visible part's size and its offset from the centre."""
    stored, extras = _description(descriptions)
    if b"clap" not in extras:
        return Aperture()
    fractions = struct.unpack_from(">8i", extras[b"clap"])
    if not all(fractions[1::2]):
        return Aperture()
    width, height, across, down = (fractions[at] / fractions[at + 1] for at in range(0, 8, 2))
    left, top = int((stored[1] - width) / 2 + across), int((stored[0] - height) / 2 + down)
    visible = round(height), round(width)
    margins = left, top, stored[1] - left - visible[1], stored[0] - top - visible[0]
    if min(margins) < 0:
        return Aperture()
    return Aperture(*margins, b"pasp" not in extras and _track_size(track_header) == visible)
