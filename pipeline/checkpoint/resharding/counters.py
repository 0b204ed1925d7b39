"""Carries the counters of `stats()` over to another number of ranks, or to renamed sources."""

from collections import defaultdict
from collections.abc import Iterable

from pipeline.runtime.counts import (
    BY_SOURCE,
    DRAWN_FROM,
    DROPPED_FROM,
    EARLIER_PASSES,
    FIRST_PASS,
    GONE,
    INHERITED,
    LARGEST,
    LEFT_BUFFERS,
    OBSERVATIONS,
    OBSERVED,
    PASSES_READ,
    SHARED,
    SHARED_DROPS,
    Counts,
    dropped_in,
    samples_passed,
)

# The counter (PARKED, key) has a parked source's part of the samples that this rank counts as gone.
PARKED = "parked"
_NOT_SUMMED = LARGEST, EARLIER_PASSES, FIRST_PASS, PASSES_READ
# These only make means and shares, or are rounded later, so a rank may get a fraction of one.
_FRACTIONS = (
    *("crop", "bucketed", "decoded_crop", "decoded"),
    *(OBSERVED, OBSERVATIONS, DRAWN_FROM, LEFT_BUFFERS, SHARED, SHARED_DROPS),
)


def share_of(olds: Iterable[Counts], rank: int, world_size: int) -> Counts:
    """Returns one rank's share of the old ranks' counters. Their sums stay the same."""

    def own_cards(cards: int) -> int:
        whole_rounds, rest = divmod(cards, world_size)
        return whole_rounds + 1 if rank < rest else whole_rounds

    totals: Counts = defaultdict(int)
    share: Counts = defaultdict(int)
    for counts in olds:
        for key, count in counts.items():
            if key[0] in _NOT_SUMMED:
                share[key] = max(share[key], count)
            else:
                totals[key] += count
    # The counters of one family are dealt out as one deck, so that they add up on each rank too.
    dealt: dict[str, int] = defaultdict(int)
    for key in sorted(totals, key=repr):
        family = key if isinstance(key, str) else key[0]
        if key == GONE:  # the parked are some of these cards, so they go to the same ranks
            dealt[PARKED] = dealt[family]
        if family in _FRACTIONS:
            share[key] = totals[key] / world_size
        else:
            before = own_cards(dealt[family])
            dealt[family] += int(totals[key])
            share[key] = own_cards(dealt[family]) - before
    return share


def with_share_of_losses(before: Counts, after: Counts, rank: int, world_size: int) -> Counts:
    """Returns `after` with only this rank's share of the losses that every rank has just found."""
    found: Counts = {}
    for key, count in after.items():
        is_loss = key == GONE or key[0] in (PARKED, DROPPED_FROM)
        if is_loss and count != before.get(key, 0):
            found[key] = count - before.get(key, 0)
    counts = defaultdict(int, after)
    for key, share in share_of([found], rank, world_size).items():
        others = found[key] - share
        counts[key] -= others
        if key == GONE:
            counts["read"] -= others
    return counts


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
    return renamed
