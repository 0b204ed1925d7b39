"""A clip read through PyAV: its packets, the times of its frames, and access to any frame."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.errors import BrokenSample, PipelineError
from pipeline.base.limits import DECODED_PIXELS, FRAMES, PIXELS
from pipeline.base.sample import Size
from pipeline.media.shape import Aperture, Box, orientation_of, shown_size, size_of_box

_LIBVPX = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# MPEG's streams need not give each frame a timestamp, and their clock may start again.
_MPEG_STREAMS = ("mpegts", "mpeg", "mpegvideo")
_LONGEST_PAUSE = 10  # in seconds. FFmpeg's own program also takes a longer one for a new clock.
_MOST_LEADING_FRAMES = 16
UNSPECIFIED = 2  # for a matrix, primaries or a curve, in ITU-T H.273
_STATED_BY_THE_CONTAINER = (
    "height",
    "width",
    "colorspace",
    "color_range",
    "color_primaries",
    "color_trc",
)


class NeedsPyAV(PipelineError):
    pass


def pyav() -> Any:
    try:
        import av
    except ImportError:
        raise NeedsPyAV("Video needs PyAV: pip install 'av>=17.1'") from None
    return av


def why_no_pyav() -> str | None:
    try:
        pyav()
    except NeedsPyAV as error:
        return str(error)
    return None


def most_pixels() -> str:
    """A loose limit for FFmpeg, whose decoders count padding too. `Track` checks the exact one."""
    return str(min(2 * PIXELS.value + (1 << 20), 2**31 - 1))


@contextmanager
def errors_as_broken(what: str = "a broken clip") -> Iterator[None]:
    av = pyav()
    try:
        yield
    except av.FFmpegError as error:
        raise BrokenSample(f"{what} ({error.strerror})") from None
    except (ValueError, OverflowError) as error:  # such as a seek to a negative offset
        if isinstance(error, PipelineError):
            raise
        raise BrokenSample(f"{what} ({error})") from None


def open_container(file: Any, container: str, **options: str) -> Any:
    options |= {
        "format_whitelist": container,
        "protocol_whitelist": "none",
        # These two are for the decoders that FFmpeg tries out as it opens a file.
        "max_pixels": most_pixels(),
        "skip_frame": "all",
    }
    return pyav().open(file, format=container, options=options, metadata_errors="replace")


class Packets(NamedTuple):
    video: Any  # the streams
    audio: Any  # None if there is no sound, or it is not wanted
    of_video: list[Any]  # from a keyframe on
    of_audio: list[Any]
    origin: int | None = None  # the timestamp of the file's first frame, if it may not be here


def all_packets(file: Any, wants_sound: bool) -> Packets:
    video = video_stream(file)
    audio = audio_stream(file) if wants_sound else None
    packets = listed(file.demux(video) if audio is None else file.demux(video, audio))
    frames = [packet for packet in packets if packet.stream is video]
    first = next((at for at, packet in enumerate(frames) if packet.is_keyframe), 0)
    sound = [packet for packet in packets if packet.stream is audio]
    return Packets(video, audio, frames[first:], sound)


def listed(packets: Iterable[Any]) -> list[Any]:
    kept: list[Any] = []
    counts = {"video": 0, "audio": 0}
    most = FRAMES.value
    for packet in packets:
        if packet.is_corrupt:
            raise BrokenSample(f"the clip is damaged or cut short after {counts['video']} frames")
        if packet.size:
            kept.append(packet)
            kind = packet.stream.type
            counts[kind] += 1
            if counts[kind] > most:
                FRAMES.check(counts[kind], f"Its frames of {kind}", BrokenSample)
    return kept


def video_stream(file: Any) -> Any:
    cover = pyav().stream.Disposition.attached_pic
    streams = [stream for stream in file.streams.video if not stream.disposition & cover]
    if not streams:
        raise BrokenSample("the clip has no video stream")
    best = file.streams.best("video")
    stream = best if best in streams else streams[0]
    if stream.codec_context is None:
        raise BrokenSample("FFmpeg has no decoder for the clip's codec")
    return stream


def audio_stream(file: Any) -> Any:
    """Returns the stream that a player would choose, or None."""
    default = pyav().stream.Disposition.default
    return min(file.streams.audio, key=lambda own: not own.disposition & default, default=None)


class Geometry(NamedTuple):
    visible: Box  # the part of the stored frame that is shown
    orientation: int
    size: Size  # as it is shown: upright, and in square pixels


class Track:
    """A video stream. It holds its packets, to avoid seeking, which is often unreliable."""

    def __init__(
        self, source: Packets, container: str, apertures: Sequence[Aperture], wants_alpha: bool
    ) -> None:
        self.source = source
        self._stream = stream = source.video
        number = stream.container.streams.video.index(stream)
        self._aperture = apertures[number] if number < len(apertures) else Aperture()
        codec = stream.codec_context.name
        self._decoder = decoder = _decoder_for(stream, wants_alpha)
        PIXELS.check(decoder.height * decoder.width, "Its pixels", BrokenSample)
        decoder.thread_count = 1  # threads hang in forked workers, which are parallel already
        decoder.options = {"max_pixels": most_pixels()}
        if decoder.colorspace == decoder.color_primaries == 0:
            # The container's tags were left at zero. As a matrix, that would mean RGB.
            decoder.colorspace = UNSPECIFIED
        if codec == "hevc":  # other decoders raise, or mark a damaged frame, by default
            decoder.options["err_detect"] = "explode"
        # A GIF's decoder makes transparent pixels white. In a raw AVI, a fourth byte is padding.
        is_opaque = codec == "gif" or (container, codec) == ("avi", "rawvideo")
        self._uses_alpha = wants_alpha and not is_opaque
        packets = source.of_video
        if codec == "h264" and container in _MPEG_STREAMS:
            packets = _with_fields_joined(packets, stream)
        self._packets = packets
        shown = [at for at, packet in enumerate(packets) if _is_shown(packet, codec)]
        # Without usable timestamps, a frame is identified by its place in the decoder's output.
        self._has_times = _are_timed([packets[at] for at in shown], stream, container)
        if self._has_times:
            shown.sort(key=lambda at: packets[at].pts)
            first = self._first_stamp(packets[shown[0]].pts) if shown else None
            if first is not None:
                shown = [at for at in shown if packets[at].pts >= first]
            stamps = [packets[at].pts for at in shown]
        elif container in _MPEG_STREAMS:
            shown = shown[self._undecodable_frames() :]
            usual = 1 / ((stream.guessed_rate or 25) * stream.time_base)
            stamps = [0, *accumulate(packets[at].duration or usual for at in shown[:-1])]
        else:
            stamps = sorted(packets[at].dts or 0 for at in shown)
        if not shown:
            raise BrokenSample("the clip has no frames")
        self._places = shown  # for each frame, the index of its packet
        tick = stream.time_base
        origin = stamps[0] if source.origin is None else source.origin
        self.seconds = (np.array(stamps, float) - origin) * tick.numerator / tick.denominator
        if not self._has_times and container in _MPEG_STREAMS:
            origin = min(_stamps_of(packets[: 1 + _MOST_LEADING_FRAMES]), default=0)
        self.start = float(origin * tick)  # of the file's first frame, on the clock of its sound

    def _first_stamp(self, earliest: int) -> int | None:
        """Returns the timestamp of the first frame that can be decoded.

        Frames that are shown before the first keyframe may refer to frames that were cut off.
        """
        if (self._packets[0].pts or 0) <= earliest:
            return earliest
        frame = next(self._decoded(range(len(self._packets)), None), None)
        self._decoder.flush_buffers()
        return None if frame is None else frame.pts

    def _undecodable_frames(self) -> int:
        """Counts the frames that refer to frames that were cut off, without using timestamps."""
        span = range(min(len(self._packets), 1 + _MOST_LEADING_FRAMES))
        decoded = sum(1 for _ in self._decoded(span, None))
        self._decoder.flush_buffers()
        return max(0, len(span) - decoded)

    @property
    def codec_tag(self) -> str:
        try:
            return str(self._stream.codec_context.codec_tag)
        except UnicodeDecodeError:  # PyAV 17 takes it for ASCII
            return ""

    def geometry(self, frame: Any) -> Geometry:
        PIXELS.check(frame.height * frame.width, "Its pixels", BrokenSample)
        # Not `frame.side_data`: that makes a cycle, which would keep the pixels alive.
        matrix = pyav().sidedata.sidedata.SideDataContainer(frame).get("DISPLAYMATRIX")
        turn = orientation_of(*struct.unpack_from("2i4x2i", bytes(matrix))) if matrix else 1
        stated = None if self._aperture.misleads_ffmpeg else self._stream.sample_aspect_ratio
        aspect = stated or self._decoder.sample_aspect_ratio or 1
        visible = self._aperture.box_in((frame.height, frame.width))
        return Geometry(visible, turn, shown_size(size_of_box(visible), float(aspect), turn))

    def has_alpha(self, frame: Any) -> bool:
        """Whether the frame is to be blended with the background."""
        if not self._uses_alpha:
            return False
        return bool(frame.format.has_palette or any(c.is_alpha for c in frame.format.components))

    def frames(self, numbers: Sequence[int]) -> Iterator[Any]:
        """Yields the frames with these numbers, which must be in ascending order."""
        done = 0
        errors = pyav().FFmpegError, BrokenSample
        if self._has_times:
            try:
                for frame in self._from_a_keyframe(numbers):
                    yield frame
                    done += 1
                return
            except errors:
                # A packet may be wrongly marked as a keyframe, so try again from the start.
                self._decoder.flush_buffers()
        yield from self._picked(numbers[done:], range(len(self._packets)), None)

    def _from_a_keyframe(self, numbers: Sequence[int]) -> Iterator[Any]:
        packets = self._packets
        places = [self._places[number] for number in numbers]
        start = places[0]
        first = packets[start].pts
        while start and not (packets[start].is_keyframe and (packets[start].pts or 0) <= first):
            start -= 1
        # Skip unwanted frames that no other frame refers to. Only H.264 marks those reliably.
        wanted = set(places) if self._decoder.name == "h264" else None
        return self._picked(numbers, range(start, max(places) + 1), wanted)

    def _picked(
        self, numbers: Sequence[int], span: range, wanted: set[int] | None
    ) -> Iterator[Any]:
        frames = enumerate(self._decoded(span, wanted))
        for number in numbers:
            pts = self._packets[self._places[number]].pts
            for at, frame in frames:
                is_it = frame.pts == pts if self._has_times else at == number
                if is_it:
                    yield frame
                    break
            else:
                raise BrokenSample(f"frame {number} of the clip cannot be decoded")

    def _decoded(self, span: range, wanted: set[int] | None) -> Iterator[Any]:
        decoder = self._decoder
        pixels, most = 0, DECODED_PIXELS.value
        for at in span:
            decoder.skip_frame = "DEFAULT" if wanted is None or at in wanted else "NONREF"
            pixels += decoder.height * decoder.width
            if pixels > most:
                DECODED_PIXELS.check(pixels, "The pixels decoded to reach its frames", BrokenSample)
            yield from map(_undamaged, decoder.decode(self._packets[at]))
        yield from map(_undamaged, decoder.decode(None))


def _stamps_of(packets: list[Any]) -> list[int]:
    return [packet.pts for packet in packets if packet.pts is not None]


def _undamaged(frame: Any) -> Any:
    if frame.is_corrupt:
        raise BrokenSample("a frame of the clip is damaged")
    return frame


def _decoder_for(stream: Any, wants_alpha: bool) -> Any:
    """WebM keeps its alpha beside the frames, where only libvpx looks for it."""
    usual = stream.codec_context
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if not (wants_alpha and usual.name in _LIBVPX and tags.get("alpha_mode") == "1"):
        return usual
    decoder = pyav().CodecContext.create(_LIBVPX[usual.name], "r")
    for name in _STATED_BY_THE_CONTAINER:
        setattr(decoder, name, getattr(usual, name))
    return decoder


def _with_fields_joined(packets: list[Any], stream: Any) -> list[Any]:
    """Camcorders and broadcasts code a frame's two fields apart. FFmpeg gives each a packet."""
    rate = stream.codec_context.framerate
    longest_field = 0.75 / (rate * stream.time_base) if rate else 0
    joined = []
    following = iter(packets)
    for packet in following:
        second = next(following, None) if 0 < (packet.duration or 0) < longest_field else None
        if second is None:
            joined.append(packet)
            continue
        frame = pyav().Packet(bytes(packet) + bytes(second))
        frame.pts, frame.dts, frame.is_keyframe = packet.pts, packet.dts, packet.is_keyframe
        frame.duration = 2 * packet.duration
        joined.append(frame)
    return joined


def _are_timed(packets: list[Any], stream: Any, container: str) -> bool:
    """Whether each packet's timestamp says when its frame is shown."""
    # These have no such timestamps, or only a few. FFmpeg guesses them, and is often wrong.
    if container in ("avi", "mpeg", "mpegvideo"):
        return False
    if container == "asf" and stream.codec_context.codec.reorder:
        return False
    stamps = {packet.pts for packet in packets}
    if None in stamps or len(stamps) < len(packets):
        return False
    if container == "mpegts":
        longest = int(_LONGEST_PAUSE / stream.time_base)
        clock = [packet.dts for packet in packets if packet.dts is not None]
        return all(0 < later - earlier <= longest for earlier, later in pairwise(clock))
    return True


def _is_shown(packet: Any, codec: str) -> bool:
    """False for a packet that an edit list leaves out, or a hidden reference frame of VP8."""
    return not packet.is_discard and (codec != "vp8" or bool(memoryview(packet)[0] & 0x10))
