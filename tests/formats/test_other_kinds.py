"""A file of the wrong kind gives an error that says what the file is and how to read it."""

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.cli.main import main
from tests.support.data import TABLE, image_bytes, in_order, tar_bytes

HEIC, JXL = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", b"\xff\x0a\xfa\x1f"
PARQUET = b"PAR1\x15\x04\x15\xb8" * 99
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
CHAINS = {
    "tars": lambda path: [wp.shards(path, passes=1), wp.read_tars()],
    "records": lambda path: [wp.shards(path, passes=1), wp.read_records()],
    "index": lambda path: [wp.walk_index(path, passes=1), wp.read_tars()],
}


@pytest.mark.parametrize(
    ("name", "data", "chains", "message"),
    [
        ("list.txt", b"000.tar\n001.tar\n", ["tars", "records"], "shards.*with walk_index"),
        ("list.txt", b"000.tar\n" * 999, ["tars"], "not a tar.*000.tar.*walk_index"),
        ("list.csv", b"path,text\na.jpg,x\n", ["tars"], "not a tar.*path,text.*read_records"),
        ("list.txt", b"a.jpg,a cat\n", ["index"], "holds records.*shards"),
        ("cat.jpg", image_bytes(8, 8), ["tars"], "not a tar.*JFIF.*loose files"),
        ("list.parquet", PARQUET, ["tars", "index"], "it is a Parquet file.*read_records"),
        ("a.tar", LFS_POINTER, CHAINS, "it is a Git LFS pointer.*git lfs pull"),
        ("a.tar", b"\n<!DOCTYPE html><p>Sign in", CHAINS, "it is an HTML page.*login"),
        ("cat.jpg", image_bytes(8, 8), ["records", "index"], "UTF-8"),
        (
            "list.xlsx",
            b"PK\x03\x04\x14\0\x06\0\x08\0\0\0!\0b\xee\x9dh",
            ["records", "index"],
            "UTF-8",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind(tmp_path, name, data, chains, message):
    (tmp_path / name).write_bytes(data)
    for chain in chains:
        with pytest.raises(wp.PipelineError, match=f"{name}.*{message}"):
            list(wds.DataPipeline(*CHAINS[chain](tmp_path / name)))


def test_a_folder_of_loose_images_or_of_tables(tmp_path, capsys):
    (tmp_path / "part.arrow").write_bytes(b"ARROW1")
    with pytest.raises(wp.PipelineError, match="holds no tar shards or record lists"):
        list(in_order(tmp_path))
    for name in ("cat.jpg", "cat.txt", "dog.PNG", "dog.PNG.txt"):
        (tmp_path / name).write_bytes(b"a pet")
    with pytest.raises(wp.PipelineError, match=r"loose files such as cat\.jpg.*files\(\).*pack"):
        list(in_order(tmp_path))
    assert main(["inspect", str(tmp_path)]) == 0 and "Loose files, 2" in capsys.readouterr().out
    (tmp_path / "list.txt").write_text("path,text\ncat.jpg,a cat\n")
    assert len(list(wds.DataPipeline(*CHAINS["records"](tmp_path)))) == 1


@pytest.mark.parametrize("name", ["list.txt", "shards.lst"])
def test_inspect_reads_a_list_of_shards(folder, capsys, name):
    (folder / name).write_text("000.tar\n001.tar\n")
    assert main(["inspect", str(folder / name)]) == 0 and "23 samples" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("field", "data", "kind"), [("heic", HEIC, "HEIC"), ("jxl", JXL, "JPEG XL")]
)
def test_an_image_that_we_cannot_decode(tmp_path, caplog, field, data, kind):
    (tmp_path / "a.tar").write_bytes(tar_bytes([(f"{key}.{field}", data) for key in "ab"]))
    one_size = wp.bucket(wp.Buckets([(8, 8)]), 2)
    for stages in ([wp.bucket(TABLE, 2)], [one_size, wp.decode_images()]):
        with pytest.raises(wp.PipelineError, match=f"'a'.*its {field} is a {kind} image.*Convert"):
            list(in_order(tmp_path).compose(*stages))
    (tmp_path / "a.tar").write_bytes(tar_bytes([("a.jpg", data)]))
    assert not list(in_order(tmp_path).compose(wp.bucket(TABLE, 2))) and kind in caplog.text
