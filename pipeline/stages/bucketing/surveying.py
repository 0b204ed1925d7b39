"""`survey`: measures the distribution of sizes in a chain."""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from pipeline.core.arguments import check_int
from pipeline.core.chain import Link, all_links, for_survey
from pipeline.core.context import Environment
from pipeline.core.declared import BATCHES, SHARDS
from pipeline.core.errors import DataError
from pipeline.core.stream import open_chain
from pipeline.interop.linking import link_up, stages_of
from pipeline.stages.bucketing.measure import Finding, Grouping, Measure, SizeSource
from pipeline.stages.bucketing.shared_survey import shared
from pipeline.stages.bucketing.survey import Source, Survey
from pipeline.stages.mixing.mix import mix
from pipeline.stages.sources.walk import WalkStage

_SAMPLES_PER_SHARD = 32


def survey(
    samples: Any, n: int = 4096, *, size: SizeSource = None, by: Grouping = None, group: Any = None
) -> Survey:
    """Counts the sizes of samples from many shards, with the same result on every rank.

    It runs the chain as if it were the only reader, and does not advance the epoch. The chain's
    filters and mix weights apply. If a mix's weights change over time, it reads equally from all
    sources instead, and counts each source separately.

    If the chain starts with `walk_index` on an index from `wds-pipeline index` and filters nothing,
    the counts come straight from the index. If none of your own functions sees the samples, it
    reads only the headers of large images, plain mp4s, npy and safetensors files. See
    docs/bucketing.md#surveys for how to use the result.

    Args:
        samples: The chain up to, but not including, `bucket`.
        n: The number of samples to look at.
        size: The same `size` that you pass to `bucket`.
        by: The same `by` that you pass to `bucket`.
        group: A process group whose ranks share the reading. All of them must make this call.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> wp.survey(samples, n=100) == wp.survey(samples, n=100)
        True
    """
    links, measure = link_up(stages_of(samples)), Measure(size, by)
    if measure == Measure() and (found := _from_index(links)):
        return found
    shards = min(256, max(4, check_int("n", n) // _SAMPLES_PER_SHARD))
    links = for_survey(links, shards, measure.needs_only_headers)

    def run(links: list[Link], by_source: bool) -> Survey:
        count = partial(_count, n, by is not None, by_source)
        if group is None:
            return count(links, measure.look_at)
        return shared(count, links, measure, group)

    if _has_weights_to_follow(links) and (found := run(_evenly(links), by_source=True))._sources:
        return found
    return run(links, by_source=False)


def _has_weights_to_follow(links: list[Link]) -> bool:
    """Whether the chain has a weight schedule that `bucket` can follow.

    It cannot follow a mix of shards or batches, because the clock of such a mix does not count
    samples.
    """
    mixes = [link for link in all_links(links) if link.branches and not link.is_dormant]
    counts_samples = all(link.flow.items not in (SHARDS, BATCHES) for link in mixes)
    return counts_samples and any(link.traits.has_schedule for link in mixes)


def _evenly(links: list[Link]) -> list[Link]:
    """Returns the chain with every mix changed to draw from its sources in turn."""
    first = links[0]
    if not isinstance(first.stage, mix):
        return links
    branches = list(map(_evenly, first.branches))
    return [replace(first, stage=first.stage.evenly(), branches=branches), *links[1:]]


def _count(
    n: int, is_grouped: bool, by_source: bool, links: list[Link], look_at: Callable[[Any], Finding]
) -> Survey:
    stream = open_chain(links, Environment(is_tracked=by_source))
    with closing(_closable(stream)) as items:
        findings = list(map(look_at, islice(items, n)))
        if not findings:
            raise DataError("survey() found no samples. Check the filters.")
        if all(finding.why_unsized for finding in findings):
            raise findings[-1].why_unsized  # type: ignore[misc]
        # A stage that drops `__source__` leaves no way to tell the sources apart.
        if not by_source or not all(finding.source for finding in findings):
            is_whole = findings[-1].has_address and next(items, None) is None
            return _summed(findings, is_grouped, is_whole)
        counts = [pair for report in stream.reports() for pair in report.counts.items()]
    draws: Counter[str] = Counter()
    for name, count in counts:
        if name[0] == "source" and count:
            draws[name[1]] += int(count)
    found = defaultdict(list)
    for finding in findings:
        found[finding.source].append(finding)
    sources = {path: Source(n, _summed(found[path], is_grouped)) for path, n in draws.items()}
    return _summed(findings, is_grouped, sources=sources)


def _closable(items: Iterable[Any]) -> Generator[Any, None, None]:
    """Adds `close`, which the iterator of a stock source may lack."""
    yield from items


def _summed(
    findings: Iterable[Finding],
    is_grouped: bool,
    is_whole: bool = False,
    sources: dict[str, Source] | None = None,
) -> Survey:
    sized = [finding for finding in findings if not finding.why_unsized]
    return Survey(
        Counter((finding.group, finding.size) for finding in sized if finding.size),
        is_grouped,
        is_whole,
        Counter((finding.group, finding.full_size) for finding in sized if finding.full_size),
        can_crop=all(finding.can_crop for finding in sized),
        sources=sources,
    )


def _from_index(links: list[Link]) -> Survey | None:
    """Returns the survey from an index's totals, or None if the samples must be read."""
    source = links[0].stage
    if not isinstance(source, WalkStage) or not all(link.traits.keeps_sizes for link in links[1:]):
        return None
    if (totals := source.root.totals) is None:
        return None
    return Survey(
        {(None, size): count for size, count in totals.sizes.items()},
        is_grouped=False,
        is_whole=True,
        full_counts={(None, size): count for size, count in totals.full_sizes.items()},
        can_crop=totals.can_crop,
    )
