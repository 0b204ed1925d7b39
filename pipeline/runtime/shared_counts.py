"""Counts once what all readers do alike. Each of them runs the stages before a split.

A reader keeps such counts apart, as fractions, and leaves them out of `read`. `stats()` rounds a
rank's fractions and adds them again. So every rank balances, and the sums over all ranks are true.
"""

from collections import defaultdict

from pipeline.chain.position import Position
from pipeline.runtime.counts import DROPPED_FROM, LEFT_BUFFERS, SHARED, SHARED_DROPS, Counts

_EVENTS = "repeated", "borrowed", "wrong_size", "skipped_shards"


def as_shared(counts: Counts, copies: int) -> Counts:
    """Returns what a reader keeps of counts that `copies` readers have each made."""
    if copies == 1:
        return counts
    kept: Counts = defaultdict(int)
    for key, count in counts.items():
        if key[0] == "dropped":
            kept["read"] -= count
            kept[SHARED_DROPS, "", key[1]] += count / copies
        elif key[0] == DROPPED_FROM:  # these are among the dropped, so they move to their source
            _, source, reason = key
            kept[SHARED_DROPS, "", reason] -= count / copies
            kept[SHARED_DROPS, source, reason] += count / copies
        elif key in _EVENTS:
            kept[SHARED, key] += count / copies
            if key == "repeated":
                kept["read"] += count
        elif key[0] == LEFT_BUFFERS:
            kept[key] += count / copies
        else:
            kept[key] += count
    return kept


def with_own_part(counts: Counts, position: Position) -> Counts:
    """Returns a rank's counts, with its part of the shared ones as whole numbers."""
    # Rank 0 rounds up soonest and the last rank latest, so that their equal fractions add up.
    rounding = 1 - (position.rank + 0.5) / position.world_size
    own: Counts = defaultdict(int, counts)
    for key, fraction in counts.items():
        if key[0] == SHARED_DROPS:
            _, source, reason = key
            part = int(fraction + rounding)
            own["dropped", reason] += part
            own[DROPPED_FROM, source, reason] += part
            own["read"] += part
        elif key[0] == SHARED:
            part = int(fraction + rounding)
            own[key[1]] += part
            if key[1] == "repeated":
                own["read"] -= part
    return own
