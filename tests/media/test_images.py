import io
import logging
import struct
from itertools import product
from zlib import compress, crc32

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image, ImageDraw, ImageOps

import pipeline as wp
from benchmarks import data as photos
from pipeline.media import resize
from pipeline.media.image import jpeg, webp
from tests.support.data import TABLE, assert_balanced, encoded, image_bytes, keys, take
from tests.support.images import decoded, gradient, pixels, source
from tests.support.jpegs import (
    BASELINE,
    EXTENDED,
    LOSSLESS,
    PROGRESSIVE,
    decoded_heights,
    flat_jpeg,
    segment,
)


def psnr(sample, image):
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(image))).convert("RGB")
    assert sample["original_size"] == upright.size[::-1]
    reference = upright.resize(sample["__bucket__"][::-1], Image.BICUBIC, sample["crop_box"])
    error = np.mean((np.asarray(reference, float) - pixels(sample)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-6))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright_in_the_right_bucket(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = encoded(gradient(101, 263), format, exif=exif)
    for crop in ("center", "random"):
        sample = decoded(image, TABLE, crop=crop)
        assert sample["__bucket__"] == ((24, 12) if orientation > 4 else (12, 24))
        assert sample["image"].dtype == torch.uint8 and "jpg" not in sample
        assert psnr(sample, image) > 38


def xmp_saying(orientation, form='tiff:Orientation="{}"'):
    return f"<rdf:Description {form.format(orientation)}/>".encode()


def exif_saying(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def png_with(kind, body, before):
    """A PNG with an extra chunk, inserted before its IDAT or its IEND."""
    image, chunk = encoded(gradient(101, 263), "PNG"), kind + body
    at = image.index(before) - 4
    return (
        image[:at]
        + struct.pack(">I", len(body))
        + chunk
        + crc32(chunk).to_bytes(4, "big")
        + image[at:]
    )


def raw_profile(orientation):
    text = f"\nexif\n  99\n{exif_saying(orientation).hex()}\n"
    return b"Raw profile type exif\0\0" + compress(text.encode())


def exif_after_the_frame(orientation):
    image = encoded(gradient(101, 263))
    return image.replace(b"\xff\xda", segment(0xE1, exif_saying(orientation)) + b"\xff\xda", 1)


XMP_KEYWORD = b"XML:com.adobe.xmp\0"
ELSEWHERE = {
    "jpeg xmp": lambda n: encoded(gradient(101, 263), xmp=xmp_saying(n)),
    "jpeg xmp element": lambda n: encoded(
        gradient(101, 263), xmp=xmp_saying(n, "><tiff:Orientation>{}</tiff:Orientation")
    ),
    "exif over xmp": lambda n: encoded(gradient(101, 263), exif=exif_saying(n), xmp=xmp_saying(2)),
    "exif after the frame": exif_after_the_frame,
    "webp xmp": lambda n: encoded(gradient(101, 263), "WEBP", xmp=xmp_saying(n)),
    "tiff xmp": lambda n: encoded(gradient(101, 263), "TIFF", tiffinfo={700: xmp_saying(n)}),
    "late png exif": lambda n: png_with(b"eXIf", exif_saying(n)[6:], b"IEND"),
    "png xmp": lambda n: png_with(b"iTXt", XMP_KEYWORD + bytes(4) + xmp_saying(n), b"IDAT"),
    "late packed png xmp": lambda n: png_with(
        b"iTXt", XMP_KEYWORD + b"\1\0\0\0" + compress(xmp_saying(n)), b"IEND"
    ),
    "png raw profile": lambda n: png_with(b"zTXt", raw_profile(n), b"IDAT"),
}


@pytest.mark.parametrize("place", ELSEWHERE)
def test_an_orientation_is_read_wherever_pillow_reads_it(place):
    for orientation in (3, 6):
        sample = decoded(ELSEWHERE[place](orientation), TABLE)
        assert sample["__bucket__"] == ((24, 12) if orientation > 4 else (12, 24))
        # Older versions of Pillow miss some of these, so the reference has plain EXIF.
        assert psnr(sample, encoded(gradient(101, 263), "PNG", exif=exif_saying(orientation))) > 38


def grey_tiff(bits, data, sample_format=1):
    """A TIFF of two pixels, for bit depths that Pillow reads but cannot write."""
    tags = {
        256: 2,
        257: 1,
        258: bits,
        259: 1,
        262: 1,
        273: 8,
        278: 1,
        279: len(data),
        339: sample_format,
    }
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I8sH", 16, data, len(tags)) + entries + bytes(4)


def saved_as_tiff(values, dtype):
    return encoded(Image.fromarray(np.array([values], dtype)), "TIFF")


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (saved_as_tiff([0.5, 1], "f4"), [128, 255]),
        (saved_as_tiff([0.5, 3.5, np.nan, -1], "f4"), [128, 255, 0, 0]),
        (saved_as_tiff([128, 255], "f4"), [128, 255]),
        (saved_as_tiff([32896, 65535], "i4"), [128, 255]),
        (grey_tiff(12, bytes.fromhex("800fff")), [128, 255]),
        (grey_tiff(16, struct.pack("<2h", 2**14, -5), sample_format=2), [128, 0]),
        (grey_tiff(32, struct.pack("<2I", 2**31, 2**32 - 1)), [128, 255]),
    ],
    ids=["float", "highlights", "float to 255", "16 in 32", "12-bit", "signed", "32-bit"],
)
def test_deep_grey_is_scaled(image, expected):
    assert pixels(decoded(image)).tolist() == [[[level] * 3 for level in expected]]


