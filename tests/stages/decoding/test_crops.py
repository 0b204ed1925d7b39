"""Flips, random resized crops and fixed sizes."""

import io
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pipeline as wp
from benchmarks import data as photos
from pipeline.media.crop import Framing, crop_of
from tests.support.data import TABLE, encoded, image_bytes, plain, samples_of
from tests.support.jobs import source
from tests.support.jpegs import decoded_heights

SIZES, SHARES = st.tuples(st.integers(1, 3000), st.integers(1, 3000)), st.floats(0, 1)


def decoded(image, count=1, **options):
    return list(source([{"jpg": image}] * count, wp.decode_images(**options)))


@given(SIZES, SIZES, st.builds(Framing, SHARES, SHARES, st.floats(0.01, 1), st.booleans()))
def test_a_box_lies_in_its_image_and_has_the_outputs_shape(original, size, framing):
    left, top, right, bottom = crop_of(original, size, framing).box
    assert 0 <= left < right <= original[1] and 0 <= top < bottom <= original[0]
    # Its edges are whole pixels, so each side may be off by one.
    assert abs((bottom - top) * size[1] - (right - left) * size[0]) <= sum(size)


def test_after_a_flip_crop_top_left_is_what_sdxls_trainers_report():
    """SDXL's trainers scale, mirror and crop an image, and report the offset of that crop."""
    columns = np.tile(np.arange(200, dtype=np.uint8), (64, 1))
    image = Image.fromarray(columns.repeat(2, 0).repeat(2, 1))
    samples = decoded(encoded(image, "PNG"), 40, crop="random", size=64, flip=0.5)
    for sample in samples:
        (top, left), scaled = sample["crop_top_left"], columns[:, :: -1 if sample["flipped"] else 1]
        assert top == 0 and sample["original_size"] == (128, 400)
        assert sample["image"][0].numpy() == pytest.approx(scaled[:, left : left + 64], abs=1)
    assert 10 < sum(sample["flipped"] for sample in samples) < 30


def test_a_flip_changes_nothing_else():
    data = image_bytes(40, 64)
    never, always, without = (
        decoded(data, 5, crop="random", size=24, flip=p) for p in (0, 1, None)
    )
    for one, mirrored, other in zip(never, always, without, strict=True):
        assert torch.equal(mirrored["image"], one["image"].flip(-1))
        assert (mirrored["crop_box"], mirrored["flipped"]) == (one["crop_box"], True)
        assert plain(one) == plain(other) | {"flipped": False}


def test_scale_keeps_a_random_share_of_the_area_at_a_random_place():
    data = image_bytes(100, 160, "PNG")  # a JPEG's box would move to the pixels of a scaled decode
    samples = decoded(data, 300, crop="random", size=16, scale=(0.25, 0.75))
    left, top, right, bottom = np.array([sample["crop_box"] for sample in samples]).T
    shares = (right - left) * (bottom - top) / 100**2
    across, down = left / (160 - right + left), top / (100 - bottom + top)
    for found, low, high in ((shares, 0.24, 0.76), (across, 0, 1), (down, 0, 1)):
        counts, _ = np.histogram(found, 4, (low - 1e-6, high + 1e-6))
        assert counts.sum() == 300 and counts.min() > 45
    assert np.abs(np.corrcoef([shares, across, down]) - np.eye(3)).max() < 0.2


def test_a_random_resized_crop_is_decoded_scaled_and_looks_as_pillows(monkeypatch):
    data, heights = photos.jpeg("coffee.png", 1200 * 1600, 0.75)[0], decoded_heights(monkeypatch)
    whole = Image.open(io.BytesIO(data))
    for sample in decoded(data, 10, crop="random", size=112, scale=(0.08, 1)):
        reference = np.asarray(whole.resize((112, 112), Image.BICUBIC, sample["crop_box"]), float)
        error = np.mean((reference - sample["image"].permute(1, 2, 0).numpy()) ** 2)
        assert 10 * np.log10(255**2 / error) > 35
    assert len(heights) >= 10 and max(heights) < 1200


def test_size_is_a_side_a_size_or_a_table_and_a_bucket_comes_first():
    wide = image_bytes(30, 70)
    for size, expected in ((8, (8, 8)), ((8, 20), (8, 20)), (TABLE, (12, 24))):
        (sample,) = decoded(wide, size=size)
        assert sample["image"].shape[1:] == expected and "__bucket__" not in sample
    ((sample,),) = source([{"jpg": wide}], wp.bucket(TABLE, 1), wp.decode_images(size=8))
    assert sample["image"].shape[1:] == (12, 24)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_validation_loader_keeps_its_crops(folder, options):
    decode = wp.decode_images("random", size=8, scale=(0.3, 1), flip=0.5)
    loader = wp.Loader(samples_of(folder, decode, passes=1), **options)

    def crops():
        return {s["__key__"]: (s["crop_box"], s["flipped"]) for s in loader}

    first, second = crops(), crops()
    assert all(first[key] != second[key] for key in first)
    for stops_early in (False, True):
        if stops_early:
            list(islice(loader, 3))
        loader.set_epoch(0)
        assert list(crops().items()) == list(first.items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flip": True}, "flip, a probability"),
        ({"flip": 2}, "from 0 to 1"),
        ({"scale": 0.5}, r"scale must be \(low, high\)"),
        ({"scale": (0.9, 0.1)}, "0 < low <= high"),
        ({"size": 0}, "at least 1"),
        ({"size": 100_000}, "MAX_PIXELS"),
        ({"size": wp.Buckets.orientation()}, r"are for bucket\(\)"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(wp.PipelineError, match=message):
        wp.decode_images(**options)


@pytest.mark.filterwarnings("ignore:The height and width")
def test_sizes_that_keep_choosing_a_wrong_bucket_raise():
    def run(stated, table):
        samples = [{"jpg": image_bytes(12, 24), **stated}] * 200
        bucket = wp.bucket(table, 4, size=lambda sample: (sample["height"], sample["width"]))
        return list(source(samples, bucket, wp.decode_images()))

    with pytest.raises(wp.PipelineError, match=r"given as \(24, 12\).*of the last \d+ samples"):
        run({"height": 24, "width": 12}, TABLE)
    assert len(run({"height": 120, "width": 240}, wp.Buckets([(8, 8)]))) == 50  # the same shape
