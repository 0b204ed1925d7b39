"""A chain for each stage and each way of combining them, over one small dataset."""

import gzip
import json
import math
from operator import itemgetter

import webdataset as wds

import pipeline as wp
from tests.support.data import (
    RECORD_FIELDS,
    TABLE,
    samples_of,
    tar_bytes,
    write_index,
    write_records,
    write_shards,
)
from tests.support.layouts import parquet, write_files, write_hub_parquet, write_image_folder


def write_everything(root):
    """Writes the folders that the chains read. Returns the keys in `a` and `b`."""
    every = write_shards(root / "a", [9, 14, 0, 5, 12], name="a") + write_shards(
        root / "b", [7, 6], name="b"
    )
    write_index(root / "a")
    write_index(root / "b")
    (root / "gz").mkdir()
    for path in (root / "b").glob("*.tar"):
        (root / "gz" / f"{path.stem}.tgz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
    for name, count in (("x", 7), ("y", 3), ("z", 11)):
        write_records(root / "lists" / f"{name}.txt", count, name)
    wide = root / "lists/z.txt"
    wide.write_bytes(wide.read_text().encode("utf-16"))
    (root / "lists/one.txt").write_text("x.txt\ny.txt")
    (root / "lists/two.txt").write_text("z.txt")
    (root / "lists/root.json").write_text(
        json.dumps({"index_level": 3, "list": ["one.txt", "two.txt"]})
    )
    write_image_folder(root / "loose", 13)
    write_hub_parquet(root / "hub", [11, 0, 6])
    write_tables(root / "scores", every)
    noted = [*every, *(f"train/{number:04}" for number in range(13))]
    write_files(root / "notes", {f"{key}.note": key for key in noted if key[-1] != "5"})
    return every


def write_tables(folder, keys):
    """Writes the tables to join with `a` and `b`. The Parquet tables lack keys that end in 5."""
    files = {"all.csv": "key,new\n" + "".join(f"{key},new {key}\n" for key in keys[::2])}
    for shard in {key[1] for key in keys}:
        own = [key for key in reversed(keys) if key[1] == shard]
        rows = [{"key": key, "score": len(key), "tags": [key]} for key in own if key[-1] != "5"]
        files[f"00{shard}.parquet"] = parquet(rows)
        files[f"00{shard}.tar"] = tar_bytes((f"{key}.bin", key.encode()) for key in own)
    write_files(folder, files)


def roll(sample, rng):
    return {**sample, "roll": int(rng.integers(1000))}


def is_not_third(sample):
    return not sample["__key__"].endswith(("3", "6"))


def tagged(sample):
    return {**sample, "tag": sample["__key__"].upper()}


def chains(root, passes=None):
    def a(*stages):
        return samples_of(root / "a", *stages, passes=passes)

    def b(*stages):
        return samples_of(root / "b", *stages, passes=passes)

    def mix(*stages, sources=None, **options):
        return wds.DataPipeline(wp.mix(sources or {"a": a(), "b": b()}, **options), *stages)

    def addresses(name, *stages):
        return wds.DataPipeline(wp.shards(root / name, passes=passes), wp.read_addresses(), *stages)

    def lists(*stages):
        return wds.DataPipeline(wp.walk_index(root / "lists/root.json", passes=passes), *stages)

    survey = wp.survey(a())
    records = wp.read_records(RECORD_FIELDS)
    global_batches = wp.bucket(TABLE, global_batch_size=6)
    return {
        "read_tars": a(),
        "gzip": samples_of(root / "gz", wp.shuffle(4), passes=passes),
        "split after reading": wds.DataPipeline(
            wp.shards(root / "a", passes=passes),
            wp.read_tars(),
            wp.shuffle(3),
            wp.split(),
            wp.shuffle(4),
        ),
        "shuffled shards": wds.DataPipeline(
            wp.shards(root / "a", passes=passes),
            wp.shuffle(2),
            wp.split(),
            wp.shuffle(2),
            wp.read_tars(interleave=1),
        ),
        "shuffle that fits": b(wp.shuffle(100)),
        "shuffle at its byte cap": a(wp.shuffle(100, max_bytes=6000)),
        "bucket": a(wp.shuffle(6), wp.bucket(TABLE, 4, buffer=7)),
        "merged leftovers": b(wp.bucket(wp.Buckets.orientation(), 5, merge_leftovers=True)),
        "sync": a(wp.shuffle(6), wp.bucket(TABLE, 3, sync=survey, buffer=8)),
        "balanced": a(
            wp.bucket(TABLE, 3, sync=survey, temperature=math.inf, buffer=15), wp.map_samples(roll)
        ),
        "whole job": a(
            wp.map_samples(roll),
            wp.shuffle(6),
            wp.bucket(wp.Buckets([(8, 5), (5, 8)]), 3),
            wp.decode_images("random"),
            wp.collate(),
        ),
        "stock stages": a(
            wds.select(is_not_third),
            wds.decode(),
            wp.shuffle(5),
            wds.rename(caption="txt"),
            wds.map(tagged),
            wp.bucket(TABLE, 3),
            wds.map(itemgetter(slice(None))),
        ),
        "mix of samples": mix(
            wp.shuffle(6),
            wp.bucket(TABLE, 3, by="__source__"),
            weights={"a": [(0, 1), (30, 4)], "b": 2},
        ),
        "mix of batches": mix(
            sources={"a": a(wp.shuffle(5), wp.bucket(TABLE, 3)), "b": b(wp.bucket(TABLE, 2))},
            strategy="random",
        ),
        "nested mix": mix(
            wp.shuffle(5),
            sources={"a": a(wp.shuffle(3)), "inner": mix(strategy="staggered", on_end="stop")},
        ),
        "mix of shards": mix(
            wp.split(),
            wp.read_tars(),
            wp.shuffle(4),
            sources={name: wp.shards(root / name, passes=passes) for name in "ab"},
        ),
        "mix of many": mix(
            sources={str(n): b() for n in range(14)}, weights={str(n): 9 + n for n in range(14)}
        ),
        "index walk": lists(
            wp.split(),
            records,
            wp.shuffle(5),
            wp.bucket(TABLE, 2),
            wp.fetch("img_path", concurrency=2),
        ),
        "fetch before buffers": lists(
            wp.split(), records, wp.fetch("img_path", concurrency=2), wp.shuffle(4)
        ),
        "shuffled batches": a(
            wp.bucket(TABLE, 3),
            wp.map_samples(roll),
            wp.decode_images("random"),
            wds.map(list),
            wp.shuffle(3),
            wp.collate(),
            wp.shuffle(2),
        ),
        "shuffled mix of batches": mix(
            wp.shuffle(3), sources={"a": a(wp.bucket(TABLE, 3)), "b": b(wp.bucket(TABLE, 2))}
        ),
        "split batches early": addresses(
            "a", wp.bucket(TABLE, 2), wp.split(), wp.fetch(), wp.decode_images(), wp.shuffle(2)
        ),
        "byte ranges": wds.DataPipeline(
            wp.shards(root / "a/001.tar", passes=passes),
            wp.split(byte_ranges=True),
            wp.read_tars(),
            wp.map_samples(roll),
            wp.shuffle(4),
        ),
        "scan": wds.DataPipeline(
            wp.shards(root / "a", passes=passes),
            wp.split(),
            wp.read_addresses(scan=True),
            wp.shuffle(9),
            wp.bucket(TABLE, 3),
            wp.fetch(concurrency=4),
            wp.decode_images("random"),
            wp.collate(),
        ),
        "late": addresses(
            "a",
            wp.shuffle(9),
            global_batches,
            wp.split_batches(),
            wp.fetch(concurrency=4),
            wp.decode_images("random"),
        ),
        "late mix": mix(
            wp.split_batches(),
            wp.fetch(concurrency=4),
            sources={name: addresses(name, wp.shuffle(5), global_batches) for name in "ab"},
        ),
    }


NAMES = (
    "read_tars",
    "gzip",
    "split after reading",
    "shuffled shards",
    "shuffle that fits",
    "shuffle at its byte cap",
    "bucket",
    "merged leftovers",
    "sync",
    "balanced",
    "whole job",
    "stock stages",
    "mix of samples",
    "mix of batches",
    "nested mix",
    "mix of shards",
    "mix of many",
    "index walk",
    "fetch before buffers",
    "late",
    "late mix",
    "shuffled batches",
    "shuffled mix of batches",
    "split batches early",
    "byte ranges",
    "scan",
)
