"""S3 behind a proxy that adds 30 ms to each request and caps a connection at 40 MB/s."""

import multiprocessing
import tempfile
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import s3fs
import webdataset as wds

import pipeline as wp
from benchmarks import chains, data
from benchmarks.timing import rate, versus
from tests.support.s3 import running_s3, storage_at
from tests.support.servers import Proxy


def _serve(target_port, channel):
    with Proxy(target_port, latency=0.03, bytes_per_second=40e6) as proxy:
        channel.send(proxy.port)
        channel.recv()


@contextmanager
def distant(urls):
    """Yields the shards' S3 URLs and their storage options. The proxy runs in its own process."""
    with tempfile.TemporaryDirectory() as folder, running_s3(folder) as s3:
        bucket = s3.new_bucket(Path(urls[0]).parent)
        ours, theirs = multiprocessing.Pipe()
        proxy = multiprocessing.get_context("spawn").Process(target=_serve, args=(s3.port, theirs))
        proxy.start()
        try:
            yield [f"{bucket}/{Path(url).name}" for url in urls], storage_at(ours.recv())
        finally:
            proxy.kill()


def s3():
    with distant(data.photos()) as (urls, storage):
        files = s3fs.S3FileSystem(**storage)
        wds.gopen_schemes["s3"] = lambda url, *_, **__: files.open(url)
        yield versus(
            "One worker reading S3, against stock on one s3fs stream",
            lambda: rate(chains.reading(urls, storage=storage)),
            lambda: rate(chains.stock_reading(urls[:2])),
            rounds=3,
        )


def fetch():
    with distant(data.small()) as (urls, storage):
        files = s3fs.S3FileSystem(**storage)
        addresses = wds.DataPipeline(wp.shards(urls, storage=storage), wp.read_addresses())

        def one_by_one():
            for sample in islice(addresses, 100):
                _, offset, length, _ = sample["__address__"]
                yield files.cat_file(sample["__url__"], start=offset, end=offset + length)

        yield versus(
            "fetch at 30 ms latency, against one-by-one s3fs reads",
            lambda: rate(islice(addresses.compose(wp.fetch()), 1500), skip=1),
            lambda: rate(one_by_one(), skip=1),
            rounds=3,
        )
