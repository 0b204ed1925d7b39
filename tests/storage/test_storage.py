"""Reading from stores that fail, send wrong bytes or let credentials expire."""

import json
import logging
import random
import ssl
import threading
import time
import traceback
from datetime import datetime, timedelta, timezone
from itertools import chain, pairwise, repeat

import pytest
import webdataset as wds
from fsspec.asyn import get_loop

import pipeline as wp
from pipeline.storage.access import open_file
from pipeline.storage.location import Location
from pipeline.storage.remote.transfer import Transfer
from tests.support.breadth import LONG
from tests.support.data import (
    TABLE,
    in_order,
    keys,
    plain,
    samples_of,
    take,
    write_index,
    write_shards,
)
from tests.support.s3 import KEY, SECRET, storage_at
from tests.support.servers import FAULTS, Files, Proxy


@pytest.fixture
def large(tmp_path):
    """One shard of 3 MB, which takes several requests."""
    write_shards(tmp_path / "large", [30], padding=100_000)
    return tmp_path / "large/000.tar"


def first_start(request):
    return int(request.headers.get("range", "=0-").split("=")[1].split("-")[0])


def once(fault, when=lambda request: first_start(request) > 0):
    left = [fault]
    return lambda request: left.pop() if left and when(request) else None


def test_a_fifth_of_all_requests_fail_and_the_batches_are_the_same(tmp_path, s3, monkeypatch):
    monkeypatch.setattr("pipeline.storage.remote.retry._STALL_SECONDS", 0.4)
    write_shards(tmp_path, [12] * (8 if LONG else 5), padding=40_000)
    write_index(tmp_path)
    url = s3.new_bucket(tmp_path)

    def batches(storage):
        early = samples_of(url, wp.shuffle(9), wp.bucket(TABLE, 4), passes=2, storage=storage)
        late = wds.DataPipeline(
            wp.walk_index(f"{url}/index.json", passes=1, storage=storage),
            wp.read_addresses(),
            wp.fetch(),
        )
        return plain([*wp.Loader(early, num_workers=2), *late])

    rng, turns = random.Random(0), iter(FAULTS * 999)
    with Proxy(s3.port, fault=lambda request: next(turns) if rng.random() < 0.2 else None) as proxy:
        assert batches(storage_at(proxy.port, deadline=10)) == batches(s3.storage)
    assert set(proxy.faults) == set(FAULTS)


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("fault", ["cut", "short", "stall_in_body", "trickle"])
def test_a_broken_transfer_continues_from_its_offset(large, fault, scheme):
    # An eighth of the deadline is a stall. With less, a busy machine would cause a second one.
    deadline = 12 if fault in ("stall_in_body", "trickle") else 300
    with Files(large.parent.parent, fault=once(fault)) as server:
        found = in_order(f"{server.url}/large/000.tar", {"deadline": deadline})
        if scheme == "s3":
            found = in_order("s3://large/000.tar", storage_at(server.port, deadline=deadline))
        assert plain(list(found)) == plain(list(in_order(large)))
    assert server.faults == [fault] and server.bytes_sent < large.stat().st_size + 30_000


def test_retries_back_off_until_the_deadline_and_then_say_why(large, clock):
    times = []

    def fault(request):
        if first_start(request) == 65536:
            times.append(clock.now)
            return "503"
        return None

    with Files(large.parent, fault=fault) as server, pytest.raises(wp.PipelineError) as caught:
        list(in_order(f"{server.url}/000.tar", {"deadline": 1.2}))
    caught.match(r"127\.0\.0\.1:\d+/000\.tar at offset 65536 .* in 1\.2 s: status 503")
    pauses = [later - earlier for earlier, later in pairwise(times)]
    assert 3 < len(pauses) < 25 and min(pauses[3:]) >= 0.075  # half the longest pause


def test_a_stall_on_the_last_try_does_not_hide_the_cause(large):
    faults = chain(["503"] * 3, repeat("stall"))  # a busy machine may take one for a stall

    def fault(request):
        return next(faults) if first_start(request) == 65536 else None

    with Files(large.parent, fault=fault) as server, pytest.raises(wp.PipelineError) as caught:
        list(in_order(f"{server.url}/000.tar", {"deadline": 2.5}))
    caught.match("status 503.*, and then the transfer stalled")


class Expiring(Files):
    """Accepts the first token for three requests, and after that only newer tokens."""

    def answer(self, request):
        if request.headers["x-amz-security-token"] == "1" and len(self.requests) > 3:
            return 400, {}, b"<Error><Code>ExpiredToken</Code></Error>"
        return super().answer(request)


@pytest.mark.usefixtures("quick_look_ups")
@pytest.mark.parametrize("announced", [False, True], ids=["on refusal", "by their expiry"])
def test_expired_credentials_are_refreshed(large, tmp_path, monkeypatch, announced):
    fixed = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET}
    if announced:
        fixed["Expiration"] = (datetime.now(timezone.utc) + timedelta(minutes=5)).isoformat()
    # Each run prints the next number as its token.
    issued = json.dumps(fixed | {"SessionToken": "%d"})
    (tmp_path / "issue.sh").write_text(
        f"echo >> {tmp_path}/runs; printf '{issued}' $(wc -l < {tmp_path}/runs)"
    )
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {tmp_path}/issue.sh")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with Expiring(tmp_path) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        assert len(list(in_order("s3://large/000.tar"))) == 30
    assert server.requests[-1].headers["x-amz-security-token"] != "1"


