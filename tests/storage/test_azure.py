"""What is special to Azure, with the real adlfs and Azurite. No test reaches Microsoft."""

import sys
import time
from datetime import datetime, timedelta, timezone
from urllib.parse import unquote

import pytest
import webdataset as wds
from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError
from azure.storage.blob import generate_container_sas

import pipeline as wp
from pipeline.storage.location import Location
from pipeline.storage.remote.transport import options_for
from pipeline.storage.stores.azure import Azure
from tests.support.azurite import ACCOUNT, KEY, connection_string
from tests.support.data import image_bytes, in_order, keys, tar_bytes
from tests.support.folders import found
from tests.support.layouts import jsonl, parquet
from tests.support.servers import Proxy, Server

on_azurite = pytest.mark.parametrize("store", ["azure"], indirect=True)
JPG, SHARD = image_bytes(8, 8), tar_bytes([("a.txt", b"")])
HOST = f"{ACCOUNT}.dfs.core.windows.net"  # only in URLs: a connection string decides the endpoint


def sas(store, permission="rl"):
    expiry = datetime.now(timezone.utc) + timedelta(hours=1)
    container = store.url.removeprefix("az://")
    return generate_container_sas(
        ACCOUNT, container, account_key=KEY, permission=permission, expiry=expiry
    )


@on_azurite
@pytest.mark.parametrize("in_variables", [False, True])
@pytest.mark.parametrize("way", ["connection_string", "account_key", "sas_token"])
def test_the_usual_ways_to_sign_in(store, azurite, trusted_tls, monkeypatch, way, in_variables):
    store.put("d/0.tar", SHARD)
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    with Proxy(azurite.port, tls=trusted_tls) as server:
        credential = {
            "connection_string": connection_string(server.url),
            "account_key": KEY,
            "sas_token": sas(store),
        }[way]
        storage = {"account_host": f"127.0.0.1:{server.port}/{ACCOUNT}"}
        for name, value in {"account_name": ACCOUNT, way: credential}.items():
            if in_variables:
                monkeypatch.setenv(f"AZURE_STORAGE_{name.upper()}", value)
            else:
                storage[name] = value
        assert keys(in_order(f"{store.url}/d", storage)) == ["a"]


def test_an_identity_signs_each_request_or_is_refused_at_once(trusted_tls, monkeypatch):
    class Identity:
        is_refused = True

        async def get_token(self, *scopes, **options):
            if self.is_refused:
                raise ClientAuthenticationError("AADSTS7000215: Invalid client secret")
            return AccessToken("dummy-token", int(time.time()) + 3600)

    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    with Server(tls=trusted_tls) as server, Server() as other:
        server.answer = lambda request: (307, {"location": other.url}, b"")
        storage = {"account_name": ACCOUNT, "account_host": f"127.0.0.1:{server.port}"}
        data = in_order("az://container/0.tar", storage | {"credential": Identity()})
        with pytest.raises(wp.PipelineError, match=r"refused.*AADSTS7000215"):
            list(data)
        Identity.is_refused = False
        with pytest.raises(wp.PipelineError, match="refused with status 307"):
            list(data)
    assert {r.headers["authorization"] for r in server.requests} == {"Bearer dummy-token"}
    assert not other.requests


@on_azurite
def test_a_sas_that_may_not_list_reads_what_is_named_and_is_not_shown(store):
    store.put("shard", SHARD)
    token = sas(store, "r")
    connection = connection_string(store.server.url, f"SharedAccessSignature={token}")
    assert keys(in_order(f"{store.url}/shard", {"connection_string": connection})) == ["a"]
    with pytest.raises(wp.PipelineError, match=r"403.*permission to list") as refused:
        found(store.url, "*", {"connection_string": connection})
    store.server.fault = lambda request: "reset"
    with pytest.raises(wp.PipelineError, match="Gave up") as failed:
        list(in_order(f"{store.url}/0.tar", {"connection_string": connection, "deadline": 0.3}))
    assert "sig=" not in f"{refused.value} {failed.value}"


@on_azurite
@pytest.mark.parametrize("form", ["abfs://{}", f"abfss://{{}}@{HOST}", f"az://{HOST}/{{}}"])
def test_every_form_of_url(store, form):
    root = form.format(store.url.removeprefix("az://"))
    store.put_all({"d/0.tar": SHARD, "f/a.jpg": JPG})
    store.put_all({"f/l.jsonl": jsonl({"path": "a.jpg"}, {"path": f"{root}/f/a.jpg"})})
    for urls in (root, f"{root}/*/*.tar"):
        assert [s["__url__"] for s in in_order(urls, store.storage)] == [f"{root}/d/0.tar"]
    source = wp.shards(f"{root}/f/l.jsonl", passes=1, storage=store.storage)
    fetched = wds.DataPipeline(source, wp.read_records(), wp.fetch("path"))
    assert [sample["jpg"] for sample in fetched] == [JPG, JPG]