def test_the_crop_is_reported_in_both_scales():
    sample = decoded(encoded(gradient(100, 300), "PNG"), wp.Buckets([(50, 50)]))
    assert (sample["crop_box"], sample["crop_top_left"]) == ((100, 0, 200, 100), (0, 50))


def test_the_mean_crop_is_true_for_a_table_of_one_size():
    stages = wp.bucket(wp.Buckets([(8, 8)]), 1), wp.decode_images()
    list(loader := wp.Loader(source(image_bytes(16, 64)).compose(*stages)))
    assert (loader.stats()["mean_crop"], loader.stats()["wrong_size"]) == (0.75, 0)


def test_random_crops_are_seeded():
    def boxes(seed):
        images = source(*[image_bytes(16, 90)] * 20)
        data = images.compose(wp.bucket(TABLE, 20), wp.decode_images("random", seed=seed))
        return [sample["crop_box"] for sample in next(iter(data))]

    assert boxes(0) == boxes(0) != boxes(1) and len(set(boxes(0))) > 8


def test_scaled_decoding_keeps_photos_and_text_at_35_db():
    page = Image.new("RGB", (1500, 1100), "white")
    for top in range(0, 1100, 16):
        ImageDraw.Draw(page).text(
            (top % 7, top), "Sphinx of black quartz " * 14, "black", font_size=13
        )
    images = [photos.jpeg(name, 400_000, 0.7)[0] for name in photos.PHOTOS + photos.SCANS]
    table, scaled = wp.Buckets.preset("pixart-256"), 0
    for image in [*images, encoded(page, quality=90)]:
        fast, full = (psnr(decoded(image, table, scaled_decode=on), image) for on in (True, False))
        assert fast >= 35 and full >= 45
        scaled += fast != full
    assert scaled >= len(photos.PHOTOS) - 1


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", photos.SCANS)
def test_a_grey_scan_is_decoded_once(monkeypatch, name, mode):
    scan = Image.open(io.BytesIO(photos.jpeg(name, 400_000, 1)[0]))
    image, heights = encoded(scan.convert(mode), quality=92), decoded_heights(monkeypatch)
    assert psnr(decoded(image, wp.Buckets([(272, 272)])), image) > 45
    assert [height for height in heights if height > 2] == [632]  # ignoring the look for grey


def test_few_photos_are_decoded_twice_for_a_small_output(monkeypatch):
    images = [photos.jpeg(name, 1_600_000, 0.75)[0] for name in photos.PHOTOS]
    heights = decoded_heights(monkeypatch)
    for image in images:
        for side in range(200, 270, 7):  # a quarter of the size is just enough for these
            sample = decoded(image, wp.Buckets([(side, side)]))
            assert side % 3 or psnr(sample, image) >= 35
    assert sum(height > 2 for height in heights) <= 80 + 4


