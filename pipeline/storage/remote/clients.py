"""Builds the transport for a location, with only the credentials that were given for its host."""

import os
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Any

from cachetools import LRUCache

from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.remote.transport import Transport
from pipeline.storage.urls import LOCAL, site_of, store_of

# Keyed by process id. A forked child must not use its parent's clients. It must not free them
# either, because that would close the parent's connections.
_transports: dict[int, LRUCache[object, Transport]] = defaultdict(lambda: LRUCache(1024))
_imported = cache(resolve_name)


def transport_for(location: Location) -> Transport:
    """Returns the transport that all locations with this store and these options share.

    Call it only on the I/O thread, because the cache has no lock.
    """
    store = store_of(location.url)
    options = options_for(location.url, location.storage)
    kind: type[Transport] = _imported(store.transport)
    variables = [os.environ.get(name) for name in store.endpoint_variables + kind.variables]
    key = kind, repr(options), tuple(variables)
    transports = _transports[os.getpid()]
    if key not in transports:
        transports[key] = kind(options)
    return transports[key]


def options_for(url: str, storage: Storage) -> Mapping[str, Any]:
    """Returns the options with which to request `url`."""
    if not storage.options or _was_given_for(url, storage):
        return storage.options
    kind: type[Transport] = _imported(store_of(url).transport)
    return kind.harmless(storage.options)


def _was_given_for(url: str, storage: Storage) -> bool:
    home, site = storage.given_for, site_of(url)
    if home is None or home.includes(url):
        return True
    if home != LOCAL and home.kind != site.kind:
        return False  # one kind of store cannot use the options of another
    if any(site_of(place).includes(url) for place in storage.trusted):
        return True
    # A file on disk needs no options, so they are for the store that it lists. That is safe if the
    # options choose the store's host, as S3's do, and not the URL.
    return home == LOCAL and not site.host and store_of(url).gets_options_of_local_lists
