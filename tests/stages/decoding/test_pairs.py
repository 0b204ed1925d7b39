"""Samples with several images, which share one crop and one flip."""

import struct
from itertools import combinations
from zlib import compress, crc32

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from tests.support.data import (
    TABLE,
    assert_balanced,
    encoded,
    image_bytes,
    keys,
    plain,
    ranks,
    samples_of,
    write_index,
)
from tests.support.jobs import PAIR, pair, png, source, write_loose_pairs, write_samples


def decoded(samples, fields=PAIR, **options):
    return list(source(samples, wp.decode_images(fields=fields, **options)))


def places(height, width):
    """Two 16-bit masks, whose values are their own row and column."""
    rows, columns = np.mgrid[:height, :width].astype(np.uint16)
    return {"rows.png": png(rows), "columns.png": png(columns)}


def spot(height, width, at):
    rows, columns = np.mgrid[:height, :width] + 0.5
    distance = np.hypot(rows / height - at[0], (columns / width - at[1]) * width / height)
    return Image.fromarray((255 * np.exp(-((distance * 25) ** 2))).round().astype(np.uint8))


def centre_of(image):
    weights = (image[0].double() - 8).clamp(min=0)
    rows, columns = (torch.arange(side) + 0.5 for side in weights.shape)
    found = weights.sum(1) @ rows.double(), weights.sum(0) @ columns.double()
    return np.array(found) / weights.sum().item()


