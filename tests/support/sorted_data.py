"""Datasets whose shapes are not mixed on disk, and how a synchronised chain copes with them."""

import io
import random
import struct
import tarfile
from collections import Counter
from itertools import islice
from typing import NamedTuple

import webdataset as wds

import pipeline as wp
from tests.support.data import assert_balanced

SDXL = wp.Buckets.preset("sdxl")
LANDSCAPE = (768, 1344)
PORTRAIT = (1344, 768)
SIX_SHAPES = [(640, 1536), LANDSCAPE, (896, 1152), (1024, 1024), (1152, 896), PORTRAIT]


def photo_sizes(seed):
    """Yields the shapes of cameras and screens. One in five is a random shape."""
    rng = random.Random(seed)
    aspects = (1, 3 / 4, 2 / 3, 9 / 16, 4 / 3, 3 / 2, 16 / 9, 5 / 4)
    while True:
        (aspect,) = rng.choices(aspects, (20, 20, 22, 12, 9, 10, 3, 4))
        aspect = rng.lognormvariate(-0.1, 0.45) if rng.random() < 0.2 else aspect
        yield round(1200 * aspect), 1200


def png_header(height, width):
    """Returns enough of a PNG for its size to be found. It cannot be decoded."""
    chunks = struct.pack(">I4sII5B4x", 13, b"IHDR", width, height, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunks
        + struct.pack(">I4s4x", 0, b"IDAT")
        + b"\0\0\0\0IEND\xaeB`\x82"
    )


def write_tars(folder, shards, image=png_header, suffix=".tar"):
    """Writes a tar for each list of sizes. A key is `<shard>-<place>`. Returns all the sizes."""
    folder.mkdir(parents=True, exist_ok=True)
    mode = "w" if suffix == ".tar" else "w:gz"
    for shard, sizes in enumerate(shards):
        with tarfile.open(folder / f"{shard:04}{suffix}", mode) as archive:
            for place, size in enumerate(sizes):
                data = image(*size)
                header = tarfile.TarInfo(f"{shard}-{place}.png")
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
    return [size for sizes in shards for size in sizes]


def write_list(path, sizes):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [f"{path.stem}/{n}.jpg,{height},{width}\n" for n, (height, width) in enumerate(sizes)]
    path.write_text("path,height,width\n" + "".join(rows))
    return sizes


def tars_in(folder, **split):
    return wds.DataPipeline(wp.shards(folder), wp.split(**split), wp.read_tars())


def one_shape_a_shard(folder, samples=5000):
    return tars_in(folder), write_tars(folder, [[size] * samples for size in SIX_SHAPES * 2])


def sorted_within_shards(folder, shards=130, samples=100):
    shard = [LANDSCAPE] * (samples * 6 // 10) + [PORTRAIT] * (samples * 4 // 10)
    return tars_in(folder), write_tars(folder, [shard] * shards)


def sorted_across_shards(folder, samples=200_000):
    sizes = sorted(islice(photo_sizes(0), samples))
    write_tars(folder, [sizes[start : start + 1000] for start in range(0, samples, 1000)])
    return tars_in(folder), sizes


def one_sorted_list(folder, samples=10_000):
    sizes = [LANDSCAPE] * (samples * 6 // 10) + [PORTRAIT] * (samples * 4 // 10)
    source = wp.shards(folder / "list.csv")
    return wds.DataPipeline(source, wp.split(), wp.read_records()), write_list(
        folder / "list.csv", sizes
    )


def index_grouped_by_shape(folder, more_lists=6):
    """Each shape has its own list of record lists, and the shapes differ in how many."""
    sizes = []
    for shape, size in enumerate(SIX_SHAPES):
        names = [f"{shape}-{number}.csv" for number in range(2 + more_lists * shape)]
        for name in names:
            sizes += write_list(folder / name, [size] * 500)
        (folder / f"{shape}.txt").write_text("\n".join(names))
    lists = ", ".join(f'"{shape}.txt"' for shape in range(len(SIX_SHAPES)))
    (folder / "root.json").write_text(f'{{"index_level": 3, "list": [{lists}]}}')
    source = wp.walk_index(folder / "root.json")
    return wds.DataPipeline(source, wp.split(), wp.read_records()), sizes


def synchronised(samples, table=SDXL, **options):
    return samples.compose(wp.shuffle(2000), wp.bucket(table, 16, **{"sync": True} | options))


class Outcome(NamedTuple):
    """The shares are those of the worst rank."""

    dropped: float  # of the samples read
    repeated: float  # of the samples delivered
    share_error: (
        float  # the most that a shape's share of the deliveries is off its share of the data
    )
    differing_steps: int


def outcome_of(data, sizes, steps, world_size=2, table=SDXL):
    """Runs the first two ranks."""
    nearest = {size: table.nearest(height=size[0], width=size[1]) for size in set(sizes)}
    in_data = Counter(map(nearest.get, sizes))
    dropped = []
    repeated = []
    errors = []
    buckets = []
    for rank in range(2):
        loader = wp.Loader(data, steps=steps, rank=rank, world_size=world_size)
        delivered = Counter()
        order = []
        for batch in loader:
            order.append(batch[0]["__bucket__"])
            delivered.update(nearest[wp.size_of(sample)] for sample in batch)
        stats = assert_balanced(loader)
        dropped.append(sum(stats["dropped"].values()) / stats["read"])
        repeated.append(stats["repeated"] / stats["delivered"])
        errors += [
            abs(delivered[s] / delivered.total() - n / len(sizes)) for s, n in in_data.items()
        ]
        buckets.append(order)
    differing = sum(one != other for one, other in zip(*buckets, strict=True))
    return Outcome(max(dropped), max(repeated), max(errors), differing)
