"""The jobs in tests/golden/3, which pins what release 0.3 added.

`python -m tests.support.golden_3 tests/golden/3` writes the files that the folder lacks.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import webdataset as wds

import pipeline as wp
from tests.support import golden, golden_2, golden_outputs
from tests.support.chains import chains as image_chains
from tests.support.clips import CLIP_TABLE, scenes
from tests.support.data import (
    SHAPES,
    TABLE,
    fresh_keys,
    image_bytes,
    ranks,
    samples_of,
    take,
)
from tests.support.golden import HERE
from tests.support.jobs import png, tokens, write_samples
from tests.support.parts import part_chains, write_parts
from tests.support.sorted_data import write_list, write_tars

TRACED = (*golden_2.TRACED, "__source__", "__window__", "__shapes__", "view", "draw", "has_audio")
TRACED_SHAPES = ("refs", "video", "mask", "audio")
COUNTS = ("read", "delivered", "held", "repeated", "dropped", "borrowed")
COUNTS_OF_A_SOURCE = ("samples", "dropped", "passes")

# These chains of the resume tests are new.
NEW = ("joined folder", "late joined folder", "lists of files", "scenes", "packed clips with masks")
# These are older. Their order has been corrected, so no earlier folder has it.
CORRECTED = ("sync", "clips", "scanned clips", "changing weights")
# So are these, but their states hold more than they did.
EXTENDED = ("mix of samples", "index walk", "late", "files", "parquet", "joined samples")
# These skip, repeat or drop samples depending on which reader gets them.
DEPEND_ON_LAYOUT = (
    *CORRECTED,
    *("scenes", "expanded", "own survey", "own survey by source", "temperature"),
    *("sorted tars", "sorted list", "sorted and saved survey", "rotated split"),
    "late joined folder",  # each rank chooses stand-ins from its own part of a batch
)


def trace(item):
    if isinstance(item, list):
        return " ".join(map(trace, item))
    values = [item[name] for name in TRACED if name in item]
    values += [shapes_in(item[name]) for name in TRACED_SHAPES if name in item]
    if "ramp" in item:  # `into=` writes no `crop_box`, so only the pixels show the crop and flip
        values.append(item["ramp"][0, 0, [0, -1]])
    return "|".join(json.dumps(value, default=torch.Tensor.tolist) for value in values)


def shapes_in(value):
    if isinstance(value, list):
        return list(map(shapes_in, value))
    return list(value.shape) if torch.is_tensor(value) else len(value)


def sliced(name, *stages, passes):
    source = wp.shards(HERE / name, passes=passes)
    return wds.DataPipeline(source, wp.split(slice_samples=4), *stages, wp.shuffle(5))


def synced(samples, **options):
    return samples.compose(wp.shuffle(20), wp.bucket(TABLE, 3, sync=True, **options))


def sorted_list(passes):
    source = wp.shards(HERE / "sorted.csv", passes=passes)
    return wds.DataPipeline(source, wp.split(), wp.read_records())


def chains(passes=None):
    def samples(name, *stages):
        return samples_of(HERE / name, *stages, passes=passes)

    shared = image_chains(HERE, passes) | golden_2.chains(passes)
    weights = {"a": 1, "b": [(0, 0), (40, 2)]}
    mix = wds.DataPipeline(wp.mix({name: samples(name) for name in weights}, weights))
    return {
        **{name: shared[name] for name in (*NEW, *CORRECTED, *EXTENDED)},
        **part_chains(HERE, passes),
        "slices of tars": sliced("a", wp.read_tars(), passes=passes),
        "slices with sidecars": sliced("a", wp.read_addresses(), wp.fetch(), passes=passes),
        "slices of parquet": sliced("hub", wp.read_records(), passes=passes),
        "slices of a list": sliced("pairs/list.csv", wp.read_records(), passes=passes),
        "further images": samples(
            "ramps",
            wp.decode_images("random", "ramp.png", into="ramp", size=8, flip=0.5, threads=2),
            wp.shuffle(3),
            wp.bucket(TABLE, 2, size="jpg"),
            wp.decode_images("random", "jpg", flip=0.5, threads=2),
        ),
        "windows": samples(
            "clips",
            wp.expand(scenes),
            wp.shuffle(3),
            wp.decode_videos(size=CLIP_TABLE, audio=8000, threads=2),
        ),
        "joined outputs": samples(
            "a",
            wp.join(HERE / "written/scores/{shard}.parquet"),
            wp.shuffle(4),
            wp.join(HERE / "written/latents/{shard}.tar", fields=["latent.npy"]),
            wp.bucket(wp.Buckets.exact(), 2, size="latent.npy"),
        ),
        "long search": samples("sorted", wp.batch(60, tokens, buffer=250)),
        "own survey": synced(samples("a")),
        "rotated split": synced(
            wds.DataPipeline(wp.shards(HERE / "a", passes=passes), wp.read_tars(), wp.split())
        ),
        "own survey by source": synced(mix, by="__source__"),
        "sorted tars": synced(samples("sorted")),
        "sorted list": synced(sorted_list(passes)),
        "sorted and saved survey": samples(
            "sorted", wp.bucket(TABLE, 3, sync=wp.Survey.load("sorted.survey.json"))
        ),
        "temperature": samples("a", wp.bucket(TABLE, 3, temperature=3, buffer=15)),
        "min_share": samples("a", wp.bucket(TABLE, 3, min_share=0.3)),
    }


def finite_runs():
    """Leaves out the repeats that fill a batch, which depend on the number of ranks."""
    return {
        name: golden.finite_run(data, (1, 1) if name.startswith("late") else (1, 2), fresh_keys)
        for name, data in chains(passes=2).items()
        if name not in DEPEND_ON_LAYOUT
    }


class History(NamedTuple):
    """A run of one pass, whose chain may change at each resume."""

    earlier: list  # the chains, which each run for a few steps. The last one's state is stored.
    last: wds.DataPipeline  # the chain that loads that state
    samples: int  # in all
    skipped: int = 0  # batches of each rank, just before the state is saved
    workers: int = 2

    @property
    def is_strict(self):
        return self.last is self.earlier[-1]


def histories():
    def source(urls):
        return samples_of(urls, wp.shuffle(3), passes=1)

    def mix(weights=None, **folders):
        sources = {name: source(HERE / folder) for name, folder in folders.items()}
        return wds.DataPipeline(wp.mix(sources, weights), wp.shuffle(3), wp.batch(2))

    both = mix(a="a", b="b")
    renamed = mix(a="a", c="b")
    shared = source("sorted/0000.tar")
    own_survey = synced(samples_of(HERE / "a", passes=1))
    tars = synced(samples_of(HERE / "sorted", passes=1))
    rows = synced(sorted_list(passes=1))
    return {
        "skipped": History([both], both, 53, skipped=2),
        "removed source": History([both, mix(a="a")], both, 53),
        "weight of 0": History([both, mix({"a": 1, "b": 0}, a="a", b="b")], both, 53),
        "renamed source": History([both, renamed], renamed, 53),
        "removed shard": History([source("a")], source("a/00{0,1,3,4}.tar"), 40),  # the empty one
        "shared shard": History([shared], shared, 200, workers=3),
        "own survey": History([own_survey], own_survey, 40),
        "sorted tars": History([tars], tars, 600),
        "sorted list": History([rows], rows, 600),
        "long list": History([rows], rows, 600),
    }


def counts_of(loader):
    stats = loader.stats()
    counts = {name: stats[name] for name in COUNTS}
    for source, own in stats["sources"].items():
        counts[f"source {source}"] = {name: own[name] for name in COUNTS_OF_A_SOURCE}
    return counts


def rest_of(history, states):
    """Resumes on the layout that saved the states. Returns each rank's batches and final counts."""
    rest = []
    for loader in ranks(history.last, 2, num_workers=history.workers):
        loader.load_state_dict(states, history.is_strict)
        rest.append({"order": list(map(trace, loader)), "counts": counts_of(loader)})
    return rest