@pytest.mark.parametrize("size", [(1200, 1600), (1203, 1607), (1607, 1203)])
def test_a_scaled_jpeg_and_a_png_of_half_the_size_agree_to_a_source_pixel(size):
    at, half = (0.47, 0.54), (size[0] // 2, size[1] // 2)
    sample = {"jpg": encoded(spot(*size, at).convert("RGB"), quality=95), **places(*half)}
    sample["hint.png"] = encoded(spot(*half, at), "PNG")
    fields = {"jpg": "bicubic", "hint": "bicubic", "rows": "nearest", "columns": "nearest"}
    height, width = (96, 128) if size[0] < size[1] else (128, 96)  # so the spot is never cut
    options = {"crop": "random", "size": (height, width), "scale": (0.6, 1), "flip": 0.5}
    found = decoded([sample] * 8, fields, **options)
    assert {one["flipped"] for one in found} == {True, False}
    for one in found:
        left, top, right, bottom = one["crop_box"]
        steps = np.array([(bottom - top) / height, (right - left) / width])
        upright = {name: one[name].flip(-1) if one["flipped"] else one[name] for name in fields}
        for name in ("jpg", "hint"):
            in_source = (top, left) + centre_of(upright[name]) * steps
            assert in_source == pytest.approx(np.multiply(at, size), abs=0.5)
        rows = top + (np.arange(height) + 0.5) * steps[0]
        columns = left + (np.arange(width) + 0.5) * steps[1]
        for picked, wanted, axis in (
            (upright["rows"][0, :, 0], rows, 0),
            (upright["columns"][0, 0], columns, 1),
        ):
            # The mask's pixel that was picked is the one under the output pixel's centre.
            assert (picked.numpy() + 0.5) == pytest.approx(
                wanted * half[axis] / size[axis], abs=0.501
            )
    (in_full,) = decoded([sample], fields, scaled_decode=False, **options)
    assert not torch.equal(in_full["jpg"], found[0]["jpg"])  # so the others were decoded scaled


def test_equal_images_come_out_equal_and_as_one_alone_would():
    data, options = image_bytes(50, 70, "PNG"), {"crop": "random", "size": 24, "flip": 0.5}
    samples = [{"before.png": data, "after.png": data}] * 6
    pairs = decoded(samples, {"before": "bicubic", "after.png": "bicubic"}, **options)
    for both, alone in zip(pairs, decoded([{"png": data}] * 6, None, **options), strict=True):
        assert plain(both["before"]) == plain(both["after.png"]) == plain(alone["image"])
        assert "before.png" not in both


@pytest.mark.parametrize("filter", ["bicubic", "nearest"])
def test_an_image_of_another_shape_is_never_stretched(filter, caplog):
    shapes = [(256, 1024), (256, 240), (128, 128), (255, 256), (512, 504), (3, 3)]
    samples = [
        {"jpg": image_bytes(256, 256), "ref.png": encoded(Image.new("L", shape[::-1]), "PNG")}
        for shape in shapes
    ]
    assert keys(decoded(samples, {"jpg": "bicubic", "ref": filter}, size=32)) == [*"2345"]
    assert "in its ref.png: it is (256, 1024) and the first image is (256, 256)" in caplog.text


def test_each_stage_draws_its_own_crop_and_flip():
    samples = [dict.fromkeys(("a.png", "b.png", "c.png"), image_bytes(8, 200, "PNG"))] * 40

    def draws(*seeds):
        """Returns the boxes and the flips of the last stage."""
        stages = []
        for name, seed in zip("abc", seeds, strict=False):
            stages += [wp.decode_images("random", f"{name}.png", size=8, flip=0.5, seed=seed)]
            stages += [wds.rename(**{name: "image"})]
        found = list(wp.Loader(source(samples, *stages)))
        return np.array([(sample["crop_box"][0], sample["flipped"]) for sample in found])

    for one, other in combinations([draws(0), draws(0, 0), draws(0, 0, 0)], 2):
        same_boxes, same_flips = (one == other).sum(axis=0)
        assert same_boxes < 4 and 10 < same_flips < 30
    assert (draws(0, 1) == draws(1)).all()  # a seed of its own was enough


def with_palette(values):
    image = Image.fromarray(values)
    image.putpalette(list(range(255, -1, -1)) * 3)
    return encoded(image, "PNG")


def saved_as(format):
    return lambda values: encoded(Image.fromarray(values), format)


@pytest.mark.parametrize(
    ("labels", "dtype", "save", "comes_as"),
    [
        ([0, 7, 255], np.uint8, png, torch.uint8),
        ([0, 1, 20], np.uint8, with_palette, torch.uint8),
        ([[1, 2, 3], [200, 0, 9]], np.uint8, png, torch.uint8),
        ([[1, 2, 3, 0], [200, 0, 9, 128]], np.uint8, png, torch.uint8),
        ([1, 300, 65535], np.uint16, png, torch.int32),
        ([1, 300, 65535], np.uint16, saved_as("TIFF"), torch.int32),
        ([1, 300, 65535], ">u2", saved_as("TIFF"), torch.int32),
        ([1, 300, 65535], np.uint16, saved_as("PPM"), torch.int32),
        ([0, 7, 255], np.uint8, saved_as("PPM"), torch.uint8),
        ([-5, 70_000], np.int32, saved_as("TIFF"), torch.int32),
        ([-0.25, 1e6], np.float32, saved_as("TIFF"), torch.float32),
    ],
)
def test_a_mask_keeps_its_values(labels, dtype, save, comes_as):
    mask = np.random.default_rng(0).choice(labels, (45, 60)).astype(dtype)
    sample = {"jpg": image_bytes(90, 120), "mask.png": save(mask)}
    (whole,) = decoded([sample], size=(45, 60))
    assert whole["mask"].permute(1, 2, 0).tolist() == np.atleast_3d(mask).tolist()
    (part,) = decoded([sample], size=64, crop="random", scale=(0.3, 0.6), flip=1)
    assert part["mask"].dtype == comes_as and part["mask"].shape[1:] == (64, 64)
    assert part["mask"].flatten(1).T.unique(dim=0).squeeze(1).tolist() == labels


@pytest.mark.parametrize("data", [png(np.eye(2, dtype=bool)), b"P1\n2 2\n0 1\n1 0\n"])
def test_a_mask_of_one_bit_is_0_and_255(data):
    (sample,) = decoded([{"jpg": image_bytes(2, 2), "mask.png": data}])
    assert sample["mask"].tolist() == [[[255, 0], [0, 255]]]


def deep_colour_png():
    header, pixels = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), compress(b"\0" + b"\1\2" * 3)
    chunks = (b"IHDR" + header, b"IDAT" + pixels, b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("data", "why"),
    [(deep_colour_png(), "several channels of 16 bits"), (b"P5\n1 1\n1000\n\1\2", "is 1000")],
)
def test_a_mask_whose_values_would_change_is_broken(data, why, caplog):
    sound = pair(0, (8, 8))
    assert keys(decoded([sound | {"mask.png": data}, sound])) == ["1"] and why in caplog.text


@pytest.mark.parametrize("is_saved_upright", [True, False])
def test_a_mask_follows_a_photo_that_exif_turns(is_saved_upright):
    exif, stored = Image.Exif(), spot(40, 60, (0.2, 0.3))
    exif[0x0112] = 6
    mask = stored.transpose(Image.ROTATE_270) if is_saved_upright else stored
    pair = {"png": encoded(stored, "PNG", exif=exif), "mask.png": encoded(mask, "PNG")}
    (sample,) = decoded([pair])
    assert sample["mask"].shape == (1, 60, 40) and torch.equal(
        sample["mask"][0], sample["image"][0]
    )


