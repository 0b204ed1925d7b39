"""Turns the findings into figures and advice. They are plain data, which `--json` prints."""

import math
import random
from argparse import Namespace
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import count
from operator import itemgetter
from statistics import fmean
from typing import Any

import numpy as np
import webdataset as wds

import pipeline as wp
from pipeline.base.limits import READ_AHEAD_BYTES
from pipeline.base.sample import Sample
from pipeline.cli.inspect.reading import Findings
from pipeline.media.crop import enlargement
from pipeline.media.shape import Shape
from pipeline.stages.bucketing.rules import crop_in
from pipeline.stages.bucketing.survey.result import Counts, SizeCounts
from pipeline.stages.bucketing.tables.buckets import table_of
from pipeline.stages.splitting.assigner import MOST_WHOLE_READS

_PROBLEMS_LISTED = 50
_SHUFFLE_SIZE = 2000  # as in the README's example
_SIMULATED_SAMPLES = 20_000
_POINTS = {"min": 0, "p5": 5, "median": 50, "p95": 95, "max": 100}
_SIDES = (0, 256, 512, 768, 1024, 1536, 2048)
_FRAMES = (1, 17, 33, 65, 129, 257, 513)


def summarize(findings: Findings, table: wp.Buckets, arguments: Namespace) -> dict[str, Any]:
    sizes = findings.sizes
    overall = list(_overall_problems(findings))
    problems = overall + findings.problem_lines()
    summary = {
        "shards": findings.shards,
        "shards_read": findings.shards_read,
        "samples": findings.all_samples,
        "samples_read": findings.samples,
        "mean_sample_bytes": findings.sample_bytes // findings.samples,
        "fields": dict(findings.fields.most_common()),
        "sizes": _sizes_in(sizes or findings.array_sizes),
        "lengths": _lengths_in(sizes or findings.array_sizes),
        "too_short": sum(n for size, n in sizes.items() if not table_of(table).choices(size)),
        "table": arguments.buckets,
        **_in_buckets(sizes, table),
        "problem_count": len(overall) + findings.problem_count,
        "problems": problems[:_PROBLEMS_LISTED],
        "problems_not_listed": max(0, len(problems) - _PROBLEMS_LISTED),
        "expected_borrowing": None,
        "memory_per_node_bytes": _memory_per_node(findings, table, arguments),
    }
    if findings.pictures and summary["buckets"]:
        summary["expected_borrowing"] = _expected_borrowing(sizes, table, arguments.batch_size)
    summary["advice"] = list(_advice(summary, findings, arguments))
    return summary


def _overall_problems(findings: Findings) -> Iterator[str]:
    if findings.unsized:
        yield f"{findings.unsized:,} samples have no size: pass size= to bucket()"
    partial_fields = sorted(name for name, n in findings.fields.items() if n < findings.samples)
    if partial_fields:
        yield (
            f"Not every sample has {', '.join(partial_fields[:10])}. Unless those fields "
            "hold the images or clips, choose the shared fields with collate(fields=)"
        )
    if 0 < findings.pictures < findings.samples:
        yield (
            f"{findings.samples - findings.pictures:,} samples have no image or clip that can be "
            "decoded: filter them out before bucket()"
        )


def _sizes_in(sizes: Counter[Shape]) -> dict[str, Any] | None:
    if not sizes:
        return None
    heights, widths = np.array([shape.size for shape in sizes.elements()]).T
    return {
        **_percentiles(height=heights, width=widths, ratio=heights / widths),
        "shorter_side_from": _histogram(np.minimum(heights, widths), _SIDES),
    }


def _lengths_in(sizes: Counter[Shape]) -> dict[str, Any] | None:
    clips = [size for size in sizes.elements() if size.is_clip]
    if not clips:
        return None
    frames = [clip.frames for clip in clips]
    fps = [clip.fps for clip in clips if clip.fps]
    seconds = [clip.frames / clip.fps for clip in clips if clip.fps]
    return {
        "clips": len(clips),
        **_percentiles(frames=frames, fps=fps, seconds=seconds),
        "frames_from": _histogram(frames, _FRAMES),
    }


def _percentiles(**columns: Any) -> dict[str, dict[str, float]]:
    return {
        name: {point: round(float(np.percentile(values, at)), 2) for point, at in _POINTS.items()}
        for name, values in columns.items()
        if len(values)
    }


def _histogram(values: Any, starts: Sequence[int]) -> dict[str, int]:
    counts, _ = np.histogram(values, [*starts, math.inf])
    return dict(zip(map(str, starts), counts.tolist(), strict=True))


