"""`survey`: measures the distribution of sizes in a chain, and how clumped they are."""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch.distributed as dist

from pipeline.base.arguments import check_int
from pipeline.base.errors import ArgumentError, DataError
from pipeline.chain.declarations import Probing
from pipeline.chain.links import Link, all_links, for_survey, routes
from pipeline.chain.process_group import from_first_member
from pipeline.chain.traits import BATCHES, SHARDS
from pipeline.interop.linking import link_up, stages_of
from pipeline.media.shape import Shape
from pipeline.runtime.context import Environment, Stream, open_chain
from pipeline.stages.bucketing.measure import Finding, Grouping, Measure, SizeSource
from pipeline.stages.bucketing.survey.clumping import (
    LONGEST_RUN,
    Neighbours,
    is_clumped,
    neighbours_in,
)
from pipeline.stages.bucketing.survey.result import Counts, SizeCounts, Survey
from pipeline.stages.mixing.mix import mix
from pipeline.stages.reading.tar_shard import LARGE_BYTES
from pipeline.stages.recorded_lengths import is_index_current
from pipeline.stages.sources.walk import WalkStage

SAMPLES = 4096
# Saved states hold this. Raise it when a change makes a survey of the same data differ.
SURVEY_RULES = 2
_SHORT_RUN = 4
_MOST_EPOCHS = 32
_MOST_PARTS = 16  # on average, for each sample


def survey(
    samples: Any, n: int = 4096, *, size: SizeSource = None, by: Grouping = None, group: Any = None
) -> Survey:
    """Counts the sizes of samples from all over the data, with the same result on every rank.

    `bucket(sync=True)` does this by itself. Call it to save the result, or to choose `n`.

    It runs the chain as if it were the only reader, and does not advance the epoch. The chain's
    filters and mix weights apply. If a mix's weights change over time, it reads equally from all
    sources instead, and counts each source separately.

    If the chain starts with `walk_index` on an index from `wds-pipeline index` and filters nothing,
    the counts come straight from the index, unless its shards have changed. If none of your own
    functions sees the samples, it reads only the headers of large images, plain mp4s, npy and
    safetensors files. See docs/bucketing.md#surveys.

    Args:
        samples: The chain up to, but not including, `bucket`.
        n: The most samples to count.
        size: The same `size` that you pass to `bucket`.
        by: The same `by` that you pass to `bucket`.
        group: A process group whose first rank reads for all. All its ranks must make this call.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> wp.survey(samples, n=100) == wp.survey(samples, n=100)
        True
    """
    run = partial(survey_chain, link_up(stages_of(samples)), Measure(size, by), check_int("n", n))
    if group is None:
        return Survey(run())
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(f"group must be a process group that this rank is in, not {group!r}")
    return Survey(from_first_member(run, group))


def survey_chain(links: list[Link], measure: Measure, n: int = SAMPLES) -> SizeCounts:
    found = _from_index(links) if measure == Measure() else None
    if found:
        return found
    if _has_weights_to_follow(links):
        found = _survey(_evenly(links), measure, n, by_source=True)
        if found.sources:
            return found
    return _survey(links, measure, n, by_source=False)


def find_neighbours(links: list[Link], measure: Measure) -> Mapping[str, Neighbours]:
    """Looks only at the order of the data, for a survey that has not."""
    first = _take(_evenly(links), measure, _in_long_runs(SAMPLES), stops_if_clumped=True)
    return _neighbours(links, first.findings)


def look_all_over(links: list[Link], measure: Measure) -> Generator[Finding, None, None]:
    """Yields findings from short runs in all sources, for as long as the chain has samples."""
    stream = _probed(_evenly(links), measure, in_short_runs(SAMPLES))
    with closing(_closable(stream)) as items:
        yield from measure.look_at_each(items)


def _probed(
    links: list[Link], measure: Measure, probing: Probing, tracked: bool = False, epoch: int = 0
) -> Stream:
    surveyed = for_survey(links, probing, measure.needs_only_headers)
    return open_chain(surveyed, Environment(epoch=epoch, is_tracked=tracked, decisions={}))


