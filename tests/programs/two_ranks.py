"""Runs several jobs on two ranks: forked and spawned workers, `sync=`, `uneven=` and DCP.

Arguments: the output folder, shards on S3, and local shards of 10, 10 and 3 samples.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

import pipeline as wp
from tests.programs import finish
from tests.support.data import TABLE, assert_balanced, keys, samples_of, take


def synchronised(url):
    samples = samples_of(url)
    stages = (
        wp.bucket(TABLE, 3, sync=wp.survey(samples), buffer=12),
        wp.decode_images(),
        wp.collate(),
    )
    return samples.compose(wp.shuffle(8), *stages)


def gathered_shapes(data):
    shapes = []
    for batch in wp.Loader(data, num_workers=2, steps=20, group=dist.group.WORLD):
        both = [torch.zeros(4, dtype=torch.int64) for _ in range(2)]
        dist.all_gather(both, torch.tensor(batch["image"].shape))
        shapes.append([shape.tolist() for shape in both])
    return shapes


def evened(url, uneven):
    data = samples_of(
        url, wp.bucket(wp.Buckets([(8, 8)]), 2), wp.collate(), passes=1, shuffle=False
    )
    loader = wp.Loader(data, uneven=uneven)
    steps = []
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        steps.append(
            [
                key
                for key, filler in zip(batch["__key__"], batch["__filler__"], strict=True)
                if not filler
            ]
        )
    skipping = wp.Loader(data, uneven=uneven)
    skipping.skip(len(steps) + 4)  # past the end, on which the ranks must agree
    rest = {"epoch": skipping.epoch, "steps": len(list(skipping))}
    assert_balanced(skipping)
    stepping = wp.Loader(data, steps=len(steps) + 1, uneven=uneven)
    rest["epochs"] = [stepping.epoch for _ in stepping]
    return {"steps": steps, "stats": assert_balanced(loader), "after a skip": rest}


def mismatch(data):
    try:
        iter(wp.Loader(data, num_workers=1 + dist.get_rank(), group=dist.group.WORLD))
    except wp.PipelineError as error:
        return str(error)


def through_dcp(data, folder):
    loader = wp.Loader(data)
    stream = iter(loader)
    take(stream, 3)
    dcp.save({"loader": loader}, checkpoint_id=folder)
    resumed = wp.Loader(data)
    dcp.load({"loader": resumed}, checkpoint_id=folder)
    return keys(take(resumed, 3)), keys(take(stream, 3))


def main(output, url, uneven_url):
    one_pass = samples_of(url, wp.shuffle(8), wp.bucket(TABLE, 3), passes=1)
    wp.survey(one_pass)  # the parent uses S3 before it forks
    # Spawning is slow, so only rank 1 does it. A worker that lost its rank would act as rank 0.
    spawn = "spawn" if os.environ["RANK"] == "1" else "fork"
    early = {
        "fork": wp.Loader(one_pass, num_workers=2, multiprocessing_context="fork"),
        "spawn": wp.Loader(one_pass, num_workers=2, multiprocessing_context=spawn),
        "plain": DataLoader(one_pass, batch_size=None, num_workers=2),
    }
    dist.init_process_group("gloo")
    results = {name: keys(loader) for name, loader in early.items()}
    if dist.get_rank() == 0:
        results["alone"] = keys(wp.Loader(one_pass, rank=0, world_size=1))
    data = synchronised(url)
    results["shapes"] = gathered_shapes(data)
    results |= {uneven: evened(uneven_url, uneven) for uneven in ("stop", "pad")}
    results |= {"mismatch": mismatch(data), "dcp": through_dcp(data, f"{output}/dcp")}
    finish(results)


if __name__ == "__main__":
    main(*sys.argv[1:])
