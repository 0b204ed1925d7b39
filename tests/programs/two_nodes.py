"""Runs the splits and mixes that depend on nodes, on two nodes of two ranks.

Arguments: the output folder, and the shards.
"""

import sys

import torch.distributed as dist
import webdataset as wds

import pipeline as wp
from tests.programs import finish
from tests.support.data import keys, samples_of

if __name__ == "__main__":
    url = sys.argv[2]
    dist.init_process_group("gloo")
    results = {
        by: keys(wp.Loader(samples_of(url, by=by, passes=2), 2))
        for by in ("rank", "node", "local_rank")
    }
    pinned = wds.DataPipeline(
        wp.mix(dict.fromkeys("ab", samples_of(url, passes=1)), strategy="pinned")
    )
    results["pinned"] = [sample["__source__"] + sample["__key__"] for sample in wp.Loader(pinned)]
    across_nodes, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    results["model parallel"] = keys(
        wp.Loader(samples_of(url, wp.shuffle(5), passes=1), group=across_nodes)
    )
    finish(results)