def run_of(history):
    states = None
    seen = []
    for data in history.earlier:
        saved = []
        for loader in ranks(data, 2, num_workers=history.workers):
            if states:
                loader.load_state_dict(states, strict=False)
            batches = iter(loader)
            seen += fresh_keys(take(batches, 2))
            loader.skip(history.skipped)
            saved.append(loader.state_dict())
        states = saved
    return {"states": states, "seen": " ".join(seen), "rest": rest_of(history, states)}


def history_runs():
    runs = {name: run_of(history) for name, history in histories().items()}
    # The rows of long lists are not counted. A resume takes that decision from the state.
    with patch("pipeline.stages.reading.slicing._COUNTED_BYTES", 0):
        runs["long list"] = run_of(histories()["long list"])
    return runs


def lightning_job(seed=0):
    data = samples_of(HERE / "a", seed=seed)
    return wp.Loader(synced(data), steps=4, gather_state=True)


def fit(model, steps, checkpoint=None):
    """Trains up to that step. Returns the Trainer."""
    from lightning.pytorch import Trainer

    from tests.support.lightning_jobs import QUIET

    trainer = Trainer(**QUIET, max_steps=steps, enable_checkpointing=False)
    trainer.fit(model, ckpt_path=checkpoint)
    return trainer


def lightning_runs():
    """Keeps only our entry of each checkpoint, since the rest is a pickle of Lightning's."""
    from tests.support.lightning_jobs import model_of

    unbroken = model_of(lambda _: lightning_job())
    fit(unbroken, 12)
    runs = {}
    for name, steps in (("end of an epoch", 4), ("within an epoch", 6)):
        fit(model_of(lambda _: lightning_job()), steps).save_checkpoint("saved.ckpt")
        saved = torch.load("saved.ckpt")["loops"]["fit_loop"]["state_dict"]
        runs[name] = {"steps": steps, "entry": saved, "rest": unbroken.seen[steps:]}
    return runs


