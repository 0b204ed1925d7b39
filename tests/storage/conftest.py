import asyncio
import shutil
import ssl
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from pipeline.storage.remote import retry, transport
from tests.support.azurite import running_azurite
from tests.support.servers import self_signed
from tests.support.stores import Stores


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A server's `tls=`, and the file `pem` with which a client can trust it."""
    pem = str(tmp_path_factory.mktemp("tls") / "server.pem")
    return SimpleNamespace(pem=pem, tls=self_signed(pem))


@pytest.fixture
def trusted_tls(certificate, monkeypatch):
    """A `tls=` that aiohttp trusts. It reads SSL_CERT_FILE only once, as it is imported."""
    context = ssl.create_default_context(cafile=certificate.pem)
    monkeypatch.setattr(
        "aiohttp.TCPConnector._get_ssl_context",
        lambda connector, request: context if request.is_ssl() else None,
    )
    return certificate.tls


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    if not shutil.which("azurite-blob"):
        pytest.skip("Azurite is not on PATH")
    with running_azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture
def store(request, tmp_path):
    """An empty folder on the store that the test's parameter names."""
    with Stores(tmp_path / "store", request.getfixturevalue) as stores:
        yield getattr(stores, request.param)()


class Clock:
    """Advances only while a read pauses between two tries, and then at once."""

    def __init__(self):
        self.now = 0.0

    async def sleep(self, seconds):
        until = self.now + seconds
        await asyncio.sleep(0)
        self.now = max(self.now, until)


@pytest.fixture
def clock(monkeypatch):
    """Runs retries on a `Clock`, so that a busy machine causes no stall and spends no deadline."""
    clock = Clock()
    its_time = SimpleNamespace(monotonic=lambda: clock.now, time=time.time)
    its_asyncio = SimpleNamespace(sleep=clock.sleep, TimeoutError=asyncio.TimeoutError)
    monkeypatch.setattr(transport, "time", its_time)
    monkeypatch.setattr(retry, "time", its_time)
    monkeypatch.setattr(retry, "asyncio", its_asyncio)
    monkeypatch.setattr(retry, "timeout", nullcontext)
    monkeypatch.setattr(retry.RetryPolicy, "_warned_at", float("-inf"))
    return clock


@pytest.fixture
def quick_look_ups(monkeypatch):
    monkeypatch.setattr("pipeline.storage.stores.s3._BETWEEN_LOOK_UPS", 0.1)