@pytest.mark.parametrize("field", ["jpg", "mask.png"])
@pytest.mark.parametrize("is_missing", [False, True])
def test_one_broken_image_breaks_the_sample(field, is_missing, caplog):
    sound, broken = pair(0, (32, 32)), pair(1, (32, 32))
    broken[field] = broken[field][:-200]
    if is_missing:
        del broken[field]
    decode = wp.decode_images(fields=PAIR, size=16)
    loader = wp.Loader(source([sound, broken], decode))
    assert keys(loader) == ["0"] and loader.stats()["dropped"] == {"broken": 1}
    assert is_missing or f"in its {field}" in caplog.text

    samples = [sound, broken, broken]
    loader = wp.Loader(source(samples, wp.batch(2), decode, wp.collate()))
    (with_mate,) = loader
    assert with_mate["__filler__"].tolist() == [False, True]
    assert all(torch.equal(*with_mate[name]) for name in PAIR)
    assert assert_balanced(loader)["dropped"] == {"broken": 2}


@pytest.mark.parametrize("kind", ["tars", "records"])
def test_the_early_and_the_late_split_give_the_same_pairs(tmp_path, kind):
    if kind == "tars":
        write_samples(tmp_path, [12, 12], lambda number, _: pair(number, (24, 48)))
        write_index(tmp_path)
        start, read, fetch = (
            wds.DataPipeline(wp.shards(tmp_path, passes=1)),
            wp.read_addresses(),
            wp.fetch(),
        )
    else:
        start, read, fetch = (
            write_loose_pairs(tmp_path, 24),
            wp.read_records(),
            wp.fetch(["image", "mask"]),
        )
    decode = wp.decode_images("random", fields=PAIR, flip=0.5, scale=(0.5, 1))
    size = {"size": "image"} if kind == "tars" else {}
    chains = [
        start.compose(wp.split(), read, fetch, wp.bucket(TABLE, 3, size="image")),
        start.compose(
            read, wp.bucket(TABLE, global_batch_size=6, **size), wp.split_batches(), fetch
        ),
    ]
    if kind == "tars":
        chains.append(samples_of(tmp_path, wp.bucket(TABLE, 3, **size), passes=1))
    found = []
    for chain in chains:
        samples = [
            s for loader in ranks(chain.compose(decode), 2) for batch in loader for s in batch
        ]
        found.append({s["__key__"]: plain([s["image"], s["mask"], s["flipped"]]) for s in samples})
        assert len(samples) == 24 and {s["mask"].shape for s in samples} == {(1, 12, 24)}
    assert len(found[0]) == 24 and all(other == found[0] for other in found)


def test_a_record_whose_second_file_is_missing(tmp_path):
    records = write_loose_pairs(tmp_path, 3).compose(wp.read_records())
    (tmp_path / "1.mask.png").unlink()
    with pytest.raises(wp.PipelineError, match=r"1\.mask\.png.*missing='replace'"):
        list(records.compose(wp.fetch(["image", "mask"])))
    loader = wp.Loader(records.compose(wp.fetch(["image", "mask"], missing="replace")))
    for sample in loader:
        assert sample["mask.png"] == (tmp_path / sample["mask"]).read_bytes()
        assert sample["image.jpg"] == (tmp_path / sample["image"]).read_bytes()
    assert loader.stats()["delivered"] == 2 and loader.stats()["dropped"] == {"missing": 1}


def test_a_misspelt_field_is_an_error():
    with pytest.raises(wp.PipelineError, match=r"no encoded maks among .*Check fields="):
        decoded([pair(0, (8, 8))] * 20, {"jpg": "bicubic", "maks": "nearest"})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: wp.decode_images(fields=["jpg", "mask"]), "fields must be a dict such as"),
        (lambda: wp.decode_images(fields={"jpg": "linear"}), "'bicubic', 'nearest'"),
        (
            lambda: wp.decode_images(fields={"crop_box": "nearest"}),
            "'crop_box', which is a reserved name",
        ),
        (lambda: wp.decode_images(field="jpg", fields=PAIR), "not both"),
        (lambda: wp.fetch([]), "a list of them"),
    ],
)
def test_wrong_arguments(build, message):
    with pytest.raises(wp.PipelineError, match=message):
        build()
