"""What converting colours adds to the CPU time of `decode_images`."""

import io
import time
from functools import partial

import webdataset as wds
from PIL import Image

import pipeline as wp
from benchmarks import data
from benchmarks.timing import Row, paired
from tests.support import profiles
from tests.support.data import encoded


def _jpeg(photo, profile=None, mode="RGB"):
    return encoded(photo.convert(mode), quality=92, icc_profile=profile)


def _png(photo, **chunks):
    return profiles.with_chunks(encoded(photo, "PNG", compress_level=1), **chunks)


def _milliseconds(images, size, colors):
    samples = [{"__key__": str(number), "jpg": image} for number, image in enumerate(images)]
    chain = wds.DataPipeline(samples.__iter__, wp.decode_images(size=size, colors=colors))
    started = time.process_time()
    count = sum(1 for _ in chain)
    return 1000 * (time.process_time() - started) / count


def colours():
    photos = [Image.open(io.BytesIO(data.jpeg(name, 1_600_000, 1)[0])) for name in data.PHOTOS]
    srgb = profiles.rgb_profile(profiles.SRGB, profiles.srgb_curve())
    for kind, save in {
        "untagged JPEG": _jpeg,
        "JPEG in sRGB": partial(_jpeg, profile=srgb),
        "JPEG in Display P3": partial(_jpeg, profile=profiles.DISPLAY_P3),
        "JPEG in CMYK": partial(_jpeg, profile=profiles.cmyk_profile(), mode="CMYK"),
        "PNG with a gamma of 1": partial(_png, gAMA=profiles.png_numbers(1)),
        "PNG in PQ": partial(_png, cICP=bytes([9, 16, 0, 1])),
    }.items():
        images = [save(photo) for photo in photos]
        for size in (512, 1024):
            sides = (partial(_milliseconds, images, size, colors) for colors in ("srgb", "stored"))
            ratio, converted, stored = paired(*sides, rounds=7)
            detail = f"{converted:.1f} against {stored:.1f} ms an image"
            yield Row(f"Colours of a 1.6 MP {kind}, to {size} px", f"{ratio - 1:+.0%}", detail)
