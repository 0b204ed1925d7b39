"""`decode_videos` with `fields=`, `flip=` and `size=`."""

import io
import math

import av
import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from tests.support.clips import MASKED, TURNS, clip_bytes, encode, numbers_in, scene
from tests.support.data import assert_balanced, encoded, image_bytes, in_order, keys, write_index
from tests.support.jobs import write_samples

PAIR = {"video": "bicubic", "control": "bicubic"}
LOSSLESS = {"container": "matroska", "codec": "ffv1", "pixels": "bgr0"}


def decoded(files, fields, count=1, **options):
    samples = [{"__key__": str(n), **files} for n in range(count)]
    return list(wp.decode_videos(fields=fields, **options)(iter(samples)))


def table(frames, fps=None, size=(16, 32)):
    return wp.Buckets([size]).with_frames(frames, fps)


def grey_clip(pictures, pixels):
    output = io.BytesIO()
    with av.open(output, "w", "matroska") as file:
        stream = file.add_stream("ffv1", 30, pix_fmt=pixels)
        stream.height, stream.width = pictures[0].shape
        for picture in pictures:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, pixels)))
        file.mux(stream.encode())
    return output.getvalue()


@pytest.mark.parametrize("fps", [None, 10, 16])
@pytest.mark.parametrize(
    ("main", "control"), [((90, 30), (30, 10)), ((30, 10), (200, 40)), ((120, 30), (40, 20))]
)
def test_clips_of_other_rates_and_lengths_get_the_same_times(main, control, fps):
    files = {"mp4": clip_bytes(main[0], fps=main[1])}
    files["control.mkv"] = clip_bytes(control[0], (16, 32), control[1], "matroska")
    samples = decoded(files, PAIR, 40, size=table([9], fps))
    assert len(samples) == 40 and len({sample["start_seconds"] for sample in samples}) > 8
    for sample in samples:
        times = np.array(numbers_in(sample["video"])) / main[1]
        wanted = np.minimum(times * control[1], control[0] - 1)
        assert np.abs(numbers_in(sample["control"]) - wanted).max() < 0.52
        assert times[0] == pytest.approx(sample["start_seconds"])
        assert times[-1] < control[0] / control[1] and not {"mp4", "control.mkv"} & sample.keys()


def test_the_shorter_clip_limits_the_length(caplog):
    files = {"mp4": clip_bytes(20), "control.mp4": clip_bytes(12)}
    for size, frames in ((None, 12), (table([5, 9, 17]), 9)):
        (sample,) = decoded(files, PAIR, size=size, start="first")
        assert numbers_in(sample["video"]) == numbers_in(sample["control"]) == [*range(frames)]
    assert not decoded(files | {"__bucket__": (17, 16, 32)}, PAIR)
    assert "needs 17" in caplog.text and "control.mp4" in caplog.text


def test_a_window_applies_to_every_clip():
    files = {"mp4": clip_bytes(90), "control.mp4": clip_bytes(30, fps=10)}
    (sample,) = decoded(files | {"__window__": (1.0, 1.3)}, PAIR)
    assert numbers_in(sample["video"]) == [*range(30, 39)]
    assert numbers_in(sample["control"]) == [10, 10, 11, 11, 11, 12, 12, 12, 12]


@pytest.mark.parametrize("size", [(40, 40), (90, 100), (24, 70)])
def test_the_same_clip_twice_gets_the_same_pixels(size):
    clip = encode([scene(90, 160)] * 2)
    options = {"size": size, "crop": "random", "flip": 0.5}
    samples = decoded({"mp4": clip, "control.mp4": clip}, PAIR, 12, **options)
    assert all(torch.equal(sample["video"], sample["control"]) for sample in samples)
    assert len({sample["crop_box"] for sample in samples}) > 4
    assert {sample["flipped"] for sample in samples} == {True, False}


def ramp(height, width):
    """Red grows from left to right, and green from top to bottom."""
    down, across = (np.mgrid[:height, :width] + 0.5) / [[[height]], [[width]]]
    return np.stack([255 * across, 255 * down, 0 * down], -1).round().astype(np.uint8)


@pytest.mark.parametrize("filter", ["bicubic", "nearest"])
@pytest.mark.parametrize("kind", ["small", "large", "png", "apng"])
@pytest.mark.parametrize("matrix", [(1, 0, 0, 1), (0, 1, -1, 0), (-1, 0, 0, 1)])
def test_a_control_of_any_resolution_gets_the_same_crop_and_flip(kind, filter, matrix):
    upright = Image.fromarray(TURNS[matrix](ramp(96, 160)))
    sides = (12, 20) if (kind, filter) == ("small", "bicubic") else (192, 320)
    control = encode([TURNS[matrix](ramp(*sides))] * 2, **LOSSLESS)
    if kind.endswith("png"):
        more = [upright.point(lambda level: level ^ 1)] if kind == "apng" else []
        control = encoded(upright, "PNG", save_all=True, append_images=more, duration=33)
    main = encode([ramp(96, 160)] * 2, "30", "mov", "png", pixels="rgb24", matrix=matrix)
    fields = {"video": "bicubic", "control": filter}
    options = {"size": 32, "crop": "random", "flip": 0.5}
    samples = decoded({"mov": main, "control": control}, fields, 8, **options)
    assert len(samples) == 8
    for sample in samples:
        difference = (sample["video"].float() - sample["control"])[..., 4:-4, 4:-4]
        assert difference.abs().mean() < 1


