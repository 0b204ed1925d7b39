"""The jobs in tests/golden/2, which pins what release 0.2 added.

`python -m tests.support.golden_2 tests/golden/2` writes the files that the folder lacks.
"""

import json
import sys
from operator import itemgetter
from pathlib import Path

import webdataset as wds

import pipeline as wp
from examples.deduplicate import deduplicate
from examples.pair_up import pair_up
from tests.support import golden
from tests.support.chains import chains as image_chains
from tests.support.chains import roll, write_everything
from tests.support.clips import clip_chains, write_clips
from tests.support.data import (
    TABLE,
    in_order,
    keys,
    ranks,
    samples_of,
    take,
    write_index,
    write_shards,
)
from tests.support.golden import HERE
from tests.support.jobs import job_chains, write_jobs
from tests.support.processes import ROOT, run_ranks

TRACED = ("__key__", "__bucket__", "__fps__", "crop_box", "flipped", "start_seconds", "score")
# These chains skip, repeat or drop samples depending on which reader gets them.
DEPEND_ON_LAYOUT = (
    "clips",
    "scanned clips",
    "levels",
    "changing weights",
    "balanced changing weights",
    "latents",
    "stage with buffers",
)


def trace(item):
    if isinstance(item, list):
        return " ".join(map(trace, item))
    return "|".join(json.dumps(item[name]) for name in TRACED if name in item)


def chains(passes=None):
    """The chains of the resume tests that tests/golden/1 lacks, and two with users' stages."""
    pinned = json.loads((ROOT / "tests/golden/1/runs.json").read_text())
    every = image_chains(HERE, passes) | clip_chains(HERE, passes) | job_chains(HERE, passes)
    pairs = pair_up(itemgetter("jpg"))
    return {name: data for name, data in every.items() if name not in pinned} | {
        "stage with buffers": samples_of(HERE / "a", pairs, wp.shuffle(2), passes=passes),
        "stage with a state": samples_of(HERE / "a", deduplicate("txt", 9), passes=passes),
    }


def surveys():
    """Returns a survey for each optional part of the survey's format."""
    sources = {name: samples_of(HERE / name) for name in ("a", "clips")}
    ramp = wp.mix(sources, {"a": [(0, 1), (40, 0)], "clips": 1})
    return {
        "with_frames": wp.survey(in_order("clips")),
        "can_crop": wp.survey(addresses("latents"), size="latent.npy"),
        "sources": wp.survey(wds.DataPipeline(ramp), n=60),
    }


def addresses(name):
    return wds.DataPipeline(
        wp.walk_index(HERE / name / "index.json", passes=1), wp.read_addresses()
    )


def indexed():
    """Returns the counts and sizes from the stored indexes and sidecars. It reads no shard."""
    fields = {"clips": None, "latents": "latent.npy", "pairs": "mask.png"}
    return {
        name: {
            "count": wp.count(HERE / name / "index.json"),
            "sizes": {s["__key__"]: list(wp.size_of(s, field)) for s in addresses(name)},
        }
        for name, field in fields.items()
    }


def gathered_runs():
    """Gathering a state needs real ranks."""
    ranks = run_ranks("gathered_states", HERE, "save", cwd=HERE)
    return {
        name: {
            "state": ranks[0][name]["state"],
            "rest": [rank[name]["unbroken"]["rest"] for rank in ranks],
        }
        for name in ("early", "late")
    }


def finite_runs():
    return {
        name: golden.finite_run(data, (1, 1) if name.startswith("late") else (1, 2))
        for name, data in chains(passes=2).items()
        if name not in DEPEND_ON_LAYOUT
    }


def shared_shard():
    """Six readers share one shard. In release 0.2, each kept every sixth sample."""
    return samples_of(HERE / "a/001.tar", wp.map_samples(roll), passes=3)


def partly_surveyed():
    samples = samples_of(HERE / "a", passes=3)
    return samples.compose(wp.bucket(TABLE, 2, sync=wp.survey(samples, n=9), buffer=30))


def states_for_later_defaults():
    """After so few steps, some workers have not reported that they have begun."""
    runs = {}
    for name, data in (("shared", shared_shard()), ("surveyed", partly_surveyed())):
        runs[name] = run = {"states": [], "rest": []}
        for loader, stop in zip(ranks(data, 2, num_workers=3), (1, 5), strict=True):
            batches = iter(loader)
            take(batches, stop)
            run["states"].append(loader.state_dict())
            run["rest"].append(keys(batches))
    return runs


def fading_source():
    """In release 0.2, the schedule began again in each epoch, and so never reached its end."""
    sources = {name: samples_of(HERE / name, passes=1) for name in "ab"}
    return wds.DataPipeline(wp.mix(sources, {"a": 1, "b": [(0, 1), (80, 1), (81, 0)]}))


def state_of_a_short_epoch():
    loader = wp.Loader(fading_source(), steps=200)
    samples = iter(loader)
    take(samples, 10)
    return {"state": loader.state_dict(), "rest": keys(samples)}


def state_with_seeded_globals():
    data = samples_of(HERE / "a", wp.map_samples(roll, seed_globals=True), passes=1)
    loader = wp.Loader(data)
    samples = iter(loader)
    take(samples, 10)
    return {"state": loader.state_dict(), "rest": keys(samples)}


def write_data():
    write_everything(HERE)
    write_jobs(HERE)
    write_clips(HERE / "clips", [9, 14, 7])
    write_shards(HERE / "data", [9, 14, 0, 5, 12, 8])
    for name in ("clips", "data"):
        write_index(HERE / name)
    for name, survey in surveys().items():
        survey.save(f"{name}.survey.json")


DOCUMENTS = {
    "runs.json": lambda: {name: golden.endless_run(data, trace) for name, data in chains().items()},
    "finite.json": finite_runs,
    "gathered.json": gathered_runs,
    "indexed.json": indexed,
    "later_defaults.json": states_for_later_defaults,
    "short_epochs.json": state_of_a_short_epoch,
    "seeded_globals.json": state_with_seeded_globals,
    "interface.json": golden.interface,
}

if __name__ == "__main__":
    golden.write(Path(sys.argv[1]).resolve(), write_data, DOCUMENTS)
