"""Measures how clumped shapes are: how much more alike neighbours are than any two samples."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from pipeline.base.sample import ShardPass, parent_of
from pipeline.media.shape import Shape
from pipeline.stages.bucketing.measure import Finding

LONGEST_RUN = 32
_STANDARD_ERRORS = 5  # so that well-mixed data is practically never taken for clumped
_OPEN_SHARDS = 4

Seen = tuple[Hashable, Shape]  # a sample's group and size


class Neighbours(NamedTuple):
    """The runs of consecutive samples that a survey saw from one reading stage."""

    shard_samples: int  # the usual length of their shards
    runs: list[list[Seen]]


def neighbours_in(findings: Iterable[Finding]) -> Neighbours:
    """Groups one reading stage's findings into runs. Each run has its own `ShardPass` object."""
    runs = []
    lengths = []
    for _, same_place in groupby(findings, lambda finding: id(finding.address[0])):
        own = list(same_place)
        shard: ShardPass = own[0].address[0]
        if shard.is_folder:  # loose files come shuffled, so put them back in the folder's order
            own.sort(key=lambda finding: parent_of(finding.address)[0][3])
        seen = []
        for finding in own:
            size = finding.full_size or finding.size
            if size:
                seen.append((finding.group, size))
        for start in range(0, len(seen), LONGEST_RUN):
            runs.append(seen[start : start + LONGEST_RUN])
            lengths.append(shard.size if shard.is_folder else shard.samples)
    return Neighbours(sum(lengths) // max(1, len(lengths)), runs)


def correlation(runs: Sequence[Sequence[Hashable]]) -> float:
    """Returns a lower bound on how alike the labels within a run are, from 0 to 1.

    It compares each run's first half with its second, so that a mere pair or triple of like samples
    counts for little. A shuffle buffer breaks those up anyway.
    """
    shares = _shares(runs)
    by_chance = math.fsum(share**2 for share in shares.values())
    excess = 0.0
    pairs = 0
    for run in runs:
        first, second = run[: len(run) // 2], run[len(run) // 2 :]
        in_second = Counter(second)
        excess += sum(in_second[label] for label in first)
        excess -= len(second) * math.fsum(shares[label] for label in first)
        excess -= len(first) * math.fsum(shares[label] for label in second)
        excess += len(first) * len(second) * by_chance
        pairs += len(first) * len(second)
    if not pairs or len(shares) < 2:
        return 0.0
    variance = by_chance - 2 * math.fsum(share**3 for share in shares.values()) + by_chance**2
    certain = excess - _STANDARD_ERRORS * math.sqrt(pairs * max(variance, 0))
    return min(max(certain / pairs / (1 - by_chance), 0.0), 1.0)


def _shares(runs: Sequence[Sequence[Hashable]]) -> dict[Hashable, float]:
    counts = Counter(label for run in runs for label in run)
    total = counts.total()
    return {label: count / total for label, count in counts.items()}


def is_clumped(neighbours: Neighbours) -> bool:
    """Whether neighbours are alike in a way that could matter to some bucket table."""
    return correlation([[_rough_shape(*seen) for seen in run] for run in neighbours.runs]) > 0


def _rough_shape(group: Hashable, size: Shape) -> Hashable:
    height, width = size.size
    ratio = (height**4 // width**4).bit_length() - (width**4 // height**4).bit_length()
    return group, size.frames.bit_length(), ratio, (height * width).bit_length()


def expected_misfits(runs: Sequence[Sequence[Hashable]], shard_samples: int, buffer: int) -> float:
    """Estimates the share of samples that a reader of whole shards would drop or move.

    `runs` has the bucket keys of the samples in each run.
    """
    alike = correlation(runs)
    spread = math.fsum(math.sqrt(share * (1 - share)) for share in _shares(runs).values())
    # With long shards, that is whatever the open shards have too much of. The factor is
    # half the mean absolute value of a standard normal.
    with_long_shards = 0.4 * spread * math.sqrt(alike / _OPEN_SHARDS)
    # With short ones, each queue's length is a random walk between empty and full. The divisor
    # was fitted to runs on shards of 50 to 1,000 samples, with one shape each.
    with_short_shards = alike * shard_samples * spread**2 / (10 * buffer)
    return min(with_long_shards, with_short_shards)