def test_a_mask_that_ignores_the_clips_rotation_is_turned_with_it():
    main = encode([ramp(32, 64)] * 2, "30", "mov", "png", pixels="rgb24", matrix=(0, 1, -1, 0))
    (sample,) = decoded({"mov": main, "mask.mkv": encode([ramp(32, 64)] * 2, **LOSSLESS)}, MASKED)
    assert sample["video"].shape == (3, 2, 64, 32) and torch.equal(sample["video"], sample["mask"])


@pytest.mark.parametrize(
    ("pixels", "values", "dtype"),
    [
        ("gray", [0, 1, 2, 255], torch.uint8),
        ("gray16le", [0, 1, 1000, 65535], torch.int32),
    ],
)
def test_a_mask_keeps_its_values(pixels, values, dtype):
    kind = np.uint8 if pixels == "gray" else np.uint16
    masks = np.random.default_rng(0).choice(values, (6, 32, 64)).astype(kind)
    files = {"mp4": clip_bytes(6), "mask.mkv": grey_clip(list(masks), pixels)}
    (sample,) = decoded(files, MASKED, flip=1)
    assert sample["mask"].dtype == dtype
    assert np.array_equal(sample["mask"], masks[None, :, :, ::-1])
    (sample,) = decoded(files, MASKED, size=(13, 17))
    assert sample["mask"].shape == (1, 6, 13, 17) and sample["mask"].unique().tolist() == values


def test_a_mask_in_yuv_is_black_and_white():
    mask = clip_bytes(6, (32, 56), options=(("qp", "0"),))
    (sample,) = decoded({"mp4": clip_bytes(6, (32, 56)), "mask.mp4": mask}, MASKED, size=(23, 41))
    assert sample["mask"].unique().tolist() == [0, 255] and numbers_in(sample["mask"]) == [
        *range(6)
    ]


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (lambda: clip_bytes(6, pixels="yuv420p10le"), "values cannot be kept"),
        (lambda: clip_bytes(6, (32, 32)), "would stretch it"),
        (lambda: clip_bytes(6)[:-40], "cut short"),
    ],
)
def test_a_bad_mask_breaks_its_sample(mask, cause, caplog):
    assert not decoded({"mp4": clip_bytes(6), "mask.mp4": mask()}, MASKED)
    assert "in its mask.mp4: " in caplog.text and cause in caplog.text


def test_images_with_masks_come_out_as_from_decode_images():
    files = {"jpg": image_bytes(32, 64), "mask.png": encoded(Image.new("L", (32, 16), 7), "PNG")}
    options = {"size": 12, "flip": 0.5, "crop": "random"}
    stage = wp.decode_images(fields={"image": "bicubic", "mask": "nearest"}, **options)
    (image,), (clip,) = stage(iter([{"__key__": "0", **files}])), decoded(files, MASKED, **options)
    assert torch.equal(clip["video"][:, 0], image["image"]) and clip["flipped"] == image["flipped"]
    assert torch.equal(clip["mask"][:, 0], image["mask"])


@pytest.mark.filterwarnings("error")
def test_one_image_is_the_mask_of_all_frames(tmp_path):
    mask = encoded(Image.new("L", (32, 16), 7), "PNG")
    write_samples(tmp_path, [1], lambda *_: {"mp4": clip_bytes(9), "mask.png": mask})
    stages = wp.read_addresses(scan=True), wp.bucket(table([5]), 1, size="video"), wp.fetch()
    source = wp.shards(tmp_path, passes=1)
    loader = wp.Loader(wds.DataPipeline(source, *stages, wp.decode_videos(fields=MASKED)))
    ((sample,),) = loader
    assert torch.equal(sample["mask"], torch.full((1, 5, 16, 32), 7, dtype=torch.uint8))
    assert loader.stats()["wrong_size"] == 0


def test_a_flip_mirrors_all_frames():
    (plain,), (flipped,) = (decoded({"mp4": clip_bytes(9)}, None, flip=p) for p in (0, 1))
    assert torch.equal(plain["video"].flip(-1), flipped["video"])
    assert (plain["flipped"], flipped["flipped"]) == (False, True)


