"""From findings to a summary with advice, as plain data."""

import math
import random
import warnings
from argparse import Namespace
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, count
from operator import itemgetter
from statistics import fmean
from typing import Any

import webdataset as wds

import pipeline as wp
from pipeline.cli.inspect.reading import Findings
from pipeline.cli.inspect.spreads import lengths_in, sizes_in
from pipeline.core.limits import READ_AHEAD_BYTES
from pipeline.core.sample import Sample, Size
from pipeline.formats.crop import enlargement
from pipeline.formats.sizes import flat
from pipeline.formats.video.clip import Clip, as_clip
from pipeline.stages.bucketing.rules import crop_in
from pipeline.stages.bucketing.size_of import ClipSize

Summary = dict[str, Any]
Sizes = Counter[Size | Clip]

_SHUFFLE = 2000  # as in the README's example
_SIMULATED = 20_000
_PROBLEMS_LISTED = 50


def summarize(findings: Findings, table: wp.Buckets, arguments: Namespace) -> Summary:
    sizes: Sizes = Counter(chain(*findings.sizes))
    overall = _overall_problems(findings)
    problems = overall + findings.problems.lines()
    summary: Summary = {
        "shards": findings.shards,
        "shards_read": findings.shards_read,
        "samples": findings.all_samples,
        "samples_read": findings.samples,
        "mean_sample_bytes": findings.sample_bytes // findings.samples,
        "fields": dict(findings.fields.most_common()),
        "sizes": sizes_in(sizes),
        "lengths": lengths_in(sizes),
        "too_short": sum(n for size, n in sizes.items() if not table._choices(size)),
        "table": arguments.buckets,
        "buckets": _buckets(sizes, table),
        **_upscaled(sizes, table),
        "problem_count": len(overall) + findings.problems.total,
        "problems": problems[:_PROBLEMS_LISTED],
        "problems_not_listed": max(0, len(problems) - _PROBLEMS_LISTED),
        "expected_borrowing": None,
        "memory_per_node_bytes": _memory_per_node(findings, table, arguments),
    }
    if findings.pictures and summary["buckets"]:
        summary["expected_borrowing"] = _borrowing(findings, sizes, table, arguments.batch_size)
    summary["advice"] = list(_advice(summary, findings, arguments))
    return summary


def _overall_problems(findings: Findings) -> list[str]:
    problems = []
    if findings.unsized:
        problems.append(f"{findings.unsized:,} samples have no size: give bucket() a size=")
    if partial_fields := [name for name, n in findings.fields.items() if n < findings.samples]:
        problems.append(
            f"Not every sample has {', '.join(sorted(partial_fields)[:10])}: unless these are "
            "the images or clips, pick the shared fields with collate(fields=)"
        )
    if 0 < findings.pictures < findings.samples:
        problems.append(
            f"{findings.samples - findings.pictures:,} samples have no image or clip that we can "
            "decode: filter them out before bucket()"
        )
    return problems


def _placed(sizes: Sizes, table: wp.Buckets) -> Iterator[tuple[Size, Any, int]]:
    """Each size that has a bucket, with that bucket and its samples."""
    for size, samples in sizes.items():
        for bucket, _ in table._choices(size):
            yield flat(size), bucket, samples


def _upscaled(sizes: Sizes, table: wp.Buckets) -> dict[str, float]:
    """The shares of samples that are enlarged to cover their bucket: at all, and over twofold."""
    factors: Counter[float] = Counter()
    for size, bucket, samples in _placed(sizes, table):
        factors[enlargement(size, bucket)] += samples
    return {
        name: sum(n for factor, n in factors.items() if factor > least) / (sizes.total() or 1)
        for name, least in (("upscaled_share", 1), ("upscaled_over_2x_share", 2))
    }


def _buckets(sizes: Sizes, table: wp.Buckets) -> list[dict[str, Any]]:
    crops: dict[Any, list[float]] = defaultdict(list)
    for size, bucket, samples in _placed(sizes, table):
        crops[bucket] += [crop_in(bucket, size)] * samples
    return [
        {
            "size": list(bucket),
            "samples": len(crops[bucket]),
            "share": len(crops[bucket]) / sizes.total(),
            "mean_crop": fmean(crops[bucket]),
        }
        for bucket in table.sizes
        if bucket in crops
    ]


