"""A dataset cannot reach outside itself."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import image_bytes, in_order, keys, members, tar_bytes
from tests.support.layouts import jsonl, write_files
from tests.support.servers import Files

JPG, PRIVATE = image_bytes(8, 8), b'{"key": "private"}'
SHARD = tar_bytes([("a.txt", b"")])


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A folder of private files, beside the dataset's folder `set`, which is the current one."""
    write_files(tmp_path, {"set/a.jpg": JPG, "home/key.json": PRIVATE, "home/0.tar": SHARD})
    monkeypatch.chdir(tmp_path / "set")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def packed(command):
    def packed(source, *options):
        said = command("pack", source, "../out", "--jobs", 1, "--overwrite", *options)
        return list(map(members, in_order("../out"))), said

    return packed


def rows(name, *records):
    write_files(Path(), {name: jsonl(*records)})
    return name


def loose(folder=".", **options):
    data = wds.DataPipeline(wp.files(folder, False, 1, **options), wp.fetch())
    return list(map(members, data))


def fetched(url, storage=None, **options):
    source = wp.shards(url, passes=1, storage=storage)
    return list(wds.DataPipeline(source, wp.read_records(), wp.fetch("path", **options)))


def walked(url, **options):
    return keys(wds.DataPipeline(wp.walk_index(url, passes=1, **options), wp.read_tars()))


WAYS_OUT = [
    "../home/key.json",
    "x/../../home/key.json",
    "{home}/key.json",
    "{home}/../set/../home/key.json",
    "~/key.json",
    "file://{home}/key.json",
    "file://{home}/../set/%2e%2e/home/key.json",
    "local://{home}/key.json",
]


@pytest.mark.parametrize("path", WAYS_OUT)
def test_a_further_column_that_leaves_the_folder_stays_text(home, packed, path):
    row = {"file_name": "a.jpg", "text": "x", "extra": path.format(home=home)}
    rows("metadata.jsonl", row)
    expected = {"jpg": JPG, "txt": b"x", "json": json.dumps(row).encode()}
    for (sample,) in (loose(), packed(".")[0], packed("metadata.jsonl")[0]):
        assert sample == expected | {"__key__": sample["__key__"]}


@pytest.mark.parametrize("path", [*WAYS_OUT, "..\\home\\key.json", "{url}/key.json"])
def test_a_late_row_that_leaves_the_folder_is_refused(home, command, path):
    Path("m.png").write_bytes(JPG)
    with Files(home) as server:
        paths = ["m.png"] * 9 + [path.format(home=home, url=server.url)]
        rows("metadata.jsonl", *({"file_name": "a.jpg", "mask": path} for path in paths))
        with pytest.raises(wp.PipelineError, match="outside the dataset's folder"):
            loose()
        assert "outside the dataset's folder" in command("pack", ".", "../out", status=1)
    assert not server.requests


def test_the_user_is_told_of_files_outside_and_can_allow_them(home, packed):
    rows("metadata.jsonl", {"file_name": "a.jpg", "extra": "../home/key.json"})
    assert "['extra'] are outside the dataset" in packed(".")[1]
    assert loose(storage={"trusted": [home]})[0]["extra.json"] == PRIVATE
    assert "extra.json" not in loose(storage={"trusted": [str(home)[:-1]]})[0]


def test_a_folder_may_consist_of_links_and_its_rows_may_cross_subfolders(home):
    row = {"file_name": "b.jpg", "mask": "../masks/b.png", "same": str(Path("a.jpg").absolute())}
    rows("train/metadata.jsonl", row)
    for name in ("train/b.jpg", "masks/b.png"):
        write_files(home, {f"blobs/{name}": JPG})
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(home / "blobs" / name)
    (sample,) = loose(Path.cwd())
    assert sample["jpg"] == sample["mask.png"] == sample["same.jpg"] == JPG


