"""Single readers of a cluster of 1,024 ranks with 8 workers each."""

import random
import time
from itertools import islice

import webdataset as wds

import pipeline as wp
from benchmarks import data
from benchmarks.scale.store import serving
from benchmarks.timing import Row
from pipeline.chain.position import Position
from tests.support.readers import reader_at


def _some_readers(count):
    rng = random.Random(0)
    return [Position(rng.randrange(1024), 1024, 8, rng.randrange(8), 8) for _ in range(count)]


def start():
    urls = [f"s3://bucket/{number:05}.tar" for number in range(20)]
    seconds = []
    for position in _some_readers(5):
        started, shards = time.perf_counter(), wds.DataPipeline(wp.shards(urls), wp.split())
        list(islice(reader_at(shards, position), 4))
        seconds.append(time.perf_counter() - started)
    yield Row("Start with 20 shards and 8,192 readers", f"{max(seconds):.3f} s", "the slowest of 5")


def _read_per_delivered(store, shards, readers):
    """Returns the bytes read for each byte delivered, and the mean samples of a reader."""
    source = wp.shards(store.shards(shards), passes=1)
    chain, delivered, samples = wds.DataPipeline(source, wp.split(), wp.read_tars()), 0, 0
    store.counts()
    for position in _some_readers(readers):
        for sample in reader_at(chain, position):
            delivered += sum(len(value) for value in sample.values() if isinstance(value, bytes))
            samples += 1
    return store.counts()["bytes"] / delivered, samples / readers


def byte_ranges():
    """Only the members' data counts as delivered. Their headers do not."""
    cases = {
        "20 KB": (data.long_shard(), (1000, 100, 20)),
        "500 KB": (data.large_shard(), (1000, 100)),
    }
    for size, (path, counts) in cases.items():
        with serving(path) as store:
            for shards in counts:
                cut, samples = _read_per_delivered(store, shards, 40)
                yield Row(
                    f"Bytes read per byte delivered, {size} samples, {shards:,} shards",
                    f"{cut:.2f}",
                    f"{samples:.0f} samples a reader",
                )
