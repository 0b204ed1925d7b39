import json
import shutil
import tracemalloc
from collections import Counter

import fsspec
import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import RECORD_FIELDS, keys, ranks, take, write_records, write_shards
from tests.support.servers import Files


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content) if isinstance(content, dict) else "\n".join(content))
    return path


def records(url, passes=1, **options):
    return wds.DataPipeline(
        wp.walk_index(url, passes=passes, **options), wp.split(), wp.read_records(RECORD_FIELDS)
    )


def prompts(samples):
    return sorted(sample["prompt"] for sample in samples)


@pytest.fixture
def tree(tmp_path):
    """An index of three levels, whose record lists differ greatly in size."""
    counts = {"a": 2, "b": 30, "c": 5}
    every = [
        p
        for n, count in counts.items()
        for p in write_records(tmp_path / f"tree/leaves/{n}.txt", count, n)
    ]
    write(tmp_path / "tree/middle/one.txt", ["../leaves/a.txt", "", "../leaves/b.txt\r"])
    write(tmp_path / "tree/middle/two.txt", ["../leaves/c.txt"])
    root = write(
        tmp_path / "tree/root.json",
        {"index_level": 3, "list": ["middle/one.txt", "middle/two.txt"]},
    )
    return root, sorted(every)


def test_each_record_comes_once_per_pass_on_any_store(tree, s3):
    root, every = tree
    for url in (root, f"{s3.new_bucket(root.parent)}/root.json"):
        loaders = ranks(records(url, passes=2, storage=s3.storage), 3)
        assert prompts(sample for loader in loaders for sample in loader) == sorted(every * 2)


def test_any_fsspec_store(tree):
    root, every = tree
    fsspec.filesystem("memory").put(str(root.parent), "/tree", recursive=True)
    samples = list(records("memory://tree/root.json").compose(wp.fetch("img_path")))
    assert prompts(samples) == every and all(sample["jpg"] for sample in samples)


def test_inline_records(tmp_path):
    root = write(
        tmp_path / "root.json",
        {"index_level": 1, "list": ["a.jpg#;#4#;#3#;#x, y", "b.jpg#;#4#;#3#;#z"]},
    )
    assert prompts(records(root)) == ["x, y", "z"]


def test_lists_of_shards_and_wids(folder, all_keys):
    names = sorted(path.name for path in folder.iterdir())
    listed = [{"url": name, "nsamples": 0} for name in names]
    write(folder / "part.json", {"wids_version": 1, "shardlist": listed[:2]})
    datasets = [{"source_url": "part.json"}, {"shardlist": listed[2:4]}]
    wids = {"wids_version": 1, "base": str(folder), "shardlist": listed[4:], "datasets": datasets}
    for root in (
        write(folder / "list.txt", ["# shards", *names]),
        write(folder.parent / "wids.json", wids),
    ):
        data = wds.DataPipeline(wp.walk_index(root, passes=1), wp.read_tars())
        assert sorted(keys(data)) == sorted(all_keys)


def test_paths_from_the_bucket_and_a_moved_index(tree, tmp_path, s3):
    root, every = tree
    write(root.parent / "middle/two.txt", ["tree/leaves/c.txt"])
    assert (
        prompts(records(f"{s3.new_bucket(tmp_path)}/tree/root.json", storage=s3.storage)) == every
    )
    write(
        root, {"index_level": 3, "list": [f"{root.parent}/middle/{n}.txt" for n in ("one", "two")]}
    )
    shutil.move(root.parent, tmp_path / "moved")
    assert prompts(records(tmp_path / "moved/root.json")) == every


@pytest.mark.parametrize(
    ("level", "two", "message"),
    [
        (3, ["../leaves/gone.txt"], r"gone\.txt does not exist.*root\.json -> .*two\.txt"),
        (3, [""], r"two\.txt is an empty list.*root\.json"),
        (3, ["pipe:touch owned"], r"two\.txt lists.*pipe:.*root\.json"),
        (9, ["two.txt"], r"cycle.*root\.json -> .*two\.txt"),
        (4, ["../leaves/c.txt"], r"c\.txt holds records.*level.*root\.json -> .*two\.txt"),
        (2, ["../leaves/c.txt"], r"two\.txt, line 1: expected.*root\.json"),
        (0, [], "index_level 0"),
    ],
)
def test_errors_give_the_chain_of_files(tree, level, two, message):
    root, _ = tree
    write(root, {"index_level": level, "list": ["middle/two.txt"]})
    write(root.parent / "middle/two.txt", two)
    with pytest.raises(wp.PipelineError, match=message):
        list(records(root))


