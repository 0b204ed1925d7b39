"""Runs `uneven=` on three ranks, with a given backend.

Arguments: the output folder, shards of 10, 10 and 3 samples, and the backend.
"""

import sys

import torch.distributed as dist

import pipeline as wp
from tests.programs import finish
from tests.support.data import samples_of


def steps(url, uneven, **options):
    loader = wp.Loader(samples_of(url, passes=1, shuffle=False), uneven=uneven, **options)
    return [len(list(loader)) for _ in range(2)]


if __name__ == "__main__":
    url = sys.argv[2]
    results = {}
    dist.init_process_group(sys.argv[3] or None)
    results["world"] = {uneven: steps(url, uneven) for uneven in ("stop", "pad")}
    pair = dist.new_group([0, 2], backend=sys.argv[3] or None)
    if dist.get_rank() != 1:
        loader = wp.Loader(samples_of(url, passes=1, shuffle=False), uneven="pad", group=pair)
        results["pair"] = len(list(loader))
    finish(results)
