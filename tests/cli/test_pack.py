"""`pack` never loses a caption or a companion file silently."""

import datetime
import json
import sys

import pyarrow as pa
import pytest
import webdataset as wds

import pipeline as wp
from tests.support.clips import clip_bytes
from tests.support.data import image_bytes, in_order, members
from tests.support.layouts import IMAGE, jsonl, parquet, write_files
from tests.support.servers import Files

JPG, PNG, MASK = image_bytes(24, 48), image_bytes(24, 48, "PNG"), image_bytes(6, 12, "PNG")


@pytest.fixture
def pack(tmp_path, command):
    """Writes the files and packs them. Returns the samples by key and the notes, or the error."""

    def pack(files, *options, source="", status=0):
        write_files(tmp_path / "in", files)
        options = *options, "--overwrite", "--jobs", 1
        said = command("pack", tmp_path / "in" / source, tmp_path / "out", *options, status=status)
        if status:
            return said
        samples = sorted(map(members, in_order(tmp_path / "out")), key=lambda s: s["__key__"])
        return {sample.pop("__key__"): sample for sample in samples}, said

    return pack


def captions(samples):
    return [sample["txt"].decode() for sample in samples.values()]


@pytest.mark.parametrize(
    "header", ["path,title", "image,text_zh", "Target:FILE,Prompt", "foo,alt_text"]
)
def test_the_columns_are_recognised_by_their_names_and_values(pack, header):
    samples, _ = pack({"a.jpg": JPG, "list.csv": f"{header}\na.jpg,猫\n"}, source="list.csv")
    assert captions(samples) == ["猫"] and samples["000000000"]["jpg"] == JPG


@pytest.mark.parametrize("columns", ["text_en,text_zh", "label,note"])
def test_an_ambiguous_caption_column_is_an_error(pack, columns):
    files = {"a.jpg": JPG, "list.csv": f"path,score,{columns}\na.jpg,0.5,one,two\n"}
    said = pack(files, source="list.csv", status=1)
    assert f"{columns.split(',')} with caption_field= (--caption-field)" in said
    second = columns.partition(",")[2].upper()
    assert captions(pack(files, "--caption-field", second, source="list.csv")[0]) == ["two"]
    samples, said = pack(files, "--caption-field", "", source="list.csv")
    assert list(samples["000000000"]) == ["jpg", "json"] and "no captions" in said


def test_a_list_of_captions_stays_a_list_and_nan_is_a_missing_one(pack):
    texts = [["one", "two"], float("nan"), None, 0, "nan", {"en": "x"}]
    files = {"a.jpg": JPG, "l.jsonl": jsonl(*({"image": "a.jpg", "text": t} for t in texts))}
    samples, said = pack(files, source="l.jsonl")
    assert captions(samples) == ["one", "", "", "0", "", ""] and "4 image(s) have no" in said
    stored = [json.loads(sample["json"])["text"] for sample in samples.values()]
    assert stored == [["one", "two"], None, None, 0, "nan", {"en": "x"}]


def test_further_path_columns_become_members_if_their_files_are_there(pack):
    record = {"image": "a.jpg", "conditioning_image": "edges/a.png", "text": "x"}
    record |= {"views": ["a.jpg", "edges/a.png"], "was": "IMG_1.jpg"}
    record["url"] = "http://127.0.0.1:9/a.jpg"
    samples, said = pack(
        {"a.jpg": JPG, "edges/a.png": MASK, "l.jsonl": jsonl(record)}, source="l.jsonl"
    )
    (sample,) = samples.values()
    assert sample.pop("json") and "['was', 'url'] are outside the dataset or missing" in said
    assert sample == {"jpg": JPG, "conditioning_image.png": MASK, "views": [JPG, MASK], "txt": b"x"}


def test_the_path_of_a_caption_is_not_taken_for_the_caption(pack):
    files = {"a.jpg": JPG, "a.txt": "a cat", "l.csv": "path,caption_file\na.jpg,a.txt\n"}
    (sample,) = pack(files, source="l.csv")[0].values()
    assert sample["caption_file.txt"] == b"a cat" and "txt" not in sample


@pytest.mark.parametrize("options", [[], ["--path-field", "URL", "--caption-field", "TEXT"]])
def test_urls_without_an_extension_under_a_header_in_capitals(pack, tmp_path, options):
    with Files(tmp_path / "in") as server:
        listed = f"URL,TEXT\n{server.url}/one,a cat\n{server.url}/v1.2?size=9,a dog\n"
        samples, _ = pack({"one": JPG, "v1.2": PNG, "l.csv": listed}, *options, source="l.csv")
    one, other = samples.values()
    assert (one["jpg"], other["png"], captions(samples)) == (JPG, PNG, ["a cat", "a dog"])


