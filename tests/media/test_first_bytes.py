"""A file is recognised by its bytes, whatever its name says."""

import io
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
import webdataset as wds
from PIL import features

import pipeline as wp
from pipeline.cli.main import main
from pipeline.media.kinds import START_BYTES, extension_for
from tests.support.clips import clip_bytes, numbers_in, sound_only
from tests.support.data import tar_bytes
from tests.support.images import gradient


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def image_as(format, mode="RGB", **options):
    return written(lambda file: gradient(32, 64).convert(mode).save(file, format, **options))


IMAGES = {
    "jpg": image_as("JPEG"),
    "png": image_as("PNG"),
    "gif": image_as("GIF"),
    "webp": image_as("WEBP"),
    "tif": image_as("TIFF"),
    "bmp": image_as("BMP"),
    "jp2": image_as("JPEG2000"),
    "j2k": image_as("JPEG2000", no_jp2=True),
    "ppm": image_as("PPM"),
    "pgm": image_as("PPM", "L"),
    "pbm": image_as("PPM", "1"),
}
if "avif" in features.get_supported_modules():
    IMAGES["avif"] = image_as("AVIF")
CLIPS = {
    "mp4": clip_bytes(9),
    "mkv": clip_bytes(9, container="matroska"),
    "avi": clip_bytes(9, container="avi", codec="mpeg4"),
    "ts": clip_bytes(9, container="mpegts"),
    "m2ts": clip_bytes(9, container="mpegts", muxer=(("mpegts_m2ts_mode", "1"),)),
    "mpg": clip_bytes(9, container="mpeg", codec="mpeg1video"),
    "m2v": clip_bytes(9, container="mpeg2video", codec="mpeg2video"),
    "flv": clip_bytes(9, container="flv"),
    "wmv": clip_bytes(9, container="asf", codec="wmv2"),
    "ogv": clip_bytes(9, container="ogg", codec="libvpx"),
}
OTHERS = {
    "npy": written(lambda file: np.save(file, np.zeros(3))),
    "npz": written(lambda file: np.savez_compressed(file, latents=np.zeros(3))),
    "pt": written(lambda file: torch.save(torch.zeros(3), file)),
    "safetensors": safetensors.numpy.save({"a": np.zeros(3)}),
    "heic": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "jxl": b"\0\0\0\x0cJXL \r\n\x87\n",
    "psd": b"8BPS\0\1\0\0\0\0\0\0",
    "svg": b'<?xml version="1.0"?>\n<svg xmlns="">',
}


@pytest.mark.parametrize("extension", IMAGES | CLIPS | OTHERS)
def test_the_usual_extension_follows_from_the_first_bytes(extension):
    data = (IMAGES | CLIPS | OTHERS)[extension]
    assert extension_for(data) == extension_for(data[:START_BYTES]) == extension


def test_text_and_sound_get_no_extension():
    texts = [b"", b"BMW 320 in red", b"P5 10 20 255 ", b"the wide sea", b"G" * 999, b'{"a": 1}']
    assert {extension_for(data) for data in [*texts, sound_only(), sound_only("asf")]} == {None}


def reading(folder, reader):
    """Returns a chain that reads the folder's tars, and the stages that it needs after `bucket`."""
    if reader == "sidecar":
        assert main(["index", str(folder), "--jobs", "1"]) == 0
    stage = wp.read_tars() if reader == "bytes" else wp.read_addresses(scan=reader == "scan")
    chain = wds.DataPipeline(wp.shards(folder, passes=1), wp.split(), stage)
    return chain, [] if reader == "bytes" else [wp.fetch()]


@pytest.mark.parametrize("reader", ["bytes", "scan", "sidecar"])
@pytest.mark.parametrize("name", ["bin", "image", "0.data", "jpg", "mp4", "ts"])
def test_a_picture_under_any_name_is_measured_bucketed_and_decoded(tmp_path, name, reader):
    files = IMAGES | CLIPS
    # A scan skims only large files.
    files["large"] = IMAGES["jpg"] + bytes(1 << 20)
    files["large clip"] = CLIPS["mp4"] + (1 << 20).to_bytes(4, "big") + b"free".ljust(2**20 - 4)
    members = [(f"{key}.{name}", data) for key, data in files.items()]
    (tmp_path / "0.tar").write_bytes(tar_bytes(members))
    lengths = {key: 9 if key in CLIPS or key == "large clip" else 1 for key in files}
    chain, fetching = reading(tmp_path, reader)
    for sample in chain:
        expected = (9, 32, 64) if lengths[sample["__key__"]] == 9 else (32, 64)
        assert wp.size_of(sample) == wp.size_of(sample, name) == expected
    table = wp.Buckets([(16, 32), (32, 16)])
    flat = chain.compose(wp.bucket(table, 1))
    assert [sample["__bucket__"] for (sample,) in flat] == [(16, 32)] * len(files)
    data = chain.compose(wp.bucket(table.with_frames([1, 9]), 1), *fetching, wp.decode_videos())
    videos = {sample["__key__"]: sample["video"] for (sample,) in data}
    assert {key: video.shape[1] for key, video in videos.items()} == lengths
    assert all(numbers_in(videos[key]) == list(range(9)) for key in CLIPS)


@pytest.mark.parametrize("extension", ["jfif", "jpe", "pjpeg", "apng", "pnm", "j2k"])
def test_rarer_extensions_of_images(tmp_path, extension):
    (tmp_path / f"a.{extension}").write_bytes(IMAGES["jpg"])
    (tmp_path / "a.txt").write_text("a gradient")
    data = wds.DataPipeline(wp.files(tmp_path, passes=1), wp.fetch(), wp.decode_images())
    assert [sample["image"].shape for sample in data] == [(3, 32, 64)]


@pytest.mark.parametrize(
    ("stage", "files"),
    [
        (wp.decode_images(), {"bin": IMAGES["jpg"], "mask.png": IMAGES["png"]}),
        (wp.decode_videos(), {"bin": CLIPS["mkv"], "mask.mp4": CLIPS["mp4"]}),
    ],
)
def test_a_mask_is_not_preferred_to_a_picture_without_an_extension(stage, files):
    with pytest.raises(wp.PipelineError, match=r"has several .*'bin', 'mask"):
        list(stage(iter([{"__key__": "a", **files}])))


def test_what_has_an_images_name_and_is_no_usable_clip_is_a_broken_image(monkeypatch):
    with pytest.raises(wp.BrokenSample, match="not a readable image"):
        wp.size_of({"jpg": sound_only()})
    damaged_avif = b"\0\0\0\x14ftypwvif\0\0\0\0avif\0\0\0\x0cmeta\0\0\0\0"
    assert not list(wp.decode_images()(iter([[{"__key__": "a", "avif": damaged_avif}]])))
    monkeypatch.setitem(sys.modules, "av", None)
    sample = {"__key__": "a", "jpg": CLIPS["mkv"]}
    assert not list(wp.bucket(wp.Buckets([(8, 8), (8, 16)]), 1)(iter([sample])))
