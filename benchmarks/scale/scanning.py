"""Shuffling addresses from a scan, against shuffling samples."""

import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import webdataset as wds

import pipeline as wp
from benchmarks import data
from benchmarks.scale.process import medians, megabytes
from benchmarks.scale.store import serving
from benchmarks.timing import Row
from tests.support.data import keys, write_shards

SDXL = wp.Buckets.preset("sdxl")


def _batches(urls, scan, table, batch_size, interleave=4):
    """Returns the README's chain up to decoding. With `scan`, it shuffles addresses."""
    reading = wp.read_addresses(scan=True, interleave=interleave) if scan else wp.read_tars()
    samples = wds.DataPipeline(wp.shards(urls), wp.split(), reading)
    batches = samples.compose(
        wp.shuffle(32_000 if scan else 2000), wp.bucket(table, batch_size, sync=True)
    )
    return batches.compose(wp.fetch()) if scan else batches


def _added_megabytes(chain):
    """Runs the chain without workers, so the figure includes the trainer's copy of the state."""
    torch.set_num_threads(1)
    before, started = megabytes("VmRSS"), time.perf_counter()
    batches = iter(wp.Loader(chain))
    next(batches)
    seconds = time.perf_counter() - started
    for _ in islice(batches, 100):
        pass
    return megabytes() - before, seconds


def memory():
    with serving(data.large_shard(), latency=0.03) as store:
        chains = [
            _batches(store.shards(1000), scan, SDXL, 16, interleave=32).compose(
                wp.decode_images(), wp.collate()
            )
            for scan in (True, False)
        ]
        (ours, seconds), (other, _) = (medians(_added_megabytes, chain) for chain in chains)
    yield Row(
        "Memory added to a worker by the README's chain, scanning, with a buffer of 32,000",
        f"{ours:,.0f} MB",
        f"against {other:,.0f} MB with `read_tars` and 2,000; {seconds:.0f} s to the first batch",
    )


def _mixedness(folder, scan):
    """Returns the mean classes in a global batch, and how far shards keep their order."""
    chain = _batches(folder, scan, wp.Buckets([(32, 32)]), 32)
    loaders = [wp.Loader(chain, steps=1000, rank=rank, world_size=4) for rank in range(4)]
    steps = [keys(batches) for batches in zip(*loaders, strict=True)]
    shards, places = np.array([[key[1:].split("-") for key in step] for step in steps], int).T
    classes = np.mean([len(set(batch)) for batch in shards.T])
    shards, places = shards.T.ravel(), places.T.ravel()
    within = [places[shards == shard] for shard in set(shards)]
    return classes, np.mean([np.corrcoef(own, range(len(own)))[0, 1] for own in within])


def shuffling():
    with tempfile.TemporaryDirectory() as folder:
        write_shards(Path(folder), [1000] * 128, shapes=[(32, 32)])
        ours, other = (_mixedness(folder, scan) for scan in (True, False))
    yield Row(
        "128 one-class shards of 1,000, 4 ranks, batch 32, scanning, with a buffer of 32,000",
        "{:.1f} classes in a global batch; order correlates at {:.2f}".format(*ours),
        "against {:.1f} and {:.2f} with `read_tars` and 2,000; perfect is 81".format(*other),
    )
