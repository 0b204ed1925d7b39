"""An S3 server on this machine, so that the storage examples run without an account."""

import logging
import os
from pathlib import Path

import s3fs
from moto.server import ThreadedMotoServer


def serve(folder: Path, bucket: str) -> dict:
    """Copies the folder into a new S3 bucket, and returns the `storage=` that reaches it."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    storage = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    files = s3fs.S3FileSystem(**storage, client_kwargs={"region_name": "us-east-1"})
    files.call_s3("create_bucket", Bucket=bucket)
    files.put(f"{folder}/", bucket, recursive=True)
    return storage
