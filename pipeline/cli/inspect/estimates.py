"""Estimates how much a job on the inspected data would borrow, and how much memory it needs."""

import math
import random
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from itertools import count
from operator import itemgetter

import webdataset as wds

import pipeline as wp
from pipeline.base.limits import READ_AHEAD_BYTES
from pipeline.base.sample import Sample
from pipeline.cli.inspect.reading import Findings
from pipeline.media.shape import Shape

SHUFFLE_SIZE = 2000  # as in the README's example
_SIMULATED_SAMPLES = 20_000


def _simulated_samples(sizes: Counter[Shape]) -> Iterator[Sample]:
    """Yields empty samples with the observed sizes. They are mixed, as slices would make them."""
    rng, every = random.Random(0), list(sizes.elements())
    for key in count():
        yield {"__key__": str(key), "jpg": b"", "size": rng.choice(every)}


def expected_borrowing(sizes: Counter[Shape], table: wp.Buckets, batch_size: int) -> float:
    """Returns the share of samples that `bucket(sync=)` borrows in a simulated run."""
    counts = {(None, size): n for size, n in sizes.items()}
    survey = wp.Survey(counts, is_grouped=False, is_whole=False)
    data = wds.DataPipeline(
        partial(_simulated_samples, sizes),
        wp.bucket(table, batch_size, sync=survey, size=itemgetter("size")),
    )
    loader = wp.Loader(data, steps=_SIMULATED_SAMPLES // batch_size + 1, rank=0, world_size=1)
    deque(loader, maxlen=0)
    return float(loader.stats()["borrowed"] / loader.stats()["delivered"])


def memory_per_node(findings: Findings, table: wp.Buckets, arguments: Namespace) -> int:
    """Returns the bytes for the buffers, read-ahead and three decoded batches of all workers."""
    options = wp.bucket(table, arguments.batch_size).options
    sample = findings.sample_bytes // findings.samples
    held = sum(min(size * sample, options.max_bytes) for size in (SHUFFLE_SIZE, options.buffer))
    decoded = 3 * arguments.batch_size * 3 * max(map(math.prod, table.sizes))
    workers = min(arguments.ranks, arguments.ranks_per_node) * max(1, arguments.workers)
    return int(workers * (held + READ_AHEAD_BYTES.value + decoded))
