"""Reading, bucketing and mixing from local shards, on one core."""

from itertools import islice
from statistics import median

import webdataset as wds

import pipeline as wp
from benchmarks import chains, data
from benchmarks.timing import Row, overhead, rate, versus


def _stock(urls):
    return lambda: rate(chains.stock_reading(urls))


def read():
    # Python's tarfile parses a pax header slowly, so stock gains more than we do from omitting it.
    for work, urls, stock_shards in (
        ("Read 20 KB samples, with a pax header on each member", data.small(), 2),
        ("Read 20 KB samples, without pax headers", data.small_without_pax(), 2),
        ("Read 450 KB samples", data.photos(), 8),
    ):
        yield versus(
            work, lambda urls=urls: rate(chains.reading(urls)), _stock(urls[:stock_shards])
        )


def bucket():
    urls = data.small()
    for sync in (False, True):
        chain = chains.bucketing(urls, passes=1, sync=sync)
        work = f"Read, shuffle and bucket 20 KB samples{', with sync=' * sync}"
        yield versus(work, lambda chain=chain: rate(chain, len), _stock(urls[:2]))


def mix():
    urls = data.small()
    one = chains.reading(urls, passes=None)
    hundred = wds.DataPipeline(
        wp.mix({str(n): one for n in range(100)}, {str(n): n + 1 for n in range(100)})
    )

    def steady(chain):
        rate(islice(samples := iter(chain), 20_000))
        return lambda: rate(islice(samples, 4000))

    yield overhead("Mixing 100 sources, on top of reading one", steady(hundred), steady(one))


def late():
    chain = chains.late_split(data.small(), 10_000)

    def ours():
        # Run as one of 64 ranks, so that most of the work is the global address stream.
        batches = islice(wp.Loader(chain, rank=0, world_size=64), 400)
        return rate(batches, lambda batch: 64 * len(batch), skip=1)

    figure = f"{median(ours() for _ in range(7)):,.0f} addresses/s"
    yield Row("The late split's address stream, 10,000 buffered", figure, "as one of 64 ranks")