def _in_long_runs(n: int) -> Probing:
    """Long runs take the fewest requests, and on well-mixed data are as good as any."""
    return Probing(n, run=min(LONGEST_RUN, max(1, n // 4)), shards=min(256, max(4, n // 32)))


def in_short_runs(n: int) -> Probing:
    """On clumped data a run tells little more than its first sample, so more places are better."""
    return Probing(n, run=_SHORT_RUN, shards=min(1024, max(4, n // _SHORT_RUN)))


class _Taken(NamedTuple):
    findings: list[Finding]
    is_whole: bool  # they are all the samples that the chain has
    draws: Counter[str]  # how often a mix drew each source


def _survey(links: list[Link], measure: Measure, n: int, by_source: bool) -> SizeCounts:
    taken = _take(links, measure, _in_long_runs(n), stops_if_clumped=True)
    looked_at = taken.findings
    if not taken.is_whole and _has_clumps(links, looked_at):
        # Finding a place among large samples takes several requests, so look at half as many.
        lengths = [finding.address[2] for finding in looked_at if finding.address]
        are_large = sum(lengths) >= LARGE_BYTES * len(lengths)
        taken = _take(links, measure, in_short_runs(n // 2 if are_large else n))
        looked_at = looked_at + taken.findings
    if taken.is_whole and any(link.traits.expands for link in all_links(links)):
        taken = _with_later_epochs(taken, links, measure, n)

    findings = taken.findings
    if not findings:
        raise DataError("survey() found no samples. Check the filters.")
    if all(finding.why_unsized for finding in findings):
        raise findings[-1].why_unsized  # type: ignore[misc]
    is_grouped = measure.by is not None
    sources = {}
    # A stage that drops `__source__` leaves no way to tell the sources apart.
    if by_source and all(finding.source for finding in findings):
        in_source = defaultdict(list)
        for finding in findings:
            in_source[finding.source].append(finding)
        for path, draws in taken.draws.items():
            sources[path] = SizeCounts(*_counted(in_source[path]), is_grouped, draws=draws)
    return SizeCounts(
        *_counted(findings),
        is_grouped,
        is_whole=taken.is_whole and not sources,
        can_crop=all(finding.can_crop for finding in findings if not finding.why_unsized),
        sources=sources,
        neighbours=_neighbours(links, looked_at),
    )


def _with_later_epochs(first: _Taken, links: list[Link], measure: Measure, n: int) -> _Taken:
    """One pass over a small set lacks the samples that a random `expand` keeps now and then."""
    epochs = [first.findings]
    for epoch in range(1, min(_MOST_EPOCHS, n // len(first.findings))):
        stream = _probed(links, measure, _in_long_runs(n), epoch=epoch)
        epochs.append(list(measure.look_at_each(stream)))
    if all(_counted(own) == _counted(first.findings) for own in epochs):
        return first
    return _Taken([finding for own in epochs for finding in own], False, first.draws)


def _counted(findings: list[Finding]) -> tuple[Counts, Counts]:
    """Returns the counts for tables without frames, and those for tables with."""
    counts = Counter((own.group, own.size) for own in findings if own.size)
    return counts, Counter((own.group, own.full_size) for own in findings if own.full_size)


def _take(
    links: list[Link], measure: Measure, probing: Probing, stops_if_clumped: bool = False
) -> _Taken:
    stream = _probed(links, measure, probing, tracked=bool(links[0].branches))
    draws: Counter[str] = Counter()
    with closing(_closable(stream)) as items:
        each = measure.look_at_each(items)
        findings = _next_findings(each, probing.first_look)
        if stops_if_clumped and _has_clumps(links, findings):
            return _Taken(findings, False, draws)
        findings += _next_findings(each, probing.samples - probing.first_look)
        for report in stream.reports():
            for name, count in report.counts.items():
                if name[0] == "source" and count:
                    draws[name[1]] += int(count)
        is_whole = bool(findings and findings[-1].address) and next(items, None) is None
    return _Taken(findings, is_whole, draws)


def _next_findings(each: Iterator[Finding], samples: int) -> list[Finding]:
    """The parts of one sample say little more than the first, so they do not count, up to a cap."""
    findings = []
    for finding in islice(each, _MOST_PARTS * samples):
        findings.append(finding)
        if not finding.is_sibling:
            samples -= 1
            if not samples:
                break
    return findings


def _neighbours(links: list[Link], findings: list[Finding]) -> dict[str, Neighbours]:
    """Returns the runs from each reading stage. One may read several sources of a mix."""
    reader_of = {}
    for route in routes(links):
        for link in route:
            if link.traits.reads:
                reader_of[route[0].source] = link.source
    by_reader = defaultdict(list)
    for finding in findings:
        if finding.address and not finding.is_sibling:  # slices could not separate those
            source = finding.address[0].source
            by_reader[reader_of.get(source, source)].append(finding)
    return {path: neighbours_in(own) for path, own in by_reader.items()}


def _has_clumps(links: list[Link], findings: list[Finding]) -> bool:
    """Loose files do not count, since a survey takes them one by one anyway."""
    from_shards = [f for f in findings if f.address and not f.address[0].is_folder]
    return any(map(is_clumped, _neighbours(links, from_shards).values()))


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


def _closable(items: Iterable[Any]) -> Generator[Any, None, None]:
    """Adds `close`, which the iterator of a stock source may lack."""
    yield from items


def _from_index(links: list[Link]) -> SizeCounts | None:
    """Returns the survey from an index's totals, or None if the samples must be read."""
    source = links[0].stage
    if not isinstance(source, WalkStage) or not all(link.traits.keeps_sizes for link in links[1:]):
        return None
    totals = source.root.totals
    if totals is None or not is_index_current(source.root):
        return None
    counts: Counts = {(None, Shape.from_stored(row)): n for row, n in totals.sizes.items()}
    full: Counts = {(None, Shape.from_stored(row)): n for row, n in totals.full_sizes.items()}
    return SizeCounts(counts, full, is_whole=True, can_crop=totals.can_crop)
