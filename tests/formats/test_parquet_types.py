"""Parquet's dates and nested types, and the columns in the names of its folders."""

import json
from datetime import datetime, time, timedelta, timezone

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import in_order, ranks, take, write_shards
from tests.support.layouts import jpeg, parquet, write_files
from tests.support.servers import Files

NANOSECONDS = 1_000_000_001_001
STAMP, SPAN = pa.timestamp("ns"), pa.duration("ns")
AT, LENGTH = datetime(1970, 1, 1, 0, 16, 40, 1), timedelta(seconds=1000, microseconds=1)


def records(url, *stages, fields=None, storage=None):
    source = wp.shards(url, shuffle=False, passes=1, storage=storage)
    return wds.DataPipeline(source, wp.split(), wp.read_records(fields), *stages)


def own(samples):
    rows = [{k: v for k, v in sample.items() if not k.startswith("__")} for sample in samples]
    return sorted(rows, key=lambda row: row.get("n", 0))


@pytest.mark.parametrize(
    ("kind", "stored", "value"),
    [
        (SPAN, NANOSECONDS, LENGTH),
        (pa.time64("ns"), NANOSECONDS, time(0, 16, 40, 1)),
        (pa.list_(pa.timestamp("ns", "+00:00")), [NANOSECONDS], [AT.replace(tzinfo=timezone.utc)]),
        (pa.large_list(SPAN), [NANOSECONDS, None], [LENGTH, None]),
        (pa.list_(STAMP, 1), [NANOSECONDS], [AT]),
        (pa.map_(pa.string(), STAMP), [("a", NANOSECONDS)], [("a", AT)]),
        (
            pa.list_(pa.struct([("at", STAMP), ("text", pa.string())])),
            [{"at": NANOSECONDS, "text": "a"}],
            [{"at": AT, "text": "a"}],
        ),
    ],
    ids=str,
)
def test_nanoseconds_are_cut_at_any_depth(tmp_path, kind, stored, value):
    write_files(tmp_path, {"a.parquet": parquet({"cell": pa.array([stored] * 8, kind)})})
    data = records(tmp_path, wp.shuffle(4), wp.batch(2), wp.collate())
    first, resumed = wp.Loader(data), wp.Loader(data)
    batches = take(first, 1)
    resumed.load_state_dict(first.state_dict())
    assert [batch["cell"] for batch in [*batches, *resumed]] == [[value] * 2] * 4


def test_sparks_dates_do_not_wrap_around(tmp_path):
    dates = [datetime(9999, 12, 31, 1, 2, 3, 4), datetime(1, 1, 1)]
    table = {"until": dates, "all": [dates, []]}
    write_files(tmp_path, {"a.parquet": parquet(table, use_deprecated_int96_timestamps=True)})
    assert own(records(tmp_path)) == pa.table(table).to_pylist()


def test_pack_and_join_take_these_types_and_the_folders(tmp_path, command):
    table = {"key": ["a"], "jpg": [jpeg(0)], "text": ["a cat"]}
    table |= {"spans": pa.array([[NANOSECONDS]], pa.list_(SPAN)), "half": np.array([1.5], "f2")}
    path = write_files(tmp_path, {"lang=en/a.parquet": parquet(table)}) / "lang=en/a.parquet"
    command("pack", path, tmp_path / "out", "--jobs", 1)
    (packed,) = in_order(tmp_path / "out")
    expected = {"key": "a", "text": "a cat", "spans": ["0:16:40.000001"], "half": 1.5, "lang": "en"}
    assert json.loads(packed["json"]) == expected

    (key,) = write_shards(tmp_path / "tars", [1])
    path.write_bytes(parquet(table | {"key": [key]}))
    for fields in (["spans", "lang"], {"spans": "spans", "LANG": "lang"}):
        (joined,) = in_order(tmp_path / "tars").compose(wp.join(path, fields=fields))
        assert (joined["spans"], joined["lang"]) == ([LENGTH], "en")


@pytest.fixture
def partitioned(tmp_path):
    """Returns a table's folder, which lies below one that only looks like a partition."""
    rows = {"n": range(4), "lang": ["en", "zh/猫 =%41", None, "en"], "year": [2024, -1, 2024, None]}
    rows |= {"prefix": ["09", "0a", "10", "09"], "month": ["01", "12", "01", "12"]}
    folder = tmp_path / "lr=0.1" / "table"
    pq.write_to_dataset(pa.table(rows), folder, partition_cols=list(rows)[1:])
    return folder


def test_folders_give_the_columns_that_pyarrow_finds(partitioned, s3):
    expected = own(pq.read_table(partitioned).to_pylist())
    assert [row["prefix"] for row in expected] == ["09", "0a", "10", "09"]
    assert [row["month"] for row in expected] == [1, 12, 1, 12]
    for url in (partitioned, f"{partitioned}/**/*.parquet", s3.new_bucket(partitioned)):
        assert own(records(url, storage=s3.storage)) == expected
    assert own(sample for loader in ranks(records(partitioned), 4) for sample in loader) == expected

    data = records(partitioned, wp.shuffle(4))
    first, resumed = wp.Loader(data), wp.Loader(data)
    seen = take(first, 1)
    resumed.load_state_dict(first.state_dict())
    assert own([*seen, *resumed]) == expected


def test_fields_may_name_a_folders_column(tmp_path):
    write_files(tmp_path, {"lang=a%2Fb/n=7/a.parquet": parquet({"n": [1, 2]})})
    assert own(records(tmp_path)) == [{"n": 1, "lang": "a/b"}, {"n": 2, "lang": "a/b"}]
    assert own(records(tmp_path, fields=["n"])) == [{"n": 1}, {"n": 2}]
    assert own(records(tmp_path, fields=["lang"])) == [{"lang": "a/b"}] * 2
    with Files(tmp_path) as server:
        url = f"{server.url}/lang%3Da%252Fb/n=7/a.parquet"
        assert own(records(url, fields=["lang"])) == [{"lang": "a/b"}] * 2


def test_a_state_outlives_a_move_into_a_partition(tmp_path):
    """The checksum of a held record must cover only what is in the file."""
    data = parquet({"n": range(6)})
    write_files(tmp_path, {"old/a.parquet": data, "lang=en/a.parquet": data})
    first = wp.Loader(records(tmp_path / "old", wp.shuffle(4)))
    seen = take(first, 1)
    resumed = wp.Loader(records(tmp_path / "lang=en", wp.shuffle(4)))
    resumed.load_state_dict(first.state_dict(), strict=False)
    assert [row["n"] for row in own([*seen, *resumed])] == list(range(6))
