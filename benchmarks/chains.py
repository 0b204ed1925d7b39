"""The pipelines that are compared."""

import io
from collections import defaultdict

import numpy as np
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp

TABLE = wp.Buckets.preset("pixart-512")
BATCH = 16


def stock_reading(urls):
    return wds.DataPipeline(wds.SimpleShardList(urls), wds.tarfile_to_samples())


def reading(urls, passes=1, **options):
    return wds.DataPipeline(wp.shards(urls, passes=passes, **options), wp.split(), wp.read_tars())


def bucketing(urls, passes=1, sync=False, table=TABLE, buffer=2000):
    samples = reading(urls, passes)
    survey = wp.survey(samples) if sync else None
    return samples.compose(wp.shuffle(buffer), wp.bucket(table, BATCH, sync=survey, buffer=buffer))


def whole_job(urls, **options):
    return bucketing(urls, **options).compose(wp.decode_images(), wp.collate())


def late_split(urls, buffer, global_batch_size=256, table=TABLE):
    return wds.DataPipeline(
        wp.shards(urls),
        wp.read_addresses(),
        wp.shuffle(buffer),
        wp.bucket(table, global_batch_size=global_batch_size),
        wp.split_batches(),
    )


def pillow_to_bucket(image):
    """What a careful user writes: one bicubic resize of the centre box that covers the bucket."""
    height, width = TABLE.nearest(height=image.height, width=image.width)
    scale = min(image.height / height, image.width / width)
    left, top = (image.width - width * scale) / 2, (image.height - height * scale) / 2
    box = (max(0, left), max(0, top), image.width - max(0, left), image.height - max(0, top))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return torch.from_numpy(np.array(image.resize((width, height), Image.BICUBIC, box))).permute(
        2, 0, 1
    )


def pillow_batches(samples):
    """Batches of one shape from samples whose `jpg` is bytes."""
    waiting = defaultdict(list)
    for sample in samples:
        image = pillow_to_bucket(Image.open(io.BytesIO(sample["jpg"])))
        waiting[image.shape].append((sample["__key__"], image))
        if len(waiting[image.shape]) == BATCH:
            yield _stacked(waiting.pop(image.shape))
    yield from map(_stacked, waiting.values())


def _stacked(pairs):
    keys, images = zip(*pairs, strict=True)
    return {"__key__": keys, "image": torch.stack(images)}
