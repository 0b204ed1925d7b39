"""A cell that holds a list of files becomes the same list, however it is read."""

import pyarrow as pa
import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import assert_balanced, image_bytes, in_order, members, tar_bytes
from tests.support.layouts import IMAGE, jpeg, jsonl, parquet, write_files

FILES = {"a.jpg": jpeg(0), "b.jpg": jpeg(1), "c.png": image_bytes(6, 12, "PNG"), "d": jpeg(2)}
PATHS = [["b.jpg", "c.png"], [], ["a.jpg", None, "d", None], ["c.png"] * 10 + ["b.jpg"]]
LISTS = [[FILES.get(path) for path in paths] for paths in PATHS]
ROWS = [{"image": "a.jpg", "refs": paths, "text": str(n)} for n, paths in enumerate(PATHS)]


def records(url, *stages):
    return wds.DataPipeline(wp.shards(url, passes=1), wp.read_records(), *stages)


def lists_in(samples, field="refs"):
    return [sample[field] for sample in sorted(samples, key=lambda sample: sample["txt"])]


@pytest.mark.parametrize("field", ["refs", ["image", "refs"]])
@pytest.mark.parametrize("table", [jsonl(*ROWS), parquet(ROWS)], ids=["jsonl", "parquet"])
def test_fetch(tmp_path, table, field):
    write_files(tmp_path, FILES | {"list": table})
    (batch,) = records(tmp_path / "list", wp.fetch(field), wp.batch(4), wp.collate())
    assert batch["refs"] == LISTS


def test_files(tmp_path):
    write_files(tmp_path, FILES | {"metadata.jsonl": jsonl(*ROWS)})
    assert lists_in(wds.DataPipeline(wp.files(tmp_path, passes=1), wp.fetch())) == LISTS


def embedded():
    cells = [[data and {"bytes": data, "path": None} for data in files] for files in LISTS]
    refs = pa.array(cells, pa.list_(IMAGE))
    return parquet({"image": [FILES["a.jpg"]] * 4, "refs": refs, "text": list("0123")})


@pytest.mark.parametrize("table", [jsonl(*ROWS), embedded()], ids=["paths", "embedded"])
def test_pack_and_every_way_to_read_its_shards(tmp_path, command, table):
    write_files(tmp_path, FILES | {"list": table})
    command("pack", tmp_path / "list", out := tmp_path / "out", "--jobs", 1)
    assert lists_in(in_order(out)) == LISTS
    # The other sizes in the lists do not make a sample's size ambiguous.
    stages = wp.bucket(wp.Buckets.exact(), 4), wp.fetch(), wp.decode_images()
    for scan in (False, True):
        (batch,) = wds.DataPipeline(wp.shards(out, passes=1), wp.read_addresses(scan=scan), *stages)
        assert lists_in(batch) == LISTS
    joined = in_order(out).compose(wp.join(out / "00000.tar", fields={"refs": "again"}))
    assert lists_in(joined, "again") == LISTS


@pytest.mark.parametrize("options", [[], ["--path-field", "views"]])
def test_pack_takes_a_list_as_the_only_column_of_files(tmp_path, command, options):
    rows = [{"views": paths, "text": str(n)} for n, paths in enumerate(PATHS)]
    write_files(tmp_path, FILES | {"l.jsonl": jsonl(*rows)})
    command("pack", tmp_path / "l.jsonl", tmp_path / "out", "--jobs", 1, *options)
    assert lists_in(in_order(tmp_path / "out"), "views") == LISTS


def test_a_list_with_a_missing_file_is_a_missing_sample(tmp_path):
    write_files(tmp_path, FILES | {"l.jsonl": jsonl(*ROWS, {"refs": ["a.jpg", "gone.jpg"]})})
    with pytest.raises(wp.PipelineError, match=r"gone\.jpg does not exist"):
        list(records(tmp_path / "l.jsonl", wp.fetch("refs")))
    loader = wp.Loader(records(tmp_path / "l.jsonl", wp.fetch("refs", missing="replace")))
    assert len(list(loader)) == 4 and assert_balanced(loader)["dropped"] == {"missing": 1}


def test_members_are_gathered_by_number_and_only_if_they_count_from_0(tmp_path):
    names = [f"r[{n}].jpg" for n in sorted(map(str, range(11)))] + ["copy[1].jpg"]
    write_files(tmp_path, {"0.tar": tar_bytes((f"a.{name}", name.encode()) for name in names)})
    (sample,) = map(members, in_order(tmp_path))
    assert sample["r"] == [b"r[%d].jpg" % n for n in range(11)] and sample["copy[1].jpg"]
