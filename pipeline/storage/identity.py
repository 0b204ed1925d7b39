"""Identifies a remote object, regardless of how its URL is signed and whose keys read it."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from pipeline.storage.location import Location
from pipeline.storage.schemes import STORES
from pipeline.storage.urls import SECRET_OPTION, is_web, signing_parameters


def identity(location: Location) -> tuple[Any, ...]:
    """Returns a value that is equal for two locations only if they name the same object.

    The value may hold secrets, so hash it before storing it. It includes everything that is not
    known to be a credential. Including too much costs an extra download at worst, whereas including
    too little would serve the bytes of a different object.
    """
    options = _without_credentials(location.storage.options)
    if not is_web(location.url):
        # Those of every store, because an fsspec store may be built on another store's client.
        variables = [name for store in STORES for name in store.endpoint_variables]
        return location.url, options, [os.environ.get(name) for name in variables]
    url = urlsplit(location.url)
    left_out = signing_parameters(url.query)
    parts = filter(None, url.query.split("&"))
    kept = [part for part in parts if part.partition("=")[0].lower() not in left_out]
    kept.append(repr(location.storage.options.get("params")))  # aiohttp adds these to the query
    return url.scheme, url.username, url.netloc.rpartition("@")[2], url.path, kept, options


def _without_credentials(options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Returns the options that are plain values, such as an endpoint or a revision.

    Objects, such as sessions, are left out because they differ in every process.
    """
    kept: list[tuple[str, Any]] = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            kept.append((str(name), _without_credentials(value)))
        elif isinstance(value, (str, int, float)) and not SECRET_OPTION.search(str(name)):
            kept.append((str(name), value))
    return sorted(kept)
