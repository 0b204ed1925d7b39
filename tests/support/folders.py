"""Folders of shards, and the files in which other tools record their lengths."""

import json

import webdataset as wds

import pipeline as wp
from tests.support.data import write_index
from tests.support.layouts import write_files

LENGTHS = {"000.tar": 9, "001.tar": 14, "002.tar": 0, "003.tar": 5, "004.tar": 12, "005.tar": 8}


def timm_split(name, shards):
    lengths = [LENGTHS[shard] for shard in shards]
    return {
        "name": name,
        "filenames": shards,
        "shard_lengths": lengths,
        "num_samples": sum(lengths),
    }


LENGTH_FILES = {
    "wids": {
        "index.json": {
            "wids_version": 1,
            "shardlist": [{"url": name, "nsamples": n} for name, n in LENGTHS.items()],
        }
    },
    "open_clip": {"sizes.json": {name: str(n) if n % 2 else n for name, n in LENGTHS.items()}},
    "timm": {
        "_info.json": {
            "splits": {
                "train": timm_split("train", list(LENGTHS)[:4]),
                "validation": timm_split("validation", list(LENGTHS)[4:]),
            }
        }
    },
    "img2dataset": {
        f"{name[:3]}_stats.json": {"count": 20, "successes": n} for name, n in LENGTHS.items()
    },
}


def write_lengths(folder, kind):
    if kind in LENGTH_FILES:
        write_files(
            folder, {name: json.dumps(content) for name, content in LENGTH_FILES[kind].items()}
        )
        return
    write_index(folder)
    for path in folder.glob("index*.json" if kind == "sidecars" else "*.tar.index.json"):
        path.unlink()


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, pattern, storage=None):
    source = wp.shards(f"{root}/{pattern}", shuffle=False, passes=1, storage=storage)
    return [shard["url"].removeprefix(f"{root}/") for shard in wds.DataPipeline(source)]
