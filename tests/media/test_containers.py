"""What is peculiar to the containers of broadcasts, camcorders and old web video."""

import io
import re
from fractions import Fraction

import av
import numpy as np
import pytest
import webdataset as wds

import pipeline as wp
from tests.support.clips import clip_bytes, decoded, numbers_in, size_of, sound_only
from tests.support.data import image_bytes

MPEG_2 = {"codec": "mpeg2video", "options": (("bf", "2"), ("g", "12"), ("sc_threshold", "1e9"))}
FILES = {
    "ts": {"container": "mpegts"},
    "MTS": {"container": "mpegts", "muxer": (("mpegts_m2ts_mode", "1"),)},
    "m2ts": {"container": "mpegts", "muxer": (("mpegts_m2ts_mode", "1"),)},
    "3gp": {"container": "3gp", "codec": "mpeg4"},
    "mpg": {"container": "mpeg", "codec": "mpeg1video"},
    "mpeg": {"container": "mpeg2video", **MPEG_2},
    "vob": {"container": "vob", **MPEG_2},
    "flv": {"container": "flv"},
    "wmv": {"container": "asf", "codec": "wmv2"},
    "ogv": {"container": "ogg", "codec": "libvpx"},
}


def test_loose_clips_in_every_container(tmp_path):
    for extension, options in FILES.items():
        (tmp_path / f"in {extension}.{extension}").write_bytes(clip_bytes(20, fps=25, **options))
        (tmp_path / f"in {extension}.txt").write_text(extension)
    table = wp.Buckets([(16, 32)]).with_frames([1, 5], fps=12.5)
    stages = wp.fetch(), wp.bucket(table, 1), wp.decode_videos()
    samples = [sample for (sample,) in wds.DataPipeline(wp.files(tmp_path, passes=1), *stages)]
    assert sorted(sample["txt"].decode() for sample in samples) == sorted(FILES)
    for sample in samples:
        first = round(25 * sample["start_seconds"])
        assert numbers_in(sample["video"]) == list(range(first, first + 10, 2))


@pytest.mark.parametrize(
    "other",
    [
        {"ts": b"Greeter.greet();\n" * 40},
        {"mts": b"export const a = 1;"},
        {"ts": b"1700000000.25"},
        {"ts": np.arange(200.0).tobytes()},
        {"ts": b""},
        {"3gp": sound_only("3gp")},
        {"asf": sound_only("asf")},
    ],
    ids=lambda other: next(iter(other)),
)
def test_other_files_share_the_extensions_of_clips(other):
    assert wp.size_of({"jpg": image_bytes(48, 24), **other}) == (48, 24)
    assert wp.size_of({"mp4": clip_bytes(12), **other}) == (12, 32, 64)
    with pytest.raises(wp.BrokenSample):  # it is dropped and counted, like any broken clip
        wp.size_of({"txt": b"a cat", **other})


@pytest.mark.parametrize("field", ["mxf", "bin"])
def test_a_container_that_we_do_not_open_is_named(field):
    with pytest.raises(wp.PipelineError, match=r"an MXF clip, .* Convert it to mp4"):
        size_of(clip_bytes(3, fps=25, container="mxf", **MPEG_2), field)


def test_a_thumbnail_does_not_stand_for_a_clip_that_we_do_not_open():
    mxf, thumbnail = clip_bytes(3, fps=25, container="mxf", **MPEG_2), image_bytes(8, 8)
    with pytest.raises(wp.BrokenSample, match="an MXF clip"):
        wp.size_of({"jpg": thumbnail, "mxf": mxf})
    assert wp.size_of({"jpg": thumbnail, "mxf": mxf, "mp4": clip_bytes(3)}) == (3, 32, 64)
    assert wp.size_of({"jpg": thumbnail, "rm": b"0.7"}) == (8, 8)