@on_azurite
def test_one_account_is_never_read_in_place_of_another(store, monkeypatch):
    store.put("0.tar", SHARD)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", store.storage["connection_string"])
    elsewhere = f"{store.url}@other.blob.core.windows.net"
    for root, storage in ((elsewhere, {}), (store.url, {"account_name": "other"})):
        with pytest.raises(wp.PipelineError, match="for the account dummy, not other"):
            list(in_order(f"{root}/0.tar", storage))


@on_azurite
def test_a_list_on_disk_may_name_the_users_own_account(store, tmp_path):
    store.put("0.tar", SHARD)
    (tmp_path / "list.txt").write_text(f"{store.url}/0.tar\n{store.url}@{HOST}/0.tar")
    source = wp.walk_index(tmp_path / "list.txt", passes=1, storage=store.storage)
    assert keys(wds.DataPipeline(source, wp.read_tars())) == ["a", "a"]


@pytest.mark.parametrize("own", [None, ACCOUNT])
@pytest.mark.parametrize("in_variables", [False, True])
@pytest.mark.parametrize("form", ["abfs://c@{}/0.tar", "az://{}/c/0.tar"])
def test_no_credential_goes_to_an_account_that_a_list_names(monkeypatch, own, in_variables, form):
    """It only builds the client, and makes no request."""

    def client(**trust):
        location = Location.of_file("list.txt", storage | trust).resolve(form.format(host))
        return Azure(options_for(location.url, location.storage)).new_client(host)

    host, storage = "other.blob.core.windows.net", {}
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    for name, value in {"sas_token": "sig=secret", "account_name": own}.items():
        if value and in_variables:
            monkeypatch.setenv(f"AZURE_STORAGE_{name.upper()}", value)
        elif value:
            storage[name] = value
    with pytest.raises(wp.PipelineError, match=r"storage\['trusted'\]"):
        client()
    assert client(trusted=[f"abfs://c@{host}"]).url == f"https://{host}/?sig=secret"


@on_azurite
def test_a_folder_that_is_stored_as_a_blob_is_not_a_file(store, azurite):
    container = azurite.client.get_container_client(store.url.removeprefix("az://"))
    for name in ("d/x.tar", "meta.parquet"):
        container.upload_blob(name, b"", metadata={"hdi_isfolder": "true"})
    store.put_all({"d/0.tar": SHARD, "meta.parquet/0.parquet": parquet([{"a": 1}])})
    assert found(store.url, "d", store.storage) == ["d/0.tar"]
    for pattern in ("meta.parquet", "*.parquet"):
        assert found(store.url, pattern, store.storage) == ["meta.parquet/0.parquet"]


def test_a_listing_has_pages_and_may_encode_a_name():
    """Azurite's pages hold 5,000 names, and it has no hierarchical namespace."""
    folder = "<Blob><Name>d.tar</Name><Properties><ResourceType>directory</ResourceType>"
    pages = {
        False: "<Blobs><Blob><Name>0%20.tar</Name></Blob></Blobs><NextMarker>2!a=</NextMarker>",
        True: f'<Blobs><Blob><Name Encoded="true">1%EF%BF%BF.tar</Name></Blob>{folder}'
        "</Properties></Blob></Blobs><NextMarker/>",
    }

    def answer(request):
        page = pages["marker=2!a=" in unquote(request.path)]
        return 200, {}, f"\ufeff<EnumerationResults>{page}</EnumerationResults>".encode()

    with Server() as server:
        server.answer = answer
        storage = {"connection_string": connection_string(server.url)}
        assert found("az://container", "", storage) == ["0%20.tar", "1\uffff.tar"]


def test_a_mistake_in_the_set_up_is_named(monkeypatch):
    def fails(storage, message):
        with pytest.raises(wp.PipelineError, match=message) as caught:
            list(in_order("az://container/0.tar", storage))
        assert "hidden" not in str(caught.value)

    fails({"connection_string": "hidden"}, "Cannot connect.*malformed")
    not_base64 = connection_string("http://127.0.0.1:9").replace(KEY, "hidden")
    fails({"connection_string": not_base64}, "cannot sign in")
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    fails({"account_key": "hidden"}, "Cannot connect.*account_name")
    monkeypatch.setitem(sys.modules, "adlfs", None)
    fails({}, "needs the azure extra: pip install 'adlfs")