def _stand_ins(shards: list[list[Size | Clip]]) -> Iterator[Sample]:
    """Samples of the sizes seen, in the order in which a reader of such shards would meet them."""
    rng, open_shards = random.Random(0), deque(iter(list[Size | Clip]()) for _ in range(4))
    for key in count():
        while (size := next(open_shards[0], None)) is None:
            open_shards[0] = iter(rng.choice(shards))
        open_shards.rotate()
        yield {"__key__": str(key), "jpg": b"", "size": ClipSize.of(as_clip(size))}


def _borrowing(findings: Findings, sizes: Sizes, table: wp.Buckets, batch_size: int) -> float:
    counts = {(None, size): n for size, n in sizes.items()}
    survey = wp.Survey(counts, is_grouped=False, is_whole=False)
    data = wds.DataPipeline(
        partial(_stand_ins, findings.sizes),
        wp.shuffle(_SHUFFLE),
        wp.bucket(table, batch_size, sync=survey, size=itemgetter("size")),
    )
    loader = wp.Loader(data, steps=_SIMULATED // batch_size + 1, rank=0, world_size=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the advice says it instead
        deque(loader, maxlen=0)
    return float(loader.stats()["borrowed"] / loader.stats()["delivered"])


def _memory_per_node(findings: Findings, table: wp.Buckets, arguments: Namespace) -> int:
    """The buffers, the read-ahead and three decoded batches, for each worker."""
    options = wp.bucket(table, arguments.batch_size).options
    sample = findings.sample_bytes // findings.samples
    held = sum(min(size * sample, options.max_bytes) for size in (_SHUFFLE, options.buffer))
    decoded = 3 * arguments.batch_size * 3 * max(map(math.prod, table.sizes))
    workers = min(arguments.ranks, arguments.ranks_per_node) * max(1, arguments.workers)
    return int(workers * (held + READ_AHEAD_BYTES.value + decoded))


def _advice(summary: Summary, findings: Findings, arguments: Namespace) -> Iterator[str]:
    readers, step = (
        arguments.ranks * max(1, arguments.workers),
        arguments.ranks * arguments.batch_size,
    )
    if 0 < findings.shards < readers:
        yield (
            f"Too few shards: {findings.shards} for {readers} readers, so each is read "
            f"{-(-readers // findings.shards)} times a pass. Pack more, or split late."
        )
    if summary["buckets"]:
        share, twofold = summary["upscaled_share"], summary["upscaled_over_2x_share"]
        fix = " To avoid that, use a smaller table, min_side= or Buckets.no_upscale()."
        yield (
            f"{share:.1%} of the samples would be upscaled to their bucket, {twofold:.1%} more "
            f"than twofold.{fix * (share > 0.1)}"
        )
    if rare := [b for b in summary["buckets"] if b["share"] * summary["samples"] < step]:
        yield (
            f"{len(rare)} rare bucket(s) have fewer samples in all than one step takes ({step}), "
            f"{sum(b['share'] for b in rare):.1%} of the data. sync= fills them by borrowing; "
            "min_share= or a smaller table leaves them out."
        )
    if (borrowing := summary["expected_borrowing"]) is not None:
        fix = " That is much: shuffle the shards' content with pack, or split late." * (
            borrowing > 0.1 and findings.folder is None
        )
        yield f"With sync=, expect borrowing of about {borrowing:.1%} of samples.{fix}"
    if too_short := summary["too_short"]:
        yield f"{too_short:,} of the samples read are too short for every length of --frames."
    if summary["lengths"]:
        fitting = wp.bucket(wp.Buckets.exact(), 1).options.max_bytes // summary["mean_sample_bytes"]
        if fitting < _SHUFFLE and findings.folder is None:
            yield (
                f"A buffer's default cap holds only about {fitting:,} of these samples. Hold "
                "addresses instead: read_addresses(), and fetch() after bucket()."
            )
    if findings.compressed:
        yield "Compressed shards cannot split late, and a resume rereads those that are open."
    yield (
        f"With shuffle({_SHUFFLE}) and the default caps, buffers take up to "
        f"{summary['memory_per_node_bytes'] / 1e9:.1f} GB of memory per node."
    )
