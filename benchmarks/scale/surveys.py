"""What a survey reads, alone and in a group."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist
import webdataset as wds

import pipeline as wp
from benchmarks import chains, data
from benchmarks.scale.process import in_fresh_process
from benchmarks.scale.store import serving
from benchmarks.timing import Row

RANKS = 4


def _has_caption(sample):
    return bool(sample["txt"])


def _survey(store, has_function, rank=0, meeting=None):
    samples = chains.reading(store.shards(1000), passes=None)
    samples = samples.compose(wds.select(_has_caption)) if has_function else samples
    if meeting is None:
        return wp.survey(samples)
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=RANKS)
    try:
        return wp.survey(samples, group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def _cost(store):
    counts = store.counts()
    return f"{counts['requests']:,} requests, {counts['bytes'] / 1e9:.2f} GB"


def survey():
    with serving(data.large_shard(), latency=0.03) as store, ThreadPoolExecutor(RANKS) as pool:
        for has_function in (True, False):
            alone, cost = in_fresh_process(_survey, store, has_function), _cost(store)
            with tempfile.TemporaryDirectory() as folder:
                ranks = [
                    pool.submit(
                        in_fresh_process, _survey, store, has_function, rank, f"{folder}/meeting"
                    )
                    for rank in range(RANKS)
                ]
                assert all(rank.result() == alone for rank in ranks)
            yield Row(
                f"`survey` on 500 KB samples, {'with' if has_function else 'without'} a function",
                f"{_cost(store)} for all of a group of {RANKS}",
                f"{cost} for one process",
            )
