"""Data and chains for pairs, plain batches, token packing and latents."""

import io
import random

import numpy as np
import safetensors.torch
import torch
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
from tests.support.layouts import jsonl, write_kohya

PAIR = {"image": "bicubic", "mask": "nearest"}


def source(samples, *stages):
    """Returns a stock source of these samples, each with its position as its key."""
    keyed = [{"__key__": str(number), **sample} for number, sample in enumerate(samples)]
    return wds.DataPipeline(lambda: map(dict, keyed), *stages)


def png(values):
    return encoded(Image.fromarray(values), "PNG")


def write_samples(folder, counts, members_of):
    """Writes shards, and returns the keys. `members_of(number, size)` makes a sample's members."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    keys = []
    for shard, count in enumerate(counts):
        members = []
        for number in range(len(keys), len(keys) + count):
            key = f"{folder.name}-{number}"
            keys.append(key)
            fields = members_of(number, rng.choice(SHAPES)) | {"txt": key.encode()}
            members += [(f"{key}.{name}", data) for name, data in fields.items()]
        (folder / f"{shard:03}.tar").write_bytes(tar_bytes(members))
    return keys


def pair(number, size):
    """Returns an image, and a mask of half its height and width."""
    mask = np.random.default_rng(number).integers(0, 60000, (size[0] // 2, size[1] // 2), np.uint16)
    return {"jpg": image_bytes(*size), "mask.png": png(mask)}


def write_loose_pairs(folder, count):
    """Writes loose images and masks, and a record list. Returns a chain that yields the list."""
    lines = ["image,mask,height,width"]
    for number in range(count):
        for name, data in pair(number, (24, 48)).items():
            (folder / f"{number}.{name}").write_bytes(data)
        lines.append(f"{number}.jpg,{number}.mask.png,24,48")
    (folder / "list.csv").write_text("\n".join(lines))
    return wds.DataPipeline(wp.shards(folder / "list.csv", passes=1))


def saved(save, *arguments, **named):
    file = io.BytesIO()
    save(file, *arguments, **named)
    return file.getvalue()


def npy(array):
    return saved(np.save, array)


def pt(value, **options):
    return saved(lambda file: torch.save(value, file, **options))


def latent(number, size):
    """Returns a latent whose sides are an eighth of `size`, and a text embedding."""
    values = np.full((4, size[0] // 8, size[1] // 8), number, np.float16)
    text = {"embedding": torch.full((7, 8), number, dtype=torch.bfloat16)}
    return {"latent.npy": npy(values), "text.safetensors": safetensors.torch.save(text)}


def write_jobs(root):
    write_samples(root / "latents", [9, 14, 7], latent)
    write_index(root / "latents", "--size", "latent.npy")
    write_samples(root / "pairs", [9, 14, 7], pair)
    write_index(root / "pairs", "--size", "jpg")
    write_loose_pairs(root / "pairs", 11)
    rows = [{"refs": [f"{n}.jpg" for n in range(number % 3)]} for number in range(11)]
    (root / "pairs/lists.jsonl").write_text(jsonl(*rows))
    write_kohya(root / "kohya")


def tokens(sample):
    height, width = wp.size_of(sample)
    return height * width // 128 + int(sample["__key__"][-1])


def job_chains(root, passes=None):
    def samples(name, *stages):
        return samples_of(root / name, *stages, passes=passes)

    def addresses(name, *stages):
        return wds.DataPipeline(wp.shards(root / name, passes=passes), wp.read_addresses(), *stages)

    pairs = wp.decode_images("random", fields=PAIR, flip=0.5)
    kohya = wp.files(root / "kohya/img", passes=passes, kohya_repeats=True)
    scores = wp.join(root / "scores/{shard}.parquet", missing="drop")
    pack = wp.batch(40, tokens, buffer=5)
    exact = wp.Buckets.exact()
    size = {"size": "latent.npy"}
    tensors = wp.decode_tensors()
    survey = wp.survey(samples("latents"), 60, **size)
    return {
        "latents": samples(
            "latents", wp.bucket(exact, 3, survey, 12, **size), tensors, wp.collate()
        ),
        "latents in buffers": samples(
            "latents",
            tensors,
            wp.shuffle(4),
            wp.bucket(exact, 2, **size),
            wp.collate(),
            wp.shuffle(2),
        ),
        "late latents": addresses(
            "latents",
            wp.bucket(exact, global_batch_size=6, **size),
            wp.split_batches(),
            wp.fetch(concurrency=4),
            tensors,
        ),
        "pairs": samples("pairs", wp.bucket(TABLE, 3, size="jpg"), pairs, wp.shuffle(2)),
        "late pairs": addresses(
            "pairs",
            wp.bucket(TABLE, global_batch_size=6, size="jpg"),
            wp.split_batches(),
            wp.fetch(concurrency=4),
            pairs,
            wp.collate(),
        ),
        "loose pairs": wds.DataPipeline(
            wp.shards(root / "pairs/list.csv", passes=passes),
            wp.split(),
            wp.read_records(),
            wp.fetch(["image", "mask"], concurrency=2),
            wp.shuffle(3),
            wp.batch(2),
            pairs,
        ),
        "random resized crops": samples(
            "a",
            wp.decode_images("random", size=8, scale=(0.2, 1), flip=0.5),
            wp.shuffle(4),
            wp.batch(3),
            wp.collate(),
            wp.shuffle(2),
        ),
        "late batches": addresses(
            "a", wp.shuffle(5), wp.batch(6, drop_last=True), wp.split_batches(), wp.fetch()
        ),
        "packed": samples(
            "a",
            wp.shuffle(4),
            wp.batch(15, tokens, buffer=4),
            wp.decode_images(size=TABLE),
            wp.collate(stack=False),
            wp.shuffle(2),
        ),
        "files": wds.DataPipeline(
            kohya,
            wp.split(),
            wp.shuffle(3),
            wp.fetch(concurrency=2),
            wp.bucket(TABLE, 2),
            wp.decode_images("random"),
            wp.collate(["image", "txt"]),
            wp.shuffle(2),
        ),
        "late files": wds.DataPipeline(
            kohya, wp.batch(4, drop_last=True), wp.split_batches(), wp.fetch(concurrency=2)
        ),
        "parquet": wds.DataPipeline(
            wp.shards(root / "hub", passes=passes),
            wp.split(),
            wp.read_records(),
            wp.shuffle(9, max_bytes=5000),
            wp.bucket(TABLE, 2),
            wp.decode_images("random"),
        ),
        "joined samples": samples(
            "a",
            wp.shuffle(4),
            scores,
            wp.join(root / "scores/{shard}.tar"),
            wp.shuffle(4),
            wp.batch(2),
            wp.join(root / "scores/all.csv", fields={"new": "txt"}, missing="keep"),
            wp.shuffle(2),
        ),
        "late join": addresses(
            "a",
            scores,
            wp.shuffle(5),
            wp.bucket(TABLE, global_batch_size=4, drop_last=True),
            wp.split_batches(),
            wp.join(root / "scores/{shard}.tar"),
            wp.fetch(concurrency=4),
        ),
        "joined folder": samples(
            "a", wp.shuffle(3), wp.join(root / "notes", missing="drop"), wp.shuffle(4), wp.batch(2)
        ),
        "late joined folder": addresses(
            "a",
            wp.bucket(TABLE, global_batch_size=4, drop_last=True),
            wp.split_batches(),
            wp.join(root / "notes", missing="drop"),
            wp.fetch(concurrency=4),
        ),
        "lists of files": wds.DataPipeline(
            wp.shards(root / "pairs/lists.jsonl", passes=passes),
            wp.split(),
            wp.read_records(),
            wp.fetch("refs", concurrency=2),
            wp.shuffle(3),
        ),
        "packed addresses": addresses("a", wp.split(), pack, wp.fetch(concurrency=4)),
        "split packed batches": addresses("a", pack, wp.split(), wp.fetch(concurrency=4)),
        "mix of packed batches": wds.DataPipeline(
            wp.mix({name: samples(name, pack) for name in "ab"}), wp.shuffle(2)
        ),
    }


JOB_CHAINS = (
    "pairs",
    "late pairs",
    "random resized crops",
    "late batches",
    "packed",
    "packed addresses",
    "split packed batches",
    "mix of packed batches",
    "loose pairs",
    "latents",
    "latents in buffers",
    "late latents",
    "files",
    "late files",
    "parquet",
    "joined samples",
    "late join",
    "joined folder",
    "late joined folder",
    "lists of files",
)
