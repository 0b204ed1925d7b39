"""What `dry_run` predicts, against real runs on all ranks."""

import ast
import gzip
import json
import math
import os
import random
from collections import Counter
from zlib import crc32

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.planning import census
from tests.support.breadth import LONG
from tests.support.clips import CLIP_TABLE, write_clips
from tests.support.data import (
    RECORD_FIELDS,
    TABLE,
    samples_of,
    tar_bytes,
    write_index,
    write_records,
    write_shards,
)
from tests.support.layouts import write_hub_parquet, write_kohya
from tests.support.servers import Files

SHAPES = [(32, 32)] * 6 + [(24, 48)] * 3 + [(48, 24)]
SIZES = {(16, 16): 8, (12, 24): 4, (24, 12): 2}
SCHEDULE = {"a": 3, "b": [(3000, 0), (3001, 2)], "c": [(0, 2), (4000, 0.5)]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("counts")
    write_shards(root / "a", [250] * 6, SHAPES, "a")
    write_shards(root / "b", [100, 220, 180, 300], [(24, 48), (48, 24), (48, 24)], "b")
    write_shards(root / "c", [50] * 6, SHAPES, "c")
    for name in "abc":
        write_index(root / name)
    for number in range(3):
        write_records(root / "lists" / f"{number}.txt", 400 + number, f"r{number}-")
    entry = {"data_name": "all", "image_size": [16, 16], "index_level": 2}
    entries = {f"e{n}": entry | {"total": n + 1, "list": [f"lists/{n}.txt"]} for n in range(3)}
    (root / "root.json").write_text(json.dumps(entries))
    write_hub_parquet(root / "hub", [40, 0, 25])
    write_kohya(root / "kohya")
    write_clips(root / "clips", [20, 20])
    return root


def number_of(sample):
    return crc32(sample["__key__"].encode())


def cost(sample):
    return (
        600 + number_of(sample) % 300
        if sample["__key__"][0] == "b"
        else 10 + number_of(sample) % 90
    )


def chains(root, passes):
    def read(name, *stages):
        source = wp.shards(root / name, passes=passes)
        return wds.DataPipeline(source, wp.split(), wp.read_addresses(), *stages)

    def mixed(sources, weights, *stages, **options):
        return wds.DataPipeline(wp.mix(sources, weights, **options), *stages)

    def started(source, *stages):
        return wds.DataPipeline(source, wp.split(), *stages)

    abc = {name: read(name) for name in "abc"}
    ab = {name: read(name) for name in "ab"}
    unsplit = {n: wds.DataPipeline(wp.shards(root / n), wp.read_addresses()) for n in "abc"}
    half = wds.select(lambda sample: int(sample["__key__"][-1]) % 2)
    bucket = wp.bucket(TABLE, SIZES)
    inner = mixed({"a": read("a"), "c": read("c")}, {"a": 1, "c": [(1000, 0), (2000, 1)]})
    batches = {"a": read("a", bucket), "b": read("b", half, wp.batch(3))}
    lists = wp.shards(str(root / "lists/*.txt"), passes=passes)
    return {
        "bucket": read("a", wp.shuffle(50), bucket),
        "full buffer": read("a", wp.bucket(TABLE, 16, buffer=20)),
        "sync": read("a", wp.shuffle(50), wp.bucket(TABLE, SIZES, sync=True)),
        "temperature": read("a", wp.bucket(TABLE, SIZES, temperature=2)),
        "filter": read("a", half, wp.batch(8)),
        "fewer shards": started(
            wp.shards(root / "a", passes=passes),
            wds.select(lambda shard: not shard["url"].endswith("1.tar")),
            wp.read_tars(),
            wp.batch(10),
        ),
        "packed": read("a", wp.batch(500, cost)),
        "records": started(lists, wp.read_records(RECORD_FIELDS), bucket),
        "parquet": started(wp.shards(root / "hub", passes=passes), wp.read_records(), wp.batch(2)),
        "repeats": started(
            wp.files(root / "kohya/img", passes=passes, kohya_repeats=True), wp.batch(1)
        ),
        "clips": samples_of(root / "clips", wp.bucket(CLIP_TABLE, 1), passes=passes),
        "mix": mixed(abc, {"a": 5, "b": 3, "c": 1}, wp.batch(8)),
        "stop": mixed(abc, {"a": 5, "b": 3, "c": 0.3}, wp.batch(8), on_end="stop"),
        "restart": mixed(abc, None, wp.batch(8), on_end="restart"),
        "schedule": mixed(abc, SCHEDULE, half, wp.shuffle(20), bucket),
        "synced schedule": mixed(abc, SCHEDULE, wp.bucket(TABLE, SIZES, sync=True, buffer=60)),
        "balanced schedule": mixed(abc, SCHEDULE, wp.bucket(TABLE, SIZES, None, 48, temperature=3)),
        "staggered": mixed(abc, SCHEDULE, wp.batch(8), strategy="staggered"),
        "pinned": mixed(ab, None, bucket, strategy="pinned"),
        "nested": mixed({"inner": inner, "b": read("b")}, {"inner": 2, "b": 1}, wp.batch(8)),
        "mix of batches": mixed(batches, {"a": 1, "b": [(0, 0), (500, 2)]}),
        "packed mix": mixed(ab, {"a": 9, "b": 1}, wp.batch(1000, cost)),
        "mix of shards": mixed(
            {name: wp.shards(root / name) for name in "ac"},
            {"a": 1, "c": 3},
            *(wp.split(), wp.read_addresses(), wp.batch(32)),
        ),
        "late split": mixed(
            unsplit, SCHEDULE, wp.bucket(TABLE, global_batch_size=12), wp.split_batches()
        ),
        "scepter": wds.DataPipeline(
            wp.scepter_mix(root / "root.json", 4, fields=RECORD_FIELDS, buffer=20)
        ),
    }


def compared_with_a_run(data, world_size, steps):
    """Checks the shapes. Returns the prediction, a rank's mean steps, and the samples by source."""
    found = wp.dry_run(data, world_size=world_size, steps=steps)
    assert ast.literal_eval(repr(found)) == found
    shapes, samples = Counter(), Counter()
    for rank in range(world_size):
        layout = {"rank": rank, "world_size": world_size, "ranks_per_node": world_size}
        for batch in wp.Loader(data, steps=steps, **layout):
            shapes[batch[0].get("__bucket__")] += 1
            samples.update(sample.get("__source__", "") for sample in batch)
    shares = {shape: count / shapes.total() for shape, count in shapes.items() if shape}
    assert found["buckets"] == pytest.approx(shares, abs=0.02)
    return found, shapes.total() / world_size, samples


@pytest.mark.parametrize(
    ("name", "world_size"),
    [
        *[(name, 2) for name in ("bucket", "filter", "packed", "records", "mix")],
        *[(name, 1) for name in ("sync", "fewer shards", "parquet", "stop")],
        *[(name, 1) for name in ("repeats", "clips")],
    ],
)
def test_one_pass(root, name, world_size):
    found, steps, samples = compared_with_a_run(chains(root, 1)[name], world_size, None)
    assert found["steps_per_pass"] == pytest.approx(steps, rel=0.02)
    if name != "stop":
        predicted = {path: own["samples"] for path, own in found["sources"].items()}
        assert predicted == pytest.approx(samples, rel=0.02)
    assert all(list(own) == ["samples"] for own in found["sources"].values())


ENDLESS = ["sync", "temperature", "full buffer", "schedule", "synced schedule", "staggered"]
ENDLESS += ["nested", "mix of batches", "packed mix", "mix of shards", "late split", "scepter"]


@pytest.mark.parametrize(
    ("name", "passes", "world_size"),
    [
        *[(name, None, ranks) for name in ENDLESS for ranks in ([1, 2, 3] if LONG else [2])],
        ("balanced schedule", None, 1),
        ("pinned", None, 3),
        ("mix", 2, 1),
        ("stop", 1, 1),
        ("restart", 1, 2),
    ],
)
def test_the_passes_of_a_run(root, name, passes, world_size):
    found, _, samples = compared_with_a_run(chains(root, passes)[name], world_size, 1200)
    for path, delivered in samples.items():
        own = found["sources"][path]
        assert own["passes"] * own["samples"] == pytest.approx(delivered, rel=0.02), path


def test_a_nested_mix_has_an_entry_as_in_stats(root):
    data = chains(root, None)["nested"]
    sources = wp.dry_run(data, steps=1000)["sources"]
    loader = wp.Loader(data, steps=1000)
    list(loader)
    real = {path: own["passes"] for path, own in loader.stats()["sources"].items()}
    assert {path: math.floor(own["passes"]) for path, own in sources.items()} == real
    assert sources["inner"]["samples"] == 1800


def test_it_says_which_figures_are_estimates(root, monkeypatch):
    assert wp.dry_run(chains(root, None)["mix"])["estimated"] == []
    assert "weights" in wp.dry_run(chains(root, None)["balanced schedule"])["estimated"][0]
    monkeypatch.setattr(census, "_MOST_SAMPLES", 1000)
    found = wp.dry_run(chains(root, None)["filter"])
    assert len(found["estimated"]) == 1 and "wds.select" in found["estimated"][0]
    assert found["sources"][""]["samples"] == pytest.approx(750, rel=0.05)


def test_the_length_of_a_balanced_epoch_is_an_estimate(root):
    found, steps, _ = compared_with_a_run(chains(root, 1)["temperature"], 1, None)
    assert found["steps_per_pass"] == pytest.approx(steps, rel=0.05)
    assert "may repeat more" in found["estimated"][0]


def write_many(folder, shards, suffix=".tar"):
    """Links to a few shards of unequal lengths, whose samples vary in size. Returns the counts."""
    rng = random.Random(0)
    counts = [1700, 2000, 2300]
    for count in counts:
        data = tar_bytes((f"{n}.bin", bytes(rng.randint(500, 1500))) for n in range(count))
        (folder / str(count)).write_bytes(gzip.compress(data) if suffix == ".tgz" else data)
    chosen = rng.choices(counts, k=shards)
    for number, count in enumerate(chosen):
        os.link(folder / str(count), folder / f"{number:03}{suffix}")
    return chosen


def test_of_many_remote_samples_it_reads_few(tmp_path):
    counts = write_many(tmp_path, 500 if LONG else 50)
    with Files(tmp_path) as server:
        urls = [f"{server.url}/{number:03}.tar" for number in range(len(counts))]
        data = samples_of(urls, wp.shuffle(100_000), wp.batch(8))
        found = wp.dry_run(data, world_size=256, num_workers=8)
    assert found["sources"][""]["samples"] == pytest.approx(sum(counts), rel=0.02)
    assert "bytes" in found["estimated"][0]
    assert server.bytes_sent < 10 * (tmp_path / "2000").stat().st_size


@pytest.mark.parametrize("is_stale", [False, True])
def test_recorded_lengths_are_used_unless_the_bytes_contradict_them(tmp_path, is_stale):
    counts = write_many(tmp_path, 40)
    sizes = {f"{at:03}.tar": 1000 if is_stale else count for at, count in enumerate(counts)}
    (tmp_path / "sizes.json").write_text(json.dumps(sizes))
    found = wp.dry_run(samples_of(str(tmp_path / "*.tar")))
    assert found["steps_per_pass"] == pytest.approx(sum(counts), rel=0.02 if is_stale else 0)
    assert bool(found["estimated"]) == is_stale


def test_compressed_shards_are_judged_by_a_few_whole_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(census, "_BYTES_COUNTED", 1)
    counts = write_many(tmp_path, 20, ".tgz")
    found = wp.dry_run(samples_of(str(tmp_path / "*.tgz")))
    assert found["steps_per_pass"] == pytest.approx(sum(counts), rel=0.02) and found["estimated"]
