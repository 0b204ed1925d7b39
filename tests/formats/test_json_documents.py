"""Lists that are one JSON value: an array, or captions by file name."""

import gzip
import json

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import in_order, keys, ranks, take, write_shards
from tests.support.layouts import jpeg, write_files
from tests.support.servers import Files

FORMS = {
    "one line": lambda value: json.dumps(value).encode(),
    "indented": lambda value: json.dumps(value, indent=2, ensure_ascii=False).encode(),
    "windows": lambda value: json.dumps(value, indent=0).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda value: json.dumps(value).encode("utf-16"),
    "gzip": lambda value: gzip.compress(json.dumps(value).encode() + b"\n"),
}
COCO = {"info": {"description": "COCO"}, "images": [{"id": 1, "file_name": "a.jpg"}]}


def records(url, *stages, fields=None, **split):
    source = wp.shards(url, passes=1)
    return wds.DataPipeline(source, wp.split(**split), wp.read_records(fields), *stages)


@pytest.fixture
def read(tmp_path):
    def read(data, name="list.json", fields=None):
        samples = records(write_files(tmp_path, {name: data}) / name, fields=fields)
        return [{k: v for k, v in sample.items() if not k.startswith("__")} for sample in samples]

    return read


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (
            {"cat": {"caption": "猫", "tags": "a, b"}, "dog": {"tags": "c"}},
            [
                {"file_name": "cat", "caption": "猫", "tags": "a, b"},
                {"file_name": "dog", "tags": "c"},
            ],
        ),
        ({"C:\\a.png": {"Width": "64"}}, [{"file_name": "C:\\a.png", "width": 64}]),
        ({"a.jpg": ["one", "two"]}, [{"file_name": "a.jpg", "caption": ["one", "two"]}]),
        (
            {"image_1": "x.jpg", "image_2": None},
            [
                {"file_name": "image_1", "caption": "x.jpg"},
                {"file_name": "image_2", "caption": None},
            ],
        ),
        ({"7": {"file_name": "a.jpg"}}, [{"key": "7", "file_name": "a.jpg"}]),
        ([{"path": "a.jpg"}, {"path": "b.jpg"}], [{"path": "a.jpg"}, {"path": "b.jpg"}]),
    ],
    ids=["kohya", "full paths", "diffusion-pipe", "ids", "own name", "array"],
)
def test_each_entry_is_a_record(read, form, document, expected):
    assert read(FORMS[form](document)) == expected


@pytest.mark.parametrize(
    ("name", "record", "fields"),
    [
        ("a.jsonl", {"question": "why", "answer": "because"}, None),
        ("a.jsonl", {"en": {"caption": "a cat"}, "fr": {"caption": "un chat"}}, None),
        ("a.jsonl", {"image.png": "a.png", "mask.png": "b.png"}, None),
        ("a.json", {"x1": 1, "y1": 2, "source": "a.jpg"}, None),
        ("a.json", {"image": "a.jpg", "turns": [{"text": "hello"}]}, None),
        ("a.json", {"caption": "a cat", "lang": "en"}, None),
        ("a.json", {"question": "why"}, ["question"]),
    ],
)
def test_one_real_record_stays_one_record(read, name, record, fields):
    assert read(json.dumps(record) + "\n", name, fields) == [record]


@pytest.mark.parametrize(("name", "title"), [("a.jsonl", ""), ("a.json", "// exported today\r\n")])
def test_captions_by_file_name_are_never_one_record(read, name, title):
    assert read(title + '{"a.jpg": "a cat"}', name) == [{"file_name": "a.jpg", "caption": "a cat"}]


@pytest.mark.parametrize("form", ["one line", "indented"])
@pytest.mark.parametrize(
    "document",
    [
        COCO,
        COCO | {"name": "coco", "version": 1},
        {"file_name": {"0": "a.jpg"}, "caption": {"0": "a cat"}},
        {"file_name": ["a.jpg"], "caption": ["a cat"]},
        {"cat": "a pet", "dog": "another"},
        {"a" * n + "_image": "a pet" for n in range(40)},
        {"a.jpg": 3},
    ],
    ids=["coco", "wrapped", "pandas", "columns", "words", "many words", "labels"],
)
def test_any_other_object_is_refused_with_the_cure(read, form, document):
    with pytest.raises(wp.PipelineError, match=r"list\.json is one JSON object.*as JSON Lines"):
        read(FORMS[form](document))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a.jpg": "one",\n"b.jpg": "tw', "line 3: Unterminated string"),
        ('[{"path": "a.jpg"},\n\n"b.jpg"]', "entry 2: expected a JSON object"),
        ('{"a.jpg": {"width": 1}, "b.jpg": {"width": 1.5}}', "entry 2: width must be"),
        ("[]", "entry 1: the list has no records"),
    ],
)
def test_an_error_names_the_place(read, text, message):
    with pytest.raises(wp.PipelineError, match=rf"list\.json, {message}"):
        read(text)


def test_the_limit_is_that_of_a_document_and_not_of_a_line(read, monkeypatch):
    text = json.dumps({f"{n}.jpg": "a cat" for n in range(100)})
    monkeypatch.setenv("WDS_PIPELINE_MAX_LINE_BYTES", "100")
    assert len(read(text)) == 100
    monkeypatch.setenv("WDS_PIPELINE_MAX_DOCUMENT_BYTES", "1000")
    with pytest.raises(wp.PipelineError, match="DOCUMENT_BYTES"):
        read(text)
    assert len(read('{"n": 1}\n' * 1000)) == 1000


@pytest.mark.parametrize("slice_samples", [None, 8])
def test_entries_split_and_resume_on_another_layout(tmp_path, slice_samples):
    captions = {f"{n}.jpg": f"caption {n}" for n in range(100)}
    with Files(write_files(tmp_path, {"a.json": json.dumps(captions)})) as server:
        assert wp.count(wp.shards(f"{server.url}/a.json")) == 100
        data = records(f"{server.url}/a.json", wp.shuffle(5), slice_samples=slice_samples)
        old = ranks(data, 2)
        seen = [sample for loader in old for sample in take(loader, 11)]
        for loader in ranks(data, 3):
            loader.load_state_dict([own.state_dict() for own in old])
            seen += loader
    assert {sample["file_name"]: sample["caption"] for sample in seen} == captions
    assert sorted(keys(seen)) == sorted(f"a.json:{n}" for n in range(100))


def test_pack_and_join_read_them_too(tmp_path, command):
    write_files(tmp_path, {"a.jpg": jpeg(0), "captions.json": '{"a.jpg": ["one", "two"]}'})
    command("pack", tmp_path / "captions.json", tmp_path / "out", "--jobs", 1)
    (packed,) = in_order(tmp_path / "out")
    assert (packed["jpg"], packed["txt"]) == (jpeg(0), b"one")

    (key,) = write_shards(tmp_path / "tars", [1])
    write_files(tmp_path, {"meta_cap.json": json.dumps({key: {"tags": "cat"}}, indent=2)})
    table = wp.join(tmp_path / "meta_cap.json", on="file_name")
    assert [sample["tags"] for sample in in_order(tmp_path / "tars").compose(table)] == ["cat"]
