"""Reads the size and the pixels' shape that a codec states in its own header."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from pipeline.base.sample import Size

_MOST_BYTES = 4096  # a real header has about a hundred
_H264_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 138, 144, 244)
_H264_ASPECTS = (
    *(1, 1, 12 / 11, 10 / 11, 16 / 11, 40 / 33, 24 / 11, 20 / 11, 32 / 11, 80 / 33, 18 / 11),
    *(15 / 11, 64 / 33, 160 / 99, 4 / 3, 3 / 2, 2),
)


class CodecHeader(NamedTuple):
    size: Size | None = None  # None if only the frames state it
    pixel_aspect: float = 1


def codec_header(boxes: Mapping[Any, memoryview]) -> CodecHeader | None:
    """Reads the header among the boxes that describe an mp4's frames. Returns None if it cannot.

    It raises LookupError or ValueError if the header is malformed.
    """
    if b"avcC" in boxes:
        return _of_h264(bytes(boxes[b"avcC"][:_MOST_BYTES]))
    if b"hvcC" in boxes:
        return _from_a_decoder("hevc", bytes(boxes[b"hvcC"]))
    if b"esds" in boxes:
        return _from_a_decoder("mpeg4", bytes(boxes[b"esds"]))
    return CodecHeader()


def _from_a_decoder(codec: str, header: bytes) -> CodecHeader | None:
    try:
        import av
    except ImportError:
        return None
    decoder: Any = av.CodecContext.create(codec, "r")
    decoder.extradata, decoder.thread_count = header, 1
    try:
        decoder.open()
    except av.FFmpegError:
        return None
    if codec == "hevc" and not decoder.width:  # the header is among the frames
        return None
    size = (decoder.height, decoder.width) if decoder.width else None
    return CodecHeader(size, float(decoder.sample_aspect_ratio or 1))


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._digits = f"{int.from_bytes(data, 'big'):0{8 * len(data)}b}"
        self._at = 0

    def take(self, count: int = 1) -> int:
        self._at += count
        return int(self._digits[self._at - count : self._at], 2)

    def golomb(self) -> int:
        """Takes an exponential Golomb code. A signed one is as long as an unsigned one."""
        zeros = self._digits.index("1", self._at, self._at + 33) - self._at
        return self.take(2 * zeros + 1) - 1


@lru_cache(maxsize=64)
def _of_h264(record: bytes) -> CodecHeader | None:
    """Parses the sequence parameter set, which FFmpeg's decoder reveals only with a frame.

    See section 7.3.2.1.1 of ITU-T H.264.
    """
    if record[5] & 0x1F != 1:  # several sets, or they are among the frames
        return None
    length = int.from_bytes(record[6:8], "big")
    bits = _Bits(record[9 : 8 + length].replace(b"\0\0\3", b"\0\0"))
    chroma_format = _h264_chroma_format(bits)
    _skip_h264_frame_order(bits)
    width, height = 16 * (bits.golomb() + 1), 16 * (bits.golomb() + 1)
    fields = 1 if bits.take() else 2
    height *= fields
    bits.take(fields)  # how fields and motion vectors are coded
    if bits.take():  # the margins, in blocks of chroma
        width -= (bits.golomb() + bits.golomb()) * (2 if chroma_format in (1, 2) else 1)
        height -= (bits.golomb() + bits.golomb()) * (2 if chroma_format == 1 else 1) * fields
    has_aspect = bits.take() and bits.take()
    number = bits.take(8) if has_aspect else 0
    if number < len(_H264_ASPECTS):
        return CodecHeader((height, width), _H264_ASPECTS[number])
    across, down = bits.take(16), bits.take(16)
    is_stated = number == 255 and across and down
    return CodecHeader((height, width), across / down) if is_stated else None


def _h264_chroma_format(bits: _Bits) -> int:
    profile = bits.take(24) >> 16
    bits.golomb()  # the set's number
    if profile not in _H264_HIGH_PROFILES:
        return 1
    chroma_format = bits.golomb()
    if chroma_format == 3:
        bits.take()  # separate planes
    bits.golomb()  # the depth of luma
    bits.golomb()  # the depth of chroma
    bits.take()  # lossless coding
    if bits.take():
        for matrix in range(12 if chroma_format == 3 else 8):
            if bits.take():
                _skip_h264_matrix(bits, 16 if matrix < 6 else 64)
    return chroma_format


def _skip_h264_matrix(bits: _Bits, entries: int) -> None:
    entry = 8
    for _ in range(entries):
        code = bits.golomb()
        entry += (code + 1) // 2 if code % 2 else -code // 2
        if entry % 256 == 0:  # the last entry repeats to the end
            return


def _skip_h264_frame_order(bits: _Bits) -> None:
    bits.golomb()  # the length of a frame's number
    method = bits.golomb()
    if method == 0:
        bits.golomb()
    elif method == 1:
        bits.take()
        bits.golomb()
        bits.golomb()
        for _ in range(bits.golomb()):
            bits.golomb()
    bits.golomb()  # the number of reference frames
    bits.take()  # whether frames' numbers have gaps
