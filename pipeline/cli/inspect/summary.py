"""Turns the findings into a summary of plain data, which `--json` prints as it is."""

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import pipeline as wp
from pipeline.cli.inspect.advice import advice_for
from pipeline.cli.inspect.estimates import expected_borrowing, memory_per_node
from pipeline.cli.inspect.reading import Findings
from pipeline.cli.inspect.spreads import lengths_in, sizes_in
from pipeline.media.crop import enlargement
from pipeline.media.shape import Shape
from pipeline.stages.bucketing.rules import crop_in

Summary = dict[str, Any]
Sizes = Counter[Shape]

_PROBLEMS_LISTED = 50


def summarize(findings: Findings, table: wp.Buckets, arguments: Namespace) -> Summary:
    sizes: Sizes = Counter(findings.sizes)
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
        "memory_per_node_bytes": memory_per_node(findings, table, arguments),
    }
    if findings.pictures and summary["buckets"]:
        summary["expected_borrowing"] = expected_borrowing(sizes, table, arguments.batch_size)
    summary["advice"] = list(advice_for(summary, findings, arguments))
    return summary


def _overall_problems(findings: Findings) -> list[str]:
    problems = []
    if findings.unsized:
        problems.append(f"{findings.unsized:,} samples have no size: pass size= to bucket()")
    if partial_fields := [name for name, n in findings.fields.items() if n < findings.samples]:
        problems.append(
            f"Not every sample has {', '.join(sorted(partial_fields)[:10])}. Unless those fields "
            "hold the images or clips, choose the shared fields with collate(fields=)"
        )
    if 0 < findings.pictures < findings.samples:
        problems.append(
            f"{findings.samples - findings.pictures:,} samples have no image or clip that can be "
            "decoded: filter them out before bucket()"
        )
    return problems


def _placed(sizes: Sizes, table: wp.Buckets) -> Iterator[tuple[Shape, Any, int]]:
    """Yields (size, bucket, number of samples) for each size that has a bucket."""
    for size, samples in sizes.items():
        for bucket, _ in table._choices(size):
            yield size, bucket, samples


def _upscaled(sizes: Sizes, table: wp.Buckets) -> dict[str, float]:
    """Returns the share of samples that are upscaled, and the share upscaled more than twofold."""
    factors: Counter[float] = Counter()
    for size, bucket, samples in _placed(sizes, table):
        factors[enlargement(size.size, bucket)] += samples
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
