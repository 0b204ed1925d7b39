"""Azure's Blob Storage on loopback, served by Microsoft's Azurite."""

import os
import socket
import subprocess
import time
from base64 import b64encode
from contextlib import contextmanager, suppress
from itertools import count

from tests.support.ports import free_port

ACCOUNT, KEY = "dummy", b64encode(b"dummy-azure-key").decode()


def connection_string(server, credential=f"AccountName={ACCOUNT};AccountKey={KEY}"):
    return f"BlobEndpoint={server}/{ACCOUNT};{credential}"


class Azurite:
    def __init__(self, port):
        from azure.storage.blob import BlobServiceClient

        self.port = port
        self.client = BlobServiceClient.from_connection_string(
            connection_string(f"http://127.0.0.1:{port}"), retry_total=0
        )
        self._numbers = count()

    def new_container(self, **options):
        return self.client.create_container(f"container-{next(self._numbers)}", **options)


@contextmanager
def running_azurite(folder):
    port = free_port()
    command = f"azurite-blob --blobHost 127.0.0.1 --blobPort {port} --disableTelemetry --silent"
    command += " --inMemoryPersistence --skipApiVersionCheck"  # the SDK may be newer than Azurite
    settings = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with subprocess.Popen(
        command.split(), cwd=folder, env=settings, stdout=subprocess.DEVNULL
    ) as process:
        try:
            while not _is_listening(port):
                assert process.poll() is None, "Azurite has ended"
                time.sleep(0.1)
            yield Azurite(port)
        finally:
            process.kill()


def _is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
