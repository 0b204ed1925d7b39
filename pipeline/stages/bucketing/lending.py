"""Which buckets lend when the shared schedule calls for one that is short."""

import math
from collections.abc import Iterator, Mapping, Sequence

from pipeline.core.sample import Size
from pipeline.formats.crop import cropped_share


def by_nearness(bucket: Size, others: Sequence[Size]) -> list[int]:
    """Indices into `others`, the shape that would be cropped least first."""
    return sorted(range(len(others)), key=lambda at: cropped_share(others[at], bucket))


def fair_parts(shares: Sequence[float]) -> list[float]:
    """Each bucket's part of the buffer. A queue wanders with the root of its rate."""
    roots = [math.sqrt(share) for share in shares]
    return [root / math.fsum(roots) for root in roots]


def offers(
    nearest_first: Sequence[int], held: Sequence[int], parts: Sequence[float]
) -> Iterator[tuple[int, int]]:
    """(lender, how many it can spare), best first.

    Buckets over their fair part come first. Borrowing from plain neighbours would make them short
    in turn, and the error would spread through the table.
    """
    total = sum(held)
    for lender in nearest_first:
        if (spare := held[lender] - int(parts[lender] * total)) > 0:
            yield lender, spare
    for lender in nearest_first:
        yield lender, held[lender]


def without_tiny(counts: Mapping[Size, float], needed: Mapping[Size, int]) -> dict[Size, float]:
    """Buckets that the whole dataset cannot fill once, merged into the nearest that it can.

    Their samples could not leave as fast as they come round, and would be seen too seldom.
    """
    kept = [bucket for bucket in counts if counts[bucket] >= needed[bucket]]
    merged = dict.fromkeys(kept or [max(counts, key=counts.__getitem__)], 0.0)
    for bucket, count in counts.items():
        merged[min(merged, key=lambda other: (other != bucket, cropped_share(other, bucket)))] += (
            count
        )
    return merged
