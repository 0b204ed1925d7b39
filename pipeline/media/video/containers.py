"""Recognises clips by their containers, measures and opens them, and refuses those cut short.

Only self-contained formats are accepted. FFmpeg would also open playlists and scripts, which refer
to other files and URLs.
"""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from pipeline.base.errors import BrokenSample
from pipeline.base.sample import Sample, Size, field_extension, field_names
from pipeline.media.file_types import (
    UNDECODABLE_CLIPS,
    starts,
    undecodable_extension,
    why_unreadable,
)
from pipeline.media.image import opening, signatures
from pipeline.media.image.header import upright_size
from pipeline.media.shape import Aperture, Shape
from pipeline.media.video import animations, matroska, mp4
from pipeline.media.video.partial import PartialClip, packets_of_window
from pipeline.media.video.time_window import Seconds, TimeWindow
from pipeline.media.video.track import Track, all_packets, errors_as_broken, open_container, pyav

MP4_EXTENSIONS = ("mp4", "m4v", "mov", "qt", "3gp", "3g2", "3gpp", "f4v")
EXTENSIONS = frozenset(MP4_EXTENSIONS).union(
    "webm mkv avi divx ts mts m2ts m2t mpg mpeg mpe vob m1v m2v flv wmv asf ogv".split()  # noqa: SIM905
)
# Other files have these too: TypeScript, timestamps and sound recordings.
_SHARED_EXTENSIONS = ("ts", "mts", "3gp", "3gpp", "asf")
_SOUND_EXTENSIONS = ("m4a", "mka", "weba", "wma")  # audio in the same containers
# Old QuickTime files begin with a box other than ftyp, such as "wide". No pattern may match text,
# such as a caption that begins "the wide", or the raw numbers of an array.
START = starts(
    {
        "mp4": rb"\0...ftyp(?!avi[fs]|hei[cxms]|m[is]f1|hev[cx]|crx )",
        "mov": rb"\0...(?:moov|wide|free|skip)|[\0-\x1f]...mdat",
        "mkv": rb"\x1aE\xdf\xa3",
        "avi": rb"RIFF....AVI ",
        "gif": rb"GIF8[79]a",
        "ts": rb"G(?=.{0,375}\0)(?:.{187}G){2}",
        "m2ts": rb"....G(?=.{0,383}\0)(?:.{191}G){2}",  # a time precedes each packet
        "mpg": rb"\0\0\x01\xba.{8,64}?\0\0\x01[\xbb-\xef]",
        "m2v": rb"\0\0\x01\xb3.{8,136}?\0\0\x01[\xb2\xb5\xb8]",
        "flv": rb"FLV\x01.\0\0\0",
        "wmv": re.escape(bytes.fromhex("3026b2758e66cf11")),
        "ogv": rb"OggS\0\x02.{22,512}?(?:\x80theora|OVP80)",
        # Images that may be animated. FFmpeg never gets these.
        "png": re.escape(signatures.PNG) + rb"(?!.{29}IDAT)",
        "webp": rb"RIFF....WEBPVP8X....[%b]" % re.escape(bytes(n for n in range(64) if n & 2)),
        "avif": rb"\0...ftyp(?:avis|msf1(?:....){1,6}?avis)",
    }
)
_ANIMATIONS = ("png", "webp", "avif")
_FFMPEG_NAMES = {
    "mp4": "mov",
    "mkv": "matroska",
    "ts": "mpegts",
    "m2ts": "mpegts",
    "mpg": "mpeg",
    "m2v": "mpegvideo",
    "wmv": "asf",
    "ogv": "ogg",
}
_ASF_VIDEO = bytes.fromhex("c0ef19bc4d5bcf11a8fd00805f5c442b")  # the type of a video stream
_MOST_BOXES = 1 << 20  # a fragmented file may have two for each frame
_PACKET_OF_A_PROGRAM = re.compile(rb"\0\0\x01[\xbb-\xff](..)", re.S)  # with its length


def _format_of(data: bytes) -> str:
    """Returns the usual extension for these bytes, or "" if they are in no known container."""
    match = START.match(data)
    return (match and match.lastgroup) or ""


def container_of(data: bytes) -> str:
    """Returns FFmpeg's name for the container, or ""."""
    extension = _format_of(data)
    return "" if extension in _ANIMATIONS else _FFMPEG_NAMES.get(extension, extension)


def is_animation(data: bytes) -> bool:
    """Whether it is an animated WebP, PNG or AVIF."""
    return _format_of(data) in _ANIMATIONS and animations.moves(data)


def clips_among(fields: list[str], sample: Sample) -> list[str]:
    """An animation is both an image and a clip. Beside another clip, it is a preview.

    A clip that we cannot decode counts only beside a picture, which must not be taken for it.
    """
    clips = [field for field in fields if _is_clip(field, sample)]
    real = [field for field in clips if not signatures.START.match(sample[field])]
    if not real and _has_picture(sample):
        real = [field for field in fields if _is_undecodable_clip(field, sample[field])]
    return real or clips


