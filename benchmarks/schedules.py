"""How many samples `sync=` moves or repeats, for each kind of table, on well-mixed sizes."""

import random
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import webdataset as wds

import pipeline as wp
from benchmarks.quality import stated_size, web_sizes
from benchmarks.timing import Row

SDXL = wp.Buckets.preset("sdxl")
LEVELS = [wp.Buckets.preset(f"pixart-{side}") for side in (256, 512, 1024)]
CLIP_SHAPES = wp.Buckets([(480, 832), (544, 720), (624, 624), (720, 544), (832, 480)])
LENGTHS = {17: 8, 33: 4, 49: 2, 81: 1}  # with their batch sizes


def large_images(seed):
    for sample in web_sizes(seed):
        yield sample | {"size": tuple(2 * side for side in sample["size"])}


def latents(seed):
    for sample in large_images(seed):
        yield {"__key__": sample["__key__"], "npy": b"", "size": sample["size"]}


def images_of_all_sizes(seed):
    """Yields images of 0.12 to 5 megapixels, spread evenly on a logarithmic scale."""
    rng = random.Random(seed)
    for sample in web_sizes(seed):
        height, width = sample["size"]
        scale = (120_000 * 42 ** rng.random() / (height * width)) ** 0.5
        yield sample | {"size": (round(height * scale), round(width * scale))}


def clips(seed):
    """Yields clips that are mostly 16:9, with at least 17 frames and a median of 70."""
    rng = random.Random(seed)
    shapes = ((720, 1280), (1080, 1920), (1280, 720), (960, 1280), (1080, 1080), (800, 1920))
    for sample in web_sizes(seed):
        (shape,) = rng.choices(shapes, (35, 30, 20, 7, 5, 3))
        frames = 17 + int(rng.lognormvariate(3.97, 0.9))
        yield {"__key__": sample["__key__"], "mp4": b"", "size": (frames, *shape)}


@cache
def _level(bucket):
    return next(at for at, table in enumerate(LEVELS) if bucket in table.sizes)


class Case(NamedTuple):
    source: object
    table: wp.Buckets
    batch_size: object
    options: dict
    part: str = ""  # what the table groups buckets by, if anything: "level" or "length"
    part_of: object = len  # maps a bucket to that group


CASES = {
    "`max_crop=0.3`, buffer 2,000": Case(large_images, SDXL, 16, {"max_crop": 0.3, "buffer": 2000}),
    "Latents, buffer 2,000": Case(latents, SDXL, 16, {"buffer": 2000}),
    "Three resolutions, batches of 64, 16 and 4, buffer 4,000": Case(
        images_of_all_sizes,
        wp.Buckets.levels(LEVELS),
        lambda bucket: (64, 16, 4)[_level(bucket)],
        {"buffer": 4000},
        "level",
        _level,
    ),
    "Four lengths, batches of 8 to 1, buffer 500": Case(
        clips,
        CLIP_SHAPES.with_frames(LENGTHS),
        lambda bucket: LENGTHS[bucket[0]],
        {"buffer": 500},
        "length",
        lambda bucket: bucket[0],
    ),
}


def chain(case, seed=0):
    """Surveys different samples from those that the run buckets."""
    survey = wp.survey(wds.DataPipeline(partial(case.source, -1 - seed)), size=stated_size)
    stage = wp.bucket(case.table, case.batch_size, survey, size=stated_size, **case.options)
    return wds.DataPipeline(partial(case.source, seed), stage)


def shares(case, samples, seed=0):
    """Counts over the second half of a run. A repeat does not count as being in its own bucket."""
    counts = dict.fromkeys(["bucket", "part", "repeats", "enlarged"], 0)
    run = (sample for batch in chain(case, seed) for sample in batch)
    for sample in islice(run, samples // 2, samples):
        *frames, height, width = sample["size"]
        own = case.table.nearest(height=height, width=width, frames=frames[0] if frames else 1)
        given = sample["__bucket__"]
        if "__repeat__" in sample:
            counts["repeats"] += 1
        elif case.part_of(own) == case.part_of(given):
            counts["part"] += 1
            if own == given:
                counts["bucket"] += 1
        is_enlarged = given[-2] > height or given[-1] > width
        if is_enlarged and own[-2] <= height and own[-1] <= width:
            counts["enlarged"] += 1
    return {name: count / (samples - samples // 2) for name, count in counts.items()}


def schedules():
    for work, case in CASES.items():
        runs = [shares(case, 400_000, seed) for seed in range(3)]
        mean = {name: sum(run[name] for run in runs) / len(runs) for name in runs[0]}
        part = f"; {mean['part']:.1%} in own {case.part}" if case.part else ""
        detail = f"{mean['repeats']:.1%} repeats, {mean['enlarged']:.1%} enlarged by a move"
        yield Row(work, f"{mean['bucket']:.1%} in own bucket{part}", detail)
