"""Single clips: their lengths, sizes and frames, and broken files."""

import csv
import io
import math
import random
import struct
import sys
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pipeline as wp
from pipeline.media.shape import Shape
from pipeline.media.video import containers, mp4
from tests.support.breadth import LONG
from tests.support.clips import (
    TURNS,
    clip_bytes,
    decoded,
    encode,
    joined,
    mutated,
    numbered,
    numbers_in,
    plainly_decoded,
    scene,
    size_of,
    sound_only,
)
from tests.support.data import encoded, tar_bytes
from tests.support.processes import python
from tests.support.servers import Files

pytestmark = pytest.mark.filterwarnings("ignore:This reader's .* yielded no sample")

X264 = (("x264-params", "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"),)
KINDS = {
    "mp4": {"options": X264},
    "fragmented": {"options": X264, "muxer": (("movflags", "empty_moov+frag_keyframe"),)},
    "open GOP": {"options": ((X264[0][0], X264[0][1] + ":open-gop=1"),)},
    "HEVC": {
        "container": "mov",
        "codec": "libx265",
        "options": (("x265-params", "keyint=12:log-level=none:pools=none:frame-threads=1"),),
    },
    "mkv": {"container": "matroska", "options": X264},
    "VP9": {"container": "webm", "codec": "libvpx-vp9", "options": (("g", "12"),)},
    "VP8": {"container": "webm", "codec": "libvpx", "options": (("g", "12"),)},
    "AVI": {"container": "avi", "options": X264},
    "AVI with MPEG-4": {"container": "avi", "codec": "mpeg4", "options": (("bf", "2"),)},
    "MPEG-TS": {"container": "mpegts", "options": X264},
    "M2TS": {"container": "mpegts", "options": X264, "muxer": (("mpegts_m2ts_mode", "1"),)},
    "3GP": {"container": "3gp", "codec": "mpeg4"},
    "MPEG-1": {"container": "mpeg", "codec": "mpeg1video", "options": (("bf", "2"),)},
    "VOB": {"container": "vob", "codec": "mpeg2video", "options": (("bf", "2"),)},
    "MPEG-PS with H.264": {"container": "mpeg", "options": X264},
    "FLV": {"container": "flv", "options": X264},
    "FLV with Sorenson": {"container": "flv", "codec": "flv"},
    "WMV": {"container": "asf", "codec": "wmv2"},
    "ASF with H.264": {"container": "asf", "options": X264},
    "Ogg": {"container": "ogg", "codec": "libvpx", "options": (("g", "12"),)},
    "GIF": {"container": "gif", "codec": "gif", "pixels": "rgb8"},
}


def of_kind(kind, frames=40):
    return clip_bytes(frames, (32, 64), 25, **KINDS[kind])


def psnr(one, other):
    error = np.mean((np.asarray(one, float) - np.asarray(other, float)) ** 2)
    return 10 * math.log10(255**2 / max(error, 1e-3))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_its_length_and_the_nearest_frames_from_any_start(kind):
    data, starts = of_kind(kind), set()
    assert size_of(data) == (40, 32, 64)
    assert numbers_in(decoded(data)["video"]) == list(range(40))
    for seed in range(25):
        sample = decoded(data, (6, 16, 32), 15, start="random", seed=seed)
        starts.add(first := round(sample["start_seconds"] * 25))
        assert numbers_in(sample["video"]) == [first + round(at * 25 / 15) for at in range(6)]
    assert len(starts) > 12 and max(starts) > 24


@pytest.mark.parametrize(
    ("start", "fps", "expected"),
    [
        ("first", None, [0, 1, 2, 3]),
        ("middle", None, [18, 19, 20, 21]),
        ("middle", 5, [12, 17, 22, 27]),
        ("first", 50, [0, 0, 1, 1]),
    ],
)
def test_starts_and_rates(start, fps, expected):
    sample = decoded(of_kind("mp4"), (4, 16, 32), fps, start=start)
    assert numbers_in(sample["video"]) == expected
    assert sample["start_seconds"] == pytest.approx(expected[0] / 25)
    assert sample["video"].dtype == torch.uint8 and sample["video"].is_contiguous()


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_variable_rate_and_a_late_start(container):
    times = (500, 520, 540, 900, 940, 1500, 1510, 1520)
    data = clip_bytes(8, container=container, times=times)
    assert size_of(data) == (8, 32, 64)
    assert numbers_in(decoded(data, (6, 32, 64), 5)["video"]) == [0, 2, 3, 4, 5, 5]


