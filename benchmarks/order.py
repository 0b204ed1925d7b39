"""How `sync=` copes with data that is sorted on disk, and what slices cost."""

import math
import random
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import webdataset as wds

import pipeline as wp
from benchmarks import data
from benchmarks.scale.store import serving
from benchmarks.timing import Row, paired, rate, versus
from pipeline.base.sample import IN_SLICES
from pipeline.chain.position import Position
from pipeline.stages.bucketing.modes import synced
from tests.support import sorted_data
from tests.support.data import keys, ranks
from tests.support.readers import decisions_of, reader_at

CASES = {
    "One shape a shard: 12 shards of 5,000": sorted_data.one_shape_a_shard,
    "Sorted within each shard: 130 shards of 100": sorted_data.sorted_within_shards,
    "200,000 photo-like sizes, sorted across 200 shards": sorted_data.sorted_across_shards,
    "One sorted list of 10,000": sorted_data.one_sorted_list,
    "An index of 102 lists, grouped by shape": sorted_data.index_grouped_by_shape,
}


def sorted_shapes():
    for name, write in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            samples, sizes = write(Path(folder))
            outcome = sorted_data.outcome_of(sorted_data.synchronised(samples), sizes, steps=3000)
        yield Row(
            name,
            f"{outcome.dropped:.1%} dropped, {outcome.repeated:.1%} repeated",
            f"shares off by up to {100 * outcome.share_error:.1f} points; "
            f"ranks differ at {outcome.differing_steps} steps",
        )


def _classes(folder, **split):
    chain = sorted_data.tars_in(folder, **split).compose(wp.shuffle(2000), wp.batch(32))
    steps = zip(*ranks(chain, 4, steps=1000), strict=True)
    return np.mean([len({key.partition("-")[0] for key in keys(step)}) for step in steps])


def _dealing():
    """Returns the seconds for each slice of one reader's first pass, including its start."""
    urls = [f"s3://bucket/{number:06}.tar" for number in range(100_000)]
    source = wp.shards(urls, passes=1)
    chain = wds.DataPipeline(source, wp.split())
    _ = source.leaves  # the trainer lists the shards, once for all its workers
    decisions = {"shards": {"usual": 63, "others": {}, "cut": IN_SLICES}}  # 1,000 samples a shard
    started = time.perf_counter()
    slices = sum(1 for _ in reader_at(chain, Position(777, 1024, 8, 3, 8), decisions))
    return (time.perf_counter() - started) / slices


def _requests_per_slice(path):
    with serving(path) as store:
        chain = sorted_data.tars_in(store.shards(100_000), slice_samples=16)
        samples = reader_at(chain, Position(777, 1024, 8, 3, 8), decisions_of(chain))
        store.counts()
        read = list(islice(samples, 3200))
        slices = len({id(sample["__address__"][0]) for sample in read})
        stored = sum(sample["__address__"][2] for sample in read)
        counts = store.counts()
        return counts["requests"] / slices, counts["bytes"] / stored


def _reading(count=1, **split):
    """Times one pass by this many readers, one after the other."""
    chain = wds.DataPipeline(wp.shards(data.small(), passes=1), wp.split(**split), wp.read_tars())
    decisions = decisions_of(chain)
    positions = [Position(rank, count) for rank in range(count)]
    return lambda: rate(s for at in positions for s in reader_at(chain, at, decisions))


def slices():
    with tempfile.TemporaryDirectory() as folder:
        sorted_data.write_tars(Path(folder), [[(32, 32)] * 1000] * 128)
        sliced, whole = _classes(folder, slice_samples=16), _classes(folder)
    yield Row(
        "Classes in a global batch: 128 one-class shards on 4 ranks, `slice_samples=16`",
        f"{sliced:.1f}",
        f"against {whole:.1f} from whole shards; perfect is 81",
    )
    seconds = _dealing()
    yield Row(
        "Dealing slices of 16 to one of 8,192 readers, from 100,000 shards",
        f"{1e6 * seconds / 16:.0f} us a sample",
        "over one pass, with its start",
    )
    for size, path in (("20 KB", data.long_shard()), ("500 KB", data.large_shard())):
        requests, read = _requests_per_slice(path)
        yield Row(
            f"A remote slice of {size} samples, from 100,000 shards",
            f"{requests:.1f} requests",
            f"{read:.2f} bytes read for each byte of its samples",
        )
    for count in (1, 4):
        work = f"20 KB samples from disk in slices of 16, against whole shards, {count} reader(s)"
        yield versus(work, _reading(count, slice_samples=16), _reading(count), rounds=15)


def _random_sizes(steps):
    rng = random.Random(0)
    while True:
        yield 256 + 8 * rng.randrange(steps), 256 + 8 * rng.randrange(steps)


def _batches_a_second(steps, buffer):
    def sizes():
        for key, size in enumerate(_random_sizes(steps)):
            yield {"__key__": str(key), "png": sorted_data.png_header(*size)}

    samples = wds.DataPipeline(sizes)
    table = wp.Buckets.no_upscale(1024, step=8)
    stage = wp.bucket(table, 16, wp.survey(samples, n=30_000), buffer)
    # With the small buffer, the run would soon raise for dropping so much. Let it go on.
    with mock.patch.object(synced, "FORGIVEN", math.inf):
        return rate(wp.Loader(samples.compose(stage), steps=4000), skip=1000)


def many_shapes():
    for buffer in (None, 2000):
        with_few, with_many = (partial(_batches_a_second, steps, buffer) for steps in (17, 55))
        ratio, few, many = paired(with_few, with_many, rounds=3)
        yield Row(
            f"A batch under `sync=` and `no_upscale`, 3,025 shapes against 289, buffer={buffer}",
            f"{ratio:.1f}x the time",
            f"{1e3 / many:.2f} against {1e3 / few:.2f} ms",
        )
