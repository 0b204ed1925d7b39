"""Reads when the frames of an animated WebP, PNG or AVIF are shown. Pillow decodes them."""

import struct
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from pipeline.base.errors import BrokenSample
from pipeline.base.limits import FRAMES
from pipeline.media.image.chunks import png_chunks
from pipeline.media.image.signatures import PNG
from pipeline.media.video import mp4

# Browsers show a frame of no duration for 100 ms, as FFmpeg does in a GIF. An AVIF states 1 ms.
_NO_DURATION, _USUAL_DURATION = 0.001, 0.1
_USUAL_RATES = (12, 15, 16, 24, 30, 60)  # whose frames do not last a whole number of milliseconds


def moves(data: bytes) -> bool:
    """Whether it has several frames. One whose frames cannot be listed is a broken animation."""
    try:
        return len(list(islice(_durations(data), 2))) == 2
    except BrokenSample:
        return True


def frame_times(data: bytes) -> NDArray[np.float64]:
    """Returns the seconds from the first frame to each."""
    durations = np.fromiter(islice(_durations(data), FRAMES.value + 1), float)
    FRAMES.check(len(durations), "Its frames", BrokenSample)
    durations = np.where(durations > _NO_DURATION, durations, _USUAL_DURATION)[:-1]
    # Writers round to milliseconds. At 62 ms, 81 frames of 16 fps would be too short for 16 fps.
    for rate in _USUAL_RATES:
        if (np.abs(durations - 1 / rate) < 0.001).all():
            return np.arange(len(durations) + 1.0) / rate
    return np.append(0.0, durations.cumsum())


def _durations(data: bytes) -> Iterator[float]:
    if data.startswith(PNG):
        return _in_png(data)
    return _in_webp(data) if data.startswith(b"RIFF") else iter(mp4.picture_durations(data))


def _in_webp(data: bytes) -> Iterator[float]:
    at, end = 12, 8 + int.from_bytes(data[4:8], "little")
    if end > len(data):
        raise _cut_short(data)
    while at + 8 <= end:
        kind, length = struct.unpack_from("<4sI", data, at)
        if kind == b"ANMF":
            yield int.from_bytes(data[at + 20 : at + 23], "little") / 1000
        at += 8 + length + length % 2


def _in_png(data: bytes) -> Iterator[float]:
    left = 0
    for kind, place in png_chunks(data):
        if kind == b"acTL":
            left = int.from_bytes(data[place][8:12], "big")
        elif kind == b"IDAT" and not left:
            return
        elif kind == b"fcTL" and left and place.start + 32 <= len(data):
            count, per_second = struct.unpack_from(">HH", data, place.start + 28)
            yield count / (per_second or 100)
            left -= 1
        elif place.stop > len(data) and kind in (b"IDAT", b"fdAT"):
            raise _cut_short(data)
    if left:
        raise _cut_short(data)


def _cut_short(data: bytes) -> BrokenSample:
    return BrokenSample(f"the animation is cut short, at {len(data):,} bytes")