@given(st.integers(2, 14), st.sampled_from([8, 24, Fraction(30000, 1001)]), st.floats(1, 60))
def test_a_clip_gives_just_as_many_frames_as_it_is_bucketed_for(frames, own_fps, fps):
    data = clip_bytes(frames, (32, 64), own_fps)
    table = wp.Buckets([(8, 16)]).with_frames(range(1, 120), fps)
    ((sample,),) = wp.bucket(table, 1)(iter([{"__key__": "a", "mp4": data}]))
    length = sample["__bucket__"][0]
    assert abs(length - frames * fps / own_fps) <= 1
    assert decoded(data, (length, 8, 16), fps, start="random")["video"].shape[1] == length
    assert decoded(data, (length + 1, 8, 16), fps) is None


def with_edit(data, start, milliseconds):
    at = data.rindex(b"elst") + 12
    return data[:at] + struct.pack(">Ii", milliseconds, start) + data[at + 8 :]


@given(st.integers(1024, 15_000), st.integers(100, 2000))
def test_the_boxes_and_ffmpeg_agree_on_an_edit_list(start, milliseconds):
    data = with_edit(of_kind("mp4"), start, milliseconds)
    # A frame lasts 512 ticks, and the first is at tick 1024.
    shown = [n for n in range(40) if 0 <= 1024 + 512 * n - start < round(milliseconds * 12.8)]
    assert mp4.probe(data).frames == len(shown) and numbers_in(decoded(data)["video"]) == shown


def test_several_edits():
    data = bytearray(of_kind("mp4"))
    edits = struct.pack(">I6i", 2, 200, 1024 + 512 * 27, 1 << 16, 120, 1024 + 512 * 3, 1 << 16)
    at = data.rindex(b"elst") + 8
    data[at : at + 16] = edits
    for box in (b"elst", b"edts", b"trak", b"moov"):
        at = data.rindex(box) - 4
        struct.pack_into(">I", data, at, struct.unpack_from(">I", data, at)[0] + 12)
    assert size_of(bytes(data)) == (8, 32, 64)
    assert numbers_in(decoded(bytes(data))["video"]) == [27, 28, 29, 30, 31, 3, 4, 5]
    assert numbers_in(decoded(bytes(data), (2, 32, 64), 5, start="middle")["video"]) == [28, 4]


def test_a_plain_mp4_is_measured_without_ffmpeg(monkeypatch):
    data, webm = of_kind("mp4"), of_kind("VP9")
    monkeypatch.setitem(sys.modules, "av", None)
    assert size_of(data) == size_of(data + b"rubbish at the end") == (40, 32, 64)
    for attempt in (wp.decode_videos, lambda: size_of(webm)):
        with pytest.raises(wp.PipelineError, match=r"^Video needs PyAV: pip install 'av>="):
            attempt()


def test_frames_before_the_first_keyframe_do_not_count():
    source = av.open(io.BytesIO(of_kind("open GOP")))
    with source, av.open(output := io.BytesIO(), "w", "matroska") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux())[5:-1]:
            packet.stream = stream
            copy.mux(packet)
    assert size_of(output.getvalue())[0] == 28
    assert numbers_in(decoded(output.getvalue())["video"]) == list(range(12, 40))


@pytest.mark.parametrize("aspect", [1, 2])
@pytest.mark.parametrize("matrix", TURNS)
def test_a_clip_is_turned_upright_in_square_pixels_and_its_crop_is_reported(matrix, aspect):
    tags = {"matrix": matrix, "sample_aspect_ratio": Fraction(aspect)}
    data = encode([scene(96, 128)] * 2, options={"crf": "4"}, **tags)
    upright = Image.fromarray(TURNS[matrix](scene(96, 128 * aspect)))
    assert size_of(data) == (2, upright.height, upright.width) and mp4.probe(data)
    samples = [decoded(data, (2, 40, 44), crop="random", seed=seed) for seed in range(3)]
    for sample in samples:
        expected = upright.resize((44, 40), Image.BICUBIC, sample["crop_box"])
        assert psnr(sample["video"][:, 1].permute(1, 2, 0), expected) > 36
        assert sample["original_size"] == (upright.height, upright.width)
    assert len({sample["crop_box"] for sample in samples}) > 1


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv420p10le", "yuv444p"])
@pytest.mark.parametrize("color_range", [1, 2], ids=["limited", "full"])
@pytest.mark.parametrize("colorspace", [1, 6], ids=["BT.709", "BT.601"])
def test_colours_come_back(pixels, color_range, colorspace):
    colours = np.array([(200, 30, 40), (20, 180, 60), (0, 0, 0), (255, 255, 255)], np.uint8)
    pictures = [np.broadcast_to(colour, (32, 32, 3)) for colour in colours]
    tags = {"color_range": color_range, "colorspace": colorspace}
    video = decoded(encode(pictures, pixels=pixels, options={"qp": "0"}, **tags), (4, 9, 9))[
        "video"
    ]
    assert np.abs(video[:, :, 4, 4].T.numpy() - colours.astype(int)).max() <= 2