def _has_picture(sample: Sample) -> bool:
    return any(isinstance(own, bytes) and signatures.START.match(own) for own in sample.values())


def _is_undecodable_clip(field: str, data: bytes) -> bool:
    extension: str | None = field_extension(field)
    if extension in ("rm", "dv"):  # so short that they may stand for anything
        extension = undecodable_extension(data)
    return extension in UNDECODABLE_CLIPS


def _is_clip(field: str, sample: Sample) -> bool:
    data, extension = sample[field], field_extension(field)
    container = container_of(data)
    if container == "gif":
        with suppress(BrokenSample), opening.opened(data) as image:
            return bool(getattr(image, "is_animated", False))
        return False
    if signatures.START.match(data):
        return is_animation(data)
    if extension in _SOUND_EXTENSIONS:
        return False
    is_in_doubt = extension in _SHARED_EXTENSIONS and not _is_only_file(field, sample)
    if extension in EXTENSIONS and not is_in_doubt:
        return True  # even if it is broken
    # A file with no video track holds sound. One whose tracks are unreadable is a broken clip.
    if container == "asf":
        header_bytes = int.from_bytes(data[16:24], "little")
        return header_bytes > len(data) or data.find(_ASF_VIDEO, 0, header_bytes) >= 0
    if container == "mov" and extension in signatures.EXTENSIONS:
        return bool(_apertures(data))  # a damaged AVIF begins like this too
    return bool(container) and _apertures(data) != []


def _is_only_file(field: str, sample: Sample) -> bool:
    others = [name for name in field_names(sample) if name != field]
    return all(field_extension(name) in ("txt", "json") for name in others)


def measure(field: str, data: bytes, window: TimeWindow | None = None) -> Shape:
    size, seconds = _size_and_times(data)
    whole = Shape.of_times(size, seconds)
    return window.shape_in(whole, seconds) if window else whole


def _size_and_times(data: bytes) -> tuple[Size, Seconds]:
    """A plain mp4 is measured from its tables.

    In other containers the headers are often wrong, so the packets are counted.
    """
    if is_animation(data):
        seconds = animations.frame_times(data)  # first, as it knows best why a file is broken
        return upright_size(data), seconds
    found = mp4.size_and_times(data) if container_of(data) == "mov" else None
    if found is not None:
        return found
    with opened(data) as (track, seconds):
        first_frame = next(track.frames([0]))
        return track.geometry(first_frame).size, seconds


def skim(field: str, read: mp4.Read, start: bytes, size: int) -> bytes | None:
    """Returns an mp4 without its frames, or None for a clip whose packets must be counted."""
    container = container_of(start)
    if not container or field_extension(field) in _SOUND_EXTENSIONS:
        return start
    return mp4.without_frames(read, size) if container == "mov" else None


@contextmanager
def opened(
    data: bytes,
    window: TimeWindow | None = None,
    wants_alpha: bool = False,
    wants_sound: bool = False,
) -> Iterator[tuple[Track, Seconds]]:
    """Opens a clip, and gives the times of all its frames. Its track may have only the window's.

    Any decoding error inside the `with` block becomes a BrokenSample.
    """
    pyav()  # without PyAV, that is the error to report, even for a broken clip
    container = container_of(data)
    if not container:
        raise BrokenSample(why_unreadable(data, "clip"))
    _check_is_whole(data)
    if isinstance(data, PartialClip):
        data.check_has(window)
    apertures = _apertures(data) or []
    plain = mp4.size_and_times(data) if window and container == "mov" else None
    if window and plain:
        _, seconds = plain
        with packets_of_window(data, seconds, window) as packets:
            yield Track(packets, container, apertures, wants_alpha), seconds
        return
    # FFmpeg's parser would drop a damaged packet of Opus, which would then pass for a gap.
    options = {"fflags": "+noparse"} if wants_sound and container == "matroska" else {}
    with errors_as_broken(), open_container(io.BytesIO(data), container, **options) as file:
        track = Track(all_packets(file, wants_sound), container, apertures, wants_alpha)
        yield track, track.seconds


def _apertures(data: bytes) -> list[Aperture] | None:
    """Returns an Aperture for each video track, or None if we do not read the file's tracks."""
    container = container_of(data)
    if container == "mov":
        return mp4.apertures(data)
    return matroska.apertures(data) if container == "matroska" else None


def _check_is_whole(data: bytes) -> None:
    """FFmpeg would silently read most clips that are cut short as shorter clips.

    A file that does not state its length can pass: a live recording, a fragmented mp4, a GIF, or
    MPEG, FLV or Ogg that ends between two packets.
    """
    extension = _format_of(data)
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
