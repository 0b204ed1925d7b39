"""After the first GET to an S3 bucket, plain GETs bypass botocore's client."""

import socket
from contextlib import closing
from datetime import datetime, timedelta, timezone

import pytest
from aiobotocore.client import AioBaseClient
from aiobotocore.credentials import AioCredentialResolver, AioRefreshableCredentials
from aiobotocore.session import AioSession
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import pipeline as wp
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.remote.transfer import Transfer, Version
from pipeline.storage.remote.transport import wait_for
from tests.support.s3 import KEY, SECRET, storage_at
from tests.support.servers import Files

NAMES = ["a b", "a+b", "100%", "a%20b", "a?b#c&d=e", "ü/猫", "~!*'(),;:@$[]"]
PATHS = ["a//b", "a/../b", "./a", "../a", "/a", "a/"]  # MinIO refuses these keys


class Echo(Files):
    """Answers every request with its own path as the object's content."""

    def __init__(self, **behaviour):
        super().__init__(".", **behaviour)

    def answer(self, request):
        return 200, {"etag": '"1"'}, request.path.encode()


@pytest.fixture(autouse=True)
def by_client(monkeypatch, request):
    """The keys that were requested through botocore's client."""
    keys, call = [], AioBaseClient._make_api_call

    def noting(client, operation, arguments):
        keys.append(arguments.get("Key"))
        return call(client, operation, arguments)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", noting)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", request.node.name)  # a new key forces new clients
    return keys


def read(url, storage, version=None, start=0, stop=None):
    async def whole():
        location = Location(url, Storage.parse(storage))
        with closing(Transfer(location, version, start, stop)) as transfer:
            return await transfer.read((stop or 1000) - start)

    return wait_for(whole())


def is_signed(request, secret=SECRET, region="us-east-1"):
    """Whether botocore arrives at the same signature."""
    _, _, names, signature = request.headers["authorization"].replace(",", "").split()
    headers = {name: request.headers[name] for name in names.partition("=")[2].split(";")}
    again = AWSRequest("GET", f"http://{headers['host']}{request.path}", headers)
    again.context["timestamp"] = headers["x-amz-date"]
    signer = S3SigV4Auth(Credentials(KEY, secret), "s3", region)
    expected = signer.signature(
        signer.string_to_sign(again, signer.canonical_request(again)), again
    )
    unsigned = [name for name in request.headers.keys() - headers if name.startswith("x-amz-")]
    return signature == f"Signature={expected}" and not unsigned


def test_a_store_gives_odd_keys_and_refuses_what_it_should(s3, by_client):
    bucket = s3.new_bucket()
    for name in NAMES:
        s3.put(f"{bucket}/{name}", name.encode())
    s3.put(f"{bucket}/empty", b"")
    assert [read(f"{bucket}/{name}", s3.storage).decode() for name in NAMES] == NAMES
    assert read(f"{bucket}/empty", s3.storage) == b""
    tag = s3.client.head_object(Bucket=bucket[5:], Key="100%")["ETag"]
    assert read(f"{bucket}/100%", s3.storage, Version(4, tag, True), 1, 3) == b"00"
    with pytest.raises(wp.PipelineError, match="replaced"):
        read(f"{bucket}/a+b", s3.storage, Version(3, tag, True))
    with pytest.raises(wp.PipelineError, match=r"does not exist \(status 404 NoSuchKey\)"):
        read(f"{bucket}/absent", s3.storage)
    assert by_client == NAMES[:1]


def test_paths_and_signatures_are_botocores(by_client):
    keys = NAMES + PATHS
    with Echo() as server:
        storage = storage_at(server.port, token="a token", endpoint_url=f"{server.url}/base")
        direct = [read(f"s3://data/{key}", storage) for key in keys]
        assert by_client == keys[:1]
        storage["requester_pays"] = True
        assert direct == [read(f"s3://data/{key}", storage) for key in keys]
    assert by_client[1:] == keys and all(map(is_signed, server.requests))
    assert {request.headers["x-amz-security-token"] for request in server.requests} == {"a token"}


@pytest.mark.parametrize(
    "fault", ["403 AccessDenied", "404 NoSuchKey", "400 InvalidRequest", "412 PreconditionFailed"]
)
def test_a_refusal_reads_the_same_either_way_and_takes_one_request(fault, by_client):
    def message():
        with pytest.raises(wp.PipelineError) as error:
            read("s3://data/bad", storage_at(server.port))
        return error.type, str(error.value)

    with Echo(fault=lambda request: "bad" in request.path and fault) as server:
        first = message()
        read("s3://data/good", storage_at(server.port))
        assert message() == first
    assert by_client == ["bad", "good"] and len(server.requests) == 3


