"""Detects a clip that is cut short. FFmpeg would silently read most of those as shorter clips.

A file that does not state its length can pass: a live recording, a fragmented mp4, a GIF, or MPEG,
FLV or Ogg that ends between two packets.
"""

import re
from collections.abc import Callable
from functools import partial

from pipeline.base.errors import BrokenSample
from pipeline.media.video import matroska, mp4

_MOST_BOXES = 1 << 20  # a fragmented file may have two for each frame
_PACKET_OF_A_PROGRAM = re.compile(rb"\0\0\x01[\xbb-\xff](..)", re.S)  # with its length


def check_is_whole(data: bytes, extension: str) -> None:
    """`extension` is the usual one for the container that the bytes are in."""
    if extension in ("mp4", "mov"):
        boxes = mp4.top_boxes(lambda at, length: data[at : at + length], len(data), _MOST_BOXES)
        if not any(kind == b"moov" for kind, _, _ in boxes):
            raise BrokenSample("the clip has no moov box, so it may be cut short")
    elif extension in _LEAST_BYTES and _LEAST_BYTES[extension](data) > len(data):
        raise BrokenSample(f"the clip is cut short, at {len(data):,} bytes")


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


def _whole_packets(length: int, data: bytes) -> int:
    return -(-len(data) // length) * length


def _program_stream(data: bytes) -> int:
    at = 0
    while packet := _PACKET_OF_A_PROGRAM.search(data, at):
        at = packet.end() + int.from_bytes(packet[1], "big")
    return at


def _flv(data: bytes) -> int:
    at = int.from_bytes(data[5:9], "big") + 4
    while at < len(data) and data[at] in (8, 9, 18):  # a tag of sound, of video or of metadata
        at += 15 + int.from_bytes(data[at + 1 : at + 4], "big")
    return at - 4  # the last tag may lack the copy of its length


def _asf(data: bytes) -> int:
    """The header is followed by an object with all the packets. A live stream's has no length."""
    header = int.from_bytes(data[16:24], "little")
    return header + int.from_bytes(data[header + 16 : header + 24], "little")


def _ogg(data: bytes) -> int:
    at = 0
    while data.startswith(b"OggS", at):
        segments = sum(data[at + 26 : at + 27])
        at += 27 + segments + sum(data[at + 27 : at + 27 + segments])
    return at


# Each returns the least length of the complete file, as far as the file states it.
_LEAST_BYTES: dict[str, Callable[[bytes], int]] = {
    "mkv": matroska.least_bytes,
    "avi": _avi,
    "gif": _gif,
    "ts": partial(_whole_packets, 188),
    "m2ts": partial(_whole_packets, 192),
    "mpg": _program_stream,
    "flv": _flv,
    "wmv": _asf,
    "ogv": _ogg,
}
