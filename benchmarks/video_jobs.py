"""What a window of a long clip reads, and what sound adds to the time of a clip."""

import io
import json
import tempfile
from fractions import Fraction
from functools import partial
from pathlib import Path
from statistics import median

import av
import numpy as np
import webdataset as wds

import pipeline as wp
from benchmarks.timing import Row
from benchmarks.video import FRAMES, RATE, SECONDS, SOURCES, TARGETS, clip, cpu_seconds
from tests.support.data import tar_bytes
from tests.support.layouts import write_files
from tests.support.s3 import running_s3, storage_at
from tests.support.servers import Proxy

LONG_SECONDS, WINDOW_SECONDS, WINDOWS = 300, 5, 40
SOUND_RATE = 44100


def with_sound(encoded, seconds):
    """Repeats the clip's packets for this long, beside a noisy chord in stereo AAC."""
    rng = np.random.default_rng(0)
    with av.open(output := io.BytesIO(), "w", "mp4") as file:
        template = av.open(io.BytesIO(encoded)).streams.video[0]
        video = file.add_stream_from_template(template)
        audio = file.add_stream("aac", SOUND_RATE, {"b": "128k"})
        for start in range(0, seconds, SECONDS):
            for packet in av.open(io.BytesIO(encoded)).demux(video=0):
                if packet.size:
                    packet.pts += round(start / packet.time_base)
                    packet.dts += round(start / packet.time_base)
                    packet.stream = video
                    file.mux(packet)
            times = start + np.arange(SECONDS * SOUND_RATE) / SOUND_RATE
            chord = sum(np.sin(2 * np.pi * pitch * times) for pitch in (220, 277, 330)) / 8
            wave = (chord + rng.normal(0, 0.02, (2, len(times)))).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(wave, "fltp", "stereo")
            frame.sample_rate, frame.time_base = SOUND_RATE, Fraction(1, SOUND_RATE)
            frame.pts = start * SOUND_RATE
            file.mux(audio.encode(frame))
        file.mux(audio.encode())
    return output.getvalue()


def _reads_of_windows(samples, fetch, proxy):
    """Yields the bytes and the requests that `fetch` takes for each of many windows."""
    (sample,) = samples
    for start in np.random.default_rng(0).uniform(0, LONG_SECONDS - WINDOW_SECONDS, WINDOWS):
        sent, requests = proxy.bytes_sent, len(proxy.requests)
        (part,) = fetch(iter([sample | {"__window__": (start, start + WINDOW_SECONDS)}]))
        assert wp.size_of(part)[0] == WINDOW_SECONDS * RATE
        yield proxy.bytes_sent - sent, len(proxy.requests) - requests


def windows():
    with tempfile.TemporaryDirectory() as folder, running_s3(folder) as s3, Proxy(s3.port) as proxy:
        for size, gop in SOURCES[:2]:
            encoded = with_sound(clip(size, gop), LONG_SECONDS)
            files = {"a.mp4": encoded, "list.jsonl": json.dumps({"path": "a.mp4"})}
            files["0.tar"] = tar_bytes([("a.mp4", encoded), ("a.txt", b"a caption")])
            bucket = s3.new_bucket(write_files(Path(folder, f"data-{gop}"), files))
            for layout, name, reader, fetch in (
                ("loose", "list.jsonl", wp.read_records(), wp.fetch("path")),
                ("in a tar", "0.tar", wp.read_addresses(scan=True), wp.fetch()),
            ):
                source = wp.shards(f"{bucket}/{name}", passes=1, storage=storage_at(proxy.port))
                reads = _reads_of_windows(wds.DataPipeline(source, reader), fetch, proxy)
                sent, requests = zip(*reads, strict=True)
                yield Row(
                    f"Share read for 5 s of 5 min, {layout}, keyframe interval {gop}",
                    f"{median(sent) / len(encoded):.1%}",
                    f"at most {max(sent) / len(encoded):.1%} of {len(encoded) / 1e6:.0f} MB, in at "
                    f"most {max(requests)} requests",
                )


def _decode(encoded, size, fps, audio):
    table = wp.Buckets([size]).with_frames([FRAMES], fps)
    stage = wp.decode_videos("middle", size=table, audio=audio)
    (sample,) = stage(iter([{"__key__": "clip", "mp4": encoded}]))
    assert sample.get("has_audio", True)


def sound():
    for (size, gop), target in ((source, own) for source in SOURCES[:2] for own in TARGETS):
        encoded = with_sound(clip(size, gop), SECONDS)
        sides = {rate: partial(_decode, encoded, *target, rate) for rate in (None, 16000, 48000)}
        took = cpu_seconds(sides, rounds=21)
        added = [f"{took[rate] / took[None] - 1:+.1%}" for rate in (16000, 48000)]
        yield Row(
            f"Sound at 16 and 48 kHz, {size[0]}p to {target[0][0]}p, keyframe interval {gop}",
            " and ".join(added),
            f"{1000 * took[None]:.0f} ms a clip without it",
        )