def test_a_clip_that_changes_size_on_the_way():
    parts = (
        encode([numbered(n, size) for n in numbers], 25, "mpegts", times=[40 * n for n in numbers])
        for numbers, size in ((range(10, 15), (32, 64)), (range(15, 20), (64, 128)))
    )
    assert numbers_in(decoded(joined(parts), (10, 8, 32))["video"]) == list(range(10, 20))


def test_a_gif_is_a_clip_only_if_it_moves():
    still = encoded(Image.new("RGB", (6, 4)), "GIF")
    assert size_of(still, "gif") == (4, 6) and size_of(of_kind("GIF"), "gif") == (40, 32, 64)
    assert decoded(still, field="gif")["video"].shape == (3, 1, 4, 6)


@pytest.mark.parametrize(
    ("container", "codec", "pixels"),
    [
        ("mov", "prores_ks", "yuv422p10le"),
        ("mov", "png", "rgb24"),
        ("avi", "mjpeg", "yuvj420p"),
        ("matroska", "ffv1", "gray"),
    ],
)
@pytest.mark.parametrize("bucket", [(3, 1, 1), (3, 33, 65), (3, 70, 139)])
def test_other_codecs_and_odd_sizes(container, codec, pixels, bucket):
    data = clip_bytes(3, (33, 65), 25, container, codec, pixels=pixels)
    video = decoded(data, bucket)["video"]
    assert size_of(data) == (3, 33, 65) and video.shape[1:] == bucket
    assert bucket[1] == 1 or numbers_in(video) == [0, 1, 2]


def test_a_tiny_file_that_claims_huge_frames_is_broken():
    data = bytearray(of_kind("GIF"))
    data[6:10] = struct.pack("<HH", 12_000, 12_000)
    assert decoded(bytes(data), (40, 8, 8), field="gif") is None


def assert_broken(data, cause, caplog):
    with pytest.raises(wp.BrokenSample, match=cause):
        size_of(data)
    caplog.clear()
    assert decoded(data) is None and "Left out sample 'a'" in caplog.text


def test_a_file_that_is_not_a_clip_is_a_broken_sample(caplog):
    assert_broken(sound_only(), "no video stream", caplog)
    assert_broken(b"", "not a readable clip; it is empty", caplog)
    assert_broken(b"<html>Not found</html>", "it begins with b'<html>", caplog)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_clip_is_a_broken_sample(kind, caplog):
    data = of_kind(kind)
    for share in (0.31, 0.62, 0.9):
        assert_broken(data[: int(len(data) * share) | 1], "cut short", caplog)


