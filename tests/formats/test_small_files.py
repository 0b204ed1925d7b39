"""A small file cannot take much memory."""

import bz2
import gzip
import io
import lzma
import pickle
import random
import struct
import tarfile
import tracemalloc
import zipfile
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pytest
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from pipeline.formats.braces import expanded
from pipeline.formats.members import with_decoded_members
from pipeline.media.arrays.fields import tensors_in
from pipeline.media.crop import Framing
from pipeline.media.image import decoding as image
from tests.support.data import encoded, in_order, tar_bytes
from tests.support.jobs import npy, pt
from tests.support.layouts import IMAGE, parquet, write_files
from tests.support.servers import Files
from tests.support.versions import needs_pt

POOLS = []  # Arrow crashes if a pool is freed before its buffers
OVER_A_LIMIT = r"is over the limit.*WDS_PIPELINE_MAX_"


@contextmanager
def within(megabytes):
    """Asserts that Python, NumPy and Arrow together stay within this much memory."""
    usual = pa.default_memory_pool()
    POOLS.append(pool := pa.proxy_memory_pool(usual))
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] + pool.max_memory() < megabytes << 20
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(usual)


def repeated(value, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int32), [value])


def in_one_list(values, empty_rows=0):
    return pa.ListArray.from_arrays([0] + [len(values)] * (1 + empty_rows), values)


def records(url):
    return wds.DataPipeline(wp.shards(url, passes=1), wp.read_records())


def joined(table):
    write_files(table.parent, {"0.tar": tar_bytes([("0.txt", b"")])})
    return in_order(table.parent / "0.tar").compose(wp.join(table))


LONG, DELTA = "x" * 50_000, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
LONG_TEXT = b"x" * 9**6
ZEROS = np.broadcast_to(np.int8(0), 10_000_000)
LISTS = {
    "a long list": lambda: parquet({"key": in_one_list(ZEROS)}),
    "one long list among empty ones": lambda: parquet({"key": in_one_list(ZEROS, 5000)}),
    "a dictionary": lambda: parquet({"key": repeated(LONG, 20_000)}),
    "repeated text": lambda: parquet({"key": repeated(LONG, 20_000)}, store_schema=False),
    "a list of repeated text": lambda: parquet(
        {"key": in_one_list(repeated(LONG, 20_000))}, store_schema=False
    ),
    "delta-encoded text": lambda: parquet({"key": [LONG] * 2000}, **DELTA),
    "one page": lambda: parquet({"key": [LONG * 1400]}, compression="zstd", use_dictionary=False),
    "wide nulls": lambda: parquet({"key": pa.nulls(100, pa.binary(1_000_000))}),
    "many rows": lambda: parquet({"key": ZEROS[:2_000_000]}),
    "nested JSON": lambda: gzip.compress(b'{"key": [%s[]]}\n' % (b"[]," * 200_000)) * 50,
    "long lines": lambda: bz2.compress(b"key,text\n") + bz2.compress(b"a,%b\n" % LONG_TEXT) * 999,
}


@pytest.mark.parametrize("kind", LISTS)
def test_a_list_or_a_table_that_expands_too_far_is_refused(tmp_path, kind):
    data = LISTS[kind]()
    assert len(data) < 100_000
    write_files(tmp_path, {"list": data})
    for chain in (records(tmp_path / "list"), joined(tmp_path / "list")):
        with within(120), pytest.raises(wp.PipelineError, match=f"list.*{OVER_A_LIMIT}"):
            for _ in chain:
                pass


@pytest.mark.parametrize("store_schema", [True, False])
def test_a_dictionary_counts_in_full_towards_a_table(tmp_path, monkeypatch, store_schema):
    table = {"key": range(1000), "n": repeated(LONG, 1000)}
    write_files(tmp_path, {"t": parquet(table, store_schema=store_schema)})
    assert next(iter(joined(tmp_path / "t")))["n"] == LONG
    monkeypatch.setenv("WDS_PIPELINE_MAX_TABLE_BYTES", "5000000")
    with within(20), pytest.raises(wp.PipelineError, match="MAX_TABLE_BYTES"):
        list(joined(tmp_path / "t"))


def test_a_row_counts_as_a_sample(tmp_path, monkeypatch):
    write_files(tmp_path, {"t": parquet({"n": in_one_list(ZEROS[:500_000])})})
    monkeypatch.setenv("WDS_PIPELINE_MAX_SAMPLE_BYTES", "5000000")
    with within(5), pytest.raises(wp.PipelineError, match="MAX_SAMPLE_BYTES"):
        list(records(tmp_path / "t"))


def test_metadata_that_expands_too_far_is_refused(tmp_path):
    metadata = parquet({"file_name": repeated("a.jpg", 3_000_000)})
    write_files(tmp_path, {"a.jpg": "", "metadata.parquet": metadata})
    with within(5), pytest.raises(wp.PipelineError, match=OVER_A_LIMIT):
        wp.count(wp.files(tmp_path))


def test_ordinary_nested_columns_are_read(tmp_path):
    rng = random.Random(0)
    tags = [[rng.randbytes(20).hex() for _ in range(8)] for _ in range(2000)]
    table = {"tags": tags, "boxes": [[{"tag": tag, "x": 1} for tag in own] for own in tags]}
    table["exif"] = pa.array([[(own[0], own[1])] for own in tags], pa.map_("string", "string"))
    views = [[{"bytes": own[0].encode(), "path": None}] for own in tags]
    table |= {"views": pa.array(views, pa.list_(IMAGE)), "mask": [[1] * 77] * 2000}
    table["class"] = pa.array([1, 2] * 1000).dictionary_encode()
    data = parquet(table, dictionary_pagesize_limit=200_000, row_group_size=1500)
    with Files(write_files(tmp_path, {"t": data})) as server:
        for url in (tmp_path / "t", f"{server.url}/t"):
            assert [row["tags"] for row in records(url)] == tags


