"""What is special to Cloud Storage, with the real gcsfs and a mock. No test reaches Google."""

import gzip
import json
import sys
from pathlib import Path

import fsspec
import pytest
import webdataset as wds

import pipeline as wp
from pipeline.base.seeds import digest
from pipeline.storage.access import open_file
from pipeline.storage.location import Location
from tests.support.data import in_order, keys, take, tar_bytes, write_shards
from tests.support.gcs import TOKEN, Object
from tests.support.layouts import jsonl
from tests.support.processes import python
from tests.support.servers import Server

pytestmark = pytest.mark.parametrize("store", ["gcs"], indirect=True)
SHARD = "gs://bucket/000.tar"


@pytest.fixture
def every(store, tmp_path):
    found = write_shards(tmp_path / "own", [20], padding=100_000)
    store.upload(tmp_path / "own")
    return found


class Tokens(Server):
    """Google's service that trades a signed claim for a token."""

    seconds, is_refusing = 3600, False

    def answer(self, request):
        if self.is_refusing:
            return 400, {}, b'{"error": "invalid_grant", "error_description": "Invalid JWT"}'
        return 200, {}, json.dumps({"access_token": TOKEN, "expires_in": self.seconds}).encode()


@pytest.fixture
def tokens(certificate, tmp_path):
    """The service, with `account` and `file`: a service account's key that names it."""
    with Tokens() as server:
        key = Path(certificate.pem).read_text().partition("-----BEGIN CERTIFICATE")[0]
        server.account = {
            "type": "service_account",
            "project_id": "project",
            "client_email": "reader@example.invalid",
            "private_key": key,
            "token_uri": server.url,
        }
        server.file = tmp_path / "key.json"
        server.file.write_text(json.dumps(server.account))
        yield server


@pytest.mark.parametrize("way", ["variables", "file", "dict", "fsspec's configuration", "anon"])
def test_the_usual_ways_to_sign_in(store, every, tokens, monkeypatch, way):
    storage = {"endpoint_url": store.server.url}
    if way == "variables":
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tokens.file))
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", storage.pop("endpoint_url"))
    elif way == "fsspec's configuration":
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": TOKEN})
    elif way == "anon":
        store.server.token, storage["token"] = None, "anon"
    else:
        storage["token"] = str(tokens.file) if way == "file" else tokens.account
    assert keys(in_order("gcs://bucket", storage)) == every
    assert len(tokens.requests) == (way in ("variables", "file", "dict"))


def test_a_refused_key_is_an_error_at_once_but_a_renewal_is_retried(store, every, tokens):
    storage = store.storage | {"token": tokens.account}
    tokens.is_refusing = True
    with pytest.raises(wp.PipelineError, match=r"refused.*invalid_grant") as caught:
        list(in_order(SHARD, storage))
    assert "PRIVATE KEY" not in str(caught.value) and not store.server.requests

    def refuse_the_fifth(request):
        tokens.is_refusing = len(tokens.requests) == 5

    tokens.seconds = 1  # so that each request needs a new one
    tokens.fault = refuse_the_fifth
    assert keys(in_order(SHARD, storage)) == every and len(tokens.requests) > 5


def test_a_mistake_in_the_set_up_is_named(store, monkeypatch):
    for options, message in [
        ({"token": {"private_key": "hidden"}}, "Cannot connect"),
        ({"endpoint_url": "localhost:9"}, "^gs://bucket/000.tar: .*localhost:9"),
        ({"token": "google_default"}, "cannot sign in"),
        ({"token": "anon"}, r"401 authError \(Invalid Credentials\).*GOOGLE_APPLICATION_CRED"),
    ]:
        with pytest.raises(wp.PipelineError, match=message):
            list(in_order(SHARD, store.storage | options))
    monkeypatch.setitem(sys.modules, "gcsfs.core", None)
    with pytest.raises(wp.PipelineError, match="needs the gcs extra: pip install 'gcsfs"):
        list(in_order(SHARD, store.storage))


