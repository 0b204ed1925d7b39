"""Images to decode, and short ways to decode them."""

import numpy as np
import webdataset as wds
from PIL import Image

import pipeline as wp


def source(*images, field="jpg"):
    samples = [{"__key__": str(n), field: image, "txt": b"t"} for n, image in enumerate(images)]
    return wds.DataPipeline(lambda: map(dict, samples))


def decoded(image, table=None, **options):
    stages = wp.bucket(table or wp.Buckets.exact(), 1), wp.decode_images(**options)
    ((sample,),) = source(image).compose(stages[0]).compose(stages[1])
    return sample


def pixels(sample):
    return sample["image"].permute(1, 2, 0).numpy()


def gradient(height, width):
    rows, columns = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return Image.fromarray((np.dstack([rows, columns, rows * columns]) * 255).astype(np.uint8))
