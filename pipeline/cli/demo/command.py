"""`wds-pipeline demo`: streams some batches, and reports where the time went."""

import time
from argparse import Namespace
from collections import Counter
from contextlib import closing
from multiprocessing import active_children
from pathlib import Path
from tempfile import TemporaryDirectory

import webdataset as wds
from tqdm import tqdm

import pipeline as wp
from pipeline.base.errors import ArgumentError
from pipeline.cli.demo.costs import Costs, describe, private_bytes
from pipeline.cli.demo.data import write_demo_data
from pipeline.media import resize


def run(arguments: Namespace) -> None:
    buckets = wp.Buckets.preset(arguments.buckets)
    if arguments.url and arguments.keep:
        raise ArgumentError("--keep is for the generated dataset, so it cannot be used with a URL")
    with TemporaryDirectory() as scratch:
        url = arguments.url or arguments.keep or scratch
        if not arguments.url:
            if any(Path(url).glob("*.tar")):
                raise ArgumentError(f"{url} already holds shards. Pass it as the URL instead.")
            write_demo_data(Path(url))
            print(f"Wrote a small dataset to {url}")
        if arguments.steps:
            with closing(_loader(url, buckets, arguments)) as loader:
                _stream(loader, arguments.workers, arguments.rate)


def _loader(url: str, buckets: wp.Buckets, arguments: Namespace) -> wp.Loader:
    data = wds.DataPipeline(
        wp.shards(url, storage=arguments.storage),
        wp.split(),
        wp.read_tars(),
        wp.shuffle(500),
        wp.bucket(buckets, arguments.batch_size, sync=True),
        wp.decode_images(),
        wp.collate(fields=["image"]),
    )
    return wp.Loader(data, arguments.workers, arguments.steps, rank=0, world_size=1)


def _stream(loader: wp.Loader, workers: int, wanted_rate: int) -> None:
    # A worker's first batch includes filling its buffers, which says nothing of its later rate.
    first_batches = max(1, workers)
    warm_up = first_batches if len(loader) > first_batches else 0
    shapes, warm, others = Counter[tuple[int, ...]](), Costs.of(loader), set(active_children())
    started, most_held = time.perf_counter(), 0
    for step, batch in enumerate(tqdm(loader, unit="batch"), 1):
        shapes[tuple(batch["image"].shape)] += 1
        most_held = max(most_held, loader.stats()["held"])
        if step == warm_up:
            warm = Costs.of(loader)
    seconds, stats = time.perf_counter() - started, loader.stats()
    memory = [private_bytes(worker.pid) for worker in set(active_children()) - others]

    for shape, count in shapes.most_common():
        print(f"{count:5} batches of uint8 {list(shape)}")
    print(
        f"{stats['delivered']:,} images at {stats['delivered'] / seconds:,.0f} images/s with "
        f"{workers} worker(s), start-up included; mean crop {stats['mean_crop']:.1%}"
    )
    print(f"Resized by {resize.in_use()}\n")
    held = most_held // first_batches
    print(describe(warm, Costs.of(loader), wanted_rate, max(memory, default=0), held))
