"""A file is recognised by its bytes, whatever its name says."""

import io

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import features

from pipeline.media.kinds import START_BYTES, extension_for
from tests.support.clips import clip_bytes, sound_only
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
    assert {extension_for(data) for data in [*texts, sound_only()]} == {None}
