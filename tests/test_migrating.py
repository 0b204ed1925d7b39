"""One test for each row of docs/migrating.md: the behaviour that defines that sampler."""

import json
import math
import re
from collections import Counter

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.clips import clip_bytes
from tests.support.data import (
    RECORD_FIELDS,
    SHAPES,
    TABLE,
    keys,
    ranks,
    samples_of,
    sized,
    take,
    write_index,
    write_records,
    write_shards,
)
from tests.support.processes import ROOT

SQUARE, WIDE, TALL = SHAPES
ONE_SIZE = wp.Buckets([(8, 8)])


def buckets(batches):
    return [batch[0]["__bucket__"] for batch in batches]


def test_every_row_has_its_test():
    rows = re.findall(r"^\| `(\w+)`", (ROOT / "docs/migrating.md").read_text(), re.M)
    assert sorted(rows) == sorted(name[5:] for name in globals() if re.match("test_[A-Z]", name))


def test_MultiResolutionDistributedSampler(folder):
    write_index(folder)
    stage = wp.bucket(wp.Buckets.preset("longcat-256"), global_batch_size=4)
    data = wds.DataPipeline(
        wp.shards(folder, passes=1), wp.read_addresses(), wp.shuffle(99), stage, wp.split_batches()
    )
    one, other = map(list, ranks(data, 2))
    assert buckets(one) == buckets(other) and set(buckets(one)) == {
        (256, 256),
        (176, 352),
        (352, 176),
    }
    assert len(set(keys(one + other))) == 4 * len(one) > 48 - 3 * 4


def test_AspectRatioBatchSampler():
    samples = sized([SQUARE, WIDE, SQUARE, TALL, SQUARE, WIDE])
    stage = wp.bucket(
        wp.Buckets.preset("pixart-512"), 2, survey=wp.survey(samples), min_share=2 / 6
    )
    assert [keys(batch) for batch in samples.compose(stage)] == [["s0", "s2"], ["s1", "s5"], ["s4"]]


def test_BalancedAspectRatioBatchSampler(tmp_path):
    write_shards(tmp_path, [100], shapes=[SQUARE] * 8 + [WIDE])
    samples = samples_of(tmp_path)
    batches = take(
        samples.compose(wp.bucket(TABLE, 4, sync=wp.survey(samples), temperature=math.inf)), 40
    )
    assert Counter(buckets(batches)) == {(16, 16): 20, (12, 24): 20}


def test_WeightedBatchSampler(folder):
    tasks = {
        name: samples_of(folder, wp.bucket(ONE_SIZE, size)) for name, size in (("a", 2), ("b", 5))
    }
    batches = take(wds.DataPipeline(wp.mix(tasks, {"a": 3, "b": 1})), 40)
    assert Counter("".join(s["__source__"] for s in batch) for batch in batches) == {
        "aa": 30,
        "bbbbb": 10,
    }


def test_TrainingSampler(tmp_path):
    every = write_shards(tmp_path, [4] * 6)
    runs = [keys(take(loader, 16)) for loader in ranks(samples_of(tmp_path), 3)]
    first, second = ([key for run in runs for key in run[at : at + 8]] for at in (0, 8))
    assert sorted(first) == sorted(second) == sorted(every) and first != second


