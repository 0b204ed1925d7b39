"""A clip's pixels against a plain reference: at every width, and in a player's shape."""

import io
import struct
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from pipeline.media.video import containers, mp4
from tests.support.breadth import LONG
from tests.support.clips import TURNS, decoded, encode, joined, plainly_decoded, scene, size_of

FORMATS = ["yuv420p", "yuv422p", "yuv444p", "yuv420p10le", "yuva420p", "bgr0"]


def lossless(picture, pixels="yuv420p", **tags):
    return encode([picture], container="matroska", codec="ffv1", pixels=pixels, **tags)


def reference(data):
    (picture,) = plainly_decoded(io.BytesIO(data), [0])
    return picture


def worst_error(sample, upright):
    ours = sample["video"][:, 0].permute(1, 2, 0).numpy().astype(int)
    expected = Image.fromarray(upright).crop(sample["crop_box"])
    return np.abs(ours - np.asarray(expected.resize(ours.shape[1::-1], Image.BICUBIC))).max()


def ramps(height, width):
    """A picture whose colours change slowly, so that any filter gives about the same."""
    y, x = np.mgrid[:height, :width]
    return np.stack([60 + x, 200 - y, 90 + (x + y) // 2], axis=2).astype(np.uint8)


@pytest.mark.parametrize("pixels", FORMATS)
@pytest.mark.parametrize("height", [36, 37])
def test_a_whole_frame_of_every_width(pixels, height):
    # FFmpeg converts 16 columns at a time, so even the shorter sweep has every remainder.
    for width in range(32, 67 if LONG or pixels == "yuv420p" else 48):
        data = lossless(ramps(height, width), pixels)
        assert worst_error(decoded(data), reference(data)) <= 4, width


@pytest.mark.parametrize("pixels", FORMATS)
@pytest.mark.parametrize("height", [48, 31, 60], ids=["not scaled", "reduced", "enlarged"])
def test_a_crop_of_every_width(pixels, height):
    data = lossless(ramps(48, 134), pixels)
    whole = reference(data)
    for width in range(1, 67, 1 if LONG or pixels == "yuv420p" else 3):
        sample = decoded(data, (1, height, width), crop="random", seed=width)
        assert worst_error(sample, whole) <= 4, width


@pytest.mark.parametrize("matrix", TURNS)
def test_a_turned_crop_of_every_width(matrix):
    data = encode([ramps(70, 70)], matrix=matrix, options={"qp": "0"})
    upright = TURNS[matrix](reference(data))
    for side in range(33, 50):
        for size in ((side, 70), (70, side)):
            assert worst_error(decoded(data, (1, *size), crop="random"), upright) <= 4, size


@pytest.mark.parametrize(("stored", "size"), [((480, 854), (480, 854)), ((360, 640), (360, 360))])
def test_a_grey_clip_is_grey_to_its_last_column(stored, size):
    video = decoded(encode([np.full((*stored, 3), 128, np.uint8)]), (1, *size))["video"]
    assert 126 <= video.min() <= video.max() <= 129


@pytest.mark.parametrize("size", [(24, 22), (48, 44)], ids=["not scaled", "enlarged"])
def test_a_crop_at_an_odd_column_does_not_shift_the_colours(size):
    picture = np.empty((24, 64, 3), np.uint8)
    picture[:, :32], picture[:, 32:] = (200, 60, 60), (60, 130, 60)  # they are equally bright
    sample = decoded(lossless(picture), (1, *size))
    red = sample["video"][0, 0, 0].numpy().astype(int)
    assert sample["crop_box"][::2] == (21, 43) and np.abs(red + red[::-1] - 260).max() <= 6


def test_a_clip_that_changes_shape_on_the_way_is_not_stretched():
    def with_a_square(height, width):
        picture = np.zeros((height, width, 3), np.uint8)
        picture[height // 2 - 8 : height // 2 + 8, width // 2 - 8 : width // 2 + 8] = 255
        return picture

    parts = [
        encode([with_a_square(*size)] * 5, 25, "mpegts", times=range(start, start + 200, 40))
        for start, size in ((400, (32, 64)), (600, (64, 32)))
    ]
    video = decoded(joined(parts), (10, 32, 32))["video"]
    for frame in video[1] > 127:
        assert frame[16].sum() == frame[:, 16].sum() == 16


def without_pasp(data, height, width):
    """Leaves the shape of the pixels to the codec's header."""
    return with_track_size(data.replace(b"pasp", b"free"), height, width)


def with_track_size(data, height, width):
    at = data.rindex(b"tkhd") + 80
    return data[:at] + struct.pack(">II", width << 16, height << 16) + data[at + 8 :]


def grown(data, added, *inner):
    """Corrects the boxes' lengths, after bytes were added to the description of the frames."""
    data, entry = bytearray(data), data.rindex(b"stsd") + 12
    boxes = (*inner, b"stsd", b"stbl", b"minf", b"mdia", b"trak", b"moov")
    for at in (entry, *(data.rindex(box) - 4 for box in boxes)):
        struct.pack_into(">I", data, at, struct.unpack_from(">I", data, at)[0] + added)
    return bytes(data)


def assert_one_size(data, size):
    """Asserts that the boxes, FFmpeg's first frame and the decoded clip all give this size."""
    with containers.opened(data) as (opened, _):
        assert opened.geometry(next(opened.frames([0]))).size == size
    assert size_of(data)[1:] == decoded(data)["video"].shape[2:] == size


ENCODERS = {
    "H.264": {},
    "baseline": {"options": {"profile": "baseline"}},
    "interlaced": {"options": {"x264-params": "interlaced=1"}},
    "4:2:2": {"pixels": "yuv422p10le"},
    "4:4:4": {"pixels": "yuv444p"},
    "grey": {"pixels": "gray"},
    "HEVC": {"codec": "libx265", "options": {"x265-params": "log-level=none:pools=none"}},
    "MPEG-4": {"codec": "mpeg4"},
}


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("aspect", ["1", "4/3", "10/11", "7/5"])
def test_a_pixel_shape_that_only_the_codec_states(encoder, aspect):
    data = encode([scene(92, 122)] * 3, sample_aspect_ratio=Fraction(aspect), **ENCODERS[encoder])
    data = without_pasp(data, 92, 122)
    assert mp4.probe(data)
    assert_one_size(data, (92, round(122 * Fraction(aspect))))


def test_a_pixel_shape_that_follows_scaling_matrices():
    data = encode([scene(92, 122)] * 2, sample_aspect_ratio=Fraction(4, 3))
    start = data.rindex(b"avcC") + 12
    length = int.from_bytes(data[start - 2 : start], "big")
    bits = "".join(f"{byte:08b}" for byte in data[start : start + length])
    assert bits[32:40] == "10101100"  # the last bit says that there are no matrices
    ends_early, is_whole = "1" + "010" + "000010011", "1" + "00100" + "1" * 63
    bits = bits[:39] + "1" + ends_early + "00000" + is_whole + "0" + bits[40:]
    header = int(bits, 2).to_bytes(length + 11, "big")
    data = data[: start - 2] + struct.pack(">H", len(header)) + header + data[start + length :]
    data = without_pasp(grown(data, 11, b"avcC"), 92, 122)
    assert mp4.probe(data)
    assert_one_size(data, (92, 163))


def test_an_mp4_that_states_another_size_than_its_frames_have():
    data = bytearray(encode([scene(96, 128)] * 2))
    struct.pack_into(">HH", data, data.rindex(b"avc1") + 28, 64, 64)
    assert_one_size(with_track_size(bytes(data), 64, 64), (96, 128))


def with_clap(data, height, width, down, across):
    """Puts a `clap` box at the end of the description of the frames."""
    box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, 2 * across, 2, 2 * down, 2)
    entry = data.rindex(b"stsd") + 12
    end = entry + struct.unpack_from(">I", data, entry)[0]
    return grown(data[:end] + box + data[end:], len(box))


@pytest.mark.parametrize(
    "kind",
    [
        {"options": {"qp": "0"}},
        {"matrix": (0, 1, -1, 0), "options": {"qp": "0"}},
        {"container": "mov", "codec": "prores_ks", "pixels": "yuv422p10le"},
    ],
    ids=["plain", "turned", "ProRes"],
)
@pytest.mark.parametrize("track_size", [(96, 128), (64, 100)])
def test_the_margins_of_an_mp4_are_cut_off(kind, track_size):
    whole = encode([ramps(96, 128)] * 2, **kind)
    data = with_track_size(with_clap(whole, 64, 100, 6, -5), *track_size)
    upright = TURNS[kind.get("matrix", (1, 0, 0, 1))](reference(whole)[22:86, 9:109])
    assert_one_size(data, upright.shape[:2])
    for bucket in (None, (1, 40, 40)):
        assert worst_error(decoded(data, bucket), upright) <= 4


@pytest.mark.parametrize("clap", [(0, 0, 0, 0), (200, 100, 0, 0), (64, 100, 0, 90)])
def test_margins_that_do_not_fit_are_ignored(clap):
    assert_one_size(with_clap(encode([ramps(96, 128)] * 2), *clap), (96, 128))


def test_the_margins_of_an_mkv_are_cut_off():
    whole = with_clap(encode([ramps(96, 128)] * 2, options={"qp": "0"}), 64, 100, 6, -4)
    data = joined([whole], "matroska")  # FFmpeg carries the margins over
    assert_one_size(data, (64, 100))
    assert worst_error(decoded(data), reference(whole)[22:86, 10:110]) <= 4