def copied(data, container, first=0, shift=lambda number: 0):
    """Copies a clip from its packet `first` on, and delays each packet by `shift` seconds."""
    with av.open(io.BytesIO(data)) as source, av.open(out := io.BytesIO(), "w", container) as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(list(source.demux())[first:-1]):
            packet.pts += int(shift(number) / packet.time_base)
            packet.dts += int(shift(number) / packet.time_base)
            packet.stream = stream
            copy.mux(packet)
    return out.getvalue()


def assert_has_frames(data, numbers):
    size = size_of(data)
    assert (size[0], size.fps) == (len(numbers), 25)
    assert numbers_in(decoded(data)["video"]) == list(numbers)
    for seed in range(5):
        sample = decoded(data, (4, 16, 32), 25, start="random", seed=seed)
        first = round(25 * sample["start_seconds"])
        assert numbers_in(sample["video"]) == list(numbers[first : first + 4])


@pytest.mark.parametrize("container", ["vob", "mpegts", "mpeg2video"])
def test_a_recording_that_begins_with_frames_that_refer_to_earlier_ones(container):
    whole = clip_bytes(40, fps=25, container="mpegts", **MPEG_2)
    assert_has_frames(copied(whole, container, first=10), range(12, 40))


def test_program_streams_that_were_joined():
    assert_has_frames(2 * clip_bytes(20, fps=25, container="vob", **MPEG_2), 2 * [*range(20)])


def test_a_transport_stream_whose_clock_jumps():
    whole = clip_bytes(30, fps=25, container="mpegts", codec="mpeg2video")
    assert_has_frames(copied(whole, "mpegts", shift=lambda at: 600 * (at >= 12)), range(30))


def golomb(*numbers):
    return "".join(f"{n + 1:b}".zfill(2 * (n + 1).bit_length() - 1) for n in numbers)


def h264_unit(header, bits, rest=b""):
    body = int(bits + "0" * (-len(bits) % 8), 2).to_bytes(-(-len(bits) // 8), "big") + rest
    return b"\0\0\0\1" + header + re.sub(b"\0\0(?=[\0-\3])", b"\0\0\3", body)


def field_by_field(levels):
    """H.264 with a flat frame for each level. No free encoder codes a frame's fields apart."""
    timing = f"100001{1:032b}{50:032b}10000"
    sequence = golomb(0, 0, 2, 2) + "0" + golomb(0, 0) + "0010" + timing + "1"
    picture = golomb(0, 0) + "00" + golomb(0, 0, 0) + "0001110001"
    sets = h264_unit(b"\x67\x4d\0\x1e", sequence) + h264_unit(b"\x68", picture)
    with av.open(output := io.BytesIO(), "w", "mpegts") as file:
        stream = file.add_stream("libx264", 25, width=16, height=32)
        for field in range(2 * len(levels)):
            number, is_key = field // 2, field % 16 == 0
            bits = golomb(0, 7, 0) + f"{number % 8:04b}1{field % 2}"
            bits += (golomb(number) + "00" if is_key else "0") + golomb(0, 25)
            block = bytes([levels[number]]) * 256 + b"\x80" * 129  # uncompressed, and an end mark
            unit = h264_unit(b"\x65" if is_key else b"\x61", bits, block)
            packet = av.Packet(sets + unit if is_key else unit)
            packet.stream, packet.time_base = stream, Fraction(1, 50)
            packet.pts = packet.dts = field
            file.mux(packet)
    return output.getvalue()


def test_two_fields_are_one_frame():
    data = field_by_field(range(16, 216, 10))
    size = size_of(data, "mts")
    assert (size, size.fps) == ((20, 32, 16), 25)
    for seed in range(8):
        sample = decoded(data, (3, 32, 16), 25, "mts", start="random", seed=seed)
        numbers = (sample["video"][1, :, :2, 0] * (219 / 255 / 10)).round()
        first = round(25 * sample["start_seconds"])
        assert numbers.tolist() == [[n, n] for n in range(first, first + 3)]
