"""Images come out in sRGB, as a viewer shows them."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import webdataset as wds
from PIL import Image, ImageCms, features

import pipeline as wp
from pipeline.media import resize
from pipeline.media.image import colour_tags
from tests.support import profiles
from tests.support.data import encoded
from tests.support.images import decoded, gradient, pixels, source
from tests.support.jpegs import decoded_heights
from tests.support.profiles import DISPLAY_P3, gamma, png_numbers, rgb_profile, with_chunks

BRICK, BRICK_IN_P3 = (200, 80, 60), (216, 69, 50)
needs_avif = pytest.mark.skipif("avif" not in features.get_supported(), reason="an old Pillow")
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", pytest.param("AVIF", marks=needs_avif)]
WIDE = {
    "Display P3": DISPLAY_P3,
    "Adobe RGB": rgb_profile(profiles.ADOBE, gamma(2.2)),
    "ProPhoto": rgb_profile(profiles.PROPHOTO, gamma(1.8)),
}
P3_CHUNK = png_numbers(0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
SRGB_CHUNK = png_numbers(0.31269, 0.32899, 0.63999, 0.33001, 0.3, 0.6, 0.15, 0.05999)


def flat(colour, format="PNG", mode="RGB", **options):
    return encoded(Image.new(mode, (16, 16), colour), format, **options)


def colour_of(image, **options):
    return tuple(pixels(decoded(image, **options))[8, 8].tolist())


def by_littlecms(image, profile):
    srgb = ImageCms.createProfile("sRGB")
    return np.asarray(ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB"))


def distance(one, other):
    return np.abs(np.asarray(one, int) - np.asarray(other, int)).max()


def assert_unchanged(image):
    assert decoded(image)["image"].equal(decoded(image, colors="stored")["image"])


def test_display_p3_is_converted_unless_the_stored_values_are_asked_for():
    image = flat(BRICK, icc_profile=DISPLAY_P3)
    assert (colour_of(image), colour_of(image, colors="stored")) == (BRICK_IN_P3, BRICK)
    with pytest.raises(ValueError, match=r"colors.*'stored'"):
        wp.decode_images(colors="raw")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", WIDE)
def test_a_profile_gives_what_littlecms_gives(format, name):
    image = encoded(gradient(40, 56), format, icc_profile=WIDE[name])
    stored = Image.open(io.BytesIO(image)).convert("RGB")
    assert distance(pixels(decoded(image, colors="stored")), stored) == 0
    assert distance(pixels(decoded(image)), by_littlecms(stored, WIDE[name])) == 0


@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_scaled_and_turned_jpeg_is_converted_inside_its_batch(monkeypatch, has_kernel):
    if not has_kernel:
        monkeypatch.setattr(resize, "kernel", None)
    exif, heights = Image.Exif(), decoded_heights(monkeypatch)
    exif[0x0112] = 6
    long_profile = rgb_profile(profiles.P3, profiles.srgb_curve(20_000))  # in two segments
    image = encoded(gradient(512, 768), icc_profile=long_profile, exif=exif)

    def first(colors):
        stages = wp.batch(2), wp.decode_images(size=(48, 32), colors=colors), wp.collate()
        (batch,) = source(image, image).compose(*stages)
        return batch["image"][1].permute(1, 2, 0).numpy()

    assert distance(first("srgb"), by_littlecms(Image.fromarray(first("stored")), DISPLAY_P3)) <= 1
    assert distance(first("srgb"), first("stored")) > 20 and max(heights) < 512


@pytest.mark.parametrize(
    ("format", "mode", "level"),
    [("JPEG", "L", 128), ("PNG", "L", 128), ("PNG", "I;16", 128 * 257), ("PNG", "LA", (128, 255))],
)
def test_a_grey_profile(format, mode, level):
    linear = profiles.grey_profile(gamma(1))
    assert colour_of(flat(level, format, mode, icc_profile=linear)) == (188, 188, 188)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_a_cmyk_profile(format):
    inks, press = Image.merge("CMYK", 2 * gradient(64, 96).split()[:2]), profiles.cmyk_profile()
    image = encoded(inks, format, icc_profile=press)
    stored = Image.open(io.BytesIO(image))
    assert distance(pixels(decoded(image)), by_littlecms(stored, press)) == 0
    assert distance(pixels(decoded(image, colors="stored")), stored.convert("RGB")) == 0
    (small,) = source(image).compose(wp.decode_images(size=(32, 48), flip=1))
    expected = by_littlecms(stored.resize((48, 32), Image.BICUBIC), press)[:, ::-1]
    assert np.abs(pixels(small) - expected.astype(int)).mean() < 1


def test_the_background_is_not_converted():
    layer = Image.new("RGBA", (16, 16), (*BRICK, 255))
    assert colour_of(encoded(layer, "PNG", icc_profile=DISPLAY_P3)) == BRICK_IN_P3
    layer.putpixel((0, 0), (0, 0, 0, 0))
    for image in (layer, layer.quantize()):
        shown = pixels(decoded(encoded(image, "PNG", icc_profile=DISPLAY_P3), background=BRICK))
        assert (tuple(shown[0, 0]), tuple(shown[8, 8])) == (BRICK, BRICK_IN_P3)


def test_masks_keep_their_values():
    image = flat(BRICK, icc_profile=DISPLAY_P3)
    depth = with_chunks(flat(1000, mode="I;16"), gAMA=png_numbers(1))
    sample = {"__key__": "a", "png": image, "mask.png": image, "depth.png": depth}
    stage = wp.decode_images(fields={"png": "bicubic", "mask": "nearest", "depth": "nearest"})
    (out,) = wds.DataPipeline([sample].__iter__, stage)
    corners = [tuple(out[name][:, 0, 0].tolist()) for name in ("png", "mask", "depth")]
    assert corners == [BRICK_IN_P3, BRICK, (1000,)]


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ({"gAMA": png_numbers(1)}, (229, 152, 133)),
        ({"cHRM": P3_CHUNK}, BRICK_IN_P3),
        ({"cICP": bytes([12, 13, 0, 1])}, BRICK_IN_P3),
        ({"cICP": bytes([1, 13, 0, 0])}, (214, 75, 51)),  # from 16 to 235
        ({"gAMA": png_numbers(1), "sRGB": b"\0"}, BRICK),
        ({"gAMA": png_numbers(1), "iCCP": b"P3\0\0" + zlib.compress(DISPLAY_P3)}, BRICK_IN_P3),
        ({"cICP": bytes([1, 13, 0, 1]), "iCCP": b"P3\0\0" + zlib.compress(DISPLAY_P3)}, BRICK),
    ],
)
def test_png_chunks_and_their_priority(chunks, expected):
    assert colour_of(with_chunks(flat(BRICK), **chunks)) == expected


def test_png_primaries_agree_with_the_same_space_as_a_profile():
    primaries = png_numbers(0.3457, 0.3585, 0.7347, 0.2653, 0.1596, 0.8404, 0.0366, 0.0001)
    picture = gradient(40, 56)
    image = with_chunks(encoded(picture, "PNG"), cHRM=primaries, gAMA=png_numbers(1 / 1.8))
    assert distance(pixels(decoded(image)), by_littlecms(picture, WIDE["ProPhoto"])) <= 2


def with_code_points(format, colour, primaries, curve):
    if format == "PNG":
        return with_chunks(flat(colour), cICP=bytes([primaries, curve, 0, 1]))
    before, box, after = flat(colour, "AVIF", quality=100).partition(b"colrnclx")
    return before + box + struct.pack(">HH", primaries, curve) + after[4:]


@pytest.mark.parametrize("format", ["PNG", pytest.param("AVIF", marks=needs_avif)])
def test_hdr_and_wide_gamut_stills(format):
    def shown(colour, *code_points):
        return colour_of(with_code_points(format, colour, *code_points))

    assert distance(shown(BRICK, 12, 13), BRICK_IN_P3) <= 2
    # BT.2408 puts white at 58% of PQ and 75% of HLG, and a grey card, 26 nits, at 38% of both.
    for curve, white in ((16, 148), (18, 191)):
        assert distance(shown((white,) * 3, 9, curve), 255) <= 1
        assert distance(shown((97,) * 3, 9, curve), 100) <= 2
        assert (shown((0,) * 3, 9, curve), shown((255,) * 3, 9, curve)) == ((0,) * 3, (255,) * 3)
    red, green, blue = shown((200, 180, 160), 9, 16)  # a highlight keeps its colour
    assert red == 255 and 200 > green > blue


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        rgb_profile(profiles.SRGB, profiles.srgb_curve()),
        rgb_profile(np.round(profiles.SRGB, 3), profiles.srgb_curve(26)),
        profiles.grey_profile(profiles.srgb_curve()),
    ],
    ids=["parametric", "tabulated", "compact", "grey"],
)
def test_an_srgb_profile_is_examined_once_and_converts_nothing(monkeypatch, profile):
    picture = gradient(40, 56).convert("L" if b"GRAY" in profile else "RGB")
    assert_unchanged(encoded(picture, icc_profile=profile))
    monkeypatch.setattr(colour_tags, "ImageCms", None)
    monkeypatch.setattr(colour_tags, "_transformed", None)
    for format in ("JPEG", "PNG", "TIFF"):
        assert_unchanged(encoded(picture, format, icc_profile=profile))


@pytest.mark.parametrize(
    "chunks",
    [
        {"gAMA": png_numbers(0.45455), "cHRM": SRGB_CHUNK},
        {"gAMA": png_numbers(0.45)},
        {"cICP": bytes([2, 2, 0, 1])},
        {"gAMA": png_numbers(0)},
        {"cHRM": bytes(32)},
        {"cHRM": png_numbers(*[0.3] * 8)},
        {"cHRM": P3_CHUNK[:16]},
        {"cICP": b"\x09"},
        {"iCCP": b"P3\0\0not zlib"},
        {"iCCP": b"P3\0\7not zlib"},
        {"iCCP": b""},
    ],
)
def test_png_chunks_that_say_srgb_or_nonsense_change_nothing(chunks):
    picture = gradient(40, 56)
    assert distance(pixels(decoded(with_chunks(encoded(picture, "PNG"), **chunks))), picture) == 0


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_profile_or_one_for_other_channels_is_ignored(format):
    others = profiles.cmyk_profile(), profiles.grey_profile(gamma(1))
    for profile in (b"junk", DISPLAY_P3[:200], DISPLAY_P3.replace(b"rXYZ", b"none"), *others):
        assert_unchanged(encoded(gradient(40, 56), format, icc_profile=profile))


def test_a_large_profile_works_and_a_bomb_is_ignored():
    large = rgb_profile(profiles.P3, profiles.srgb_curve(), {b"junk": bytes(3 << 20)})
    assert colour_of(flat(BRICK, icc_profile=large)) == BRICK_IN_P3
    bomb = with_chunks(flat(BRICK), iCCP=b"P3\0\0" + zlib.compress(DISPLAY_P3 + bytes(80 << 20), 1))
    tracemalloc.start()
    colour, (_, peak) = colour_of(bomb), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert colour == BRICK and peak < 30 << 20


def test_floating_point_tables_are_never_unpacked():
    """Each of their parts is unpacked anew, even if all parts are the same bytes."""
    parts, black = 20, b"clut\0\0\0\0\0\3\0\3" + bytes([9] * 3).ljust(16 + 12 * 9**3, b"\0")
    tables = b"mpet\0\0\0\0" + struct.pack(">HHI", 3, 3, parts)
    tables += parts * struct.pack(">II", 16 + 8 * parts, len(black)) + black
    profile = rgb_profile(profiles.P3, profiles.srgb_curve(), {b"D2B0": tables})
    assert by_littlecms(Image.new("RGB", (1, 1), BRICK), profile).max() == 0
    assert colour_of(flat(BRICK, icc_profile=profile)) == BRICK_IN_P3


def test_only_so_many_transforms_are_kept():
    for number in range(70):
        assert colour_tags.transform_for(profiles.grey_profile(gamma(1 + number / 256)))
    assert len(colour_tags._transforms) <= 64