def _in_buckets(sizes: Counter[Shape], table: wp.Buckets) -> dict[str, Any]:
    """Returns each bucket's share and crop, and the shares of the samples that are upscaled."""
    crops: dict[Any, list[float]] = defaultdict(list)
    upscaled = twofold = 0
    for size, samples in sizes.items():
        for bucket, _ in table_of(table).choices(size):
            crops[bucket] += [crop_in(bucket, size)] * samples
            factor = enlargement(size.size, bucket)
            if factor > 1:
                upscaled += samples
            if factor > 2:
                twofold += samples
    total = sizes.total() or 1
    buckets = [
        {
            "size": list(bucket),
            "samples": len(crops[bucket]),
            "share": len(crops[bucket]) / total,
            "mean_crop": fmean(crops[bucket]),
        }
        for bucket in table.sizes
        if bucket in crops
    ]
    return {
        "buckets": buckets,
        "upscaled_share": upscaled / total,
        "upscaled_over_2x_share": twofold / total,
    }


def _expected_borrowing(sizes: Counter[Shape], table: wp.Buckets, batch_size: int) -> float:
    """Returns the share of samples that `bucket(sync=)` borrows in a simulated run."""

    def samples() -> Iterator[Sample]:
        """Yields empty samples with the observed sizes, mixed as slices would mix them."""
        rng = random.Random(0)
        every = list(sizes.elements())
        for key in count():
            yield {"__key__": str(key), "jpg": b"", "size": rng.choice(every)}

    counts: Counts = {(None, size): n for size, n in sizes.items()}
    survey = wp.Survey(SizeCounts(counts, counts, is_grouped=False, is_whole=False))
    data = wds.DataPipeline(samples, wp.bucket(table, batch_size, survey, size=itemgetter("size")))
    loader = wp.Loader(data, steps=_SIMULATED_SAMPLES // batch_size + 1, rank=0, world_size=1)
    deque(loader, maxlen=0)
    return float(loader.stats()["borrowed"] / loader.stats()["delivered"])


def _memory_per_node(findings: Findings, table: wp.Buckets, arguments: Namespace) -> int:
    """Returns the bytes for the buffers, read-ahead and three decoded batches of all workers."""
    rules = wp.bucket(table, arguments.batch_size).rules
    sample = findings.sample_bytes // findings.samples
    held = sum(min(size * sample, rules.max_bytes) for size in (_SHUFFLE_SIZE, rules.buffer))
    decoded = 3 * arguments.batch_size * 3 * max(map(math.prod, table.sizes))
    workers = min(arguments.ranks, arguments.ranks_per_node) * max(1, arguments.workers)
    return int(workers * (held + READ_AHEAD_BYTES.value + decoded))


def _advice(summary: dict[str, Any], findings: Findings, arguments: Namespace) -> Iterator[str]:
    readers = arguments.ranks * max(1, arguments.workers)
    step = arguments.ranks * arguments.batch_size
    if 0 < findings.shards < readers:
        sharers = math.ceil(readers / findings.shards)
        if findings.compressed or sharers <= MOST_WHOLE_READS:
            cure = "Use split(byte_ranges=True)"
            if findings.compressed:
                cure = "Store them uncompressed"
            yield (
                f"Too few shards: {findings.shards} for {readers} readers, so each shard is read "
                f"{sharers} times per pass. {cure}, or pack the data into more shards."
            )
    for field, samples in findings.array_fields.most_common(1):
        yield (
            f"{samples:,} samples get their size from the array in {field}. To batch them, use "
            f"bucket(Buckets.exact(), batch_size, size={field!r}), which makes "
            f"{len(findings.array_sizes):,} bucket(s), and then decode_tensors()."
        )
    if summary["buckets"]:
        share, twofold = summary["upscaled_share"], summary["upscaled_over_2x_share"]
        fix = " To avoid that, use a smaller table, min_side= or Buckets.no_upscale()."
        yield (
            f"{share:.1%} of the samples would be upscaled to their bucket, and {twofold:.1%} by "
            f"more than a factor of 2.{fix if share > 0.1 else ''}"
        )
    rare = [b for b in summary["buckets"] if b["share"] * summary["samples"] < step]
    if rare:
        yield (
            f"{len(rare)} rare bucket(s) each have fewer samples than one step needs ({step}). "
            f"Together they hold {sum(b['share'] for b in rare):.1%} of the data. sync= fills them "
            "by borrowing or repeating. To leave them out, use min_share= or a smaller table."
        )
    borrowing, too_short = summary["expected_borrowing"], summary["too_short"]
    if borrowing is not None:
        yield f"With sync=, expect borrowing of about {borrowing:.1%} of samples."
    if too_short:
        yield f"{too_short:,} of the samples read are too short for every length of --frames."
    if summary["lengths"] and findings.sizes:
        fitting = wp.bucket(wp.Buckets.exact(), 1).rules.max_bytes // summary["mean_sample_bytes"]
        if fitting < _SHUFFLE_SIZE and findings.shards:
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
        f"With shuffle({_SHUFFLE_SIZE}) and the default caps, buffers take up to "
        f"{summary['memory_per_node_bytes'] / 1e9:.1f} GB of memory per node."
    )