def test_each_transient_failure_costs_one_more_request(by_client):
    faults = iter([None, "503 SlowDown", "400 ThrottlingException", "500", None, "cut"])
    with Echo(fault=lambda request: next(faults, None)) as server:
        for key in "abc":
            assert read(f"s3://data/{key}", storage_at(server.port)) == f"/data/{key}".encode()
    assert by_client == ["a"] and len(server.requests) == 7


def test_a_pause_that_the_store_asks_for_holds_for_later_reads(by_client):
    class Busy(Echo):
        def answer(self, request):
            is_first = len(self.requests) == 1
            return super().answer(request) if is_first else (503, {"Retry-After": 100}, b"")

    with Busy() as server:
        storage = storage_at(server.port, deadline=20)
        read("s3://data/a", storage)
        for key in "bc":
            with pytest.raises(wp.PipelineError, match=r"Gave up.*status 503, which asks to wait"):
                read(f"s3://data/{key}", storage)
    assert by_client == ["a"] and len(server.requests) == 2


@pytest.mark.parametrize(
    ("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")]
)
def test_the_client_finds_a_buckets_region_and_again_when_it_moves(status, code, by_client):
    class Regional(Echo):
        def answer(self, request):
            if is_signed(request, region=self.region):
                return super().answer(request)
            body = f"<Error><Code>{code}</Code><Region>{self.region}</Region></Error>"
            return status, {"x-amz-bucket-region": self.region}, body.encode()

    with Regional() as server:
        for server.region, keys in [("eu-west-1", "ab"), ("ap-south-1", "cd")]:
            assert all(read(f"s3://data/{key}", storage_at(server.port)) for key in keys)
    assert by_client == ["a", "c"]


def test_credentials_are_renewed_before_they_expire(monkeypatch, by_client):
    def issue():
        issued.append(name := f"number-{len(issued)}")
        # botocore renews credentials that expire this soon before every request.
        expiry = (datetime.now(timezone.utc) + timedelta(minutes=5)).isoformat()
        return {"access_key": KEY, "secret_key": name, "token": name, "expiry_time": expiry}

    async def load_credentials(resolver):
        return AioRefreshableCredentials.create_from_metadata(issue(), issue, "test")

    issued = []
    monkeypatch.setattr(AioCredentialResolver, "load_credentials", load_credentials)
    with Echo() as server:
        assert all(read(f"s3://data/{key}", {"endpoint_url": server.url}) for key in "abc")
    tokens = [request.headers["x-amz-security-token"] for request in server.requests]
    assert len(set(tokens)) == 3 and all(map(is_signed, server.requests, tokens))
    assert by_client == ["a"]


def test_a_public_bucket_over_tls_is_read_directly_and_unsigned(certificate, by_client):
    trusting = {"verify": certificate.pem}
    with Echo(tls=certificate.tls) as server:
        storage = {"endpoint_url": server.url, "anon": True, "client_kwargs": trusting}
        assert all(read(f"s3://data/{key}", storage) for key in "ab")
    assert by_client == ["a"] and "authorization" not in server.requests[-1].headers


@pytest.mark.parametrize("scheme", ["s3", "oss"])
def test_each_bucket_may_have_a_host_of_its_own(scheme, monkeypatch, by_client):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: look_up("127.0.0.1", *rest))
    monkeypatch.setenv("no_proxy", "*")
    with Echo() as server:
        storage = storage_at(server.port, endpoint_url=f"http://localhost:{server.port}")
        storage["config_kwargs"] = {"s3": {"addressing_style": "virtual"}}
        for path in ("one/a", "two/b", "one/c", "two/d"):
            assert read(f"{scheme}://{path}", storage) == path[3:].encode()
            assert server.requests[-1].headers["host"] == f"{path[:3]}.localhost:{server.port}"
    assert by_client == ["a", "b"] and all(map(is_signed, server.requests))


@pytest.mark.parametrize(
    "options",
    [
        lambda url: {"s3_additional_kwargs": {"VersionId": "1"}},
        lambda url: {"config_kwargs": {"signature_version": "s3"}},
        lambda url: {"config_kwargs": {"connector_args": {"force_close": False}}},
        lambda url: {"config_kwargs": {"proxies": {"http": url}}},
        lambda url: {"session": AioSession()},
    ],
    ids=["argument", "old signature", "own connections", "proxy", "own session"],
)
def test_anything_unusual_stays_with_the_client(options, by_client):
    with Echo() as server:
        storage = storage_at(server.port, **options(server.url))
        assert all(read(f"s3://data/{key}", storage) for key in "ab")
    assert by_client == ["a", "b"]