class Deaf(Files):
    """Advertises ranges but ignores them, and never checks a version."""

    def answer(self, request):
        request.headers.pop("if-match", None)
        return super().answer(request)

    def ranged(self, data, first, last, headers):
        return 200, headers, data


class Misplacing(Files):
    def ranged(self, data, first, last, headers):
        return super().ranged(data, first + 512 * bool(first), last, headers)


@pytest.mark.usefixtures("clock")
def test_a_server_that_mishandles_ranges_never_yields_wrong_bytes(large):
    expected = plain(list(in_order(large)))
    for server in (
        Deaf(large.parent),
        Files(large.parent, ranges=False),
        Files(large.parent, False, fault=once("cut")),
    ):
        with server:
            assert plain(list(in_order(f"{server.url}/000.tar"))) == expected
    with (
        Misplacing(large.parent) as server,
        pytest.raises(wp.PipelineError, match="reply from offset"),
    ):
        list(in_order(f"{server.url}/000.tar", {"deadline": 0.5}))


def test_closing_a_file_without_ranges_starts_no_new_request(large, monkeypatch):
    with Files(large.parent, ranges=False) as server:
        file = open_file(Location(f"{server.url}/000.tar"))
        offset = len(file.info.head)
        connects = []
        monkeypatch.setattr(Transfer, "_connect", lambda *_: connects.append(1))
        # Hold the I/O thread, so that the read has not begun when the file is closed.
        closed = threading.Event()
        get_loop().call_soon_threadsafe(closed.wait, 5)
        file.submit(offset, 1 << 20)
        file.close()
        closed.set()
        time.sleep(0.05)
    assert not connects


def test_a_replaced_shard_is_noticed_on_a_server_that_checks_no_version(large):
    with Deaf(large.parent) as server:
        samples = iter(in_order(f"{server.url}/000.tar"))
        take(samples, 1)
        large.write_bytes(large.read_bytes().replace(b"caption", b"CAPTION"))
        with pytest.raises(wp.PipelineError, match=r"000\.tar was replaced"):
            for sample in samples:
                assert sample["txt"].startswith(b"caption")


def test_a_reply_without_a_length_may_not_be_longer_than_its_object(tmp_path):
    class Unpacking(Deaf):
        def ranged(self, data, first, last, headers):
            return 200, headers | {"content-length": None}, data * 7

    (tmp_path / "l.jsonl").write_text('{"a": 1}\n' * 100)
    with Unpacking(tmp_path) as server, pytest.raises(wp.PipelineError, match="after the 900 b"):
        list(wds.DataPipeline(wp.shards(f"{server.url}/l.jsonl", passes=1), wp.read_records()))


def test_https(folder, all_keys, certificate):
    trusting = ssl.create_default_context(cafile=certificate.pem)
    with Files(folder, tls=certificate.tls) as server:
        url = f"{server.url}/{{000..005}}.tar"
        assert keys(in_order(url, {"ssl": trusting})) == all_keys
        with pytest.raises(wp.PipelineError, match="certificate"):
            list(in_order(url, {"deadline": 20}))


def test_a_pipe_works_and_its_failure_is_noticed(folder, all_keys):
    assert keys(in_order(f"pipe:gzip < {folder}/{{000..005}}.tar")) == all_keys
    for command in (f"cat {folder}/000.tar; exit 3", f"cat {folder}/gone.tar | cat"):
        with pytest.raises(wp.PipelineError, match="failed with exit status"):
            list(in_order(f"pipe:{command}", handler=wds.ignore_and_continue))


def test_secrets_appear_nowhere(folder, s3, caplog):
    shown = []
    with (
        Files(folder, fault=once("500", lambda request: request.method == "GET")) as server,
        caplog.at_level(logging.DEBUG, "pipeline"),
    ):
        signed = server.url.replace("//", f"//user:{SECRET}@") + "/{}.tar?signature=" + SECRET
        loader = wp.Loader(data := in_order(signed.format("000")))
        shown += [
            take(loader, 2),
            loader.state_dict(),
            loader.stats(),
            data.pipeline,
            vars(data.pipeline[0])["_storage"],
        ]
        for url, storage in (
            (signed.format("gone"), None),
            (f"{s3.new_bucket()}/gone.tar", s3.storage),
            ("s3://bucket/000.tar", storage_at(9, deadline=0.3)),
            (f"pipe:TOKEN={SECRET} false --key {SECRET} 000.tar", None),
        ):
            with pytest.raises(wp.PipelineError) as caught:
                list(in_order(url, storage))
            shown += traceback.format_exception(caught.value)
    assert "Trying" in caplog.text and SECRET not in repr(shown) + caplog.text
