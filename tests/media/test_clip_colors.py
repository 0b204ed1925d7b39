"""A clip's colours: HDR, other colour spaces and transparency, as a player shows them."""

import io
import struct

import av
import numpy as np
import pytest
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import pipeline as wp
from tests.support.clips import decoded, encode, scene
from tests.support.data import encoded

BT709, BT2020, DISPLAY_P3 = 1, 9, 12
LINEAR, SRGB, PQ, HLG = 8, 13, 16, 18
# Red, green and blue of BT.709, as light in BT.2020. From ITU-R BT.2087.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
COLOURS = np.array([(200, 80, 60), (70, 160, 90), (90, 110, 210), (128, 128, 128), (40, 40, 40)])


def light_of(levels):
    signal = np.asarray(levels) / 255
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def as_pq(light):
    """The signal for this light, where 1 is the 203 nits of white. From ITU-R BT.2100."""
    power = (light * 203 / 10_000) ** (2610 / 16384)
    return ((3424 + 77216 * power) / (4096 + 76544 * power)) ** (2523 / 32)


def as_hlg(light):
    shown = light * 0.203
    scene_light = shown / (shown @ [0.2627, 0.6780, 0.0593])[..., None] ** (1 / 6)
    bright = 0.17883277 * np.log(np.maximum(12 * scene_light - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), bright)


def from_frames(frames, container, codec, options=(), **tags):
    with av.open(output := io.BytesIO(), "w", container) as file:
        stream = file.add_stream(codec, 25, dict(options))
        stream.height, stream.width = frames[0].height, frames[0].width
        stream.pix_fmt = frames[0].format.name
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for frame in (*frames, None):
            file.mux(stream.encode(frame))
    return output.getvalue()


def hdr_clip(signals, curve, primaries=BT2020):
    """A lossless 10-bit clip with one flat frame for each row of `signals`."""
    frames = []
    for red, green, blue in signals:
        luma = 0.2627 * red + 0.6780 * green + 0.0593 * blue
        chroma = 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746
        frames.append(av.VideoFrame(32, 32, "yuv420p10le"))
        for plane, level in zip(frames[-1].planes, (64 + 876 * luma, *chroma), strict=True):
            np.frombuffer(plane, np.uint16)[:] = round(level)
    tags = {"colorspace": BT2020, "color_primaries": primaries, "color_trc": curve}
    return from_frames(frames, "mp4", "libx264", {"qp": "0"}, color_range=1, **tags)


def colours_in(data, size=(9, 9), **options):
    video = decoded(data, size, **options)["video"]
    return video[:, :, 4, 4].T.numpy().astype(int)


@pytest.mark.parametrize("size", [(9, 9), (32, 32)])
@pytest.mark.parametrize(("curve", "signal_of"), [(PQ, as_pq), (HLG, as_hlg)])
def test_hdr_shows_the_colours_that_it_was_made_from(curve, signal_of, size):
    data = hdr_clip(signal_of(light_of(COLOURS) @ TO_BT2020.T), curve)
    assert np.abs(colours_in(data, size) - COLOURS).max() <= 2


@pytest.mark.parametrize(("curve", "signal", "stored"), [(PQ, 0.58, 148), (HLG, 0.75, 191)])
def test_hdr_white_is_white(curve, signal, stored):
    data = hdr_clip([[signal] * 3, [0] * 3], curve)
    white, black = colours_in(data)
    assert white.min() >= 253 and black.max() == 0
    assert colours_in(data, colors="stored")[0].tolist() == [stored] * 3


@pytest.mark.parametrize(("curve", "signal_of"), [(PQ, as_pq), (HLG, as_hlg)])
def test_highlights_keep_their_detail_and_all_frames_share_one_mapping(curve, signal_of):
    greys = np.array([0.18, 1, 1.5, 2.5, 4.9])[:, None].repeat(3, axis=1)
    levels = colours_in(hdr_clip(signal_of(greys), curve))[:, 1]
    assert abs(levels[0] - 118) <= 1 and levels[1] > 220 and levels[-1] == 255
    assert np.diff(levels).min() >= 5


def test_pq_has_no_bands():
    signals = np.linspace(0.5, 0.58, 70)[:, None].repeat(3, axis=1)
    assert np.diff(colours_in(hdr_clip(signals, PQ))[:, 1]).max() <= 2


