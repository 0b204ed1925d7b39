"""An S3 server on loopback: MinIO if it is on PATH, else moto."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import botocore.session
from botocore.config import Config

from tests.support.ports import free_port

KEY, SECRET = "dummy-key", "dummy-secret-value"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",  # keeps a client without an endpoint on loopback
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    # Keeps adlfs from looking for an identity, and on loopback if a test names no account.
    "AZURE_STORAGE_ANON": "true",
    "AZURE_STORAGE_CONNECTION_STRING": "BlobEndpoint=http://127.0.0.1:9/none",
    # Keeps gcsfs from every host of Google's: it would ask about the machine and about a token.
    "CLOUDSDK_CONFIG": os.devnull,
    "FETCH_RAW_TOKEN_EXPIRY": "false",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "GCSFS_NO_TELEMETRY": "1",
    "GOOGLE_APPLICATION_CREDENTIALS": os.devnull,
    "NO_GCE_CHECK": "true",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "HF_ENDPOINT": "http://127.0.0.1:9",
    "HF_HOME": os.devnull,
    "HF_TOKEN": "",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


class S3:
    def __init__(self, port):
        self.port = port
        self.storage = storage_at(port)
        self.client = botocore.session.Session().create_client(
            "s3",
            endpoint_url=self.storage["endpoint_url"],
            config=Config(retries={"total_max_attempts": 1}),
        )
        self._numbers = count()

    def new_bucket(self, folder=None):
        """Creates an S3 bucket that holds a copy of `folder`, and returns its URL."""
        bucket = f"bucket-{next(self._numbers)}"
        self.client.create_bucket(Bucket=bucket)
        for path in Path(folder).rglob("*") if folder else ():
            if path.is_file():
                self.put(f"s3://{bucket}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://{bucket}"

    def put(self, url, data):
        bucket, key = url.removeprefix("s3://").split("/", 1)
        self.client.put_object(Bucket=bucket, Key=key, Body=data)


def storage_at(port, **options):
    return {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET, **options}


@contextmanager
def running_s3(folder):
    os.environ.update(ENVIRONMENT)
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if shutil.which("minio"):
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder)]
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | settings, **quiet) as process:
        try:
            yield _once_ready(S3(port))
        finally:
            process.kill()


def _once_ready(s3):
    deadline = time.monotonic() + 60
    while True:
        try:
            s3.client.list_buckets()
            return s3
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