def test_a_column_of_a_local_list_goes_anywhere_once_the_user_names_it(home, packed, command):
    listed = rows("l.jsonl", {"path": f"{home}/key.json"})
    assert "name its column with --path-field" in command("pack", listed, "../out", status=1)
    assert packed(listed, "--path-field", "path")[0][0]["file.json"] == PRIVATE
    assert packed(listed, "--fields", "path")[0][0]["file.json"] == PRIVATE
    assert fetched(listed)[0]["json"] == PRIVATE


def test_a_detected_column_does_not_read_other_buckets(s3, home, command):
    private, storage = s3.new_bucket(home), json.dumps(s3.storage)
    rows("l.jsonl", {"path": f"{private}/key.json"})
    rows("metadata.jsonl", {"file_name": "a.jpg", "text": "x", "extra": f"{private}/key.json"})
    public = s3.new_bucket(".")
    assert "extra.json" not in loose(public, storage=s3.storage)[0]
    for source in ("l.jsonl", f"{public}/l.jsonl"):
        assert "outside" in command("pack", source, "../out", "--storage", storage, status=1)


@pytest.mark.parametrize("path", ["../home/key.json", "%2e%2e/home/key.json", "/home/key.json"])
def test_a_detected_column_on_a_web_server_stays_in_its_folder(home, command, path):
    rows("l.jsonl", {"path": path})
    with Files(home.parent) as server:
        assert "outside" in command("pack", f"{server.url}/set/l.jsonl", "../out", status=1)
    assert not server.gets("key.json")


@pytest.mark.parametrize("form", ["file://{}", "FILE:{}", "local://{}", "memory://{}"])
def test_a_remote_list_or_index_cannot_name_another_store(home, command, form):
    fsspec.filesystem("memory").pipe({f"{home}/key.json": PRIVATE, f"{home}/0.tar": SHARD})
    rows("l.jsonl", {"path": form.format(home / "key.json")})
    shard = form.format(home / "0.tar")
    own = {"url": "0.tar", "sidecar": shard}
    roots = {
        "plain.txt": shard,
        "wids.json": json.dumps({"shardlist": [{"url": shard}]}),
        "scepter.json": json.dumps({"index_level": 2, "list": [shard]}),
        "sidecar.json": json.dumps({"wds_pipeline_index": 1, "shards": [own]}),
    }
    write_files(Path(), roots | {"0.tar": SHARD})
    with Files(".") as server:
        for name in roots:
            with pytest.raises(wp.PipelineError, match="outside its own store"):
                walked(f"{server.url}/{name}")
        with pytest.raises(wp.PipelineError, match="outside its own store"):
            fetched(f"{server.url}/l.jsonl", missing="replace")
        for arguments in (
            ("inspect", f"{server.url}/plain.txt"),
            ("pack", f"{server.url}/l.jsonl", "../out", "--path-field", "path"),
        ):
            assert "outside its own store" in command(*arguments, status=1)


def test_an_absolute_path_in_a_bucket_is_not_on_this_disk_unless_the_user_says_so(s3, home):
    rows("l.jsonl", {"path": f"{home}/key.json"})
    rows("up.jsonl", {"path": "../home/key.json"})
    write_files(Path(), {"root.txt": f"{home}/0.tar"})
    bucket, trusting = s3.new_bucket("."), s3.storage | {"trusted": [home]}
    for name, options in (("l", {}), ("l", {"prefix": "."}), ("up", {"prefix": "."})):
        with pytest.raises(wp.PipelineError, match="outside its own store"):
            fetched(f"{bucket}/{name}.jsonl", s3.storage, **options)
    assert fetched(f"{bucket}/l.jsonl", s3.storage, prefix=home)[0]["json"] == PRIVATE
    assert fetched(f"{bucket}/l.jsonl", trusting)[0]["json"] == PRIVATE
    with pytest.raises(wp.PipelineError, match=r"does not exist.*storage\['trusted'\]"):
        walked(f"{bucket}/root.txt", storage=s3.storage)
    assert walked(f"{bucket}/root.txt", storage=trusting) == ["a"]


def test_an_index_that_was_uploaded_with_its_shards_reads_the_uploaded_ones(s3, home):
    write_files(Path(), {"root.txt": f"{home}/0.tar", "home/0.tar": tar_bytes([("b.txt", b"")])})
    assert walked(f"{s3.new_bucket('.')}/root.txt", storage=s3.storage) == ["b"]


