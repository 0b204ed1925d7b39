import gzip
import json

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import (
    RECORD_FIELDS,
    TABLE,
    assert_balanced,
    image_bytes,
    take,
    write_records,
)
from tests.support.servers import Crowd, Files

RECORDS = [
    {"img_path": "a.jpg", "width": 1024, "height": 768, "prompt": 'a cat, "asleep"'},
    {"img_path": "b c.jpg", "width": 640, "height": 480, "prompt": "café; 猫"},
]
LISTS = {
    "delimited": 'a.jpg#;#1024#;#768#;#a cat, "asleep"\nb c.jpg#;#640#;#480#;#café; 猫\n',
    "commas": 'a.jpg,1024,768,a cat, "asleep"\nb c.jpg,640,480,café; 猫\n',
    "csv": "img_path,width,height,prompt\n"
    'a.jpg,1024,768,"a cat, ""asleep"""\nb c.jpg,640,480,café; 猫\n',
    "tsv": "img_path\twidth\theight\tprompt\n"
    'a.jpg\t1024\t768\ta cat, "asleep"\nb c.jpg\t640\t480\tcafé; 猫\n',
    "jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
}
WAYS_TO_SAVE = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "spaces": lambda text: text.replace("\n", "  \n").replace("1024", " 1024 ").encode(),
    "header case": lambda text: (
        text.replace("width", "Width").replace("img_path", "IMG_PATH").encode()
    ),
    "title": lambda text: f"Training images\n{text}".encode(),
    "float width": lambda text: text.replace("1024", "1024.0").encode(),
    "exponent": lambda text: text.replace("1024", "1.024E+03").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def listed(path, *arguments, passes=1, **options):
    return wds.DataPipeline(wp.shards(path, passes=passes), wp.read_records(*arguments, **options))


@pytest.fixture
def read(tmp_path):
    def read(data, *arguments, **options):
        (tmp_path / "list.txt").write_bytes(data)
        samples = listed(tmp_path / "list.txt", *arguments, **options)
        return [{k: v for k, v in sample.items() if not k.startswith("__")} for sample in samples]

    return read


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("kind", LISTS)
def test_lists_as_people_save_them(read, kind, way):
    data = WAYS_TO_SAVE[way](LISTS[kind])
    assert read(data, RECORD_FIELDS) == RECORDS
    if kind in ("csv", "tsv"):
        assert read(data) == RECORDS


def test_the_last_field_keeps_its_delimiters_and_quotes_keep_line_breaks(read):
    assert read(b"a.jpg|x|y\n", ["path", "text"], "|") == [{"path": "a.jpg", "text": "x|y"}]
    assert read(b'path,text\na.jpg,"x\ny"\n') == [{"path": "a.jpg", "text": "x\ny"}]


@pytest.mark.parametrize(
    ("data", "fields", "message"),
    [
        (b"a.jpg#;#1#;#1#;#x\n\nb.jpg#;#1\n", RECORD_FIELDS, "line 3: expected"),
        (b"a.jpg#;#1.024#;#1#;#x\n", RECORD_FIELDS, "line 1: width"),
        (b"a.jpg#;#1#;#1#;#x\nb.jpg#;#1#;#1#;#caf\xe9\n", RECORD_FIELDS, "line 2: .*UTF-8"),
        (b"path,text\na.jpg,x\nb.jpg,x,y\n", None, "line 3: expected"),
        (b'path,text\na.jpg,x\nb.jpg,"x\n', None, "line 3"),
        (b"a.jpg,1,1,x\n", None, "line 1: .*fields="),
        (b"path,Path\na,b\n", None, "line 1: .*twice"),
        (b'{"a": 1}\n{"a": \n', None, "line 2"),
        (b'{"a": 1}\n{"a": 2}{"a": 3}\n', None, "line 2: .*nothing else"),
        (b'[\n{"a": 1},]', None, "line 2"),
        (b"path,caption\na.jpg,x\n", ["path", "text"], r"line 1: the header lacks \['text'\]"),
        (b"\n", RECORD_FIELDS, "line 1: the list is empty"),
    ],
)
def test_a_bad_list_is_an_error_with_file_and_line(read, data, fields, message):
    with pytest.raises(wp.PipelineError, match=rf"list\.txt, {message}"):
        read(data, fields)