def test_an_ambiguous_list_is_refused_with_the_flag_that_settles_it(pack):
    files = {"a.jpg": JPG, "l.tsv": 'path\ttext\na.jpg\t"Night"\n'}
    assert "--quoting or --no-quoting" in pack(files, source="l.tsv", status=1)
    assert captions(pack(files, "--no-quoting", source="l.tsv")[0]) == ['"Night"']
    assert "(--fields)" in pack({"l.tsv": "a.jpg\tx\n"}, source="l.tsv", status=1)


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv", "metadata.parquet"])
def test_a_hugging_face_folder(pack, name):
    rows = [("a.jpg", "one", "edges/a.png"), ("a.jpg", "two", ""), ("./b.v2.jpg", "three", "")]
    columns = ("file_name", "text", "conditioning_image")
    listed = jsonl(*(dict(zip(columns, row, strict=True)) for row in rows))
    if name.endswith("csv"):
        listed = "".join(",".join(row) + "\n" for row in [columns, *rows])
    if name.endswith("parquet"):
        listed = parquet(dict(zip(columns, zip(*rows, strict=True), strict=True)))
    files = {"a.jpg": JPG, "b.jpg": JPG, "b.txt": "own", "b.v2.jpg": JPG, "edges/a.png": MASK}
    samples, said = pack({f"train/{n}": data for n, data in (files | {name: listed}).items()})
    assert list(samples) == ["train/a", "train/a_", "train/b", "train/b_v2"]
    assert captions(samples) == ["one", "two", "own", "three"] and "Left out" not in said
    assert samples["train/a"]["conditioning_image.png"] == MASK
    assert json.loads(samples["train/a"]["json"])["file_name"] == "a.jpg"


def test_a_row_and_the_files_beside_its_image_are_all_kept(pack):
    row = {"file_name": "a.jpg", "text": "of the row"}
    samples, _ = pack({"a.jpg": JPG, "a.txt": "own", "a.json": "{}", "metadata.jsonl": jsonl(row)})
    assert samples == {
        "a": {"jpg": JPG, "json": b"{}", "txt": b"own", "metadata.json": json.dumps(row).encode()}
    }


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("0.png 0.mask.png 0.txt", {"0": "png mask.png txt"}),
        (
            "0.png 0.mask.png 0.mask.json 0.zh.txt 0.caption",
            {"0": "png mask.png mask.json zh.txt txt"},
        ),
        ("0.source.png 0.target.png 0.txt", {"0": "source.png target.png txt"}),
        ("v1.png v1.2.png v1.2.mask.png", {"v1": "png txt", "v1_2": "png mask.png txt"}),
        ("a.png a.txt a.b.png a.b.txt a.b.c.png", {"a": "png txt", "a_b": "png c.png txt"}),
        ("a.png a.txt a.png.txt", {"a": "png txt shared.txt"}),
        ("a.png a.jpg a.txt", {"a": "jpg txt", "a_": "png txt"}),
    ],
)
def test_files_that_begin_with_an_images_name_go_with_it(pack, names, expected):
    files = {
        name: MASK if "mask.png" in name else PNG if name[-1] == "g" else "{}"
        for name in names.split()
    }
    samples, said = pack(files)
    assert {key: set(sample) for key, sample in samples.items()} == {
        key: set(fields.split()) for key, fields in expected.items()
    }
    assert "Left out" not in said


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"images/a.jpg": JPG, "captions/a.txt": "x"}, "captions/a.txt"),
        ({"a.jpg": JPG, "captions.csv": "path,text\na.jpg,x\n"}, "captions.csv"),
        ({"a.jpg": JPG, "captions.parquet": "PAR1"}, "captions.parquet"),
        (
            {"a.jpg": JPG, "metadata.jsonl": jsonl({"file_name": "A.jpg", "text": "x"})},
            "the row of",
        ),
        ({"a.jpg": JPG, "a.txt": "x", "b.heic": "x", "b.txt": "x"}, "b.heic is a HEIC image"),
        ({"a.jpg": JPG, "a.txt": "x", "b.wav": "x", "b.txt": "x"}, "b.wav is not an image"),
    ],
)
def test_a_caption_that_would_be_lost_is_an_error(pack, files, cause):
    said = pack(files, status=1)
    assert cause in said and "--skip-unmatched" in said
    samples, said = pack(files, "--skip-unmatched")
    assert len(samples) == 1 and "Left out" in said