def test_NaiveSampler(folder, all_keys):
    runs = [
        keys(wp.Loader(samples_of(folder, passes=1), rank=rank // 2, world_size=2))
        for rank in range(4)
    ]
    assert (
        runs[0] == runs[1] and runs[2] == runs[3] and sorted(runs[0] + runs[2]) == sorted(all_keys)
    )


def test_NodeDistributedSampler(tmp_path):
    write_shards(tmp_path, [1] * 8)
    runs = [
        keys(loader)
        for loader in ranks(samples_of(tmp_path, by="local_rank", passes=1), 4, ranks_per_node=2)
    ]
    assert sorted(runs[1] + runs[3]) == ["s1-0", "s3-0", "s5-0", "s7-0"]


def test_BucketManager():
    assert wp.Buckets.generate(1024).nearest(height=1080, width=1920) == (576, 1024)
    assert wp.Buckets.no_upscale(1024).nearest(height=1080, width=1920) == (768, 1344)


def test_MultiLevelBatchSampler(tmp_path):
    every = write_records(tmp_path / "few.txt", 2, "a") + write_records(
        tmp_path / "many.txt", 38, "b"
    )
    (tmp_path / "root.json").write_text(
        json.dumps({"index_level": 2, "list": ["few.txt", "many.txt"]})
    )
    stages = (
        wp.split(),
        wp.read_records(RECORD_FIELDS),
        wp.shuffle(99),
        wp.bucket(ONE_SIZE, 4),
        wp.fetch("img_path"),
    )
    batches = take(wds.DataPipeline(wp.walk_index(tmp_path / "root.json"), *stages), 30)
    assert Counter(s["prompt"] for batch in batches for s in batch) == Counter(every * 3)


def test_MultiLevelBatchSamplerMultiSource(tmp_path):
    root = {
        name: {
            "data_name": name,
            "total": total,
            "image_size": [side, side],
            "index_level": 1,
            "list": ["a.jpg,x", "b.jpg,y"],
        }
        for name, total, side in (("a", 100, 8), ("b", 10, 16))
    }
    (tmp_path / "root.json").write_text(json.dumps(root))
    source = wp.scepter_mix(
        tmp_path / "root.json", 2, fields=["img_path", "prompt"], multipliers={"b": 5}
    )
    assert Counter(buckets(take(wds.DataPipeline(source), 30))) == {(8, 8): 20, (16, 16): 10}


def test_MixtureOfSamplers(folder):
    children = {name: samples_of(folder, wp.bucket(ONE_SIZE, 2)) for name in "ab"}
    batches = take(wds.DataPipeline(wp.mix(children, {"a": 0.8, "b": 0.2}, "random", agree=1)), 500)
    a, b = ([keys(batch) for batch in batches if batch[0]["__source__"] == name] for name in "ab")
    assert len(a) == pytest.approx(400, abs=30) and a[:30] != b[:30]


def test_ResolutionBatchSampler(tmp_path):
    write_records(tmp_path / "list.txt", 40, shapes=[SQUARE] * 3 + [WIDE])
    data = wds.DataPipeline(
        wp.shards(tmp_path / "list.txt"), wp.split(), wp.read_records(RECORD_FIELDS), wp.shuffle(99)
    )
    batches = take(data.compose(wp.bucket(wp.Buckets.generate(1024), 5)), 80)
    assert Counter(buckets(batches)) == {(1024, 1024): 60, (512, 1024): 20}
    assert all(len(set(keys(batch))) == 5 for batch in batches)


def test_MultiFoldDistributedSampler(folder, all_keys):
    loaders = ranks(samples_of(folder, wp.shuffle(99), passes=3), 2)
    first, second = ([keys(loader) for loader in loaders] for _ in range(2))
    assert sorted(first[0] + first[1]) == sorted(all_keys * 3) and first[0][-9:] != second[0][-9:]


def test_EvalDistributedSampler(folder, all_keys):
    loaders = ranks(samples_of(folder, shuffle=False, passes=1), 4)
    first, second = ([keys(loader) for loader in loaders] for _ in range(2))
    assert first == second and sorted(key for run in first for key in run) == sorted(all_keys)


def test_LoopSampler(folder, all_keys):
    assert Counter(keys(wp.Loader(samples_of(folder), steps=10 * len(all_keys)))) == Counter(
        all_keys * 10
    )


def test_VideoSegAspectRatioBatchSampler():
    clips = [
        {"__key__": str(n), "images": [{"height": h, "width": w}]}
        for n, (h, w) in enumerate([WIDE, TALL, SQUARE, WIDE])
    ]
    data = wds.DataPipeline(
        clips.__iter__, wp.bucket(wp.Buckets.orientation(), 2, merge_leftovers=True, drop_last=True)
    )
    assert [keys(batch) for batch in data] == [["0", "2"], ["1", "3"]]


def test_MultiDataAspectRatioBatchSampler():
    sources = {"a": sized([WIDE, TALL] * 3, "a"), "b": sized([WIDE] * 4, "b")}
    stage = wp.bucket(
        wp.Buckets.orientation(),
        {"a": 2, "b": 3},
        by="__source__",
        merge_leftovers=True,
        drop_last=True,
    )
    batches = wds.DataPipeline(wp.mix(sources, {"a": 6, "b": 4}), stage)
    assert sorted("".join(keys(batch)) for batch in batches) == ["a0a2", "a1a3", "a5a4", "b0b1b2"]


def of_clips(*clips):
    return wds.DataPipeline([{"__key__": "", "mp4": clip_bytes(*clip)} for clip in clips].__iter__)


def test_open_soras_buckets():
    small, large = wp.Buckets([(16, 32)]), wp.Buckets([(36, 72)])
    tables = [small.with_frames([1, 5, 9], 15), large.with_frames([5], 15)]
    table = wp.Buckets.levels(tables, max_upscale=1.118)
    clips = of_clips((20, (34, 68)), (20, (32, 64)), (4, (34, 68)))  # 89% and 79% of the pixels
    assert buckets(clips.compose(wp.bucket(table, 1))) == [(5, 36, 72), (9, 16, 32), (1, 16, 32)]


def test_diffusion_pipes_buckets():
    table = wp.Buckets([(16, 32)]).with_frames([1, 5, 9], 15)
    data = of_clips((16,), (30,), (4,)).compose(wp.bucket(table, 1), wp.decode_videos("middle"))
    found = [(sample["video"].shape[1], round(30 * sample["start_seconds"])) for (sample,) in data]
    assert found == [(5, 4), (9, 7), (1, 2)]