@pytest.mark.parametrize("size", [(64, 64), (90, 70), (16, 90)])
def test_two_stages_with_a_size_agree_on_the_crop(size):
    clip = clip_bytes(3, size)
    samples = [{"__key__": str(n), "a.mp4": clip, "b.mp4": clip} for n in range(20)]
    first, second = (wp.decode_videos(crop="random", field=name, size=(16, 32)) for name in "ab")
    note = wds.map(lambda sample: sample | {"first_box": sample["crop_box"]})
    found = list(wds.DataPipeline(samples.__iter__, first, wds.rename(a="video"), note, second))
    assert [sample["first_box"] for sample in found] == [sample["crop_box"] for sample in found]
    assert len({sample["crop_box"] for sample in found}) > 5


def test_two_stages_agree_on_the_flip():
    samples = [
        {"__key__": str(n), "a.mp4": clip_bytes(3), "b.mp4": clip_bytes(3)} for n in range(9)
    ]
    samples[1]["a.mp4"] = b""  # the second stage gets one sample fewer
    first, second = (wp.decode_videos(field=name, flip=0.5) for name in "ab")
    data = wds.DataPipeline(samples.__iter__, first, wds.rename(control="video"), second)
    assert [torch.equal(sample["video"], sample["control"]) for sample in data] == [True] * 8


@pytest.mark.parametrize(
    ("size", "shape"),
    [
        (8, (30, 8, 8)),
        ((8, 12), (30, 8, 12)),
        ((5, 8, 12), (5, 8, 12)),
        (wp.Buckets([(8, 8), (8, 16)]).with_frames([1, 9, 17], fps=16), (9, 8, 16)),
    ],
)
def test_size_stands_for_a_bucket(size, shape):
    assert decoded({"mp4": clip_bytes(30)}, None, size=size)[0]["video"].shape == (3, *shape)
    (sample,) = decoded({"mp4": clip_bytes(30), "__bucket__": (2, 4, 4)}, None, size=size)
    assert sample["video"].shape == (3, 2, 4, 4)


@pytest.mark.parametrize("reading", ["bytes", "scan"])
def test_clips_are_packed_by_tokens_without_bucket(tmp_path, reading):
    def clip(number, size):
        if number % 5 == 0:
            return {"jpg": image_bytes(*size)}
        return {"mp4": clip_bytes(6 + 3 * number, size, [8, 25, 30][number % 3])}

    write_samples(tmp_path, [14, 14], clip)
    sizes = wp.Buckets.no_upscale(24, step=8).with_frames([1, 5, 9, 13], fps=12)

    def tokens(sample):
        return math.prod(sizes.nearest_to(wp.size_of(sample))) // 64

    stages = [wp.batch(200, cost=tokens), wp.decode_videos(size=sizes), wp.collate(stack=False)]
    if reading == "scan":
        stages = [wp.read_addresses(scan=True), stages[0], wp.fetch(), *stages[1:]]
    else:
        stages = [wp.read_tars(), *stages]
    loader = wp.Loader(wds.DataPipeline(wp.shards(tmp_path, passes=1), *stages))
    batches = list(loader)
    used = [sum(video[0].numel() // 64 for video in batch["video"]) for batch in batches]
    assert max(used) <= 200 and sum(used) == sum(map(tokens, in_order(tmp_path)))
    assert len(keys(batches)) == assert_balanced(loader)["delivered"] == 28
    assert {batch["__fps__"] for batch in batches} == {12}
    assert {video.shape[1] for batch in batches for video in batch["video"]} == {1, 5, 9, 13}


@pytest.mark.parametrize("main", ["mp4", "video.mp4"])
def test_an_address_knows_the_length_of_each_clip(tmp_path, main):
    def pair(number, size):
        return {main: clip_bytes(20), "control.mp4": clip_bytes(6 + number, (16, 32))}

    write_samples(tmp_path, [4], pair)
    write_index(tmp_path)
    for reader in (wp.read_tars(), wp.read_addresses(), wp.read_addresses(scan=True)):
        samples = wds.DataPipeline(wp.shards(tmp_path, passes=1), reader)
        assert [wp.size_of(sample, "video") for sample in samples] == [(20, 32, 64)] * 4
        assert [wp.size_of(sample, "control")[0] for sample in samples] == [6, 7, 8, 9]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fields": ["mp4"]}, "must be a dict"),
        ({"fields": {"mp4": "linear"}}, "must be one of"),
        ({"fields": {"start_seconds": "nearest"}}, "reserved"),
        ({"fields": {"audio": "nearest"}, "audio": 8000}, "reserved"),
        ({"fields": PAIR, "field": "mp4"}, "not both"),
        ({"flip": 2}, "flip"),
        ({"size": wp.Buckets.orientation()}, "are for bucket"),
        ({"size": (0, 8, 8)}, "at least 1"),
    ],
)
def test_wrong_arguments(options, cause):
    with pytest.raises(ValueError, match=cause):
        wp.decode_videos(**options)
