"""Data and chains for pairs, plain batches, token packing and latents."""

import random

import numpy as np
import webdataset as wds
from PIL import Image

import pipeline as wp
from tests.support.data import (
    SHAPES,
    TABLE,
    encoded,
    image_bytes,
    samples_of,
    tar_bytes,
    write_index,
)

PAIR = {"image": "bicubic", "mask": "nearest"}


def png(values):
    return encoded(Image.fromarray(values), "PNG")


def write_samples(folder, counts, members_of):
    """`members_of(number, size)` gives a sample's fields. Returns the keys."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, keys = random.Random(0), []
    for shard, count in enumerate(counts):
        members = []
        for number in range(len(keys), len(keys) + count):
            keys.append(key := f"{folder.name}-{number}")
            fields = members_of(number, rng.choice(SHAPES)) | {"txt": key.encode()}
            members += [(f"{key}.{name}", data) for name, data in fields.items()]
        (folder / f"{shard:03}.tar").write_bytes(tar_bytes(members))
    return keys


def pair(number, size):
    """Its mask has half the size."""
    mask = np.random.default_rng(number).integers(0, 60000, (size[0] // 2, size[1] // 2), np.uint16)
    return {"jpg": image_bytes(*size), "mask.png": png(mask)}


def write_jobs(root):
    write_samples(root / "pairs", [9, 14, 7], pair)
    write_index(root / "pairs", "--size", "jpg")


def tokens(sample):
    height, width = wp.size_of(sample)
    return height * width // 128 + int(sample["__key__"][-1])


def job_chains(root, passes=None):
    def samples(name, *stages):
        return samples_of(root / name, *stages, passes=passes)

    def addresses(name, *stages):
        return wds.DataPipeline(wp.shards(root / name, passes=passes), wp.read_addresses(), *stages)

    pairs = wp.decode_images("random", fields=PAIR, flip=0.5)
    pack = wp.batch(40, tokens, buffer=5)
    return {
        "pairs": samples("pairs", wp.bucket(TABLE, 3, size="jpg"), pairs, wp.shuffle(2)),
        "late pairs": addresses(
            *("pairs", wp.bucket(TABLE, global_batch_size=6, size="jpg"), wp.split_batches()),
            *(wp.fetch(concurrency=4), pairs, wp.collate()),
        ),
        "random resized crops": samples(
            *("a", wp.decode_images("random", size=8, scale=(0.2, 1), flip=0.5), wp.shuffle(4)),
            *(wp.batch(3), wp.collate(), wp.shuffle(2)),
        ),
        "late batches": addresses(
            "a", wp.shuffle(5), wp.batch(6, drop_last=True), wp.split_batches(), wp.fetch()
        ),
        "packed": samples(
            *("a", wp.shuffle(4), wp.batch(15, tokens, buffer=4), wp.decode_images(size=TABLE)),
            *(wp.collate(stack=False), wp.shuffle(2)),
        ),
        "packed addresses": addresses("a", wp.split(), pack, wp.fetch(concurrency=4)),
        "split packed batches": addresses("a", pack, wp.split(), wp.fetch(concurrency=4)),
        "mix of packed batches": wds.DataPipeline(
            wp.mix({name: samples(name, pack) for name in "ab"}), wp.shuffle(2)
        ),
    }


JOB_CHAINS = (
    *("pairs", "late pairs", "random resized crops", "late batches", "packed", "packed addresses"),
    *("split packed batches", "mix of packed batches"),
)
