from types import SimpleNamespace

import pytest

from tests.support.servers import self_signed


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A server's `tls=`, and the file `pem` with which a client can trust it."""
    pem = str(tmp_path_factory.mktemp("tls") / "server.pem")
    return SimpleNamespace(pem=pem, tls=self_signed(pem))


@pytest.fixture
def quick_look_ups(monkeypatch):
    monkeypatch.setattr("pipeline.storage.stores.s3._BETWEEN_LOOK_UPS", 0.1)
