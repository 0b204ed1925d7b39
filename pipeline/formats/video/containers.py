"""Recognises the video containers that we open, and detects truncated files.

Only self-contained formats are accepted. FFmpeg would also open playlists and scripts, which refer
to other files and URLs.
"""

import re

from pipeline.core.errors import BrokenSample
from pipeline.formats.video import mp4

# Each container's first bytes, by FFmpeg's name for it. Old QuickTime files begin with a box other
# than ftyp, such as "wide". No pattern may match text, such as a caption that begins "the wide".
_STARTS = {
    "mov": rb"\0...(ftyp(?!avi[fs]|hei[cxms]|mif1)|moov|wide|free|skip)|[\0-\x1f]...mdat",
    "matroska": rb"\x1aE\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "gif": rb"GIF8[79]a",
    "mpegts": rb"(?=.{0,376}\0)(G.{187}){2}G",
}
_START = re.compile(b"|".join(b"(?P<%b>%b)" % (n.encode(), s) for n, s in _STARTS.items()), re.S)
_SEGMENT = b"\x18S\x80g"
_TS_PACKET = 188
_MOST_BOXES = 1 << 20  # a fragmented file may have two for each frame


def container_of(data: bytes) -> str | None:
    match = _START.match(data)
    return match.lastgroup if match else None


def whole_container(data: bytes) -> str:
    """Returns the container's name. Raises BrokenSample if it is unknown or the file is truncated.

    FFmpeg would silently read most truncated files as shorter clips.
    """
    container = container_of(data)
    if container is None:
        raise BrokenSample(
            f"not an mp4, mov, WebM, mkv, AVI, MPEG-TS or GIF clip; it begins with {data[:16]!r}"
        )
    if container == "mov":
        boxes = mp4.top_boxes(lambda at, length: data[at : at + length], len(data), _MOST_BOXES)
        if not any(kind == b"moov" for kind, _, _ in boxes):
            raise BrokenSample("the clip has no moov box, so it may be cut short")
    elif _LEAST_BYTES[container](data) > len(data):
        raise BrokenSample(f"the clip is cut short, at {len(data):,} bytes")
    return container


def _matroska(data: bytes) -> int:
    at = data.find(_SEGMENT, 0, 1024) + len(_SEGMENT)
    if not len(_SEGMENT) < at < len(data):
        return len(data) + 1
    digits = 9 - data[at].bit_length()
    unknown = (1 << 7 * digits) - 1  # means an unknown length, as in a browser's recording
    length = int.from_bytes(data[at : at + digits], "big") & unknown
    return 0 if length == unknown else at + digits + length


def _avi(data: bytes) -> int:
    length = int.from_bytes(data[4:8], "little")
    return 0 if length == 0xFFFFFFFF else 8 + length


def _gif(data: bytes) -> int:
    def palette_bytes(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    try:
        at = 13 + palette_bytes(data[10])
        while at != len(data) and data[at] in b"!,":  # an extension, or a frame
            at += 2 if data[at] == ord("!") else 11 + palette_bytes(data[at + 9])
            while data[at]:
                at += 1 + data[at]
            at += 1
    except IndexError:
        return len(data) + 1
    return at


def _mpegts(data: bytes) -> int:
    return -(-len(data) // _TS_PACKET) * _TS_PACKET


# For each container, a function that returns the least length of the complete file, or 0 if the
# file does not state it.
_LEAST_BYTES = {"matroska": _matroska, "avi": _avi, "gif": _gif, "mpegts": _mpegts}
