"""Finds the packets of a window in a plain mp4, without going through the rest."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.base.errors import BrokenSample
from pipeline.base.limits import MEMBER_BYTES
from pipeline.media.video.time_window import TimeWindow
from pipeline.media.video.track import Packets, audio_stream, listed, pyav, video_stream

# A decoder of sound needs some earlier packets, and a resampler some later samples.
SOUND_MARGIN = 0.2  # in seconds
_MOST_REORDERED = 16  # frames, in H.264 and HEVC


def packets_in(file: Any, window: TimeWindow, sound_offset: float) -> Packets:
    """Seeks, which is reliable only in a plain mp4. The window starts at the time of a frame."""
    video, audio = video_stream(file), audio_stream(file)
    origin = video.start_time or 0
    start, end = (float(origin * video.time_base) + moment for moment in window)
    frames = _between(file, video, start, end)
    sound = []
    if audio is not None and audio.frames:
        start, end = start + sound_offset - SOUND_MARGIN, end + sound_offset + SOUND_MARGIN
        sound = _between(file, audio, start, end)
    return Packets(video, audio, frames, sound, origin)


def _between(file: Any, stream: Any, start: float, end: float) -> list[Any]:
    """Returns the packets that it takes to decode the stream from `start` to `end`."""
    discard = pyav().stream.Discard
    for other in file.streams:  # or FFmpeg would read their bytes too
        other.discard = discard.default if other is stream else discard.all
    first, last = round(start / stream.time_base), math.ceil(end / stream.time_base)

    def from_keyframe_before(stamp: int) -> list[Any]:
        file.seek(stamp, stream=stream)
        packets = listed(_through(file.demux(stream), last))
        while packets and packets[-1].pts > last:
            packets.pop()
        return packets

    packets = from_keyframe_before(first)
    # FFmpeg seeks in the order of decoding, so its keyframe may be one too late or too early.
    if packets and packets[0].pts > first:
        packets = from_keyframe_before(packets[0].dts - 1)
    keyframes = [at for at, own in enumerate(packets) if own.is_keyframe and own.pts <= first]
    return packets[max(keyframes, default=0) :]


def _through(packets: Iterable[Any], last: int) -> Iterator[Any]:
    """Goes a little further, since a phone may stamp a frame as shown before it is decoded."""
    beyond = nbytes = 0
    most = MEMBER_BYTES.value
    for packet in packets:
        nbytes += packet.size
        if nbytes > most:
            MEMBER_BYTES.check(nbytes, "The bytes of its window", BrokenSample)
        if packet.size and packet.dts > last:
            beyond += 1
        if beyond > _MOST_REORDERED:
            return
        yield packet
