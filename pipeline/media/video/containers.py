"""Recognises clips by their containers, measures and opens them, and detects truncated files.

Only self-contained formats are accepted. FFmpeg would also open playlists and scripts, which refer
to other files and URLs.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pipeline.base.errors import BrokenSample, PipelineError
from pipeline.base.sample import field_extension
from pipeline.media.file_types import starts
from pipeline.media.image import header
from pipeline.media.shape import Aperture, Shape
from pipeline.media.video import matroska, mp4
from pipeline.media.video.track import Track, most_pixels, pyav

EXTENSIONS = frozenset(("mp4", "m4v", "webm", "mkv", "mov", "avi"))
_SOUND_EXTENSIONS = ("m4a", "mka", "weba")  # audio in the same containers
# Old QuickTime files begin with a box other than ftyp, such as "wide". No pattern may match text,
# such as a caption that begins "the wide".
START = starts(
    {
        "mp4": rb"\0...ftyp(?!avi[fs]|hei[cxms]|m[is]f1|hev[cx]|crx )",
        "mov": rb"\0...(?:moov|wide|free|skip)|[\0-\x1f]...mdat",
        "mkv": rb"\x1aE\xdf\xa3",
        "avi": rb"RIFF....AVI ",
        "gif": rb"GIF8[79]a",
        "ts": rb"(?=.{0,376}\0)(?:G.{187}){2}G",
    }
)
_FFMPEG_NAMES = {"mp4": "mov", "mkv": "matroska", "ts": "mpegts"}
_TS_PACKET = 188
_MOST_BOXES = 1 << 20  # a fragmented file may have two for each frame


def container_of(data: bytes) -> str | None:
    match = START.match(data)
    extension = match.lastgroup if match else None
    return extension and _FFMPEG_NAMES.get(extension, extension)


def clips_among(files: dict[str, bytes]) -> list[str]:
    """An animated GIF is both an image and a clip. Beside another clip, it is a preview."""
    clips = [field for field, data in files.items() if _is_clip(field, data)]
    return [field for field in clips if container_of(files[field]) != "gif"] or clips


def _is_clip(field: str, data: bytes) -> bool:
    container = container_of(data)
    if container == "gif":
        with suppress(BrokenSample), header.opened(data) as image:
            return bool(getattr(image, "is_animated", False))
        return False
    if field_extension(field) in _SOUND_EXTENSIONS:
        return False
    if field_extension(field) in EXTENSIONS:
        return not header.START.match(data)
    # A file with no video track holds sound. One whose tracks are unreadable is a broken clip.
    return _apertures(data) != []


def measure(field: str, data: bytes) -> Shape:
    """A plain mp4 is measured from its tables.

    In other containers the headers are often wrong, so the packets are counted.
    """
    shape = mp4.probe(data) if container_of(data) == "mov" else None
    if shape is not None:
        return shape
    with opened(data) as track:
        first_frame = next(track.frames([0]))
        return track.shape(track.geometry(first_frame).size)


def skim(field: str, read: mp4.Read, start: bytes, size: int) -> bytes | None:
    """Returns an mp4 without its frames, or None for a clip whose packets must be counted."""
    container = container_of(start)
    if container is None or field_extension(field) in _SOUND_EXTENSIONS:
        return start
    return mp4.without_frames(read, size) if container == "mov" else None


@contextmanager
def opened(data: bytes, wants_alpha: bool = False) -> Iterator[Track]:
    """Opens a clip. Any decoding error inside the `with` block becomes a BrokenSample."""
    av = pyav()  # without PyAV, that is the error to report, even for a broken clip
    container = _whole_container(data)
    options = {
        "format_whitelist": container,
        "protocol_whitelist": "none",
        # These two are for the decoders that FFmpeg tries out as it opens a file.
        "max_pixels": most_pixels(),
        "skip_frame": "all",
    }
    try:
        with av.open(
            io.BytesIO(data), format=container, options=options, metadata_errors="replace"
        ) as file:
            yield Track(file, container, _apertures(data) or [], wants_alpha)
    except av.FFmpegError as error:
        raise BrokenSample(f"a broken clip ({error.strerror})") from None
    except (ValueError, OverflowError) as error:  # such as a seek to a negative offset
        if isinstance(error, PipelineError):
            raise
        raise BrokenSample(f"a broken clip ({error})") from None


def _whole_container(data: bytes) -> str:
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


def _apertures(data: bytes) -> list[Aperture] | None:
    """Returns an Aperture for each video track, or None if we do not read the file's tracks."""
    container = container_of(data)
    if container == "mov":
        return mp4.apertures(data)
    return matroska.apertures(data) if container == "matroska" else None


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


# For each container, a function that returns the least length of the complete file, as far as the
# file states it.
_LEAST_BYTES = {"matroska": matroska.least_bytes, "avi": _avi, "gif": _gif, "mpegts": _mpegts}