@pytest.mark.parametrize("factor", [4, 8])
@pytest.mark.parametrize("name", ["coffee.png", "camera.png", "hubble_deep_field.jpg"])
def test_detail_is_estimated_alike_from_finer_pixels_of_any_size(name, factor):
    photo = Image.open(io.BytesIO(photos.jpeg(name, 400_000, 1)[0]))
    for side in range(300, 420, 3):
        image = encoded(photo.crop((0, 0, side, side)), quality=92)
        frame = jpeg._scalable_frame(image, (side, side))
        fine, real = (
            jpeg._curvature(jpeg._decode_scaled(image, frame, factor // step), step)
            for step in (2, 1)
        )
        low, high = jpeg._TOO_CLOSE_TO_CALL[factor]
        assert low < fine / real < high, side


@pytest.mark.parametrize("name", photos.PHOTOS + photos.SCANS)
def test_a_guess_at_the_scale_never_moves_the_crop(monkeypatch, name):
    """Release 0.1 did not guess, and its states must resume with the same crops."""
    image = photos.jpeg(name, 300_000, 0.7)[0]

    def boxes(guess):
        monkeypatch.setattr(jpeg, "_is_likely_to_blur", lambda *_: guess)
        samples = [
            decoded(image, wp.Buckets([(side, side)]), crop="random", seed=side, scale=scale)
            for side in range(40, 230, 27)
            for scale in (None, (0.4, 1))
        ]
        if guess:  # the pixels were decoded at a finer scale than the box is aligned to
            assert min(psnr(sample, image) for sample in samples) >= 35
        return [sample["crop_box"] for sample in samples]

    assert boxes(True) == boxes(False)


@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"exif": b"Exif\0\0"}])
def test_a_webp_has_pillows_pixels_with_and_without_the_direct_call(monkeypatch, options):
    image = encoded(gradient(37, 53), "WEBP", **options)
    expected = np.asarray(Image.open(io.BytesIO(image)))
    assert np.array_equal(webp.decode(image, (37, 53)), expected)
    assert webp.decode(image, (36, 53)) is None and webp.decode(image[:-30], (37, 53)) is None
    assert np.array_equal(pixels(decoded(image)), expected)
    monkeypatch.setattr(webp, "_decoder", lambda: None)
    assert np.array_equal(pixels(decoded(image)), expected)


def test_an_animated_webp_gives_its_first_frame():
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    image = encoded(first, "WEBP", save_all=True, append_images=[second], lossless=True)
    assert (pixels(decoded(image)) == (255, 0, 0)).all()


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_without_the_kernel_images_are_within_two_levels(monkeypatch, format, mode):
    noise = Image.open(io.BytesIO(image_bytes(61, 83, "PNG"))).convert(mode)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image, options = encoded(noise, format, exif=exif), {"crop": "random", "flip": 1}
        ours = decoded(image, TABLE, **options)
        with monkeypatch.context() as patch:
            patch.setattr(resize, "kernel", None)
            torchs = decoded(image, TABLE, **options)
        assert ours["image"].is_contiguous() and torchs["image"].is_contiguous()
        assert ours["crop_box"] == torchs["crop_box"]
        assert (ours["image"].int() - torchs["image"]).abs().max() <= 2


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), quality=100), (255, 0, 0)),
        (encoded(Image.new("L", (8, 8), 77)), (77, 77, 77)),
        (encoded(Image.new("RGB", (8, 8), (0, 51, 255)).convert("P"), "PNG"), (0, 51, 255)),
        (encoded(Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), "PNG"), (100, 100, 100)),
        (encoded(Image.new("RGBA", (8, 8), (200, 0, 0, 128)), "PNG"), (100, 0, 127)),
        (encoded(Image.new("LA", (8, 8), (9, 0)), "PNG"), (0, 0, 255)),
        (encoded(Image.new("RGB", (8, 8), "lime"), "WEBP", lossless=True), (0, 255, 0)),
        (
            encoded(
                Image.new("RGB", (8, 8), "red"),
                "GIF",
                save_all=True,
                append_images=[Image.new("RGB", (8, 8))],
            ),
            (255, 0, 0),
        ),
    ],
    ids=["cmyk", "grey", "palette", "16-bit", "alpha", "grey alpha", "webp named jpg", "animated"],
)
def test_every_kind_of_colour_becomes_rgb(image, expected):
    assert np.abs(pixels(decoded(image, background=(0, 0, 255))) - np.array(expected)).max() <= 2


