"""The table of stores. To add a store, put its `Transport` in `stores/`, and add a row here."""

import os
from collections.abc import Callable
from dataclasses import dataclass

_HUB = "https://huggingface.co"


@dataclass(frozen=True)
class Store:
    """What must be known of a store without importing its client, which can take a second."""

    schemes: tuple[str, ...]  # the usual one, and then its other spellings
    transport: str = "pipeline.storage.stores.fsspec_store:FsspecStore"
    # Narrows the row to some of the URLs with these schemes.
    takes: Callable[[str], bool] = lambda url: True
    # False if a URL names only a bucket or a repository, and the user's settings choose the host.
    names_host: bool = True
    # Whether a URL may still name a host, as in container@host. The container is not a secret.
    may_name_account: bool = False
    uses_fsspec: bool = True  # fsspec would read a `::` in a path as a further URL
    # Whether the options that come with a list on disk may be for this store.
    gets_options_of_local_lists: bool = True
    # The environment variables that change which object a URL names.
    endpoint_variables: tuple[str, ...] = ()


def hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or _HUB).rstrip("/")


WEB = Store(("http", "https"), "pipeline.storage.stores.http:Web", uses_fsspec=False)

# The first row that takes a URL serves it. A scheme without a row gets the defaults.
STORES = [
    Store(
        ("s3", "s3a"),
        "pipeline.storage.stores.s3:S3",
        names_host=False,
        uses_fsspec=False,
        endpoint_variables=("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE"),
    ),
    Store(
        ("oss",),
        "pipeline.storage.stores.oss:Oss",
        names_host=False,
        uses_fsspec=False,
        endpoint_variables=("OSS_ENDPOINT",),
    ),
    Store(
        ("hf",),
        "pipeline.storage.stores.hub:HubBuckets",
        takes=lambda url: url.startswith("hf://buckets/"),
        names_host=False,
        gets_options_of_local_lists=False,
    ),
    Store(
        ("hf",),
        "pipeline.storage.stores.hub:Hub",
        names_host=False,
        gets_options_of_local_lists=False,
    ),
    Store(
        WEB.schemes,
        "pipeline.storage.stores.hub:HubLinks",
        takes=lambda url: url.startswith((f"{_HUB}/", f"{hub_endpoint()}/")),
        uses_fsspec=False,
    ),
    WEB,
    Store(
        ("gs", "gcs"),
        "pipeline.storage.stores.gcs:Gcs",
        names_host=False,
        uses_fsspec=False,
        endpoint_variables=("STORAGE_EMULATOR_HOST",),
    ),
    Store(
        ("az", "abfs", "abfss"),
        "pipeline.storage.stores.azure:Azure",
        names_host=False,
        may_name_account=True,
        uses_fsspec=False,
        endpoint_variables=("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_CONNECTION_STRING"),
    ),
    Store(("memory",), names_host=False),
]
