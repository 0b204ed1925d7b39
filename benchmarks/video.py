"""Decoding clips, compared with decord plus torch's resize, and with bare decoding."""

import io
import math
import time
from functools import partial
from importlib.util import find_spec
from itertools import islice, product
from statistics import geometric_mean, median

import av
import numpy as np
import torch
import webdataset as wds
from PIL import Image
from torch.nn.functional import interpolate

import pipeline as wp
from benchmarks import data
from benchmarks.timing import Row

RATE, SECONDS, FRAMES = 30, 7, 33
SOURCES = [(size, gop) for size in ((720, 1280), (1080, 1920)) for gop in (250, 30)]
TARGETS = [((480, 832), 16), ((256, 448), 12)]
_HDR = {"pix_fmt": "yuv420p10le", "colorspace": 9, "color_primaries": 9}
NOT_SRGB = {  # each kind's container, codec, and attributes of the encoder
    "PQ": ("mp4", "libx264", _HDR | {"color_trc": 16}),
    "HLG": ("mp4", "libx264", _HDR | {"color_trc": 18}),
    "Display P3": ("mp4", "libx264", {"pix_fmt": "yuv420p", "color_primaries": 12}),
    "ProRes with alpha": ("mov", "prores_ks", {"pix_fmt": "yuva444p10le"}),
}


def _footage(height, width):
    """A camera that pans and zooms over one photo, while another moves across it."""
    scene, figure = (
        Image.open(io.BytesIO(data.jpeg(name, pixels * height * width, height / width)[0]))
        for name, pixels in (("motorcycle_left.png", 2), ("astronaut.png", 0.1))
    )
    for moment in np.linspace(0, 1, RATE * SECONDS):
        left, top, zoom = 0.3 * width * moment, 0.2 * height * moment, 1 + 0.1 * moment
        box = left, top, left + zoom * width, top + zoom * height
        picture = scene.resize((width, height), Image.BILINEAR, box)
        picture.paste(figure, (round(0.7 * width * (1 - moment)), round(height * moment**2 / 2)))
        yield av.VideoFrame.from_image(picture)


def clip(size, gop):
    """H.264 at 3.5 Mbit/s, with x264's other defaults."""
    path = data.FOLDER / f"clip-{size[0]}-{gop}.mp4"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(encoded := io.BytesIO(), "w", "mp4") as file:
            stream = file.add_stream("libx264", RATE, {"g": str(gop), "b": "3500k"})
            stream.height, stream.width = size
            for frame in _footage(*size):
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
        path.write_bytes(encoded.getvalue())
    return path.read_bytes()


def clip_of_kind(kind):
    """The first frames of the 720p footage, tagged as this kind, with the encoder's defaults."""
    container, codec, attributes = NOT_SRGB[kind]
    with av.open(encoded := io.BytesIO(), "w", container) as file:
        stream = file.add_stream(codec, RATE)
        stream.height, stream.width = SOURCES[0][0]
        for name, value in attributes.items():
            setattr(stream.codec_context, name, value)
        for frame in (*islice(_footage(*SOURCES[0][0]), 2 * FRAMES), None):
            file.mux(stream.encode(frame))
    return encoded.getvalue()


def ours(encoded, size, fps, seed, colors="srgb"):
    table = wp.Buckets([size]).with_frames([FRAMES], fps)
    samples = [{"__key__": "clip", "mp4": encoded}]
    decoding = wp.decode_videos(seed=seed, colors=colors)
    chain = wds.DataPipeline(samples.__iter__, wp.bucket(table, 1), decoding)
    return next(iter(wp.Loader(chain)))[0]


def _resized(frames, box, size):
    left, top, right, bottom = box
    cropped = torch.from_numpy(frames[:, top:bottom, left:right]).contiguous().permute(0, 3, 1, 2)
    return interpolate(cropped, size, mode="bicubic", antialias=True).permute(1, 0, 2, 3)


def with_decord(encoded, numbers, box, size):
    import decord

    frames = decord.VideoReader(io.BytesIO(encoded), num_threads=1).get_batch(numbers)
    return _resized(frames.asnumpy(), box, size)


