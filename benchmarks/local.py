"""Reading, bucketing, decoding and mixing from local shards, on one core."""

from itertools import islice

import webdataset as wds

import pipeline as wp
from benchmarks import chains, data
from benchmarks.timing import batch_size, overhead, rate, versus


def _stock(urls):
    return lambda: rate(chains.stock_reading(urls))


def read():
    small, photos = data.small(), data.photos()
    yield versus("Read 20 KB samples", lambda: rate(chains.reading(small)), _stock(small[:2]))
    yield versus("Read 450 KB samples", lambda: rate(chains.reading(photos)), _stock(photos))


def bucket():
    urls = data.small()
    for sync in (False, True):
        chain = chains.bucketing(urls, passes=1, sync=sync)
        work = f"Read, shuffle and bucket 20 KB samples{', with sync=' * sync}"
        yield versus(work, lambda chain=chain: rate(chain, len), _stock(urls[:2]))


def job():
    def row(work, urls, sync=False):
        ours = chains.whole_job(urls, sync=sync)
        stock = chains.stock_reading(urls).compose(chains.pillow_batches)
        return versus(
            work, lambda: rate(wp.Loader(ours), batch_size), lambda: rate(stock, batch_size)
        )

    yield row("Whole job, 1.6-megapixel photos to 512-pixel buckets", data.photos()[:1])
    yield row("The same with sync=", data.photos()[:1], sync=True)
    yield row("The same on scans of text and fine texture", data.scans())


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
    urls = data.small()
    chain = chains.late_split(urls, 10_000)

    def ours():
        # As one of 64 ranks: a worker's own slices are a small part of its work.
        batches = islice(wp.Loader(chain, rank=0, world_size=64), 400)
        return rate(batches, lambda batch: 64 * len(batch), skip=1)

    yield versus("The late split's address stream, 10,000 buffered", ours, _stock(urls[:2]))
