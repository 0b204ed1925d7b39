"""Lists that were concatenated never yield a row under the wrong header."""

import gzip

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.stages.reading import slicing
from tests.support.data import in_order, ranks, take, tar_bytes
from tests.support.layouts import jpeg, write_files

REFUSED = r"line 202: this is a second header"


def concatenated(second="caption,path"):
    first = "".join(f"{n}.jpg,cat {n}\n" for n in range(200))
    swapped = "".join(f"Cat no. {n},{n}.jpg\n" for n in range(200, 400))
    return f"path,caption\n{first}{second}\n{swapped}"


def records(url, *stages, fields=None, **split):
    source = wp.shards(url, passes=1)
    return wds.DataPipeline(source, wp.split(**split), wp.read_records(fields), *stages)


@pytest.mark.parametrize(
    "second", ["caption,path", "\ufeffCaption, Path", '"caption","path"', "text,path", "text,image"]
)
def test_a_second_header_that_differs_is_refused(tmp_path, second):
    write_files(tmp_path, {"a.csv": concatenated(second)})
    for fields in (None, ["caption"]):
        with pytest.raises(wp.PipelineError, match=REFUSED):
            list(records(tmp_path / "a.csv", fields=fields))


@pytest.mark.parametrize("second", ["caption,key", "text,id"])
def test_a_second_header_among_the_first_lines(tmp_path, second):
    table = f"key,caption\na,cat\n{second}\ndog,b\n"
    write_files(tmp_path, {"t.csv": table, "0.tar": tar_bytes([("a.txt", b"")])})
    joined = in_order(tmp_path / "0.tar").compose(wp.join(tmp_path / "t.csv"))
    for data in (records(tmp_path / "t.csv"), joined):
        with pytest.raises(wp.PipelineError, match="line 3: this is a second header"):
            list(data)


def test_the_same_header_may_come_again(tmp_path):
    write_files(tmp_path, {"a.csv": "path,caption\na.jpg,x\nPath,Caption\nb.jpg,y\n"})
    assert [row["path"] for row in records(tmp_path / "a.csv")] == ["a.jpg", "b.jpg"]


def test_count_pack_files_and_join_refuse_it_too(tmp_path, command):
    tar = tar_bytes([("a.txt", b"")])
    write_files(tmp_path, {"in/metadata.csv": concatenated(), "in/0.jpg": jpeg(0), "0.tar": tar})
    listed = tmp_path / "in/metadata.csv"
    assert REFUSED in command("pack", listed, tmp_path / "out", status=1)
    joined = in_order(tmp_path / "0.tar").compose(wp.join(listed, on="path", missing="keep"))
    for read in (lambda: wp.count(listed), lambda: wp.count(wp.files(listed.parent)), joined):
        with pytest.raises(wp.PipelineError, match=REFUSED):
            read() if callable(read) else list(read)


def test_a_table_whose_key_column_stays_in_its_place(tmp_path):
    table = "n,key,short,long\n1,a,x,y\nn,key,long,short\n2,b,y,x\n"
    write_files(tmp_path, {"t.csv": table, "0.tar": tar_bytes([("b.txt", b"")])})
    with pytest.raises(wp.PipelineError, match="line 3: this is a second header"):
        list(in_order(tmp_path / "0.tar").compose(wp.join(tmp_path / "t.csv")))


@pytest.mark.parametrize("how", ["turns", "ranges", "counted slices", "slices"])
def test_no_reader_of_a_part_yields_a_swapped_row(tmp_path, monkeypatch, how):
    write_files(tmp_path, {"a.csv": concatenated()})
    if how == "slices":
        monkeypatch.setattr(slicing, "_COUNTED_BYTES", 0)
    split = {"slice_samples": 8} if "slices" in how else {"byte_ranges": how == "ranges"}
    errors = 0
    for loader in ranks(records(tmp_path / "a.csv", **split), 5):
        try:
            for row in loader:
                assert row["path"].endswith(".jpg")
        except wp.PipelineError as error:
            assert REFUSED in str(error)
            errors += 1
    assert errors


def test_a_row_that_only_looks_swapped_is_read_in_slices(tmp_path, monkeypatch):
    monkeypatch.setattr(slicing, "_COUNTED_BYTES", 0)
    write_files(tmp_path, {"a.csv": concatenated(second="")})
    assert len(list(records(tmp_path / "a.csv", slice_samples=8))) == 400


@pytest.mark.parametrize("save", [str.encode, lambda text: gzip.compress(text.encode())])
@pytest.mark.parametrize("held", [1, 5])
def test_a_resume_below_the_second_header_is_refused(tmp_path, monkeypatch, save, held):
    """Release 0.2 read past the header, so its states may point there."""
    write_files(tmp_path, {"a.csv": save(concatenated())})
    data = records(tmp_path / "a.csv", wp.shuffle(held))
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.formats.records.text_list._is_another_header", lambda *_: False)
        with pytest.warns(UserWarning, match="not a file name"):
            take(old := wp.Loader(data), 300)
    (resumed := wp.Loader(data)).load_state_dict(old.state_dict())
    with pytest.raises(wp.PipelineError, match=REFUSED):
        take(resumed, 1)
