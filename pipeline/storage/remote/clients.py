"""Chooses the transport for a location. Locations with equal options share a transport."""

import os
from collections import defaultdict

from cachetools import LRUCache

from pipeline.storage.credentials import options_for
from pipeline.storage.location import Location
from pipeline.storage.remote.transport import Transport
from pipeline.storage.urls import is_hub_link, is_web, scheme_of

# Keyed by process id. A forked child must not use its parent's clients. It must not free them
# either, because that would close the parent's connections.
_transports: dict[int, LRUCache[object, Transport]] = defaultdict(lambda: LRUCache(1024))


def transport_for(location: Location) -> Transport:
    """Call it only on the I/O thread, because the cache has no lock."""
    scheme, options = scheme_of(location.url), options_for(location.url, location.storage)
    # The imports are local, because the libraries behind them take most of a second to load.
    kind: type[Transport]
    if scheme in ("s3", "s3a"):
        from pipeline.storage.stores.s3 import S3 as kind
    elif scheme == "oss":
        from pipeline.storage.stores.oss import Oss as kind
    # The Hub's buckets have a different API from its repositories, so fsspec reads them.
    elif scheme == "hf" and not location.url.startswith("hf://buckets/"):
        from pipeline.storage.stores.hub import Hub as kind
    elif is_hub_link(location.url):
        from pipeline.storage.stores.hub import HubLinks as kind
    elif is_web(location.url):
        from pipeline.storage.stores.http import Web as kind
    else:
        from pipeline.storage.stores.fsspec_store import Generic as kind

    key = kind, repr(options), *map(os.environ.get, kind.variables)
    transports = _transports[os.getpid()]
    if key not in transports:
        transports[key] = kind(options)
    return transports[key]
