import bz2
import gzip
import lzma
import re
import subprocess
import tarfile
import warnings

import pytest
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st

import pipeline as wp
from pipeline.base.sample import ShardPass
from pipeline.formats.tar.samples import sample_at, scan
from pipeline.storage.reads.windows import StreamWindow
from tests.support.data import (
    in_order,
    keys,
    members,
    members_of,
    special,
    take,
    tar_bytes,
    write_shards,
)

FORMATS = (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)


def stock(path):
    samples = wds.DataPipeline(wds.SimpleShardList([str(path)]), wds.tarfile_to_samples())
    return [members(sample) for sample in samples]


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "a.tar").write_bytes(data)
        return [members(sample) for sample in in_order(tmp_path / "a.tar", **options)]

    return read


def test_public_tars_yield_the_same_samples_as_stock(shared):
    tars = [p for p in (shared / "public").rglob("*") if re.search(r"\.(tar|tgz|tar\.gz)$", p.name)]
    assert len(tars) == 5
    for path in tars:
        assert [members(sample) for sample in in_order(path)] == stock(path) != []


def test_a_public_shard_runs_through_the_whole_job(shared):
    table = wp.Buckets.preset("sdxl")
    samples = in_order(shared / "public/dalle2-pytorch/0.tar")
    data = samples.compose(wp.shuffle(10), wp.bucket(table, 2), wp.decode_images(), wp.collate())
    batches = list(wp.Loader(data))
    assert len(set(keys(batches))) == 7
    for batch in batches:
        assert batch["image"].shape == (len(batch["txt"]), 3, *batch["__bucket__"])
        assert all(isinstance(text, str) and text for text in batch["txt"])


names = st.lists(st.text("abcXYZ é日-", min_size=1, max_size=28), min_size=1, max_size=4).map(
    "/".join
)
fields = st.dictionaries(
    st.sampled_from(["jpg", "txt", "seg.png", "json"]),
    st.builds(bytes.__mul__, st.binary(max_size=8), st.sampled_from([0, 1, 64, 65, 300])),
    min_size=1,
)


@given(
    st.dictionaries(names, fields, max_size=8),
    st.sampled_from(FORMATS),
    st.integers(1, 3000),
    st.booleans(),
)
def test_the_parser_agrees_with_tarfile_however_the_bytes_arrive(samples, format, chunk, timed):
    listed = []
    for key, sample in samples.items():
        for field, value in sample.items():
            listed.append((header := tarfile.TarInfo(f"{key}.{field}"), value))
            header.mtime = 1.5 + len(value) if timed else 0  # a fraction forces a pax header
    data, shard_pass = tar_bytes(listed, format), ShardPass("", (), 0)

    def scanned(offset=0, first=0):
        chunks = (data[at : at + chunk] for at in range(offset, len(data), chunk))
        return list(scan(StreamWindow(chunks, offset), "url", shard_pass, None, offset, first))

    found = scanned()
    assert [members(s) for s in found] == [{"__key__": key, **s} for key, s in samples.items()]
    for sample in found:
        _, offset, length, index = address = sample["__address__"]
        assert sample_at(data[offset : offset + length], "url", address, None) == sample
        assert scanned(offset + length, index + 1) == found[index + 1 :]


def test_shards_from_webdatasets_writer_and_from_tar(tmp_path):
    with wds.TarWriter(str(tmp_path / "writer.tar")) as writer:
        for number in range(30):
            writer.write({"__key__": f"{'d' * 5 * number}/{number}", "bin": b"x" * 9000 * number})
    (tmp_path / "files").mkdir()
    for name in ("a.jpg", "a.txt", "b" * 120 + ".jpg"):
        (tmp_path / "files" / name).write_bytes(name.encode())
    for format in ("gnu", "posix"):
        command = ["tar", "--sort=name", f"--format={format}", "-cf", f"../{format}.tar", "."]
        subprocess.run(command, cwd=tmp_path / "files", check=True)
    for name, count in (("writer", 30), ("gnu", 2), ("posix", 2)):
        found = [members(sample) for sample in in_order(tmp_path / f"{name}.tar")]
        assert found == stock(tmp_path / f"{name}.tar") and len(found) == count


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_compression_is_detected_from_the_bytes(read, compress):
    data = tar_bytes([("a.txt", b"1"), ("b.txt", b"2" * 200_000)])
    assert read(compress(data)) == read(data) != []
    with pytest.raises(wp.PipelineError, match=r"a\.tar is cut short"):
        read(compress(data)[:-20])