def test_a_clip_with_only_the_matrix_of_bt2020_has_its_primaries_too():
    signals = as_pq(light_of(COLOURS) @ TO_BT2020.T)
    assert (colours_in(hdr_clip(signals, PQ, 2)) == colours_in(hdr_clip(signals, PQ))).all()


@pytest.mark.parametrize(
    ("primaries", "curve", "expected"),
    [(DISPLAY_P3, SRGB, (216, 69, 50)), (BT709, LINEAR, (229, 152, 133))],
)
def test_other_primaries_and_curves(primaries, curve, expected):
    picture, tags = np.full((32, 32, 3), (200, 80, 60), np.uint8), {"color_trc": curve}
    data = encode([picture], options={"qp": "0"}, color_primaries=primaries, **tags)
    assert np.abs(colours_in(data) - expected).max() <= 2
    assert np.abs(colours_in(data, colors="stored") - (200, 80, 60)).max() <= 2


@pytest.mark.parametrize(("primaries", "curve"), [(1, 1), (2, 2), (5, 5), (5, 6), (6, 6), (1, 13)])
def test_ordinary_video_keeps_its_values(primaries, curve):
    data = encode([scene(32, 48)], color_primaries=primaries, color_trc=curve)
    assert torch.equal(decoded(data)["video"], decoded(data, colors="stored")["video"])


def test_dolby_vision_that_needs_its_own_player_is_broken(caplog):
    data = encode(
        [scene(32, 64)] * 5, codec="libx265", options={"x265-params": "log-level=none:pools=none"}
    )
    assert decoded(data) is not None
    data = data.replace(b"hev1", b"dvhe")
    assert decoded(data) is None and "Dolby Vision profile 5" in caplog.text
    assert decoded(data, colors="stored") is not None


def with_alpha(container, codec, pixels, options=(), **tags):
    """Two frames in thirds: a hidden green, then red that is half and fully opaque."""
    picture = np.empty((32, 96, 4), np.uint8)
    picture[:, :32], picture[:, 32:] = (0, 200, 0, 0), (200, 40, 40, 255)
    picture[:, 32:64, 3] = 128
    frames = [av.VideoFrame.from_ndarray(picture, "rgba").reformat(format=pixels) for _ in "ab"]
    return from_frames(frames, container, codec, options, **tags)


ALPHA = {
    "ProRes": ("mov", "prores_ks", "yuva444p10le"),
    "Animation": ("mov", "qtrle", "argb"),
    "PNG": ("mov", "png", "rgba"),
    "FFV1": ("matroska", "ffv1", "yuva420p"),
    "VP9": ("webm", "libvpx-vp9", "yuva420p", {"lossless": "1"}),
    "VP8": ("webm", "libvpx", "yuva420p", {"auto-alt-ref": "0", "crf": "4", "b": "1M"}),
}


