"""A credential goes only to the host that it was given for, and is never stored."""

import json

import aiohttp
import fsspec
import pytest
import webdataset as wds

import pipeline as wp
from pipeline.storage.access import write_file
from pipeline.storage.location import Location
from pipeline.storage.remote.transport import options_for
from tests.support.data import (
    image_bytes,
    in_order,
    keys,
    take,
    tar_bytes,
    write_index,
    write_shards,
)
from tests.support.hub import Hub
from tests.support.layouts import jsonl, write_files
from tests.support.s3 import storage_at
from tests.support.servers import Files, Moved

JPG, SHARD = image_bytes(8, 8), tar_bytes([("a.txt", b""), ("b.txt", b"")])
TOKEN = {"headers": {"Authorization": "Bearer secret", "User-Agent": "mine"}}


@pytest.fixture
def hosts(tmp_path):
    """Two servers for the same folder: the one that the user names, and another."""
    write_files(tmp_path, {"a.jpg": JPG, "0.tar": SHARD, "1.tar": SHARD})
    with Moved(tmp_path) as own, Files(tmp_path) as other:
        own.moves = {}
        yield own, other


def got_secret(server):
    """Whether the server's requests held a secret. They must all agree."""
    # The second word is "me:secret" in base64.
    (found,) = {"secret" in repr(r) or "bWU6c2VjcmV0" in repr(r) for r in server.requests}
    return found


def write_list(folder, *hosts):
    write_files(folder, {"l.jsonl": jsonl(*({"path": f"{host.url}/a.jpg"} for host in hosts))})
    return folder / "l.jsonl"


async def own_session(**options):
    return aiohttp.ClientSession(headers={"X-Api-Key": "secret"}, **options)


