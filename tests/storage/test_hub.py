"""`hf://` and the Hub's links, against a mock of its API. No test uses the real Hub."""

from urllib.parse import quote

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.base.seeds import digest
from pipeline.storage.access import write_file
from pipeline.storage.location import Location
from tests.support.data import (
    in_order,
    keys,
    samples_of,
    take,
    tar_bytes,
    write_index,
    write_shards,
)
from tests.support.hub import Hub

REPO = "hf://datasets/owner/photos"


@pytest.fixture
def main(tmp_path):
    return tmp_path / "hub/owner/photos/main"


@pytest.fixture
def every(main):
    return write_shards(main / "train", [3] * 6, padding=50_000)


@pytest.fixture
def hub(tmp_path, every, monkeypatch):
    with Hub(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"{hub.url}/")
        hub.links = f"{hub.url}/datasets/owner/photos/resolve/main"
        yield hub


def test_a_shard_costs_one_visit_no_listing_and_its_own_bytes(hub, main):
    every = write_shards(main, [40], padding=100_000)
    assert keys(in_order(f"{REPO}/000.tar")) == every
    assert len(hub.requests) == 1 and hub.cdn.bytes_sent == (main / "000.tar").stat().st_size


@pytest.mark.parametrize("form", ["hf", "link"])
def test_passes_cost_a_worker_one_visit_for_each_shard(hub, every, form):
    urls = f"{REPO}/train/*.tar" if form == "hf" else f"{hub.links}/train/{{000..005}}.tar"
    loader = wp.Loader(samples_of(urls, passes=4), num_workers=2)
    assert sorted(keys(loader)) == sorted(every * 4)
    probes = 2 if form == "link" else 0  # for the marker and the receipts of a writer
    assert len(hub.visits("resolve")) <= 2 * 6 + probes
    assert len(hub.visits("tree")) == (2 if form == "hf" else 0)  # the pages of one listing


def test_a_late_split_outlasts_expiries_and_the_quota(hub, main, every):
    write_index(main / "train")
    hub.quota = 20
    hub.cdn.fault = lambda _: hub.cdn.expire() if len(hub.cdn.requests) == 60 else None
    source = wp.walk_index(f"{REPO}/train/index.json", passes=5)
    assert sorted(keys(wds.DataPipeline(source, wp.read_addresses(), wp.fetch()))) == sorted(
        every * 5
    )
    # Twice for each shard, and once for each sidecar and the index.
    assert hub.refused and len(hub.visits("resolve")) <= 2 * 6 + 7 + hub.refused


def test_a_whole_repository_or_a_model_may_be_named(hub, every):
    assert keys(in_order(REPO)) == keys(in_order("hf://owner/photos/train/")) == every


@pytest.mark.parametrize(
    ("revision", "written"),
    [
        ("v1.0", "v1.0"),
        ("refs/convert/a-b.1", "refs/convert/a-b.1"),
        ("refs/pr/7", "refs/pr/7"),
        ("team/new", "team%2Fnew"),
    ],
)
def test_a_revision_is_read(hub, main, revision, written):
    every = write_shards(main.parent / revision / "train", [2], name="other")
    assert keys(in_order(f"{REPO}@{written}/train/*.tar")) == every
    assert all(f"/{quote(revision, safe='')}/" in request.path for request in hub.requests)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (f"{REPO}/gone.tar", "does not exist.*EntryNotFound"),
        (f"{REPO}/gone/*.tar", "matches no file"),
        (f"{REPO}@gone/train/*.tar", "does not exist.*RevisionNotFound"),
        ("hf://datasets/owner/gone/000.tar", "401 RepoNotFound.*HF_TOKEN"),
        ("hf://datasets/photos", "hf://datasets/OWNER/NAME"),
        ("hf://datasets/owner/*/000.tar", "hf://datasets/OWNER/NAME"),
    ],
)
def test_a_missing_or_malformed_url_is_named_in_the_error(hub, url, message):
    with pytest.raises(wp.PipelineError, match=message):
        list(in_order(url))