def bare(encoded, numbers):
    """Decodes from the keyframe on, and reads no pixel.

    It skips the unwanted frames that no other frame refers to.
    """
    with av.open(io.BytesIO(encoded), options={"skip_frame": "all"}) as file:
        (stream,) = file.streams.video
        stream.codec_context.thread_count = 1
        wanted = {round(number / RATE / stream.time_base) for number in numbers}
        file.seek(min(wanted), stream=stream)
        for packet in file.demux(stream):
            stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            if any(frame.pts == max(wanted) for frame in packet.decode()):
                return


def _psnr(sample, encoded, numbers):
    """Returns the PSNR against frames converted at full size and resized by torch's bicubic."""
    with av.open(io.BytesIO(encoded)) as file:
        every = enumerate(file.decode(video=0))
        frames = np.stack([f.to_ndarray(format="rgb24") for at, f in every if at in numbers])
    reference = _resized(frames, sample["crop_box"], sample["video"].shape[2:])
    return 10 * math.log10(255**2 / (sample["video"].float() - reference).square().mean())


def cpu_seconds(sides, rounds=5):
    """Runs the sides in turn, and returns the median CPU time of each."""
    times = {name: [] for name in sides}
    for _, (name, side) in product(range(rounds), sides.items()):
        started = time.process_time()
        side()
        times[name].append(time.process_time() - started)
    return {name: median(own) for name, own in times.items()}


def _cell(encoded, size, fps):
    """Returns each side's seconds, summed over three starts, and the lowest PSNR."""
    totals, scores = {}, []
    for seed in range(3):
        sample = ours(encoded, size, fps, seed)
        first = round(sample["start_seconds"] * RATE)
        numbers = [first + math.ceil(at * RATE / fps - 0.5) for at in range(FRAMES)]
        sides = {
            "ours": partial(ours, encoded, size, fps, seed),
            "bare": partial(bare, encoded, numbers),
        }
        if find_spec("decord"):
            sides["decord"] = partial(with_decord, encoded, numbers, sample["crop_box"], size)
        totals = {name: totals.get(name, 0) + own for name, own in cpu_seconds(sides).items()}
        scores.append(_psnr(sample, encoded, numbers))
    return totals, min(scores)


def _ratios(work, ratios):
    detail = f"{min(ratios):.2f} to {max(ratios):.2f} over {len(ratios)} cases"
    return Row(work, f"{geometric_mean(ratios):.2f}x", detail)


def video():
    cells = (_cell(clip(*source), *target) for source, target in product(SOURCES, TARGETS))
    times, scores = zip(*cells, strict=True)
    if "decord" in times[0]:
        yield _ratios("Speed against decord and torch", [t["decord"] / t["ours"] for t in times])
    yield _ratios("Cost against bare decoding", [t["ours"] / t["bare"] for t in times])
    each = f"{1000 * median(t['ours'] for t in times) / 3:.0f} ms a clip"
    yield Row("Lowest PSNR of a clip", f"{min(scores):.1f} dB", each)
    yield from _colours()


def _colours():
    clips = {"ordinary": clip(*SOURCES[0])} | {kind: clip_of_kind(kind) for kind in NOT_SRGB}
    for kind, encoded in clips.items():
        sides = {name: partial(ours, encoded, *TARGETS[0], 0, name) for name in ("srgb", "stored")}
        took = cpu_seconds(sides)
        added = f"{1000 * (took['srgb'] - took['stored']) / FRAMES:+.1f} ms a frame"
        yield Row(f"Cost of sRGB, {kind}", f"{took['srgb'] / took['stored']:.2f}x", added)


def probing():
    mp4 = clip(*SOURCES[0])
    with av.open(io.BytesIO(mp4)) as source, av.open(mkv := io.BytesIO(), "w", "matroska") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux(video=0) if packet.size):
            packet.stream = stream
            copy.mux(packet)
    for field, encoded in (("mp4", mp4), ("mkv", mkv.getvalue())):
        sides = {"ours": partial(wp.size_of, {"__key__": "clip", field: encoded})}
        sides["pyav"] = lambda encoded=encoded: av.open(io.BytesIO(encoded)).close()
        took = {name: cpu_seconds({name: side}, rounds=201)[name] for name, side in sides.items()}
        detail = f"PyAV takes {1000 * took['pyav']:.1f} ms to open it"
        yield Row(f"size_of an {field} of 210 frames", f"{1000 * took['ours']:.2f} ms", detail)
