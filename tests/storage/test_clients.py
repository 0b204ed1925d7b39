"""The clients of a process: their credentials, their options and their connections."""

import asyncio
import base64
import gc
import multiprocessing
import threading
import time
import weakref
from unittest.mock import Mock

import pytest
import webdataset as wds
from aiobotocore.credentials import AioCredentialResolver, AioCredentials

import pipeline as wp
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.remote.retry import RetryPolicy
from pipeline.storage.remote.transfer import find_version
from pipeline.storage.remote.transport import in_background
from tests.support.data import in_order, keys, write_index, write_shards
from tests.support.many_sources import SAMPLES, read_mix
from tests.support.oss import Oss
from tests.support.s3 import storage_at
from tests.support.s3_mock import refusal
from tests.support.servers import Crowd, Files

pytestmark = pytest.mark.usefixtures("quick_look_ups")


@pytest.fixture
def provider(monkeypatch):
    """Replaces AWS's credential providers. A look-up finds `token()`, or nothing if it is None."""

    async def load_credentials(resolver):
        provider.look_ups += 1
        await asyncio.sleep(0.01)
        return (token := provider.token()) and AioCredentials("key", "secret", token)

    provider = Mock(look_ups=0)
    monkeypatch.setattr(AioCredentialResolver, "load_credentials", load_credentials)
    return provider


def fetched(url, storage):
    """Returns the keys of all samples, read with twelve requests in flight."""
    source = wp.shards(url, shuffle=False, passes=1, storage=storage)
    return sorted(keys(wds.DataPipeline(source, wp.read_addresses(), wp.fetch(concurrency=12))))


def test_a_look_up_that_finds_nothing_is_repeated_but_not_for_long(folder, all_keys, provider):
    with Files(folder.parent) as server:
        data = in_order("s3://data/000.tar", {"endpoint_url": server.url})
        provider.token = lambda: None
        with pytest.raises(wp.PipelineError, match=r"^s3://data/000.tar: Found no credentials"):
            list(data)
        assert provider.look_ups == 3
        provider.token = iter([None, "found"]).__next__
        assert keys(data) == all_keys[:9]


class Expiring:
    """Refuses the token "old" from the 20th request on."""

    expired_at, code = None, "ExpiredToken"

    def answer(self, request):
        if request.headers["x-amz-security-token"] == "old" and len(self.requests) >= 20:
            self.expired_at = self.expired_at or time.monotonic()
            return refusal(400, self.code)
        return super().answer(request)


class ExpiringS3(Expiring, Files):
    pass


class ExpiringOss(Expiring, Oss):
    code = "SecurityTokenExpired"


@pytest.mark.parametrize(
    ("late", "meanwhile", "most"), [(0, "old", 2), (0.45, "old", 7), (0.45, None, 7)]
)
def test_requests_in_flight_share_one_renewal(folder, all_keys, provider, late, meanwhile, most):
    def token():
        if server.expired_at is None:
            at_the_start.append(provider.look_ups)
            return "old"
        return "new" if time.monotonic() >= server.expired_at + late else meanwhile

    write_index(folder)
    provider.token, at_the_start = token, []
    with ExpiringS3(folder.parent, latency=0.02) as server:
        assert fetched("s3://data/{000..005}.tar", {"endpoint_url": server.url}) == sorted(all_keys)
    assert server.expired_at and at_the_start == [1] and provider.look_ups <= most


@pytest.mark.usefixtures("clock")
def test_a_token_that_is_never_renewed_ends_the_read(folder, provider):
    provider.token = lambda: "old"
    with Files(folder.parent, fault=lambda request: "400 ExpiredToken") as server:
        with pytest.raises(wp.PipelineError, match=r"Gave up.*ExpiredToken"):
            list(in_order("s3://data/000.tar", {"endpoint_url": server.url, "deadline": 0.6}))
        with pytest.raises(wp.PipelineError, match=r"^s3://data/000.tar: .*storage=.*expired"):
            list(in_order("s3://data/000.tar", storage_at(server.port, token="old", deadline=9)))


def test_a_renewed_oss_token_is_used(folder, all_keys, monkeypatch):
    def renew(request):
        if oss.expired_at and not renewal.ident:
            renewal.start()

    write_index(folder)
    for name, value in {
        "ACCESS_KEY_ID": "k",
        "ACCESS_KEY_SECRET": "s",
        "SESSION_TOKEN": "old",
    }.items():
        monkeypatch.setenv(f"OSS_{name}", value)
    renewal = threading.Timer(0.15, monkeypatch.setenv, ["OSS_SESSION_TOKEN", "new"])
    with ExpiringOss(folder.parent, key="k") as oss:
        oss.fault = renew
        storage = {name: oss.storage[name] for name in ("endpoint_url", "config_kwargs")}
        assert fetched("oss://data/{000..005}.tar", storage) == sorted(all_keys)
        assert oss.expired_at
        monkeypatch.setenv("OSS_SESSION_TOKEN", "early")  # before the last one has expired
        assert keys(in_order("oss://data/000.tar", storage))
    assert oss.requests[-1].headers["x-amz-security-token"] == "early"


def test_extra_arguments_go_to_the_calls_that_take_them(folder):
    extra = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32, "ACL": "private"}
    with Files(folder.parent) as server:
        storage = storage_at(server.port, s3_additional_kwargs=extra, requester_pays=True)
        assert keys(in_order("s3://data/000.tar", storage))
    for request in server.requests:
        key = request.headers["x-amz-server-side-encryption-customer-key"]
        assert base64.b64decode(key) == b"k" * 32 and "x-amz-acl" not in request.headers
        assert request.headers["x-amz-request-payer"] == "requester"


def test_many_sources_share_few_descriptors_and_little_memory(tmp_path):
    for found in read_mix(tmp_path, 40, 100, "s3", "http"):
        assert found["samples"] == 40 * SAMPLES and found["mebibytes"] < 200


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_128_requests_can_be_in_flight(tmp_path, scheme):
    write_shards(tmp_path / "data", [0])
    with Files(tmp_path) as server:
        server.crowd = Crowd(128)
        shards = [Location(f"{server.url}/data/000.tar?{number}") for number in range(128)]
        if scheme == "s3":
            shards = [Location("s3://data/000.tar", Storage(storage_at(server.port)))] * 128
        opening = [in_background(find_version(shard)) for shard in shards]
        assert all(version.result(10).size for version in opening) and server.crowd.has_formed


def test_the_least_recently_used_clients_are_freed():
    def client(number):
        storage = Storage({"headers": {"number": str(number)}})
        return RetryPolicy(Location("http://127.0.0.1:9/a.tar", storage)).transport

    busy, idle = client("busy"), weakref.ref(client("idle"))
    assert all(client(number) and client("busy") is busy for number in range(1100))
    gc.collect()
    assert idle() is None


def test_a_forked_child_neither_uses_nor_frees_its_parents_clients():
    def client(number):
        storage = Storage({"headers": {"forked": str(number)}})
        return RetryPolicy(Location("http://127.0.0.1:9/a.tar", storage)).transport

    def in_child():
        assert client("first") is not inherited()
        assert all(map(client, range(1100)))
        gc.collect()
        assert inherited() is not None

    inherited = weakref.ref(client("first"))
    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0