def test_a_requester_who_pays_is_named_in_each_request(store, every):
    assert keys(in_order("gs://bucket", store.storage | {"requester_pays": "payer"})) == every
    assert all("userProject=payer" in request.path for request in store.server.requests)


def test_a_range_takes_one_request(store, every):
    file = open_file(Location.of_file(SHARD, store.storage))
    assert file.info.size
    store.server.requests.clear()
    assert file.read(100_000, 50) == store.server.objects["bucket/000.tar"].data[100_000:100_050]
    assert len(store.server.requests) == 1


def test_an_object_whose_metadata_is_edited_is_the_same_object(store, every):
    data = in_order(SHARD, store.storage)
    samples = iter(loader := wp.Loader(data))
    take(samples, 1)
    state = loader.state_dict()
    store.server.objects["bucket/000.tar"].metageneration += 1
    (resumed := wp.Loader(data)).load_state_dict(state)
    assert keys(samples) == keys(resumed) == every[1:]


def test_a_state_that_holds_an_objects_etag_loads(store, every, monkeypatch):
    """Release 0.2 saved that. The two values are from a real object."""
    store.server.objects["bucket/000.tar"].generation = 1631553155678071
    data = in_order(SHARD, store.storage)
    with monkeypatch.context() as as_released:
        tag = digest("CPf+mpK5/PICEAE=")[:8]
        as_released.setattr("pipeline.stages.reading.shard_versions._tag_of", lambda file: tag)
        take(loader := wp.Loader(data), 1)
    (resumed := wp.Loader(data)).load_state_dict(loader.state_dict())
    assert keys(resumed) == every[1:]


def test_an_object_that_is_decompressed_unasked_is_read_whole(store):
    rows = jsonl(*({"number": number} for number in range(9000))).encode()
    store.put_gzipped("l.jsonl", gzip.compress(rows))
    store.server.always_decompresses = True
    source = wp.shards("gs://bucket/l.jsonl", passes=1, storage=store.storage)
    found = wds.DataPipeline(source, wp.read_records())
    assert [row["number"] for row in found] == list(range(9000))


def test_the_placeholder_of_a_folder_is_not_a_file(store):
    store.server.objects["bucket/d/x.tar/"] = Object(b"")
    store.put("d/0.tar", tar_bytes([("a.txt", b"")]))
    assert keys(in_order("gs://bucket/d", store.storage)) == ["a"]


def test_a_redirect_is_not_followed_with_the_token(store):
    with Server() as other, pytest.raises(wp.PipelineError, match="status 302"):
        store.server.answer = lambda request: (302, {"location": other.url}, b"")
        list(in_order(SHARD, store.storage))
    assert not other.requests


PROGRAM = """
import contextlib, gcsfs, webdataset as wds, pipeline as wp

# The program's own use of gcsfs. A recent one opens a gRPC channel, here to the mock's port.
own = gcsfs.GCSFileSystem(token="anon")
assert own.cat_file("bucket/000.tar", 0, 10)

def no_grpc(*arguments, **options):
    raise TypeError("gRPC was used")

with contextlib.suppress(ImportError):  # an older gcsfs does not need it
    import grpc

    for module in grpc, grpc.aio:
        module.secure_channel = module.insecure_channel = no_grpc

source = wp.shards("gs://bucket", passes=1, storage={"token": "anon"})
data = wds.DataPipeline(source, wp.split(), wp.read_tars())
print(len(list(data)), len(list(wp.Loader(data, num_workers=2, multiprocessing_context="fork"))))
"""


def test_workers_read_after_the_program_has_used_gcsfs(store, every, certificate):
    store.server.token = None
    variables = {"STORAGE_EMULATOR_HOST": store.server.url, "SSL_CERT_FILE": certificate.pem}
    assert python("-c", PROGRAM, **variables).split() == ["20", "20"]