def test_records_are_bucketed_before_any_image_is_loaded(tmp_path):
    write_records(tmp_path / "list.txt", 12)
    with Files(tmp_path) as server:
        batches = listed(f"{server.url}/list.txt", RECORD_FIELDS).compose(wp.bucket(TABLE, 2))
        assert len(list(batches)) == 6 and not server.gets(".jpg")
        for batch in batches.compose(wp.fetch("img_path")):
            assert all(s["jpg"] == image_bytes(s["height"], s["width"]) for s in batch)
        assert len(server.gets(".jpg")) == 12 and len(server.requests) < 20


@pytest.mark.parametrize(("max_bytes", "least", "most"), [(1 << 20, 5, 8), (3 * 1400, 1, 3)])
def test_fetch_is_concurrent_in_order_and_capped(tmp_path, max_bytes, least, most):
    every = write_records(tmp_path / "list.txt", 30, shapes=[(32, 32)])
    assert 1050 < len(image_bytes(32, 32)) <= 1400
    with Files(tmp_path, latency=0.05) as server:
        server.crowd = Crowd(least, after=1)  # the first file shows how large they are
        stage = wp.fetch("img_path", prefix=server.url, concurrency=8, max_bytes=max_bytes)
        assert [
            s["prompt"] for s in listed(tmp_path / "list.txt", RECORD_FIELDS).compose(stage)
        ] == every
    assert server.crowd.has_formed and server.most_in_flight <= most


def test_a_missing_object_is_an_error_or_replaced_in_its_batch(tmp_path):
    write_records(tmp_path / "list.txt", 4, shapes=[(32, 32)])
    (tmp_path / "r1.jpg").unlink()
    batches = listed(tmp_path / "list.txt", RECORD_FIELDS).compose(wp.bucket(TABLE, 4))
    with pytest.raises(wp.PipelineError, match=r"r1\.jpg does not exist.*missing='replace'"):
        take(batches.compose(wp.fetch("img_path")), 1)
    loader = wp.Loader(
        batches.compose(wp.fetch("img_path", missing="replace"), wp.decode_images(), wp.collate())
    )
    (batch,) = loader
    assert batch["__filler__"].tolist() == [0, 1, 0, 0] and "prompt r1" not in batch["prompt"]
    assert assert_balanced(loader)["dropped"] == {"missing": 1}


def test_a_wrong_size_is_counted_and_the_crop_is_the_true_one(tmp_path):
    write_records(tmp_path / "list.txt", 2, shapes=[(24, 48)])
    (tmp_path / "r1.jpg").write_bytes(image_bytes(48, 24))
    stages = wp.bucket(TABLE, 2), wp.fetch("img_path"), wp.decode_images()
    loader = wp.Loader(listed(tmp_path / "list.txt", RECORD_FIELDS).compose(*stages))
    with pytest.warns(UserWarning, match=r"list.txt:1.*given as \(24, 48\).*is \(48, 24\)"):
        list(loader)
    assert (loader.stats()["wrong_size"], loader.stats()["mean_crop"]) == (1, 0.75 / 2)


def test_a_path_in_a_record_is_never_a_command(tmp_path):
    (tmp_path / "list.txt").write_text(f"pipe:touch {tmp_path}/owned.jpg#;#1#;#1#;#x")
    with pytest.raises(wp.PipelineError, match="never a pipe"):
        list(listed(tmp_path / "list.txt", RECORD_FIELDS).compose(wp.fetch("img_path")))
    assert not (tmp_path / "owned.jpg").exists()
