"""Small datasets in which every sample is distinct, and helpers to read and compare samples."""

import io
import json
import random
import tarfile
from functools import cache
from itertools import count, islice

import numpy as np
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from pipeline.cli.main import main

SHAPES = [(32, 32), (24, 48), (48, 24)]
TABLE = wp.Buckets([(16, 16), (12, 24), (24, 12)])


def encoded(image, format="JPEG", **options):
    output = io.BytesIO()
    image.save(output, format, **options)
    return output.getvalue()


@cache
def image_bytes(height, width, format="JPEG"):
    noise = np.random.default_rng(height * width).integers(0, 256, (height, width, 3), np.uint8)
    return encoded(Image.fromarray(noise), format)


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """Builds a tar from (name or TarInfo, data) pairs."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=format, encoding="utf-8") as archive:
        for name, data in members:
            header = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return output.getvalue()


def members_of(key, size, padding=0):
    facts = {"height": size[0], "width": size[1], "number": int(key.rpartition("-")[2])}
    yield f"{key}.jpg", image_bytes(*size)
    yield f"{key}.txt", f"caption of {key}".encode()
    yield f"{key}.json", json.dumps(facts).encode()
    if padding:
        yield f"{key}.bin", random.Random(key).randbytes(padding)


def write_shards(folder, counts, shapes=SHAPES, name="s", padding=0):
    """Writes a shard for each count, and returns all keys.

    `shapes` may be a function of the shard's number.
    """
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    keys = []
    for shard, samples in enumerate(counts):
        own = [f"{name}{shard}-{number}" for number in range(samples)]
        choices = shapes(shard) if callable(shapes) else shapes
        members = [m for key in own for m in members_of(key, rng.choice(choices), padding)]
        (folder / f"{shard:03}.tar").write_bytes(tar_bytes(members))
        keys += own
    return keys


def write_index(url, *options):
    assert main(["index", str(url), "--jobs", "1", *map(str, options)]) == 0


def write_records(path, count, name="r", shapes=SHAPES):
    """Writes a scepter-style list, with its images beside it. Returns the prompts."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = []
    for number in range(count):
        height, width = shapes[number % len(shapes)]
        (path.parent / f"{name}{number}.jpg").write_bytes(image_bytes(height, width))
        lines.append(f"{name}{number}.jpg#;#{width}#;#{height}#;#prompt {name}{number}\n")
    path.write_text("".join(lines))
    return [f"prompt {name}{number}" for number in range(count)]


RECORD_FIELDS = ["img_path", "width", "height", "prompt"]


def samples_of(urls, *stages, passes=None, by="rank", **options):
    return wds.DataPipeline(
        wp.shards(urls, passes=passes, **options), wp.split(by), wp.read_tars(), *stages
    )


def in_order(urls, storage=None, **options):
    source = wp.shards(urls, shuffle=False, passes=1, storage=storage)
    return wds.DataPipeline(source, wp.read_tars(interleave=1, **options))


def sized(sizes, name="s", **fields):
    """Returns a stock source whose samples each have an image, a `height` and a `width`."""

    def source():
        for number, (height, width) in zip(count(), sizes() if callable(sizes) else sizes):
            yield {
                "__key__": f"{name}{number}",
                "height": height,
                "width": width,
                "jpg": image_bytes(height, width),
                **fields,
            }

    return wds.DataPipeline(source)


def keys(items):
    """Returns the keys in samples, batches or collated batches, as one flat list."""
    found = []
    for item in items:
        own = keys(item) if isinstance(item, list) else item["__key__"]
        found += own if isinstance(own, list) else [own]
    return found


def note_later_passes(sample, rng):
    """Lets `fresh_keys` tell the two kinds of repeat apart after `collate`."""
    return sample | {"__later_pass__": sample.get("__repeat__") is True}


def fresh_keys(items):
    """Like `keys`, but leaves out the repeats that were made, rather than read in another pass."""
    found = []
    for item in items:
        if isinstance(item, list):
            found += fresh_keys(item)
        elif isinstance(item["__key__"], list):
            were_read = item.get("__later_pass__", [False] * len(item["__key__"]))
            marked = zip(item["__key__"], item["__repeat__"], were_read, strict=True)
            found += [key for key, is_repeat, was_read in marked if was_read or not is_repeat]
        elif item.get("__repeat__", True) is True:
            found.append(item["__key__"])
    return found


def take(items, n):
    return list(islice(items, n))


def members(sample):
    return {
        name: value
        for name, value in sample.items()
        if name not in ("__address__", "__batch__", "__url__")
    }


def plain(item):
    """Converts an item, including its tensors, to data that `==` can compare."""
    if isinstance(item, dict):
        return {name: plain(value) for name, value in members(item).items()}
    if isinstance(item, (list, tuple)):
        return [plain(value) for value in item]
    if not torch.is_tensor(item):
        return item
    has_numpy_type = item.dtype != torch.bfloat16
    return tuple(item.shape), (item if has_numpy_type else item.float()).numpy().tobytes()


def assert_balanced(loader):
    stats = loader.stats()
    outgoing = stats["delivered"] + sum(stats["dropped"].values()) + stats["held"]
    assert stats["read"] + stats["repeated"] == outgoing, stats
    return stats


def ranks(data, world_size, **options):
    return [wp.Loader(data, rank=r, world_size=world_size, **options) for r in range(world_size)]


def special(name, kind, target=""):
    header = tarfile.TarInfo(name)
    header.type, header.linkname = kind, target
    return header, b""
