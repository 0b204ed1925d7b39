"""Carries the counters of `stats()` over to a new layout or chain, and from earlier releases."""

from collections import defaultdict
from collections.abc import Iterable

from pipeline.chain.links import Link, all_links, routes
from pipeline.checkpoint.by_source import passes_read
from pipeline.checkpoint.stored import Checkpoint
from pipeline.runtime.counts import (
    BY_SOURCE,
    DELIVERED_FROM,
    DRAWN_FROM,
    DROPPED_FROM,
    EARLIER_PASSES,
    INHERITED,
    LARGEST,
    OBSERVATIONS,
    OBSERVED,
    PASSES_READ,
    Counts,
    dropped_in,
    samples_passed,
)

# These only make means and shares, so a rank may get a fraction of one.
_FRACTIONS = ("crop", "bucketed", "decoded_crop", "decoded", OBSERVED, OBSERVATIONS, DRAWN_FROM)


def share_of(olds: Iterable[Counts], rank: int, world_size: int) -> Counts:
    """Returns one rank's share of the old ranks' counters. Their sums stay the same."""
    totals: Counts = defaultdict(int)
    share: Counts = defaultdict(int)
    for counts in olds:
        for key, count in counts.items():
            if key[0] in (LARGEST, EARLIER_PASSES):
                share[key] = max(share[key], count)
            else:
                totals[key] += count
    # Counters of one family are dealt out in one round, so that they add up on each rank too.
    dealt: dict[str, int] = defaultdict(int)
    for key in sorted(totals, key=repr):
        family = key if isinstance(key, str) else key[0]
        if family in _FRACTIONS:
            share[key] = totals[key] / world_size
            continue
        before = dealt[family]
        dealt[family] += int(totals[key])
        share[key] = len(range(rank, dealt[family], world_size)) - len(
            range(rank, before, world_size)
        )
    return share


def settle(counts: Counts, held: int, passed: float) -> None:
    """Balances a share of the counters, and makes `samples_passed` go on from `passed`."""
    gone = counts["delivered"] + sum(dropped_in(counts).values())
    counts["read"] = gone + held - counts["repeated"]
    counts[INHERITED] += samples_passed(counts) - passed


def renamed_counts(counts: Counts, sources: dict[str, str]) -> Counts:
    renamed: Counts = {}
    for key, count in counts.items():
        if key[0] in BY_SOURCE:
            family, source, *reason = key
            key = family, sources.get(source, source), *reason
        renamed[key] = count
    if sources.get(""):  # the chain has become a source of a mix, so all that it counted is its own
        renamed[DELIVERED_FROM, sources[""]] = counts.get("delivered", 0)
        for reason, samples in dropped_in(counts).items():
            renamed[DROPPED_FROM, sources[""], reason] = samples
    return renamed


def up_to_date(saved: Checkpoint, links: list[Link]) -> Counts:
    """Returns a state's counters. Release 0.2 counted only each source's draws, and passes read."""
    counts: Counts = defaultdict(int, saved.counts)
    by_source = {key[0] for key in counts} & {DRAWN_FROM, DELIVERED_FROM}
    if by_source != {DRAWN_FROM} or not counts.get("delivered"):
        return counts
    shares = {"": 1.0}
    for link in reversed(list(all_links(links))):
        names = [branch[0].source for branch in link.branches]
        drawn = {name: counts.get((DRAWN_FROM, name), 0) for name in names}
        for name in names:
            shares[name] = shares[link.source] * drawn[name] / (sum(drawn.values()) or 1)
    read = [passes_read(links, reader) for reader in saved.readers]
    for first, *_ in routes(links):
        source = first.source
        passes = counts.pop((PASSES_READ, source), 0) - sum(own[source] for own in read)
        if source:
            counts[DELIVERED_FROM, source] = round(shares[source] * counts["delivered"])
            counts[EARLIER_PASSES, source] = max(0, passes // len(read))
    return counts
