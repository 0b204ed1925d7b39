"""Parquet rows whose file is null, as img2dataset writes one for each failed download."""

from collections import Counter

import pyarrow as pa
import pytest
import webdataset as wds

import pipeline as wp
from pipeline.formats.records.parquet import Parquet
from tests.support.data import SHAPES, TABLE, assert_balanced, in_order, keys, ranks, take
from tests.support.layouts import IMAGE, jpeg, parquet, write_files

ROWS = 150  # a shard of failures is longer than any run of broken samples may be
HAS_FAILED = [lambda n: n < 20 or n % 3 == 0, lambda n: True, lambda n: n % 4 == 0 or n > 140]


def downloads(has_failed, **options):
    rows = []
    for n in range(ROWS):
        height, width = SHAPES[n % len(SHAPES)]
        row = {"caption": f"row {n}", "url": f"http://127.0.0.1:9/{n}.jpg", "key": f"{n:09}"}
        row |= {"status": "success", "error_message": None, "width": width, "height": height}
        row["jpg"] = jpeg(n)
        if has_failed(n):
            row |= dict.fromkeys(("width", "height", "jpg"))
            row |= {"status": "failed_to_download", "error_message": "HTTP Error 404"}
        rows.append(row)
    table = pa.Table.from_pylist(rows)
    table = table.set_column(7, "jpg", table["jpg"].cast(pa.binary()))
    return parquet(table, row_group_size=100, **options)


@pytest.fixture
def good(tmp_path):
    """Writes three shards, and returns the keys of the rows that have an image."""
    found = []
    for shard, has_failed in enumerate(HAS_FAILED):
        write_files(tmp_path, {f"{shard:05}.parquet": downloads(has_failed)})
        found += [f"{shard:05}.parquet:{n}" for n in range(ROWS) if not has_failed(n)]
    return sorted(found)


def records(url, *stages, fields=None, passes=1, **split):
    source = wp.shards(url, shuffle=False, passes=passes)
    return wds.DataPipeline(source, wp.split(**split), wp.read_records(fields), *stages)


@pytest.mark.parametrize(
    ("stages", "options"),
    [
        ([], {}),
        ([], {"fields": ["jpg", "caption"]}),
        ([], {"slice_samples": 8}),
        ([], {"byte_ranges": True}),
        ([wds.select(lambda sample: sample["status"] == "success")], {}),
        ([wp.batch(1), wp.decode_images(), wp.collate()], {}),
        ([wp.shuffle(20), wp.bucket(TABLE, 1), wp.decode_images(), wp.collate()], {}),
    ],
    ids=["plain", "fields", "slices", "ranges", "select", "batch", "bucket"],
)
def test_failed_downloads_are_dropped_and_counted(tmp_path, good, stages, options, caplog):
    loaders = ranks(records(tmp_path, *stages, **options), 2)
    assert sorted(keys(item for loader in loaders for item in loader)) == good
    dropped = sum((Counter(assert_balanced(loader)["dropped"]) for loader in loaders), Counter())
    assert dropped == {"no file": 3 * ROWS - len(good)}
    assert 1 <= caplog.text.count("Rows without a file are left out") <= 2


@pytest.mark.parametrize("can_slice", [True, False])
def test_ranks_stay_in_step_without_stand_ins(tmp_path, good, can_slice, monkeypatch):
    if not can_slice:
        monkeypatch.setattr(Parquet, "row_groups", lambda self: [(1000, 1 << 30)])
    assert repr(wp.survey(records(tmp_path))).startswith(f"Survey({len(good)} samples")
    assert repr(wp.survey(records(tmp_path), n=40)).startswith("Survey(40 samples")
    stages = wp.shuffle(20), wp.bucket(TABLE, 4, sync=True), wp.decode_images(), wp.collate()
    loaders = ranks(records(tmp_path, *stages, passes=None), 2, steps=20)
    for ours, theirs in zip(*loaders, strict=True):
        assert ours["__bucket__"] == theirs["__bucket__"]
        assert not ours["__filler__"].any() and not theirs["__filler__"].any()
    assert all(assert_balanced(loader)["dropped"]["no file"] for loader in loaders)


@pytest.mark.parametrize("slice_samples", [None, 8])
def test_a_resume_loses_and_repeats_nothing(tmp_path, good, slice_samples):
    data = records(tmp_path, wp.shuffle(5), slice_samples=slice_samples)
    whole, first, resumed = (wp.Loader(data) for _ in range(3))
    seen = take(first, 30)
    resumed.load_state_dict(first.state_dict())
    assert keys([*seen, *resumed]) == keys(whole)
    assert resumed.stats()["dropped"] == whole.stats()["dropped"]

    for loader in ranks(data, 3):
        loader.load_state_dict([first.state_dict()])
        seen += loader
        assert_balanced(loader)
    assert sorted(keys(seen)) == good


