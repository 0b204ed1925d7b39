"""The outputs of `write` and `pack` in tests/golden/3.

Their receipts hold digests of these chains, and of the code of `is_odd`. So change none of them.
"""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import webdataset as wds

import pipeline as wp
from pipeline.cli.main import main
from tests.support.clips import CLIP_TABLE
from tests.support.data import TABLE
from tests.support.golden import HERE
from tests.support.writing import by_key, images, members, tars

WRITTEN = HERE / "written"
PACKED = {"loose": "loose", "list": "pairs/list.csv"}
# An archive keeps whole seconds exactly, and `pack` knows its input by its times.
INPUT_TIME = 1_700_000_000


class Job(NamedTuple):
    data: wds.DataPipeline
    extension: str
    fn: Any = None


def keys_in(batch):
    return batch["__key__"] if isinstance(batch, dict) else [s["__key__"] for s in batch]


def latents(batch):
    """Uses no pixels, which differ with the versions of the libraries."""
    keys = keys_in(batch)
    values = [np.full((4, 2, 2 + len(key) % 2), crc32(key.encode()) % 100, "f2") for key in keys]
    return {"latent.npy": values, "txt": keys, "refs": [[b"ref", key.encode()] for key in keys]}


def scores(batch):
    keys = keys_in(batch)
    return {"score": [crc32(key.encode()) % 100 for key in keys], "tags": [[key] for key in keys]}


def is_odd(sample):
    return int(sample["__key__"][-1]) % 2 == 1


def jobs():
    """Between them they have each file format, each kind of input, and most stages."""

    def records(url, *stages):
        return wds.DataPipeline(wp.shards(url, passes=1), wp.read_records(), *stages)

    joins = wp.join("scores/{shard}.parquet", missing="drop"), wp.join("notes", missing="keep")
    mix = wp.mix({name: tars(name) for name in "ab"})
    loose = wp.files("loose", passes=1), wp.fetch(), wp.decode_images(size=8), wp.batch(4)
    clips = wp.bucket(CLIP_TABLE, 2, sync=True), wp.decode_videos(audio=8000)
    addresses = wp.walk_index("latents/index.json", passes=1), wp.read_addresses(), wp.fetch()
    return {
        "latents": Job(images("a", wp.shuffle(5)), "tar", latents),
        "scores": Job(tars("a", wp.bucket(TABLE, 3)), "parquet", scores),
        "joined": Job(tars("a", *joins, wp.batch(4)), "jsonl", scores),
        "mixed": Job(wds.DataPipeline(mix, wp.batch(4)), "jsonl", scores),
        "clips": Job(tars("clips", *clips), "parquet", scores),
        "tensors": Job(
            wds.DataPipeline(*addresses, wp.decode_tensors(), wp.batch(4)), "jsonl", scores
        ),
        "groups": Job(wds.DataPipeline(*loose), "jsonl", scores),
        "rows": Job(records("pairs/list.csv", wp.fetch("image"), wp.batch(4)), "parquet", scores),
        "unpacked": Job(tars("gz"), "tar"),
        "from parquet": Job(records("hub"), "tar"),
        "filtered": Job(tars("b", wds.select(is_odd)), "tar"),
    }


def url_of(name, job):
    return f"{WRITTEN / name}/{{shard}}.{job.extension}"


def run(name, job, **options):
    return wp.write(job.data, url_of(name, job), job.fn, **{"version": "1"} | options)


def pack(name):
    options = ["--path-field", "image"] if name == "list" else []
    options += ["--shard-samples", "5", "--jobs", "1"]
    return main(["pack", PACKED[name], f"packed/{name}", *options])


def write_outputs():
    for path in HERE.rglob("*"):
        os.utime(path, (INPUT_TIME, INPUT_TIME))
    for name, job in jobs().items():
        run(name, job)
    run("unfinished", jobs()["latents"], rank=0, world_size=2)
    for name in PACKED:
        assert pack(name) == 0


def described(samples):
    """Returns the fields of each key, with checksums in place of bytes."""

    def describe(value):
        if isinstance(value, list):
            return list(map(describe, value))
        return f"{crc32(value):08x}" if isinstance(value, bytes) else value

    found = {}
    for key, sample in sorted(by_key(samples).items()):
        found[key] = {name: describe(value) for name, value in members(sample).items()}
    return found


def contents_of(folder):
    """Reads an output by its index, so that a tar's sidecars and checksums are used too."""
    source = wp.walk_index(Path(folder, "index.json"), passes=1)
    if any(Path(folder).rglob("*.tar")):
        return described(wds.DataPipeline(source, wp.read_addresses(), wp.fetch()))
    rows = wds.DataPipeline(source, wp.read_records())
    return described(row | {"__key__": row["key"]} for row in rows)


def outputs():
    folders = [f"{WRITTEN}/{name}" for name in jobs()] + [f"packed/{name}" for name in PACKED]
    contents = {folder: contents_of(folder) for folder in folders}
    return {"python": list(sys.version_info[:2]), "contents": contents}
