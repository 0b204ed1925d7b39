"""Measures rates. The sides alternate, so that load on the machine affects all of them alike."""

import time
from statistics import median
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    figure: str
    detail: str


def print_table(rows):
    print("| Work | Result | Measured |\n|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def rate(items, weigh=lambda item: 1, skip=0):
    """Returns samples per second after `skip` items. `weigh` counts the samples in an item."""
    items = iter(items)
    for _ in range(skip):
        next(items)
    started = time.perf_counter()
    samples = sum(map(weigh, items))
    return samples / (time.perf_counter() - started)


def paired(one, other, rounds):
    """Calls two measuring functions in turn. Returns their median ratio and both medians."""
    pairs = [(one(), other()) for _ in range(rounds)]
    return median(a / b for a, b in pairs), *map(median, zip(*pairs, strict=True))


def versus(work, ours, theirs, rounds=7):
    ratio, mine, other = paired(ours, theirs, rounds)
    return Row(work, f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x", _rates(mine, other))


def overhead(work, loaded, bare, rounds=21):
    ratio, slow, fast = paired(loaded, bare, rounds)
    return Row(work, f"{1 / ratio - 1:+.1%}", _rates(slow, fast))


def _rates(one, other):
    return f"{one:,.0f} against {other:,.0f} samples/s"


def batch_size(batch):
    return len(batch["__key__"])