def test_a_state_that_holds_failed_downloads_still_loads(tmp_path, good, monkeypatch):
    data = records(tmp_path, wp.shuffle(50), wds.select(lambda s: s["status"] == "success"))
    first, resumed = wp.Loader(data), wp.Loader(data)
    with monkeypatch.context() as patch:  # as release 0.2 read them
        patch.setattr(Parquet, "download_field", lambda self: None)
        seen = take(first, 10)
        state = first.state_dict()
    resumed.load_state_dict(state)
    assert sorted(keys([*seen, *resumed])) == good
    assert_balanced(resumed)


def test_count_leaves_them_out_and_fields_can_keep_them(tmp_path, good):
    assert wp.count(tmp_path) == len(good)
    write_files(tmp_path, {"00000.parquet": downloads(HAS_FAILED[0], write_statistics=False)})
    assert wp.count(tmp_path) == len(good)
    assert len(list(records(tmp_path, fields=["url", "status"]))) == 3 * ROWS


def test_an_endless_chain_of_nothing_but_failures_raises(tmp_path, good):
    data = records(tmp_path / "00001.parquet", passes=None)
    with pytest.raises(wp.PipelineError, match="no row that this reader gets has a file"):
        list(data)
    with pytest.raises(wp.PipelineError, match="found no samples"):
        wp.survey(data)


@pytest.fixture
def mixed(tmp_path):
    images = [None, {"bytes": None, "path": None}, {"bytes": b"", "path": "a.jpg"}]
    images += [{"bytes": jpeg(0), "path": None}] * 2
    table = {"image": pa.array(images, IMAGE), "mask": [None] * 4 + [b"mask"], "n": range(5)}
    table |= {"md5": pa.array([bytes(16)] * 5, pa.binary(16))}
    return write_files(tmp_path, {"a.parquet": parquet(table)}) / "a.parquet"


def test_other_rows_without_a_file_are_dropped_only_ahead_of_a_decoder(mixed):
    any_number = wds.select(lambda sample: sample["n"] >= 0)
    loader = wp.Loader(records(mixed, any_number, wp.batch(2), wp.decode_images(), wp.collate()))
    assert [batch["n"] for batch in loader] == [[3, 4]]
    assert assert_balanced(loader)["dropped"] == {"no file": 3}

    assert len(list(records(mixed))) == wp.count(mixed) == 5
    filled = wp.map_samples(lambda sample, rng: sample | {"image": sample["image"] or jpeg(1)})
    assert len(list(records(mixed, filled, wp.decode_images()))) == 5


def test_a_row_with_a_path_is_kept(tmp_path):
    table = {"image": pa.array([{"bytes": None, "path": "a.jpg"}], IMAGE), "path": ["a.jpg"]}
    table |= {"mask": pa.array([None], pa.binary())}
    write_files(tmp_path, {"a.parquet": parquet(table), "a.jpg": jpeg(0)})
    fetched = wp.fetch("path"), wp.decode_images()
    assert len(list(records(tmp_path, *fetched, fields=["path", "mask"]))) == 1
    with pytest.raises(wp.PipelineError, match=r"Put fetch\(\) before it"):
        list(records(tmp_path, wp.decode_images(field="image")))


def test_pack_goes_on_and_says_how_many_it_left_out(tmp_path, good, mixed, command):
    said = command("pack", tmp_path / "00000.parquet", tmp_path / "a", "--jobs", 1)
    expected = {f"row {n}".encode() for n in range(ROWS) if not HAS_FAILED[0](n)}
    assert {sample["txt"] for sample in in_order(tmp_path / "a")} == expected
    assert f"left out {ROWS - len(expected)} row(s) whose download failed" in said

    assert "Left out 3 row(s) with no image" in command("pack", mixed, tmp_path / "b", "--jobs", 1)
    assert len(list(in_order(tmp_path / "b"))) == 2
    said = command("pack", tmp_path / "00001.parquet", tmp_path / "c", status=1)
    assert "Nothing to pack" in said


def test_count_survives_a_damaged_footer(tmp_path):
    table = {"status": ["a", "b"], "error_message": ["c", None], "jpg": [b"d", None]}
    data, errors = parquet(table, store_schema=False), 0
    footer = int.from_bytes(data[-8:-4], "little")
    for at in range(len(data) - 8 - footer, len(data) - 8):
        write_files(tmp_path, {"a.parquet": data[:at] + b"\0" + data[at + 1 :]})
        try:
            wp.count(tmp_path / "a.parquet")
        except wp.PipelineError:
            errors += 1
    assert errors