WAYS = [
    {"headers": {"X-Api-Key": "secret"}},
    {"headers": {"PRIVATE-TOKEN": "secret"}},
    {"headers": [("Cookie", "a=secret")]},
    {"params": {"key": "secret"}},
    {"cookies": {"a": "secret"}},
    {"client_kwargs": {"headers": {"X-Api-Key": "secret"}}},
    {"client_kwargs": {"cookies": {"a": "secret"}}},
    {"client_kwargs": {"auth": aiohttp.BasicAuth._make(("me", "secret", "latin1"))}},
    {"get_client": own_session},
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of aiohttp's `auth`
@pytest.mark.parametrize("storage", WAYS)
def test_no_kind_of_credential_follows_a_redirect_or_an_index(hosts, tmp_path, storage):
    own, other = hosts
    own.moves = {f"/0.tar{query}": f"{other.url}/0.tar" for query in ("", "?key=secret")}
    (tmp_path / "root.txt").write_text(f"0.tar\n{other.url}/1.tar")
    source = wp.walk_index(f"{own.url}/root.txt", passes=1, storage=storage)
    assert len(list(wds.DataPipeline(source, wp.read_tars()))) == 4
    assert got_secret(own) and not got_secret(other)


@pytest.mark.usefixtures("clock")
def test_the_options_of_pack_are_for_its_destination_too(s3, tmp_path, command):
    fsspec.filesystem("memory").pipe("/to-pack/a.jpg", JPG)
    bucket, storage = s3.new_bucket(), json.dumps(s3.storage | {"deadline": 2})
    command("pack", "memory://to-pack", bucket, "--storage", storage, "--jobs", 1)
    assert keys(in_order(bucket, s3.storage)) == ["a"]


def test_a_folder_of_sidecars_is_a_host_that_the_user_named(hosts, tmp_path):
    own, other = hosts
    write_index(tmp_path)
    source = wp.walk_index(f"{own.url}/index.json", passes=1, storage=TOKEN)
    assert list(wds.DataPipeline(source, wp.read_addresses(sidecars=other.url)))
    assert got_secret(other)


def test_harmless_headers_go_everywhere(hosts):
    own, other = hosts
    own.moves = {"/0.tar": f"{other.url}/0.tar"}
    assert keys(in_order(f"{own.url}/0.tar", TOKEN)) == ["a", "b"]
    assert {request.headers["user-agent"] for request in other.requests} == {"mine"}


def test_pack_sends_the_token_to_the_host_of_the_list_only(hosts, tmp_path, command):
    own, other = hosts
    write_list(tmp_path, own, other)
    command("pack", f"{own.url}/l.jsonl", tmp_path / "out", "--storage", json.dumps(TOKEN))
    assert own.gets("a.jpg") and got_secret(own) and not got_secret(other)


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("way", ["pack", "source", "fetch", "index", "read_tars", "count"])
def test_a_local_list_sends_the_token_only_to_a_named_host(hosts, tmp_path, command, way, is_named):
    own, other = hosts
    storage = TOKEN | {"trusted": [own.url] if is_named else []}
    listed, root = write_list(tmp_path, own, other), tmp_path / "root.txt"
    root.write_text(f"{own.url}/0.tar\n{other.url}/1.tar")

    def at(place):
        return {"storage": storage if way == place else None}

    if way == "pack":
        command("pack", listed, tmp_path / "out", "--storage", json.dumps(storage), "--jobs", 1)
    elif way == "count":
        assert wp.count(root, storage=storage) == 4
    elif way in ("source", "fetch"):
        source = wp.shards(listed, passes=1, **at("source"))
        list(wds.DataPipeline(source, wp.read_records(), wp.fetch("path", **at("fetch"))))
    else:
        source = wp.walk_index(root, passes=1, **at("index"))
        list(wds.DataPipeline(source, wp.read_tars(**at("read_tars"))))
    assert got_secret(own) == is_named and not got_secret(other)


def test_the_storage_of_fetch_is_for_its_prefix_and_not_for_the_list(hosts, tmp_path):
    own, other = hosts
    write_files(tmp_path, {"l.jsonl": jsonl({"path": "a.jpg"}, {"path": f"{other.url}/a.jpg"})})
    records = wds.DataPipeline(wp.shards(f"{other.url}/l.jsonl", passes=1), wp.read_records())
    assert len(list(records.compose(wp.fetch("path", prefix=own.url, storage=TOKEN)))) == 2
    assert got_secret(own) and not got_secret(other)


def test_a_report_sends_an_indexs_host_no_token_and_no_variable(
    hosts, tmp_path, command, monkeypatch
):
    own, other = hosts
    monkeypatch.setenv("PRIVATE", "secret")
    write_shards(tmp_path, [4])
    shards = [{"url": f"{other.url}/000.tar?a=${{PRIVATE}}"}]
    (tmp_path / "root.json").write_text(json.dumps({"shardlist": shards}))
    options = "--report", tmp_path / "report.html", "--storage", json.dumps(TOKEN)
    command("inspect", f"{own.url}/root.json", *options)
    assert "<img" in (tmp_path / "report.html").read_text() and not got_secret(other)


def test_a_refusal_says_that_the_credentials_were_withheld(hosts, tmp_path):
    own, _ = hosts
    own.fault = lambda request: "401"
    source = wp.shards(write_list(tmp_path, own), storage=TOKEN)
    with pytest.raises(wp.PipelineError, match=r"401.*were not sent.*storage\['trusted'\]"):
        list(wds.DataPipeline(source, wp.read_records(), wp.fetch("path")))


@pytest.mark.parametrize(
    ("named", "listed", "is_sent"),
    [
        ("http://a.test/l", "https://A.test:443/x", True),
        ("https://a.test/l", "http://a.test/x", False),
        ("https://a.test/l", "https://a.test:8443/x", False),
        ("https://a.test/l", "https://b.test?@a.test/x", False),
        ("https://a.test/l", "https://b.test#@a.test/x", False),
        ("https://a.test/l", "https://a.test@b.test/x", False),
        ("s3://one/l", "s3a://two/x", True),
        ("l", "gs://two/x", True),
        ("l", "sftp://b.test/x", False),
        ("l", "abfs://container@b.test/x", False),
        ("l", "hf://datasets/a/b/x", False),
        ("l", "hf://buckets/a/b/x", False),
    ],
)
def test_what_counts_as_the_same_host(named, listed, is_sent):
    location = Location.of_file(named, {"token": "secret"}).resolve(listed)  # makes no request
    assert ("token" in options_for(location.url, location.storage)) == is_sent


def test_a_password_and_a_signature_in_the_url_stay_with_their_host(hosts, tmp_path):
    own, other = hosts
    (tmp_path / "root.txt").write_text(f"0.tar\n//127.0.0.1:{other.port}/1.tar")
    with_password = own.url.replace("//", "//me:secret@")
    for url in (f"{with_password}/root.txt", f"{own.url}/root.txt?token=secret"):
        assert len(list(wds.DataPipeline(wp.walk_index(url, passes=1), wp.read_tars()))) == 4
    assert got_secret(own) and not got_secret(other)


def test_the_default_entry_of_netrc_is_for_no_host(hosts, tmp_path, monkeypatch):
    own, other = hosts
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    own.moves = {"/0.tar": f"{other.url}/0.tar"}
    assert keys(in_order(f"{own.url}/0.tar")) and not got_secret(other)


@pytest.mark.parametrize(("token", "is_sent"), [("hf_secret", True), ("aws-secret", False)])
def test_the_hub_gets_only_its_own_token_from_a_local_index(tmp_path, monkeypatch, token, is_sent):
    write_files(tmp_path, {"a/b/main/0.tar": SHARD, "root.txt": "hf://datasets/a/b/0.tar"})
    with Hub(tmp_path) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        source = wp.walk_index(tmp_path / "root.txt", passes=1, storage={"token": token})
        assert keys(wds.DataPipeline(source, wp.read_tars())) == ["a", "b"]
    assert got_secret(hub) == is_sent and token not in repr(hub.cdn.requests)


@pytest.mark.parametrize("config", [{}, {"connector_args": {"force_close": False}}])
@pytest.mark.usefixtures("clock")
def test_a_redirect_from_s3_is_signed_again_for_the_same_endpoint(hosts, tmp_path, config):
    class Relocated(Files):
        region = "eu-west-1"

        def answer(self, request):
            if f"/{self.region}/s3/" not in request.headers["authorization"]:
                moved = {"location": f"{other.url}/0.tar", "x-amz-bucket-region": self.region}
                return 307, moved, b"<Error><Code>TemporaryRedirect</Code></Error>"
            return (200, {}, b"") if request.method == "PUT" else super().answer(request)

    _, other = hosts
    write_files(tmp_path, {"data/0.tar": SHARD})
    with Relocated(tmp_path) as server:
        storage = storage_at(server.port, token="secret", config_kwargs=config, deadline=5)
        for server.region in ("eu-west-1", "ap-south-1"):
            assert keys(in_order("s3://data/0.tar", storage)) == ["a", "b"]
        server.region = "us-west-2"
        write_file(Location.of_file("s3://data/new", storage), b"x")
    assert not other.requests


@pytest.mark.parametrize(
    ("query", "kept"),
    [
        (
            "X-Amz-Credential=secret&id=5&X-Amz-Security-Token=secret&X-Amz-Signature=secret",
            "?id=5",
        ),
        ("sv=1&se=2&sig=secret", ""),
        ("api_key=secret&author=me&access_token=secret", "?author=me"),
        ("keyword=cat&date=1", "?keyword=cat&date=1"),
    ],
)
def test_packed_samples_hold_no_signatures(hosts, tmp_path, command, query, kept):
    own, _ = hosts
    url = own.url.replace("//", "//me:secret@") + f"/a.jpg?{query}"
    row = {"path": url, "text": "why? key=1", "more": {"copies": [url]}}
    write_files(tmp_path, {"l.jsonl": jsonl(row)})
    command("pack", tmp_path / "l.jsonl", tmp_path / "out", "--jobs", 1)
    (sample,) = in_order(tmp_path / "out")
    shown = f"{own.url}/a.jpg{kept}"
    assert json.loads(sample["json"]) == row | {"path": shown, "more": {"copies": [shown]}}
    assert sample["jpg"] == JPG and own.gets(query)
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize("form", ["http:{}?name=UTF-8''a&Signature=secret", "HTTP:{}?sig=secret"])
def test_an_odd_signed_url_is_in_no_sample_or_state(hosts, form):
    loader = wp.Loader(in_order(form.format(f"//127.0.0.1:{hosts[0].port}/0.tar")))
    assert "secret" not in repr([take(loader, 1), loader.state_dict()])
