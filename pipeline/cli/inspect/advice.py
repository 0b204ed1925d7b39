"""Turns the figures of a summary into advice on the job."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import pipeline as wp
from pipeline.cli.inspect.estimates import SHUFFLE_SIZE
from pipeline.cli.inspect.reading import Findings
from pipeline.stages.splitting.assigner import MOST_WHOLE_READS


def advice_for(summary: dict[str, Any], findings: Findings, arguments: Namespace) -> Iterator[str]:
    readers = arguments.ranks * max(1, arguments.workers)
    step = arguments.ranks * arguments.batch_size
    if 0 < findings.shards < readers:
        sharers = -(-readers // findings.shards)
        if findings.compressed or sharers <= MOST_WHOLE_READS:
            cure = (
                "Store them uncompressed" if findings.compressed else "Use split(byte_ranges=True)"
            )
            yield (
                f"Too few shards: {findings.shards} for {readers} readers, so each shard is read "
                f"{sharers} times per pass. {cure}, or pack the data into more shards."
            )
    if summary["buckets"]:
        share, twofold = summary["upscaled_share"], summary["upscaled_over_2x_share"]
        fix = " To avoid that, use a smaller table, min_side= or Buckets.no_upscale()."
        yield (
            f"{share:.1%} of the samples would be upscaled to their bucket, and {twofold:.1%} by "
            f"more than a factor of 2.{fix * (share > 0.1)}"
        )
    if rare := [b for b in summary["buckets"] if b["share"] * summary["samples"] < step]:
        yield (
            f"{len(rare)} rare bucket(s) each have fewer samples than one step needs ({step}). "
            f"Together they hold {sum(b['share'] for b in rare):.1%} of the data. sync= fills them "
            "by borrowing or repeating. To leave them out, use min_share= or a smaller table."
        )
    if (borrowing := summary["expected_borrowing"]) is not None:
        yield f"With sync=, expect borrowing of about {borrowing:.1%} of samples."
    if too_short := summary["too_short"]:
        yield f"{too_short:,} of the samples read are too short for every length of --frames."
    if summary["lengths"]:
        fitting = wp.bucket(wp.Buckets.exact(), 1).options.max_bytes // summary["mean_sample_bytes"]
        if fitting < SHUFFLE_SIZE and findings.folder is None:
            yield (
                f"A buffer's default cap holds only about {fitting:,} of these samples. "
                "Buffer addresses instead: use read_addresses(), and fetch() after bucket()."
            )
    if findings.compressed:
        yield (
            "Compressed shards cannot be used with the late split, or read in slices, which sync= "
            "needs if they are sorted by shape. A resume also has to reread each open one from its "
            "start."
        )
    yield (
        f"With shuffle({SHUFFLE_SIZE}) and the default caps, buffers take up to "
        f"{summary['memory_per_node_bytes'] / 1e9:.1f} GB of memory per node."
    )