@pytest.mark.parametrize(
    ("frame", "sampling"),
    [
        (LOSSLESS, "111111"),
        (LOSSLESS, "11"),
        *product((BASELINE, EXTENDED, PROGRESSIVE), ("22", "221111", "221212", "311111")),
    ],
)
def test_every_kind_of_jpeg_is_scaled_to_its_bucket(frame, sampling):
    sample = decoded(flat_jpeg(frame, sampling), wp.Buckets([(128, 128)]))
    assert pixels(sample).shape == (128, 128, 3) and (pixels(sample) == 128).all()


def test_public_images(shared):
    public, table = shared / "public", wp.Buckets.preset("pixart-256")
    landscapes = [decoded(path.read_bytes(), table) for path in sorted(public.glob("exif/*.jpg"))]
    assert [sample["original_size"] for sample in landscapes] == [(1200, 1800)] * 4
    assert all(np.abs(pixels(s) - pixels(landscapes[0]).astype(int)).mean() < 6 for s in landscapes)
    assert 60 < pixels(decoded((public / "pngsuite/basn0g16.png").read_bytes())).mean() < 200
    suffixes = (".png", ".jpg", ".gif", ".webp", ".mpo")
    others = [
        p for f in ("pngsuite", "pillow") for p in (public / f).iterdir() if p.suffix in suffixes
    ]
    assert len(others) > 15
    for path in others:
        upright = ImageOps.exif_transpose(Image.open(path))
        sample = decoded(path.read_bytes(), colors="stored")  # PngSuite has a gamma of 1
        assert (
            sample["image"].shape == (3, upright.height, upright.width)
            and "__filler__" not in sample
        )
        if upright.mode in ("RGB", "CMYK", "L") and not upright.has_transparency_data:
            assert psnr(sample, path.read_bytes()) > 40, path


GOOD = image_bytes(32, 32)
CUT = GOOD[: len(GOOD) - 200]


def test_broken_images_are_dropped_before_bucket_and_stood_in_for_after(caplog):
    images = source(GOOD, b"<html>", CUT, GOOD, GOOD)
    loader = wp.Loader(images.compose(wp.bucket(TABLE, 4), wp.decode_images(), wp.collate()))
    with caplog.at_level(logging.WARNING, "pipeline"):
        (batch,) = loader
    assert batch["image"].shape == (4, 3, 16, 16) and batch["__filler__"].tolist() == [0, 1, 0, 0]
    assert "sample '1'" in caplog.text and "sample '2'" in caplog.text and "2" not in keys([batch])
    stats = assert_balanced(loader)
    assert (stats["dropped"], stats["repeated"]) == ({"broken": 2}, 1)


def test_a_wholly_broken_batch_of_several_keeps_its_step():
    stages = wp.bucket(TABLE, 2), wp.decode_images(), wp.collate()
    batches = list(source(CUT, CUT, GOOD, GOOD).compose(*stages))
    assert keys(batches) == ["2", "2", "2", "3"]
    assert [batch["__filler__"].tolist() for batch in batches] == [[True, True], [False, False]]


@pytest.mark.parametrize("image", [b"", CUT], ids=["header", "body"])
def test_a_run_of_failures_is_fatal_but_scattered_ones_are_not(image):
    stages = wp.bucket(TABLE, 2), wp.decode_images()
    assert len(list(source(*[image, GOOD] * 120).compose(*stages))) >= 60
    with pytest.raises(wp.PipelineError, match="no sound sample" if image else "in a row"):
        list(source(*[image] * 120).compose(*stages))
    with pytest.raises(wp.PipelineError, match="in a row"):
        list(source(*[image] * 120).compose(wp.decode_images()))


def test_several_images_need_a_field():
    data = wds.DataPipeline([{"__key__": "a", "jpg": GOOD, "mask.png": GOOD}].__iter__)
    with pytest.raises(wp.PipelineError, match="field="):
        take(data.compose(wp.decode_images()), 1)
    (sample,) = data.compose(wp.decode_images(field="jpg"))
    assert sample["image"].shape == (3, 32, 32) and sample["mask.png"] == GOOD


def test_orientation_buckets_resize_nothing():
    images = source(image_bytes(8, 20), image_bytes(9, 30))
    (batch,) = images.compose(
        wp.bucket(wp.Buckets.orientation(), 2), wp.decode_images(), wp.collate()
    )
    assert [image.shape for image in batch["image"]] == [(3, 8, 20), (3, 9, 30)]
