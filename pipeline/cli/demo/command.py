"""`wds-pipeline demo`."""

import time
from argparse import Namespace
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import webdataset as wds
from tqdm import tqdm

import pipeline as wp
from pipeline.cli.demo.data import write_demo_data
from pipeline.core.errors import ArgumentError
from pipeline.formats import resize


def run(arguments: Namespace) -> None:
    buckets = wp.Buckets.preset(arguments.buckets)
    if arguments.url and arguments.keep:
        raise ArgumentError("--keep is for the generated dataset, so it takes no URL")
    with TemporaryDirectory() as scratch:
        url = arguments.url or arguments.keep or scratch
        if not arguments.url:
            if any(Path(url).glob("*.tar")):
                raise ArgumentError(f"{url} holds shards already. Give it as the URL instead.")
            write_demo_data(Path(url))
            print(f"Wrote a small dataset to {url}")
        if arguments.steps:
            _stream(url, buckets, arguments)


def _stream(url: str, buckets: wp.Buckets, arguments: Namespace) -> None:
    samples = wds.DataPipeline(
        wp.shards(url, storage=arguments.storage), wp.split(), wp.read_tars()
    )
    data = samples.compose(
        wp.shuffle(500),
        wp.bucket(buckets, arguments.batch_size, sync=wp.survey(samples, n=1024)),
        wp.decode_images(),
        wp.collate(fields=["image"]),
    )
    loader = wp.Loader(data, arguments.workers, arguments.steps, rank=0, world_size=1)
    started = time.perf_counter()
    shapes = Counter(tuple(batch["image"].shape) for batch in tqdm(loader, unit="batch"))
    seconds, stats = time.perf_counter() - started, loader.stats()
    loader.close()
    for shape, count in shapes.most_common():
        print(f"{count:5} batches of uint8 {list(shape)}")
    print(
        f"{stats['delivered']:,} images at {stats['delivered'] / seconds:,.0f} images/s with "
        f"{arguments.workers} workers; mean crop {stats['mean_crop']:.1%}"
    )
    print(f"Resized by {resize.in_use()}")