def test_damaged_frames_are_not_patched_up():
    noise = np.random.default_rng(0).integers(0, 256, (8, 64, 64, 3), np.uint8)
    data, patched = encode(list(noise)), 0
    for at in range(1000, len(data) - 1500, len(data) // 20):
        damaged = data[:at] + bytes(100) + data[at + 100 :]
        with suppress(av.FFmpegError), av.open(io.BytesIO(damaged)) as file:
            file.streams.video[0].codec_context.thread_count = 1
            if any(frame.is_corrupt for frame in file.decode(video=0)):
                patched += 1
                assert decoded(damaged) is None
    assert patched > 3 and decoded(data) is not None


@pytest.mark.parametrize("kind", KINDS)
def test_a_mutated_clip_decodes_or_is_broken(kind):
    rng, original, outcomes = random.Random(kind), of_kind(kind, 14), set()
    for _ in range(400 if LONG else 25):
        data = mutated(original, rng)
        try:
            assert min(size_of(bytes(data))) > 0
        except wp.BrokenSample:
            outcomes.add(None)
        sample = decoded(bytes(data), (4, 8, 8), 12, start="random")
        outcomes.add(sample and tuple(sample["video"].shape))
    assert outcomes == {None, (3, 4, 8, 8)}


def test_a_clip_can_make_us_open_nothing_else(tmp_path, monkeypatch):
    (tmp_path / "other.ts").write_bytes(of_kind("MPEG-TS"))
    monkeypatch.chdir(tmp_path)
    with Files(tmp_path) as server:
        for target in ("other.ts", f"{server.url}/other.ts"):
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n"
            script = f"ffconcat version 1.0\nfile '{target}'\n"
            for text in (playlist.encode(), script.encode()):
                assert decoded(text) is None and decoded(text, field="ts") is None
                for start in (b"\0\0\0\x08free", *(of_kind(kind)[:40] for kind in KINDS)):
                    assert decoded(start + text) is None
        assert not server.requests
    with av.open(io.BytesIO(b"ffconcat version 1.0\nfile other.ts\n"), format="concat") as plain:
        assert len(list(plain.decode(video=0))) == 40  # plain FFmpeg does follow the script


@pytest.mark.parametrize("kind", ["mp4", "VP9", "GIF"])
@pytest.mark.parametrize(
    ("limit", "needed"),
    [("FRAMES", 40), ("PIXELS", 2048), ("CLIP_PIXELS", 81_920), ("DECODED_PIXELS", 81_920)],
)
def test_limits(kind, limit, needed, monkeypatch, caplog):
    monkeypatch.setenv(f"WDS_PIPELINE_MAX_{limit}", str(needed))
    assert decoded(of_kind(kind)) is not None
    monkeypatch.setenv(f"WDS_PIPELINE_MAX_{limit}", str(needed - 1))
    assert decoded(of_kind(kind)) is None and f"raise WDS_PIPELINE_MAX_{limit}." in caplog.text


def test_a_bucket_over_the_limit_is_an_error():
    with pytest.raises(wp.PipelineError, match=r"the bucket of.*MAX_CLIP_PIXELS"):
        decoded(of_kind("mp4"), (40, 8000, 8000))


@pytest.mark.parametrize("context", ["fork", "spawn"] if LONG else ["fork"])
def test_memory_is_flat_over_a_thousand_clips(tmp_path, context):
    kinds = [{"matrix": (-1, 0, 0, 1)}, {"container": "matroska"}]
    clips = [(f"{n}.mp4", clip_bytes(6, (96, 192), **kinds[n % 2])) for n in range(100)]
    (tmp_path / "0.tar").write_bytes(tar_bytes(clips))
    early, late = map(float, python("tests/programs/many_clips.py", tmp_path, context).split())
    assert late - early < 8  # leaking one frame of each clip would add 28 MB


# How a player rotates these public files, according to the projects that they come from.
PUBLIC_TURNS = {"270": TURNS[0, 1, -1, 0], "0": TURNS[1, 0, 0, 1]}
MIRRORED = {"sample_rotate_and_reflect.mp4": TURNS[0, 1, 1, 0]}


def test_every_public_clip_gives_its_length_size_and_picture(shared):
    with open(shared / "public/video/FILES.tsv") as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    assert len(rows) == 22
    for row in rows:
        path = shared / "public/video" / row["file"]
        data, field = path.read_bytes(), path.suffix[1:].lower()
        if not row["frames"]:
            assert decoded(data, field=field) is None
            continue
        frames, width = int(row["frames"]), int(row["width"]) * (2 if row["sar"] == "2:1" else 1)
        size = (int(row["height"]), width)[:: -1 if row["rotation_ccw"] == "270" else 1]
        assert size_of(data, field) == (frames, *size), path
        with containers.opened(data) as (_, seconds):
            assert Shape.of_times(size, seconds) == containers.measure("mp4", data), path
        height, width = (side * 2 // 3 for side in size)
        sample = decoded(data, (2, height, width), field=field, start="middle", colors="stored")
        turn = MIRRORED.get(path.name, PUBLIC_TURNS[row["rotation_ccw"]])
        first = (frames - 1) // 2
        pictures = plainly_decoded(path, (first, first + 1))
        for ours, picture in zip(sample["video"].unbind(1), pictures, strict=True):
            upright = Image.fromarray(turn(picture)).resize(size[::-1], Image.BICUBIC)
            expected = upright.resize((width, height), Image.BICUBIC, sample["crop_box"])
            # With odd sides, the reference's own colours are shifted by up to a pixel.
            least = 28 if "odd_height" in path.name else 37
            assert psnr(ours.permute(1, 2, 0), expected) > least, path