def test_a_root_named_json_must_be_json(tmp_path):
    with pytest.raises(wp.PipelineError, match="not valid JSON"):
        list(records(write(tmp_path / "root.json", ["// exported", "{}"])))


def test_a_million_leaves_start_after_a_handful_of_requests(tmp_path):
    # The server ignores the query, so three files stand for 10,101 lists of 100 entries.
    write_shards(tmp_path, [2])
    for name, below in (
        ("root.txt", "middle.txt"),
        ("middle.txt", "last.txt"),
        ("last.txt", "000.tar"),
    ):
        write(tmp_path / name, [f"{below}?{number}" for number in range(100)])
    with Files(tmp_path) as server:
        tracemalloc.start()
        take(
            wp.Loader(
                wds.DataPipeline(
                    wp.walk_index(f"{server.url}/root.txt"), wp.split(), wp.read_tars()
                ),
                rank=0,
                world_size=8,
            ),
            1,
        )
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert len([r for r in server.gets() if ".txt" in r.path]) == 3 and len(server.gets()) <= 7
    assert peak < 100e6


def test_lists_are_cached_within_a_cap(tree, monkeypatch):
    root, _ = tree
    for cap, reads in ((100, 1), (1, 4)):
        monkeypatch.setattr("pipeline.stages.sources.tree._ENTRIES_CACHED", cap)
        with Files(root.parent) as server:
            list(
                wds.DataPipeline(wp.walk_index(f"{server.url}/root.json", shuffle=False, passes=4))
            )
        assert len(server.gets("one.txt")) == reads


@pytest.fixture
def multi_source(tmp_path):
    write_records(tmp_path / "images/cats.txt", 6, "cat")
    write_records(tmp_path / "images/dogs.txt", 6, "dog")
    entries = {
        "cats_wide": {
            "data_name": "Cats",
            "total": 300,
            "image_size": [8, 16],
            "list": ["images/cats.txt"],
        },
        "dogs": {
            "data_name": "dogs",
            "total": 50,
            "image_type": "tall",
            "list": ["images/dogs.txt"],
        },
        "other": {"data_name": "other", "total": 9, "list": ["missing.txt"]},
    }
    return write(
        tmp_path / "root.json", {k: {**entry, "index_level": 2} for k, entry in entries.items()}
    )


def test_a_multi_source_root_becomes_a_mix(multi_source, tmp_path):
    source = wp.scepter_mix(
        multi_source,
        2,
        fields=RECORD_FIELDS,
        select=["Cats", "dogs"],
        multipliers={"dogs": 2},
        image_sizes={"tall": (16, 8)},
        extra={"kind": "photo"},
        source_extra={"Cats": {"kind": "cat"}, "other": {"leak": 1}},
        path_prefix=str(tmp_path / "images"),
        prompt_prefix="a ",
    )
    data = wds.DataPipeline(source, wp.fetch("img_path"), wp.decode_images(), wp.collate())
    batches = list(wp.Loader(data, steps=40))
    seen = Counter(
        (*b["__source__"], *set(b["kind"]), b["image"].shape, b["prompt"][1][:12]) for b in batches
    )
    assert seen == {
        ("cats_wide", "cats_wide", "cat", (2, 3, 8, 16), "a prompt cat"): 30,
        ("dogs", "dogs", "photo", (2, 3, 16, 8), "a prompt dog"): 10,
    }
    assert not any("leak" in batch for batch in batches)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": ["cats"]}, "cats"),
        ({"select": []}, "empty"),
        ({"multipliers": {"x": 1}}, "'x'"),
        ({}, "image_size"),
    ],
)
def test_mistakes_about_a_multi_source_root_are_named(multi_source, options, message):
    with pytest.raises(wp.PipelineError, match=message):
        wp.scepter_mix(multi_source, 2, fields=RECORD_FIELDS, **options)
    with pytest.raises(wp.PipelineError, match="scepter_mix"):
        list(records(multi_source))
