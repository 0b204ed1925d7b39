"""How much scaled decoding and `sync=` cost in image quality."""

import io
import math
from functools import partial
from itertools import islice

import numpy as np
import webdataset as wds
from PIL import Image

import pipeline as wp
from benchmarks import chains, data
from benchmarks.timing import Row
from tests.support.sorted_data import photo_sizes


def psnr_of(image, encoded, box):
    """Returns the PSNR against Pillow's full decode and bicubic resize of the box."""
    source = Image.open(io.BytesIO(encoded)).convert("RGB")
    reference = source.resize((image.shape[2], image.shape[1]), Image.BICUBIC, box)
    difference = np.asarray(reference, np.int32) - image.permute(1, 2, 0).numpy()
    error = np.mean(difference * difference)
    return 10 * math.log10(255**2 / max(error, 1e-3))


def psnr():
    for pixels in (1_600_000, 2_600_000, 12_000_000):
        images = [
            data.jpeg(photo, pixels, aspect)[0]
            for photo in data.PHOTOS + data.SCANS
            for aspect in data.ASPECTS
        ]
        samples = [
            {"__key__": str(n), "jpg": image, "source": image} for n, image in enumerate(images)
        ]
        chain = wds.DataPipeline(samples.__iter__, wp.bucket(chains.TABLE, 1), wp.decode_images())
        values = [psnr_of(one["image"], one["source"], one["crop_box"]) for (one,) in chain]
        work = f"Lowest PSNR against Pillow's bicubic, {pixels / 1e6:g} megapixels"
        yield Row(
            work, f"{min(values):.1f} dB", f"median {np.median(values):.1f} dB of {len(values)}"
        )


def web_sizes(seed):
    for key, size in enumerate(photo_sizes(seed)):
        yield {"__key__": str(key), "jpg": b"", "size": size}


def stated_size(sample):
    return sample["size"]


def second_half_of_a_run(samples, sync):
    """Returns (share in the nearest bucket, mean crop) for sdxl, batch 16 and buffer 2,000."""
    table = wp.Buckets.preset("sdxl")
    source = wds.DataPipeline(partial(web_sizes, 0))
    other_data = wds.DataPipeline(partial(web_sizes, 1))
    survey = wp.survey(other_data, size=stated_size) if sync else None
    chain = source.compose(wp.bucket(table, 16, survey, buffer=2000, size=stated_size))
    nearest = []
    crops = []
    for sample in islice((s for batch in chain for s in batch), samples // 2, samples):
        height, width = sample["size"]
        rows, columns = sample["__bucket__"]
        nearest.append(table.nearest(height=height, width=width) == (rows, columns))
        areas = height * columns, width * rows
        crops.append(1 - min(areas) / max(areas))
    return np.mean(nearest), np.mean(crops)


def borrowing():
    share, crop = second_half_of_a_run(10**6, sync=True)
    _, free_crop = second_half_of_a_run(10**6, sync=False)
    yield Row("In their nearest bucket under sync=", f"{share:.1%}", "of 500,000 samples")
    detail = f"{crop:.2%} against {free_crop:.2%} of the area"
    yield Row("Extra crop under sync=", f"{100 * (crop - free_crop):.2f} points", detail)