@pytest.mark.parametrize("kind", ALPHA)
@pytest.mark.parametrize("size", [(32, 96), (16, 48)])
def test_transparent_pixels_are_white(kind, size):
    data, middles = with_alpha(*ALPHA[kind]), [size[1] * sixths // 6 for sixths in (1, 3, 5)]
    shown, stored = (
        decoded(data, size, colors=colors)["video"][:, 1, 8, middles].T.numpy().astype(int)
        for colors in ("srgb", "stored")
    )
    assert shown[0].tolist() == [255] * 3
    assert np.abs(shown[1:] - [(227, 147, 147), (200, 40, 40)]).max() <= 3
    assert np.abs(stored[0] - (0, 200, 0)).max() <= 3


def test_a_hidden_colour_does_not_bleed_into_the_edge():
    red, green, blue = decoded(with_alpha(*ALPHA["PNG"]), (7, 21))["video"].int()
    assert (green - blue).abs().max() <= 2 and (red - green).min() >= -3


def test_the_padding_of_a_raw_avi_is_not_taken_for_alpha():
    data = with_alpha("avi", "rawvideo", "bgra")
    assert decoded(data)["video"][:, 0, 0, 0].tolist() == [0, 200, 0]


def test_a_transparent_gif():
    frames = [Image.new("RGBA", (16, 16), (0, 200, 0, 0)) for _ in range(3)]
    for at, frame in enumerate(frames):
        frame.paste((200, 40, 40, 255), (4 * at, 0, 4 * at + 4, 16))
    data = encoded(frames[0], "GIF", save_all=True, append_images=frames[1:], disposal=2)
    video = decoded(data, field="gif")["video"]
    assert (video[:, :, :, 12:] == 255).all() and video[:, 0, 0, 0].tolist() == [200, 40, 40]


@pytest.mark.parametrize(("colors", "expected"), [("srgb", 188), ("stored", 128)])
def test_a_still_image_is_converted_as_by_decode_images(colors, expected):
    linear = PngInfo()
    linear.add(b"gAMA", (100_000).to_bytes(4, "big"))
    data = encoded(Image.new("RGB", (8, 8), (128, 128, 128)), "PNG", pnginfo=linear)
    assert (decoded(data, field="png", colors=colors)["video"] == expected).all()


def test_colors_is_checked():
    with pytest.raises(ValueError, match="colors must be one of"):
        wp.decode_videos(colors="hdr")


RED = (200, 80, 60)
TAGS = ("color_primaries", "color_trc", "colorspace")
OTHER_MODELS = {11: "YDzDx", 14: "ICtCp", 15: "IPT", 16: "YCgCo-R", 17: "YCgCo-R"}


def tagged(place, pixels="yuv420p", **tags):
    """A red clip, coded with BT.601's matrix, that has these tags in its box or in its stream."""
    frames = [
        av.VideoFrame.from_ndarray(np.full((32, 32, 3), RED, np.uint8)).reformat(format=pixels)
    ]
    if place == "stream":
        return from_frames(frames, "mpegts", "libx264", {"qp": "0"}, **tags)
    options = {"qp": "0", "x264-params": "colorprim=undef:transfer=undef:colormatrix=undef"}
    data = from_frames(frames, "mp4", "libx264", options, **dict.fromkeys(TAGS, 6))
    at = data.index(b"colrnclx") + 8
    return data[:at] + struct.pack(">3H", *(tags.get(tag, 2) for tag in TAGS)) + data[at + 6 :]


@pytest.mark.parametrize("place", ["box", "stream"])
@pytest.mark.parametrize("tag", TAGS)
def test_every_value_of_every_tag_is_decoded(tag, place):
    meaningful = {
        "color_primaries": (4, 8, 9, 11, 12),
        "color_trc": (4, 5, 8, 16, 17, 18),
        "colorspace": (1, 7, 8, 9, 10, 12, 13),
    }
    for value in (*range(24), 255, 256):
        if tag == "colorspace" and value in OTHER_MODELS:
            continue
        data = tagged(place, **{tag: value})
        stored, shown = colours_in(data, colors="stored"), colours_in(data, (32, 32))
        is_plain = value not in meaningful[tag]
        assert np.abs(stored - RED).max() <= (2 if is_plain or tag != "colorspace" else 25), value
        assert not is_plain or np.abs(shown - RED).max() <= 2, value


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p", "yuv420p10le"])
def test_a_box_of_zeros_says_nothing(pixels):
    data = tagged("box", pixels, **dict.fromkeys(TAGS, 0))
    assert np.abs(colours_in(data) - RED).max() <= 2


@pytest.mark.parametrize(("primaries", "matrix", "like"), [(9, 10, 9), (9, 12, 9), (1, 12, 1)])
def test_a_matrix_that_swscale_lacks_is_replaced_by_its_nearest(primaries, matrix, like):
    ours, other = (tagged("box", color_primaries=primaries, colorspace=m) for m in (matrix, like))
    assert (colours_in(ours) == colours_in(other)).all()


def test_ycgco():
    red, green, blue = np.array(RED) / 255
    luma = 16 + 219 * (red + 2 * green + blue) / 4
    chroma = 128 + 224 * (2 * green - red - blue) / 4, 128 + 224 * (red - blue) / 2
    frame = av.VideoFrame(32, 32, "yuv444p")
    for plane, level in zip(frame.planes, (luma, *chroma), strict=True):
        np.frombuffer(plane, np.uint8)[:] = round(level)
    data = from_frames([frame], "mp4", "libx264", {"qp": "0"}, colorspace=8, color_range=1)
    assert np.abs(colours_in(data) - RED).max() <= 3


@pytest.mark.parametrize("matrix", OTHER_MODELS)
def test_a_model_that_would_give_false_colours_is_named(matrix, caplog):
    assert decoded(tagged("box", colorspace=matrix)) is None
    assert f"stored as {OTHER_MODELS[matrix]}, which we cannot convert" in caplog.text
