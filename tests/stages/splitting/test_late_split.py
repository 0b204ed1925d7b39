import gzip
import json

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.cli.main import main
from pipeline.media.crop import cropped_share
from tests.support.breadth import LONG
from tests.support.data import (
    RECORD_FIELDS,
    SHAPES,
    TABLE,
    assert_balanced,
    fresh_keys,
    image_bytes,
    in_order,
    keys,
    members,
    ranks,
    take,
    tar_bytes,
    write_index,
    write_records,
    write_shards,
)
from tests.support.servers import Files
from tests.support.sorted_data import SDXL, photo_sizes, write_list


def late(url, *stages, size=8, passes=None, drop_last=False):
    return wds.DataPipeline(
        wp.shards(url, passes=passes),
        wp.read_addresses(),
        wp.shuffle(30),
        wp.bucket(TABLE, global_batch_size=size, drop_last=drop_last),
        wp.split_batches(),
        *stages,
    )


@pytest.fixture
def indexed(tmp_path):
    """Each shard holds one shape only."""
    write_shards(tmp_path, [21, 17, 30, 11, 9], shapes=lambda shard: [SHAPES[shard % 3]])
    write_index(tmp_path, "--fields", "number")
    return tmp_path


def test_global_batches_are_the_same_on_any_layout(indexed):
    def global_batches(world_size, workers):
        runs = [
            take(loader, 30) for loader in ranks(late(indexed), world_size, num_workers=workers)
        ]
        assert {len(batch) for run in runs for batch in run} == {8 // world_size}
        return [[sample for part in step for sample in part] for step in zip(*runs, strict=True)]

    expected = global_batches(1, 0)
    for layout in ((1, 3), (2, 2), (4, 0), (8, 1 if LONG else 0)):
        assert [*map(keys, global_batches(*layout))] == [*map(keys, expected)]
    for batch in expected:
        assert {TABLE.nearest(height=s["height"], width=s["width"]) for s in batch} == {
            batch[0]["__bucket__"]
        }


@pytest.mark.parametrize("workers", [0, 3])
def test_with_drop_last_leftovers_are_dropped_and_counted(indexed, workers):
    data = late(indexed, wp.fetch(), passes=1, drop_last=True)
    for loader in ranks(data, 2, num_workers=workers):
        assert [len(batch) for batch in loader] == [4] * 10
        stats = assert_balanced(loader)
        assert (stats["dropped"], stats["held"]) == ({"leftover": 8 // 2}, 0)


def test_every_image_of_a_finite_stream_comes(tmp_path):
    sizes = take(photo_sizes(0), 10_000)
    write_list(tmp_path / "list.csv", sizes)
    data = wds.DataPipeline(
        *(wp.shards(tmp_path / "list.csv", passes=1), wp.read_records(), wp.shuffle(10_000)),
        *(wp.bucket(SDXL, global_batch_size=256), wp.split_batches(), wp.collate()),
    )
    loaders = ranks(data, 2)
    one, other = map(list, loaders)
    assert sorted(fresh_keys(one + other)) == sorted(f"list.csv:{n}" for n in range(10_000))
    assert [b["__bucket__"] for b in one] == [b["__bucket__"] for b in other]
    assert {len(batch["__key__"]) for batch in one + other} == {128}
    stats = assert_balanced(loaders[0])
    assert not stats["dropped"] and stats["borrowed"] > 0
    assert sum(loader.stats()["repeated"] for loader in loaders) < 2000
    for batch in one + other:
        for size in zip(batch["height"], batch["width"], strict=True):
            own = SDXL.nearest(height=size[0], width=size[1])
            assert cropped_share(size, batch["__bucket__"]) <= max(0.3, cropped_share(size, own))


def test_a_reader_fetches_just_its_own_slice(indexed):
    expected = {sample["__key__"]: members(sample) for sample in in_order(indexed)}
    with Files(indexed) as server:
        data = late(f"{server.url}/{{000..004}}.tar", wp.fetch(), passes=1, drop_last=True)
        samples = [s for batch in wp.Loader(data, rank=1, world_size=4) for s in batch]
    assert all(expected[s["__key__"]].items() <= s.items() for s in samples)
    assert len(server.gets(".tar")) == 5 + len(samples) == 25  # plus one for each shard's head


def test_fetch_takes_its_own_storage_options_for_the_files_of_records(tmp_path):
    write_records(tmp_path / "list.txt", 3)
    with Files(tmp_path) as server:
        data = wds.DataPipeline(
            wp.shards(f"{server.url}/list.txt", passes=1, storage={"headers": {"x-for": "list"}}),
            wp.read_records(RECORD_FIELDS),
            wp.fetch("img_path", storage={"headers": {"x-for": "files"}}),
        )
        assert len(list(data)) == 3
    assert {request.headers["x-for"] for request in server.gets(".txt")} == {"list"}
    assert {request.headers["x-for"] for request in server.gets(".jpg")} == {"files"}


def test_indexed_fields_filter_and_group_before_fetching(indexed):
    data = wds.DataPipeline(
        wp.walk_index(indexed / "index.json", passes=1),
        wp.read_addresses(),
        wds.select(lambda sample: sample["number"] < 2),
        wp.bucket(wp.Buckets([(8, 8)]), 5, by="number"),
        wp.fetch(),
    )
    assert [[json.loads(s["json"])["number"] for s in batch] for batch in data] == [
        [0] * 5,
        [1] * 5,
    ]


def test_index_finds_sizes_and_fields_in_any_json_member(tmp_path):
    facts = b'{"height": 24, "width": 48, "frames": 9}'
    listed = [("a.mp4.json", facts), ("b.json.gz", gzip.compress(facts))]
    listed += [("c.json", b'{"frames": 9}'), ("c.mp4.json", facts), ("c.notes.json", b"{")]
    (tmp_path / "a.tar").write_bytes(tar_bytes(listed))
    write_index(tmp_path, "--fields", "frames")
    addresses = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.read_addresses())
    assert [(s["height"], s["width"], s["frames"]) for s in addresses] == [(24, 48, 9)] * 3


@pytest.mark.parametrize("picture", ["jpg", "photo.jpg"])
def test_an_image_with_a_mask_of_another_size_splits_late(tmp_path, picture):
    listed = [(f"a.{picture}", image_bytes(24, 48)), ("a.mask.png", image_bytes(8, 4, "PNG"))]
    listed += [(f"b.{picture}", image_bytes(32, 32)), ("b.mask.png", image_bytes(32, 32, "PNG"))]
    (tmp_path / "a.tar").write_bytes(tar_bytes(listed))

    def buckets(size):
        data = wds.DataPipeline(
            wp.shards(tmp_path, passes=1),
            wp.read_addresses(),
            wp.bucket(TABLE, global_batch_size=1, size=size),
            wp.split_batches(),
            wp.fetch(),
        )
        return [sample["__bucket__"] for (sample,) in wp.Loader(data)]

    write_index(tmp_path)
    assert buckets(picture) == [(12, 24), (16, 16)] and buckets("mask.png") == [(24, 12), (16, 16)]
    if picture == "jpg":
        assert buckets(None) == buckets(picture)
    else:
        with pytest.raises(wp.PipelineError, match=r"'a'.* differ in size.*size="):
            buckets(None)
    write_index(tmp_path, "--size", "mask.png")
    assert buckets(None) == buckets("mask.png")
    assert main(["index", str(tmp_path), "--size", "jpeg"]) == 1


def test_a_tiny_bucket_is_trained_on_with_repeats_rather_than_short(tmp_path):
    write_shards(tmp_path, [3])
    write_index(tmp_path)
    assert [len(batch) for batch in take(late(tmp_path), 3)] == [8] * 3


def test_a_global_batch_must_divide_and_fit(indexed):
    with pytest.raises(wp.PipelineError, match="8 does not divide among 3"):
        take(wp.Loader(late(indexed), rank=0, world_size=3), 1)
    tight = wds.DataPipeline(
        wp.shards(indexed), wp.read_addresses(), wp.bucket(TABLE, global_batch_size=8, buffer=8)
    )
    with pytest.raises(wp.PipelineError, match="Raise buffer"):
        take(tight, 9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data + bytes(512), "no longer matches its sidecar"),
        (lambda data: data.replace(b"caption", b"CAPTION"), "no longer matches its sidecar"),
        (gzip.compress, "compressed.*cannot split late"),
    ],
)
def test_a_shard_that_has_changed_is_refused(indexed, change, message):
    (indexed / "001.tar").write_bytes(change((indexed / "001.tar").read_bytes()))
    with pytest.raises(wp.PipelineError, match=rf"001\.tar.*{message}"):
        list(late(indexed, wp.fetch(), passes=1))


@pytest.mark.parametrize("damaged", ["s11", "s1-0", r"\ud800"])
def test_a_sample_never_gets_a_damaged_key_from_its_sidecar(indexed, damaged):
    sidecar = indexed / "001.tar.index.json"
    sidecar.write_text(sidecar.read_text().replace('"s1-1"', f'"{damaged}"'))
    with pytest.raises(
        wp.PipelineError, match=r"001\.tar no longer matches.*'s1-1'.*different key"
    ):
        list(late(indexed, wp.fetch(), passes=1))


def test_a_missing_sidecar_names_the_command(folder):
    with pytest.raises(wp.PipelineError, match="wds-pipeline index"):
        take(late(folder), 1)


def test_each_rank_keeps_its_own_mean_crop_when_it_resumes_from_a_list(indexed):
    data = late(indexed, wp.fetch(), wp.decode_images("random", scale=(0.3, 1)))
    old, new = ranks(data, 2), ranks(data, 2)
    for loader in old:
        take(loader, 3)
    for loader in new:
        loader.load_state_dict([each.state_dict() for each in old])
    one, other = (loader.stats()["mean_crop"] for loader in old)
    assert one != other and [loader.stats()["mean_crop"] for loader in new] == [one, other]