def test_a_tar_cut_anywhere_is_an_error_after_whole_samples_only(tmp_path):
    data = tar_bytes(m for n in range(3) for m in members_of(f"{'k' * 60 * n}-{n}", (8, 8)))
    (path := tmp_path / "a.tar").write_bytes(data)
    whole = [members(sample) for sample in in_order(path)]
    end = -(-len(data.rstrip(b"\0")) // 512) * 512 + 1024
    for cut in sorted({*range(0, end, 512), *range(1, end, 97)} - {end - 512}):
        path.write_bytes(data[:cut])
        found = []
        with pytest.raises(wp.PipelineError, match=r"a\.tar is cut short"):
            found.extend(members(sample) for sample in in_order(path))
        assert found == whole[: len(found)]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_one_end_block_is_enough_and_a_missing_one_is_explained(read, compress):
    data = tar_bytes([("a.txt", b"1"), ("b.txt", b"2")])
    assert keys(read(compress(data[:2560]))) == ["a", "b"]
    with pytest.raises(wp.PipelineError, match=r"cut short, or.*append 1,024 zero bytes"):
        read(compress(data[:2048]))
    assert keys(read(compress(data[:2048] + bytes(1024)))) == ["a", "b"]


def test_a_corrupt_or_zeroed_header_is_not_the_end(read):
    data = tar_bytes([("a.txt", b"1"), ("b.txt", b"2"), ("c.txt", b"3")])
    with pytest.raises(wp.PipelineError, match=r"byte 1024.*checksum"):
        read(data[:1024] + b"x" + data[1025:])
    with pytest.raises(wp.PipelineError, match=r"byte 1024.*zeros"):
        read(data[:1024] + bytes(512) + data[1536:])


def test_what_archivers_add_is_left_out(read):
    found = read(
        tar_bytes(
            [
                special("./d", tarfile.DIRTYPE),
                ("./._d", b"junk"),
                ("./d/._a.JPG", b"junk"),
                ("./d/a.JPG", b"image"),
                ("./d/._a.txt", b"junk"),
                ("d/a.txt", b"text"),
                ("./d/.DS_Store", b"junk"),
                ("__MACOSX/d/._a.JPG", b"junk"),
                ("./__MACOSX/d/b.jpg", b"junk"),
                ("README", b"no dot"),
            ]
        )
    )
    assert found == [{"__key__": "./d/a", "jpg": b"image", "txt": b"text"}]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_hard_links_have_their_targets_data(read, compress):
    link = special("b.jpg", tarfile.LNKTYPE, "a.jpg")
    data = tar_bytes([("a.jpg", b"pixels"), ("a.txt", b"1"), link, ("b.txt", b"2")])
    assert read(compress(data))[1] == {"__key__": "b", "jpg": b"pixels", "txt": b"2"}
    with pytest.raises(wp.PipelineError, match=r"hard link to a\.jpg"):
        read(compress(tar_bytes([link])))


@pytest.mark.parametrize("format", FORMATS)
def test_names_that_are_not_utf8(read, format):
    key = b"caf\xe9".decode(errors="surrogateescape")
    assert read(tar_bytes([(f"{key}.txt", b"1")], format)) == [{"__key__": key, "txt": b"1"}]


def test_concatenated_archives_are_read_whole(read):
    one, other = tar_bytes([("a.txt", b"1")]), tar_bytes([("b.txt", b"2")])
    assert (
        keys(read(one + other))
        == keys(read(gzip.compress(one) + gzip.compress(other)))
        == ["a", "b"]
    )


@pytest.mark.parametrize(
    ("names", "remedy"),
    [
        (["v1.0.jpg", "v1.1.png"], r"v1\.0\.\* and v1\.1\.\* became one"),
        (["v1.0.jpg", "v1.1.jpg", "v2.0.jpg", "v2.1.jpg"], "became one sample.*rename"),
    ],
)
def test_bare_parts_that_may_be_frames_cause_one_warning(read, names, remedy):
    with pytest.warns(UserWarning, match=remedy) as caught:
        read(tar_bytes((name, b"x") for name in names))
    assert len(caught) == 1 and "a.tar" in str(caught[0].message)


def test_usual_double_extensions_cause_no_warning(read):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(read(tar_bytes([("a.left.jpg", b"1"), ("a.right.jpg", b"2")]))) == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tar_bytes([("a.jpg", b"1"), ("a.JPG", b"2")]), r"a\.jpg twice"),
        (b"<!DOCTYPE html><html>" + b" " * 900, "an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"", "cut short"),
    ],
    ids=["duplicate", "html", "lfs", "no bytes"],
)
def test_the_error_for_a_bad_tar_names_the_cause(read, data, message):
    with pytest.raises(wp.PipelineError, match=message):
        read(data)


@pytest.mark.parametrize(
    ("handler", "last"), [(wds.ignore_and_continue, "s2-3"), (wds.ignore_and_stop, "s1-1")]
)
def test_a_handler_skips_the_rest_of_a_damaged_shard(tmp_path, handler, last):
    write_shards(tmp_path, [4, 4, 4])
    damaged = tmp_path / "001.tar"
    damaged.write_bytes(damaged.read_bytes().partition(b"caption of s1-2")[0])
    loader = wp.Loader(in_order(tmp_path, handler=handler))
    samples = list(loader)
    assert [key for key in keys(samples) if key.startswith("s1")] == ["s1-0", "s1-1"]
    assert keys(samples)[-1] == last and all(len(members(sample)) == 4 for sample in samples)
    assert loader.stats()["skipped_shards"] == 1


def test_a_handler_never_skips_a_storage_failure(folder):
    source = wds.SimpleShardList([str(folder / "gone.tar")])
    with pytest.raises(wp.PipelineError, match=r"gone\.tar does not exist"):
        list(wds.DataPipeline(source, wp.read_tars(handler=wds.ignore_and_continue)))


def test_an_endless_stream_of_empty_tars_raises(tmp_path):
    write_shards(tmp_path, [0, 0])
    assert list(in_order(tmp_path)) == []
    with pytest.raises(wp.PipelineError, match="no sample"):
        take(wds.DataPipeline(wp.shards(tmp_path), wp.read_tars()), 1)


def test_shards_take_turns_and_passes_do_not_overlap(tmp_path):
    every = write_shards(tmp_path, [5, 3, 4])
    found = keys(wds.DataPipeline(wp.shards(tmp_path, passes=2), wp.read_tars()))
    assert {key[:2] for key in found[:3]} == {"s0", "s1", "s2"}
    assert sorted(found[:12]) == sorted(found[12:]) == sorted(every)
