"""Decodes a clip's sound to stereo, and places it by its timestamps."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.base.errors import BrokenSample
from pipeline.media.video import mp4
from pipeline.media.video.containers import container_of
from pipeline.media.video.decoding import OpenClip
from pipeline.media.video.filter_graphs import free_graph, graph_of
from pipeline.media.video.seeking import SOUND_MARGIN
from pipeline.media.video.time_window import CLOCK_ERROR, TimeWindow, timing_of
from pipeline.media.video.track import Packets, errors_as_broken

Wave = NDArray[np.float32]  # [channels, samples]

_MOST_DRIFT = 0.008  # in seconds. Less is taken for the rounding of timestamps, and makes no gap.
_LONGEST_FRAME = 10  # in seconds
_QUIETEST = 2**-16  # less than this is zero in 16 bits. Lossy codecs leave such traces in silence.


def decode_sound(clip: OpenClip, span: TimeWindow, length: int, rate: int) -> Wave | None:
    """Returns `length` samples from the span's start, with zeros in gaps and after its end.

    Returns None if there is nothing to hear.
    """
    if clip.track is None or clip.track.source.audio is None:
        return None
    packets = clip.track.source
    if packets.audio.codec_context is None:
        raise BrokenSample("FFmpeg has no decoder for the clip's sound")
    offset = mp4.sound_offset(clip.data) if container_of(clip.data) == "mov" else 0.0
    if offset is None:
        raise BrokenSample(
            "it is spliced by an edit list, after which FFmpeg misplaces the sound. Encode it again"
        )
    start = clip.track.start + offset + span.start
    seconds = min(span.end - span.start, length / rate)
    output = np.zeros((2, length), np.float32)
    with errors_as_broken("its sound is damaged"):
        for moment, frames in _runs(_frames(packets, start, start + seconds), packets.audio):
            at = round((moment - start) * rate)
            for wave in _resampled(frames, rate):
                first, stop = max(0, at), min(round(seconds * rate), at + wave.shape[1])
                if first < stop:
                    output[:, first:stop] = wave[:, first - at : stop - at]
                at += wave.shape[1]
    peak = np.abs(output).max(initial=0)
    if not np.isfinite(peak):
        raise BrokenSample("its sound is damaged (it has values that are not numbers)")
    return output if peak >= _QUIETEST else None


def own_rate(clip: OpenClip) -> float | None:
    """Returns the rate that the file states if the timestamps agree, since those may be rounded."""
    stated = clip.track.source.video.average_rate if clip.track else None
    if stated and abs(clip.seconds[-1] - (len(clip.seconds) - 1) / stated) < CLOCK_ERROR:
        return float(stated)
    return timing_of(clip.seconds).fps


def _frames(packets: Packets, start: float, end: float) -> Iterator[Any]:
    tick = float(packets.audio.time_base)
    times: list[float] = []
    for packet in packets.of_audio:
        last = times[-1] if times else -np.inf
        times.append(last if packet.pts is None else packet.pts * tick)
        if times[-1] < last - SOUND_MARGIN:
            raise BrokenSample("the clock of its sound starts again, so it cannot be aligned")
    decoder = packets.audio.codec_context
    decoder.thread_count = 1
    decoder.options = {"err_detect": "crccheck+explode"}  # or it would conceal the damage
    first = max(0, bisect_right(times, start - SOUND_MARGIN) - 1)
    needed = bisect_right(times, start) - 1
    for at in range(first, bisect_right(times, end + SOUND_MARGIN / 2)):
        if at < needed:  # these may lack what came before them
            with suppress(BrokenSample), errors_as_broken():
                yield from decoder.decode(packets.of_audio[at])
        else:
            yield from decoder.decode(packets.of_audio[at])
    if decoder.is_open:
        yield from decoder.decode(None)


def _runs(frames: Iterator[Any], stream: Any) -> Iterator[tuple[float, list[Any]]]:
    """Yields frames of one format that follow each other without a gap, and when they begin."""
    run: list[Any] = []
    start = end = 0.0
    tick = float(stream.time_base)
    for frame in frames:
        if frame.is_corrupt or frame.samples > _LONGEST_FRAME * frame.sample_rate:
            raise BrokenSample("its sound is damaged")
        moment = end if frame.pts is None else frame.pts * tick
        if run and (abs(moment - end) > _MOST_DRIFT or _format_of(frame) != _format_of(run[0])):
            yield start, run
            run = []
        if not run:
            start = end = moment
        run.append(frame)
        end += frame.samples / frame.sample_rate
    if run:
        yield start, run


def _format_of(frame: Any) -> str:
    rate, layout = frame.sample_rate, frame.layout.name
    return f"sample_rate={rate}:sample_fmt={frame.format.name}:channel_layout={layout}"


def _resampled(frames: list[Any], rate: int) -> Iterator[Wave]:
    # FFmpeg would make mono quieter in stereo, and a mix of many channels louder than any of them.
    layout = "mono" if frames[0].layout.nb_channels == 1 else "stereo"
    graph = graph_of(
        [
            ("abuffer", _format_of(frames[0])),
            ("aresample", f"{rate}:rematrix_maxval=1"),
            ("aformat", f"sample_fmts=fltp:channel_layouts={layout}"),
            ("abuffersink", None),
        ]
    )
    try:
        graph.set_audio_frame_size(rate)  # fewer frames take less time
        for frame in (*frames, None):
            graph.push(frame)
        with suppress(EOFError):
            while True:
                yield graph.pull().to_ndarray()
    finally:
        free_graph(graph)
