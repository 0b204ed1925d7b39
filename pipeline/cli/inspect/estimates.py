"""Estimates how much a job on the inspected data would borrow, and how much memory it needs."""

import math
import random
import warnings
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from itertools import count
from operator import itemgetter

import webdataset as wds

import pipeline as wp
from pipeline.cli.inspect.reading import Findings
from pipeline.core.limits import READ_AHEAD_BYTES
from pipeline.core.sample import Sample, Size
from pipeline.formats.video.clip import Clip, as_clip
from pipeline.stages.bucketing.size_of import ClipSize

SHUFFLE_SIZE = 2000  # as in the README's example
_SIMULATED_SAMPLES = 20_000


def _simulated_samples(shards: list[list[Size | Clip]]) -> Iterator[Sample]:
    """Yields empty samples with the observed sizes, in the order of four interleaved shards."""
    rng, open_shards = random.Random(0), deque(iter(list[Size | Clip]()) for _ in range(4))
    for key in count():
        while (size := next(open_shards[0], None)) is None:
            open_shards[0] = iter(rng.choice(shards))
        open_shards.rotate()
        yield {"__key__": str(key), "jpg": b"", "size": ClipSize.of(as_clip(size))}


def expected_borrowing(
    findings: Findings, sizes: Counter[Size | Clip], table: wp.Buckets, batch_size: int
) -> float:
    """Returns the share of samples that `bucket(sync=)` borrows in a simulated run."""
    counts = {(None, size): n for size, n in sizes.items()}
    survey = wp.Survey(counts, is_grouped=False, is_whole=False)
    data = wds.DataPipeline(
        partial(_simulated_samples, findings.sizes),
        wp.shuffle(SHUFFLE_SIZE),
        wp.bucket(table, batch_size, sync=survey, size=itemgetter("size")),
    )
    loader = wp.Loader(data, steps=_SIMULATED_SAMPLES // batch_size + 1, rank=0, world_size=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the advice already covers a warning about borrowing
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