@pytest.mark.parametrize("given", ["storage", "variable", "file"])
def test_a_token_goes_to_the_hub_and_not_to_its_cdn(hub, every, tmp_path, monkeypatch, given):
    hub.token, storage = "hf_dummy", {"token": "hf_dummy"} if given == "storage" else {}
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    (tmp_path / "token").write_text("hf_dummy\n" if given == "file" else "outranked")
    if given != "file":
        monkeypatch.setenv("HF_TOKEN", "hf_dummy" if given == "variable" else "outranked")
    for urls in (f"{REPO}/train", f"{hub.links}/train/{{000..005}}.tar"):
        assert keys(in_order(urls, storage)) == every
        with pytest.raises(wp.PipelineError, match="401"):
            list(in_order(urls, {"token": False}))
    assert keys(in_order(f"{hub.cdn.sign('owner/photos/main/train/000.tar', hub.requests[0])}"))
    assert "dummy" not in repr(hub.cdn.requests)


def test_a_new_token_in_the_file_is_used(hub, every, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    for hub.token in ("first", "second"):
        (tmp_path / "token").write_text(hub.token)
        hub.cdn.expire()
        assert keys(in_order(f"{REPO}/train/000.tar")) == every[:3]


def test_an_endpoint_may_be_given_and_other_fsspec_options_are_ignored(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "127.0.0.1:9")
    storage = {"endpoint": hub.url, "block_size": 0, "expand_info": False}
    assert keys(in_order(f"{REPO}/train/000.tar", storage))
    with pytest.raises(wp.PipelineError, match="endpoint must start with https://"):
        list(in_order(f"{REPO}/train/000.tar"))


def replace_captions(path):
    path.write_bytes(path.read_bytes().replace(b"caption", b"CAPTION"))


def test_the_version_is_the_hubs_hash_whatever_the_cdn_says(hub, main, tmp_path, monkeypatch):
    def with_another_etag(request):
        status, headers, body = answer(request)
        return status, headers | {"etag": f'"{len(hub.cdn.requests)}"'}, body

    answer, hub.cdn.answer = hub.cdn.answer, with_another_etag
    monkeypatch.setattr("pipeline.storage.stores.http._FRESH_SECONDS", 0)
    data = in_order(f"{REPO}/train/000.tar", {"cache_dir": tmp_path / "cache"})
    take(loader := wp.Loader(data), 1)
    assert len(list(data)) == 3 and len(hub.cdn.gets()) == 1
    replace_captions(main / "train/000.tar")
    assert take(data, 1)[0]["txt"].startswith(b"CAPTION")
    (resumed := wp.Loader(data)).load_state_dict(loader.state_dict())
    with pytest.raises(wp.PipelineError, match="was replaced"):
        list(resumed)


def test_a_state_from_release_0_1_loads(hub, every):
    data = in_order(f"{REPO}/train/*.tar")
    with pytest.MonkeyPatch.context() as as_released:  # 0.1 found no version on the Hub
        as_released.setattr(
            "pipeline.stages.reading.shard_versions._tag_of", lambda _: digest("")[:8]
        )
        take(loader := wp.Loader(data), 4)
    (resumed := wp.Loader(data)).load_state_dict(loader.state_dict())
    assert keys(resumed) == every[4:]


def test_what_is_written_through_fsspec_is_read_back_at_once(hub, main, monkeypatch):
    class Commits:
        def pipe_file(self, path, data):
            (main / path).write_bytes(data)

    monkeypatch.setattr(
        "pipeline.storage.stores.fsspec_store.url_to_fs",
        lambda url: (Commits(), url.removeprefix(f"{REPO}/")),
    )
    for text in (b"first", b"second"):
        write_file(shard := Location(f"{REPO}/new.tar"), tar_bytes([("a.txt", text)]))
        assert [sample["txt"] for sample in in_order(shard.url)] == [text]
