"""Saves gathered states on two ranks, or loads them on three.

Arguments: the output folder, and "save" or "load". The folder must hold indexed shards in `data`.
The checkpoints are written there too.
"""

import sys
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import webdataset as wds

import pipeline as wp
from tests.programs import finish
from tests.support.data import TABLE, keys, samples_of, take

STEPS = 3  # before the checkpoint


def break_some(sample, rng):
    """Breaks one sample, so that the ranks' counts differ under the late split."""
    if sample["__key__"] == "s3-1":
        raise wp.BrokenSample("it is the broken one")
    return sample


def jobs(folder):
    early = samples_of(folder / "data", wp.shuffle(4), wp.bucket(TABLE, 2), passes=2)
    late = wds.DataPipeline(
        wp.shards(folder / "data", passes=2),
        wp.read_addresses(),
        wp.shuffle(40),
        wp.batch(12, drop_last=True),
        wp.split_batches(),
        wp.fetch(),
        wp.map_samples(break_some),
    )
    return {"early": early, "late": late}


def resumed(data, checkpoint, **options):
    loader = wp.Loader(data, gather_state=True, **options)
    dcp.load({"loader": loader}, checkpoint_id=checkpoint)
    return {"stats": loader.stats(), "rest": [keys(batch) for batch in loader]}


def error_of(call):
    try:
        call()
    except wp.PipelineError as error:
        return str(error)


def without_address_on_rank_1(sample):
    return {"txt": sample["txt"]} if dist.get_rank() == 1 else sample


def save(folder):
    results = {}
    for name, data in jobs(folder).items():
        loader = wp.Loader(data, num_workers=2, gather_state=True)
        batches = iter(loader)
        seen = keys(take(batches, STEPS))
        dcp.save({"loader": loader}, checkpoint_id=folder / name)
        results[name] = {
            "seen": seen,
            "state": loader.state_dict(),
            "unbroken": {"stats": loader.stats(), "rest": [keys(batch) for batch in batches]},
            "resumed": resumed(data, folder / name, num_workers=2),
        }

    samples = samples_of(folder / "data")
    if dist.get_rank() == 0:  # with world_size=1, gathering must not wait for rank 1
        results["alone"] = wp.Loader(samples, rank=0, world_size=1, gather_state=True).state_dict()
    unsavable = samples.compose(wds.map(without_address_on_rank_1), wp.shuffle(4))
    loader = wp.Loader(unsavable, gather_state=True)
    take(loader, 1)
    results["unsavable"] = error_of(loader.state_dict)
    other_seed = samples.compose(wp.shuffle(4, seed=dist.get_rank()))
    results["other chain"] = error_of(wp.Loader(other_seed, gather_state=True).state_dict)
    return results


def load(folder):
    results = {name: resumed(data, folder / name) for name, data in jobs(folder).items()}

    # Processes 0 and 1 are model-parallel peers.
    data = jobs(folder)["early"]
    process = dist.get_rank()
    pair = dist.new_group([0, 2])
    loader = wp.Loader(data, rank=process // 2, world_size=2, gather_state=True)
    batches = iter(loader)
    take(batches, STEPS)
    results["peers"] = loader.state_dict()
    take(batches, process % 2)
    results["peers apart"] = error_of(loader.state_dict)
    if process != 1:
        loader = wp.Loader(data, group=pair, gather_state=True)
        take(loader, STEPS)
        results["group"] = loader.state_dict()
    return results


if __name__ == "__main__":
    dist.init_process_group("gloo")
    finish({"save": save, "load": load}[sys.argv[2]](Path(sys.argv[1])))