def surveys():
    return golden_2.surveys() | {"sorted": wp.survey(samples_of(HERE / "sorted"), n=400)}


def indexed():
    """Adds the sizes of lists of images, which come from the sidecars' `image_names`."""
    sizes = {s["__key__"]: wp.size_of(s, "ref*") for s in golden_2.addresses("references")}
    return golden_2.indexed() | {"references": json.loads(json.dumps(sizes))}


def with_ramp(number, size):
    """Each pixel of the ramp has the number of its column, and a crop of it needs no scaling."""
    ramp = np.broadcast_to(np.arange(64, dtype=np.uint8), (8, 64))
    return {"jpg": image_bytes(*size), "ramp.png": png(ramp.copy())}


def write_data():
    golden_2.write_data()
    write_parts(HERE)
    write_samples(HERE / "ramps", [9, 14, 7], with_ramp)
    write_tars(HERE / "sorted", [[size] * 200 for size in SHAPES])
    write_list(HERE / "sorted.csv", sorted(SHAPES * 200))
    surveys()["sorted"].save("sorted.survey.json")
    golden_outputs.write_outputs()


DOCUMENTS = {
    "runs.json": lambda: {name: golden.endless_run(data, trace) for name, data in chains().items()},
    "finite.json": finite_runs,
    "histories.json": history_runs,
    "gathered.json": golden_2.gathered_runs,
    "lightning.json": lightning_runs,
    "indexed.json": indexed,
    "outputs.json": golden_outputs.outputs,
    "interface.json": golden.interface,
}

if __name__ == "__main__":
    golden.write(Path(sys.argv[1]).resolve(), write_data, DOCUMENTS)
