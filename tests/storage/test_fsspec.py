"""The stores that have no transport of their own."""

import json
import logging
import zipfile
from types import SimpleNamespace

import fsspec
import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import image_bytes, in_order, keys, tar_bytes
from tests.support.folders import found
from tests.support.stores import Plain

JPG, SHARD = image_bytes(8, 8), tar_bytes([("a.txt", b"")])
FILES = {"f/a.jpg": JPG, "f/x/b.jpg": JPG, "d/0.tar": SHARD, "d/x/1.tar": SHARD, "2.tar": SHARD}
on_plain = pytest.mark.parametrize("store", ["fsspec"], indirect=True)


@pytest.fixture
def archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as file:
        for name, data in FILES.items():
            file.writestr(name, data)
    return str(tmp_path / "all.zip")


@pytest.fixture
def at_once(caplog):
    """Fails the test if a request is tried again."""
    caplog.set_level(logging.DEBUG, "pipeline")
    yield
    assert not [record for record in caplog.get_records("call") if "Trying" in record.message]


@pytest.mark.parametrize("root", ["memory://listed/", "zip://"])
def test_memory_and_an_archive_are_listed_and_read(archive, root):
    fsspec.filesystem("memory").pipe({f"/listed/{name}": data for name, data in FILES.items()})
    storage = {"fo": archive} if root == "zip://" else {}
    for pattern, expected in {
        "": ["2.tar", "d/0.tar", "d/x/1.tar"],
        "*.tar": ["2.tar"],
        "d": ["d/0.tar", "d/x/1.tar"],
        "d/*.tar": ["d/0.tar"],
        "*/*/*.tar": ["d/x/1.tar"],
    }.items():
        samples = in_order(root + pattern, storage)
        assert [sample["__url__"] for sample in samples] == [root + name for name in expected]
    loose = wds.DataPipeline(wp.files(f"{root}f", False, 1, storage=storage), wp.fetch())
    assert [(sample["__key__"], sample["jpg"]) for sample in loose] == [("a", JPG), ("x/b", JPG)]
    with pytest.raises(wp.PipelineError, match="does not exist"):
        list(wds.DataPipeline(wp.shards(f"{root}d/gone.tar", storage=storage), wp.read_tars()))


@pytest.mark.usefixtures("at_once")
def test_what_cannot_be_opened_is_refused_at_once(archive, tmp_path, command):
    chain = f"zip://::{archive}"
    with pytest.raises(wp.PipelineError, match="chains of protocols"):
        list(wds.DataPipeline(wp.files(chain)))
    for arguments in (("pack", chain, tmp_path / "out"), ("inspect", chain)):
        assert "chains of protocols" in command(*arguments, status=1)
    for url, storage in (("zip://d", {"fo": __file__}), ("zip://d", {}), ("unheard-of://d", {})):
        with pytest.raises(wp.PipelineError, match=r"cannot open|does not exist"):
            list(in_order(url, storage))


@on_plain
@pytest.mark.usefixtures("at_once")
def test_a_folder_that_cannot_be_listed_is_not_skipped(store):
    store.put_all(FILES)
    Plain.fault = lambda request: "403" if request.path.endswith("/x?prefix") else None
    with pytest.raises(wp.PipelineError, match="refused with status 403"):
        found(store.url, "d/", store.storage)


@on_plain
@pytest.mark.usefixtures("at_once")
@pytest.mark.parametrize(
    "fields", [{"code": 401}, {"status": 403}, {"response": SimpleNamespace(status_code=403)}]
)
def test_a_librarys_own_error_for_a_refusal_is_not_retried(store, fields):
    def refuse(request):
        raise type("HttpError", (Exception,), fields)("no")

    Plain.fault = refuse
    with pytest.raises(wp.PipelineError, match=r"refused with status 40[13]"):
        keys(in_order(f"{store.url}/0.tar", store.storage))


@on_plain
@pytest.mark.parametrize("honours_ranges", [False, True])
def test_a_file_that_is_longer_than_the_store_says_is_an_error(store, monkeypatch, honours_ranges):
    rows = "".join(json.dumps({"number": number}) + "\n" for number in range(5000)).encode()
    store.put("l.jsonl", rows[: rows.index(b"\n", 9000) + 1])

    def cat_file(self, path, start, end):
        return rows[start:end] if honours_ranges else rows

    monkeypatch.setattr(Plain, "cat_file", cat_file)
    source = wp.shards(f"{store.url}/l.jsonl", passes=1, storage=store.storage)
    with pytest.raises(wp.PipelineError, match=r"got \d+ bytes instead of 90\d\d"):
        list(wds.DataPipeline(source, wp.read_records()))