def test_scepters_lists_on_a_store_may_name_the_local_path_prefix(s3, home):
    entry = {"data_name": "a", "total": 1, "image_size": [8, 8], "index_level": 1}
    write_files(Path(), {"root.json": json.dumps({"a": entry | {"list": ["key.json#;#x"]}})})
    options = {"fields": ["img_path", "prompt"], "path_prefix": str(home), "storage": s3.storage}
    source = wp.scepter_mix(f"{s3.new_bucket('.')}/root.json", 1, buffer=1, **options)
    (sample,) = next(iter(wds.DataPipeline(source, wp.fetch("img_path"))))
    assert sample["json"] == PRIVATE


def test_a_joined_column_has_the_reach_of_its_table(home):
    def joined(table, path):
        rows("t.jsonl", {"key": "a", "path": path})
        return list(in_order("../home/0.tar").compose(wp.join(table)).compose(wp.fetch("path")))

    Path("private.json").write_bytes(PRIVATE)
    with Files(".") as server:
        assert joined(f"{server.url}/t.jsonl", "key.json")[0]["json"] == PRIVATE
        with pytest.raises(wp.PipelineError, match=r"t\.jsonl lists.*outside its own store"):
            joined(f"{server.url}/t.jsonl", "../set/private.json")
    assert joined("t.jsonl", "../set/private.json")[0]["json"] == PRIVATE


def test_a_remote_sample_from_a_stock_stage_cannot_name_a_local_file(home):
    sample = {"__key__": "a", "__url__": "s3://bucket/0.tar", "path": f"{home}/key.json"}
    with pytest.raises(wp.PipelineError, match="outside its own store"):
        list(wds.DataPipeline(lambda: iter([sample]), wp.fetch("path")))


@pytest.mark.parametrize(
    ("shard", "template"),
    [("...tar", "tables/{shard}/t.jsonl"), ("~.tar", "{shard}/t.jsonl")],
)
def test_the_name_of_a_shard_cannot_move_its_table(home, shard, template):
    write_files(Path(), {shard: SHARD, "tables/x": ""})
    shutil.copy(rows("t.jsonl", {"key": "a", "secret": 1}), home)
    with pytest.raises(wp.PipelineError, match="leads out of"):
        list(in_order(f"./{shard}").compose(wp.join(template)))


@pytest.mark.parametrize("path", ["./pipe:touch ran", "x/../pipe:touch ran", "x/pipe:touch ran/y"])
def test_no_spelling_of_a_path_becomes_a_command(path):
    Path("root.txt").write_text(path)
    Path("pipe:touch ran").mkdir()
    with pytest.raises(wp.PipelineError):
        walked("root.txt")
    with pytest.raises(wp.PipelineError):
        wp.count("root.txt")
    assert not list(Path().glob("ran*"))


@pytest.mark.parametrize(
    ("holder", "path"),
    [("memory://l.jsonl", "x/y::file:///key.json"), ("l.jsonl", "tar://a.txt::{home}/0.tar")],
)
def test_a_list_cannot_name_a_chain_of_protocols(home, holder, path):
    with fsspec.open(holder, "w") as file:
        file.write(json.dumps({"path": path.format(home=home)}))
    with pytest.raises(wp.PipelineError, match="never a pipe: command or a chain"):
        fetched(holder)


def test_a_file_that_a_glob_finds_is_never_a_command():
    Path("pipe:touch ran.tar").write_bytes(SHARD)
    assert keys(in_order("*.tar")) == ["a"] and not Path("ran.tar").exists()


def test_a_malformed_url_and_a_wrong_trusted_are_named():
    rows("metadata.jsonl", {"file_name": "a.jpg", "mask": "file://[/a.jpg"})
    with pytest.raises(wp.PipelineError, match="malformed URL"):
        loose()
    with pytest.raises(ValueError, match="trusted"):
        wp.shards("a.tar", storage={"trusted": True})
