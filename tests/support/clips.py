"""Small clips whose every frame shows its own number."""

import io
import json
import math
import random
from fractions import Fraction
from functools import cache

import av
import numpy as np
import webdataset as wds
from PIL import Image

import pipeline as wp
from tests.support.data import SHAPES, TABLE, image_bytes, samples_of, tar_bytes

BITS = 8
CLIP_TABLE = TABLE.with_frames([1, 5, 9], fps=10)
MASKED = {"video": "bicubic", "mask": "nearest"}
LEVELS = wp.Buckets.levels([TABLE, [(32, 32), (24, 48), (48, 24)]], keep=[1, 0.6])


def numbered(number, size):
    """A frame that shows `number` in binary, as one vertical bar for each bit."""
    bits = number >> np.arange(size[1]) * BITS // size[1] & 1
    return np.broadcast_to((255 * bits).astype(np.uint8)[None, :, None], (*size, 3))


def numbers_in(video):
    """Reads the frame numbers in a [3, frames, height, width] tensor with uncropped sides."""
    middles = (2 * np.arange(BITS) + 1) * video.shape[3] // (2 * BITS)
    bits = video[1, :, video.shape[2] // 2].numpy()[:, middles] > 127
    return (bits @ (1 << np.arange(BITS))).tolist()


def scene(height, width):
    corners = np.random.default_rng(1).integers(30, 226, (4, 6, 3), np.uint8)
    return np.asarray(Image.fromarray(corners).resize((width, height), Image.BICUBIC))


TURNS = {
    (1, 0, 0, 1): lambda picture: picture,
    (-1, 0, 0, 1): np.fliplr,
    (1, 0, 0, -1): np.flipud,
    (-1, 0, 0, -1): lambda picture: np.rot90(picture, 2),
    (0, -1, 1, 0): np.rot90,
    (0, 1, -1, 0): lambda picture: np.rot90(picture, -1),
    (0, 1, 1, 0): lambda picture: picture.swapaxes(0, 1),
    (0, -1, -1, 0): lambda picture: np.rot90(picture, 2).swapaxes(0, 1),
}


def encode(
    pictures,
    fps=30,
    container="mp4",
    codec="libx264",
    *,
    times=None,
    pixels="yuv420p",
    options=(),
    muxer=(),
    matrix=None,
    **tags,
):
    """`times` are in milliseconds, and `tags` are attributes of the encoder."""
    if codec == "libx265" and len(pictures) < 3:
        raise ValueError("x265 takes the timestamps of so short a clip from uninitialised memory")
    output = io.BytesIO()
    with av.open(output, "w", container, options=dict(muxer)) as file:
        stream = file.add_stream(codec, Fraction(fps), dict(options))
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt, encoder = pixels, stream.codec_context
        encoder.thread_count = 1
        encoder.time_base = Fraction(1, 1000) if times else 1 / Fraction(fps)
        for name, value in tags.items():
            setattr(encoder, name, value)
        if matrix:
            a, b, c, d = (entry << 16 for entry in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        for at, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24").reformat(
                format=pixels,
                dst_colorspace={1: "ITU709"}.get(tags.get("colorspace")),
                dst_color_range=tags.get("color_range"),
            )
            frame.pts = times[at] if times else at
            frame.time_base = encoder.time_base
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return output.getvalue()


@cache
def clip_bytes(frames, size=(32, 64), *arguments, **options):
    return encode([numbered(number, size) for number in range(frames)], *arguments, **options)


def sound_only(container="mp4"):
    output = io.BytesIO()
    with av.open(output, "w", container) as file:
        stream = file.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        file.mux([*stream.encode(frame), *stream.encode()])
    return output.getvalue()


def joined(parts, container="mpegts"):
    """Copies the packets of these clips into one file."""
    output = io.BytesIO()
    with av.open(output, "w", container) as file:
        sources = [av.open(io.BytesIO(part)) for part in parts]
        stream = file.add_stream_from_template(sources[0].streams.video[0])
        for packet in (packet for source in sources for packet in source.demux() if packet.size):
            packet.stream = stream
            file.mux(packet)
    return output.getvalue()


def decoded(data, bucket=None, fps=None, field="mp4", **options):
    """Returns the sample that `decode_videos` yields for one clip, or None if it is broken."""
    marks = {"__bucket__": bucket, "__fps__": fps}
    stage = wp.decode_videos(**{"start": "first"} | options)
    return next(stage(iter([{"__key__": "a", field: data, **marks}])), None)


def plainly_decoded(source, numbers):
    """Yields these frames at full size, decoded in order with swscale's accurate conversion."""
    with av.open(source) as file:
        graph = av.filter.Graph()
        steps = ("scale", "flags=bicubic+accurate_rnd+full_chroma_int"), ("format", "rgb24")
        source = graph.add_buffer(file.streams.video[0])
        filters = [graph.add(*s) for s in steps]
        graph.link_nodes(source, *filters, graph.add("buffersink")).configure()
        for number, frame in enumerate(file.decode(video=0)):
            if number in numbers:
                graph.vpush(frame)
                yield graph.vpull().to_ndarray()


def size_of(data, field="mp4"):
    return wp.size_of({"__key__": "a", field: data})


def write_clips(folder, counts, with_sizes=False):
    """Writes shards of images and of 20 fps clips in mp4 and mkv. Returns each key's size."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    sizes = {}
    for shard, samples in enumerate(counts):
        members = []
        for key in (f"v{shard}-{number}" for number in range(samples)):
            frames = rng.choice([1, 12, 24, 24])
            size = rng.choice(SHAPES)
            field, container = rng.choice([("mp4", "mp4"), ("mp4", "mp4"), ("mkv", "matroska")])
            if frames == 1:
                members.append((f"{key}.jpg", image_bytes(*size)))
            else:
                members.append((f"{key}.{field}", clip_bytes(frames, size, 20, container)))
            stated = {"height": size[0], "width": size[1]} if with_sizes else {}
            members += [(f"{key}.txt", key.encode()), (f"{key}.json", json.dumps(stated).encode())]
            sizes[key] = size if frames == 1 else (frames, *size)
        (folder / f"{shard:03}.tar").write_bytes(tar_bytes(members))
    return sizes


def scenes(sample, rng):
    """Two windows, of which the second is outside the shorter clips."""
    return [sample | {"__window__": window} for window in ((0, 0.5), (0.2, 1.2))]


def with_mask(sample, rng):
    """Gives a sample its own file a second time, as a mask."""
    (data,) = (sample[name] for name in ("jpg", "mp4", "mkv") if name in sample)
    return sample | {"mask.bin": data}


def tokens_of_clip(sample):
    return math.prod(CLIP_TABLE.nearest_to(wp.size_of(sample, "video")))


def clip_chains(root, passes=None):
    """Like `chains`, but with frames and levels. `root / "clips"` must come from `write_clips`."""

    def samples(name, *stages):
        return samples_of(root / name, *stages, passes=passes)

    def addresses(*stages):
        return wds.DataPipeline(wp.shards(root / "clips", passes=passes), *stages)

    survey = wp.survey(samples("clips"))
    decoding = wp.decode_videos(crop="random")
    weights = {"a": [(0, 1), (40, 0)], "clips": [(10, 0), (30, 1)]}
    ramp = wds.DataPipeline(wp.mix({name: samples(name) for name in weights}, weights))
    ramps_survey = wp.survey(ramp, n=60)
    return {
        "clips": samples("clips", wp.shuffle(4), wp.bucket(CLIP_TABLE, 2, survey, 5), decoding),
        "held batches of clips": samples(
            "clips", wp.bucket(CLIP_TABLE, 2), wp.shuffle(2), decoding, wp.collate(), wp.shuffle(2)
        ),
        "scanned clips": addresses(
            wp.split(),
            wp.read_addresses(scan=True),
            wp.bucket(CLIP_TABLE, 2, survey, 6),
            wp.fetch(concurrency=2),
            decoding,
        ),
        "late clips": addresses(
            wp.read_addresses(),
            wp.bucket(CLIP_TABLE, global_batch_size=2),
            wp.split_batches(),
            wp.fetch(concurrency=2),
            decoding,
        ),
        "scenes": addresses(
            wp.split(),
            wp.read_addresses(scan=True),
            wp.expand(scenes),
            wp.shuffle(5),
            wp.bucket(CLIP_TABLE, 2, sync=True, buffer=6),
            wp.fetch(concurrency=2),
            wp.decode_videos(crop="random", flip=0.5, audio=8000),
        ),
        "packed clips with masks": samples(
            "clips",
            wp.batch(6000, tokens_of_clip, buffer=4),
            wp.map_samples(with_mask),
            wp.decode_videos(fields=MASKED, size=CLIP_TABLE, flip=0.5),
            wp.collate(stack=False),
            wp.shuffle(2),
        ),
        "levels": samples("a", wp.bucket(LEVELS, 3, wp.survey(samples("a")), 7, max_crop=0.2)),
        "changing weights": ramp.compose(wp.bucket(CLIP_TABLE, 2, ramps_survey, 6)),
        "balanced changing weights": ramp.compose(
            wp.bucket(TABLE, 2, ramps_survey, 12, temperature=3)
        ),
    }


CLIP_CHAINS = (
    "clips",
    "held batches of clips",
    "scanned clips",
    "late clips",
    "scenes",
    "packed clips with masks",
    "levels",
    "changing weights",
    "balanced changing weights",
)


def mutated(original, rng):
    """Returns a copy with a few or many bytes changed."""
    data = bytearray(original)
    for _ in range(rng.choice([1, 2, 30])):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
    return data
