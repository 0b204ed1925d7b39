"""A sample has the same shape whether it is measured from its bytes, a sidecar or a scan."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import webdataset as wds
from PIL import Image

import pipeline as wp
from pipeline.media.description import describe
from tests.support.clips import clip_bytes
from tests.support.data import encoded, image_bytes, tar_bytes, write_index


def npy(*shape):
    file = io.BytesIO()
    np.save(file, np.zeros(shape, "f4"))
    return file.getvalue()


def stating(**entries):
    return json.dumps(entries).encode()


def turned_jpeg():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(Image.new("RGB", (30, 20)), exif=exif)


def gif():
    first, *rest = (Image.new("RGB", (14, 12), colour) for colour in ("red", "green", "blue"))
    return encoded(first, "GIF", save_all=True, append_images=rest, duration=100)


JPEG, MASK, CLIP = image_bytes(20, 30), image_bytes(10, 30, "PNG"), clip_bytes(5, (32, 64))
SAMPLES = {
    "image": {"jpg": JPEG, "json": stating(height=3, width=4, frames=9)},
    "turned": {"jpg": turned_jpeg()},
    "unnamed": {"bin": JPEG},
    "pair": {"jpg": JPEG, "mask.png": MASK},
    "clip": {"mp4": CLIP},
    "one frame": {"mp4": clip_bytes(1, (32, 64))},
    "webm": {"webm": clip_bytes(5, (32, 64), 30, "webm", "libvpx")},
    "thumbnail": {"mp4": CLIP, "jpg": JPEG},
    "stated clip": {"mp4": CLIP, "json": stating(height=3, width=4)},
    "gif": {"gif": gif()},
    "array": {"npy": npy(4, 8, 6), "json": b"{}"},
    "latent clip": {"safetensors": safetensors.numpy.save({"x": np.zeros((4, 3, 8, 6))})},
    "stated array": {"npy": npy(4, 8, 6), "json": stating(height=64, width=48, num_frames=9)},
}
# The sample, `size=`, its shape without frames and with them, and whether it can be cropped.
ANSWERS = [
    ("image", None, (20, 30), (20, 30), True),
    ("image", "image", (20, 30), (20, 30), True),
    ("turned", None, (30, 20), (30, 20), True),
    ("unnamed", None, (20, 30), (20, 30), True),
    ("pair", "jpg", (20, 30), (20, 30), True),
    ("pair", "mask", (10, 30), (10, 30), True),
    ("clip", None, (32, 64), (5, 32, 64), True),
    ("clip", "mp4", (32, 64), (5, 32, 64), True),
    ("one frame", None, (32, 64), (1, 32, 64), True),
    ("webm", None, (32, 64), (5, 32, 64), True),
    ("thumbnail", None, (20, 30), (5, 32, 64), True),
    ("thumbnail", "jpg", (20, 30), (20, 30), True),
    ("thumbnail", "mp4", (32, 64), (5, 32, 64), True),
    ("stated clip", None, (3, 4), (5, 32, 64), True),
    ("gif", None, (12, 14), (3, 12, 14), True),
    ("gif", "gif", (12, 14), (3, 12, 14), True),
    ("array", None, None, None, False),
    ("array", "npy", (8, 6), (8, 6), False),
    ("latent clip", "safetensors", (8, 6), (3, 8, 6), False),
    ("stated array", None, (64, 48), (9, 64, 48), False),
    ("stated array", "npy", (8, 6), (8, 6), False),
]
READERS = {
    "bytes": wp.read_tars,
    "sidecar": wp.read_addresses,
    "scan": lambda: wp.read_addresses(scan=True),
}


@pytest.fixture(scope="module", params=READERS)
def samples(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("described")
    members = [
        (f"{key}.{field}", data) for key, files in SAMPLES.items() for field, data in files.items()
    ]
    (folder / "0.tar").write_bytes(tar_bytes(members))
    write_index(folder)
    data = wds.DataPipeline(wp.shards(folder, passes=1), wp.split(), READERS[request.param]())
    return {sample["__key__"]: sample for sample in data}


def dimensions(shape):
    if shape is None:
        return None
    return (shape.frames, *shape.size) if shape.is_clip else shape.size


@pytest.mark.parametrize(("key", "field", "still", "with_frames", "can_crop"), ANSWERS)
def test_the_shape_that_counts(samples, key, field, still, with_frames, can_crop):
    description = describe(samples[key])
    assert dimensions(description.shape(field)) == still
    assert dimensions(description.shape(field, with_frames=True)) == with_frames
    assert description.can_crop(field) == can_crop


def test_size_of_enters_at_most_eight_files(samples):
    package = str(Path(wp.__file__).parent)
    entered = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            entered.add(frame.f_code.co_filename)

    size_of = wp.size_of
    for key, sample in samples.items():
        entered.clear()
        sys.setprofile(note)
        try:
            size_of(sample, "mask" if key == "pair" else None)
        finally:
            sys.setprofile(None)
        assert 3 <= len(entered) <= 8, (key, entered)
