"""Clips with sound: a flash and a beep at the same moments, in files as tools write them."""

import io
import struct
import tempfile
from fractions import Fraction
from functools import cache

import av
import numpy as np

from tests.support.clips import numbered

BEEP_SECONDS, PITCH, LEVEL = 0.05, 1000, 0.5
CODECS = {  # of the picture and of the sound
    "mp4": ("libx264", "aac"),
    "matroska": ("libx264", "aac"),
    "webm": ("libvpx", "libopus"),
}


def beeps(moments, seconds, rate):
    times = np.arange(round(seconds * rate)) / rate
    wave = np.zeros(len(times), np.float32)
    for moment in moments:
        during = (moment <= times) & (times < moment + BEEP_SECONDS)
        wave[during] = LEVEL * np.sin(2 * np.pi * PITCH * (times[during] - moment))
    return wave


def beeps_in(audio, rate):
    """Returns the seconds at which each beep begins."""
    loud = np.flatnonzero(audio.abs().amax(0).numpy() > LEVEL / 3)
    return (loud[np.diff(loud, prepend=-rate) > rate * BEEP_SECONDS] / rate).tolist()


def flashes_in(video, fps):
    """Returns the seconds at which the top of the picture is white."""
    return (np.flatnonzero(video[1, :, 1].amin(-1).numpy() > 127) / fps).tolist()


def flashing(moments, seconds, fps, size):
    """Yields numbered frames. The top of each is black, or white at one of the moments."""
    flashes = {round(moment * fps) for moment in moments}
    for number in range(round(seconds * fps)):
        picture = numbered(number, size).copy()
        picture[: size[0] // 4] = 255 if number in flashes else 0
        yield picture


def with_sound(
    pictures,
    wave,
    container="mp4",
    *,
    fps=25,
    rate=48000,
    layout="stereo",
    codecs=None,
    options=(),
    muxer=(),
    picture_from=0,
    gaps=(),
    shift=0,
    is_interleaved=True,
):
    """Encodes a clip. `wave` is one channel for all, or a row for each. Times are in seconds.

    The picture before `picture_from` and the sound in `gaps` are left out. `shift` is added to all
    timestamps. If it is negative, an mp4 gets an edit list that cuts off its start.
    """
    picture_codec, sound_codec = codecs or CODECS[container]
    output = io.BytesIO()
    pictures = list(pictures)
    muxer = dict(muxer) | ({} if is_interleaved else {"max_interleave_delta": "1"})
    with av.open(output, "w", container, options=muxer) as file:
        video = file.add_stream(picture_codec, fps, dict(options))
        video.height, video.width = pictures[0].shape[:2]
        video.codec_context.thread_count = 1
        audio = file.add_stream(sound_codec, rate, {"strict": "-2"}, layout=layout)
        file.start_encoding()
        packets = []
        for number in range(round(picture_from * fps), len(pictures)):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pictures[number]), "rgb24")
            frame.pts, frame.time_base = number, 1 / Fraction(fps)
            packets += video.encode(frame)
        packets += video.encode()
        channels = np.broadcast_to(wave, (audio.layout.nb_channels, wave.shape[-1]))
        for at in range(0, wave.shape[-1], 1000):
            packed = channels[:, at : at + 1000].T.reshape(1, -1).copy()
            frame = av.AudioFrame.from_ndarray(packed, "flt", layout)
            frame.sample_rate, frame.pts, frame.time_base = rate, at, Fraction(1, rate)
            packets += _outside(audio.encode(frame), gaps)
        packets += _outside(audio.encode(), gaps)
        if is_interleaved:
            packets.sort(key=lambda packet: packet.dts * packet.time_base)
        for packet in packets:
            _move(packet, shift)
            file.mux(packet)
    return output.getvalue()


def _outside(packets, gaps):
    return [p for p in packets if not any(a <= p.pts * p.time_base < b for a, b in gaps)]


def _move(packet, seconds):
    ticks = packet.stream.time_base
    packet.pts, packet.dts = (
        round((stamp * packet.time_base + seconds) / ticks) for stamp in (packet.pts, packet.dts)
    )
    packet.duration = round(packet.duration * packet.time_base / ticks)
    packet.time_base = ticks


@cache
def flash_and_beep(container="mp4", moments=(1.0, 2.6), seconds=4, size=(32, 64), **options):
    pictures = flashing(moments, seconds, options.get("fps", 25), size)
    wave = beeps(moments, seconds, options.get("rate", 48000))
    return with_sound(pictures, wave, container, **options)


@cache
def long_clip(seconds=300, **options):
    """Numbered frames at 25 fps, with noise below to make them large, and a beep every 2 s."""
    rng = np.random.default_rng(0)
    moments = range(1, seconds, 2)

    def pictures():
        for picture in flashing(moments, seconds, 25, (64, 128)):
            picture[40:] = rng.integers(0, 256, (24, 128, 1))
            yield picture

    wave = np.tile(beeps([1], 2, 8000), seconds // 2)
    encoder = {"preset": "ultrafast", "g": "50", "bf": "2", "qp": "12"}
    return with_sound(pictures(), wave, rate=8000, layout="mono", options=encoder, **options)


def edit_lists(data):
    """Returns each track's edits, as (length, start)."""
    found, at = [], data.find(b"elst")
    while at >= 0:
        (count,) = struct.unpack_from(">I", data, at + 8)
        found.append([struct.unpack_from(">Ii", data, at + 12 + 12 * n) for n in range(count)])
        at = data.find(b"elst", at + 4)
    return found


def with_index_first(data):
    """Copies an mp4 as `-movflags faststart` does. For that, FFmpeg needs a file with a name."""
    with tempfile.NamedTemporaryFile(suffix=".mp4") as copy, av.open(io.BytesIO(data)) as source:
        with av.open(copy.name, "w", options={"movflags": "faststart"}) as file:
            streams = [file.add_stream_from_template(stream) for stream in source.streams]
            for packet in source.demux():
                if packet.size:
                    packet.stream = streams[packet.stream.index]
                    file.mux(packet)
        return copy.read()
