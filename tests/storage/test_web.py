"""Redirects, and which hosts receive credentials."""

import base64

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import in_order, keys, take, write_index, write_shards
from tests.support.hub import Redirector
from tests.support.servers import Files, Moved


@pytest.fixture
def large(tmp_path):
    """Writes a shard that takes a dozen requests to `tmp_path`, and returns its keys."""
    return write_shards(tmp_path, [40], padding=100_000)


def fetching(url):
    source = wp.shards(url, shuffle=False, passes=1)
    return wds.DataPipeline(source, wp.read_addresses(), wp.fetch(concurrency=8))


def shard_visits(server):
    return [request for request in server.requests if request.path.endswith(".tar")]


@pytest.mark.parametrize("methods", [("GET", "HEAD"), ("GET",)])
def test_one_visit_serves_every_read_of_a_signed_target(tmp_path, large, methods):
    write_index(tmp_path)
    with Redirector(tmp_path, methods) as server:
        url = f"{server.url}/000.tar"
        assert keys(in_order(url)) == keys(in_order(url)) == keys(fetching(url)) == large
    assert len(shard_visits(server)) == 1 and len(server.cdn.requests) > 50


def test_requests_in_flight_share_one_visit_when_the_target_expires(tmp_path, large):
    write_index(tmp_path)
    with Redirector(tmp_path, latency=0.05) as server:
        server.cdn.fault = lambda _: server.cdn.expire() if len(server.cdn.requests) == 20 else None
        assert keys(fetching(f"{server.url}/000.tar")) == large
    assert len(shard_visits(server)) == 2


@pytest.mark.usefixtures("clock")
def test_a_target_is_given_up_when_it_stays_down_but_not_for_one_failure(tmp_path, large):
    with Redirector(tmp_path) as server, Redirector(tmp_path) as spare:
        data, first = in_order(f"{server.url}/000.tar", {"deadline": 5}), server.cdn
        first.fault = lambda request: "500" if len(first.requests) == 4 else None
        assert keys(data) == large and len(server.requests) == 1
        first.fault, server.cdn = lambda request: "500", spare.cdn
        assert keys(data) == large and len(server.requests) == 2
        server.cdn = first


def test_a_fresh_target_that_refuses_is_tried_thrice_and_its_signature_not_shown(tmp_path, large):
    with Redirector(tmp_path, methods=()) as server, pytest.raises(wp.PipelineError) as caught:
        list(in_order(f"{server.url}/000.tar"))
    assert caught.match("000.tar: refused with status 403") and "secret" not in str(caught.value)
    assert len(server.gets()) == 3


def test_an_open_follows_a_changed_redirect_once_the_old_one_is_stale(folder, monkeypatch):
    with Moved(folder) as server:
        data = in_order(f"{server.url}/latest.tar")
        server.moves = {"/latest.tar": "000.tar"}
        assert keys(take(data, 1)) == ["s0-0"]
        server.moves = {"/latest.tar": "001.tar"}
        monkeypatch.setattr("pipeline.storage.stores.http._FRESH_SECONDS", 0)
        assert keys(take(data, 1)) == ["s1-0"]


@pytest.mark.usefixtures("clock")
def test_odd_redirects_are_followed_or_named(folder, all_keys):
    (folder / "000.tar").rename(folder / "a b.tar")
    with Moved(folder) as server:
        server.moves = {"/0.tar": "/1.tar", "/1.tar": "a b.tar", "/loop.tar": "loop.tar"}
        server.moves |= {"/file.tar": f"file://{folder}/001.tar", "/gone.tar": "none.tar"}
        assert keys(in_order(f"{server.url}/0.tar")) == all_keys[:9]
        for name, cause in {"loop": "too many", "file": "not HTTP", "gone": "not exist"}.items():
            with pytest.raises(wp.PipelineError, match=f"^http.*{name}.tar.* {cause}"):
                list(in_order(f"{server.url}/{name}.tar", {"deadline": 5}))
        with pytest.raises(wp.PipelineError, match="refused with status 302"):
            list(in_order(f"{server.url}/0.tar", {"allow_redirects": False}))


def sent(server, name="authorization"):
    return {request.headers.get(name) for request in server.requests}


def basic(pair):
    return f"Basic {base64.b64encode(pair.encode()).decode()}"


_HEADERS = {"headers": {"authorization": "Bearer t", "Cookie": "a=b"}}


@pytest.mark.parametrize(
    ("user", "storage", "expected"),
    [
        ("", _HEADERS | {"params": {"key": "k"}}, "Bearer t"),
        ("", {"client_kwargs": _HEADERS}, "Bearer t"),
        ("me:p%40ss@", {}, basic("me:p@ss")),
    ],
)
def test_credentials_go_to_the_host_that_was_named_and_no_further(
    tmp_path, large, user, storage, expected
):
    with Redirector(tmp_path) as server:
        assert keys(in_order(f"http://{user}127.0.0.1:{server.port}/000.tar", storage)) == large
    assert sent(server) == {expected} and sent(server.cdn) == sent(server.cdn, "cookie") == {None}


@pytest.mark.parametrize(
    ("storage", "expected"),
    [
        (_HEADERS, "Bearer t"),
        ({"client_kwargs": _HEADERS}, "Bearer t"),
        ({}, basic("me:word")),
        ({"client_kwargs": {"trust_env": False}}, None),
    ],
)
def test_a_header_wins_over_netrc(folder, tmp_path, monkeypatch, storage, expected):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password word")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with Files(folder) as server:
        assert keys(in_order(f"{server.url}/000.tar", storage))
    assert sent(server) == {expected}


def test_the_proxy_variables_apply(folder, monkeypatch):
    with Files(folder) as proxy, Files(folder) as direct:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:word@"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert keys(in_order([f"http://localhost:{direct.port}/000.tar", f"{direct.url}/001.tar"]))
    assert sent(proxy, "proxy-authorization") == {basic("me:word")}
    assert not proxy.gets("001.tar") and not direct.gets("000.tar")
