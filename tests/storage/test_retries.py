"""Which storage failures are retried, for how long, and which are raised at once."""

import logging
import resource
import time
from email.utils import formatdate

import pytest
from botocore.retries.standard import ThrottledRetryableChecker, TransientRetryableChecker

import pipeline as wp
from tests.support.data import in_order, keys, write_shards
from tests.support.s3 import storage_at
from tests.support.servers import Files

pytestmark = pytest.mark.usefixtures("clock")


class Busy(Files):
    """After `after` requests, refuses every request for `seconds`, and counts the refusals."""

    def __init__(self, folder, clock, after, status, headers, seconds):
        super().__init__(folder)
        self.clock = clock
        self.after, self.status, self.headers = after, status, headers
        self.seconds, self.until, self.refused = seconds, None, 0

    def answer(self, request):
        if self.until is None and len(self.requests) > self.after:
            self.until = self.clock.now + self.seconds
        if self.until and self.clock.now < self.until:
            self.refused += 1
            return self.status, self.headers(), b""
        return super().answer(request)


def shard_on(server, scheme, **storage):
    if scheme == "s3":
        return in_order("s3://data/000.tar", storage_at(server.port, **storage))
    return in_order(f"{server.url}/data/000.tar", storage)


def read(server, scheme, **storage):
    return keys(shard_on(server, scheme, **storage))


@pytest.mark.parametrize(
    ("scheme", "after", "status"), [("http", 0, 429), ("http", 1, 503), ("s3", 1, 429)]
)
def test_a_store_that_asks_for_a_pause_gets_it(folder, all_keys, clock, scheme, after, status):
    with Busy(folder.parent, clock, after, status, lambda: {"retry-after": 2.5}, 2.5) as server:
        assert read(server, scheme) == all_keys[:9]
    assert server.refused == 1


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (503, lambda: {"retry-after": formatdate(time.time() + 95, usegmt=True)}),
        (429, lambda: {"ratelimit": '"day";r=5;t=9999, "resolvers";r=0;t=95'}),
    ],
    ids=["date", "quota"],
)
def test_a_pause_may_be_given_as_a_date_or_a_quota(folder, clock, status, headers):
    with Busy(folder.parent, clock, 1, status, headers, 95) as server:
        with pytest.raises(wp.PipelineError, match=r"Gave up.*asks to wait 9[0-5] s"):
            read(server, "http", deadline=10, headers={"own": f"client {status}"})
        assert server.refused == 1


def test_a_pause_holds_for_all_reads_and_spares_the_deadline(tmp_path, caplog, clock):
    write_shards(tmp_path / "data", [1])
    with Busy(tmp_path, clock, 0, 429, lambda: {"retry-after": 1}, 1) as server:
        with pytest.raises(wp.PipelineError, match=r"Gave up.*429.*asks to wait 1 s"):
            read(server, "http", deadline=0.1, headers={"own": "client"})
        with caplog.at_level(logging.WARNING, "pipeline"):
            assert read(server, "http", deadline=0.5, headers={"own": "client"})
    assert server.refused == 1 and "asks to wait" in caplog.text


@pytest.mark.parametrize(
    "asked", ["0", "soon", "-1", "nan", "9" * 400, "1"], ids=lambda text: text[:4]
)
def test_a_store_that_never_lets_up_ends_the_read(folder, asked):
    with Files(folder) as server, pytest.raises(wp.PipelineError, match=r"Gave up.*429"):
        server.answer = lambda request: (429, {"retry-after": asked}, b"")
        list(in_order(f"{server.url}/000.tar", {"deadline": 0.3, "headers": {"own": asked}}))


def test_every_code_that_botocore_tries_again_is_tried_again(tmp_path):
    codes = ["KMS.ThrottlingException", *ThrottledRetryableChecker._THROTTLED_ERROR_CODES]
    codes += TransientRetryableChecker._TRANSIENT_ERROR_CODES
    every, coming = write_shards(tmp_path / "data", [1]), []

    def fault(request):
        return coming.pop() if coming and request.method == "GET" else None

    with Files(tmp_path, fault=fault) as server:
        for code in codes:
            coming.append(f"400 {code}")
            assert read(server, "s3") == every
        coming.append("400 InvalidArgument")
        with pytest.raises(wp.PipelineError, match="refused with status 400 InvalidArgument"):
            read(server, "s3")
    assert len(server.faults) == len(codes) + 1


def fails_at_once(url, storage, message):
    with pytest.raises(wp.PipelineError, match=message) as caught:
        list(in_order(url, storage | {"deadline": 8}))
    assert "Gave up" not in str(caught.value)


def test_a_mistake_in_the_set_up_is_named_at_once(folder, tmp_path, certificate):
    shard = "s3://data/000.tar"
    with Files(tmp_path, tls=certificate.tls) as secure, Files(folder) as bare:
        storage = storage_at(secure.port, endpoint_url=secure.url)
        fails_at_once(f"{secure.url}/data/000.tar", {}, "certificate verify failed")
        fails_at_once(shard, storage, "certificate verify failed")
        assert keys(in_order(shard, storage | {"client_kwargs": {"verify": certificate.pem}}))
        assert keys(in_order(shard, storage | {"client_kwargs": {"verify": False}}))
        fails_at_once(shard, storage | {"client_kwargs": {"verify": "gone.pem"}}, "gone.pem")
        fails_at_once(f"https://127.0.0.1:{bare.port}/000.tar", {}, "http://")
        fails_at_once(f"{bare.url}/000.tar", {"headers": {"Name": "a\nb"}}, "header")
        fails_at_once(shard, storage | {"secret": None}, "PartialCredentialsError")
        fails_at_once(shard, storage | {"profile": "gone"}, "ProfileNotFound")
        fails_at_once("s3://no bucket/000.tar", storage, "ParamValidationError")
        for endpoint in (f"127.0.0.1:{bare.port}", "localhost"):
            fails_at_once(shard, storage | {"endpoint_url": endpoint}, "endpoint.*https://")


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_lack_of_descriptors_is_named_at_once(folder, scheme):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Each reply closes its connection, so that the next request needs a descriptor.
    with Files(folder.parent, fault=lambda request: "close") as server:
        data = shard_on(server, scheme, deadline=8)
        assert keys(data)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            with pytest.raises(wp.PipelineError) as caught:
                list(data)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert caught.match("Too many open files.*ulimit -n") and "Gave up" not in str(caught.value)