def test_a_table_whose_rows_each_have_their_own_keys(tmp_path):
    write_files(tmp_path, {"t": "".join(f'{{"key": {n}, "c{n}": 1}}\n' for n in range(4000))})
    with within(20), pytest.raises(wp.PipelineError, match=f"4,001 columns.*{OVER_A_LIMIT}"):
        list(joined(tmp_path / "t"))


def test_hard_links_in_a_table_share_their_bytes(tmp_path):
    with tarfile.open(tmp_path / "t", "w:gz") as archive:
        for number in range(200):
            header = tarfile.TarInfo(f"{199 - number}.n")
            if number:
                header.type, header.linkname = tarfile.LNKTYPE, "199.n"
            else:
                header.size = 500_000
            archive.addfile(header, io.BytesIO(bytes(header.size)))
    with within(20):
        assert next(iter(joined(tmp_path / "t")))["n"] == bytes(500_000)


def test_a_quoted_row_cannot_go_on_for_ever(tmp_path):
    write_files(tmp_path, {"t": b"path,text\na.jpg," + b'"%b\n",' % (b"x" * 200) * 10_000})
    with pytest.raises(wp.PipelineError, match=r"line 2: a quoted row .*MAX_LINE_BYTES"):
        list(records(tmp_path / "t"))


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_an_index_that_expands_too_far_is_refused(tmp_path, compress):
    write_files(tmp_path, {"index.json": compress(b"[") + compress(b"[]," * 50_000) * 240})
    with within(20), pytest.raises(wp.PipelineError, match="MAX_EXPANSION"):
        next(iter(wds.DataPipeline(wp.walk_index(tmp_path / "index.json"))))


def test_the_patterns_of_an_index_count_together(tmp_path, monkeypatch):
    write_files(tmp_path, {"index.txt": f"{'x' * 200}-{{0..99}}.tar\n" * 100})
    monkeypatch.setenv("WDS_PIPELINE_MAX_DOCUMENT_BYTES", "100000")
    with pytest.raises(wp.PipelineError, match="MAX_DOCUMENT_BYTES"):
        next(iter(wds.DataPipeline(wp.walk_index(tmp_path / "index.txt"))))


def test_leading_zeros_do_not_hide_the_length_of_a_range():
    with pytest.raises(wp.PipelineError, match="MAX_PATTERN_URLS"):
        expanded(f"{{{0:040}..{2_000_000:040}}}.tar", "The URLs")


def test_the_values_of_a_json_member_count(monkeypatch):
    monkeypatch.setenv("WDS_PIPELINE_MAX_MEMBER_BYTES", "4000000")
    sample = {"json": b"[%b[]]" % (b"[]," * 500_000)}
    with within(5), pytest.raises(wp.BrokenSample, match="MAX_MEMBER_BYTES"):
        with_decoded_members(sample, ["json"])
    with within(5), pytest.raises(wp.BrokenSample, match="MAX_MEMBER_BYTES"):
        wp.size_of(sample)


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def with_pickle(code):
    whole = zipfile.ZipFile(io.BytesIO(pt({})))
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in whole.namelist():
            archive.writestr(name, code if name.endswith(".pkl") else whole.read(name))
    return file.getvalue()


def doubling(times):
    def encoded_as(codec):
        return pickle.BINUNICODE + struct.pack("<I", len(codec)) + codec + b"\x86R"

    calls = b"c_codecs\nencode\n" * (times + 1)
    return b"\x80\x02%bX\1\0\0\0a%b%b." % (calls, encoded_as(b"ascii"), encoded_as(b"hex") * times)


@pytest.mark.parametrize(
    ("field", "make", "why"),
    [
        ("npz", lambda: npz(a=np.full(20_000_000, b"ab")), "MAX_MEMBER_BYTES"),
        ("npz", lambda: npz(a=np.full(2_000_000, b"ab")), "MAX_EXPANSION"),
        ("npy", lambda: npy(np.full((300_000,) + (1,) * 30, b"a")), "MAX_MEMBER_BYTES"),
        pytest.param("pt", lambda: with_pickle(b"]" * 2**21 + b"."), "EXPANSION", marks=needs_pt),
        pytest.param("pt", lambda: with_pickle(doubling(26)), "copies values", marks=needs_pt),
    ],
)
def test_an_array_file_that_expands_too_far_is_broken(field, make, why):
    data = make()
    with within(5), pytest.raises(wp.BrokenSample, match=why):
        tensors_in(field, data)


@needs_pt
def test_ordinary_values_in_array_files_are_read():
    plain = {"a": b"a", "long": b"bytes", "again": b"bytes", "size": torch.Size([2, 3])}
    assert tensors_in("pt", pt(plain)) == plain
    loaded = tensors_in("npz", npz(mask=np.zeros(80 << 20, bool), tags=np.array(["a", "b"])))
    assert loaded["mask"].shape == (80 << 20,) and loaded["tags"] == ["a", "b"]


@pytest.mark.parametrize(("mode", "filter"), [("1", "bicubic"), ("P", "bicubic"), ("1", "nearest")])
def test_an_image_that_expands_too_far_is_broken(mode, filter):
    data = encoded(Image.new(mode, (9000, 9000)), "PNG")
    with within(5), pytest.raises(wp.BrokenSample, match="MAX_EXPANSION"):
        image.decode(data, image.Placing((8, 8), Framing()), image.Method(filter))