def test_a_caption_whose_image_was_deleted_is_only_noted(pack):
    samples, said = pack({"a.jpg": JPG, "a.txt": "x", "gone.txt": "x"})
    assert list(samples) == ["a"] and "gone.txt" in said


def test_a_caption_that_is_not_unicode_is_an_error(pack):
    said = pack({"a.jpg": JPG, "a.txt": "a\ncafé".encode("cp1252")}, status=1)
    assert "a.txt, line 2" in said and "Save it as UTF-8" in said


def test_two_files_for_one_field_are_an_error(pack):
    assert "would both be the txt" in pack({"a.jpg": JPG, "a.txt": "x", "a.TXT": "y"}, status=1)


def test_a_folder_of_clips_and_images(pack):
    clip = clip_bytes(12)
    files = {"a.mp4": clip, "a.txt": "one", "a.mask.png": MASK, "b.jpg": JPG, "b.txt": "two"}
    files |= {"c.MOV": clip, "c.jpg": JPG, "c.txt": "three", "d.webm": clip, "d.thumb.jpg": JPG}
    samples, _ = pack(files)
    assert samples == {
        "a": {"mp4": clip, "mask.png": MASK, "txt": b"one"},
        "b": {"jpg": JPG, "txt": b"two"},
        "c": {"mov": clip, "jpg": JPG, "txt": b"three"},
        "d": {"webm": clip, "thumb.jpg": JPG, "txt": b""},
    }


def test_a_metadata_file_that_describes_clips(pack):
    rows = jsonl({"file_name": "a.mp4", "text": "one"})
    samples, _ = pack({"a.mp4": clip_bytes(12), "a.jpg": JPG, "metadata.jsonl": rows})
    assert captions(samples) == ["one"] and {*samples["a"]} == {"mp4", "jpg", "json", "txt"}


@pytest.mark.parametrize("column", ["video", "video_path", "path", "whatever"])
def test_a_list_of_clips(pack, tmp_path, column):
    files = {"a.mp4": clip_bytes(12), "list.csv": f"{column},text,num_frames\na.mp4,one,99\n"}
    samples, _ = pack(files, source="list.csv")
    assert captions(samples) == ["one"] and samples["000000000"]["mp4"] == clip_bytes(12)
    (address,) = wds.DataPipeline(wp.shards(tmp_path / "out", passes=1), wp.read_addresses())
    assert wp.size_of(address) == (12, 32, 64)


def test_a_parquet_list_of_paths(pack):
    row = {"path": "a.jpg", "text": "x", "score": float("nan"), "day": datetime.date(2020, 1, 2)}
    (sample,) = pack({"a.jpg": JPG, "l.parquet": parquet([row])}, source="l.parquet")[0].values()
    assert json.loads(sample.pop("json")) == row | {"score": None, "day": "2020-01-02"}
    assert sample == {"jpg": JPG, "txt": b"x"}


def test_a_parquet_list_with_embedded_images(pack):
    image, mask = (pa.array([{"bytes": data, "path": "gone.jpg"}], IMAGE) for data in (JPG, MASK))
    table = {"file_name": ["gone.jpg"], "mask": mask, "image": image, "text": ["x"], "raw": [b"1"]}
    (sample,) = pack({"l.parquet": parquet(table)}, source="l.parquet")[0].values()
    assert json.loads(sample.pop("json")) == {"file_name": "gone.jpg", "text": "x"}
    assert sample == {"jpg": JPG, "mask.png": MASK, "raw.bin": b"1", "txt": b"x"}


def test_without_pyarrow_the_captions_in_parquet_are_not_lost_silently(pack, monkeypatch):
    files = {"a.jpg": JPG, "metadata.parquet": parquet([{"file_name": "a.jpg", "text": "x"}])}
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "metadata.parquet" in pack(files, status=1)
    assert captions(pack(files, "--skip-unmatched")[0]) == [""]


def test_a_column_with_a_reserved_name_is_left_out_with_a_note(pack):
    files = {"a.jpg": JPG, "l.jsonl": jsonl({"__key__": "k", "path": "a.jpg"})}
    samples, said = pack(files, source="l.jsonl")
    assert "left out ['__key__']" in said and samples["000000000"]["json"] == b'{"path": "a.jpg"}'


def test_an_embedded_file_that_equals_the_image_is_kept(pack):
    files = {"l.parquet": parquet({"image": [JPG], "edited": [JPG]})}
    (sample,) = pack(files, source="l.parquet")[0].values()
    assert sample == {"jpg": JPG, "edited.jpg": JPG, "json": b"{}"}
