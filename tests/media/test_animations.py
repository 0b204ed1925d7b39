"""An animated WebP, PNG or AVIF is a clip, as a GIF is."""

import random
from contextlib import suppress

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image, ImageOps, PngImagePlugin, features

import pipeline as wp
from pipeline.cli.main import main
from tests.support.breadth import LONG
from tests.support.clips import clip_bytes, decoded, mutated, numbered, numbers_in, scene, size_of
from tests.support.data import encoded, tar_bytes

pytestmark = pytest.mark.filterwarnings("ignore:This reader's .* yielded no sample")

FORMATS = ["webp", "png", *{"avif"}.intersection(features.get_supported_modules())]
OPTIONS = {"webp": {"lossless": True, "method": 0}, "avif": {"speed": 10, "max_threads": 1}}


def animation(format, pictures, duration=40, **options):
    if isinstance(pictures, int):
        pictures = [numbered(number, (32, 64)) for number in range(pictures)]
    first, *rest = (Image.fromarray(np.ascontiguousarray(picture)) for picture in pictures)
    options = OPTIONS.get(format, {}) | options
    return encoded(first, format, save_all=True, append_images=rest, duration=duration, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_its_length_and_the_nearest_frames_from_any_start(format):
    data, starts = animation(format, 30), set()
    size = size_of(data, format)
    assert (size, size.fps) == ((30, 32, 64), 25)
    assert numbers_in(decoded(data, field=format)["video"]) == list(range(30))
    for seed in range(8):
        sample = decoded(data, (6, 16, 32), 15, format, start="random", seed=seed)
        starts.add(first := round(sample["start_seconds"] * 25))
        assert numbers_in(sample["video"]) == [first + round(at * 25 / 15) for at in range(6)]
    assert len(starts) > 4


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("duration", [[100, 300, 100, 200, 100], 0])
def test_durations_count_as_in_a_gif(format, duration):
    data, gif = (animation(each, 5, duration) for each in (format, "gif"))
    assert size_of(data, format).fps == size_of(gif, "gif").fps
    numbers = numbers_in(decoded(data, None, 20, format)["video"])
    assert numbers == numbers_in(decoded(gif, None, 20, "gif")["video"]) and len(numbers) >= 10


@pytest.mark.parametrize(("duration", "fps"), [(62, 16), (41, 24), (33, 30), (50, 20), (80, 12.5)])
def test_a_rate_that_was_rounded_to_milliseconds(duration, fps):
    assert size_of(animation("webp", 4, duration), "webp").fps == fps


@pytest.mark.parametrize("reader", ["bytes", "scan", "sidecar"])
@pytest.mark.parametrize("format", [*FORMATS, "gif"])
def test_every_reader_buckets_it_by_its_length(tmp_path, format, reader):
    noise = np.random.default_rng(0).integers(0, 256, (17, 96, 192, 3), np.uint8)
    files = {"short": animation(format, 17), "large": animation(format, noise)}
    files["still"] = animation(format, 1)
    (tmp_path / "0.tar").write_bytes(tar_bytes([(f"{k}.{format}", v) for k, v in files.items()]))
    if reader == "sidecar":
        assert main(["index", str(tmp_path), "--jobs", "1"]) == 0
    stage = wp.read_tars() if reader == "bytes" else wp.read_addresses(scan=reader == "scan")
    chain = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.split(), stage)
    fetching = [] if reader == "bytes" else [wp.fetch()]
    table = wp.Buckets([(16, 32)])
    for size in (None, format):
        bucket = wp.bucket(table.with_frames([1, 17]), 1, size=size)
        data = chain.compose(bucket, *fetching, wp.decode_videos())
        lengths = {sample["__key__"]: sample["video"].shape[1] for (sample,) in data}
        assert lengths == {"short": 17, "large": 17, "still": 1}
    images = chain.compose(wp.bucket(table, 1), *fetching, wp.decode_images())
    assert [sample["image"].shape for (sample,) in images] == [(3, 16, 32)] * 3


@pytest.mark.parametrize("format", FORMATS)
def test_beside_a_clip_it_is_a_preview(format):
    assert wp.size_of({format: animation(format, 3), "mp4": clip_bytes(12)}) == (12, 32, 64)


@pytest.mark.parametrize("format", ["webp", "png"])
@pytest.mark.parametrize("colors", ["srgb", "stored"])
@pytest.mark.parametrize("is_transparent", [False, True])
def test_each_frame_is_turned_and_coloured_as_an_image_is(format, colors, is_transparent):
    pictures = [Image.fromarray(scene(40, 60)), ImageOps.mirror(Image.fromarray(scene(40, 60)))]
    if is_transparent:
        pictures[0].putalpha(255)
        pictures[1].putalpha(100)
    exif, linear = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    linear.add(b"gAMA", (100_000).to_bytes(4, "big"))
    tags = {"exif": exif, "pnginfo": linear}
    data = animation(format, map(np.asarray, pictures), **tags)
    assert size_of(data, format) == (2, 60, 40)
    video = decoded(data, (2, 20, 20), field=format, colors=colors)["video"]
    for frame, picture in zip(video.unbind(1), pictures, strict=True):
        still = encoded(picture, format, **tags, **OPTIONS.get(format, {}))
        expected = decoded(still, (1, 20, 20), field=format, colors=colors)["video"]
        assert torch.equal(frame, expected[:, 0])


def test_a_pngs_still_for_old_viewers_is_no_frame():
    data = animation("png", 5, default_image=True)
    assert size_of(data, "png")[0] == 4
    assert numbers_in(decoded(data, field="png")["video"]) == [1, 2, 3, 4]


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_animation_is_broken(format):
    data = animation(format, 20)
    for share in (0.4, 0.7, 0.95):
        with pytest.raises(wp.BrokenSample, match="cut short"):
            size_of(data[: int(share * len(data))], format)


@pytest.mark.parametrize("format", FORMATS)
def test_a_mutated_animation_decodes_or_is_broken(format):
    rng, original, outcomes = random.Random(format), animation(format, 6), set()
    for _ in range(2000 if LONG else 60):
        data = mutated(original, rng)
        with suppress(wp.BrokenSample):
            assert min(size_of(bytes(data), format)) > 0
        sample = decoded(bytes(data), (2, 8, 8), 12, format, start="random")
        outcomes.add(sample and tuple(sample["video"].shape))
    assert outcomes == {None, (3, 2, 8, 8)}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("limit", "needed"),
    [("FRAMES", 10), ("PIXELS", 2048), ("CLIP_PIXELS", 20_480), ("DECODED_PIXELS", 20_480)],
)
def test_limits(format, limit, needed, monkeypatch, caplog):
    data = animation(format, 10)
    monkeypatch.setenv(f"WDS_PIPELINE_MAX_{limit}", str(needed))
    assert decoded(data, field=format) is not None
    monkeypatch.setenv(f"WDS_PIPELINE_MAX_{limit}", str(needed - 1))
    assert decoded(data, field=format) is None and f"raise WDS_PIPELINE_MAX_{limit}." in caplog.text
